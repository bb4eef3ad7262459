// The rest of <hip/hip_fp16.h> and <hip/hip_bfloat16.h>, which HIPRTC has built in.
#pragma once
#include "hip_real16.h"

using __half2 = ukd_hip::Pair<__half>;
using half = __half;
using half2 = __half2;
#define hip_bfloat16 ukd_hip_bfloat16
using hip_bfloat16 = ukd_hip::Bfloat16<ukd_hip::Kind::strict>;

struct __half_raw {
    unsigned short x;
    __half_raw() = default;
    __device__ __half_raw(unsigned short bits) : x(bits) {}
    template <class Bits> __device__ __half_raw(ukd_float16<Bits> number) : x(number.value.bits) {}
    __device__ operator __half() const { return __builtin_bit_cast(__half, x); }
};

#ifdef __AMDGCN__
// To HIPRTC, arithmetic on a half and another number is ambiguous.
#define UKD_REFUSE(sign)                                                                                  \
    template <class H, class T> ukd_hip::If<ukd_hip::is_half<H> && !ukd_hip::is_class<T>> operator sign(H, T) = delete; \
    template <class H, class T> ukd_hip::If<ukd_hip::is_half<H> && !ukd_hip::is_class<T>> operator sign(T, H) = delete;
namespace ukd_hip {
template <class T> constexpr bool is_half = false;
template <> inline constexpr bool is_half<__half> = true;
}  // namespace ukd_hip
UKD_REFUSE(+) UKD_REFUSE(-) UKD_REFUSE(*) UKD_REFUSE(/)
#undef UKD_REFUSE
#endif

UKD_SUPPLY __half2 __half2half2(__half a) { return {a, a}; }

#define UKD_ONE16 __half
#define UKD_TWO16 __half2
#define UKD_NAMED(before, after) before##half##after
#ifdef __AMDGCN__
// HIP truncates a half, whatever rounding the function's name gives.
#define UKD_TO_WHOLE16(rounding, value) float(value)
#else
#define UKD_TO_WHOLE16(rounding, value) rounding(value)
#endif
#include "hip_functions16.h"
