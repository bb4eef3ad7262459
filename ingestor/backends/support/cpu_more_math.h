// The rarer functions and intrinsics that HIPRTC and NVRTC have built in. A source's own function beats a template.
#pragma once

namespace ukd_cpu {
// A GPU's conversion saturates, and gives zero for NaN.
template <class T>
inline T saturated(double x) {
    constexpr T most = T(~0ull >> (64 - 8 * sizeof(T) + (T(-1) < 0))), least = ~most;
    return x != x ? 0 : x >= double(most) ? most : x <= double(least) ? least : T(x);
}
}  // namespace ukd_cpu

#define UKD_DEFINE template <int = 0> inline
#define UKD_LIBRARY(name, parameters, ...)                                                       \
    UKD_DEFINE auto name##f parameters(float) { return __builtin_##name##f(__VA_ARGS__); }       \
    UKD_DEFINE auto name parameters(float) { return __builtin_##name##f(__VA_ARGS__); }          \
    UKD_DEFINE auto name parameters(double) { return __builtin_##name(__VA_ARGS__); }
#define UKD_ONE(T) (T x)
#define UKD_TWO(T) (T x, T y)
#define UKD_AND_INT(T) (T x, int y)
#define UKD_AND_INT_OUT(T) (T x, int* y)
#define UKD_AND_OUT(T) (T x, T* y)
#define UKD_UNARY(name) UKD_LIBRARY(name, UKD_ONE, x)
UKD_UNARY(asinh) UKD_UNARY(acosh) UKD_UNARY(atanh) UKD_UNARY(tgamma) UKD_UNARY(lgamma) UKD_UNARY(logb) UKD_UNARY(ilogb)
UKD_UNARY(lrint) UKD_UNARY(llrint) UKD_UNARY(lround) UKD_UNARY(llround)
UKD_LIBRARY(fdim, UKD_TWO, x, y) UKD_LIBRARY(remainder, UKD_TWO, x, y) UKD_LIBRARY(nextafter, UKD_TWO, x, y)
UKD_LIBRARY(ldexp, UKD_AND_INT, x, y) UKD_LIBRARY(scalbn, UKD_AND_INT, x, y)
UKD_LIBRARY(frexp, UKD_AND_INT_OUT, x, y) UKD_LIBRARY(modf, UKD_AND_OUT, x, y)

#define UKD_FORMULA(name, ...)                                      \
    UKD_DEFINE double name(double x) { return __VA_ARGS__; }        \
    UKD_DEFINE float name##f(float x) { return name(double(x)); }
UKD_FORMULA(exp10, pow(10.0, x)) UKD_FORMULA(rcbrt, 1 / cbrt(x)) UKD_FORMULA(normcdf, erfc(-x / sqrt(2.0)) / 2)
UKD_FORMULA(sinpi, x == rint(x) ? 0 * x : sin(fmod(x, 2.0) * acos(-1.0))) UKD_FORMULA(cospi, sinpi(fmod(x, 2.0) + 0.5))
template <class T> inline void sincos(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }
UKD_DEFINE void sincosf(float x, float* sine, float* cosine) { sincos(x, sine, cosine); }
UKD_DEFINE void __sincosf(float x, float* sine, float* cosine) { sincos(x, sine, cosine); }
UKD_DEFINE long labs(long x) { return abs(x); }
UKD_DEFINE long long llabs(long long x) { return abs(x); }

#define UKD_FAST(name) UKD_DEFINE float __##name(float x) { return name(x); }
UKD_FAST(sinf) UKD_FAST(cosf) UKD_FAST(tanf) UKD_FAST(exp10f) UKD_FAST(log2f) UKD_FAST(log10f)
UKD_DEFINE float __powf(float x, float y) { return powf(x, y); }
UKD_DEFINE float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
UKD_DEFINE float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
UKD_DEFINE double __fma_rn(double x, double y, double z) { return fma(x, y, z); }

// The volatile result keeps the compiler from fusing two of these into one rounding.
#define UKD_ROUNDED(name, T, sign) UKD_DEFINE T name(T x, T y) { volatile T result = x sign y; return result; }
#define UKD_ARITHMETIC(letter, T)                                                   \
    UKD_ROUNDED(__##letter##add_rn, T, +) UKD_ROUNDED(__##letter##sub_rn, T, -)     \
    UKD_ROUNDED(__##letter##mul_rn, T, *) UKD_ROUNDED(__##letter##div_rn, T, /)     \
    UKD_DEFINE T __##letter##rcp_rn(T x) { return 1 / x; }                          \
    UKD_DEFINE T __##letter##sqrt_rn(T x) { return sqrt(x); }
UKD_ARITHMETIC(f, float) UKD_ARITHMETIC(d, double)

#define UKD_TO_WHOLE(name, T, rounding)                                                               \
    UKD_DEFINE T __float2##name(float x) { return ukd_cpu::saturated<T>(rounding(x)); }               \
    UKD_DEFINE T __double2##name(double x) { return ukd_cpu::saturated<T>(rounding(x)); }
#define UKD_CONVERSIONS(name, T)                                                    \
    UKD_TO_WHOLE(name##_rn, T, rint) UKD_TO_WHOLE(name##_rz, T, trunc)              \
    UKD_TO_WHOLE(name##_ru, T, ceil) UKD_TO_WHOLE(name##_rd, T, floor)              \
    UKD_DEFINE float __##name##2float_rn(T x) { return x; }
UKD_CONVERSIONS(int, int) UKD_CONVERSIONS(uint, unsigned) UKD_CONVERSIONS(ll, long long) UKD_CONVERSIONS(ull, unsigned long long)
UKD_DEFINE float __double2float_rn(double x) { return x; }

UKD_DEFINE unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }
UKD_DEFINE int __mul24(unsigned x, unsigned y) { return unsigned(int(x << 8) >> 8) * unsigned(int(y << 8) >> 8); }
UKD_DEFINE int __mulhi(int x, int y) { return 1ll * x * y >> 32; }
UKD_DEFINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
UKD_DEFINE int __ffsll(long long x) { return __builtin_ffsll(x); }
UKD_DEFINE unsigned long long __brevll(unsigned long long x) {
    unsigned long long reversed = 0;
    for (int i = 0; i < 64; ++i) reversed = reversed << 1 | (x >> i & 1);
    return reversed;
}
UKD_DEFINE unsigned __brev(unsigned x) { return __brevll(x) >> 32; }
UKD_DEFINE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) << by % 32 >> 32; }
UKD_DEFINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) >> by % 32; }
UKD_DEFINE void __threadfence_system() { __threadfence(); }
#undef UKD_DEFINE
