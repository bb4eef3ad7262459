// The kernel dialect for an ordinary C++ compiler. Standard headers would take longer than most kernels do.
#pragma once
#define UKD_CPU 1

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// This gathers a kernel's shared arrays in one segment, which can be measured and poisoned.
#define __shared__ thread_local
#define UKD_EXPORT extern "C" __attribute__((visibility("default"), externally_visible))

#ifndef __clang__
// GCC would pass over an attribute that clangisms.py has left, and make a scalar. The error shows this name.
#define ext_vector_type(...) vector_size(ext_vector_type_needs_clang_so_use_vector_size)
#define __ext_vector_type__ ext_vector_type
#endif

#ifdef __AMDGCN__
constexpr int warpSize = __AMDGCN_WAVEFRONT_SIZE;
#else
constexpr int warpSize = 32;
#endif

#include "cpu_math.h"
#include "signature.h"

namespace ukd_cpu {

constexpr unsigned max_threads = 1024, max_warps = max_threads / 32;
constexpr unsigned max_shared_bytes = 227 << 10;
constexpr unsigned shared_guard_bytes = 4096;

struct Site {
    const char* file;
    unsigned line;
};

// A bit for each lane of a warp.
using Lanes = unsigned long long;
// As the mask of an exchange, the lanes that reach it, as on AMD.
constexpr Lanes active_lanes = ~0ull;
// As the source of an exchange, the lowest lane that takes part.
constexpr unsigned first_lane = ~0u;

struct Exchanged {
    unsigned long long value;
    Lanes members, votes;  // The lanes that took part, and those that gave a value other than zero.
};

enum class Layout { mfma, wmma_gfx11, wmma_gfx12 };
enum class Format { f16, bf16, f32 };

// One lane's part in a matrix instruction. The result has `size` rows and columns, and `a` and `b` have `terms` each.
struct Product {
    Layout layout;
    Format format;
    unsigned size, terms;
    const void *a, *b;
    float* sums;
};

enum class Access { read, write, atomic };

struct Span {
    size_t start, bytes;
};

// What a kernel's library and cpu_runtime.h share.
struct Module {
    uint3 thread_index, block_index, block_dim, grid_dim;
    unsigned thread, started, threads;
    const unsigned* thread_order;
    const uint3* thread_indices;
    void** arguments;
    char* dynamic_shared;
    // Set by the kernel's library.
    unsigned warp_size;
    bool in_step;  // The lanes of a warp run together, as on AMD.
    void (*run_threads)();
    char* (*static_shared)(unsigned* bytes);
    // Set by the runtime.
    unsigned (*sync_block)(Site, bool vote);
    Exchanged (*sync_warp)(Site, Lanes mask, unsigned long long value, unsigned source_lane);
    void (*multiply)(Site, const Product*);
    void (*await_change)(Site, const unsigned char* flag);
    void (*access)(size_t address, size_t bytes, Access, void* caller);
    void (*fence)();
    Span watched[2];  // Dynamic and static shared memory, or nothing when races are not looked for.
    void (*fail)(Site, const char* cause);
};

static Module module;
alignas(1024) static char dynamic_shared[max_shared_bytes + shared_guard_bytes];

struct DynamicShared {
    template <class T>
    operator T*() const { return reinterpret_cast<T*>(dynamic_shared); }
};

#ifdef __linux__
// The start of <link.h>'s dl_phdr_info, and an ELF program header.
struct Segment {
    unsigned type, flags;
    size_t offset, address, physical_address, file_bytes, bytes, alignment;
};
struct Library {
    size_t base;
    const char* name;
    const Segment* segments;
    unsigned short segment_count;
    unsigned long long loads, unloads;
    size_t tls_id;
};
extern "C" int dl_iterate_phdr(int (*)(Library*, size_t, void*), void*);
extern "C" char* __tls_get_addr(size_t* id_and_offset);

// The calling thread's copy of this library's thread-local segment.
static char* static_shared(unsigned* bytes) {
    static struct { size_t id_and_offset[2], bytes; bool known; } found;
    if (!found.known) dl_iterate_phdr([](Library* library, size_t, void*) {
        constexpr unsigned loaded = 1, thread_local_storage = 7;
        found.bytes = 0;
        for (const Segment* segment = library->segments; segment < library->segments + library->segment_count; ++segment) {
            if (segment->type == thread_local_storage) found.bytes = segment->bytes;
            if (segment->type == loaded) found.known |= size_t(&module) - library->base - segment->address < segment->bytes;
        }
        found.id_and_offset[0] = library->tls_id;
        return int(found.known);
    }, nullptr);
    *bytes = found.bytes;
    return found.bytes ? __tls_get_addr(found.id_and_offset) : nullptr;
}
#else
static char* static_shared(unsigned* bytes) { return *bytes = 0, nullptr; }
#endif

template <int... I> struct Indices {};
template <int N, int... I> struct Count : Count<N - 1, N - 1, I...> {};
template <int... I> struct Count<0, I...> : Indices<I...> {};

template <class T>
inline T argument(int index) {
    T value;
    __builtin_memcpy(&value, module.arguments[index], sizeof value);
    return value;
}

// A plain loop until a thread has to wait; then the runtime carries on with the loop on another fiber.
template <auto Kernel, class... Parameters, int... I>
inline void run_threads(void (*)(Parameters...), Indices<I...>) {
    while (module.started < module.threads) {
        module.thread = module.thread_order[module.started++];
        module.thread_index = module.thread_indices[module.thread];
        Kernel(argument<Parameters>(I)...);
    }
}

template <auto Kernel, class... Parameters>
inline Module* describe(void (*)(Parameters...)) {
    module.run_threads = [] { run_threads<Kernel>(Kernel, Count<sizeof...(Parameters)>()); };
    module.static_shared = static_shared;
    module.warp_size = warpSize;
#ifdef __AMDGCN__
    module.in_step = true;
#endif
    module.dynamic_shared = dynamic_shared;
    return &module;
}

template <class T>
inline T shuffle(Site site, Lanes mask, T value, unsigned source_lane) {
    static_assert(sizeof value <= 8, "a shuffle moves at most 8 bytes");
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = module.sync_warp(site, mask, bits, source_lane).value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

inline unsigned lane() { return module.thread % warpSize; }

// The lane that each kind of shuffle reads, in a warp that is split into groups of `width`.
inline unsigned lane_at(int source, int width) { return (lane() & -width) | (source & (width - 1)); }
inline unsigned lane_up(unsigned delta, int width) { return lane() % width < delta ? lane() : lane() - delta; }
inline unsigned lane_down(unsigned delta, int width) { return lane() % width + delta < width ? lane() + delta : lane(); }
inline unsigned lane_xor(int flip, int width) { return (lane() ^ flip) / width > lane() / width ? lane() : lane() ^ flip; }

}  // namespace ukd_cpu

// What -fsanitize=alignment calls. Its record starts with the file and the line.
extern "C" __attribute__((used, externally_visible)) void __ubsan_handle_type_mismatch_v1_abort(void* record, void*) {
    ukd_cpu::module.fail(*static_cast<ukd_cpu::Site*>(record), "misaligned address");
}

UKD_EXPORT unsigned ukd_static_shared_bytes() {
    unsigned bytes;
    return ukd_cpu::static_shared(&bytes), bytes;
}

#ifdef UKD_WATCHED
extern "C" char __ehdr_start __attribute__((visibility("hidden")));
UKD_EXPORT int ukd_module_offset() { return reinterpret_cast<char*>(&ukd_cpu::module) - &__ehdr_start; }
#else
UKD_EXPORT int ukd_module_offset() { return 0; }
#endif

// The first line fails unless the entry point is extern "C", which the other back ends need.
#define UKD_ENTRY_POINT(entry)        \
    extern "C" decltype(entry) entry; \
    __attribute__((visibility("default"))) UKD_RECORD_SIGNATURE(entry) \
    UKD_EXPORT void* ukd_module() { return ukd_cpu::describe<entry>(entry); }

static constexpr const uint3& threadIdx = ukd_cpu::module.thread_index;
static constexpr const uint3& blockIdx = ukd_cpu::module.block_index;
static constexpr const uint3& blockDim = ukd_cpu::module.block_dim;
static constexpr const uint3& gridDim = ukd_cpu::module.grid_dim;

#define UKD_CALLER const char* file = __builtin_FILE(), unsigned line = __builtin_LINE()

inline int __syncthreads_count(int vote, UKD_CALLER) { return ukd_cpu::module.sync_block({file, line}, vote); }
inline int __syncthreads_or(int vote, UKD_CALLER) { return __syncthreads_count(vote, file, line) != 0; }
inline int __syncthreads_and(int vote, UKD_CALLER) { return __syncthreads_count(!vote, file, line) == 0; }
inline void __syncthreads(UKD_CALLER) { __syncthreads_count(0, file, line); }

#ifndef __AMDGCN__
inline unsigned __ballot_sync(unsigned mask, int vote, UKD_CALLER) {
    return ukd_cpu::module.sync_warp({file, line}, mask, vote, 0).votes;
}
inline int __any_sync(unsigned mask, int vote, UKD_CALLER) { return __ballot_sync(mask, vote, file, line) != 0; }
inline int __all_sync(unsigned mask, int vote, UKD_CALLER) { return __ballot_sync(mask, !vote, file, line) == 0; }
inline void __syncwarp(unsigned mask = ~0u, UKD_CALLER) { __ballot_sync(mask, 0, file, line); }

#define UKD_SHUFFLE(name, source)                                                         \
    template <class T>                                                                    \
    inline T name(unsigned mask, T value, int lane, int width = 32, UKD_CALLER) {         \
        return ukd_cpu::shuffle({file, line}, mask, value, ukd_cpu::source(lane, width)); \
    }
UKD_SHUFFLE(__shfl_sync, lane_at) UKD_SHUFFLE(__shfl_up_sync, lane_up)
UKD_SHUFFLE(__shfl_down_sync, lane_down) UKD_SHUFFLE(__shfl_xor_sync, lane_xor)
#undef UKD_SHUFFLE
#endif

[[noreturn]] inline void __trap(UKD_CALLER) {
    ukd_cpu::module.fail({file, line}, "the kernel trapped");
    __builtin_unreachable();
}

// Threads change only where they wait, so every access is atomic and in order.
inline void __threadfence() { ukd_cpu::module.fence(); }
inline void __threadfence_block() { __threadfence(); }

#include "cpu_hooks.h"

#define UKD_ATOMIC(name, result)                           \
    template <class T, class U>                            \
    UKD_UNWATCHED T name(T* address, U operand) {          \
        UKD_REPORT(address, sizeof(T), atomic);            \
        const T old = *address, value = operand;           \
        return *address = (result), old;                   \
    }
UKD_ATOMIC(atomicAdd, old + value) UKD_ATOMIC(atomicSub, old - value) UKD_ATOMIC(atomicExch, value)
UKD_ATOMIC(atomicMin, value < old ? value : old) UKD_ATOMIC(atomicMax, value > old ? value : old)
UKD_ATOMIC(atomicAnd, old & value) UKD_ATOMIC(atomicOr, old | value) UKD_ATOMIC(atomicXor, old ^ value)
UKD_ATOMIC(atomicInc, old >= value ? 0 : old + 1) UKD_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef UKD_ATOMIC

template <class T, class U, class V>
UKD_UNWATCHED T atomicCAS(T* address, U expected, V value) {
    UKD_REPORT(address, sizeof(T), atomic);
    const T old = *address;
    if (old == T(expected)) *address = value;
    return old;
}

template <class T> inline T __ldg(const T* address) { return *address; }

#include "hip_types.h"
#ifdef __AMDGCN__
#include "cpu_amd.h"
#endif
#undef UKD_CALLER
