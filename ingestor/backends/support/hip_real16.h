// What 16-bit numbers share: they compute in float and round each result, and they come in pairs.
#pragma once
#include "ukd.h"

// A source's own function of the same name and parameters beats a template.
#define UKD_SUPPLY template <int = 0> __device__ inline

namespace ukd_hip {

template <bool Is, class T = void> struct Enabled {};
template <class T> struct Enabled<true, T> { using type = T; };
template <bool Is, class T = void> using If = typename Enabled<Is, T>::type;

template <class T> constexpr bool is_class = __is_class(T);

enum class Kind { native, library, strict };

// Each kind is a type of its own, since sources overload on them.
template <Kind Which>
struct Bfloat16 {
    unsigned short data;
    Bfloat16() = default;
#ifdef __AMDGCN__
    // HIPRTC makes a hip_bfloat16 of a number only where it is asked to.
    template <Kind K = Which, If<K == Kind::strict, int> = 0>
    __device__ explicit Bfloat16(float wide) : data(ukd::from_float<ukd::BFLOAT16>(wide).bits) {}
    template <Kind K = Which, If<K != Kind::strict, int> = 0>
#endif
    __device__ Bfloat16(float wide) : data(ukd::from_float<ukd::BFLOAT16>(wide).bits) {}
    template <class T, If<is_class<T>, int> = 0, class = decltype(&T::operator float)>
    __device__ explicit Bfloat16(T other) : Bfloat16(float(other)) {}
    __device__ operator float() const { return ukd::to_float(ukd::BFLOAT16{data}); }
    __device__ Bfloat16& operator=(float wide) { return *this = Bfloat16(wide); }
    __device__ static Bfloat16 round_to_bfloat16(float wide) { return Bfloat16(wide); }
#define UKD_UPDATE(sign) __device__ Bfloat16& operator sign##=(float other) { return *this = Bfloat16(float(*this) sign other); }
    UKD_UPDATE(+) UKD_UPDATE(-) UKD_UPDATE(*) UKD_UPDATE(/)
#undef UKD_UPDATE
};

template <class T> constexpr bool is_real16 = false;
template <Kind Which> constexpr bool is_real16<Bfloat16<Which>> = true;
#ifndef UKD_HIP
// A half that is a type of its own, and converts to and from __half unasked.
struct Float16 : __half {
    Float16() = default;
    __device__ Float16(float wide) : __half(wide) {}
    template <class Bits> __device__ Float16(ukd_float16<Bits> other) : __half(other) {}
};
template <> inline constexpr bool is_real16<__half> = true;
template <> inline constexpr bool is_real16<Float16> = true;
#endif

template <class T>
struct alignas(4) Pair {
    T x, y;
    Pair() = default;
    __device__ Pair(T x, T y) : x(x), y(y) {}
};

template <class T> constexpr bool is_pair = false;
template <class T> constexpr bool is_pair<Pair<T>> = true;

#define UKD_OPERATOR(sign)                                                                                             \
    template <class T> __device__ inline If<is_real16<T>, T> operator sign(T a, T b) { return T(float(a) sign float(b)); } \
    template <class T> __device__ inline Pair<T> operator sign(Pair<T> a, Pair<T> b) { return {a.x sign b.x, a.y sign b.y}; } \
    template <class T> __device__ inline Pair<T>& operator sign##=(Pair<T>& a, Pair<T> b) { return a = a sign b; }
UKD_OPERATOR(+) UKD_OPERATOR(-) UKD_OPERATOR(*) UKD_OPERATOR(/)
#undef UKD_OPERATOR
template <class T> __device__ inline If<is_real16<T>, T> operator-(T a) { return T(-float(a)); }
template <class T> __device__ inline If<is_real16<T>, T&> operator++(T& a) { return a += 1.0f, a; }
template <class T> __device__ inline If<is_real16<T>, T&> operator--(T& a) { return a -= 1.0f, a; }
template <class T> __device__ inline If<is_real16<T>, T> operator++(T& a, int) { const T old = a; return ++a, old; }
template <class T> __device__ inline If<is_real16<T>, T> operator--(T& a, int) { const T old = a; return --a, old; }
template <class T> __device__ inline Pair<T> operator-(Pair<T> a) { return {-a.x, -a.y}; }
template <class T> __device__ inline bool operator==(Pair<T> a, Pair<T> b) { return a.x == b.x && a.y == b.y; }
template <class T> __device__ inline bool operator!=(Pair<T> a, Pair<T> b) { return !(a == b); }

// Rounds up for a direction of 1, down for -1, and toward zero for 0.
template <class T>
__device__ inline T rounded(float wide, int direction) {
    const T nearest = T(wide);
    const bool outward = direction && (direction > 0) == (wide > 0);
    const float error = fabsf(float(nearest)) - fabsf(wide);
    const int step = outward ? error < 0 : -(error > 0);
    return __builtin_bit_cast(T, static_cast<unsigned short>(__builtin_bit_cast(unsigned short, nearest) + step));
}

}  // namespace ukd_hip

// The GPUs' compilers shuffle and load only the types that they know.
#define UKD_IF_16_BIT ukd_hip::If<ukd_hip::is_real16<T> || ukd_hip::is_pair<T>, T>
#define UKD_SHUFFLE(name, ...)                                                          \
    template <class T>                                                                  \
    __device__ inline UKD_IF_16_BIT name(__VA_ARGS__ T value, int lane, int width = warpSize) { \
        int bits = 0;                                                                   \
        memcpy(&bits, &value, sizeof value);                                            \
        bits = name(UKD_MASK bits, lane, width);                                        \
        memcpy(&value, &bits, sizeof value);                                            \
        return value;                                                                   \
    }
#if defined(UKD_HIP)
#define UKD_MASK
UKD_SHUFFLE(__shfl) UKD_SHUFFLE(__shfl_up) UKD_SHUFFLE(__shfl_down) UKD_SHUFFLE(__shfl_xor)
#elif defined(UKD_CUDA)
#define UKD_MASK mask,
UKD_SHUFFLE(__shfl_sync, unsigned mask,) UKD_SHUFFLE(__shfl_up_sync, unsigned mask,)
UKD_SHUFFLE(__shfl_down_sync, unsigned mask,) UKD_SHUFFLE(__shfl_xor_sync, unsigned mask,)
// hip_types.h came first, so its __shfl finds these only by their operands.
namespace ukd_hip { using ::__shfl_sync, ::__shfl_up_sync, ::__shfl_down_sync, ::__shfl_xor_sync; }
#endif
#ifndef UKD_CPU
template <class T> __device__ inline UKD_IF_16_BIT __ldg(const T* address) { return *address; }
#endif
#undef UKD_MASK
#undef UKD_SHUFFLE
#undef UKD_IF_16_BIT

#ifndef UKD_HIP
// __half is in the global namespace.
using ukd_hip::operator+, ukd_hip::operator-, ukd_hip::operator*, ukd_hip::operator/, ukd_hip::operator++, ukd_hip::operator--;
#endif
