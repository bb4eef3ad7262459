// Winograd's F(2x2, 3x3): a 2x2 patch of outputs takes 16 products for each channel, in place of 36.
#pragma once
#include "conv_output.h"

namespace conv {

constexpr int POSITIONS = 16;

// The transformed filters are the prepared memory, as [group][input][position][output], with zeros
// up to a whole number of any kernel's tiles.
constexpr Index FILTER_INPUTS = ceil_div(GROUP_INPUTS, 8) * 8, FILTER_OUTPUTS = ceil_div(GROUP_OUTPUTS, 64) * 64;

CONV_INLINE i64 transformed_offset(Count group, Count input, Count output) {
    return (i64(group) * FILTER_INPUTS + input) * POSITIONS * FILTER_OUTPUTS + output;
}

}  // namespace conv
