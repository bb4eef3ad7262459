// The functions that <hip/hip_fp16.h> and <hip/hip_bf16.h> share. Each includes this file, with UKD_ONE16 as its
// type, UKD_TWO16 as a pair of them, and UKD_NAMED(before, after) to put the type's name between two words.

#define UKD_EACH(name, pair_name, ...)                                                      \
    UKD_SUPPLY UKD_ONE16 name(UKD_ONE16 value) { const float a = value; return __VA_ARGS__; } \
    UKD_SUPPLY UKD_TWO16 pair_name(UKD_TWO16 a) { return {name(a.x), name(a.y)}; }
#define UKD_MATH(name, function) UKD_EACH(h##name, h2##name, function(a))
UKD_MATH(ceil, ceilf) UKD_MATH(floor, floorf) UKD_MATH(trunc, truncf) UKD_MATH(rint, rintf) UKD_MATH(sin, sinf)
UKD_MATH(cos, cosf) UKD_MATH(exp, expf) UKD_MATH(exp2, exp2f) UKD_MATH(log, logf) UKD_MATH(log2, log2f)
UKD_MATH(log10, log10f) UKD_MATH(sqrt, sqrtf) UKD_MATH(rsqrt, rsqrtf)
UKD_EACH(hexp10, h2exp10, powf(10, a)) UKD_EACH(hrcp, h2rcp, 1 / a)
UKD_EACH(__habs, __habs2, fabsf(a)) UKD_EACH(__hneg, __hneg2, -a)
#undef UKD_MATH
#undef UKD_EACH

#define UKD_BOTH(name, pair_name, Result, ...)                                                            \
    UKD_SUPPLY Result name(UKD_ONE16 one, UKD_ONE16 two) { const float a = one, b = two; return __VA_ARGS__; } \
    UKD_SUPPLY UKD_TWO16 pair_name(UKD_TWO16 a, UKD_TWO16 b) { return {float(name(a.x, b.x)), float(name(a.y, b.y))}; }
#define UKD_ARITHMETIC(name, sign)                 \
    UKD_BOTH(name, name##2, UKD_ONE16, a sign b)   \
    UKD_BOTH(name##_sat, name##2_sat, UKD_ONE16, fminf(fmaxf(a sign b, 0), 1))
#define UKD_COMPARE(name, sign)                                                                                   \
    UKD_BOTH(__h##name, __h##name##2, bool, a sign b && a == a && b == b)                                         \
    UKD_BOTH(__h##name##u, __h##name##u2, bool, a sign b || a != a || b != b)                                     \
    UKD_SUPPLY bool __hb##name##2(UKD_TWO16 a, UKD_TWO16 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
    UKD_SUPPLY bool __hb##name##u2(UKD_TWO16 a, UKD_TWO16 b) { return __h##name##u(a.x, b.x) && __h##name##u(a.y, b.y); }
UKD_ARITHMETIC(__hadd, +) UKD_ARITHMETIC(__hsub, -) UKD_ARITHMETIC(__hmul, *) UKD_BOTH(__hdiv, __h2div, UKD_ONE16, a / b)
UKD_BOTH(__hmax, __hmax2, UKD_ONE16, fmaxf(a, b)) UKD_BOTH(__hmin, __hmin2, UKD_ONE16, fminf(a, b))
UKD_BOTH(__hmax_nan, __hmax2_nan, UKD_ONE16, a != a || a > b ? a : b)
UKD_BOTH(__hmin_nan, __hmin2_nan, UKD_ONE16, a != a || a < b ? a : b)
UKD_COMPARE(eq, ==) UKD_COMPARE(ne, !=) UKD_COMPARE(lt, <) UKD_COMPARE(le, <=) UKD_COMPARE(gt, >) UKD_COMPARE(ge, >=)
#undef UKD_COMPARE
#undef UKD_ARITHMETIC
#undef UKD_BOTH

UKD_SUPPLY UKD_ONE16 __hfma(UKD_ONE16 a, UKD_ONE16 b, UKD_ONE16 c) { return fmaf(a, b, c); }
UKD_SUPPLY UKD_ONE16 __hfma_sat(UKD_ONE16 a, UKD_ONE16 b, UKD_ONE16 c) { return fminf(fmaxf(fmaf(a, b, c), 0), 1); }
UKD_SUPPLY UKD_TWO16 __hfma2(UKD_TWO16 a, UKD_TWO16 b, UKD_TWO16 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
UKD_SUPPLY bool __hisnan(UKD_ONE16 a) { return isnan(float(a)); }
UKD_SUPPLY bool __hisinf(UKD_ONE16 a) { return isinf(float(a)); }
UKD_SUPPLY UKD_TWO16 __hisnan2(UKD_TWO16 a) { return {float(__hisnan(a.x)), float(__hisnan(a.y))}; }

UKD_SUPPLY UKD_ONE16 UKD_NAMED(__float2, _rn)(float a) { return a; }
UKD_SUPPLY UKD_ONE16 UKD_NAMED(__float2, _rz)(float a) { return ukd_hip::rounded<UKD_ONE16>(a, 0); }
UKD_SUPPLY UKD_ONE16 UKD_NAMED(__float2, _ru)(float a) { return ukd_hip::rounded<UKD_ONE16>(a, 1); }
UKD_SUPPLY UKD_ONE16 UKD_NAMED(__float2, _rd)(float a) { return ukd_hip::rounded<UKD_ONE16>(a, -1); }
#define UKD_WHOLE(name, T)                                                 \
    UKD_SUPPLY UKD_ONE16 UKD_NAMED(__##name##2, _rn)(T a) { return float(a); } \
    UKD_SUPPLY T UKD_NAMED(__, 2##name##_rz)(UKD_ONE16 a) { return float(a); } \
    UKD_SUPPLY T UKD_NAMED(__, 2##name##_rn)(UKD_ONE16 a) { return UKD_TO_WHOLE16(rintf, a); } \
    UKD_SUPPLY T UKD_NAMED(__, 2##name##_ru)(UKD_ONE16 a) { return UKD_TO_WHOLE16(ceilf, a); } \
    UKD_SUPPLY T UKD_NAMED(__, 2##name##_rd)(UKD_ONE16 a) { return UKD_TO_WHOLE16(floorf, a); }
UKD_WHOLE(short, short) UKD_WHOLE(ushort, unsigned short) UKD_WHOLE(int, int) UKD_WHOLE(uint, unsigned)
UKD_WHOLE(ll, long long) UKD_WHOLE(ull, unsigned long long)
#undef UKD_WHOLE
UKD_SUPPLY short UKD_NAMED(__, _as_short)(UKD_ONE16 a) { return __builtin_bit_cast(short, a); }
UKD_SUPPLY unsigned short UKD_NAMED(__, _as_ushort)(UKD_ONE16 a) { return __builtin_bit_cast(unsigned short, a); }
UKD_SUPPLY UKD_ONE16 UKD_NAMED(__short_as_, )(short bits) { return __builtin_bit_cast(UKD_ONE16, bits); }
UKD_SUPPLY UKD_ONE16 UKD_NAMED(__ushort_as_, )(unsigned short bits) { return __builtin_bit_cast(UKD_ONE16, bits); }

UKD_SUPPLY UKD_TWO16 UKD_NAMED(make_, 2)(UKD_ONE16 x, UKD_ONE16 y) { return {x, y}; }
UKD_SUPPLY UKD_TWO16 UKD_NAMED(__halves2, 2)(UKD_ONE16 x, UKD_ONE16 y) { return {x, y}; }
UKD_SUPPLY UKD_TWO16 UKD_NAMED(__floats2, 2_rn)(float x, float y) { return {x, y}; }
UKD_SUPPLY UKD_TWO16 UKD_NAMED(__float2, 2_rn)(float a) { return {a, a}; }
UKD_SUPPLY UKD_TWO16 UKD_NAMED(__float22, 2_rn)(float2 a) { return {a.x, a.y}; }
UKD_SUPPLY float2 UKD_NAMED(__, 22float2)(UKD_TWO16 a) { return make_float2(a.x, a.y); }
UKD_SUPPLY float __low2float(UKD_TWO16 a) { return a.x; }
UKD_SUPPLY float __high2float(UKD_TWO16 a) { return a.y; }
UKD_SUPPLY UKD_ONE16 UKD_NAMED(__low2, )(UKD_TWO16 a) { return a.x; }
UKD_SUPPLY UKD_ONE16 UKD_NAMED(__high2, )(UKD_TWO16 a) { return a.y; }
UKD_SUPPLY UKD_TWO16 UKD_NAMED(__low2, 2)(UKD_TWO16 a) { return {a.x, a.x}; }
UKD_SUPPLY UKD_TWO16 UKD_NAMED(__high2, 2)(UKD_TWO16 a) { return {a.y, a.y}; }
UKD_SUPPLY UKD_TWO16 UKD_NAMED(__lows2, 2)(UKD_TWO16 a, UKD_TWO16 b) { return {a.x, b.x}; }
UKD_SUPPLY UKD_TWO16 UKD_NAMED(__highs2, 2)(UKD_TWO16 a, UKD_TWO16 b) { return {a.y, b.y}; }
UKD_SUPPLY UKD_TWO16 __lowhigh2highlow(UKD_TWO16 a) { return {a.y, a.x}; }

#undef UKD_ONE16
#undef UKD_TWO16
#undef UKD_NAMED
#undef UKD_TO_WHOLE16
