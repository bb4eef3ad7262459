// One block of 96 threads calls each of AMD's builtins, and writes a row of results for each.
typedef short Pair __attribute__((vector_size(4)));

extern "C" __global__ void lanes(long long* out) {
    const int t = threadIdx.x, v = 100 + t;
    const auto put = [&](long long value) { out[t] = value, out += 96; };
    put(warpSize);
    put(__lane_id());
    put(__builtin_amdgcn_mbcnt_hi(0x55555555, __builtin_amdgcn_mbcnt_lo(0x55555555, 7)));
    put(__shfl(v, 65));
    put(__ballot(t % 2));
    put(__any(t == 40) + 2 * __all(t != 40));
    put(__builtin_amdgcn_readlane(v, 3));
    put(__builtin_amdgcn_readfirstlane(v + 0.5f));
    put(__builtin_amdgcn_ds_bpermute(4 * (t + 40), v));
    put(__builtin_amdgcn_ds_swizzle(v, 0x1e | 2 << 5 | 16 << 10));
    put(__builtin_amdgcn_ds_swizzle(v, 0x801b));
    long long first = 0, voters = 0;
    if (t % 8 > 4) {
        first = __builtin_amdgcn_readfirstlane(v);
        voters = __ballot(1);
    }
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_sched_barrier(0), __builtin_amdgcn_sched_group_barrier(8, 1, 0);
    __builtin_amdgcn_s_waitcnt(0), __builtin_amdgcn_s_setprio(1), __builtin_amdgcn_wave_barrier();
    put(first), put(voters);
}

extern "C" __global__ void numbers(float* x, unsigned* bits) {
    x[0] = __builtin_amdgcn_rcpf(x[0]), x[1] = __builtin_amdgcn_rsqf(x[1]);
    x[2] = __builtin_amdgcn_exp2f(x[2]), x[3] = __builtin_amdgcn_exp2f(x[3]);
    x[4] = __builtin_amdgcn_fmed3f(x[4], 0.0f, 6.0f);
    const Pair a = __builtin_bit_cast(Pair, bits[0]), b = __builtin_bit_cast(Pair, bits[1]);
    __builtin_nontemporal_store(__builtin_amdgcn_fdot2(a, b, __builtin_nontemporal_load(x + 5), false), x + 5);
    for (int i = 2; i < 5; ++i) bits[i] = __builtin_amdgcn_perm(0x77669544, 0xb3221100, bits[i]);
}

#define TEXT(...) #__VA_ARGS__
#define EXPANDED(...) TEXT(__VA_ARGS__)
// A macro that is not defined stays as its name.
extern "C" __global__ void macros(const char** out) {
    *out = "macros: " EXPANDED(
        __gfx90a__ __gfx942__ __gfx1100__ __gfx1201__ __gfx9__ __gfx94__ __gfx11__ __GFX9__ __GFX10__ __GFX11__ __GFX12__
        __AMDGCN__ __AMDGPU__ __AMDGCN_WAVEFRONT_SIZE __AMDGCN_WAVEFRONT_SIZE__ __HIP__ __HIPCC__ __HIPCC_RTC__
        __HIP_DEVICE_COMPILE__ __HIP_PLATFORM_AMD__ __CUDA_ARCH__ __CUDACC__) ";";
}
