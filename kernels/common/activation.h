// The arithmetic of activations, shared by the kernels that apply one alone and the tails that fuse it.
//
// NaN stays NaN. Where NVIDIA has an instruction with no slow path that is exact enough, it stands beside a plain form.
#pragma once

#define UKD_MATH __device__ __forceinline__ float

namespace ukd {

// slope * (x - lower) + lower at or below `lower`, `upper` at or above it, and x between.
UKD_MATH relu(float x, float lower, float upper, float slope) {
    // A zero slope must not multiply: 0 * -inf is NaN.
    const float below = slope == 0.0f ? lower : slope * (x - lower) + lower;
    return x <= lower ? below : x >= upper ? upper : x;
}

// The same with no upper clip. NaN is the one `upper` that no x reaches, so the test folds away.
UKD_MATH relu(float x, float lower, float slope) { return relu(x, lower, __int_as_float(0x7fc00000), slope); }

#if defined(UKD_CUDA) && __CUDA_ARCH__ >= 800
#define UKD_INSTRUCTION(name, instruction, plain)                    \
    UKD_MATH name(float a, float b) {                                \
        float result;                                                \
        asm(instruction ";" : "=f"(result) : "f"(a), "f"(b));        \
        return result;                                               \
    }
#else
#define UKD_INSTRUCTION(name, instruction, plain) \
    UKD_MATH name(float a, float b) { return plain; }
#endif
UKD_INSTRUCTION(larger, "max.NaN.f32 %0, %1, %2", a > b || a != a ? a : b)
UKD_INSTRUCTION(smaller, "min.NaN.f32 %0, %1, %2", a < b || a != a ? a : b)
UKD_INSTRUCTION(quotient, "div.full.f32 %0, %1, %2", a / b)
// These two ignore b, and may flush a subnormal result to zero.
UKD_INSTRUCTION(two_to_the, "ex2.approx.ftz.f32 %0, %1", exp2f(a))
UKD_INSTRUCTION(one_over, "rcp.approx.ftz.f32 %0, %1", 1.0f / a)
#undef UKD_INSTRUCTION

UKD_MATH sigmoid(float x) { return one_over(1.0f + two_to_the(-1.44269504f * x, 0), 0); }

// x times the normal distribution's mass below x. The mass beyond |x| is 2 to a polynomial, fitted so that the result
// is off by at most 2e-7 * (1 + |x|).
UKD_MATH gelu(float x) {
    const float t = fminf(fabsf(x), 16.0f);
    float power = fmaf(-0.000512964325f, t, 0.00735575473f);
    power = fmaf(power, t, -0.0524854884f);
    power = fmaf(power, t, -0.459304631f);
    power = fmaf(power, t, -1.15108275f);
    return fmaf(-t, two_to_the(fmaf(power, t, -1.0f), 0), larger(x, 0.0f));
}

// Twice the argument of the tanh in GELU's usual approximation, which is x * sigmoid of this.
UKD_MATH gelu_logit(float x) { return x * fmaf(0.0713548163f * x, x, 1.59576912f); }

UKD_MATH softplus(float x) { return larger(x, 0.0f) + log1pf(expf(-fabsf(x))); }

// The slope of x * sigmoid(logit), where the logit has this slope. Far out, 0 must not meet an infinite one.
UKD_MATH gated_slope(float x, float logit, float logit_slope) {
    const float gate = sigmoid(logit), spread = gate * sigmoid(-logit);
    return spread == 0.0f ? gate : fmaf(spread * x, logit_slope, gate);
}

}  // namespace ukd

#undef UKD_MATH
