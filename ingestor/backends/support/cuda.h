// What NVRTC needs to compile HIP. It reads no header from disk.
#pragma once
#define UKD_CUDA 1

#include "hip_types.h"
#include "signature.h"

#define UKD_ENTRY_POINT(entry) UKD_RECORD_SIGNATURE(entry)
