// Implicit GEMM on matrix cores, for half and bfloat16 with float sums. Fastest when channels are last.
// A warp of 32 lanes sums WARP_M channels of WARP_N pixels.
#include "conv_matrix_tile.h"

using namespace conv;

constexpr int WARPS_M = TILE_M / WARP_M, WARPS_N = TILE_N / WARP_N;
constexpr int TEAM_THREADS = 32 * WARPS_M * WARPS_N, THREADS = TEAM_THREADS * SLICES;
constexpr int SLICE_TERMS = TILE_K / SLICES;

using FilterTile = MatrixTile<TILE_M, true>;
using WindowTile = MatrixTile<TILE_N, false>;

extern "C" __global__ void CONV_LAUNCH_BOUNDS(THREADS)
conv_mma(const Element* __restrict__ x, const Element* __restrict__ w, const Bias* __restrict__ bias,
         Result* __restrict__ y, float* __restrict__ partial) {
    extern __shared__ float4 shared[];
    const Work work;
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x % TEAM_THREADS / 32;
    const unsigned own_channel = warp % WARPS_M * WARP_M, own_pixel = warp / WARPS_M * WARP_N;
    const unsigned own_term = SLICES == 1 ? 0 : threadIdx.x / TEAM_THREADS * SLICE_TERMS;

    // A run is eight channels of one pixel. A lane has one in every 32 channels of every eighth pixel.
    constexpr int RUNS_M = WARP_M / 32;
    Pack<float, 8> sums[WARP_N / 8 * RUNS_M] = {};
    const auto multiply = [&](const Element* filters, const Element* windows, auto prefetch) {
        prefetch();
#pragma unroll
        for (int k = 0; k < SLICE_TERMS; k += 16) {
            const unsigned term = own_term + k;
            const Element* window = windows + WindowTile::swizzled(own_pixel + lane % 16, term + lane / 16 * 8);
            const Element* filter =
                filters + FilterTile::swizzled(own_channel + lane / 16 * 8 + lane % 8, term + lane / 8 % 2 * 8);
            unsigned a[WARP_N / 16][4], b[WARP_M / 16][4];
#pragma unroll
            for (int m = 0; m < WARP_M / 16; ++m) load_matrices(b[m], filter + m * 16 * TILE_K);
#pragma unroll
            for (int n = 0; n < WARP_N / 16; ++n) load_matrices(a[n], window + n * 16 * TILE_K);
#pragma unroll
            for (int n = 0; n < WARP_N / 16; ++n) {
#pragma unroll
                for (int m = 0; m < WARP_M / 8; ++m) {
                    const int run = 2 * n * RUNS_M + m / 4, pair = m % 4 * 2;
                    multiply_add(Element(), &sums[run][pair], &sums[run + RUNS_M][pair], a[n], b[m / 2] + m % 2 * 2);
                }
            }
        }
    };
    for_each_step<FilterTile, WindowTile, THREADS>(work, x, w, shared, multiply);

    const Output output = {bias, y, partial};
    join_slices<SLICES, TEAM_THREADS>(sums, shared, [&](unsigned run, const Pack<float, 8>& sum) {
        output.store<Along::channels>(work.group, work.channel + own_channel + run % RUNS_M * 32 + lane % 4 * 8,
                                      work.column + own_pixel + run / RUNS_M * 8 + lane / 4, sum);
    });
}
