// One thread for each output. Serves every problem.
#include "conv_output.h"

using namespace conv;

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
conv_direct(const Element* x, const Element* w, ukd::Tail tail, Result* __restrict__ y) {
    // A plane of taps at a time. NVRTC 13 crashes on some 3-D filters that are unrolled whole.
    constexpr int PLANE = WDims::h * WDims::w, UNROLLED_TAPS = PLANE <= 49 ? PLANE : 1;
    constexpr int UNROLLED_CHANNELS = ceil_div(16, TAPS);
    const Output output = {tail, y, nullptr};
    ukd::await_earlier_launches();
    for (Count i = Count(blockIdx.x) * BLOCK_SIZE + threadIdx.x; i < OUTPUTS; i += Count(gridDim.x) * BLOCK_SIZE) {
        // Neighbouring threads write neighbouring elements.
        const Count channel = Y_INNER == Along::channels ? i % YDims::c : i / IMAGE_PIXELS % YDims::c;
        const Count pixel =
            Y_INNER == Along::channels ? i / YDims::c : i / (IMAGE_PIXELS * YDims::c) * IMAGE_PIXELS + i % IMAGE_PIXELS;
        Pack<float, 1> sum;
        sum[0] = plain_sum<UNROLLED_CHANNELS, UNROLLED_TAPS>(x, w, pixel, channel, 0, GROUP_INPUTS);
        output.finish<Y_INNER>(channel, pixel, sum);
    }
}
