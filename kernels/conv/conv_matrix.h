// The matrix instruction for the problem's type.
#pragma once
#include "conv_problem.h"
#include "matrix.h"

namespace conv {

#ifdef ROUND_TO_TF32
using Matrix = ukd::Matrix<ukd::TF32>;
#else
using Matrix = ukd::Matrix<Element>;
#endif

}  // namespace conv
