// Implicit GEMM in float arithmetic, for any layout. A thread sums THREAD_M channels of THREAD_N pixels.
#include "conv_tiles.h"

using namespace conv;

constexpr int THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N;
constexpr int TEAM_THREADS = THREADS_M * THREADS_N, THREADS = TEAM_THREADS * SLICES;
constexpr int SLICE_TERMS = TILE_K / SLICES;

// A tile keeps the order that its operand has in memory, so that copies are as wide as they can be.
template <int Rows, bool RowMajor>
struct Tile {
    using Stored = float;
    static constexpr int ROWS = Rows, SIZE = Rows * (TILE_K + 1);
    static constexpr int TERM_RUN = RowMajor ? 4 : 1, ROW_RUN = RowMajor ? 1 : 4;

    // A thread reads four rows. Skewing each four by 16 bytes puts its neighbours' rows in other banks.
    static CONV_INLINE unsigned at(unsigned row, unsigned term) {
        return RowMajor ? row * TILE_K + row / 4 * 4 + term : term * Rows + row;
    }
    static CONV_INLINE float convert(Element value) { return ukd::to_float(value); }
    static CONV_INLINE void publish() {}

    // Reads four terms of a thread's rows, which come in fours that are spread evenly over the tile.
    template <int N>
    static CONV_INLINE void read(const float* first, int term, float (&values)[N][4]) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const int quad = i / 4 * 4, row = quad * (Rows / N);
            const auto run = read_run<4>(first + (RowMajor ? at(row + i % 4, term) : at(row, term + i % 4)));
#pragma unroll
            for (int j = 0; j < 4; ++j) (RowMajor ? values[i][j] : values[quad + j][i % 4]) = run[j];
        }
    }
};

using FilterTile = Tile<TILE_M, Filters::ADJACENT>;
using WindowTile = Tile<TILE_N, Windows::ADJACENT>;

extern "C" __global__ void CONV_LAUNCH_BOUNDS(THREADS)
conv_gemm(const Element* x, const Element* w, ukd::Tail tail,
          Result* __restrict__ y, float* __restrict__ partial) {
    extern __shared__ float4 shared[];
    constexpr bool BY_CHANNEL = Y_INNER == Along::channels;
    const Work work;
    const Square<BY_CHANNEL ? THREADS_M : THREADS_N> square(threadIdx.x % TEAM_THREADS);
    const unsigned own_channel = 4 * (BY_CHANNEL ? square.across : square.down);
    const unsigned own_pixel = 4 * (BY_CHANNEL ? square.down : square.across);
    const unsigned own_term = SLICES == 1 ? 0 : threadIdx.x / TEAM_THREADS * SLICE_TERMS;

    // Sums are held in runs of four along y's inner axis.
    constexpr int INNER_RUNS = (BY_CHANNEL ? THREAD_M : THREAD_N) / 4;
    Pack<float, 4> sums[THREAD_M * THREAD_N / 4] = {};
    const auto multiply = [&](const float* filters, const float* windows, auto prefetch) {
        prefetch();
#pragma unroll
        for (int term = 0; term < SLICE_TERMS; term += 4) {
            float a[THREAD_M][4], b[THREAD_N][4];
            FilterTile::read(filters + FilterTile::at(own_channel, own_term), term, a);
            WindowTile::read(windows + WindowTile::at(own_pixel, own_term), term, b);
#pragma unroll
            for (int i = 0; i < 4 * THREAD_M * THREAD_N; ++i) {
                const int k = i / (THREAD_M * THREAD_N), m = i / THREAD_N % THREAD_M, n = back_and_forth<THREAD_N>(i);
                const int at = BY_CHANNEL ? n * THREAD_M + m : m * THREAD_N + n;
                sums[at / 4][at % 4] = fmaf(a[m][k], b[n][k], sums[at / 4][at % 4]);
            }
        }
    };
    for_each_step<FilterTile, WindowTile, THREADS>(work, x, w, shared, multiply);

    const Output output = {tail, y, partial};
    join_slices<SLICES, TEAM_THREADS>(sums, shared, [&](unsigned run, const Pack<float, 4>& sum) {
        const unsigned outer = run / INNER_RUNS, inner = run % INNER_RUNS * 4;
        const unsigned m = BY_CHANNEL ? inner : outer, n = BY_CHANNEL ? outer : inner;
        output.store<Y_INNER>(work.group, work.channel + own_channel + m / 4 * 4 * THREADS_M + m % 4,
                              work.column + own_pixel + n / 4 * 4 * THREADS_N + n % 4, sum);
    });
}
