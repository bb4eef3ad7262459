// How the kernels for matrix cores lay a tile out in shared memory.
#pragma once
#include "conv_matrix.h"
#include "conv_tiles.h"

namespace conv {

// Rows of 16-byte chunks, which are swizzled so that the eight rows of a matrix fall in different banks.
template <int Rows, bool Interleaved>
struct MatrixTile {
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
    static CONV_INLINE void publish() {}
};

}  // namespace conv
