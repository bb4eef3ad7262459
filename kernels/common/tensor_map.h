// The copy engine of sm_90 and the barriers that it reports to, each beside a plain version for the cpu back end.
// A copy takes a map with four dims, and fills what lies outside the tensor with zeros.
#pragma once
#include "ukd.h"

#define UKD_INLINE __device__ __forceinline__

namespace ukd {

#ifdef UKD_CUDA

// A UDD's "tensor_map". The parameter must be `const __grid_constant__`.
struct alignas(64) TensorMap {
    i64 opaque[16];

    UKD_INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
};

UKD_INLINE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// It lives in shared memory. A phase ends when all the arrivals and all the expected bytes have come.
struct Barrier {
    i64 state;

    // A barrier of the block must follow.
    UKD_INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    UKD_INLINE void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    UKD_INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                     :: "r"(shared_address(this)), "r"(bytes) : "memory");
    }

    // Waits for the end of the even phase, which comes first, or of the odd one.
    UKD_INLINE void await(unsigned parity) {
        asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
                     :: "r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// True in one lane. Unlike a test of the lane's number, it lets the compiler use the warp's uniform registers.
UKD_INLINE bool is_elected() {
    unsigned chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen;
}

// Copies the box that starts at the coordinates.
UKD_INLINE void start_box(void* to, const TensorMap& map, Barrier& barrier, int c, int w, int h, int n) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 :: "r"(shared_address(to)), "l"(&map), "r"(shared_address(&barrier)), "r"(c), "r"(w), "r"(h), "r"(n)
                 : "memory");
}

// Walks from the coordinates along the rows between an im2col map's corners, and on through the images. At each
// step it copies the pixel that lies so far to the right and down.
UKD_INLINE void start_pixels(void* to, const TensorMap& map, Barrier& barrier, int c, int w, int h, int n,
                             unsigned short right, unsigned short down) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 :: "r"(shared_address(to)), "l"(&map), "r"(shared_address(&barrier)), "r"(c), "r"(w), "r"(h), "r"(n),
                    "h"(right), "h"(down) : "memory");
}

#else

struct TensorMap {
    const char* tensor;
    const struct Layout {
        i64 dims[5], strides[5], box[5], steps[5], lower[5], upper[5], element_bytes, swizzle, round_to_tf32, im2col;
    }* layout;
    i64 unused[14];

    void prefetch() const {}
};

inline unsigned shared_address(const void* pointer) {
    return static_cast<const char*>(pointer) - ukd_cpu::module.dynamic_shared;
}

// The swizzle acts on addresses: it exchanges runs of 16 bytes according to the line of 128 that they are in.
inline char* swizzled(unsigned address, unsigned swizzle) {
    return ukd_cpu::module.dynamic_shared + (swizzle ? address ^ address / 128 * 16 % swizzle : address);
}

class Barrier {
public:
    void init(int arrivals) { word_ = __builtin_bit_cast(i64, (State{0, 0, arrivals, arrivals})); }
    void arrive() { count(1, 0); }
    void arrive_expecting(int bytes) { count(1, bytes); }
    void receive(int bytes) { count(0, -bytes); }

    void await(unsigned parity, const char* file = __builtin_FILE(), unsigned line = __builtin_LINE()) {
        const auto* ended = reinterpret_cast<const unsigned char*>(&word_);
        if (*ended == parity) ukd_cpu::module.await_change({file, line}, ended);
        atomicOr(&word_, 0);
    }

private:
    struct State {
        i64 parity : 8, bytes : 24, arrivals : 16, missing : 16;
    };
    i64 word_;

    // The fence and the atomics tell the search for races that a barrier puts accesses in order.
    void count(int arrivals, int bytes) {
        State state = __builtin_bit_cast(State, word_);
        state.missing -= arrivals, state.bytes += bytes;
        if (state.missing < 0) __trap();
        if (!state.missing && !state.bytes) state.missing = state.arrivals, state.parity ^= 1;
        __threadfence_block();
        atomicExch(&word_, __builtin_bit_cast(i64, state));
    }
};

inline bool is_elected() { return ukd_cpu::lane() == 0; }

// Copies a box's row from the coordinates, and gives the shared address of the next.
inline unsigned copy_row(unsigned to, const TensorMap& map, Barrier& barrier, i64 c, i64 w, i64 h, i64 n) {
    const TensorMap::Layout& layout = *map.layout;
    const auto has = [&](int axis, i64 at) { return 0 <= at && at < layout.dims[axis]; };
    const i64 row = w * layout.strides[0] + h * layout.strides[1] + n * layout.strides[2];
    const int size = layout.element_bytes, bytes = layout.box[0] * size;
    for (int first = 0; first < bytes; first += 16) {
        Pack<unsigned, 4> run = {};
        for (int i = 0; i < 16 && has(1, w) && has(2, h) && has(3, n); ++i) {
            const i64 byte = c * size + first + i;
            if (has(0, c + (first + i) / size)) reinterpret_cast<char*>(&run)[i] = map.tensor[row + byte];
        }
        for (int i = 0; i < 4 && layout.round_to_tf32; ++i)
            run[i] = (run[i] << 1 > 0xff000000 ? run[i] | 0x400000 : run[i] + 0xfff + (run[i] >> 13 & 1)) & ~0x1fff;
        *reinterpret_cast<Pack<unsigned, 4>*>(swizzled(to + first, layout.swizzle)) = run;
    }
    barrier.receive(bytes);
    return to + bytes;
}

inline void start_box(void* to, const TensorMap& map, Barrier& barrier, int c, int w, int h, int n) {
    const i64 *box = map.layout->box, *steps = map.layout->steps;
    unsigned address = shared_address(to);
    if (map.layout->im2col || address % 128) __trap();
    for (int k = 0; k < box[3]; k += steps[3])
        for (int j = 0; j < box[2]; j += steps[2])
            for (int i = 0; i < box[1]; i += steps[1])
                address = copy_row(address, map, barrier, c, w + i, h + j, n + k);
}

inline void start_pixels(void* to, const TensorMap& map, Barrier& barrier, int c, int w, int h, int n,
                         unsigned short right, unsigned short down) {
    const TensorMap::Layout& layout = *map.layout;
    const auto is_past = [&](int axis, int at) { return at >= layout.dims[axis + 1] + layout.upper[axis]; };
    unsigned address = shared_address(to);
    if (!layout.im2col || address % 128 || w < layout.lower[0] || h < layout.lower[1] || is_past(0, w) || is_past(1, h))
        __trap();
    for (int pixel = 0; pixel < layout.box[1]; ++pixel) {
        address = copy_row(address, map, barrier, c, w + right, h + down, n);
        if (is_past(0, w += layout.steps[1])) w = layout.lower[0], h += layout.steps[2];
        if (is_past(1, h)) h = layout.lower[1], n += layout.steps[3];
    }
}

#endif

}  // namespace ukd
