// <type_traits>. `std::` finds these names only where neither the compiler nor the source has put its own in std.
#pragma once
#include "std_integers.h"

namespace ukd_std {}
namespace std { using namespace ukd_std; }
namespace __hip_internal { using namespace ukd_std; }

namespace ukd_std {

template <class T, T Value>
struct integral_constant {
    static constexpr T value = Value;
    using value_type = T;
    using type = integral_constant;
    constexpr operator T() const { return Value; }
    constexpr T operator()() const { return Value; }
};
template <bool Value> using bool_constant = std::integral_constant<bool, Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;
template <class...> using void_t = void;
template <class T> struct type_identity { using type = T; };
template <class T> T&& declval() noexcept;

template <bool, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> : type_identity<T> {};
template <bool Is, class T = void> using enable_if_t = typename enable_if<Is, T>::type;
template <bool, class T, class U> struct conditional : type_identity<T> {};
template <class T, class U> struct conditional<false, T, U> : type_identity<U> {};
template <bool Is, class T, class U> using conditional_t = typename conditional<Is, T, U>::type;

#define UKD_CHANGE(name, ...)                                          \
    template <class T> struct name : type_identity<__VA_ARGS__> {};    \
    template <class T> using name##_t = typename name<T>::type;
#define UKD_STRIP(name, ...) template <class T> struct name<__VA_ARGS__> : type_identity<T> {};
#define UKD_TEST(name, ...)                                            \
    template <class T> constexpr bool name##_v = __VA_ARGS__;          \
    template <class T> struct name : bool_constant<name##_v<T>> {};
#define UKD_RELATION(name, ...)                                        \
    template <class T, class U> constexpr bool name##_v = __VA_ARGS__; \
    template <class T, class U> struct name : bool_constant<name##_v<T, U>> {};

UKD_CHANGE(remove_const, T) UKD_STRIP(remove_const, const T)
UKD_CHANGE(remove_volatile, T) UKD_STRIP(remove_volatile, volatile T)
UKD_CHANGE(remove_reference, T) UKD_STRIP(remove_reference, T&) UKD_STRIP(remove_reference, T&&)
UKD_CHANGE(remove_pointer, T) UKD_STRIP(remove_pointer, T*) UKD_STRIP(remove_pointer, T* const)
UKD_STRIP(remove_pointer, T* volatile) UKD_STRIP(remove_pointer, T* const volatile)
UKD_CHANGE(remove_extent, T) UKD_STRIP(remove_extent, T[])
template <class T, size_t N> struct remove_extent<T[N]> : type_identity<T> {};
UKD_CHANGE(remove_cv, remove_const_t<remove_volatile_t<T>>)
UKD_CHANGE(remove_cvref, remove_cv_t<remove_reference_t<T>>)
UKD_CHANGE(add_const, const T) UKD_CHANGE(add_volatile, volatile T) UKD_CHANGE(add_cv, const volatile T)
UKD_CHANGE(add_pointer, remove_reference_t<T>*) UKD_CHANGE(add_lvalue_reference, T&) UKD_CHANGE(add_rvalue_reference, T&&)
UKD_CHANGE(underlying_type, __underlying_type(T))

namespace ukd_detail {
template <class T, class U> constexpr bool same = false;
template <class T> constexpr bool same<T, T> = true;
template <class T, class... Types> constexpr bool among = (same<remove_cv_t<T>, Types> || ...);
template <class T> __device__ void take(T);
template <class T, class U, class = void> constexpr bool converts = among<T, void> && among<U, void>;
template <class T, class U> constexpr bool converts<T, U, decltype(take<U>(declval<T>()))> = true;
template <class T, class Char, class Short, class Int, class Long, class LongLong>
using of_rank = conditional_t<among<T, long long, unsigned long long>, LongLong,
    conditional_t<sizeof(T) == 1, Char, conditional_t<sizeof(T) == 2, Short, conditional_t<sizeof(T) == 4, Int, Long>>>>;
template <class T, class U> using as_const_as = conditional_t<same<T, const T>, const U, U>;
}  // namespace ukd_detail

UKD_RELATION(is_same, ukd_detail::same<T, U>)
UKD_RELATION(is_base_of, __is_base_of(T, U))
UKD_RELATION(is_convertible, ukd_detail::converts<T, U>)
UKD_TEST(is_void, ukd_detail::among<T, void>)
UKD_TEST(is_null_pointer, ukd_detail::among<T, decltype(nullptr)>)
UKD_TEST(is_integral, ukd_detail::among<T, bool, char, signed char, unsigned char, wchar_t, char16_t, char32_t, short,
                                        unsigned short, int, unsigned, long, unsigned long, long long, unsigned long long>)
#if defined(UKD_HIP) || defined(UKD_NATIVE16)
UKD_TEST(is_floating_point, ukd_detail::among<T, float, double, long double, _Float16>)
#else
UKD_TEST(is_floating_point, ukd_detail::among<T, float, double, long double>)
#endif
UKD_TEST(is_arithmetic, is_integral_v<T> || is_floating_point_v<T>)
UKD_TEST(is_signed, is_floating_point_v<T> || conditional_t<is_integral_v<T>, T, unsigned>(-1) < 0)
UKD_TEST(is_unsigned, is_integral_v<T> && !is_signed_v<T>)
UKD_TEST(is_const, !is_same_v<T, remove_const_t<T>>) UKD_TEST(is_volatile, !is_same_v<T, remove_volatile_t<T>>)
UKD_TEST(is_pointer, !is_same_v<T, remove_pointer_t<T>>) UKD_TEST(is_array, !is_same_v<T, remove_extent_t<T>>)
UKD_TEST(is_reference, !is_same_v<T, remove_reference_t<T>>)
UKD_TEST(is_lvalue_reference, is_reference_v<T> && is_same_v<T, conditional_t<is_void_v<T>, int, T>&>)
UKD_TEST(is_rvalue_reference, is_reference_v<T> && !is_lvalue_reference_v<T>)
UKD_TEST(is_function, !is_const_v<const T> && !is_reference_v<T>)
UKD_TEST(is_enum, __is_enum(T)) UKD_TEST(is_class, __is_class(T)) UKD_TEST(is_union, __is_union(T))
UKD_TEST(is_empty, __is_empty(T)) UKD_TEST(is_trivial, __is_trivial(T))
UKD_TEST(is_trivially_copyable, __is_trivially_copyable(T)) UKD_TEST(is_standard_layout, __is_standard_layout(T))
UKD_TEST(is_fundamental, is_arithmetic_v<T> || is_void_v<T> || is_null_pointer_v<T>)
UKD_TEST(is_scalar, is_arithmetic_v<T> || is_enum_v<T> || is_pointer_v<T> || is_null_pointer_v<T>)
UKD_TEST(negation, !T::value)
template <class T, class... From> constexpr bool is_constructible_v = __is_constructible(T, From...);
template <class T, class... From> struct is_constructible : bool_constant<is_constructible_v<T, From...>> {};
template <class... Tests> constexpr bool conjunction_v = (bool(Tests::value) && ...);
template <class... Tests> struct conjunction : bool_constant<conjunction_v<Tests...>> {};
template <class... Tests> constexpr bool disjunction_v = (bool(Tests::value) || ...);
template <class... Tests> struct disjunction : bool_constant<disjunction_v<Tests...>> {};
template <class T> constexpr size_t alignment_of_v = alignof(T);
template <class T> struct alignment_of : std::integral_constant<size_t, alignof(T)> {};

UKD_CHANGE(decay, conditional_t<is_array_v<remove_reference_t<T>> || is_function_v<remove_reference_t<T>>,
                                remove_extent_t<remove_reference_t<T>>*, remove_cvref_t<T>>)
UKD_CHANGE(make_signed, ukd_detail::as_const_as<T, ukd_detail::of_rank<T, signed char, short, int, long, long long>>)
UKD_CHANGE(make_unsigned, ukd_detail::as_const_as<
    T, ukd_detail::of_rank<T, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long>>)
#undef UKD_CHANGE
#undef UKD_STRIP
#undef UKD_TEST
#undef UKD_RELATION

template <class T, class... Others> struct common_type : decay<T> {};
template <class T, class U, class... Others>
struct common_type<T, U, Others...> : common_type<decltype(true ? declval<T>() : declval<U>()), Others...> {};
template <class... Types> using common_type_t = typename common_type<Types...>::type;

}  // namespace ukd_std
