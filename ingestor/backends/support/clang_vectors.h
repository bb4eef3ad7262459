// Clang's vector types, for GCC and NVRTC. clangisms.py respells a source's attributes as these templates.
#pragma once
#if defined(UKD_CUDA) || !defined(__clang__)
#include "hip_real16.h"
#include "std_initializer_list.h"

namespace ukd_hip {

template <class T, int N> struct Elements { T x, y, z, w, others[N - 4]; };
template <class T> struct Elements<T, 4> { T x, y, z, w; };
template <class T> struct Elements<T, 2> { T x, y; };
template <class T> struct Elements<T, 1> { T x; };

// Clang gives a vector the room of a power of two.
__device__ constexpr int padded(int count) { return count <= 1 ? 1 : 2 * padded((count + 1) / 2); }

template <class T, int N>
struct alignas(sizeof(T) * padded(N) < 16 ? sizeof(T) * padded(N) : 16) Vector : Elements<T, padded(N)> {
    using is_vector = void;
    Vector() = default;
    // Braces give the first elements and zeros after them. A number with no braces counts for every element.
    __device__ Vector(std::initializer_list<T> values) {
        for (int i = 0; i < N; ++i) (*this)[i] = i < int(values.size()) ? values.begin()[i] : T(0);
    }
    template <class U, If<!is_class<U> || is_real16<U>, int> = 0, class = decltype(static_cast<float>(U()))>
    __device__ Vector(U value) {
        for (int i = 0; i < N; ++i) (*this)[i] = T(value);
    }
    // A cast between vectors keeps the bits.
    template <class U, int M, If<sizeof(U) * padded(M) == sizeof(T) * padded(N), int> = 0>
    __device__ explicit Vector(const Vector<U, M>& other) { memcpy(this, &other, sizeof other); }
    __device__ T& operator[](int i) { return reinterpret_cast<T*>(this)[i]; }
    __device__ const T& operator[](int i) const { return reinterpret_cast<const T*>(this)[i]; }

#define UKD_OPERATOR(sign)                                                \
    __device__ friend Vector operator sign(Vector a, const Vector& b) { return a sign##= b; } \
    __device__ Vector& operator sign##=(const Vector& other) {            \
        for (int i = 0; i < N; ++i) (*this)[i] sign##= other[i];          \
        return *this;                                                     \
    }
    UKD_OPERATOR(+) UKD_OPERATOR(-) UKD_OPERATOR(*) UKD_OPERATOR(/) UKD_OPERATOR(%)
    UKD_OPERATOR(&) UKD_OPERATOR(|) UKD_OPERATOR(^) UKD_OPERATOR(<<) UKD_OPERATOR(>>)
#undef UKD_OPERATOR
    __device__ Vector operator-() const { return *this * Vector(-1); }
    __device__ Vector operator~() const { return *this ^ Vector(-1); }
};

template <class T, int Bytes, bool = is_class<T>> struct Sized { using type = Vector<T, Bytes / sizeof(T)>; };
#ifdef UKD_CPU
// GCC keeps the attribute in a typedef, though not in an alias.
template <class T, int Bytes> struct Sized<T, Bytes, false> { typedef T type __attribute__((vector_size(Bytes))); };
#endif

template <class T, int N> using ext_vector_type_of = Vector<T, N>;
template <class T, int Bytes> using vector_size_of = typename Sized<T, Bytes>::type;

template <class To, class From>
__device__ inline To convert(From from) {
    To to;
    for (int i = 0; i < int(sizeof from / sizeof from[0]); ++i) to[i] = from[i];
    return to;
}

template <class T, class = void> constexpr bool has_elements = false;
template <class T> constexpr bool has_elements<T, decltype(void(T()[0]))> = true;

template <class T>
__device__ inline auto widened(T value) {
    if constexpr (sizeof value == 2) return float(value);
    else return value;
}

template <class Function, class T, class... Others>
__device__ inline T elementwise(Function function, T first, Others... others) {
    if constexpr (!has_elements<T>) return T(function(widened(first), widened(others)...));
    else for (int i = 0; i < int(sizeof first / sizeof first[0]); ++i) first[i] = elementwise(function, first[i], others[i]...);
    return first;
}

}  // namespace ukd_hip

#define UKD_ELEMENTWISE(name, ...) ukd_hip::elementwise([](auto... x) { return ::name(x...); }, __VA_ARGS__)
#define __builtin_elementwise_abs(...) UKD_ELEMENTWISE(abs, __VA_ARGS__)
#define __builtin_elementwise_min(...) UKD_ELEMENTWISE(min, __VA_ARGS__)
#define __builtin_elementwise_max(...) UKD_ELEMENTWISE(max, __VA_ARGS__)
#define __builtin_elementwise_fma(...) UKD_ELEMENTWISE(fma, __VA_ARGS__)
#define __builtin_convertvector(from, ...) ukd_hip::convert<__VA_ARGS__>(from)
#endif
