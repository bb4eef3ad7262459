// Operands that a warp reads straight into the registers from which NVIDIA's matrix instruction takes them.
//
// At a step, four lanes read 64 bytes of a row. Terms may come in any order that both operands share, so that serves
// two products. Lane l has row l / 4 of every eight.
#pragma once
#include "conv_matrix.h"
#include "conv_tiles.h"

namespace conv {

constexpr int LANE_TERMS = 16 / sizeof(Element);

CONV_INLINE unsigned lane_row() { return threadIdx.x % 32 / 4; }
CONV_INLINE unsigned lane_quarter() { return threadIdx.x % 4; }

// A lane's part of N rows of an operand, for each of `Depth` steps.
template <class Operand, int N, int Depth>
class LaneRows {
    static_assert(Operand::TERM_RUN >= LANE_TERMS, "a lane reads 16 bytes at once");
    Place rows[N];
    const Element* from[Depth][N];
    bool present[Depth][N];
    Pack<unsigned, 4> words[Depth][N];

public:
    // A row past the end repeats the last one, since its sums are dropped.
    template <class RowOf>
    CONV_INLINE void place(Count group, RowOf row_of) {
#pragma unroll
        for (int i = 0; i < N; ++i) rows[i] = Operand::row(least(row_of(i), Operand::ROWS - 1), group);
    }

    // With `is_urgent`, the addresses are worked out here, and not left until they are needed.
    CONV_INLINE void aim(const Element* source, int step, Count first, unsigned more, bool exists, bool is_urgent) {
        const Place term = Operand::term(first, more);
#pragma unroll
        for (int i = 0; i < N; ++i) {
            from[step][i] = Operand::element(source, rows[i], term);
            present[step][i] = exists & Operand::holds(rows[i], term);
#ifdef UKD_CUDA
            if (is_urgent) asm volatile("" : "+l"(from[step][i]));
            __builtin_assume(__isGlobal(from[step][i]));
#endif
        }
    }

    CONV_INLINE void read(int step) {
#pragma unroll
        for (int i = 0; i < N; ++i)
            words[step][i] = read_run<4>(reinterpret_cast<const unsigned*>(from[step][i]), present[step][i]);
    }

    CONV_INLINE unsigned word(int step, int row, int i) const {
        return sizeof(Element) == 4 ? ukd::mma::round_to_tf32(words[step][row][i]) : words[step][row][i];
    }
};

// A lane's sums of a warp's TILE_M x TILE_N, in runs of adjacent channels.
template <int Run>
struct LaneSums {
    static constexpr int RUNS_M = TILE_M / (4 * Run), RUNS_N = TILE_N / 8;
    Pack<float, Run> runs[RUNS_N * RUNS_M] = {};

    // The channel that a lane's i-th row of filters must be.
    static CONV_INLINE unsigned filter_at(int i) {
        return (i / (Run / 2) * 4 + lane_row() / 2) * Run + i % (Run / 2) * 2 + lane_row() % 2;
    }
    // Where run n * RUNS_M + m starts.
    static CONV_INLINE unsigned channel_at(int m) { return (m * 4 + lane_quarter()) * Run; }
    static CONV_INLINE unsigned pixel_at(int n) { return n * 8 + lane_row(); }

    template <int Depth>
    CONV_INLINE void multiply_add(const LaneRows<Filters, TILE_M / 8, Depth>& filters,
                                  const LaneRows<Windows, RUNS_N, Depth>& windows) {
#pragma unroll
        for (int product = 0; product < 2 * Depth; ++product) {
            const int step = product / 2, k = product % 2 * 2;
#pragma unroll
            for (int n = 0; n < RUNS_N; n += 2) {
                const unsigned pixels[4] = {windows.word(step, n, k), windows.word(step, n + 1, k),
                                            windows.word(step, n, k + 1), windows.word(step, n + 1, k + 1)};
#pragma unroll
                for (int i = 0; i < TILE_M / 8; ++i) {
                    const unsigned channels[2] = {filters.word(step, i, k), filters.word(step, i, k + 1)};
                    const auto pair = [&](int row) { return &runs[row * RUNS_M + 2 * i / Run][2 * i % Run]; };
                    ukd::mma::multiply_add(MatrixElement(), pair(n), pair(n + 1), pixels, channels);
                }
            }
        }
    }
};

}  // namespace conv
