// The matrix instruction of sm_90, and the same operation in plain code for the cpu back end.
// Four warps call it together. It runs in the background, and reads both operands from shared memory.
#pragma once
#include "conv_problem.h"
#include "tensor_map.h"

namespace conv {

// A lane's part of 64 rows x TILE_M columns. Its warp has 16 rows. Sum i of lane l is in row l / 4 + 8 (i / 2 % 2)
// of those, and in column 8 (i / 4) + 2 (l % 4) + i % 2.
using WarpgroupSums = float[TILE_M / 2];

// An operand has rows of 32, 64 or 128 swizzled bytes. One product takes so many from each.
constexpr int PRODUCT_BYTES = 32;

#ifdef UKD_CUDA

// Makes this thread's writes to shared memory visible to the instruction, after the next barrier.
CONV_INLINE void publish_operands() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

CONV_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CONV_INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
CONV_INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from reading the sums before the wait above.
CONV_INLINE void settle(WarpgroupSums& sums) {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// The instruction's description of rows in groups of eight. The swizzle acts on addresses, so an operand may start
// at any row.
template <int RowBytes>
struct Operand {
    static constexpr unsigned long long HIGH = (RowBytes == 128 ? 1ull : RowBytes == 64 ? 2 : 3) << 30 | RowBytes / 2;
    unsigned low;

    CONV_INLINE explicit Operand(const void* first) : low(0x10000 | (ukd::shared_address(first) & 0x3ffff) >> 4) {}
    CONV_INLINE unsigned long long at(unsigned bytes) const { return HIGH << 32 | low + bytes / 16; }
};

// Inline assembly has no loops, so these spell out the registers of each width.
#define CONV_NAMES_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define CONV_NAMES_64 CONV_NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define CONV_NAMES_96 CONV_NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define CONV_NAMES_128 CONV_NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define CONV_TEN(t) \
    ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9"
#define CONV_NAMES_192 \
    CONV_NAMES_128 ", %66, %67, %68, %69" CONV_TEN(7) CONV_TEN(8) ", %90, %91, %92, %93, %94, %95, %96, %97"
#define CONV_NAMES_256 CONV_NAMES_192 ", %98, %99" CONV_TEN(10) CONV_TEN(11) CONV_TEN(12)
#define CONV_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define CONV_SIXTEEN(i) CONV_FOUR(i), CONV_FOUR(i + 4), CONV_FOUR(i + 8), CONV_FOUR(i + 12)
#define CONV_SUMS_32 CONV_SIXTEEN(0)
#define CONV_SUMS_64 CONV_SUMS_32, CONV_SIXTEEN(16)
#define CONV_SUMS_96 CONV_SUMS_64, CONV_SIXTEEN(32)
#define CONV_SUMS_128 CONV_SUMS_96, CONV_SIXTEEN(48)
#define CONV_SUMS_192 CONV_SUMS_128, CONV_SIXTEEN(64), CONV_SIXTEEN(80)
#define CONV_SUMS_256 CONV_SUMS_192, CONV_SIXTEEN(96), CONV_SIXTEEN(112)
#define CONV_TYPES_HALF "k16.f32.f16.f16"
#define CONV_TYPES_BFLOAT16 "k16.f32.bf16.bf16"
#define CONV_TYPES_FLOAT "k8.f32.tf32.tf32"
#define CONV_FLAGS_HALF ", 0, 0;"
#define CONV_FLAGS_BFLOAT16 ", 0, 0;"
#define CONV_FLAGS_FLOAT ";"
#define CONV_PRODUCT_OF(n, type)                                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n CONV_TYPES_##type " {" CONV_NAMES_##n "}, %0, %1, 1, 1, 1" \
                 CONV_FLAGS_##type : "+l"(a), "+l"(b), CONV_SUMS_##n)
#define CONV_PRODUCT(n, type) CONV_PRODUCT_OF(n, type)

// Adds a (64 rows) times b (TILE_M columns) to the sums. Of a float it reads only the bits of TF32.
CONV_INLINE void start_product(WarpgroupSums& sums, unsigned long long a, unsigned long long b) {
    CONV_PRODUCT(TILE_M, X_TYPE);
}

#else

CONV_INLINE void publish_operands() {}
CONV_INLINE void begin_products() {}
CONV_INLINE void end_products() {}
template <int Pending>
CONV_INLINE void await_products() { __syncwarp(); }
CONV_INLINE void settle(WarpgroupSums&) {}

template <int RowBytes>
struct Operand {
    const char* first;

    explicit Operand(const void* first) : first(static_cast<const char*>(first)) {}
    Operand at(unsigned bytes) const { return Operand(first + bytes); }
};

template <int RowBytes>
inline void start_product(WarpgroupSums& sums, Operand<RowBytes> a, Operand<RowBytes> b) {
    constexpr int RUN = 16 / sizeof(Element), COUNT = PRODUCT_BYTES / sizeof(Element);
    const auto read = [](Operand<RowBytes> rows, unsigned row) {
        Pack<float, COUNT> terms;
        for (int k = 0; k < COUNT; k += RUN) {
            const unsigned address = ukd::shared_address(rows.first) + row * RowBytes + k * sizeof(Element);
            const auto run = read_run<RUN>(reinterpret_cast<const Element*>(ukd::swizzled(address, RowBytes)));
            for (int i = 0; i < RUN; ++i)
                terms[k + i] = __uint_as_float(__float_as_uint(ukd::to_float(run[i])) & ~0x1fff);
        }
        return terms;
    };
    const unsigned lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
    const auto upper_row = read(a, row), lower_row = read(a, row + 8);
    for (int i = 0; i < TILE_M / 4; ++i) {
        const auto column = read(b, i / 2 * 8 + lane % 4 * 2 + i % 2);
        float upper = 0, lower = 0;
        for (int k = 0; k < COUNT; ++k) upper += upper_row[k] * column[k], lower += lower_row[k] * column[k];
        sums[i / 2 * 4 + i % 2] += upper, sums[i / 2 * 4 + i % 2 + 2] += lower;
    }
}

#endif

}  // namespace conv
