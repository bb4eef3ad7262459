// o = softmax(scale q k') v, on matrix cores, without ever storing the scores.
//
// A block takes TILE_Q queries of one head through the keys, TILE_K at a time, and rescales its sums whenever a larger
// score turns up. A wave has 16 of the queries. matrix.h says how `Matrix` shares a product among a wave's lanes: here
// the queries are always its narrow rows, so a lane holds the scores and the results of the same few queries.
#include "matrix.h"
using ukd::i64, ukd::Pack, ukd::T;
using Matrix = ukd::Matrix<T>;
// Eight elements, two to a word. As single elements they would be unpacked at once, which waits for their load.
using Run = Pack<unsigned, 4>;

constexpr int WAVE = Matrix::WAVE, RUNS = Matrix::RUNS, TERMS = Matrix::TERMS, THREADS = TILE_Q / 16 * WAVE;
// Shallow heads can do with 128 registers, which lets another block hide the waits of the first.
constexpr int LEAST_BLOCKS = DEPTH <= 64 ? 512 / THREADS : 1;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f, NO_SCORE = -INFINITY;

// Lines are padded, so that a column lies in different banks. Once q is in registers, the rest take its place.
union Shared {
    T q[TILE_Q][DEPTH + 8];
    struct {
        T k[TILE_K][DEPTH + 8], v_transposed[DEPTH][TILE_K + 8], weights[TILE_Q][TILE_K + 8];
    };
};

// The strides of a tensor's batch, heads and rows.
struct Strides {
    i64 batch, head, row;
};

// One head of q, k or v. Rows past its end read as zeros.
struct Head {
    const T* first;
    int stride, rows;

    template <class Words>
    __device__ __forceinline__ Words read(int row, int column) const {
        return row < rows ? *reinterpret_cast<const Words*>(first + unsigned(row * stride + column)) : Words{};
    }
};

// Shares ROWS x COLUMNS items among the block, and calls body(n, row, column) for this thread's n-th.
template <int ROWS, int COLUMNS, class Body>
__device__ __forceinline__ void for_own_items(Body body) {
#pragma unroll
    for (int n = 0; n * THREADS < ROWS * COLUMNS; ++n) {
        const unsigned item = n * THREADS + threadIdx.x;
        if (ROWS * COLUMNS % THREADS == 0 || item < ROWS * COLUMNS) body(n, item / COLUMNS, item % COLUMNS);
    }
}

// A thread's part of a tile of keys. Between `fetch` and `store` it has time to arrive.
struct KeyTile {
    Run runs[(TILE_K * DEPTH / 8 + THREADS - 1) / THREADS];

    __device__ __forceinline__ void fetch(const Head& k, int start) {
        for_own_items<TILE_K, DEPTH / 8>([&](int n, int key, int run) { runs[n] = k.read<Run>(start + key, run * 8); });
    }
    __device__ __forceinline__ void store(Shared& shared) const {
        for_own_items<TILE_K, DEPTH / 8>([&](int n, int key, int run) {
            *reinterpret_cast<Run*>(&shared.k[Matrix::line_of(key)][run * 8]) = runs[n];
        });
    }
};

// The same for values, which are transposed in pieces of eight keys by two columns.
struct ValueTile {
    unsigned pieces[(TILE_K * DEPTH / 16 + THREADS - 1) / THREADS][8];

    __device__ __forceinline__ void fetch(const Head& v, int start) {
        for_own_items<TILE_K / 8, DEPTH / 2>([&](int n, int run, int pair) {
            for (int e = 0; e < 8; ++e) pieces[n][e] = v.read<unsigned>(start + run * 8 + e, pair * 2);
        });
    }
    __device__ __forceinline__ void store(Shared& shared) const {
        for_own_items<TILE_K / 8, DEPTH / 2>([&](int n, int run, int pair) {
            for (int side = 0; side < 2; ++side) {
                Run column;
                for (int i = 0; i < 4; ++i)
                    column[i] = (pieces[n][2 * i] >> side * 16 & 0xffff) | pieces[n][2 * i + 1] >> side * 16 << 16;
                *reinterpret_cast<Run*>(&shared.v_transposed[Matrix::line_of(pair * 2 + side)][run * 8]) = column;
            }
        });
    }
};

template <class Lines>
__device__ __forceinline__ void load(Matrix::Fragment& to, const Lines& lines, ukd::LineAndTerm at) {
    Matrix::load(to, [&](int chunk) { return &lines[at.line][at.term + chunk * 8]; });
}

// Adds to `sums` the products of a fragment of the wave's queries with each of `lines`, from `term` on.
template <int BLOCKS, class Lines>
__device__ __forceinline__ void multiply_add(float (&sums)[BLOCKS][RUNS][8], const Matrix::Fragment& narrow,
                                             const Lines& lines, unsigned term) {
#pragma unroll
    for (unsigned block = 0; block < BLOCKS; ++block) {
        Matrix::Fragment wide[2];
        for (unsigned half = 0; half < 2; ++half)
            load(wide[half], lines, Matrix::wide_at(threadIdx.x % WAVE, {block * 32 + half * 16, term}));
        Matrix::multiply_add([&](int run) { return sums[block][run]; }, wide, narrow);
    }
}

// Combines the values of all the lanes and runs that have the same query. The compiler works out which those are.
template <class Combine>
__device__ __forceinline__ void combine_by_query(float (&values)[RUNS], Combine combine) {
    if (RUNS == 2 && Matrix::narrow_row(0, 1) == 0) values[0] = values[RUNS - 1] = combine(values[0], values[RUNS - 1]);
#pragma unroll
    for (int step = 1; step < WAVE; step *= 2)
        if (Matrix::narrow_row(step, 0) == 0)
            for (float& value : values) value = combine(value, __shfl_xor(value, step));
}

// Calls body(run, column, sum) for each of a lane's sums.
template <int BLOCKS, class Body>
__device__ __forceinline__ void for_each_sum(float (&sums)[BLOCKS][RUNS][8], Body body) {
#pragma unroll
    for (int i = 0; i < BLOCKS * RUNS * 8; ++i) {
        const int block = i / 8 / RUNS, run = i / 8 % RUNS;
        body(run, block * 32 + int(Matrix::wide_row(threadIdx.x % WAVE, run)) + i % 8, sums[block][run][i % 8]);
    }
}

// Rounds the sums of one of a lane's runs into their places in a row.
template <int BLOCKS>
__device__ __forceinline__ void write_row(T* row, const float (&sums)[BLOCKS][RUNS][8], int run) {
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
        Pack<T, 8> rounded;
        for (int e = 0; e < 8; ++e) rounded[e] = ukd::from_float<T>(sums[block][run][e]);
        *reinterpret_cast<Pack<T, 8>*>(row + block * 32 + Matrix::wide_row(threadIdx.x % WAVE, run)) = rounded;
    }
}

// Query i sees the keys from i + band_start up to, but not including, i + band_end. `stats` may be null.
extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS)
    flash_attention(const T* q_ptr, Strides q_strides, const T* k_ptr, Strides k_strides, const T* v_ptr,
                    Strides v_strides, T* o_ptr, Strides o_strides, float* stats, int queries, int keys,
                    int heads_per_group, int band_start, int band_end, float scale) {
    extern __shared__ Run memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const unsigned lane = threadIdx.x % WAVE, wave_top = threadIdx.x / WAVE * 16;
    // Under a causal mask the last queries have the most work, so they start first.
    const int top = (gridDim.x - 1 - blockIdx.x) * TILE_Q;
    const int head = blockIdx.y, batch = blockIdx.z, group = head / heads_per_group;
    const Head q{q_ptr + batch * q_strides.batch + head * q_strides.head, int(q_strides.row), queries};
    const Head k{k_ptr + batch * k_strides.batch + group * k_strides.head, int(k_strides.row), keys};
    const Head v{v_ptr + batch * v_strides.batch + group * v_strides.head, int(v_strides.row), keys};
    const int first_key = max(top + band_start, 0), end_key = min(top + TILE_Q - 1 + band_end, keys);

    KeyTile key_tile;
    key_tile.fetch(k, first_key);
    for_own_items<TILE_Q, DEPTH / 8>([&](int, int row, int run) {
        *reinterpret_cast<Run*>(&shared.q[row][run * 8]) = q.read<Run>(top + row, run * 8);
    });
    __syncthreads();
    Matrix::Fragment own_queries[DEPTH / TERMS];
#pragma unroll
    for (unsigned i = 0; i < DEPTH / TERMS; ++i)
        load(own_queries[i], shared.q, Matrix::narrow_at(lane, {wave_top, i * TERMS}));
    __syncthreads();

    // For the query of each run: its row of the tile, its largest score so far, and this lane's share of its weights.
    int row[RUNS];
    float largest[RUNS], total[RUNS] = {}, results[DEPTH / 32][RUNS][8] = {};
    for (int run = 0; run < RUNS; ++run) row[run] = wave_top + Matrix::narrow_row(lane, run), largest[run] = NO_SCORE;

    for (int start = first_key; start < end_key; start += TILE_K) {
        ValueTile value_tile;
        key_tile.store(shared);
        value_tile.fetch(v, start);
        __syncthreads();

        // A wave sits out a tile that none of its queries sees, and needs no mask where all of them see all of it.
        const int end = start + TILE_K, low = top + wave_top, high = low + 15;
        const bool sees_some = low < queries && end > low + band_start && start < high + band_end;
        const bool sees_all = start >= high + band_start && end <= min(low + band_end, keys);
        if (sees_some) {
            // Scores are kept in powers of two, for exp2f.
            float scores[TILE_K / 32][RUNS][8] = {};
    #pragma unroll
            for (int i = 0; i < DEPTH / TERMS; ++i) multiply_add(scores, own_queries[i], shared.k, i * TERMS);
            for_each_sum(scores, [&](int, int, float& score) { score *= scale * LOG2_E; });
            if (!sees_all) {
                for_each_sum(scores, [&](int run, int column, float& score) {
                    const int key = start + column, ahead = key - (top + row[run]);
                    if (key >= keys || ahead < band_start || ahead >= band_end) score = NO_SCORE;
                });
            }

            float next[RUNS], shift[RUNS], shrink[RUNS];
            for (int run = 0; run < RUNS; ++run) next[run] = largest[run];
            for_each_sum(scores, [&](int run, int, float score) { next[run] = fmaxf(next[run], score); });
            combine_by_query(next, [](float a, float b) { return fmaxf(a, b); });
            for (int run = 0; run < RUNS; ++run) {
                shift[run] = next[run] == NO_SCORE ? 0 : next[run];
                shrink[run] = exp2f(largest[run] - shift[run]);
                largest[run] = next[run];
                total[run] *= shrink[run];
            }
            for_each_sum(results, [&](int run, int, float& result) { result *= shrink[run]; });
            for_each_sum(scores, [&](int run, int, float& score) {
                score = exp2f(score - shift[run]);
                total[run] += score;
            });
            for (int run = 0; run < RUNS; ++run) write_row(shared.weights[row[run]], scores, run);
        }
        value_tile.store(shared);
        if (start + TILE_K < end_key) key_tile.fetch(k, start + TILE_K);
        __syncthreads();

        if (!sees_some) continue;
#pragma unroll
        for (unsigned term = 0; term < TILE_K; term += TERMS) {
            Matrix::Fragment weights;
            load(weights, shared.weights, Matrix::narrow_at(lane, {wave_top, term}));
            multiply_add(results, weights, shared.v_transposed, term);
        }
    }

    // A query that sees no key gets zeros, and minus infinity in `stats`.
    combine_by_query(total, [](float a, float b) { return a + b; });
    float inverse[RUNS];
    for (int run = 0; run < RUNS; ++run) inverse[run] = total[run] == 0 ? 0 : 1 / total[run];
    for_each_sum(results, [&](int run, int, float& result) { result *= inverse[run]; });
    for (int run = 0; run < RUNS; ++run) {
        const int query = top + row[run];
        if (query >= queries) continue;
        write_row(o_ptr + batch * o_strides.batch + head * o_strides.head + query * o_strides.row, results, run);
        if (stats && Matrix::wide_row(lane, run) == 0)
            stats[(i64(batch) * gridDim.y + head) * queries + query] = largest[run] * LN_2 + logf(total[run]);
    }
}
