// Implicit GEMM on sm_90's matrix cores, for large problems in half and bfloat16, with float sums.
// A group of four warps sums TILE_M channels of 64 pixels, while it loads later steps.
#include "conv_matrix_tile.h"
#include "conv_warpgroup.h"

using namespace conv;

static_assert(TILE_K == 64, "the instruction reads rows of 128 bytes");
constexpr int THREADS = 2 * TILE_N;
// With a stage to spare, one step's products are still running when the next step's start.
constexpr int LAG = STAGES > 3;

struct FilterTile : MatrixTile<TILE_M, true> {
    static CONV_INLINE void publish() { publish_operands(); }
};
using WindowTile = MatrixTile<TILE_N, false>;

extern "C" __global__ void CONV_LAUNCH_BOUNDS(THREADS)
conv_wgmma(const Element* x, const Element* w, ukd::Tail tail,
           Result* __restrict__ y, float* __restrict__ partial) {
    extern __shared__ __align__(1024) float4 shared[];
    const Work work;
    const unsigned own_pixel = threadIdx.x / 128 * 64;

    WarpgroupSums sums = {};
    const auto multiply = [&](const Element* filters, const Element* windows, auto prefetch) {
        const Operand<128> a(windows + own_pixel * TILE_K), b(filters);
        begin_products();
#pragma unroll
        for (int k = 0; k < 128; k += PRODUCT_BYTES) start_product(sums, a.at(k), b.at(k));
        end_products();
        prefetch();
        await_products<LAG>();
    };
    for_each_step<FilterTile, WindowTile, THREADS, LAG>(work, x, w, shared, multiply);
    await_products<0>();
    settle(sums);

    const Output output = {tail, y, partial};
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
#pragma unroll
    for (int i = 0; i < TILE_M / 16; ++i) {
        // The tile orders the filters so that a lane's sums are runs of eight channels.
        Pack<float, 8> run;
#pragma unroll
        for (int j = 0; j < 8; ++j) run[j] = sums[i / 2 * 16 + j / 2 * 4 + i % 2 * 2 + j % 2];
        output.store<Along::channels>(work.group, work.channel + i / 2 * 32 + lane % 4 * 8,
                                      work.column + own_pixel + warp * 16 + i % 2 * 8 + lane / 4, run);
    }
}
