// Copies from global to shared memory. On sm_80 and later they run in the background; elsewhere they finish at once.
#pragma once
#include "conv_problem.h"

namespace conv {

#if defined(UKD_CUDA) && __CUDA_ARCH__ >= 800

constexpr bool BACKGROUND_COPIES = true;

// Copies N elements, 4 to 16 bytes, or writes zeros without reading. `Reread` keeps them in the first-level cache.
template <int N, bool Reread, class T>
CONV_INLINE void start_copy(T* to, const T* from, bool present) {
    constexpr int BYTES = N * sizeof(T);
    const unsigned address = unsigned(__cvta_generic_to_shared(to));
    if constexpr (Reread || BYTES < 16) {
        asm volatile("{.reg .pred p; setp.eq.u32 p, %3, 0; cp.async.ca.shared.global [%0], [%1], %2, p;}"
                     :: "r"(address), "l"(from), "n"(BYTES), "r"(int(present)));
    } else {
        asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
                     :: "r"(address), "l"(from), "r"(int(present)));
    }
}

CONV_INLINE void end_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's batches of copies are unfinished.
template <int Pending>
CONV_INLINE void await_batches() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

#else

constexpr bool BACKGROUND_COPIES = false;

template <int N, bool Reread, class T>
CONV_INLINE void start_copy(T* to, const T* from, bool present) {
    write_run(to, read_run<N>(from, present));
}

CONV_INLINE void end_batch() {}

template <int Pending>
CONV_INLINE void await_batches() {}

#endif

// Has the grid ask for all of w in the second-level cache, since a network's weights come from memory. This reads no
// value, so it may come before `await_earlier_launches`. Small filters gain less than it costs.
CONV_INLINE void prefetch_filters([[maybe_unused]] const Element* w) {
#ifdef UKD_CUDA
    constexpr i64 SPAN = 1 + i64(WDims::n - 1) * WStrides::n + i64(WDims::c - 1) * WStrides::c +
                         i64(WDims::d - 1) * WStrides::d + i64(WDims::h - 1) * WStrides::h +
                         i64(WDims::w - 1) * WStrides::w;
    constexpr i64 BYTES = SPAN * sizeof(Element);
    if constexpr (SPAN == i64(WDims::n) * TERMS && BYTES >= 64 << 10 && BYTES <= 16 << 20) {
        const unsigned blocks = min(gridDim.x, 4096u);
        if (blockIdx.x >= blocks) return;
        const unsigned thread = (blockIdx.y * blocks + blockIdx.x) * blockDim.x + threadIdx.x;
#pragma unroll 1
        for (unsigned line = thread; line < BYTES / 128; line += blocks * gridDim.y * blockDim.x)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(reinterpret_cast<const char*>(w) + 128 * line));
    }
#endif
}

}  // namespace conv
