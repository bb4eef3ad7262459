// One wave runs each of the arch's matrix instructions. Every lane has 16 floats' room in each of A, B and C.
template <class T, int N> struct Vector { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <> struct Vector<float, 1> { using type = float; };

#define RUN(index, name, T, terms, sums, ...)                                               \
    if (*which == index) {                                                                  \
        using Operand = Vector<T, terms>::type;                                             \
        auto& d = *reinterpret_cast<Vector<float, sums>::type*>(c + threadIdx.x * 16);      \
        d = __builtin_amdgcn_##name(*reinterpret_cast<Operand*>(a + threadIdx.x * 16),      \
                                    *reinterpret_cast<Operand*>(b + threadIdx.x * 16), d, ##__VA_ARGS__); \
    }

extern "C" __global__ void multiply(const int* which, float* a, float* b, float* c) {
#ifdef __GFX9__
    RUN(0, mfma_f32_16x16x16f16, short, 4, 4, 0, 0, 0)
    RUN(1, mfma_f32_16x16x16bf16_1k, short, 4, 4, 0, 0, 0)
    RUN(2, mfma_f32_32x32x8f16, short, 4, 16, 0, 0, 0)
    RUN(3, mfma_f32_32x32x8bf16_1k, short, 4, 16, 0, 0, 0)
    RUN(4, mfma_f32_16x16x4f32, float, 1, 4, 0, 0, 0)
    RUN(5, mfma_f32_32x32x2f32, float, 1, 16, 0, 0, 0)
#endif
#if __has_builtin(__builtin_amdgcn_mfma_f32_16x16x32_f16)
    RUN(6, mfma_f32_16x16x32_f16, short, 8, 4, 0, 0, 0)
    RUN(7, mfma_f32_16x16x32_bf16, short, 8, 4, 0, 0, 0)
    RUN(8, mfma_f32_32x32x16_f16, short, 8, 16, 0, 0, 0)
    RUN(9, mfma_f32_32x32x16_bf16, short, 8, 16, 0, 0, 0)
#endif
#ifdef __GFX11__
    RUN(10, wmma_f32_16x16x16_f16_w32, short, 16, 8)
    RUN(11, wmma_f32_16x16x16_bf16_w32, short, 16, 8)
#endif
#ifdef __GFX12__
    RUN(12, wmma_f32_16x16x16_f16_w32_gfx12, short, 8, 8)
    RUN(13, wmma_f32_16x16x16_bf16_w32_gfx12, short, 8, 8)
#endif
#ifdef __GFX11__
    RUN(14, wmma_f16_16x16x16_f16_w32, short, 16, 8, true)
#endif
}
