// The last launch of a split convolution: adds the splits' sums in order, and finishes the output.
#include "conv_output.h"

using namespace conv;

constexpr int THREADS = 64, THREAD_OUTPUTS = 4;

extern "C" __global__ void __launch_bounds__(THREADS)
conv_reduce(const float* partial, ukd::Tail tail, Result* __restrict__ y) {
    constexpr int RUNS = THREAD_OUTPUTS / PARTIAL_RUN;
    const Count first = (Count(blockIdx.x) * RUNS * THREADS + threadIdx.x) * PARTIAL_RUN;
    Pack<float, PARTIAL_RUN> sums[RUNS] = {};
    ukd::await_earlier_launches();
#pragma unroll
    for (int split = 0; split < SPLITS; ++split) {
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            const Count i = first + run * THREADS * PARTIAL_RUN;
            const auto share = read_run<PARTIAL_RUN>(partial + i64(split) * OUTPUTS + i, i < OUTPUTS);
#pragma unroll
            for (int j = 0; j < PARTIAL_RUN; ++j) sums[run][j] += share[j];
        }
    }
    ukd::admit_next_launch();
    const Output output = {tail, y, nullptr};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        const Count i = first + run * THREADS * PARTIAL_RUN;
        const Count channel = Y_INNER == Along::channels ? i % YDims::c : i / PIXELS;
        const Count pixel = Y_INNER == Along::channels ? i / YDims::c : i % PIXELS;
        if (i < OUTPUTS) output.finish<Y_INNER>(channel, pixel, sums[run]);
    }
}
