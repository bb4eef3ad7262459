// Each case runs in a block of 128 threads. A comment marks the lines that a test expects in the error.
#ifdef __AMDGCN__
#define WAVE_BARRIER __builtin_amdgcn_wave_barrier
#else
#define WAVE_BARRIER __syncwarp
#endif

struct Wide { int values[12]; };

__device__ inline void put(int* to, int value) { *to = value; }  // put

extern "C" __global__ void cases(const int* which, int* out) {
    __shared__ int s[128];
    __shared__ short halves[128];
    extern __shared__ int4 wide[];
    const int t = threadIdx.x;
    int seen = 0;
    s[t] = halves[t] = 0, wide[t] = {};
    __syncthreads();
    switch (*which) {
    case 0:  // read after write
        s[t] = t;  // 0
        seen = s[127 - t];  // 0
        break;
    case 1:  // write after read
        seen = s[0];  // 1
        WAVE_BARRIER();
        if (t == 127) s[0] = 0;  // 1
        break;
    case 2:  // two writes
        put(s + t / 2, t);  // 2
        break;
    case 3:  // a narrow access inside a wide one
        if (t == 0) wide[5] = {1, 2, 3, t};  // 3
        if (t == 70) seen = reinterpret_cast<char*>(wide)[5 * 16 + 13];  // 3
        break;
    case 4:  // a counter that is cleared too late
        if (t == 64) s[0] = 0;  // 4
        if (t < 64) atomicAdd(s, 1);  // 4
        break;
    case 5:  // neighbours that do not meet
        s[t] = t;  // 5
        seen = s[t ^ 1];  // 5
        break;
    case 6:  // a copy
        if (t == 0) memcpy(s, out, 48);  // 6
        if (t == 70) seen = s[11];  // 6
        break;
    case 7:  // a struct
        if (t == 0) *reinterpret_cast<Wide*>(s) = *reinterpret_cast<Wide*>(out);  // 7
        if (t == 70) seen = s[11];  // 7
        break;
    case 8:  // a fill
        if (t == 0) memset(s, 0, 64);  // 8
        if (t == 70) seen = s[11];  // 8
        break;
    case 20:  // lanes that meet
        s[t] = t;
        WAVE_BARRIER();
        seen = s[t ^ 1];
        seen = __shfl_xor(seen, 1);
        s[t] = 0;
        break;
    case 21:  // neighbouring halves of a word
        halves[t] = t;
        seen = halves[t];
        break;
    case 22:  // atomics, and a look at what they update
        if (s[0] < t) atomicMax(s, t);
        __atomic_fetch_add(s + 1, 1, __ATOMIC_RELAXED);
        for (int old = s[2]; !__atomic_compare_exchange_n(s + 2, &old, old + 2, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED);) {}
        __syncthreads();
        seen = t + s[0] + s[1] + s[2] - 511;
        break;
    case 23:  // one flag that many raise
        if (t % 3) s[0] = 1;
        __syncthreads();
        seen = t * s[0];
        break;
    case 24:  // the last to arrive reads it all
        halves[t] = 1;
        __threadfence_block();
        seen = t;
        if (atomicAdd(s, 1) == 127)
            for (int i = 0; i < 128; ++i) seen += halves[i] - 1;
        break;
    case 25:  // a read that only one thread makes, in a loop
        if (t == 0) s[5] = *out;
        for (int i = 0; i < *which; ++i)
            if (t + i == 0) seen += s[5];
        seen += t;
        break;
    case 30:  // right only where a wave has 64 lanes
        s[t] = t;
        WAVE_BARRIER();
        seen = s[t ^ 32] ^ 32;
        break;
#ifndef __AMDGCN__
    case 31:  // halves of a warp that meet apart
    case 32:
        s[t] = t;
        __syncwarp(0xffffu << (t & 16));
        seen = s[t ^ (*which == 31 ? 8 : 16)] ^ 8;
        break;
#endif
    }
    out[128 + t] = seen;
}

extern "C" __global__ void order(int* next, int* turns) {
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    turns[block * blockDim.x + threadIdx.x] += atomicAdd(next, 1);
}
