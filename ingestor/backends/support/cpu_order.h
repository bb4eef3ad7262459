// The order in which a launch's blocks, warps and lanes take their turns. With the seed zero, each counts upwards.
#pragma once

namespace ukd_cpu::order {

struct Random {
    unsigned long long state;

    // SplitMix64.
    size_t below(size_t limit) {
        unsigned long long bits = state += 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        return (bits ^ bits >> 31) % limit;
    }
};

static unsigned warps[max_warps], lanes[64];

inline void arrange(Random& random, unsigned* items, unsigned count) {
    for (unsigned i = 0; i < count; ++i) {
        const unsigned place = random.state ? random.below(i + 1) : i;
        items[i] = items[place];
        items[place] = i;
    }
}

inline void arrange_threads(Random& random, unsigned count, unsigned warp_size, unsigned* threads) {
    const unsigned warp_count = (count + warp_size - 1) / warp_size;
    arrange(random, warps, warp_count), arrange(random, lanes, warp_size);
    for (unsigned i = 0; i < warp_count * warp_size; ++i)
        if (const unsigned thread = warps[i / warp_size] * warp_size + lanes[i % warp_size]; thread < count) *threads++ = thread;
}

// Visits every block once, in steps that have no factor in common with their count.
struct Blocks {
    size_t count, at = 0, step = 1;

    Blocks(Random& random, size_t count) : count(count) {
        if (!random.state || count < 2) return;
        at = random.below(count);
        do step = random.below(count);
        while (common_factor(step, count) != 1);
    }

    size_t next() {
        const size_t block = at;
        at += step;
        if (at >= count) at -= count;
        return block;
    }

    static size_t common_factor(size_t a, size_t b) { return b ? common_factor(b, a % b) : a; }
};

}  // namespace ukd_cpu::order
