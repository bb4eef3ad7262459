// y = x / sqrt(mean(x * x) + epsilon) * scale + bias, for each row of x.
//
// ROW_THREADS threads share a row, and each moves WIDTH elements at a time. They read the row twice, the second time
// from the cache. `bias` and `inv_rms` are null where the graph has none.
#include "ukd.h"
using ukd::i64, ukd::T, ukd::to_float;
using Elements = ukd::Pack<T, WIDTH>;
using Weights = ukd::Pack<ukd::WEIGHT, WIDTH>;

// The sum over a row's threads, which may be part of a wave or several waves. Each of them gets it.
__device__ __forceinline__ float sum_over_row(float value) {
    for (int step = 1; step < ROW_THREADS && step < warpSize; step *= 2) value += __shfl_xor(value, step);
    if (ROW_THREADS <= warpSize) return value;

    __shared__ float of_wave[BLOCK_SIZE / 32];
    if (threadIdx.x % warpSize == 0) of_wave[threadIdx.x / warpSize] = value;
    __syncthreads();
    const int waves = ROW_THREADS / warpSize, first = threadIdx.x / ROW_THREADS * waves;
    float sum = 0;
    for (int wave = 0; wave < waves; ++wave) sum += of_wave[first + wave];
    return sum;
}

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
    rms_norm(const Elements* __restrict__ x, const Weights* __restrict__ scale, const Weights* __restrict__ bias,
             float epsilon, Elements* __restrict__ y, float* __restrict__ inv_rms, i64 rows, int columns) {
    const i64 row = i64(blockIdx.x) * (BLOCK_SIZE / ROW_THREADS) + threadIdx.x / ROW_THREADS;
    const int first = threadIdx.x % ROW_THREADS;
    // Threads past the last row have no work, but must still reach the barrier.
    const int packs = row < rows ? columns / WIDTH : 0;

    float squares = 0;
#pragma unroll 4
    for (int i = first; i < packs; i += ROW_THREADS) {
        const Elements in = x[row * packs + i];
        for (int e = 0; e < WIDTH; ++e) squares += to_float(in[e]) * to_float(in[e]);
    }
    const float inverse = rsqrtf(sum_over_row(squares) / columns + epsilon);
    if (inv_rms && row < rows && first == 0) inv_rms[row] = inverse;

#pragma unroll 2
    for (int i = first; i < packs; i += ROW_THREADS) {
        const Elements in = x[row * packs + i];
        const Weights factor = scale[i], shift = bias ? bias[i] : Weights{};
        Elements out;
        for (int e = 0; e < WIDTH; ++e)
            out[e] = ukd::from_float<T>(to_float(in[e]) * inverse * to_float(factor[e]) + to_float(shift[e]));
        y[row * packs + i] = out;
    }
}
