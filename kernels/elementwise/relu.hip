// RELU_FWD, with the clips LOWER and, if it is defined, UPPER. elementwise.h lists the other defines.
#include "activation.h"
#include "elementwise.h"

// The slope is an argument, so that turning its knob compiles nothing.
extern "C" __global__ __launch_bounds__(BLOCK_SIZE)
void relu(const ukd::X_TYPE* x, ukd::Y_TYPE* y, ukd::i64 count, float slope) {
#ifdef UPPER
    const auto activate = [=](float value) { return ukd::relu(value, LOWER, UPPER, slope); };
#else
    const auto activate = [=](float value) { return ukd::relu(value, LOWER, slope); };
#endif
    ukd::map_elements(count, y, activate, UKD_INPUT(X){x});
}
