// The matrix instruction of sm_90, and the same operation in plain code for the cpu back end.
// Four warps call it together. It runs in the background, and reads both operands from shared memory.
#pragma once
#include "conv_problem.h"

namespace conv {

// A lane's part of 64 rows x 128 columns: its warp has 16 rows, of which lane l has l / 4 and l / 4 + 8. Element i of
// run r is column 32 (r % 4) + 8 (i / 2) + 2 (l % 4) + i % 2, of the first row in runs 0 to 3 and the second in 4 to 7.
using WarpgroupSums = Pack<float, 8>[8];

#ifdef UKD_CUDA

// Makes this thread's writes to shared memory visible to the instruction, after the next barrier.
CONV_INLINE void publish_operands() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

CONV_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CONV_INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
CONV_INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from reading a sum before the wait above.
CONV_INLINE void settle(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// Rows of 128 swizzled bytes, in groups of eight that are 1,024 bytes apart.
CONV_INLINE unsigned long long describe(const void* first) {
    return 0x4000'0040'0001'0000ull | (unsigned(__cvta_generic_to_shared(first)) & 0x3ffff) >> 4;
}

#define CONV_COLUMNS(r, i) "+f"(s[r][i]), "+f"(s[r][i + 1]), "+f"(s[r + 4][i]), "+f"(s[r + 4][i + 1])
#define CONV_RUN(r) CONV_COLUMNS(r, 0), CONV_COLUMNS(r, 2), CONV_COLUMNS(r, 4), CONV_COLUMNS(r, 6)
#define CONV_TEN(t) \
    "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "

// Adds a (64 rows x 16 terms) times b (128 columns x 16 terms) to the sums.
#define CONV_PRODUCT(Type, name)                                                                         \
    CONV_INLINE void start_product(WarpgroupSums& s, const Type* a, const Type* b) {                     \
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." name "." name " {"                   \
                     CONV_TEN() CONV_TEN(1) CONV_TEN(2) CONV_TEN(3) CONV_TEN(4) CONV_TEN(5)              \
                     "%60, %61, %62, %63}, %64, %65, 1, 1, 1, 0, 0;"                                     \
                     : CONV_RUN(0), CONV_RUN(1), CONV_RUN(2), CONV_RUN(3) : "l"(describe(a)), "l"(describe(b))); \
    }
CONV_PRODUCT(ukd::HALF, "f16")
CONV_PRODUCT(ukd::BFLOAT16, "bf16")

#else

CONV_INLINE void publish_operands() {}
CONV_INLINE void begin_products() {}
CONV_INLINE void end_products() {}
template <int Pending>
CONV_INLINE void await_products() {}
CONV_INLINE void settle(float&) {}

inline void start_product(WarpgroupSums& sums, const Element* a, const Element* b) {
    // The swizzle acts on addresses, so it is counted from the start of shared memory.
    extern __shared__ Element start[];
    const auto read = [&](const Element* first, unsigned row) {
        Pack<float, 16> terms;
        for (int k = 0; k < 16; k += 8) {
            const unsigned at = first - start + row * 64 + k;
            const auto run = read_run<8>(start + (at ^ at / 64 % 8 * 8));
            for (int i = 0; i < 8; ++i) terms[k + i] = ukd::to_float(run[i]);
        }
        return terms;
    };
    const unsigned lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
    const auto upper_row = read(a, row), lower_row = read(a, row + 8);
    for (int i = 0; i < 32; ++i) {
        const auto column = read(b, i / 2 * 8 + lane % 4 * 2 + i % 2);
        float upper = 0, lower = 0;
        for (int k = 0; k < 16; ++k) upper += upper_row[k] * column[k], lower += lower_row[k] * column[k];
        sums[i / 8][i % 8] += upper, sums[i / 8 + 4][i % 8] += lower;
    }
}

#endif

}  // namespace conv
