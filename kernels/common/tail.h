// The pointwise steps that follow a kernel's own work.
#pragma once
#include "ukd.h"

namespace ukd {

// The side inputs of the steps. A kernel takes them as one argument, by value, and does not look inside.
using Tail = const BIAS_TYPE*;

}  // namespace ukd
