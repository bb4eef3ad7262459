// Clang's _Float16, __fp16 and __bf16, as classes where the compiler has no such type.
#pragma once
#include "hip_real16.h"
#define UKD_NATIVE16 1

#if defined(UKD_CUDA) || !defined(__FLT16_MAX__) || !(defined(__clang__) || defined(__x86_64__) || __GNUC__ >= 13)
#define _Float16 ukd_native_float16
using _Float16 = ukd_hip::Float16;
#endif
#if defined(UKD_CUDA) || !(defined(__clang__) || defined(__aarch64__))
#define __fp16 _Float16
#endif

#if defined(UKD_CUDA) || !(__clang_major__ >= 17 || __GNUC__ >= 13)
#define __bf16 ukd_native_bfloat16
using __bf16 = ukd_hip::Bfloat16<ukd_hip::Kind::native>;
#elif defined(__clang__)
// Clang calls these to round, and an older libgcc lacks them.
extern "C" __attribute__((used)) __bf16 __truncsfbf2(float wide) { return __builtin_bit_cast(__bf16, ukd::from_float<ukd::BFLOAT16>(wide)); }
extern "C" __attribute__((used)) __bf16 __truncdfbf2(double wide) { return __truncsfbf2(wide); }
#endif
