// Each entry point exercises one part of the dialect that all back ends share.
#include "ukd.h"

__device__ int thread_in_block() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }

extern "C" __global__ void indices(int* out) {
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const int i = block * blockDim.x * blockDim.y * blockDim.z + thread_in_block();
    out[i] += i;
}

template <int Threads>
__device__ float block_sum(float value) {
    __shared__ float partial[Threads];
    partial[threadIdx.x] = value;
    for (int half = Threads / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    }
    __syncthreads();
    return partial[0];
}

extern "C" __global__ void __launch_bounds__(1024) sums(float* values) {
    float& mine = values[blockIdx.x * 1024 + threadIdx.x];
    mine = block_sum<1024>(mine);
}

extern "C" __global__ void reverse(float4* values, const int* count) {
    extern __shared__ __align__(16) float4 staged[];
    for (int i = threadIdx.x; i < *count; i += blockDim.x) staged[i] = values[i];
    __syncthreads();
    for (int i = threadIdx.x; i < *count; i += blockDim.x) values[i] = staged[*count - 1 - i];
}

extern "C" __global__ void shuffles(ukd::i64* out) {
    const int t = threadIdx.x;
    out += t * 6;
    out[0] = __shfl(t, 3, 8);
    out[1] = __shfl_up(t, 2, 16);
    out[2] = __shfl_down(ukd::i64(t) << 32, 5, 32) >> 32;
    out[3] = __shfl_xor(float(t), 1, 32);
    out[4] = __ballot(t % 3 == 0);
    out[5] = __syncthreads_count(t < 40);
}

#ifndef UKD_HIP
extern "C" __global__ void halves_of_a_warp(int* out) {
    int value = threadIdx.x;
    if (threadIdx.x < 16) value = __shfl_sync(0xffffu, __shfl_xor_sync(0xffffu, value, 1), 4);
    else value = __shfl_sync(0xffff0000u, value, 31);
    __syncwarp();
    out[threadIdx.x] = value + 100 * __shfl_xor_sync(~0u, value, 16);
}
#endif

extern "C" __global__ void atomics(unsigned* whole, float* real) {
    atomicAdd(whole, 2u), atomicMax(whole + 1, threadIdx.x), atomicOr(whole + 2, 1u << threadIdx.x % 8);
    if (atomicCAS(whole + 3, 0u, 1u) == 0) atomicAdd(whole + 4, 1u);
    atomicAdd(real, fmaf(sqrtf(4.0f), 0.25f, fminf(0.0f, expf(1.0f))));
}

template <class T>
__device__ void convert(const float* wide, T* narrowed, const T* narrow, float* widened) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    const auto given = reinterpret_cast<const ukd::Pack<float, 4>*>(wide)[i];
    ukd::Pack<T, 4> result;
    for (int j = 0; j < 4; ++j) result[j] = ukd::from_float<T>(given[j]);
    reinterpret_cast<ukd::Pack<T, 4>*>(narrowed)[i] = result;
    widened[i] = ukd::to_float(narrow[i]);
}

extern "C" __global__ void convert_HALF(float* a, ukd::HALF* b, ukd::HALF* c, float* d) { convert(a, b, c, d); }
extern "C" __global__ void convert_BFLOAT16(float* a, ukd::BFLOAT16* b, ukd::BFLOAT16* c, float* d) { convert(a, b, c, d); }

extern "C" __global__ void hip_types(__half* half, hip_bfloat16* brain) {
    *half = __float2half(__half2float(*half) + float(*brain));
    *brain += hip_bfloat16(1.0f);
}
