// AMD's builtins that need no matrix core, for the other compilers. A wave has `warpSize` lanes.
// Each builtin is a macro, which is how `__has_builtin` finds it.
#pragma once

namespace ukd_amd {

#ifdef UKD_CPU
#define UKD_SITE const char* file = __builtin_FILE(), unsigned line = __builtin_LINE()
using ukd_cpu::lane, ukd_cpu::Site;

inline void fail(Site site, const char* cause) { ukd_cpu::module.fail(site, cause); }
inline ukd_cpu::Exchanged exchange(Site site, unsigned value, unsigned source) {
    return ukd_cpu::module.sync_warp(site, ukd_cpu::active_lanes, value, source);
}
inline void wave_barrier(UKD_SITE) { exchange({file, line}, 0, 0); }
inline int readfirstlane(int value, UKD_SITE) { return exchange({file, line}, value, ukd_cpu::first_lane).value; }

inline int permute(Site site, int value, unsigned source, int if_absent = 0) {
    const ukd_cpu::Exchanged received = exchange(site, value, source);
    return received.members >> source & 1 ? received.value : if_absent;
}
#else
#define UKD_SITE const char* file = nullptr, unsigned line = 0
struct Site {
    const char* file;
    unsigned line;
};

inline unsigned lane() { return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % warpSize; }
inline void fail(Site, const char*) { __trap(); }
inline void wave_barrier() { __syncwarp(); }

inline int readfirstlane(int value, UKD_SITE) {
    const unsigned active = __activemask();
    return __shfl_sync(active, value, __ffs(active) - 1);
}

inline int permute(Site, int value, unsigned source, int if_absent = 0) {
    const unsigned active = __activemask();
    const int received = __shfl_sync(active, value, source);
    return active >> source & 1 ? received : if_absent;
}
#endif

inline int readlane(int value, int source, UKD_SITE) {
    if (readfirstlane(source, file, line) != source) fail({file, line}, "the lanes of a wave ask readlane for different lanes");
    return permute({file, line}, value, source % unsigned(warpSize), ~0);
}

inline int ds_bpermute(int address, int value, UKD_SITE) { return permute({file, line}, value, address / 4u % warpSize); }

inline int ds_swizzle(int value, unsigned pattern, UKD_SITE) {
    const unsigned own = lane();
    if (pattern >> 8 == 0x80) return permute({file, line}, value, (own & ~3) | (pattern >> own % 4 * 2 & 3));
    if (pattern >= 0x8000) fail({file, line}, "this pattern of __builtin_amdgcn_ds_swizzle is not imitated");
    return permute({file, line}, value, (own & 32) | (((own & pattern) | pattern >> 5) ^ pattern >> 10) % 32);
}

template <int FirstLane>
inline unsigned mbcnt(unsigned mask, unsigned start) {
    return start + __popcll(1ull * mask << FirstLane & ((1ull << lane()) - 1));
}

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float rcp(float x) { return flushed(1 / flushed(x)); }
inline float rsq(float x) { return rsqrtf(flushed(x)); }
inline float exp2(float x) { return flushed(exp2f(x)); }

// With a NaN among them, the instruction gives the least of the others.
inline float fmed3(float a, float b, float c) {
    return a != a || b != b || c != c ? min(min(a, b), c) : max(min(a, b), min(max(a, b), c));
}

inline unsigned perm(unsigned high, unsigned low, unsigned selectors) {
    const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 32; i += 8) {
        const unsigned pick = selectors >> i & 0xff;
        const unsigned ones = pick < 8 || pick >= 12 ? pick > 12 : bytes >> (16 * (pick - 8) + 15) & 1;
        result |= (pick < 8 ? bytes >> 8 * pick & 0xff : ones * 0xff) << i;
    }
    return result;
}

inline float widen_half(unsigned short bits) { return ukd::to_float(ukd::HALF{bits}); }

// As with the real builtins, any vector of the right size is taken as bits.
template <class T, size_t Bytes, class = void>
constexpr bool is_vector = sizeof(T) == Bytes && !__is_class(T) && !__is_union(T);
template <class T, size_t Bytes>
constexpr bool is_vector<T, Bytes, typename T::is_vector> = sizeof(T) == Bytes;

template <class A, class B>
inline float fdot2(A a, B b, float sum, bool clamp, UKD_SITE) {
    static_assert(is_vector<A, 4> && is_vector<B, 4>, "fdot2 takes vectors of two halves");
    if (clamp) fail({file, line}, "the clamp of __builtin_amdgcn_fdot2 is not imitated");
    const unsigned x = __builtin_bit_cast(unsigned, a), y = __builtin_bit_cast(unsigned, b);
    return widen_half(x) * widen_half(y) + widen_half(x >> 16) * widen_half(y >> 16) + sum;
}

template <class T>
inline T nontemporal_load(const T* address) {
    static_assert(is_vector<T, sizeof(T)>, "a nontemporal access takes a number or one of Clang's vectors, not a struct");
    return *address;
}

template <class U, class T>
inline void nontemporal_store(U value, T* address) {
    static_assert(is_vector<T, sizeof(T)>, "a nontemporal access takes a number or one of Clang's vectors, not a struct");
    *address = value;
}

template <class... Operands> inline void hint(Operands...) {}
inline void fence(int, const char*) { __threadfence(); }

}  // namespace ukd_amd
#undef UKD_SITE

template <int = 0> inline unsigned __lane_id() { return ukd_amd::lane(); }

#define __builtin_amdgcn_readfirstlane ukd_amd::readfirstlane
#define __builtin_amdgcn_readlane ukd_amd::readlane
#define __builtin_amdgcn_ds_bpermute ukd_amd::ds_bpermute
#define __builtin_amdgcn_ds_swizzle ukd_amd::ds_swizzle
#define __builtin_amdgcn_mbcnt_lo ukd_amd::mbcnt<0>
#define __builtin_amdgcn_mbcnt_hi ukd_amd::mbcnt<32>
#define __builtin_amdgcn_s_barrier __syncthreads
#define __builtin_amdgcn_wave_barrier ukd_amd::wave_barrier
#define __builtin_amdgcn_fence ukd_amd::fence
#define __builtin_amdgcn_sched_barrier ukd_amd::hint
#define __builtin_amdgcn_sched_group_barrier ukd_amd::hint
#define __builtin_amdgcn_s_setprio ukd_amd::hint
#define __builtin_amdgcn_s_waitcnt ukd_amd::hint
#define __builtin_amdgcn_rcpf ukd_amd::rcp
#define __builtin_amdgcn_rsqf ukd_amd::rsq
#define __builtin_amdgcn_exp2f ukd_amd::exp2
#define __builtin_amdgcn_fmed3f ukd_amd::fmed3
#define __builtin_amdgcn_perm ukd_amd::perm
#define __builtin_amdgcn_fdot2 ukd_amd::fdot2
#define __builtin_nontemporal_load ukd_amd::nontemporal_load
#define __builtin_nontemporal_store ukd_amd::nontemporal_store
#define __builtin_amdgcn_sqrtf sqrtf
#define __builtin_amdgcn_logf log2f
#ifndef __ATOMIC_RELAXED
enum { __ATOMIC_RELAXED, __ATOMIC_CONSUME, __ATOMIC_ACQUIRE, __ATOMIC_RELEASE, __ATOMIC_ACQ_REL, __ATOMIC_SEQ_CST };
#endif
