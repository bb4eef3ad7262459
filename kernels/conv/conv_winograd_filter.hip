// The first launch of a Winograd convolution: turns each 3x3 filter g into the 4x4 matrix G g G'.
#include "conv_winograd.h"

using namespace conv;

constexpr int THREADS = 128;

CONV_INLINE Pack<float, 4> widen(float a, float b, float c) { return {{a, 0.5f * (a + c + b), 0.5f * (a + c - b), c}}; }

extern "C" __global__ void __launch_bounds__(THREADS)
conv_winograd_filter(const Element* __restrict__ w, float* filters) {
    // Eight outputs by four inputs to 32 threads: reads and writes both use whole sectors.
    const Count thread = Count(blockIdx.x) * THREADS + threadIdx.x, slab = thread / (8 * FILTER_INPUTS);
    const Count input = thread / 8 % FILTER_INPUTS, output = slab % (FILTER_OUTPUTS / 8) * 8 + thread % 8;
    const Count group = slab / (FILTER_OUTPUTS / 8);
    const bool exists = input < GROUP_INPUTS && output < GROUP_OUTPUTS;
    const auto weight = [&](Index r, Index s) {
        const Index filter = Index(group * GROUP_OUTPUTS + output) * WStrides::n + Index(input) * WStrides::c;
        return exists ? ukd::to_float(w[filter + offset_of<WStrides>(mirrored({0, r, s}))]) : 0.0f;
    };
    Pack<float, 4> columns[3];
#pragma unroll
    for (int s = 0; s < 3; ++s) columns[s] = widen(weight(0, s), weight(1, s), weight(2, s));
    float* to = filters + transformed_offset(group, input, output);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const Pack<float, 4> row = widen(columns[0][i], columns[1][i], columns[2][i]);
#pragma unroll
        for (int j = 0; j < 4; ++j) to[(4 * i + j) * FILTER_OUTPUTS] = row[j];
    }
}
