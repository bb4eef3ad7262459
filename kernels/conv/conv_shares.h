// Adds the shares of a split sum within a cluster of SPLITS blocks, which differ only in blockIdx.y.
// Each warp's sums are finished by the same warp of one of the blocks, to which the others send theirs.
#pragma once
#include "conv_warpgroup.h"

#if defined(UKD_CUDA) && SPLITS > 1
#define CONV_CLUSTER __cluster_dims__(1, SPLITS, 1)
#else
#define CONV_CLUSTER
#endif

namespace conv {

#if SPLITS == 1

template <int, Index>
struct Shares {
    CONV_INLINE void init() {}
    static CONV_INLINE void open() {}
    static CONV_INLINE bool may_finish(unsigned) { return true; }
    CONV_INLINE bool join(WarpgroupSums&, unsigned) { return true; }
};

#else

// It lives in shared memory. One thread calls `init`, and then all call `open`.
template <int Warps, Index Clusters>
struct Shares {
    static constexpr int QUADS = TILE_M / 8;
    using Share = Pack<float, 4>[QUADS][32];

    Share received[ceil_div(Warps, SPLITS)][SPLITS - 1];
    ukd::Barrier arrived;

    static CONV_INLINE void add(WarpgroupSums& sums, const Share& share) {
#pragma unroll
        for (int q = 0; q < QUADS; ++q) {
            const Pack<float, 4> quad = share[q][threadIdx.x % 32];
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[4 * q + i] += quad[i];
        }
    }

#ifdef UKD_CUDA

    CONV_INLINE void init() {
        arrived.init(1);
        arrived.arrive_expecting((Warps + SPLITS - 1 - blockIdx.y) / SPLITS * (SPLITS - 1) * sizeof(Share));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    static CONV_INLINE void open() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
    static CONV_INLINE bool may_finish(unsigned warp) { return warp % SPLITS == blockIdx.y; }

    // Whether this warp now has the whole sums.
    CONV_INLINE bool join(WarpgroupSums& sums, unsigned warp) {
        asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
        if (may_finish(warp)) {
            arrived.await(0);
#pragma unroll
            for (const Share& share : received[warp / SPLITS]) add(sums, share);
            return true;
        }
        const unsigned owner = warp % SPLITS, place = blockIdx.y - (blockIdx.y > owner);
        const auto in_owner = [&](const void* own) {
            unsigned address;
            asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(ukd::shared_address(own)), "r"(owner));
            return address;
        };
        const unsigned to = in_owner(&received[warp / SPLITS][place][0][threadIdx.x % 32]);
        const unsigned barrier = in_owner(&arrived);
#pragma unroll
        for (int q = 0; q < QUADS; ++q) {
            asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                         " [%0], {%2, %3, %4, %5}, [%1];"
                         :: "r"(to + 512 * q), "r"(barrier), "f"(sums[4 * q]), "f"(sums[4 * q + 1]),
                            "f"(sums[4 * q + 2]), "f"(sums[4 * q + 3]) : "memory");
        }
        return false;
    }

#else

    void init() {}
    static void open() {}
    static bool may_finish(unsigned) { return true; }

    // Blocks run one at a time here, so the last of a cluster finishes. It adds in the same order.
    bool join(WarpgroupSums& sums, unsigned warp) {
        static Share all[Clusters][Warps][SPLITS];
        static unsigned arrivals[Clusters][32 * Warps];
        Share* shares = all[blockIdx.x][warp];
        for (int i = 0; i < 4 * QUADS; ++i) shares[blockIdx.y][i / 4][threadIdx.x % 32][i % 4] = sums[i], sums[i] = 0;
        if (++arrivals[blockIdx.x][threadIdx.x] % SPLITS) return false;
        add(sums, shares[warp % SPLITS]);
        for (unsigned block = 0; block < SPLITS; ++block)
            if (block != warp % SPLITS) add(sums, shares[block]);
        return true;
    }

#endif
};

#endif

}  // namespace conv
