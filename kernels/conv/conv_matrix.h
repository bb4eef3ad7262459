// The matrix instructions of sm_80 and later, and the same operations in plain code for the cpu back end.
// All 32 lanes of a warp call them together. A register holds two 16-bit elements.
#pragma once
#include "conv_problem.h"

namespace conv {

#ifdef UKD_CUDA

// Loads four 8x8 matrices. Lane l points at row l % 8 of matrix l / 8, and gets elements 2 (l % 4) and the next
// from row l / 4 of each.
CONV_INLINE void load_matrices(unsigned (&to)[4], const Element* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(unsigned(__cvta_generic_to_shared(row))));
}

// Adds a (16 rows x 16 terms) times b (8 columns x 16 terms) to the sums. Lane l holds columns 2 (l % 4) and the
// next, of row l / 4 in `upper` and of row l / 4 + 8 in `lower`.
#define CONV_MULTIPLY(Type, name)                                                                             \
    CONV_INLINE void multiply_add(Type, float* upper, float* lower, const unsigned (&a)[4], const unsigned* b) { \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                                    \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                 \
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                                  \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                              \
    }
CONV_MULTIPLY(ukd::HALF, "f16")
CONV_MULTIPLY(ukd::BFLOAT16, "bf16")

#else

// Shows a value to the other lanes of the warp, and returns everyone's. Every warp of the block must call it.
template <class T>
CONV_INLINE const T* share_with_warp(const T& value) {
    static T values[1024];  // Blocks run one at a time, and this must not count as shared memory.
    __syncthreads();
    values[threadIdx.x] = value;
    __syncthreads();
    return values + threadIdx.x / 32 * 32;
}

CONV_INLINE void load_matrices(unsigned (&to)[4], const Element* row) {
    const auto* rows = share_with_warp(read_run<8>(row));
    const unsigned lane = threadIdx.x % 32;
    for (int i = 0; i < 4; ++i) __builtin_memcpy(&to[i], &rows[8 * i + lane / 4][lane % 4 * 2], 4);
}

inline void multiply_add(Element, float* upper, float* lower, const unsigned (&a)[4], const unsigned* b) {
    struct Lane {
        float a[8], b[4];
    } own;
    Element elements[12];
    __builtin_memcpy(elements, a, 16);
    __builtin_memcpy(elements + 8, b, 8);
    for (int i = 0; i < 12; ++i) (i < 8 ? own.a[i] : own.b[i - 8]) = ukd::to_float(elements[i]);
    const Lane* lanes = share_with_warp(own);
    const unsigned lane = threadIdx.x % 32;
    for (int k = 0; k < 16; ++k) {
        const float* row = lanes[lane / 4 * 4 + k % 8 / 2].a + k / 8 * 4 + k % 2;
        for (int i = 0; i < 2; ++i) {
            const float column = lanes[(lane % 4 * 2 + i) * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
            upper[i] += row[0] * column;
            lower[i] += row[2] * column;
        }
    }
}

#endif

}  // namespace conv
