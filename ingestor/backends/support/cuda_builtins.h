// The builtins of GCC and Clang that kernels use and NVRTC lacks.
#pragma once

#define __builtin_inff() __builtin_bit_cast(float, 0x7f800000u)
#define __builtin_inf() double(__builtin_inff())
#define __builtin_huge_valf __builtin_inff
#define __builtin_huge_val __builtin_inf
#define __builtin_nanf(payload) __builtin_bit_cast(float, 0x7fc00000u)
#define __builtin_nan(payload) double(__builtin_nanf(payload))
#define __builtin_trap __trap
#define __builtin_popcount __popc
#define __builtin_popcountll __popcll
#define __builtin_ffs __ffs
#define __builtin_clz __clz
#define __builtin_clzll __clzll
#define __builtin_ctz(bits) (__ffs(bits) - 1)
#define __builtin_ctzll(bits) (__ffsll(bits) - 1)
#define __builtin_memcpy ::memcpy
#define __builtin_memset ::memset
#define __builtin_isnan ::isnan
#define __builtin_isinf ::isinf
#define __builtin_isfinite ::isfinite
#define __builtin_fabsf ::fabsf
#define __builtin_fmaf ::fmaf
#define __builtin_fminf ::fminf
#define __builtin_fmaxf ::fmaxf
#define __builtin_sqrtf ::sqrtf
#define __builtin_expf ::expf
#define __builtin_exp2f ::exp2f
#define __builtin_logf ::logf
#define __builtin_log2f ::log2f
#define __builtin_floorf ::floorf
#define __builtin_ceilf ::ceilf
#define __builtin_truncf ::truncf
#define __builtin_rintf ::rintf
#define __builtin_copysignf ::copysignf
