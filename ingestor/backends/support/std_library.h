// What kernels use of <utility>, <algorithm>, <array>, <limits>, <cstring> and <cmath>.
#pragma once
#include "std_constants.h"
#include "std_initializer_list.h"
#include "std_type_traits.h"

namespace ukd_std {

template <class T> constexpr remove_reference_t<T>&& move(T&& value) { return static_cast<remove_reference_t<T>&&>(value); }
template <class T> constexpr T&& forward(remove_reference_t<T>& value) { return static_cast<T&&>(value); }
template <class T>
constexpr void swap(T& a, T& b) {
    T first = static_cast<T&&>(a);
    a = static_cast<T&&>(b), b = static_cast<T&&>(first);
}

template <class T, class U> struct pair { T first; U second; };
template <class T, class U> constexpr pair<T, U> make_pair(T first, U second) { return {first, second}; }

template <class T, T... Values>
struct integer_sequence {
    using value_type = T;
    static constexpr size_t size() { return sizeof...(Values); }
};
namespace ukd_detail {
// Doubling keeps the depth of instantiation low.
template <class T, bool IsOdd, class Half> struct Doubled;
template <class T, bool IsOdd, T... I>
struct Doubled<T, IsOdd, integer_sequence<T, I...>>
    : conditional<IsOdd, integer_sequence<T, I..., T(sizeof...(I) + I)..., T(2 * sizeof...(I))>,
                  integer_sequence<T, I..., T(sizeof...(I) + I)...>> {};
template <class T, size_t N> struct Counted : Doubled<T, N % 2 == 1, typename Counted<T, N / 2>::type> {};
template <class T> struct Counted<T, 0> : type_identity<integer_sequence<T>> {};
template <class... Types> using Promoted = conditional_t<((sizeof(Types) <= 4 && !is_integral_v<Types>) && ...), float, double>;
}  // namespace ukd_detail
template <class T, T N> using make_integer_sequence = typename ukd_detail::Counted<T, N>::type;
template <size_t... Values> using index_sequence = integer_sequence<size_t, Values...>;
template <size_t N> using make_index_sequence = make_integer_sequence<size_t, N>;
template <class... Types> using index_sequence_for = make_index_sequence<sizeof...(Types)>;

template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> constexpr const T& clamp(const T& x, const T& low, const T& high) { return x < low ? low : high < x ? high : x; }
#define UKD_EXTREME(name)                                            \
    template <class T>                                               \
    constexpr T name(std::initializer_list<T> values) {              \
        T best = *values.begin();                                    \
        for (const T& value : values) best = ukd_std::name(best, value); \
        return best;                                                 \
    }
UKD_EXTREME(min) UKD_EXTREME(max)
#undef UKD_EXTREME

template <class T, size_t N>
struct array {
    using value_type = T;
    T elements[N ? N : 1];
    constexpr size_t size() const { return N; }
    constexpr void fill(const T& value) { for (T& element : *this) element = value; }
#define UKD_ACCESS(qualifier)                                                       \
    constexpr qualifier T& operator[](size_t i) qualifier { return elements[i]; }   \
    constexpr qualifier T& front() qualifier { return elements[0]; }                \
    constexpr qualifier T& back() qualifier { return elements[N - 1]; }             \
    constexpr qualifier T* data() qualifier { return elements; }                    \
    constexpr qualifier T* begin() qualifier { return elements; }                   \
    constexpr qualifier T* end() qualifier { return elements + N; }
    UKD_ACCESS() UKD_ACCESS(const)
#undef UKD_ACCESS
};

using ::memcpy, ::memset, ::printf;

}  // namespace ukd_std

namespace std {

// It has no members for a type that it does not know, where the standard's would give zeros.
template <class T, class = void> struct numeric_limits { static constexpr bool is_specialized = false; };
template <class T> struct numeric_limits<const T, ukd_std::enable_if_t<!ukd_std::is_integral_v<T>>> : numeric_limits<T> {};

template <class T>
struct numeric_limits<T, ukd_std::enable_if_t<ukd_std::is_integral_v<T>>> {
    static constexpr bool is_specialized = true, is_integer = true, is_exact = true, is_signed = T(-1) < T(0);
    static constexpr bool has_infinity = false, has_quiet_NaN = false;
    static constexpr int radix = 2, digits = T(2) == T(1) ? 1 : 8 * sizeof(T) - is_signed;
    static constexpr T max() { return T(~0ull >> (64 - digits)); }
    static constexpr T min() { return is_signed ? T(-1 - max()) : T(0); }
    static constexpr T lowest() { return min(); }
    static constexpr T epsilon() { return 0; }
    static constexpr T infinity() { return 0; }
    static constexpr T quiet_NaN() { return 0; }
};

#define UKD_LIMITS(T, bits, least, most, step, tiniest)                                                     \
    template <>                                                                                             \
    struct numeric_limits<T> {                                                                              \
        static constexpr bool is_specialized = true, is_integer = false, is_exact = false, is_signed = true; \
        static constexpr bool has_infinity = true, has_quiet_NaN = true;                                    \
        static constexpr int radix = 2, digits = bits;                                                      \
        static constexpr T min() { return least; }                                                          \
        static constexpr T max() { return most; }                                                           \
        static constexpr T lowest() { return -most; }                                                       \
        static constexpr T epsilon() { return step; }                                                       \
        static constexpr T denorm_min() { return tiniest; }                                                 \
        static constexpr T infinity() { return INFINITY; }                                                  \
        static constexpr T quiet_NaN() { return NAN; }                                                      \
    };
UKD_LIMITS(float, FLT_MANT_DIG, FLT_MIN, FLT_MAX, FLT_EPSILON, FLT_TRUE_MIN)
UKD_LIMITS(double, DBL_MANT_DIG, DBL_MIN, DBL_MAX, DBL_EPSILON, DBL_TRUE_MIN)
#undef UKD_LIMITS

// As in <cmath>, an integer or a mix of types is computed in double.
#define UKD_MATH(name)                                                                   \
    using ::name##f;                                                                     \
    template <class... Types>                                                            \
    __device__ inline auto name(Types... values) {                                       \
        if constexpr (sizeof(ukd_std::ukd_detail::Promoted<Types...>) == 4) return ::name##f(float(values)...); \
        else return ::name(double(values)...);                                           \
    }
UKD_MATH(fabs) UKD_MATH(sqrt) UKD_MATH(cbrt) UKD_MATH(floor) UKD_MATH(ceil) UKD_MATH(trunc) UKD_MATH(round) UKD_MATH(rint)
UKD_MATH(nearbyint) UKD_MATH(exp) UKD_MATH(exp2) UKD_MATH(expm1) UKD_MATH(log) UKD_MATH(log2) UKD_MATH(log10) UKD_MATH(log1p)
UKD_MATH(erf) UKD_MATH(erfc) UKD_MATH(sin) UKD_MATH(cos) UKD_MATH(tan) UKD_MATH(asin) UKD_MATH(acos) UKD_MATH(atan)
UKD_MATH(sinh) UKD_MATH(cosh) UKD_MATH(tanh) UKD_MATH(asinh) UKD_MATH(acosh) UKD_MATH(atanh) UKD_MATH(tgamma) UKD_MATH(lgamma)
UKD_MATH(logb) UKD_MATH(ilogb) UKD_MATH(lrint) UKD_MATH(llrint) UKD_MATH(lround) UKD_MATH(llround) UKD_MATH(fmin) UKD_MATH(fmax)
UKD_MATH(pow) UKD_MATH(fmod) UKD_MATH(copysign) UKD_MATH(atan2) UKD_MATH(hypot) UKD_MATH(fdim) UKD_MATH(remainder)
UKD_MATH(nextafter) UKD_MATH(fma)
#undef UKD_MATH
using ::abs, ::labs, ::llabs, ::isnan, ::isinf, ::isfinite, ::signbit;
using ::ldexp, ::ldexpf, ::scalbn, ::scalbnf, ::frexp, ::frexpf, ::modf, ::modff;

}  // namespace std
