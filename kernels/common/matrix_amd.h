// `Matrix` for AMD: MFMA on gfx90a, gfx942 and gfx950, and WMMA on gfx11 and gfx12. Include matrix.h.
//
// Each instruction multiplies 16 rows by 16. Lane l gives some terms of row l % 16 of both operands, and gets some of
// the sums of the second operand's row l % 16. Terms may come in any order that both operands share, so a lane takes
// the ones that it can read 16 bytes at a time.
#pragma once

#if !defined(__gfx90a__) && !defined(__gfx942__) && !defined(__gfx950__) && !defined(__GFX11__) && \
    !defined(__gfx1200__) && !defined(__gfx1201__)
#error "matrix.h has no matrix instruction for this arch; test $device.matrix_instruction in a criterion"
#endif

namespace ukd {
namespace amd {

// The builtins take any vector of the right size as bits.
typedef short Bits8 __attribute__((vector_size(8)));
typedef short Bits16 __attribute__((vector_size(16)));
typedef short Bits32 __attribute__((vector_size(32)));

#if defined(__GFX9__)

constexpr int WAVE = 64;
typedef float Sums __attribute__((vector_size(16)));
using Operand = Bits16;

UKD_INLINE Sums multiply_add(FLOAT, Operand a, Operand b, Sums sums) {
    const auto x = __builtin_bit_cast(Pack<float, 4>, a), y = __builtin_bit_cast(Pack<float, 4>, b);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums = __builtin_amdgcn_mfma_f32_16x16x4f32(x[i], y[i], sums, 0, 0, 0);
    return sums;
}

#ifdef __gfx950__
#define UKD_MULTIPLY(Type, instruction) \
    UKD_INLINE Sums multiply_add(Type, Operand a, Operand b, Sums sums) { return instruction(a, b, sums, 0, 0, 0); }
UKD_MULTIPLY(HALF, __builtin_amdgcn_mfma_f32_16x16x32_f16)
UKD_MULTIPLY(BFLOAT16, __builtin_amdgcn_mfma_f32_16x16x32_bf16)
#else
#define UKD_MULTIPLY(Type, instruction)                                                                  \
    UKD_INLINE Sums multiply_add(Type, Operand a, Operand b, Sums sums) {                                \
        const auto x = __builtin_bit_cast(Pack<i64, 2>, a), y = __builtin_bit_cast(Pack<i64, 2>, b);     \
        return instruction(Bits8(x[1]), Bits8(y[1]), instruction(Bits8(x[0]), Bits8(y[0]), sums, 0, 0, 0), 0, 0, 0); \
    }
#ifdef __gfx90a__
// Its half instruction takes every value below 6.1e-5 as zero, so halves are widened for the float one.
UKD_INLINE Sums multiply_add(HALF, Operand a, Operand b, Sums sums) {
    const auto x = __builtin_bit_cast(Pack<HALF, 8>, a), y = __builtin_bit_cast(Pack<HALF, 8>, b);
#pragma unroll
    for (int i = 0; i < 8; ++i)
        sums = __builtin_amdgcn_mfma_f32_16x16x4f32(to_float(x[i]), to_float(y[i]), sums, 0, 0, 0);
    return sums;
}
#else
UKD_MULTIPLY(HALF, __builtin_amdgcn_mfma_f32_16x16x16f16)
#endif
UKD_MULTIPLY(BFLOAT16, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k)
#endif

// The line that gives sum i of a run, in the lanes of one quarter of the wave.
UKD_INLINE unsigned line_of(unsigned quarter, unsigned i) { return i / 4 * 16 + quarter * 4 + i % 4; }

#else

constexpr int WAVE = 32;
typedef float Sums __attribute__((vector_size(32)));

#define UKD_MULTIPLY(Type, instruction) \
    UKD_INLINE Sums multiply_add(Type, Operand a, Operand b, Sums sums) { return instruction(a, b, sums); }
#ifdef __GFX11__
// Both halves of the wave give all the terms, and they get the sums of alternate lines.
using Operand = Bits32;
UKD_MULTIPLY(HALF, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32)
UKD_MULTIPLY(BFLOAT16, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32)
UKD_INLINE unsigned line_of(unsigned run, unsigned i) { return run / 2 * 16 + i * 2 + run % 2; }
#else
using Operand = Bits16;
UKD_MULTIPLY(HALF, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12)
UKD_MULTIPLY(BFLOAT16, __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12)
UKD_INLINE unsigned line_of(unsigned run, unsigned i) { return run * 8 + i; }
#endif

#endif
#undef UKD_MULTIPLY

}  // namespace amd

template <class T>
struct Matrix {
    static constexpr int WAVE = amd::WAVE, RUNS = 64 / WAVE, TERMS = (WAVE == 64 ? 64 : 32) / sizeof(T);
    static constexpr int CHUNKS = sizeof(amd::Operand) / 16, LANE_TERMS = sizeof(amd::Operand) / sizeof(T);
    using Fragment = Pack<Pack<unsigned, 4>, CHUNKS>;

    UKD_INLINE unsigned line_of(unsigned row) { return row / 32 * 32 + amd::line_of(row / 8 % 4, row % 8); }
    UKD_INLINE LineAndTerm wide_at(unsigned lane, LineAndTerm first) {
        return {first.line + lane % 16, first.term + lane / 16 * LANE_TERMS % TERMS};
    }
    UKD_INLINE LineAndTerm narrow_at(unsigned lane, LineAndTerm first) { return wide_at(lane, first); }
    UKD_INLINE unsigned wide_row(unsigned lane, unsigned run) { return run % RUNS * 16 + lane / 16 * 8; }
    UKD_INLINE unsigned narrow_row(unsigned lane, unsigned run) { return run / RUNS * 16 + lane % 16; }

    template <class Chunk>
    UKD_INLINE void load(Fragment& to, Chunk chunk) {
#pragma unroll
        for (int i = 0; i < CHUNKS; ++i) to[i] = *reinterpret_cast<const Pack<unsigned, 4>*>(chunk(i));
    }

    template <class Sums>
    UKD_INLINE void multiply_add(Sums sums, const Fragment* wide, const Fragment& narrow) {
        constexpr int N = sizeof(amd::Sums) / sizeof(float);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float* const own = &sums(half * N / 8)[half * N % 8];
            amd::Sums vector;
            __builtin_memcpy(&vector, own, sizeof vector);
            vector = amd::multiply_add(T(), __builtin_bit_cast(amd::Operand, wide[half]),
                                       __builtin_bit_cast(amd::Operand, narrow), vector);
            __builtin_memcpy(own, &vector, sizeof vector);
        }
    }
};

}  // namespace ukd
