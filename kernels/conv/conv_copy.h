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

}  // namespace conv
