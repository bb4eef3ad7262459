// HIPRTC has the dialect built in.
#pragma once
#define UKD_HIP 1

#include "signature.h"
#include "ukd.h"

#define UKD_ENTRY_POINT(entry) UKD_RECORD_SIGNATURE(entry)
