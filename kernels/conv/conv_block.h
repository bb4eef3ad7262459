// What the tiled kernels share: a block's part of the work, and where a thread stands in it.
#pragma once
#include "conv_output.h"

// On AMD the second bound counts wavefronts, not blocks, and these values would spill registers.
#ifdef UKD_CUDA
#define CONV_LAUNCH_BOUNDS(threads) __launch_bounds__(threads, OCCUPANCY)
#else
#define CONV_LAUNCH_BOUNDS(threads) __launch_bounds__(threads)
#endif

namespace conv {

// A block computes TILE_M channels of one group for TILE_N of the `Columns` (pixels, or patches of them), over one
// split's share of the `Steps`. Neighbouring blocks read the same part of x.
template <Index Columns, Index Steps>
struct BlockWork {
    static constexpr Index TILES_M = ceil_div(GROUP_OUTPUTS, TILE_M), TILES_N = ceil_div(Columns, TILE_N);
    Count group, channel, column, first_step, steps;

    CONV_INLINE BlockWork() {
        const Count block = blockIdx.x, split = SPLITS == 1 ? 0 : blockIdx.y;
        group = GROUPS == 1 ? 0 : block / (TILES_M * TILES_N);
        channel = block % TILES_M * TILE_M;
        column = block / TILES_M % TILES_N * TILE_N;
        first_step = split * (Steps / SPLITS) + least(split, Steps % SPLITS);
        steps = Steps / SPLITS + (Index(split) < Steps % SPLITS);
    }
};

// A thread's place in a grid that is `Across` threads wide. Every four threads form a square, so that each
// 16-byte read of shared memory is shared with a neighbour.
template <int Across>
struct Square {
    int across, down;

    CONV_INLINE explicit Square(unsigned thread)
        : across(thread % 2 + thread / 4 % (Across / 2) * 2), down(thread / 2 % 2 + thread / (2 * Across) * 2) {}
};

// The column of a thread's i-th product. Each then shares an operand with the last, which saves a register read.
template <int Columns>
CONV_INLINE int back_and_forth(int i) {
    return i / Columns % 2 ? Columns - 1 - i % Columns : i % Columns;
}

// Four sums, about to be stored as one. Adding zero moves them, which leaves the compiler free to keep each in a
// register bank other than its operands' for as long as it is being summed.
CONV_INLINE Pack<float, 4> moved_quad(const float* sums) {
    return {{sums[0] + 0.0f, sums[1] + 0.0f, sums[2] + 0.0f, sums[3] + 0.0f}};
}

}  // namespace conv
