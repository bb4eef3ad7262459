// Implicit GEMM on matrix cores, NVIDIA's or AMD's, with float sums. Fastest when channels are last.
// A wave sums WARP_M channels of WARP_N pixels.
#include "conv_matrix_tile.h"

using namespace conv;

constexpr int WARPS_M = TILE_M / WARP_M, WARPS_N = TILE_N / WARP_N;
constexpr int TEAM_THREADS = Matrix::WAVE * WARPS_M * WARPS_N, THREADS = TEAM_THREADS * SLICES;
constexpr int SLICE_TERMS = TILE_K / SLICES;
static_assert(SLICE_TERMS % Matrix::TERMS == 0, "a slice is a whole number of products");

using FilterTile = MatrixTile<TILE_M, true>;
using WindowTile = MatrixTile<TILE_N, false>;

// On AMD, room for two waves on a SIMD also keeps the compiler from moving the sums between its two kinds of register.
extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY)
conv_mma(const Element* x, const Element* w, ukd::Tail tail,
         Result* __restrict__ y, float* __restrict__ partial) {
    extern __shared__ float4 shared[];
    const Work work;
    const unsigned lane = threadIdx.x % Matrix::WAVE, warp = threadIdx.x % TEAM_THREADS / Matrix::WAVE;
    const unsigned own_channel = warp % WARPS_M * WARP_M, own_pixel = warp / WARPS_M * WARP_N;
    const unsigned own_term = SLICES == 1 ? 0 : threadIdx.x / TEAM_THREADS * SLICE_TERMS;

    // A run is eight channels of one pixel. A lane has Matrix::RUNS of them for every 32 channels of 16 pixels.
    constexpr int RUNS_M = WARP_M / 32;
    Pack<float, 8> sums[WARP_N / 16 * Matrix::RUNS * RUNS_M] = {};
    const auto multiply = [&](const Element* filters, const Element* windows, auto prefetch) {
        prefetch();
#pragma unroll
        for (int k = 0; k < SLICE_TERMS; k += Matrix::TERMS) {
            Matrix::Fragment channels[WARP_M / 16], pixels[WARP_N / 16];
            const auto window = Matrix::narrow_at(lane, {own_pixel, own_term + k});
            const auto filter = Matrix::wide_at(lane, {own_channel, own_term + k});
            FilterTile::read(filters, filter, channels);
            WindowTile::read(windows, window, pixels);
#pragma unroll
            for (int n = 0; n < WARP_N / 16; ++n) {
#pragma unroll
                for (int m = 0; m < RUNS_M; ++m) {
                    const auto run = [&](int own) -> auto& { return sums[(n * Matrix::RUNS + own) * RUNS_M + m]; };
                    Matrix::multiply_add(run, channels + 2 * m, pixels[n]);
                }
            }
        }
    };
    for_each_step<FilterTile, WindowTile, THREADS>(work, x, w, shared, multiply);

    const Output output = {tail, y, partial};
    join_slices<SLICES, TEAM_THREADS>(sums, shared, [&](unsigned run, const Pack<float, 8>& sum) {
        const unsigned m = run % RUNS_M, own = run / RUNS_M;
        output.store<Along::channels>(work.group, work.channel + own_channel + m * 32 + Matrix::wide_row(lane, own),
                                      work.column + own_pixel + Matrix::narrow_row(lane, own), sum);
    });
}
