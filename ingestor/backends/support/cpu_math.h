// Vector types, mathematical functions and bit intrinsics for the cpu back end.
#pragma once

using size_t = decltype(sizeof 0);

#define UKD_VECTORS(name, T)                                                       \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                             \
    struct name##3 { T x, y, z; };                                                 \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };  \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                     \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }             \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
UKD_VECTORS(char, signed char) UKD_VECTORS(uchar, unsigned char)
UKD_VECTORS(short, short) UKD_VECTORS(ushort, unsigned short)
UKD_VECTORS(int, int) UKD_VECTORS(uint, unsigned)
UKD_VECTORS(longlong, long long) UKD_VECTORS(ulonglong, unsigned long long)
UKD_VECTORS(float, float) UKD_VECTORS(double, double)

#define UKD_UNARY(name)                        \
    extern "C" float name##f(float) noexcept;  \
    extern "C" double name(double) noexcept;   \
    inline float name(float x) { return name##f(x); }
UKD_UNARY(fabs) UKD_UNARY(sqrt) UKD_UNARY(cbrt) UKD_UNARY(floor) UKD_UNARY(ceil) UKD_UNARY(trunc)
UKD_UNARY(round) UKD_UNARY(rint) UKD_UNARY(nearbyint) UKD_UNARY(exp) UKD_UNARY(exp2) UKD_UNARY(expm1)
UKD_UNARY(log) UKD_UNARY(log2) UKD_UNARY(log10) UKD_UNARY(log1p) UKD_UNARY(erf) UKD_UNARY(erfc)
UKD_UNARY(sin) UKD_UNARY(cos) UKD_UNARY(tan) UKD_UNARY(asin) UKD_UNARY(acos) UKD_UNARY(atan)
UKD_UNARY(sinh) UKD_UNARY(cosh) UKD_UNARY(tanh)
#undef UKD_UNARY

#define UKD_BINARY(name)                              \
    extern "C" float name##f(float, float) noexcept;  \
    extern "C" double name(double, double) noexcept;  \
    inline float name(float x, float y) { return name##f(x, y); }
UKD_BINARY(fmin) UKD_BINARY(fmax) UKD_BINARY(pow) UKD_BINARY(fmod) UKD_BINARY(copysign) UKD_BINARY(atan2)
UKD_BINARY(hypot)
#undef UKD_BINARY

extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;
extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t) noexcept;
extern "C" void* memset(void*, int, size_t) noexcept;

inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
template <class T> inline T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> inline bool isnan(T x) { return __builtin_isnan(double(x)); }
template <class T> inline bool isinf(T x) { return __builtin_isinf(double(x)); }
template <class T> inline bool isfinite(T x) { return __builtin_isfinite(double(x)); }
template <class T> inline bool signbit(T x) { return __builtin_signbit(double(x)); }
template <class T> inline T abs(T x) { return x <= 0 ? 0 - x : x; }

// As on a GPU, these prefer a number to NaN.
template <class T, class U> constexpr auto min(T x, U y) { return y < x || x != x ? y : x; }
template <class T, class U> constexpr auto max(T x, U y) { return y > x || x != x ? y : x; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return static_cast<unsigned long long>(x) * y >> 32; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
    return static_cast<unsigned __int128>(x) * y >> 64;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

namespace ukd_cpu {

// Not inlined: a kernel converts in many places, and compile time matters more here than run time.
__attribute__((noinline, const)) inline float widen_half(unsigned short half) {
    const unsigned sign = (half & 0x8000u) << 16, rest = (half & 0x7fffu) << 13;
    if (rest >= 0x0f800000u) return __uint_as_float(sign | 0x7f800000u | rest);
    if (rest < 0x00800000u) return __uint_as_float(sign | __float_as_uint((half & 0x3ff) * 0x1p-24f));
    return __uint_as_float(sign | (rest + (112u << 23)));
}

__attribute__((noinline, const)) inline unsigned short narrow_half(float value) {
    const unsigned sign = __float_as_uint(value) >> 16 & 0x8000u, rest = __float_as_uint(value) & 0x7fffffffu;
    if (rest > 0x7f800000u) return sign | 0x7e00u;
    if (rest >= 0x47800000u) return sign | 0x7c00u;
    // Floats near 0.5 are as far apart as subnormal halves are, so the addition does the rounding.
    if (rest < 0x38800000u) return sign | (__float_as_uint(__uint_as_float(rest) + 0.5f) & 0xffffu);
    return sign | (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1)) >> 13;
}

}  // namespace ukd_cpu
