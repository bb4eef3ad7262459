// Implicit GEMM on matrix cores, for half and bfloat16 with float sums. Fastest when channels are last.
// A warp of 32 lanes sums WARP_M channels of WARP_N pixels.
#include "conv_matrix.h"
#include "conv_tiles.h"

using namespace conv;

constexpr int WARPS_M = TILE_M / WARP_M, WARPS_N = TILE_N / WARP_N;
constexpr int TEAM_THREADS = 32 * WARPS_M * WARPS_N, THREADS = TEAM_THREADS * SLICES;
constexpr int SLICE_TERMS = TILE_K / SLICES;

// Rows of 16-byte chunks, which are swizzled so that the eight rows of a matrix fall in different banks.
template <int Rows, bool Interleaved>
struct Tile {
    using Stored = Element;
    static constexpr int ROWS = Rows, SIZE = Rows * TILE_K, TERM_RUN = 8, ROW_RUN = 1;

    static CONV_INLINE unsigned swizzled(unsigned line, unsigned term) {
        return line * TILE_K + (term ^ (TILE_K == 32 ? line / 2 % 4 : line % 8) * 8);
    }
    // A lane gets two columns from each of four products. Interleaving the filters makes those eight adjacent channels.
    static CONV_INLINE unsigned at(unsigned row, unsigned term) {
        return swizzled(Interleaved ? row / 32 * 32 + row / 2 % 4 * 8 + row / 8 % 4 * 2 + row % 2 : row, term);
    }
    static CONV_INLINE Element convert(Element value) { return value; }
};

using FilterTile = Tile<TILE_M, true>;
using WindowTile = Tile<TILE_N, false>;

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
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
    for_each_step<FilterTile, WindowTile, THREADS>(work, x, w, shared, [&](const Element* filters, const Element* windows) {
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
    });

    const Output output = {bias, y, partial};
    join_slices<TEAM_THREADS>(sums, shared, [&](unsigned run, const Pack<float, 8>& sum) {
        output.store<Along::channels>(work.group, work.channel + own_channel + run % RUNS_M * 32 + lane % 4 * 8,
                                      work.column + own_pixel + run / RUNS_M * 8 + lane / 4, sum);
    });
}
