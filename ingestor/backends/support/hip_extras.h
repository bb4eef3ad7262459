// Assertions, HIP's older spellings, the device library's functions that kernels call by name, and what HIPRTC alone lacks.
#pragma once

#ifdef UKD_HIP
#define __trap __builtin_trap
#define UKD_PAIRWISE(name, single) \
    template <int = 0> __device__ inline __half2 name(__half2 a, __half2 b) { return {single(a.x, b.x), single(a.y, b.y)}; }
UKD_PAIRWISE(__hmax2, __hmax) UKD_PAIRWISE(__hmin2, __hmin) UKD_PAIRWISE(__hmax2_nan, __hmax_nan) UKD_PAIRWISE(__hmin2_nan, __hmin_nan)
#undef UKD_PAIRWISE
#endif

#undef assert
#ifdef NDEBUG
#define assert(...) void(0)
#elif defined(UKD_CPU)
#define assert(...) ((__VA_ARGS__) ? void(0) : ukd_cpu::module.fail({__FILE__, __LINE__}, "assertion failed: " #__VA_ARGS__))
#else
#define assert(...) ((__VA_ARGS__) ? void(0) : __trap())
#endif

#ifndef hipThreadIdx_x
#define hipThreadIdx_x threadIdx.x
#define hipThreadIdx_y threadIdx.y
#define hipThreadIdx_z threadIdx.z
#define hipBlockIdx_x blockIdx.x
#define hipBlockIdx_y blockIdx.y
#define hipBlockIdx_z blockIdx.z
#define hipBlockDim_x blockDim.x
#define hipBlockDim_y blockDim.y
#define hipBlockDim_z blockDim.z
#define hipGridDim_x gridDim.x
#define hipGridDim_y gridDim.y
#define hipGridDim_z gridDim.z
#endif

#ifndef UKD_HIP
#define HIP_DYNAMIC_SHARED(type, name) extern __shared__ type name[];
template <int = 0> inline void abort() { __trap(); }
template <class T, class U> inline T unsafeAtomicAdd(T* address, U value) { return atomicAdd(address, T(value)); }
template <class T, class U> inline T safeAtomicAdd(T* address, U value) { return atomicAdd(address, T(value)); }
// As in HIP, a field's offset and width wrap at the size of the word.
#define UKD_BIT_FIELDS(Word, bits)                                                                                 \
    template <int = 0> inline Word __bitextract_u##bits(Word word, unsigned offset, unsigned width) {              \
        return word >> offset % bits & ((1ull << width % bits) - 1);                                               \
    }                                                                                                              \
    template <int = 0> inline Word __bitinsert_u##bits(Word word, Word field, unsigned offset, unsigned width) {   \
        return word ^ __bitextract_u##bits(field ^ word >> offset % bits, 0, width) << offset % bits;              \
    }
UKD_BIT_FIELDS(unsigned, 32) UKD_BIT_FIELDS(unsigned long long, 64)
#undef UKD_BIT_FIELDS
#if defined(UKD_CPU) && !defined(__clang__)
#define __builtin_assume(...) void(0)
#endif

#ifdef UKD_NATIVE16
#define UKD_OCML_HALF(name) template <class... T> inline _Float16 __ocml_##name##_f16(T... x) { return name##f(float(x)...); }
#else
#define UKD_OCML_HALF(name)
#endif
#define UKD_OCML(name)                                                                                \
    template <class... T> inline float __ocml_##name##_f32(T... x) { return name##f(float(x)...); }   \
    template <class... T> inline double __ocml_##name##_f64(T... x) { return name(double(x)...); }    \
    UKD_OCML_HALF(name)
UKD_OCML(exp) UKD_OCML(exp2) UKD_OCML(log) UKD_OCML(log2) UKD_OCML(log10) UKD_OCML(sqrt) UKD_OCML(rsqrt) UKD_OCML(sin)
UKD_OCML(cos) UKD_OCML(tanh) UKD_OCML(erf) UKD_OCML(fabs) UKD_OCML(floor) UKD_OCML(ceil) UKD_OCML(trunc) UKD_OCML(rint)
UKD_OCML(fmin) UKD_OCML(fmax) UKD_OCML(pow) UKD_OCML(fma)
#undef UKD_OCML
#undef UKD_OCML_HALF
#endif
