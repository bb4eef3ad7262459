// Element types that mean the same on every back end. One of UKD_CPU, UKD_CUDA and UKD_HIP is defined.
#pragma once

namespace ukd {

using i64 = long long;

// Named as a graph names them, so that the define "T": "$x.dtype" gives the type ukd::T.
using FLOAT = float;
using DOUBLE = double;
using INT8 = signed char;
using UINT8 = unsigned char;
using INT32 = int;
using INT64 = i64;
using BOOLEAN = bool;
struct HALF {
    unsigned short bits;
};
struct BFLOAT16 {
    unsigned short bits;
};

// Elements that move in one access. The address must be a multiple of the size, or of 16 if that is less.
template <class T, int N>
struct alignas(sizeof(T) * N % 16 ? sizeof(T) * N & -(sizeof(T) * N) : 16) Pack {
    T values[N];
    __device__ __forceinline__ T& operator[](int i) { return values[i]; }
    __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }
};

__device__ __forceinline__ float to_float(float value) { return value; }

__device__ __forceinline__ float to_float(BFLOAT16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

__device__ __forceinline__ float to_float(HALF value) {
#if defined(UKD_CUDA)
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
#elif defined(UKD_HIP)
    return __builtin_bit_cast(_Float16, value.bits);
#else
    return ukd_cpu::widen_half(value.bits);
#endif
}

// Rounds to the nearest value, ties to even. NaN stays NaN.
template <class T>
__device__ __forceinline__ T from_float(float value) {
    return T(value);
}

template <>
__device__ __forceinline__ HALF from_float<HALF>(float value) {
#if defined(UKD_CUDA)
    HALF narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    return narrow;
#elif defined(UKD_HIP)
    return {__builtin_bit_cast(unsigned short, _Float16(value))};
#else
    return {ukd_cpu::narrow_half(value)};
#endif
}

template <>
__device__ __forceinline__ BFLOAT16 from_float<BFLOAT16>(float value) {
#if defined(UKD_CUDA) && __CUDA_ARCH__ >= 800
    BFLOAT16 narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    return narrow;
#else
    const unsigned bits = __float_as_uint(value);
    const unsigned rounded = value != value ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1);
    return {static_cast<unsigned short>(rounded >> 16)};
#endif
}

#ifdef UKD_CUDA
// The back end starts a kernel early only if its binary has this name, so one that never waits is safe under any UDD.
template <int>
__attribute__((used)) __device__ char ukd_awaits_launches;
#endif

// A launch whose UDD says "starts_early" may begin while earlier ones still run. Each of its threads calls this before
// it reads or writes any global memory. Its inputs must not be __restrict__, which would let their reads move up.
template <int Used = 0>
__device__ __forceinline__ void await_earlier_launches() {
#if defined(UKD_CUDA) && __CUDA_ARCH__ >= 900
    static_cast<void>(&ukd_awaits_launches<Used>);
    // The loop runs once. It keeps the assembler from putting the wait ahead of arithmetic that need not wait.
    asm volatile("{.reg .pred p; again: griddepcontrol.wait; setp.eq.u32 p, %0, 0; @p bra.uni again;}"
                 :: "r"(gridDim.z) : "memory");
#endif
}

// Lets the next launch begin, if it starts early, once every block has got this far. The best place is after the main
// loop: any sooner, and the next launch's blocks crowd onto whichever compute units are idle.
__device__ __forceinline__ void admit_next_launch() {
#if defined(UKD_CUDA) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace ukd
