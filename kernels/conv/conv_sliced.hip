// Implicit GEMM on NVIDIA's matrix cores for problems with few outputs, whose time is mostly latency.
// Every warp sums the whole tile over its own slice of the terms. As warps share no operands, they read them straight
// into registers, in rounds of up to STAGES steps, and meet no barrier until they add up their sums.
#include "conv_join.h"
#include "conv_lanes.h"

using namespace conv;

constexpr int THREADS = 32 * SLICES;
constexpr Index ROUNDS = ceil_div(MOST_STEPS, STAGES), DEPTH = ceil_div(MOST_STEPS, ROUNDS);
static_assert(TILE_K == THREADS / 8 * LANE_TERMS, "a slice is 64 bytes");

extern "C" __global__ void CONV_CLUSTER_DIMS __launch_bounds__(THREADS, 1)
conv_sliced(const Element* x, const Element* w, ukd::Tail tail, Result* __restrict__ y, float* __restrict__ partial) {
    extern __shared__ float4 shared[];
    prefetch_filters(w);
    const Work work;
    Join<THREADS, SLICES> join({tail, y, partial}, work, shared);
    const unsigned own_term = (threadIdx.x / 32 * 4 + lane_quarter()) * LANE_TERMS;
    LaneSums<4> sums;
    LaneRows<Filters, TILE_M / 8, DEPTH> filters;
    LaneRows<Windows, TILE_N / 8, DEPTH> windows;
    filters.place(work.group, [&](int i) { return work.channel + sums.filter_at(i); });
    windows.place(work.group, [&](int n) { return work.column + sums.pixel_at(n); });

#pragma unroll 1
    for (Index round = 0; round < ROUNDS; ++round) {
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const Count step = round * DEPTH + i, first = first_term(work.first_step + step);
            // So many more steps follow this one in every block and round. Only the last needs any test.
            const Index following = STEPS / SPLITS - 1 - ((ROUNDS - 1) * DEPTH + i);
            const bool exists = (following >= 0 || step < work.steps) &
                                (following > 0 || TERMS % TILE_K == 0 || first + own_term < TERMS);
            filters.aim(w, i, first, own_term, exists, i == 0);
            windows.aim(x, i, first, own_term, exists, i == 0 || TAPS > 1);
        }
        if (round == 0) ukd::await_earlier_launches();
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) windows.read(i), filters.read(i);
        if (round == 0) join.fetch();
        sums.multiply_add(filters, windows);
    }
    ukd::admit_next_launch();
    join.finish(sums.runs, [&](int run) {
        return TilePlace{sums.channel_at(run % sums.RUNS_M), sums.pixel_at(run / sums.RUNS_M)};
    });
}
