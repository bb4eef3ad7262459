// How the kernels for matrix cores lay a tile out in shared memory.
#pragma once
#include "conv_matrix.h"
#include "conv_tiles.h"

namespace conv {

// Lines of 16-byte chunks, which are swizzled so that the same chunk of eight lines falls in different banks.
// The filters are the matrix instruction's wide operand, so that a lane's sums are of adjacent channels.
template <int Rows, bool Wide>
struct MatrixTile {
    using Stored = Element;
    static constexpr int CHUNK = 16 / sizeof(Element);
    static constexpr int ROWS = Rows, SIZE = Rows * TILE_K, TERM_RUN = CHUNK, ROW_RUN = 1;

    static CONV_INLINE unsigned swizzled(unsigned line, unsigned term) {
        return line * TILE_K + (term ^ (TILE_K == 4 * CHUNK ? line / 2 % 4 : line % 8) * CHUNK);
    }
    static CONV_INLINE unsigned at(unsigned row, unsigned term) {
        return swizzled(Wide ? Matrix::line_of(row) : row, term);
    }
    static CONV_INLINE Element convert(Element value) { return value; }
    static CONV_INLINE void publish() {}

    // Reads a lane's fragment of every 16 lines from its own on.
    template <int N>
    static CONV_INLINE void read(const Element* tile, ukd::LineAndTerm own, Matrix::Fragment (&to)[N]) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            Matrix::load(to[i], [&](int chunk) {
                return tile + swizzled(own.line, own.term + chunk * CHUNK) + i * 16 * TILE_K;
            });
        }
    }
};

}  // namespace conv
