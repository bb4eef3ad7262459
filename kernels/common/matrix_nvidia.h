// `Matrix` for sm_80 and later, with the same instructions in plain code for the cpu back end. Include matrix.h.
// A register holds two 16-bit elements.
#pragma once

namespace ukd {
namespace mma {

#ifdef UKD_CUDA

// Loads four 8x8 matrices. Lane l points at row l % 8 of matrix l / 8, and gets elements 2 (l % 4) and the next
// from row l / 4 of each.
template <class T>
UKD_INLINE void load_matrices(unsigned (&to)[4], const T* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(unsigned(__cvta_generic_to_shared(row))));
}

// Adds a (16 rows x 16 terms) times b (8 columns x 16 terms) to the sums. Lane l holds columns 2 (l % 4) and the
// next, of row l / 4 in `upper` and of row l / 4 + 8 in `lower`.
#define UKD_MULTIPLY(Type, name)                                                                                \
    UKD_INLINE void multiply_add(Type, float* upper, float* lower, const unsigned (&a)[4], const unsigned* b) { \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                                      \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                                    \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                \
    }
UKD_MULTIPLY(HALF, "f16")
UKD_MULTIPLY(BFLOAT16, "bf16")
#undef UKD_MULTIPLY

#else

// Shows a value to the other lanes of the warp, and returns everyone's.
template <class T>
UKD_INLINE const T* share_with_warp(const T& value) {
    static T values[1024];  // Blocks run one at a time, and this must not count as shared memory.
    __syncwarp();
    values[threadIdx.x] = value;
    __syncwarp();
    return values + threadIdx.x / 32 * 32;
}

template <class T>
UKD_INLINE void load_matrices(unsigned (&to)[4], const T* row) {
    const auto* rows = share_with_warp(*reinterpret_cast<const Pack<T, 8>*>(row));
    const unsigned lane = threadIdx.x % 32;
    for (int i = 0; i < 4; ++i) __builtin_memcpy(&to[i], &rows[8 * i + lane / 4][lane % 4 * 2], 4);
}

// It touches no shared memory, so the search for races need not watch it.
template <class T>
UKD_UNWATCHED void multiply_add(T, float* upper, float* lower, const unsigned (&a)[4], const unsigned* b) {
    struct Lane {
        float a[8], b[4];
    } own;
    T elements[12];
    __builtin_memcpy(elements, a, 16);
    __builtin_memcpy(elements + 8, b, 8);
    for (int i = 0; i < 12; ++i) (i < 8 ? own.a[i] : own.b[i - 8]) = to_float(elements[i]);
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

}  // namespace mma

template <class T>
struct Matrix {
    static constexpr int WAVE = 32, TERMS = 16, RUNS = 2;
    using Fragment = unsigned[4];

    // A lane gets two columns from each of four instructions.
    UKD_INLINE unsigned line_of(unsigned row) { return row / 32 * 32 + row / 2 % 4 * 8 + row / 8 % 4 * 2 + row % 2; }
    UKD_INLINE LineAndTerm wide_at(unsigned lane, LineAndTerm first) {
        return {first.line + lane / 16 * 8 + lane % 8, first.term + lane / 8 % 2 * 8};
    }
    UKD_INLINE LineAndTerm narrow_at(unsigned lane, LineAndTerm first) {
        return {first.line + lane % 16, first.term + lane / 16 * 8};
    }
    UKD_INLINE unsigned wide_row(unsigned lane, unsigned) { return lane % 4 * 8; }
    UKD_INLINE unsigned narrow_row(unsigned lane, unsigned run) { return run * 8 + lane / 4; }

    template <class Chunk>
    UKD_INLINE void load(Fragment& to, Chunk chunk) {
        mma::load_matrices(to, chunk(0));
    }

    template <class Sums>
    UKD_INLINE void multiply_add(Sums sums, const Fragment* wide, const Fragment& narrow) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            mma::multiply_add(T(), &sums(0)[2 * i], &sums(1)[2 * i], narrow, wide[i / 2] + i % 2 * 2);
        }
    }
};

}  // namespace ukd
