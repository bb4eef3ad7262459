// Finishes a tile through shared memory: adds up the teams' sums in order, and hands the outputs round so that
// neighbouring threads write neighbouring memory. A thread then has the same few channels for all its pixels,
// so it can afford to fetch what the tail reads while the block is still multiplying.
#pragma once
#include "conv_inbox.h"
#include "conv_tiles.h"

namespace conv {

struct TilePlace {
    unsigned channel, pixel;
};

// A block is `Slices` teams of threads. Each block of a cluster finishes ROWS of the tile's pixels.
template <int Threads, int Slices>
class Join {
    static constexpr int ROWS = TILE_N / CLUSTER, ROW_QUADS = TILE_M / 4, TILE_QUADS = TILE_N * ROW_QUADS;
    static constexpr int RUN = common_run(4, GROUP_OUTPUTS);
    static constexpr int ACROSS = TILE_M / RUN, DOWN = least(Threads / ACROSS, ROWS), TURNS = ROWS / DOWN;
    static_assert(ACROSS <= Threads && ROWS % DOWN == 0 && TILE_N % CLUSTER == 0);
    static constexpr bool HAS_TAIL = SPLITS == CLUSTER, EARLY_SIDES = TURNS <= 8 && TURNS * RUN * SIDE_BYTES <= 128;

    const Output output;
    const Work& work;
    const Inbox<TILE_QUADS, GROUPS * Work::TILES_M * Work::TILES_N> inbox;
    unsigned own_channel, own_row, fetched_block;
    FetchedChannels<RUN> fetched;
    Sides<RUN> sides[TURNS];

public:
    // The shared memory that follows the inbox. It is free until `finish`.
    Quad* const spare;

    CONV_INLINE Join(Output output, const Work& work, void* shared)
        : output(output), work(work), inbox(shared),
          spare(static_cast<Quad*>(shared) + (CLUSTER == 1 ? 0 : TILE_QUADS + 8)) {
        const unsigned thread = threadIdx.x % (ACROSS * DOWN);
        own_channel = (Y_INNER == Along::channels ? thread % ACROSS : thread / DOWN) * RUN;
        own_row = Y_INNER == Along::channels ? thread / ACROSS : thread % DOWN;
    }

    // Starts the tail's loads, all but those that would take too many registers.
    CONV_INLINE void fetch() {
        if constexpr (HAS_TAIL) fetched = output.fetch_channels<RUN>(channel());
        if constexpr (HAS_TAIL && EARLY_SIDES) fetch_sides(own_block());
    }

    // `place_of(i)` is where a thread's i-th run of channels starts. No thread may still be using `spare`.
    template <int Runs, int N, class PlaceOf>
    CONV_INLINE void finish(const Pack<float, N> (&runs)[Runs], PlaceOf place_of) {
        const unsigned slice = Slices == 1 ? 0 : threadIdx.x / (Threads / Slices);
#pragma unroll
        for (int run = 0; run < Runs; ++run) {
            const TilePlace place = place_of(run);
#pragma unroll
            for (int i = 0; i < N; i += 4)
                spare[slice * TILE_QUADS + at(place.pixel, place.channel + i)] = part_of<4>(runs[run], i);
        }
        if constexpr (HAS_TAIL && !EARLY_SIDES) fetch_sides(own_block());
        __syncthreads();
#if CLUSTER == 1
        write<Slices>(0, spare);
#else
        inbox.open();
#pragma unroll
        for (int first = 0; first < TILE_QUADS; first += Threads) {
            const unsigned pixel = (first + threadIdx.x) / ROW_QUADS, channel = threadIdx.x % ROW_QUADS * 4;
            if (TILE_QUADS < Threads && pixel >= TILE_N) break;
            const Quad sum = add_up<4, Slices, TILE_QUADS>(spare + at(pixel, channel), 0);
            inbox.send(pixel / ROWS, own_block() * ROWS * ROW_QUADS + at(pixel % ROWS, channel), sum);
        }
        inbox.receive([&](unsigned block, const Quad* quads) {
            // Only on the cpu back end does a block finish another's pixels.
            if (block != fetched_block) fetch_sides(block);
            write<CLUSTER>(block, quads);
        });
#endif
    }

private:
    static CONV_INLINE unsigned own_block() { return CLUSTER == 1 ? 0 : blockIdx.y; }

    // The swizzle puts the same channels of neighbouring rows in different banks.
    static CONV_INLINE unsigned at(unsigned row, unsigned channel) {
        return row * ROW_QUADS + (channel / 4 ^ row * 5 % least(ROW_QUADS, 8));
    }

    // The total of N floats from the `first` of a quad, and of those in the same place of the other `Parts`.
    template <int N, int Parts, int PartQuads>
    static CONV_INLINE Pack<float, N> add_up(const Quad* quad, unsigned first) {
        auto sum = read_run<N>(&quad[0][first]);
#pragma unroll
        for (int part = 1; part < Parts; ++part) {
            const auto more = read_run<N>(&quad[part * PartQuads][first]);
#pragma unroll
            for (int i = 0; i < N; ++i) sum[i] += more[i];
        }
        return sum;
    }

    CONV_INLINE bool has_channel() const {
        return GROUP_OUTPUTS % TILE_M == 0 || work.channel + own_channel < GROUP_OUTPUTS;
    }
    CONV_INLINE Count channel() const {
        return work.group * GROUP_OUTPUTS + (has_channel() ? work.channel + own_channel : 0);
    }
    CONV_INLINE Count pixel(unsigned block, int turn) const {
        return work.column + block * ROWS + own_row + turn * DOWN;
    }
    static CONV_INLINE bool exists(Count pixel) { return PIXELS % TILE_N == 0 || pixel < PIXELS; }

    CONV_INLINE void fetch_sides(unsigned block) {
        fetched_block = block;
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            const Count own = pixel(block, turn);
            sides[turn] = output.fetch<Along::channels, RUN>(channel(), exists(own) ? own : 0);
        }
    }

    template <int Parts>
    CONV_INLINE void write(unsigned block, const Quad* quads) const {
        if (ACROSS * DOWN < Threads && threadIdx.x >= ACROSS * DOWN) return;
        const auto channels = HAS_TAIL ? output.prepare(fetched) : Channels<RUN>();
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            const Quad* const quad = quads + at(own_row + turn * DOWN, own_channel);
            const auto sum = add_up<RUN, Parts, ROWS * ROW_QUADS>(quad, own_channel % 4);
            const Count own = pixel(block, turn);
            if constexpr (HAS_TAIL) {
                const auto results = output.apply(channels, sides[turn], sum);
                output.write<Along::channels>(channel(), own, results, has_channel() && exists(own));
            } else {
                output.store<Along::channels>(work.group, work.channel + own_channel, own, sum);
            }
        }
    }
};

}  // namespace conv
