// Finds two accesses to shared memory, one of them a write, that nothing puts in order.
// A clock ticks whenever threads meet, and each part of the memory remembers its last write and two reads.
#pragma once

namespace ukd_cpu::races {

using Time = unsigned long long;

struct Event {
    Time time;
    int place;  // The code's distance from the module.
    unsigned short thread;
    unsigned char access;
};

struct Race {
    Event first, second;
};

struct Cell {
    Event write, read, other_read;
};

// What a warp did before `met` is ordered for its own lanes. A fence and then an atomic `released` it to other warps,
// which have `acquired` it with an atomic of their own.
struct Warp {
    Time met, fenced, released, acquired;
};

constexpr unsigned widest_shift = 4, widest = 1 << widest_shift, max_bytes = max_shared_bytes + 2 * widest;

// A cell stands for 2^shift bytes: as many as the narrowest access of the launch so far.
static Cell cells[max_bytes];
static unsigned shift, static_offset, total_bytes, warp_shift;
static Time now, block_met;
static Warp warps[max_warps];
// When each thread last heard from each lane of its warp, through exchanges whose masks leave lanes out.
static Time heard[max_threads][32];

// Threads that all store one value do no harm, and a value is known only after the store.
static struct {
    Race race;
    const void* address;
    size_t bytes;
    char before[widest];
} overwrite;

inline void meet_block() { block_met = ++now; }

inline void begin_launch(const Module& kernel) {
    static_offset = (kernel.watched[0].bytes + widest - 1) & -widest;
    total_bytes = min(static_offset + kernel.watched[1].bytes, max_bytes);
    shift = widest_shift, warp_shift = __builtin_ctz(kernel.warp_size), overwrite.bytes = 0;
    meet_block();
}

inline void meet_warp(unsigned warp, Lanes mask, Lanes members) {
    ++now;
    if (unsigned(mask) == ~0u) return void(warps[warp].met = now);
    if (!total_bytes) return;
    for (unsigned lane = 0; lane < 32; ++lane) {
        Time latest = members >> lane & 1 ? now : 0;
        for (Lanes rest = members; rest; rest &= rest - 1) latest = max(latest, heard[warp * 32 + __builtin_ctzll(rest)][lane]);
        for (Lanes rest = members; rest; rest &= rest - 1) heard[warp * 32 + __builtin_ctzll(rest)][lane] = latest;
    }
}

inline void fence(unsigned thread) { warps[thread >> warp_shift].fenced = ++now; }

__attribute__((always_inline)) inline bool precedes(const Event& event, unsigned thread) {
    if (event.time < block_met || event.thread == thread) return true;
    const Warp &theirs = warps[event.thread >> warp_shift], &own = warps[thread >> warp_shift];
    if (event.time < theirs.released && event.time < own.acquired) return true;
    return &theirs == &own && (event.time < own.met || event.time < heard[thread][event.thread % 32]);
}

// Gives the race between the last two writes, if the second changed what the first had stored.
inline const Race* settle() {
    const size_t bytes = overwrite.bytes;
    overwrite.bytes = 0;
    return bytes && __builtin_memcmp(overwrite.address, overwrite.before, bytes) ? &overwrite.race : nullptr;
}

inline void narrow_cells(unsigned narrower) {
    for (unsigned i = (total_bytes + (1 << narrower) - 1) >> narrower; i--;) cells[i] = cells[i >> (shift - narrower)];
    shift = narrower;
}

// An atomic counts as a read: it clashes with a plain write, but kernels rightly peek at what atomics update.
inline const Race* access(const Module& kernel, size_t address, size_t bytes, Access kind, int place) {
    static Race race;
    if (kind != Access::read && settle()) return &overwrite.race;
    const size_t dynamic = address - kernel.watched[0].start;
    const size_t offset = dynamic < kernel.watched[0].bytes ? dynamic : static_offset + address - kernel.watched[1].start;
    if (!bytes || offset + bytes > total_bytes) return nullptr;
    if ((offset | bytes) & ((1 << shift) - 1)) narrow_cells(__builtin_ctzll(offset | bytes));
    const unsigned thread = kernel.thread, warp = thread >> warp_shift;
    if (kind == Access::atomic) warps[warp].released = warps[warp].fenced, warps[warp].acquired = ++now;
    const Event event = {now, place, static_cast<unsigned short>(thread), static_cast<unsigned char>(kind)};
    Cell *const first = cells + (offset >> shift), *const end = first + (bytes >> shift);
    for (Cell* cell = first; cell < end; ++cell) {
        if (!precedes(cell->write, thread)) {
            if (kind != Access::write || bytes > widest) return &(race = {cell->write, event});
            // The bytes that clash may be only some of those that are written.
            const char* clash = reinterpret_cast<char*>(address) + ((cell - first) << shift);
            if (!overwrite.bytes) overwrite.race = {cell->write, event}, overwrite.address = clash;
            overwrite.bytes = clash + (1 << shift) - static_cast<const char*>(overwrite.address);
            memcpy(overwrite.before, overwrite.address, overwrite.bytes);
        }
        if (kind == Access::write) {
            if (!precedes(cell->read, thread)) return &(race = {cell->read, event});
            if (!precedes(cell->other_read, thread)) return &(race = {cell->other_read, event});
            cell->write = event;
            continue;
        }
        // Of three reads, one from another warp is kept, since fewer things can order it.
        if (!precedes(cell->read, thread) && (cell->read.thread >> warp_shift != warp || precedes(cell->other_read, thread)))
            cell->other_read = cell->read;
        cell->read = event;
    }
    return nullptr;
}

}  // namespace ukd_cpu::races
