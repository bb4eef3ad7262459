// HIP's wave functions and AMD's builtins, for the imitation of an AMD target.
// Each builtin is a macro, which is how `__has_builtin` finds it, and exists only on the archs that have it.
#pragma once

namespace ukd_cpu::amd {

inline Exchanged exchange(Site site, unsigned value, unsigned source) { return module.sync_warp(site, ~0ull, value, source); }

#define UKD_SHUFFLE(name, source)                                        \
    template <class T>                                                   \
    inline T name(T value, int lane, int width = warpSize, UKD_CALLER) { \
        return shuffle({file, line}, ~0ull, value, source(lane, width)); \
    }
UKD_SHUFFLE(shfl, lane_at) UKD_SHUFFLE(shfl_up, lane_up) UKD_SHUFFLE(shfl_down, lane_down) UKD_SHUFFLE(shfl_xor, lane_xor)
#undef UKD_SHUFFLE

inline Lanes ballot(int vote, UKD_CALLER) { return exchange({file, line}, vote, 0).votes; }
inline int any(int vote, UKD_CALLER) { return ballot(vote, file, line) != 0; }
inline int all(int vote, UKD_CALLER) { return ballot(!vote, file, line) == 0; }
inline void wave_barrier(UKD_CALLER) { ballot(0, file, line); }

inline int readfirstlane(int value, UKD_CALLER) { return exchange({file, line}, value, first_lane).value; }

inline int readlane(int value, int source, UKD_CALLER) {
    if (readfirstlane(source, file, line) != source) module.fail({file, line}, "the lanes of a wave ask readlane for different lanes");
    return exchange({file, line}, value, source % 64u).value;
}

inline int permute(Site site, int value, unsigned source) {
    const Exchanged received = exchange(site, value, source);
    return received.members >> source & 1 ? received.value : 0;
}

inline int ds_bpermute(int address, int value, UKD_CALLER) { return permute({file, line}, value, address / 4u % warpSize); }

inline int ds_swizzle(int value, unsigned pattern, UKD_CALLER) {
    const unsigned own = lane();
    if (pattern >> 8 == 0x80) return permute({file, line}, value, (own & ~3) | (pattern >> own % 4 * 2 & 3));
    if (pattern >= 0x8000) module.fail({file, line}, "this pattern of __builtin_amdgcn_ds_swizzle is not imitated");
    return permute({file, line}, value, (own & 32) | (((own & pattern) | pattern >> 5) ^ pattern >> 10) % 32);
}

template <int FirstLane>
inline unsigned mbcnt(unsigned mask, unsigned start) {
    return start + __popcll(Lanes(mask) << FirstLane & ((Lanes(1) << lane()) - 1));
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

// As with the real builtins, any vector of the right size is taken as bits.
template <class T, size_t Bytes>
constexpr bool is_vector = sizeof(T) == Bytes && !__is_class(T) && !__is_union(T);

template <class A, class B>
inline float fdot2(A a, B b, float sum, bool clamp, UKD_CALLER) {
    static_assert(is_vector<A, 4> && is_vector<B, 4>, "fdot2 takes vectors of two halves");
    if (clamp) module.fail({file, line}, "the clamp of __builtin_amdgcn_fdot2 is not imitated");
    const unsigned x = __builtin_bit_cast(unsigned, a), y = __builtin_bit_cast(unsigned, b);
    return widen_half(x) * widen_half(y) + widen_half(x >> 16) * widen_half(y >> 16) + sum;
}

template <class T>
inline T nontemporal_load(const T* address) {
    static_assert(!__is_class(T), "a nontemporal access takes a number or a vector_size vector, not a struct");
    return *address;
}

template <class U, class T>
inline void nontemporal_store(U value, T* address) {
    static_assert(!__is_class(T), "a nontemporal access takes a number or a vector_size vector, not a struct");
    *address = value;
}

template <class... Operands> inline void hint(Operands...) {}
inline void fence(int, const char*) { __threadfence(); }

// Not inlined, so that a kernel with many of them compiles quickly.
template <Layout Lanes, Format Element, unsigned Size, unsigned Terms, class A, class B, class Sums>
__attribute__((noinline, no_sanitize("thread"))) Sums multiply(A a, B b, Sums sums, UKD_CALLER) {
    constexpr size_t bytes = Terms * (Element == Format::f32 ? 4 : 2);
    static_assert(is_vector<A, bytes> && is_vector<B, bytes>, "A or B is not a vector of the size that this instruction takes");
    static_assert(is_vector<Sums, Size * Size / warpSize * 4>, "C is not a vector of the size that this instruction takes");
    const Product product = {Lanes, Element, Size, Terms, &a, &b, reinterpret_cast<float*>(&sums)};
    module.multiply({file, line}, &product);
    return sums;
}

template <Format Element, unsigned Size, unsigned Terms, class A, class B, class Sums>
inline Sums mfma(A a, B b, Sums sums, int cbsz, int abid, int blgp, UKD_CALLER) {
    if (cbsz || abid || blgp) module.fail({file, line}, "an MFMA whose last three arguments are not 0 is not imitated");
    if constexpr (Element == Format::f32) return multiply<Layout::mfma, Element, Size, Terms>(float(a), float(b), sums, file, line);
    else return multiply<Layout::mfma, Element, Size, Terms>(a, b, sums, file, line);
}

}  // namespace ukd_cpu::amd

#undef __ballot
#undef __any
#undef __all
#define __ballot ukd_cpu::amd::ballot
#define __any ukd_cpu::amd::any
#define __all ukd_cpu::amd::all
#define __shfl ukd_cpu::amd::shfl
#define __shfl_up ukd_cpu::amd::shfl_up
#define __shfl_down ukd_cpu::amd::shfl_down
#define __shfl_xor ukd_cpu::amd::shfl_xor
inline unsigned __lane_id() { return ukd_cpu::lane(); }

#define __builtin_amdgcn_readfirstlane ukd_cpu::amd::readfirstlane
#define __builtin_amdgcn_readlane ukd_cpu::amd::readlane
#define __builtin_amdgcn_ds_bpermute ukd_cpu::amd::ds_bpermute
#define __builtin_amdgcn_ds_swizzle ukd_cpu::amd::ds_swizzle
#define __builtin_amdgcn_mbcnt_lo ukd_cpu::amd::mbcnt<0>
#define __builtin_amdgcn_mbcnt_hi ukd_cpu::amd::mbcnt<32>
#define __builtin_amdgcn_s_barrier __syncthreads
#define __builtin_amdgcn_wave_barrier ukd_cpu::amd::wave_barrier
#define __builtin_amdgcn_fence ukd_cpu::amd::fence
#define __builtin_amdgcn_sched_barrier ukd_cpu::amd::hint
#define __builtin_amdgcn_sched_group_barrier ukd_cpu::amd::hint
#define __builtin_amdgcn_s_setprio ukd_cpu::amd::hint
#define __builtin_amdgcn_s_waitcnt ukd_cpu::amd::hint
#define __builtin_amdgcn_rcpf ukd_cpu::amd::rcp
#define __builtin_amdgcn_rsqf ukd_cpu::amd::rsq
#define __builtin_amdgcn_exp2f ukd_cpu::amd::exp2
#define __builtin_amdgcn_fmed3f ukd_cpu::amd::fmed3
#define __builtin_amdgcn_perm ukd_cpu::amd::perm
#define __builtin_amdgcn_fdot2 ukd_cpu::amd::fdot2
#define __builtin_nontemporal_load ukd_cpu::amd::nontemporal_load
#define __builtin_nontemporal_store ukd_cpu::amd::nontemporal_store

#define UKD_MFMA(format, size, terms) ukd_cpu::amd::mfma<ukd_cpu::Format::format, size, terms>
#define UKD_WMMA(layout, format, terms) ukd_cpu::amd::multiply<ukd_cpu::Layout::layout, ukd_cpu::Format::format, 16, terms>

#if __gfx908__ || __gfx90a__ || __gfx940__ || __gfx941__ || __gfx942__ || __gfx950__
#define __builtin_amdgcn_mfma_f32_16x16x16f16 UKD_MFMA(f16, 16, 4)
#define __builtin_amdgcn_mfma_f32_32x32x8f16 UKD_MFMA(f16, 32, 4)
#define __builtin_amdgcn_mfma_f32_16x16x4f32 UKD_MFMA(f32, 16, 1)
#define __builtin_amdgcn_mfma_f32_32x32x2f32 UKD_MFMA(f32, 32, 1)
#ifndef __gfx908__
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k UKD_MFMA(bf16, 16, 4)
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k UKD_MFMA(bf16, 32, 4)
#endif
#endif

#ifdef __gfx950__
#define __builtin_amdgcn_mfma_f32_16x16x32_f16 UKD_MFMA(f16, 16, 8)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16 UKD_MFMA(bf16, 16, 8)
#define __builtin_amdgcn_mfma_f32_32x32x16_f16 UKD_MFMA(f16, 32, 8)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf16 UKD_MFMA(bf16, 32, 8)
#endif

#ifdef __GFX11__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 UKD_WMMA(wmma_gfx11, f16, 16)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 UKD_WMMA(wmma_gfx11, bf16, 16)
#endif

#if __gfx1200__ || __gfx1201__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 UKD_WMMA(wmma_gfx12, f16, 8)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 UKD_WMMA(wmma_gfx12, bf16, 8)
#endif
