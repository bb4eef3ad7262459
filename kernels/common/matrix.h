// The target's matrix instructions, behind one interface: NVIDIA's mma, and AMD's MFMA and WMMA.
//
// A wave adds the product of two operands to a block of 32 x 16 float sums. The operands are rows of terms in shared
// memory: 32 "wide" rows and 16 "narrow" ones. Each lane holds RUNS runs of the sums, and a run is those of eight
// adjacent wide rows with one narrow row. `Matrix<T>` has:
//
//   WAVE, TERMS, RUNS      the lanes of a wave, the terms of one product, and a lane's runs
//   line_of(row)           the line of shared memory in which a wide row must be, so that runs are adjacent rows
//   wide_at, narrow_at     where a lane reads its Fragment of the 16 lines and TERMS terms that start at `first`
//   load(to, chunk)        reads a Fragment; chunk(i) is the address of the lane's i-th 16 bytes
//   multiply_add           takes two wide fragments and a narrow one; sums(r) is the lane's run r
//   wide_row, narrow_row   where a lane's run is; runs past RUNS are in the blocks of the next narrow rows
//
// All the lanes of a wave call `load` and `multiply_add` together.
//
// T is HALF or BFLOAT16, or FLOAT with MFMA. On NVIDIA it may be TF32, whose operands are floats in memory: `load`
// rounds each to the nearest value with 11 significant bits. A pack that uses it names the relaxation `tf32`.
#pragma once
#include "ukd.h"

#define UKD_INLINE static __device__ __forceinline__

namespace ukd {

struct TF32 {
    unsigned bits;
};

struct LineAndTerm {
    unsigned line, term;
};

}  // namespace ukd

#ifdef __AMDGCN__
#include "matrix_amd.h"
#else
#include "matrix_nvidia.h"
#endif
