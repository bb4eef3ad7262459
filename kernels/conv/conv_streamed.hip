// Convolution with short sums on NVIDIA's matrix cores, where setting a tile up would cost more than computing it.
// A warp keeps TILE_M whole filters in registers, with what the tail needs for those channels. It then takes TURNS
// tiles of pixels, and reads each while it works on the last. Neighbouring warps read the same pixels.
#include "conv_lanes.h"

using namespace conv;

constexpr int RUN = common_run(least(16 / sizeof(Result), TILE_M / 4), GROUP_OUTPUTS);
static_assert(RUN >= 2 && TILE_K == 4 * LANE_TERMS);
using Sums = LaneSums<RUN>;
// The pixels are dealt out to so many warps for each tile of channels.
constexpr Index HANDS = ceil_div(Work::TILES_N, TURNS);

// All that a lane reads for one tile of pixels.
struct Inputs {
    LaneRows<Windows, Sums::RUNS_N, STEPS> windows;
    Sides<RUN> sides[Sums::RUNS_N][Sums::RUNS_M];
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
conv_streamed(const Element* x, const Element* w, ukd::Tail tail, Result* __restrict__ y, float* __restrict__ partial) {
    const Output output = {tail, y, partial};
    const Count warp = Count(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32, hand = warp / (Work::TILES_M * GROUPS);
    const Count group = warp / Work::TILES_M % GROUPS, first_channel = warp % Work::TILES_M * TILE_M;
    if (hand >= HANDS) return;
    const auto has_channel = [&](int m) {
        return GROUP_OUTPUTS % TILE_M == 0 || first_channel + Sums::channel_at(m) < GROUP_OUTPUTS;
    };
    const auto channel = [&](int m) {
        return group * GROUP_OUTPUTS + (has_channel(m) ? first_channel + Sums::channel_at(m) : 0);
    };
    const auto read_rows = [&](auto& rows, const Element* source) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const unsigned first = first_term(step), more = lane_quarter() * LANE_TERMS;
            rows.aim(source, step, first, more, first + TILE_K <= TERMS || first + more < TERMS, false);
            rows.read(step);
        }
    };
    const auto read_inputs = [&](Inputs& inputs, Count column) {
        const auto pixel = [&](int n) { return least(column + Sums::pixel_at(n), PIXELS - 1); };
        inputs.windows.place(group, pixel);
        read_rows(inputs.windows, x);
#pragma unroll
        for (int run = 0; run < Sums::RUNS_N * Sums::RUNS_M; ++run) {
            const int n = run / Sums::RUNS_M, m = run % Sums::RUNS_M;
            inputs.sides[n][m] = output.fetch<Along::channels, RUN>(channel(m), pixel(n));
        }
    };

    LaneRows<Filters, TILE_M / 8, STEPS> filters;
    filters.place(group, [&](int i) { return first_channel + Sums::filter_at(i); });
    ukd::await_earlier_launches();
    Inputs next;
    read_inputs(next, hand * TILE_N);
    read_rows(filters, w);
    Channels<RUN> channels[Sums::RUNS_M];
#pragma unroll
    for (int m = 0; m < Sums::RUNS_M; ++m) channels[m] = output.prepare(output.fetch_channels<RUN>(channel(m)));

#pragma unroll 1
    for (Count tile = hand; tile < Work::TILES_N; tile += HANDS) {
        Sums sums;
        sums.multiply_add(filters, next.windows);
        const Inputs own = next;
        const bool is_last = TURNS == 1 || tile + HANDS >= Work::TILES_N;
        if (is_last) ukd::admit_next_launch();
        else read_inputs(next, (tile + HANDS) * TILE_N);
#pragma unroll
        for (int run = 0; run < Sums::RUNS_N * Sums::RUNS_M; ++run) {
            const int n = run / Sums::RUNS_M, m = run % Sums::RUNS_M;
            const Count pixel = tile * TILE_N + Sums::pixel_at(n);
            const auto results = output.apply(channels[m], own.sides[n][m], sums.runs[run]);
            const bool exists = has_channel(m) & (PIXELS % TILE_N == 0 || pixel < PIXELS);
            output.write<Along::channels>(channel(m), pixel, results, exists);
        }
        if (is_last) break;
    }
}
