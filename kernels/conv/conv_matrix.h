// The matrix instruction for the problem's type.
#pragma once
#include "conv_problem.h"
#include "matrix.h"

namespace conv {

#ifdef ROUND_TO_TF32
using MatrixElement = ukd::TF32;
#else
using MatrixElement = Element;
#endif
using Matrix = ukd::Matrix<MatrixElement>;

}  // namespace conv
