// Implicit GEMM on sm_90's matrix cores, fed by its copy engine: half, bfloat16, or floats that it rounds to TF32.
//
// A block keeps TILE_M channels and goes through tiles of TILE_N columns. One thread starts the copies, as far ahead
// as shared memory allows. TEAMS teams take the tiles in turn, so that one multiplies while another stores. In a team,
// each group of four warps sums 64 columns. With few tiles, a cluster of SPLITS blocks shares out the steps of each.
//
// The columns are the places of a grid whose rows are GRID_W long. Where SHARED_TAPS is 1 they are the pixels.
// Otherwise a row includes its padding, so that the taps of a filter's row read one copy of x, each from a later
// column on. The sums of the extra columns are dropped.
#include "conv_output.h"
#include "conv_shares.h"

using namespace conv;
using ukd::Barrier;
using ukd::TensorMap;

constexpr int ROW_BYTES = TILE_K * sizeof(Element), TEAM_WARPS = TILE_N / 16, WARPS = TEAMS * TEAM_WARPS;
constexpr Index GROUP_TILES = ceil_div(GROUP_OUTPUTS, TILE_M), TILES_M = GROUPS * GROUP_TILES;
constexpr Index TILES_N = ceil_div(YDims::n * YDims::h * GRID_W, TILE_N);
constexpr bool ONE_TILE = TILES_N <= BLOCKS_N;

// A step multiplies TILE_K channels of one tap. One load of x serves SHARED_TAPS steps.
constexpr Index PASSES = TAPS / SHARED_TAPS, LOADS = ceil_div(GROUP_INPUTS, TILE_K) * PASSES;
constexpr int X_ROWS = TILE_N + (SHARED_TAPS - 1) * Dilation::w;
// The engine is slow to fill part of a row with zeros. So the last channels are loaded with some that came before,
// which the products skip.
constexpr Index DEPTH = ceil_div(GROUP_INPUTS * sizeof(Element), PRODUCT_BYTES) * PRODUCT_BYTES / sizeof(Element);
constexpr int OVERLAP = DEPTH > TILE_K ? LOADS / PASSES * TILE_K - DEPTH : 0;
// A load of x waits only for the stage of its first step. With so many places, that frees its own too.
constexpr int X_STAGES = ceil_div(STAGES + SHARED_TAPS - 1, SHARED_TAPS);
// With WEIGHTS_STAY each step's weights have a place of their own, and come with the block's first tile.
constexpr int W_STAGES = WEIGHTS_STAY ? LOADS * SHARED_TAPS : STAGES;

// A warp turns its sums in shared memory, eight columns by CHUNK channels at a time. Each lane then has RUN channels,
// and LANES lanes store a whole line.
constexpr int RUN = 16 / sizeof(Result), CHUNK = common_run(8 * RUN, TILE_M), LANES = CHUNK / RUN;
constexpr int TURN_RUNS = LANES / 4, CHUNK_RUNS = 2 * TURN_RUNS, RUNS = TILE_M / CHUNK * CHUNK_RUNS;

// The tail's values for each run of channels are prepared once, if they fit. The odd size avoids bank conflicts.
struct alignas(16) Slot {
    float words[4 * RUN + 4];
};
constexpr bool KEEPS_CHANNELS = sizeof(Channels<RUN>) <= sizeof(Slot);

// The registers that the sums leave hold side inputs, such as a residual, which so arrive during the products.
constexpr int REGISTERS = least(255, 512 / ceil_div(OCCUPANCY * (WARPS + 1), 4) / 8 * 8);
constexpr int SPARE_REGISTERS = REGISTERS - TILE_M / 2 - 52, SIDE_REGISTERS = ceil_div(SIDE_BYTES * RUN, 4);
constexpr int EARLY_RUNS = SPARE_REGISTERS <= SIDE_REGISTERS || !SIDE_BYTES ? 1 : SPARE_REGISTERS / SIDE_REGISTERS;
// Each run that is stored frees registers for so many more.
constexpr int LATER_RUNS = SIDE_BYTES == 2 ? 2 : 1;

struct Shared {
    char x[X_STAGES][ceil_div(X_ROWS, 8) * 8 * ROW_BYTES], w[W_STAGES][TILE_M * ROW_BYTES];
    float turn[WARPS][8][8 * RUN + 8];
    Slot channels[TILE_M / RUN];
    Shares<WARPS, TILES_M * TILES_N> shares;
    Barrier full[STAGES], empty[STAGES], may_start[TEAMS], prepared;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && (SPLITS == 1 || (ONE_TILE && TEAMS == 1)));

// A place in a ring of stages, and whether the lap is odd.
template <int Size>
struct Ring {
    unsigned at, parity;

    CONV_INLINE explicit Ring(Count steps) : at(steps % Size), parity(steps / Size % 2) {}
    CONV_INLINE void advance() {
        if (++at == Size) at = 0, parity ^= 1;
    }
};

// The cache serves neighbouring blocks together when they read the same lines. They share x, unless w is as large.
constexpr bool NEIGHBOURS_SHARE_W = !WEIGHTS_STAY && 4 * i64(GROUP_OUTPUTS) >= 3 * i64(PIXELS);

// A block's channels within their group, its first tile, and its split's share of the loads.
struct Part {
    Count row = NEIGHBOURS_SHARE_W ? blockIdx.x / BLOCKS_N : blockIdx.x % TILES_M;
    Count tile = NEIGHBOURS_SHARE_W ? blockIdx.x % BLOCKS_N : blockIdx.x / TILES_M;
    Count group = GROUPS == 1 ? 0 : row / GROUP_TILES, channel = row % GROUP_TILES * TILE_M;
    Count split = SPLITS == 1 ? 0 : blockIdx.y;
    Count first = split * LOADS / SPLITS, last = (split + 1) * LOADS / SPLITS;

    // A channel of the block among all of y's. One that does not exist is replaced by one that does.
    CONV_INLINE bool has(Count own) const { return GROUP_OUTPUTS % TILE_M == 0 || channel + own < GROUP_OUTPUTS; }
    CONV_INLINE Count in_y(Count own) const { return group * GROUP_OUTPUTS + (has(own) ? channel + own : 0); }
};

// A layer that narrows usually follows one that widened. It starts from the end of x, which is still in the cache.
CONV_INLINE Count first_column(Count tile) {
    return (GROUP_INPUTS > GROUP_OUTPUTS ? TILES_N - 1 - tile : tile) * TILE_N;
}

// The pixel of a column, or at least PIXELS if it has none.
CONV_INLINE Count pixel_at(Count column) {
    if constexpr (SHARED_TAPS == 1) return column;
    return column % GRID_W < YDims::w ? column / GRID_W * YDims::w + column % GRID_W : PIXELS;
}

CONV_INLINE void load_tiles(const Part& part, Shared& shared, const TensorMap& x, const TensorMap& w) {
    Ring<STAGES> stage(0);
    Ring<X_STAGES> x_stage(0);
    bool has_lapped = false;
#pragma unroll 1
    for (Count tile = part.tile; tile < TILES_N; tile += ONE_TILE ? TILES_N : BLOCKS_N) {
        const Count column = first_column(tile);
        const Point corner = window_corner({0, Index(column / GRID_W % YDims::h), Index(column % GRID_W)});
#pragma unroll 1
        for (Count load = part.first; load < part.last; ++load, x_stage.advance()) {
            const int c = load / PASSES * TILE_K - (load >= LOADS - PASSES ? OVERLAP : 0);
#pragma unroll
            for (int i = 0; i < SHARED_TAPS; ++i, stage.advance()) {
                const Point tap = point_at<WDims>(load % PASSES * SHARED_TAPS + i), weight = mirrored(tap);
                has_lapped |= stage.parity;
                if (has_lapped) shared.empty[stage.at].await(stage.parity ^ 1);
                const bool needs_w = !WEIGHTS_STAY || tile == part.tile;
                Barrier& full = shared.full[stage.at];
                full.arrive_expecting((needs_w * TILE_M + (i == 0) * X_ROWS) * ROW_BYTES);
                char* const weights = shared.w[WEIGHTS_STAY ? load * SHARED_TAPS + i : stage.at];
                if (needs_w) start_box(weights, w, full, c, weight.w, weight.h, part.in_y(0));
                if (i > 0) continue;
                start_pixels(shared.x[x_stage.at], x, full, part.group * GROUP_INPUTS + c, corner.w, corner.h,
                             column / (YDims::h * GRID_W), tap.w * Dilation::w, tap.h * Dilation::h);
            }
        }
    }
}

// A warp's part of its team's tiles.
struct Warp {
    const Part& part;
    Shared& shared;
    const Output& output;
    unsigned warp, lane = threadIdx.x % 32, team = TEAMS == 1 ? 0 : warp / TEAM_WARPS;

    // `count` is the number of the block's tiles that come before.
    CONV_INLINE void multiply(WarpgroupSums& sums, Count count) const {
        const Count loads = count * (part.last - part.first);
        Ring<STAGES> stage(loads * SHARED_TAPS);
        Ring<X_STAGES> x_stage(loads);
        // A barrier tells only two phases apart, so a team must not look at the stages while it is laps ahead.
        if (TEAMS > 1 && count > 0) shared.may_start[team].await((count - 1) / TEAMS % 2);
        unsigned previous = 0;
        Count load = part.first;
        const auto multiply_until = [&](Count end, int first_byte) {
#pragma unroll 1
            for (; load < end; ++load, x_stage.advance()) {
                const Operand<ROW_BYTES> a(shared.x[x_stage.at] + warp % TEAM_WARPS / 4 * 64 * ROW_BYTES);
#pragma unroll
                for (int i = 0; i < SHARED_TAPS; ++i, stage.advance()) {
                    const Operand<ROW_BYTES> b(shared.w[WEIGHTS_STAY ? load * SHARED_TAPS + i : stage.at]);
                    shared.full[stage.at].await(stage.parity);
                    begin_products();
#pragma unroll
                    for (int k = first_byte; k < least(TILE_K, DEPTH) * sizeof(Element); k += PRODUCT_BYTES)
                        start_product(sums, a.at(i * Dilation::w * ROW_BYTES + k), b.at(k));
                    end_products();
                    await_products<1>();
                    if ((i > 0 || load > part.first) && lane == 0) shared.empty[previous].arrive();
                    previous = stage.at;
                }
            }
        };
        multiply_until(OVERLAP ? least(part.last, LOADS - PASSES) : part.last, 0);
        if (OVERLAP) multiply_until(part.last, OVERLAP * sizeof(Element));
        if (TEAMS > 1 && lane == 0) shared.may_start[(team + 1) % TEAMS].arrive();
        await_products<0>();
        if (!ONE_TILE && lane == 0) shared.empty[previous].arrive();
        settle(sums);
    }

    // Where a lane's run lies among the block's channels and among the pixels.
    CONV_INLINE Count channel_of(int run) const { return run / CHUNK_RUNS * CHUNK + lane % LANES * RUN; }
    CONV_INLINE Count pixel_of(Count tile, int run) const {
        return pixel_at(first_column(tile) + warp % TEAM_WARPS * 16 + run % CHUNK_RUNS * (32 / LANES) + lane / LANES);
    }

    // Gives the sums of a run. The first run of eight columns puts them all in shared memory.
    CONV_INLINE Pack<float, RUN> turned(const WarpgroupSums& sums, int run) const {
        // The two halves of a run of eight lie apart, which avoids bank conflicts.
        const auto place = [](unsigned c) { return c / RUN * 4 + c % RUN / 4 * 36 + c % 4; };
        auto& turn = shared.turn[warp];
        if (run % TURN_RUNS == 0) {
            __syncwarp();
#pragma unroll
            for (int c = 0; c < CHUNK; c += 8) {
                const float* pair = &sums[(run / CHUNK_RUNS * CHUNK + c) / 2 + run % CHUNK_RUNS / TURN_RUNS * 2];
                write_run(&turn[lane / 4][place(c) + place(lane % 4 * 2)], Pack<float, 2>{{pair[0], pair[1]}});
            }
            __syncwarp();
        }
        Pack<Pack<float, 4>, RUN / 4> quads;
#pragma unroll
        for (int q = 0; q < RUN / 4; ++q)
            quads[q] = read_run<4>(&turn[lane / LANES + run % TURN_RUNS * 4][place(lane % LANES * RUN) + place(q * 4)]);
        return __builtin_bit_cast(Pack<float, RUN>, quads);
    }

    CONV_INLINE void compute(Count tile, Count count) const {
        Sides<RUN> sides[RUNS];
        const auto fetch = [&](int run) {
            const Count pixel = pixel_of(tile, run);
            sides[run] = output.fetch<Along::channels, RUN>(part.in_y(channel_of(run)), pixel < PIXELS ? pixel : 0);
        };
        if (shared.shares.may_finish(warp)) {
#pragma unroll
            for (int run = 0; run < least(EARLY_RUNS, RUNS); ++run) fetch(run);
        }
        WarpgroupSums sums = {};
        multiply(sums, count);

        // Where the stores take long, the next launch's blocks would only get in their way.
        if (ONE_TILE && TILE_M * TILE_N <= 64 * 64) ukd::admit_next_launch();
        if (!shared.shares.join(sums, warp)) return;
        if (KEEPS_CHANNELS) shared.prepared.await(0);
        Channels<RUN> channels;
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            const Count own = channel_of(run), pixel = pixel_of(tile, run);
            if (run % CHUNK_RUNS == 0) {
                if (KEEPS_CHANNELS) channels = reinterpret_cast<const Channels<RUN>&>(shared.channels[own / RUN]);
                else channels = output.prepare(output.fetch_channels<RUN>(part.in_y(own)));
            }
            const auto results = output.apply(channels, sides[run], turned(sums, run));
            output.write<Along::channels>(part.in_y(own), pixel < PIXELS ? pixel : 0, results,
                                          part.has(own) && pixel < PIXELS);
#pragma unroll
            for (int i = 0; i < LATER_RUNS; ++i)
                if (const int later = EARLY_RUNS + run * LATER_RUNS + i; later < RUNS) fetch(later);
        }
    }
};

extern "C" __global__ void CONV_CLUSTER __launch_bounds__(32 * WARPS + 32, OCCUPANCY)
conv_tma(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, ukd::Tail tail,
         Result* __restrict__ y) {
    extern __shared__ __align__(1024) float4 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Part part;
    const Output output = {tail, y, nullptr};
    // The shuffle tells the compiler that the lanes agree.
    const unsigned warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == WARPS && ukd::is_elected()) x.prefetch(), w.prefetch();
    // The warps share out the barriers, since each takes a while.
    if (warp < 4 && ukd::is_elected()) {
        for (int i = warp; i < STAGES; i += 4) shared.full[i].init(1), shared.empty[i].init(TEAM_WARPS);
        if (TEAMS > 1 && warp < TEAMS) shared.may_start[warp].init(TEAM_WARPS);
        if (warp == 3) shared.prepared.init(TILE_M / RUN), shared.shares.init();
    }
    __syncthreads();
    shared.shares.open();
    ukd::await_earlier_launches();

    if (warp == WARPS) {
        if (ukd::is_elected()) load_tiles(part, shared, x, w);
        return;
    }
    if (KEEPS_CHANNELS && threadIdx.x < TILE_M / RUN) {
        const auto fetched = output.fetch_channels<RUN>(part.in_y(threadIdx.x * RUN));
        reinterpret_cast<Channels<RUN>&>(shared.channels[threadIdx.x]) = output.prepare(fetched);
        shared.prepared.arrive();
    }
    const Warp own = {part, shared, output, warp};
#pragma unroll 1
    for (Count count = own.team; part.tile + count * BLOCKS_N < TILES_N; count += TEAMS) {
        own.compute(part.tile + count * BLOCKS_N, count);
        if (TILES_N <= TEAMS * BLOCKS_N) break;
    }
}
