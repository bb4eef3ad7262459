// `Matrix` for sm_80 and later, with the same instructions in plain code for the cpu back end. Include matrix.h.
// A register holds two 16-bit elements, or one float.
#pragma once

namespace ukd {
namespace mma {

#ifdef UKD_CUDA

// Loads four matrices of 8 rows of 16 bytes. Lane l points at row l % 8 of matrix l / 8, and gets word l % 4 of
// row l / 4 of each.
template <class T>
UKD_INLINE void load_matrices(unsigned (&to)[4], const T* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(unsigned(__cvta_generic_to_shared(row))));
}

// Before sm_90 a tie is rounded away from zero, and a NaN is truncated. The maximum keeps it from becoming infinite.
UKD_INLINE unsigned round_to_tf32(unsigned bits) {
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
    asm("{.reg .f32 x; max.NaN.f32 x, %1, %1; cvt.rna.tf32.f32 %0, x;}" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
    return bits;
}

// Adds a (16 rows) times b (8 columns) to the sums, over 32 bytes of terms. Lane l holds columns 2 (l % 4) and the
// next, of row l / 4 in `upper` and of row l / 4 + 8 in `lower`.
#define UKD_MULTIPLY(Type, shape, name)                                                                         \
    UKD_INLINE void multiply_add(Type, float* upper, float* lower, const unsigned (&a)[4], const unsigned* b) { \
        asm("mma.sync.aligned." shape ".row.col.f32." name "." name ".f32 "                                     \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                                    \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                \
    }
UKD_MULTIPLY(HALF, "m16n8k16", "f16")
UKD_MULTIPLY(BFLOAT16, "m16n8k16", "bf16")
UKD_MULTIPLY(TF32, "m16n8k8", "tf32")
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
    const auto* rows = share_with_warp(*reinterpret_cast<const Pack<T, 16 / sizeof(T)>*>(row));
    const unsigned lane = threadIdx.x % 32;
    for (int i = 0; i < 4; ++i) __builtin_memcpy(&to[i], &rows[8 * i + lane / 4][lane % 4 * 4 / sizeof(T)], 4);
}

UKD_INLINE unsigned round_to_tf32(unsigned bits) {
    const float value = __uint_as_float(bits);
    return value != value ? bits | 0x400000u : bits + 0xfffu + (bits >> 13 & 1);
}

// The instruction ignores the last 13 bits.
UKD_INLINE float to_float(TF32 value) { return __uint_as_float(value.bits & ~0x1fffu); }

// It touches no shared memory, so the search for races need not watch it.
template <class T>
UKD_UNWATCHED void multiply_add(T, float* upper, float* lower, const unsigned (&a)[4], const unsigned* b) {
    constexpr int N = 4 / sizeof(T);
    struct Lane {
        float a[4 * N], b[2 * N];
    } own;
    T elements[6 * N];
    __builtin_memcpy(elements, a, 16);
    __builtin_memcpy(elements + 4 * N, b, 8);
    for (int i = 0; i < 6 * N; ++i) (i < 4 * N ? own.a[i] : own.b[i - 4 * N]) = to_float(elements[i]);
    const Lane* lanes = share_with_warp(own);
    const unsigned lane = threadIdx.x % 32;
    for (int k = 0; k < 8 * N; ++k) {
        const int word = k / N;
        const float* row = lanes[lane / 4 * 4 + word % 4].a + word / 4 * 2 * N + k % N;
        for (int i = 0; i < 2; ++i) {
            const float column = lanes[(lane % 4 * 2 + i) * 4 + word % 4].b[word / 4 * N + k % N];
            upper[i] += row[0] * column;
            lower[i] += row[N] * column;
        }
    }
}

#endif

}  // namespace mma

template <class T>
struct Matrix {
    static constexpr int WAVE = 32, TERMS = 32 / sizeof(T), RUNS = 2;
    using Fragment = unsigned[4];

    // A lane gets two columns from each of four instructions.
    UKD_INLINE unsigned line_of(unsigned row) { return row / 32 * 32 + row / 2 % 4 * 8 + row / 8 % 4 * 2 + row % 2; }
    UKD_INLINE LineAndTerm wide_at(unsigned lane, LineAndTerm first) {
        return {first.line + lane / 16 * 8 + lane % 8, first.term + lane / 8 % 2 * (TERMS / 2)};
    }
    UKD_INLINE LineAndTerm narrow_at(unsigned lane, LineAndTerm first) {
        return {first.line + lane % 16, first.term + lane / 16 * (TERMS / 2)};
    }
    UKD_INLINE unsigned wide_row(unsigned lane, unsigned) { return lane % 4 * 8; }
    UKD_INLINE unsigned narrow_row(unsigned lane, unsigned run) { return run * 8 + lane / 4; }

    template <class Chunk>
    UKD_INLINE void load(Fragment& to, Chunk chunk) {
        mma::load_matrices(to, chunk(0));
#pragma unroll
        for (int i = 0; i < (sizeof(T) == 4 ? 4 : 0); ++i) to[i] = mma::round_to_tf32(to[i]);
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
