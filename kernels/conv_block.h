// What the tiled kernels share: a block's part of the work, and where a thread stands in it.
#pragma once
#include "conv_output.h"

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

}  // namespace conv
