// How conv_patch.hip lays its operands out in shared memory, and brings them there.
//
// A "bundle" is one group, or several adjacent ones that together fill a matrix instruction. They then count as one
// group whose filters are zero off the diagonal. A block takes BLOCK_OUTPUTS channels from each of its BUNDLES.
// patch.umd.json works out the sizes, so that it knows how much shared memory they take.
#pragma once
#include "conv_copy.h"
#include "conv_matrix.h"
#include "conv_output.h"

namespace conv {

constexpr int CHUNK = 16 / sizeof(Element);
constexpr Index ALL_BUNDLES = GROUPS / BUNDLE_GROUPS;
constexpr int BUNDLE_INPUTS = BUNDLE_GROUPS * GROUP_INPUTS;
constexpr Index BUNDLE_OUTPUTS = BUNDLE_GROUPS * GROUP_OUTPUTS;
constexpr int BLOCK_OUTPUTS = BUNDLE_PARTS * WARP_M;

// The first output of one of a block's REPEATS patches of IMAGES x ROWS x COLUMNS pixels. Neighbouring blocks read the
// same pixels.
struct Corner {
    static constexpr Index TILES_M = ceil_div(BUNDLE_OUTPUTS, BLOCK_OUTPUTS), TILES_B = ceil_div(ALL_BUNDLES, BUNDLES);
    static constexpr Index TILES_H = ceil_div(YDims::h, ROWS), TILES_W = ceil_div(YDims::w, COLUMNS);
    static constexpr Index PATCHES = ceil_div(YDims::n, IMAGES) * TILES_H * TILES_W;
    Count channel, bundle, image, row, column;
    bool exists;

    CONV_INLINE explicit Corner(Count turn) {
        const Count block = blockIdx.x, patch = block / (TILES_M * TILES_B) + turn * ceil_div(PATCHES, REPEATS);
        channel = block % TILES_M * BLOCK_OUTPUTS;
        bundle = block / TILES_M % TILES_B * BUNDLES;
        column = patch % TILES_W * COLUMNS;
        row = patch / TILES_W % TILES_H * ROWS;
        image = patch / (TILES_W * TILES_H) * IMAGES;
        exists = turn == 0 || (REPEATS > 1 && patch < PATCHES);
    }
    CONV_INLINE bool has_bundle(Count more) const { return ALL_BUNDLES % BUNDLES == 0 || bundle + more < ALL_BUNDLES; }
    CONV_INLINE bool has_image(Count more) const { return YDims::n % IMAGES == 0 || image + more < YDims::n; }
    CONV_INLINE bool has_channel(Count more) const {
        return BUNDLE_OUTPUTS % BLOCK_OUTPUTS == 0 || channel + more < BUNDLE_OUTPUTS;
    }
};

// A run of channels on its way to shared memory: it starts at `channel` of its group or bundle.
struct Move {
    unsigned to, channel;
    Index from;
    bool present;
};

// A "cell" is a pixel of x, or two where both fit in a chunk of 16 bytes.
constexpr int CELL_PIXELS = SLOTS < CHUNK ? 2 : 1, PHASES = Stride::w / CELL_PIXELS;
constexpr int PHASE_CELLS = ceil_div(WINDOW_COLUMNS / CELL_PIXELS, PHASES);

// Up to 7 chunks of padding let a row's first strip go on through the banks from the last one of the row before.
__host__ __device__ constexpr int padded_row(int size) {
    const int rows = ROWS == STRIP_ROWS ? WINDOW_ROWS : STRIP_ROWS * Stride::h;
    for (int pitch = size; pitch < size + 8 * CHUNK; pitch += CHUNK) {
        if ((rows * pitch - COLUMNS * CELL_PITCH) % (8 * CHUNK) == 0) return pitch;
    }
    return size;
}
constexpr int ROW_PITCH = padded_row(PHASES * PHASE_CELLS * CELL_PITCH);

// The elements under a block's windows. A pixel has SLOTS channels for each bundle, padded with zeros. The cells of a
// row are sorted by their phase in the stride, so that neighbouring outputs read different banks.
struct Patch {
    static constexpr int LINES = IMAGES * WINDOW_ROWS, SIZE = LINES * ROW_PITCH;

    static constexpr Index CHANNELS = BUNDLE_INPUTS, CHANNEL_STRIDE = XStrides::c;
    static constexpr int VECTOR = common_run(aligned_run<Element>(CHUNK, X_ALIGNMENT), CHANNELS, XStrides::c != 1,
                                             XStrides::n, XStrides::h, XStrides::w);
    static constexpr int RUN = VECTOR * sizeof(Element) >= 8 ? VECTOR : least(SLOTS, CHUNK);
    static constexpr int PIXEL_MOVES = BUNDLES * SLOTS / RUN, LINE_MOVES = WINDOW_COLUMNS * PIXEL_MOVES;

    static __host__ __device__ constexpr unsigned at(unsigned row, unsigned column) {
        const unsigned cell = column / CELL_PIXELS, sorted = cell % PHASES * PHASE_CELLS + cell / PHASES;
        return row * ROW_PITCH + sorted * CELL_PITCH + column % CELL_PIXELS * SLOTS;
    }
    static CONV_INLINE unsigned window(unsigned image, unsigned row, unsigned column) {
        return (image * WINDOW_ROWS + row * Stride::h) * ROW_PITCH + column * CELL_PITCH;
    }
    // The step along a row of a window to a term. One past the last has a zero weight, so any place will do.
    static __host__ __device__ constexpr unsigned step_to(unsigned term) {
        return term < TAP_COLUMNS * SLOTS ? at(0, term / SLOTS * Dilation::w) + term % SLOTS : 0;
    }

    static CONV_INLINE Move move(const Corner& corner, unsigned row, unsigned i) {
        const unsigned slot = i % PIXEL_MOVES * RUN, bundle = slot / SLOTS, channel = slot % SLOTS;
        const unsigned column = i / PIXEL_MOVES, image = IMAGES == 1 ? 0 : row / WINDOW_ROWS;
        const Point first = window_corner({0, Index(corner.row), Index(corner.column)});
        const Point point = {0, first.h + Index(row - image * WINDOW_ROWS), first.w + Index(column)};
        const Index from = Index(corner.image + image) * XStrides::n + offset_of<XStrides>(point) +
                           Index((corner.bundle + bundle) * BUNDLE_INPUTS + channel) * XStrides::c;
        const bool present = corner.has_image(image) & corner.has_bundle(bundle) & (channel < CHANNELS) &
                             within(point.h, XDims::h) & within(point.w, XDims::w);
        return {at(row, column) + slot, channel, from, present};
    }
};

// A line of terms for each output channel, in the order of a window in the patch.
struct Filters {
    // Each row of a filter takes whole steps of the matrix instruction.
    static constexpr int ROW_TERMS = ceil_div(TAP_COLUMNS * SLOTS, Matrix::TERMS) * Matrix::TERMS;
    static constexpr int PITCH = WDims::h * ROW_TERMS + CHUNK, LINES = BUNDLES * BLOCK_OUTPUTS, SIZE = LINES * PITCH;
    static constexpr bool HAS_ZEROS = WDims::h * ROW_TERMS > TERMS;

    static constexpr Index CHANNELS = GROUP_INPUTS, CHANNEL_STRIDE = WStrides::c;
    static constexpr int VECTOR = common_run(aligned_run<Element>(CHUNK, W_ALIGNMENT), CHANNELS, WStrides::c != 1,
                                             WStrides::n, WStrides::h, WStrides::w);
    static constexpr int RUN = VECTOR * sizeof(Element) >= 8 ? VECTOR
                               : BUNDLE_GROUPS == 1          ? least(SLOTS, CHUNK)
                                                             : common_run(CHUNK, CHANNELS);
    static constexpr int TAP_MOVES = ceil_div(CHANNELS, RUN), LINE_MOVES = TAPS * TAP_MOVES;

    // A wave of 16 channels has only the instruction's first fragment, which gives the first half of each run.
    static CONV_INLINE unsigned line_of(unsigned output) {
        if constexpr (WARP_M == 32) return Matrix::line_of(output);
        else return output / 16 * 16 + Matrix::line_of(output % 16 / 4 * 8 + output % 4);
    }

    static CONV_INLINE Move move(const Corner& corner, unsigned line, unsigned i) {
        const unsigned channel = i % TAP_MOVES * RUN;
        const unsigned bundle = line / BLOCK_OUTPUTS, output = line % BLOCK_OUTPUTS;
        const unsigned group = (corner.channel + output) / GROUP_OUTPUTS % BUNDLE_GROUPS;
        const Point tap = point_at<WDims>(i / TAP_MOVES), seen = mirrored(tap);
        const unsigned term = seen.h * ROW_TERMS + seen.w * SLOTS + group * GROUP_INPUTS + channel;
        const Index from = Index((corner.bundle + bundle) * BUNDLE_OUTPUTS + corner.channel + output) * WStrides::n +
                           offset_of<WStrides>(tap) + Index(channel) * WStrides::c;
        return {line_of(line) * PITCH + term, channel, from, corner.has_bundle(bundle) && corner.has_channel(output)};
    }
};

// The largest divisor of n that is at most `most`, or else 1.
__host__ __device__ constexpr int divisor_within(int n, int most) {
    while (most > 1 && n % most != 0) --most;
    return most > 1 ? most : 1;
}

// Brings an operand to shared memory, and calls `meanwhile` while the first of it is on its way. A thread takes the
// same places in every line, so that most of the arithmetic is done once.
template <class Operand, class Meanwhile>
CONV_INLINE void stage(const Corner& corner, const Element* source, Element* tile, Meanwhile meanwhile) {
    constexpr int RUN = Operand::RUN, ACROSS = least(Operand::LINE_MOVES, THREADS);
    constexpr int DOWN = divisor_within(1024, THREADS / ACROSS);
    constexpr int OWN = ceil_div(Operand::LINES, DOWN), PLACES = ceil_div(Operand::LINE_MOVES, ACROSS);
    constexpr bool WHOLE = RUN == Operand::VECTOR;
    const auto for_each_move = [&](int first, int lines, auto visit) {
        if (!corner.exists || (ACROSS * DOWN < THREADS && threadIdx.x >= ACROSS * DOWN)) return;
#pragma unroll
        for (int i = 0; i < lines * PLACES; ++i) {
            const int down = (first + i / PLACES) * DOWN, across = i % PLACES * ACROSS;
            const unsigned line = down + threadIdx.x / ACROSS % DOWN, place = across + threadIdx.x % ACROSS;
            const bool exists = (down + DOWN <= Operand::LINES || line < Operand::LINES) &
                                (across + ACROSS <= Operand::LINE_MOVES || place < Operand::LINE_MOVES);
            visit(i, Operand::move(corner, line, place), exists);
        }
    };
    if constexpr (BACKGROUND_COPIES && WHOLE && RUN * sizeof(Element) >= 4) {
        for_each_move(0, OWN, [&](int, Move move, bool exists) {
            if (exists) start_copy<RUN, false>(tile + move.to, source + move.from, move.present);
        });
        end_batch();
        meanwhile();
    } else {
        constexpr int REGISTERS = WHOLE ? ceil_div(RUN * sizeof(Element), 4) : least(RUN, Operand::CHANNELS);
        constexpr int BATCH = ceil_div(OWN, ceil_div(OWN * PLACES * REGISTERS, 48));
        Pack<Element, RUN> held[BATCH * PLACES];
        const auto pass_on = [&](int first, auto between) {
            for_each_move(first, BATCH, [&](int i, Move move, bool exists) {
                if constexpr (WHOLE) {
                    held[i] = read_run<RUN>(source + move.from, exists & move.present);
                } else {
#pragma unroll
                    for (int c = 0; c < RUN; ++c) {
                        const bool present = exists & move.present & (move.channel + c < Operand::CHANNELS);
                        held[i][c] = read_run<1>(source + move.from + c * Operand::CHANNEL_STRIDE, present)[0];
                    }
                }
            });
            between();
            for_each_move(first, BATCH, [&](int i, Move move, bool exists) {
                if (exists) write_run(tile + move.to, held[i]);
            });
        };
        pass_on(0, meanwhile);
#pragma unroll 1
        for (int first = BATCH; first < OWN; first += BATCH) pass_on(first, [] {});
    }
}

}  // namespace conv
