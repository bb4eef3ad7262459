// ADD, with broadcasting. elementwise.h lists the defines.
#include "elementwise.h"

#ifdef B_TYPE
extern "C" __global__ __launch_bounds__(BLOCK_SIZE)
void add(const ukd::A_TYPE* a, const ukd::B_TYPE* b, ukd::Y_TYPE* y, ukd::i64 count) {
    ukd::map_elements(count, y, [](float left, float right) { return left + right; }, UKD_INPUT(A){a}, UKD_INPUT(B){b});
}
#else
extern "C" __global__ __launch_bounds__(BLOCK_SIZE)
void add_number(const ukd::A_TYPE* a, float b, ukd::Y_TYPE* y, ukd::i64 count) {
    ukd::map_elements(count, y, [=](float left) { return left + b; }, UKD_INPUT(A){a});
}
#endif
