// Shared memory in which a block collects sums from all the blocks of its cluster, which differ only in blockIdx.y.
//
// Every thread calls `open`, then `send` for its share of each block's `Quads` places, then `receive`. That calls
// `read(block, quads)` for each block's inbox, in one block or another. An inbox takes 128 bytes beyond its quads.
#pragma once
#include "conv_problem.h"

// CLUSTER is SPLITS where the blocks that share a tile form a cluster. Otherwise they use the workspace.
#ifndef CLUSTER
#define CLUSTER 1
#endif
#if CLUSTER > 1 && defined(UKD_CUDA)
#define CONV_CLUSTER_DIMS __cluster_dims__(1, CLUSTER, 1)
#else
#define CONV_CLUSTER_DIMS
#endif

namespace conv {

using Quad = Pack<float, 4>;

#if CLUSTER == 1

template <int Quads, Index Clusters>
struct Inbox {
    CONV_INLINE explicit Inbox(void*) {}
};

#elif defined(UKD_CUDA)

// A barrier counts the bytes that arrive, so no sender needs a fence, and none waits for its stores.
template <int Quads, Index Clusters>
class Inbox {
    Quad* quads;

    CONV_INLINE unsigned address(unsigned place) const { return unsigned(__cvta_generic_to_shared(quads + place)); }

public:
    CONV_INLINE explicit Inbox(void* shared) : quads(static_cast<Quad*>(shared)) {
        if (threadIdx.x == 0) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
                         "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                         "fence.mbarrier_init.release.cluster;" ::"r"(address(Quads)), "n"(16 * Quads) : "memory");
        }
        __syncwarp();
        asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    }

    CONV_INLINE void open() const { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

    CONV_INLINE void send(unsigned block, unsigned place, Quad quad) const {
        unsigned first;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(first) : "r"(address(0)), "r"(block));
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                     :: "r"(first + 16 * place), "f"(quad[0]), "f"(quad[1]), "f"(quad[2]), "f"(quad[3]),
                        "r"(first + 16 * Quads) : "memory");
    }

    template <class Read>
    CONV_INLINE void receive(Read read) const {
        for (unsigned done = 0; !done;) {
            asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
                         : "=r"(done) : "r"(address(Quads)) : "memory");
        }
        read(blockIdx.y, quads);
    }
};

#else

// Blocks run one at a time here, so the last of a cluster reads every inbox.
template <int Quads, Index Clusters>
class Inbox {
    static inline Quad quads[Clusters][CLUSTER][Quads];
    static inline unsigned arrivals[Clusters];

public:
    CONV_INLINE explicit Inbox(void*) {}
    CONV_INLINE void open() const {}
    CONV_INLINE void send(unsigned block, unsigned place, Quad quad) const { quads[blockIdx.x][block][place] = quad; }

    template <class Read>
    CONV_INLINE void receive(Read read) const {
        if (!__syncthreads_or(threadIdx.x == 0 && ++arrivals[blockIdx.x] % CLUSTER == 0)) return;
        for (unsigned block = 0; block < CLUSTER; ++block) read(block, quads[blockIdx.x][block]);
    }
};

#endif

}  // namespace conv
