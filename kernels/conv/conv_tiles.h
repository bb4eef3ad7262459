// Convolution as a matrix product whose operands are gathered tile by tile: filters (channels x terms) times
// windows (pixels x terms). Shared by the kernels for plain arithmetic and for matrix cores.
#pragma once
#include "conv_block.h"
#include "conv_copy.h"

namespace conv {

constexpr Index STEPS = ceil_div(TERMS, TILE_K), MOST_STEPS = ceil_div(STEPS, SPLITS);
using Work = BlockWork<PIXELS, STEPS>;

// Terms are numbered so that neighbours are adjacent in a channels-last x, and otherwise in a channels-first w.
constexpr bool TAP_MAJOR = XStrides::c == 1;

CONV_INLINE Count channel_of(Count term) { return TAP_MAJOR ? term % GROUP_INPUTS : term / TAPS; }
CONV_INLINE Point tap_of(Count term) { return point_at<WDims>(TAP_MAJOR ? term / GROUP_INPUTS : term % TAPS); }

// Where it can, a block visits all taps of a few channels in turn, while those channels are still in the cache.
constexpr bool STEP_HAS_ONE_TAP = TAP_MAJOR && GROUP_INPUTS % TILE_K == 0;

CONV_INLINE Count first_term(Count step) {
    return STEP_HAS_ONE_TAP ? step % TAPS * GROUP_INPUTS + step / TAPS * TILE_K : step * TILE_K;
}

// An operand says where its rows and terms are, and how many of either one access can take.
struct Filters {
    using Taps = Flat<WDims, WStrides>;
    static constexpr bool ADJACENT = Taps::value && (TAPS == 1 || Taps::step == (TAP_MAJOR ? GROUP_INPUTS : 1)) &&
                                     (GROUP_INPUTS == 1 || WStrides::c == (TAP_MAJOR ? 1 : TAPS));
    static constexpr int TERM_RUN = ADJACENT ? common_run(aligned_run<Element>(8, W_ALIGNMENT), TERMS, WStrides::n) : 1;
    static constexpr int ROW_RUN = 1;
    // Small filters stay in the first-level cache, or every block would queue for the same few lines of the second.
    static constexpr bool REREAD = sizeof(Element) == 4 || i64(GROUP_OUTPUTS) * TERMS <= 16384;
    static constexpr Index ROWS = GROUP_OUTPUTS;

    static CONV_INLINE Place row(Count channel, Count group) {
        return {Index(group * GROUP_OUTPUTS + channel) * WStrides::n, {}};
    }
    static CONV_INLINE Place term(Count first, Count more) {
        const Count t = first + more;
        return {ADJACENT ? Index(t) : Index(channel_of(t)) * WStrides::c + offset_of<WStrides>(tap_of(t)), {}};
    }
    static CONV_INLINE bool holds(Place, Place) { return true; }
    static CONV_INLINE const Element* element(const Element* w, Place row, Place term) {
        return w + term.offset + row.offset;
    }
};

struct Windows {
    using Image = Flat<XDims, XStrides>;
    static constexpr int ALIGNED = aligned_run<Element>(8, X_ALIGNMENT);
    static constexpr bool POINTWISE = TAPS == 1 && !PADDED_D && !PADDED_H && !PADDED_W && XDims::d == YDims::d &&
                                      XDims::h == YDims::h && XDims::w == YDims::w;
    static constexpr int TERM_RUN =
        TAP_MAJOR ? common_run(ALIGNED, GROUP_INPUTS, XStrides::n, XStrides::d, XStrides::h, XStrides::w) : 1;
    static constexpr int ROW_RUN =
        POINTWISE && Image::value && Image::step == 1 ? common_run(ALIGNED, IMAGE_PIXELS, XStrides::n, XStrides::c) : 1;
    static constexpr bool ADJACENT = TERM_RUN > 1;
    static constexpr bool REREAD = false;
    static constexpr Index ROWS = PIXELS;

    static CONV_INLINE Place row(Count pixel, Count group) {
        if constexpr (POINTWISE) return {pixel_offset<XStrides>(pixel) + Index(group) * GROUP_INPUTS * XStrides::c, {}};
        else return window_at(pixel, group);
    }
    static CONV_INLINE Place term(Count first, Count more) {
        if constexpr (TAPS == 1) return {Index(first + more) * XStrides::c, {}};
        else if constexpr (STEP_HAS_ONE_TAP) return step_to(channel_of(first) + more, tap_of(first));
        else return step_to(channel_of(first + more), tap_of(first + more));
    }
    static CONV_INLINE bool holds(Place row, Place term) { return inside(row, term); }
    static CONV_INLINE const Element* element(const Element* x, Place row, Place term) {
        // A gather has no constants to fold into its addresses, and an unsigned sum is not widened to 64 bits.
        if constexpr (TAPS == 1) return x + term.offset + row.offset;
        else return x + (Count(row.offset) + Count(term.offset));
    }
};

// AMD has no copy that runs in the background. There, a thread holds a step's reads in registers while it multiplies.
#ifdef __AMDGCN__
constexpr bool HELD = true;
// The compiler would otherwise move the reads down to their writes, to save registers.
CONV_INLINE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
#else
constexpr bool HELD = false;
CONV_INLINE void keep_order() {}
#endif

// Brings one operand's tiles into shared memory. `Tile` gives the layout there: the type `Stored`, the number of
// `ROWS`, the position `at(row, term)`, and how many rows or terms are adjacent. What lies past an operand's end is 0.
template <class Operand, class Tile, int Threads>
class Loader {
    using Stored = typename Tile::Stored;
    static constexpr int ROW_RUN = least(Operand::ROW_RUN, Tile::ROW_RUN);
    static constexpr int TERM_RUN = least(Operand::TERM_RUN, Tile::TERM_RUN);
    static constexpr int RUN = ROW_RUN * TERM_RUN;
    // Runs that are too short to copy, or that change type, pass through registers and are stored several at a time.
    static constexpr bool COPIED = !HELD && sizeof(Stored) == sizeof(Element) && RUN * sizeof(Element) >= 4;
    static constexpr int ITEM_TERMS = COPIED ? TERM_RUN : Tile::TERM_RUN;
    static constexpr int ROW_ITEMS = Tile::ROWS / ROW_RUN, TERM_ITEMS = TILE_K / ITEM_TERMS;
    // Neighbouring threads read neighbouring memory.
    static constexpr int TERM_LANES = least(TERM_ITEMS, Threads / (Operand::ADJACENT ? 1 : least(ROW_ITEMS, 32)));
    static constexpr int ROW_LANES = Threads / TERM_LANES, ROW_SPACING = ROW_LANES * ROW_RUN;
    static constexpr int OWN_ROWS = ceil_div(ROW_ITEMS, ROW_LANES), OWN_TERMS = TERM_ITEMS / TERM_LANES;

    const Element* source;
    Place rows[OWN_ROWS];
    Index rows_left;
    unsigned own_row, own_term;

public:
    CONV_INLINE Loader(const Element* source, Count group, Count first_row) : source(source) {
        const unsigned thread = threadIdx.x % Threads;
        own_row = (Operand::ADJACENT ? thread / TERM_LANES : thread % ROW_LANES) * ROW_RUN;
        own_term = (Operand::ADJACENT ? thread % TERM_LANES : thread / ROW_LANES) * ITEM_TERMS;
        rows_left = Operand::ROWS - Index(first_row + own_row);
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) rows[i] = Operand::row(first_row + own_row + i * ROW_SPACING, group);
    }

    // What a thread has read of a tile, and has yet to write.
    using Held = Pack<Element, RUN>[OWN_TERMS * OWN_ROWS][ITEM_TERMS / TERM_RUN];

    CONV_INLINE void load(Stored* tile, Count first) const {
        for_each_item([&](Item item) {
            Stored* const to = tile + item.at;
            if constexpr (COPIED) {
                const Run run = run_at(item, first, 0);
                start_copy<RUN, Operand::REREAD>(to, run.from, run.present);
            } else {
                write_item(to, [&](int t) { return read_at(item, first, t); });
            }
        });
    }

    CONV_INLINE void read(Held& held, Count first) const {
        for_each_item([&](Item item) {
#pragma unroll
            for (int t = 0; t < ITEM_TERMS; t += TERM_RUN) held[item.number][t / TERM_RUN] = read_at(item, first, t);
        });
    }

    CONV_INLINE void write(Stored* tile, const Held& held) const {
        for_each_item([&](Item item) {
            write_item(tile + item.at, [&](int t) { return held[item.number][t / TERM_RUN]; });
        });
    }

private:
    // What a thread writes to the tile in one access, from one run of the operand or several.
    struct Item {
        int number;
        bool exists;
        unsigned at, term;
        Place row;
    };
    struct Run {
        const Element* from;
        bool present;
    };

    template <class Visit>
    CONV_INLINE void for_each_item(Visit visit) const {
        if (ROW_LANES > ROW_ITEMS && own_row >= Tile::ROWS) return;
#pragma unroll
        for (int j = 0; j < OWN_TERMS; ++j) {
            const unsigned term = own_term + j * TERM_LANES * ITEM_TERMS;
#pragma unroll
            for (int i = 0; i < OWN_ROWS; ++i) {
                const bool exists = Operand::ROWS % Tile::ROWS == 0 || i * ROW_SPACING < rows_left;
                visit(Item{j * OWN_ROWS + i, exists, Tile::at(own_row + i * ROW_SPACING, term), term, rows[i]});
            }
        }
    }

    CONV_INLINE Run run_at(Item item, Count first, int t) const {
        const Place step = Operand::term(first, item.term + t);
        const bool present =
            item.exists & (TERMS % TILE_K == 0 || first + item.term + t < TERMS) & Operand::holds(item.row, step);
        return {Operand::element(source, item.row, step), present};
    }

    CONV_INLINE Pack<Element, RUN> read_at(Item item, Count first, int t) const {
        const Run run = run_at(item, first, t);
        return read_run<RUN>(run.from, run.present);
    }

    // `run_from(t)` gives the run that starts at the item's term t.
    template <class RunFrom>
    static CONV_INLINE void write_item(Stored* to, RunFrom run_from) {
        Pack<Stored, ROW_RUN * ITEM_TERMS> item;
#pragma unroll
        for (int t = 0; t < ITEM_TERMS; t += TERM_RUN) {
            const auto run = run_from(t);
#pragma unroll
            for (int k = 0; k < RUN; ++k) item[t + k] = Tile::convert(run[k]);
        }
        write_run(to, item);
    }
};

struct NoFetch {
    CONV_INLINE void operator()() const {}
};

// Runs `multiply(filters, windows, prefetch)` on each of the block's steps, while later ones are being loaded. It must
// call `prefetch()` once, which starts to load another. `Lag` steps may still be in use after it has returned.
// `FilterTile::publish()` is whatever a thread must do, beyond the barrier, before `multiply` can see its writes.
// The kernel's launch starts early, so its other reads wait for `fetch()`, which follows the first loads.
template <class FilterTile, class WindowTile, int Threads, int Lag = 0, class Multiply, class Fetch = NoFetch>
CONV_INLINE void for_each_step(const Work& work, const Element* x, const Element* w, void* shared, Multiply multiply,
                               Fetch fetch = {}) {
    // Where every step has a stage of its own, all are loaded at the start.
    constexpr bool AT_ONCE = !HELD && MOST_STEPS <= STAGES;
    constexpr int STAGE_SIZE = FilterTile::SIZE + WindowTile::SIZE, AHEAD = AT_ONCE ? MOST_STEPS : STAGES - 1 - Lag;
    auto* const stages = static_cast<typename FilterTile::Stored*>(shared);
    prefetch_filters(w);
    const Loader<Filters, FilterTile, Threads> filters(w, work.group, work.channel);
    const Loader<Windows, WindowTile, Threads> windows(x, work.group, work.column);
    const auto load = [&](Count step, int stage) {
        if (step < work.steps) {
            const Count first = first_term(work.first_step + step);
            windows.load(stages + stage * STAGE_SIZE + FilterTile::SIZE, first);
            filters.load(stages + stage * STAGE_SIZE, first);
        }
        end_batch();
    };
    ukd::await_earlier_launches();
#pragma unroll 1
    for (int step = 0; step < AHEAD; ++step) load(step, step);
    fetch();
    int ready = 0, vacant = AHEAD;
    const auto advance = [&](auto prefetch) {
        await_batches<AHEAD - 1>();
        FilterTile::publish();
        __syncthreads();
        const auto* stage = stages + ready * STAGE_SIZE;
        multiply(stage, stage + FilterTile::SIZE, prefetch);
        ready = ready == STAGES - 1 ? 0 : ready + 1;
        vacant = vacant == STAGES - 1 ? 0 : vacant + 1;
    };
    Count step = 0;
    // The last steps have a loop of their own. With a test between a read and its write, each read waits for the last.
#pragma unroll 1
    for (; HELD && step + AHEAD < work.steps; ++step) {
        typename decltype(filters)::Held held_filters;
        typename decltype(windows)::Held held_windows;
        auto* const stage = stages + vacant * STAGE_SIZE;
        advance([&] {
            const Count first = first_term(work.first_step + step + AHEAD);
            windows.read(held_windows, first);
            filters.read(held_filters, first);
            keep_order();
        });
        keep_order();
        windows.write(stage + FilterTile::SIZE, held_windows);
        filters.write(stage, held_filters);
    }
#pragma unroll 1
    for (; step < work.steps; ++step) {
        advance([&] {
            if constexpr (AT_ONCE) end_batch();
            else if constexpr (!HELD) load(step + AHEAD, vacant);
        });
    }
    ukd::admit_next_launch();
}

// A block is `Slices` teams of threads, each with its own part of every step's terms. This adds the teams' sums in
// order, and calls `store(index, sum)` once for each of a thread's runs, in one team or another.
template <int Slices, int TeamThreads, int Runs, int N, class Store>
CONV_INLINE void join_slices(const Pack<float, N> (&runs)[Runs], void* shared, Store store) {
    if constexpr (Slices == 1) {
#pragma unroll
        for (int run = 0; run < Runs; ++run) store(run, runs[run]);
    } else {
        const unsigned slice = threadIdx.x / TeamThreads;
        const auto quad = [&](unsigned team, unsigned run, int i) -> Pack<float, 4>& {
            const unsigned index = (team * Runs + run) * (N / 4) + i / 4;
            return static_cast<Pack<float, 4>*>(shared)[index * TeamThreads + threadIdx.x % TeamThreads];
        };
        __syncthreads();
#pragma unroll
        for (int run = 0; run < Runs; ++run) {
#pragma unroll
            for (int i = 0; i < N; i += 4) {
                quad(slice, run, i) = moved_quad(&runs[run][i]);
            }
        }
        __syncthreads();
        if (Slices > Runs && slice >= Runs) return;
#pragma unroll
        for (int turn = 0; turn < Runs; turn += Slices) {
            Pack<float, N> sum = {};
#pragma unroll
            for (int team = 0; team < Slices; ++team) {
#pragma unroll
                for (int i = 0; i < N; i += 4) {
                    const Pack<float, 4> part = quad(team, turn + slice, i);
#pragma unroll
                    for (int j = 0; j < 4; ++j) sum[i + j] += part[j];
                }
            }
            store(turn + slice, sum);
        }
    }
}

}  // namespace conv
