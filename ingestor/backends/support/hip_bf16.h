// <hip/hip_bf16.h>, unless HIPRTC has it built in.
#pragma once
#ifndef _HIP_INCLUDE_HIP_AMD_DETAIL_HIP_BF16_H_
#include "hip_real16.h"

using __hip_bfloat16 = ukd_hip::Bfloat16<ukd_hip::Kind::library>;
using __hip_bfloat162 = ukd_hip::Pair<__hip_bfloat16>;

struct __hip_bfloat16_raw {
    unsigned short x;
    __hip_bfloat16_raw() = default;
    __device__ __hip_bfloat16_raw(unsigned short bits) : x(bits) {}
    template <ukd_hip::Kind Which> __device__ __hip_bfloat16_raw(ukd_hip::Bfloat16<Which> number) : x(number.data) {}
    __device__ operator __hip_bfloat16() const { return __builtin_bit_cast(__hip_bfloat16, x); }
};

UKD_SUPPLY float __bfloat162float(__hip_bfloat16 a) { return a; }
UKD_SUPPLY __hip_bfloat16 __float2bfloat16(float a) { return a; }
UKD_SUPPLY __hip_bfloat162 __bfloat162bfloat162(__hip_bfloat16 a) { return {a, a}; }

#define UKD_ONE16 __hip_bfloat16
#define UKD_TWO16 __hip_bfloat162
#define UKD_NAMED(before, after) before##bfloat16##after
#define UKD_TO_WHOLE16(rounding, value) rounding(value)
#include "hip_functions16.h"
#endif
