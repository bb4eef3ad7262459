// Implicit GEMM on sm_90's matrix cores, for large problems in half and bfloat16, with float sums.
// A group of four warps sums GROUP_M channels of GROUP_N pixels, while it loads later steps.
#include "conv_matrix_tile.h"
#include "conv_warpgroup.h"

using namespace conv;

static_assert(TILE_K == 64, "the instruction reads rows of 128 bytes");
constexpr int GROUPS_M = TILE_M / GROUP_M, THREADS = 128 * GROUPS_M * (TILE_N / GROUP_N);
constexpr int PRODUCTS_M = GROUP_M / 128, PRODUCTS = PRODUCTS_M * (GROUP_N / 64);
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
    const unsigned own_channel = threadIdx.x / 128 % GROUPS_M * GROUP_M;
    const unsigned own_pixel = threadIdx.x / 128 / GROUPS_M * GROUP_N;

    WarpgroupSums sums[PRODUCTS] = {};
    const auto multiply = [&](const Element* filters, const Element* windows, auto prefetch) {
        begin_products();
#pragma unroll
        for (int k = 0; k < TILE_K; k += 16) {
#pragma unroll
            for (int i = 0; i < PRODUCTS; ++i) {
                start_product(sums[i], windows + (own_pixel + i / PRODUCTS_M * 64) * TILE_K + k,
                              filters + (own_channel + i % PRODUCTS_M * 128) * TILE_K + k);
            }
        }
        end_products();
        prefetch();
        await_products<LAG>();
    };
    for_each_step<FilterTile, WindowTile, THREADS, LAG>(work, x, w, shared, multiply);
    await_products<0>();

    const Output output = {tail, y, partial};
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
#pragma unroll
    for (int i = 0; i < PRODUCTS * 8; ++i) {
        const int product = i / 8, run = i % 8;
#pragma unroll
        for (int j = 0; j < 8; ++j) settle(sums[product][run][j]);
        output.store<Along::channels>(
            work.group, work.channel + own_channel + product % PRODUCTS_M * 128 + run % 4 * 32 + lane % 4 * 8,
            work.column + own_pixel + product / PRODUCTS_M * 64 + warp * 16 + run / 4 * 8 + lane / 4,
            sums[product][run]);
    }
}
