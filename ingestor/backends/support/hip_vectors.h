// The arithmetic of float4 and its kind, which HIPRTC has built in. A number counts for every element.
#pragma once
#include "hip_real16.h"

#ifdef UKD_CPU
UKD_VECTORS(long, long) UKD_VECTORS(ulong, unsigned long)
struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 other) : x(other.x), y(other.y), z(other.z) {}
};
#define UKD_SINGLE(name)                        \
    struct name##1 { decltype(name##2::x) x; }; \
    inline name##1 make_##name##1(decltype(name##2::x) x) { return {x}; }
#else
#define UKD_SINGLE(name)
#endif

namespace ukd_hip {
// The number of elements, or zero for a type that is no vector.
template <class T> constexpr int length = 0;

template <class A, class B, bool = (length<A> && !is_class<B>), bool = (length<B> && !is_class<A>)> struct Common {};
template <class A> struct Common<A, A, false, false> : Enabled<length<A> != 0, A> {};
template <class A, class B> struct Common<A, B, true, false> { using type = A; };
template <class A, class B> struct Common<A, B, false, true> { using type = B; };
template <class A, class B> using VectorOf = typename Common<A, B>::type;

template <class V, int I, class T>
__device__ constexpr auto element(const T& value) {
    if constexpr (length<T> == 0) return decltype(V::x)(value);
    else if constexpr (I == 0) return value.x;
    else if constexpr (I == 1) return value.y;
    else if constexpr (I == 2) return value.z;
    else return value.w;
}

template <class V, class A, class B, class Operation>
__device__ constexpr V combine(const A& a, const B& b, Operation operation) {
    V result{};
    result.x = operation(element<V, 0>(a), element<V, 0>(b));
    if constexpr (length<V> > 1) result.y = operation(element<V, 1>(a), element<V, 1>(b));
    if constexpr (length<V> > 2) result.z = operation(element<V, 2>(a), element<V, 2>(b));
    if constexpr (length<V> > 3) result.w = operation(element<V, 3>(a), element<V, 3>(b));
    return result;
}
}  // namespace ukd_hip

#define UKD_LENGTH(name, count) template <> inline constexpr int ukd_hip::length<name##count> = count;
#define UKD_FAMILY(name) UKD_SINGLE(name) UKD_LENGTH(name, 1) UKD_LENGTH(name, 2) UKD_LENGTH(name, 3) UKD_LENGTH(name, 4)
UKD_FAMILY(char) UKD_FAMILY(uchar) UKD_FAMILY(short) UKD_FAMILY(ushort) UKD_FAMILY(int) UKD_FAMILY(uint) UKD_FAMILY(long)
UKD_FAMILY(ulong) UKD_FAMILY(longlong) UKD_FAMILY(ulonglong) UKD_FAMILY(float) UKD_FAMILY(double)
#undef UKD_FAMILY
#undef UKD_LENGTH
#undef UKD_SINGLE

#define UKD_OPERATOR(sign)                                                                        \
    template <class A, class B>                                                                   \
    __device__ constexpr ukd_hip::VectorOf<A, B> operator sign(const A& a, const B& b) {          \
        return ukd_hip::combine<ukd_hip::VectorOf<A, B>>(a, b, [](auto x, auto y) { return x sign y; }); \
    }                                                                                             \
    template <class A, class B>                                                                   \
    __device__ constexpr ukd_hip::If<ukd_hip::length<A> != 0, ukd_hip::VectorOf<A, B>&> operator sign##=(A& a, const B& b) { \
        return a = a sign b;                                                                      \
    }
UKD_OPERATOR(+) UKD_OPERATOR(-) UKD_OPERATOR(*) UKD_OPERATOR(/) UKD_OPERATOR(%)
UKD_OPERATOR(&) UKD_OPERATOR(|) UKD_OPERATOR(^) UKD_OPERATOR(<<) UKD_OPERATOR(>>)
#undef UKD_OPERATOR

template <class V> __device__ constexpr ukd_hip::VectorOf<V, V> operator-(const V& a) { return a * -1; }
template <class V> __device__ constexpr ukd_hip::VectorOf<V, V> operator~(const V& a) { return a ^ -1; }

template <class A, class B, class V = ukd_hip::VectorOf<A, B>>
__device__ constexpr bool operator==(const A& a, const B& b) {
    bool equal = true;
    ukd_hip::combine<V>(a, b, [&](auto x, auto y) { return equal &= x == y; });
    return equal;
}
template <class A, class B, class = ukd_hip::VectorOf<A, B>>
__device__ constexpr bool operator!=(const A& a, const B& b) { return !(a == b); }
