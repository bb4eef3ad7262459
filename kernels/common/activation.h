// The arithmetic of RELU_FWD, shared by the kernels that apply it alone and those that fuse it.
#pragma once

namespace ukd {

// slope * (x - lower) + lower at or below `lower`, `upper` at or above it, and x between. NaN stays NaN.
__device__ __forceinline__ float relu(float x, float lower, float upper, float slope) {
  // A zero slope must not multiply: 0 * -inf is NaN.
  const float below = slope == 0.0f ? lower : slope * (x - lower) + lower;
  return x <= lower ? below : x >= upper ? upper : x;
}

// The same with no upper clip. NaN is the one `upper` that no x reaches, so the test folds away.
__device__ __forceinline__ float relu(float x, float lower, float slope) {
  return relu(x, lower, __int_as_float(0x7fc00000), slope);
}

}  // namespace ukd
