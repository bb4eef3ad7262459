// The test harness's own kernels. They fill and judge buffers where they lie, so that a check moves
// next to nothing to the host. Types are run-time values, so each is compiled once per device.
#include "ukd.h"

using ukd::i64;
using u64 = unsigned long long;

// Elements of `bytes` each, from element `origin` of a buffer. Axes come innermost first, and the last
// has the extent 0. ingestor/trial/probes.py writes these structs.
struct View {
    char* buffer;
    i64 bytes, origin;
    struct { i64 extent, stride; } axes[32];

    __device__ __forceinline__ i64 position(i64 index) const {
        i64 found = origin;
        int axis = 0;
        for (; axes[axis].extent; ++axis) {
            found += index % axes[axis].extent * axes[axis].stride;
            index /= axes[axis].extent;
        }
        return found + index * axes[axis].stride;
    }

    // The elements, if they are a plain array of words. Most work is on those, and a processor does it in vectors.
    __device__ __forceinline__ u64* words() const {
        return bytes == 8 && !origin && !axes[0].extent && axes[0].stride == 1 ? (u64*)buffer : nullptr;
    }

    __device__ __forceinline__ u64 read(i64 at) const {
        if (bytes == 8) return ((const u64*)buffer)[at];
        if (bytes == 4) return ((const unsigned*)buffer)[at];
        return bytes == 2 ? ((const unsigned short*)buffer)[at] : ((const unsigned char*)buffer)[at];
    }

    __device__ __forceinline__ void write(i64 at, u64 bits) const {
        if (bytes == 8) ((u64*)buffer)[at] = bits;
        else if (bytes == 4) ((unsigned*)buffer)[at] = bits;
        else if (bytes == 2) ((unsigned short*)buffer)[at] = bits;
        else buffer[at] = bits;
    }
};

// Calls `visit` with each of this thread's indices below `count`.
template <class Visit>
__device__ __forceinline__ void for_each_index(i64 count, Visit visit) {
    const i64 first = i64(blockIdx.x) * (BLOCK * ITEMS), end = first + BLOCK * ITEMS;
    for (i64 index = first + threadIdx.x, stop = end < count ? end : count; index < stop; index += BLOCK) visit(index);
}

struct Copy {
    i64 count;
    u64 fill;  // written where `from` has no buffer
    View to, from;
};

extern "C" __global__ __launch_bounds__(BLOCK) void trial_copy(const Copy job) {
    if (u64* words = job.to.words(); words && !job.from.buffer)
        return for_each_index(job.count, [words, fill = job.fill](i64 index) { words[index] = fill; });
    for_each_index(job.count, [&](i64 index) {
        job.to.write(job.to.position(index), job.from.buffer ? job.from.read(job.from.position(index)) : job.fill);
    });
}

enum Format { FLOAT, HALF, BFLOAT16, DOUBLE, INT32, INT64, BYTE };

// One slot per thread of a block, so that atomics seldom collide. A `first` holds the complement of an index.
struct Tally {
    unsigned digest[BLOCK], unwritten[BLOCK], first_unwritten[BLOCK], wrong[BLOCK], first_wrong[BLOCK];
};

struct Inspection {
    i64 count;
    u64 poison;
    Tally* tally;
    const float* values;  // with none, nothing is compared
    const float* bounds;
    i64 format;
    const float* scale;  // the largest finite value, then what each byte means; with none, only the digest is taken
    View view;
};

union Wide {
    u64 bits;
    double value;
};

__device__ __forceinline__ float decode(const Inspection& job, u64 bits) {
    switch (job.format) {
        case FLOAT: return __uint_as_float(bits);
        case HALF: return ukd::to_float(ukd::HALF{(unsigned short)bits});
        case BFLOAT16: return ukd::to_float(ukd::BFLOAT16{(unsigned short)bits});
        case DOUBLE: return Wide{bits}.value;
        case INT32: return int(bits);
        case INT64: return i64(bits);
        default: return job.scale[1 + bits];
    }
}

__device__ __forceinline__ bool agrees(float found, float value, float bound, float largest) {
    if (found == value || fabsf(found - value) <= bound) return true;
    if (value != value) return found != found;
    // An infinity is right for a value that may round past the end of the type.
    return fabsf(found) > largest && (found > 0 ? value : -value) + bound >= largest;
}

// The digest covers what is not poison, and where it lies.
__device__ __forceinline__ unsigned digest_of(u64 bits, i64 at, u64 poison) {
    const u64 mixed = (bits + at * 0x9e3779b97f4a7c15ull) * 0xbf58476d1ce4e5b9ull;
    return bits == poison ? 0 : unsigned((mixed ^ mixed >> 32) * 0x94d049bb133111ebull >> 32) | 1;
}

extern "C" __global__ __launch_bounds__(BLOCK) void trial_inspect(const Inspection job) {
    unsigned digest = 0, unwritten = 0, first_unwritten = 0, wrong = 0, first_wrong = 0;
    if (const u64* words = job.view.words(); words && !job.scale)
        for_each_index(job.count, [&](i64 index) { digest += digest_of(words[index], index, job.poison); });
    else for_each_index(job.count, [&](i64 index) {
        const i64 at = job.view.position(index);
        const u64 bits = job.view.read(at);
        digest += digest_of(bits, at, job.poison);
        if (!job.scale) return;
        // A negative bound marks an element that is no part of the result. If it is infinite, a write is wrong.
        if (job.values && job.bounds[index] < 0) {
            if (job.bounds[index] == __uint_as_float(0xff800000) && bits != job.poison && !wrong++) first_wrong = ~unsigned(index);
            return;
        }
        const bool right = !job.values || agrees(decode(job, bits), job.values[index], job.bounds[index], job.scale[0]);
        // Any byte may be a true result, so there poison counts only where it is also wrong.
        if (bits == job.poison && (job.format != BYTE || !right)) {
            if (!unwritten++) first_unwritten = ~unsigned(index);
        } else if (!right) {
            if (!wrong++) first_wrong = ~unsigned(index);
        }
    });
    Tally& tally = *job.tally;
    if (digest) atomicAdd(tally.digest + threadIdx.x, digest);
    if (unwritten) {
        atomicAdd(tally.unwritten + threadIdx.x, unwritten);
        atomicMax(tally.first_unwritten + threadIdx.x, first_unwritten);
    }
    if (wrong) {
        atomicAdd(tally.wrong + threadIdx.x, wrong);
        atomicMax(tally.first_wrong + threadIdx.x, first_wrong);
    }
}
