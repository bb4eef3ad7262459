// The operations of ukd's core language. An operation is unknown if an argument is, unless its comment says otherwise.
// Arithmetic on Ints is exact, and a final result that is no 64-bit Int or finite Float is unknown.
#pragma once

#include <cmath>
#include <numeric>

#include "select/values.h"

namespace ukd::core {

using Wide = __int128;
using Numbers = std::initializer_list<Any>;

template <class... T> bool areKnown(const T&... x) { return (isKnown(x) && ...); }
inline Int fitted(Wide x, bool known = true) { return Int(int64_t(x), known && x == int64_t(x)); }
inline Float ifFinite(double x, bool known = true) { return Float(x, known && std::isfinite(x)); }
inline uint64_t magnitude(int64_t x) { return x < 0 ? 0 - uint64_t(x) : x; }

// Logic and choices. These look at unknown arguments.

template <class... T> Bool allOf(T... x) { return (isFalse(x) || ...) ? Bool(false) : Bool(true, areKnown(x...)); }
template <class... T> Bool anyOf(T... x) { return (isTrue(x) || ...) ? Bool(true) : Bool(false, areKnown(x...)); }
template <class T> Bool present(T x) { return Bool(isKnown(x)); }
template <class T> T valueOr(T x, T fallback) { return isKnown(x) ? x : fallback; }
inline Bool negation(Bool x) { return Bool(!x.value, x.known); }

// The state of one `if`, which takes no branch once a condition has been unknown.
struct Choice {
    bool takes(Bool condition) { return (isOpen = isOpen && condition.known) && condition.value; }
    bool isOpen = true;
};

// Conversions

inline Float asFloat(Float x) { return x; }
inline Float asFloat(Int x) { return Float(x.value, x.known); }
UKD_INLINE Float asFloat(Any x) { return x.kind == Any::whole ? Float(x.number) : as<Float>(x); }
inline Float asFloat32(Any x) {
    return x.kind == Any::whole ? Float(float(x.number)) : Float(float(x.fraction), x.kind == Any::real);
}
inline Int asWhole(Int x) { return x; }
inline Int asWhole(Any x) {
    if (x.kind != Any::real) return as<Int>(x);
    return x.fraction >= -0x1p63 && x.fraction < 0x1p63 ? Int(x.fraction, int64_t(x.fraction) == x.fraction) : Int();
}

// Comparisons

// It holds every double and every 64-bit integer, so an Int compares exactly with a Float.
inline long double exact(Any x) { return x.kind == Any::whole ? static_cast<long double>(x.number) : x.fraction; }

template <class T> Bool equal(Maybe<T> a, Maybe<T> b) { return Bool(a.value == b.value, areKnown(a, b)); }
inline Bool equal(Bool a, Bool b) { return Bool(a.value == b.value, areKnown(a, b)); }
[[gnu::cold, gnu::pure]] bool haveSameText(Text, Text);
UKD_INLINE Bool equal(Text a, Text b) {
    if (__builtin_expect(a == b, 1)) return Bool(true, a);
    return a && b ? Bool(b->isForeign && haveSameText(a, b)) : Bool();
}
Bool equal(Array, Array);
Bool equal(Any, Any);

template <class T, class... Items> Bool isOneOf(T x, Items... items) {
    return Bool((isTrue(equal(x, items)) || ...), (isKnown(x) && ... && equal(x, items).known));
}
template <class T> Bool isIn(T x, Array items) {
    bool found = false;
    for (int64_t item : items) found |= isTrue(equal(x, Int(item)));
    return Bool(found, areKnown(x, items));
}

inline Bool both(Bool a, Bool b) { return Bool(a.value && b.value, areKnown(a, b)); }
template <class T> Bool less(Maybe<T> a, Maybe<T> b) { return Bool(a.value < b.value, areKnown(a, b)); }
template <class T> Bool atMost(Maybe<T> a, Maybe<T> b) { return Bool(a.value <= b.value, areKnown(a, b)); }
inline Bool less(Any a, Any b) { return Bool(exact(a) < exact(b), areKnown(a, b)); }
inline Bool atMost(Any a, Any b) { return Bool(exact(a) <= exact(b), areKnown(a, b)); }
template <class A, class B, class C, class... More> Bool less(A a, B b, C c, More... more) {
    return both(less(a, b), less(b, c, more...));
}
template <class A, class B, class C, class... More> Bool atMost(A a, B b, C c, More... more) {
    return both(atMost(a, b), atMost(b, c, more...));
}

// Arithmetic. It goes from left to right, and is exact until it meets a Float.

template <class... T> constexpr bool areInts = (std::is_same_v<T, Int> && ...);
template <class... T> constexpr bool hasFloat = (std::is_same_v<T, Float> || ...);
template <class... T>
using Result = std::conditional_t<areInts<T...>, Int, std::conditional_t<hasFloat<T...>, Float, Any>>;

Any addNumbers(Numbers);
Any multiplyNumbers(Numbers);
Float divideInts(int64_t, int64_t);
Any power(Any base, Any exponent);

template <class A, class B, class... T> Result<A, B, T...> add(A a, B b, T... more) {
    const bool known = areKnown(a, b, more...);
    if constexpr (areInts<A, B, T...>) return fitted(((Wide{a.value} + b.value) + ... + more.value), known);
    else if constexpr (!hasFloat<A, B>) return as<Result<A, B, T...>>(addNumbers({a, b, more...}));
    else return ifFinite(((asFloat(a).value + asFloat(b).value) + ... + asFloat(more).value), known);
}
template <class A, class B, class... T> Result<A, B, T...> multiply(A a, B b, T... more) {
    const bool known = areKnown(a, b, more...);
    if constexpr (hasFloat<A, B>) {
        return ifFinite(((asFloat(a).value * asFloat(b).value) * ... * asFloat(more).value), known);
    } else {
        if constexpr (areInts<A, B, T...>) {
            int64_t x;
            const bool overflows =
                (__builtin_mul_overflow(a.value, b.value, &x) || ... || __builtin_mul_overflow(x, more.value, &x));
            // A later factor of 0 or -1 can bring the product back into range.
            if (!overflows || !sizeof...(more)) return Int(x, known && !overflows);
        }
        return as<Result<A, B, T...>>(multiplyNumbers({a, b, more...}));
    }
}
template <class A, class B> Result<A, B> subtract(A a, B b) {
    if constexpr (areInts<A, B>) return fitted(Wide{a.value} - b.value, areKnown(a, b));
    else if constexpr (hasFloat<A, B>) return ifFinite(asFloat(a).value - asFloat(b).value, areKnown(a, b));
    else if (const Int x = as<Int>(a), y = as<Int>(b); areKnown(x, y)) return subtract(x, y);
    else return subtract(asFloat(a), asFloat(b));
}
template <class A, class B> Float divide(A a, B b) {
    if constexpr (!hasFloat<A, B>) {
        const Int x = as<Int>(a), y = as<Int>(b);
        if (areKnown(x, y) && (magnitude(x.value) | magnitude(y.value)) >> 53) return divideInts(x.value, y.value);
    }
    return ifFinite(asFloat(a).value / asFloat(b).value, areKnown(a, b));
}
template <class... T> Result<T...> least(T... x) {
    Result<T...> best;
    ((best = !isKnown(best) || isTrue(less(x, best)) ? Result<T...>(x) : best), ...);
    return areKnown(x...) ? best : Result<T...>();
}
template <class... T> Result<T...> greatest(T... x) {
    Result<T...> best;
    ((best = !isKnown(best) || isTrue(less(best, x)) ? Result<T...>(x) : best), ...);
    return areKnown(x...) ? best : Result<T...>();
}

UKD_INLINE Int modulo(Int a, Int b) {
    return areKnown(a, b) && b.value ? Int(b.value == -1 ? 0 : a.value % b.value) : Int();
}
inline Int floorDiv(Int a, Int b) {
    if (!areKnown(a, b) || !b.value) return {};
    if (b.value == -1) return subtract(Int(0), a);
    return Int(a.value / b.value - (a.value % b.value && (a.value < 0) != (b.value < 0)));
}
inline Int ceilDiv(Int a, Int b) {
    if (!areKnown(a, b) || !b.value) return {};
    if (b.value == -1) return subtract(Int(0), a);
    return Int(a.value / b.value + (a.value % b.value && (a.value < 0) == (b.value < 0)));
}
inline Int gcd(Int a, Int b) { return fitted(std::gcd(magnitude(a.value), magnitude(b.value)), areKnown(a, b)); }
UKD_INLINE Bool divisible(Int a, Int b) { return Bool(b.value && !modulo(a, b).value, areKnown(a, b)); }

inline Int absolute(Int x) { return fitted(magnitude(x.value), x.known); }
inline Float absolute(Float x) { return ifFinite(std::fabs(x.value), x.known); }
inline Any absolute(Any x) { return x.kind == Any::whole ? Any(absolute(as<Int>(x))) : Any(absolute(as<Float>(x))); }
inline Float logarithm(Any x) { return ifFinite(std::log2(asFloat(x).value), isKnown(x)); }
inline Float squareRoot(Any x) { return isKnown(x) && !(exact(x) < 0) ? Float(std::sqrt(asFloat(x).value)) : Float(); }

// Arrays and strings. A negative index counts from the end.

Array list(Scope&, std::initializer_list<Int>);
Array slice(Array, Int start, Int stop = Int(INT64_MAX));
Int sumOf(Array);
Int productOf(Array);
Int leastOf(Array);
Int greatestOf(Array);
Text before(Scope&, Text, Text separator);
inline Int length(Array items) { return Int(items.size, items.known); }
UKD_INLINE Int at(Array items, Int index) {
    const uint64_t place = index.value < 0 ? index.value + items.size : index.value;
    return index.known && place < items.size ? Int(items[place]) : Int();
}

// The number that stands for a string.
struct Code {
    Text word;
    int64_t number;
};
Int at(Span<Code>, Text);

// Loops. Each is unknown if any result is, or if the array is longer than `limit`.

template <class Body> Array mapItems(Scope& s, size_t limit, Array items, Body body) {
    if (!items.known || items.size > limit) return {};
    int64_t* results = s.arena->allocate<int64_t>(items.size);
    for (size_t index = 0; index < items.size; ++index) {
        const Int result = body(Int(index), Int(items[index]));
        if (!result.known) return {};
        results[index] = result.value;
    }
    return {results, items.size};
}
template <class Body> Bool allItems(Scope&, size_t limit, Array items, Body body) {
    Bool all(true, items.known && items.size <= limit);
    for (size_t index = 0; all.known && index < items.size; ++index) {
        all = both(all, body(Int(index), Int(items[index])));
    }
    return all;
}

}  // namespace ukd::core
