// HIP's wave functions and AMD's matrix instructions, for the imitation of an AMD target.
// Each builtin is a macro, which is how `__has_builtin` finds it, and exists only on the archs that have it.
#pragma once
#include "amd_builtins.h"

namespace ukd_cpu::amd {

using ukd_amd::exchange, ukd_amd::is_vector;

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

typedef float Floats __attribute__((vector_size(32)));

// The sums are every other half of C, from the first or the second. They are rounded once, at the end.
template <class A, class B, class Halves>
inline Halves wmma_in_halves(A a, B b, Halves c, bool second, UKD_CALLER) {
    static_assert(is_vector<Halves, 32>, "C is not a vector of the size that this instruction takes");
    Floats sums;
    unsigned short* halves = reinterpret_cast<unsigned short*>(&c) + second;
    for (int i = 0; i < 8; ++i) sums[i] = widen_half(halves[2 * i]);
    sums = multiply<Layout::wmma_gfx11, Format::f16, 16, 16>(a, b, sums, file, line);
    for (int i = 0; i < 8; ++i) halves[2 * i] = narrow_half(sums[i]);
    return c;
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
#define __builtin_amdgcn_wmma_f16_16x16x16_f16_w32 ukd_cpu::amd::wmma_in_halves
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 UKD_WMMA(wmma_gfx11, f16, 16)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 UKD_WMMA(wmma_gfx11, bf16, 16)
#endif

#if __gfx1200__ || __gfx1201__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 UKD_WMMA(wmma_gfx12, f16, 8)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 UKD_WMMA(wmma_gfx12, bf16, 8)
#endif
