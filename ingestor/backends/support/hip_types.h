// The types and constants that HIPRTC has built in, for the compilers that lack them.
#pragma once
#include "ukd.h"

template <class Bits>
struct ukd_float16 {
    Bits value;
    ukd_float16() = default;
    __device__ ukd_float16(float wide) : value(ukd::from_float<Bits>(wide)) {}
    __device__ operator float() const { return ukd::to_float(value); }
    __device__ ukd_float16& operator+=(float other) { return *this = float(*this) + other; }
    __device__ ukd_float16& operator-=(float other) { return *this = float(*this) - other; }
    __device__ ukd_float16& operator*=(float other) { return *this = float(*this) * other; }
    __device__ ukd_float16& operator/=(float other) { return *this = float(*this) / other; }
};

using __half = ukd_float16<ukd::HALF>;
using hip_bfloat16 = ukd_float16<ukd::BFLOAT16>;

__device__ inline float __half2float(__half value) { return value; }
__device__ inline __half __float2half(float value) { return value; }

// HIP's shuffles take no mask: every thread of the warp that has not returned takes part.
#define UKD_WHOLE_WARP(name)                                  \
    template <class T>                                        \
    __device__ inline T name(T value, int lane, int width = 32) { return name##_sync(~0u, value, lane, width); }
UKD_WHOLE_WARP(__shfl) UKD_WHOLE_WARP(__shfl_up) UKD_WHOLE_WARP(__shfl_down) UKD_WHOLE_WARP(__shfl_xor)
#undef UKD_WHOLE_WARP
#define __ballot(predicate) static_cast<unsigned long long>(__ballot_sync(~0u, predicate))
#define __any(predicate) __any_sync(~0u, predicate)
#define __all(predicate) __all_sync(~0u, predicate)
