// y = op(x...) element by element, in float, for any mix of types, strides and broadcasts.
//
// Elements are numbered in the order in which y lies in memory. A thread loads all of its own before it
// stores any, so y may be the very same memory as an input.
//
//   BLOCK_SIZE, PER_THREAD     threads in a block, and elements for each
//   VECTORIZED                 whether those are consecutive, which needs a y that is packed and aligned to 16 bytes
//   INDEX_BITS                 32 or 64
//   Y_ORDER                    y's axes, outermost first. Left out when every tensor is packed like y and
//                              aligned to 16 bytes: one binary then serves every shape.
//   for each tensor X          X_TYPE, and with Y_ORDER also X_DIMS, X_STRIDES and, for an input, X_ALIGNMENT
#pragma once
#include "ukd.h"

namespace ukd {

#if INDEX_BITS == 32
using Index = unsigned;
#else
using Index = unsigned long long;
#endif

// A thread takes ITEMS packs, a block apart, of WIDTH consecutive elements.
constexpr int WIDTH = VECTORIZED ? PER_THREAD : 1, ITEMS = PER_THREAD / WIDTH;

using Lanes = Pack<float, WIDTH>;

// The layout of a tensor that is packed like y.
struct Dense {
    static constexpr bool whole_packs = true, one_value_per_pack = false;
    static __device__ __forceinline__ Index offset(Index i) { return i; }
};

#ifdef Y_ORDER
template <i64... Values>
struct List {
    static constexpr int size = sizeof...(Values);
    static __device__ constexpr i64 at(int i) {
        const i64 values[] = {Values..., 0};
        return values[i];
    }
};

// Axes of y that a tensor steps through as if they were one. `end` is where the next run starts.
struct Run {
    i64 extent, stride;
    int end;
};

constexpr int RANK = List<Y_ORDER>::size;

// The run that starts `first` axes out from y's innermost. Dims align on the right, and size 1 broadcasts.
template <class Dims, class Strides>
__device__ constexpr Run run_from(int first) {
    Run run{1, 0, first};
    for (; run.end < RANK; ++run.end) {
        const int axis = List<Y_ORDER>::at(RANK - 1 - run.end), own = axis - (RANK - Dims::size);
        const i64 extent = List<Y_DIMS>::at(axis), stride = own < 0 || Dims::at(own) == 1 ? 0 : Strides::at(own);
        if (run.extent == 1) run.stride = stride;
        else if (extent != 1 && stride != run.stride * run.extent) break;
        run.extent *= extent;
    }
    return run;
}

template <class Dims, class Strides>
__device__ constexpr bool strides_keep_packs_aligned(int first) {
    while (first < RANK) {
        const Run run = run_from<Dims, Strides>(first);
        if (run.stride % WIDTH) return false;
        first = run.end;
    }
    return true;
}

// Any other layout. Its extents are constants, so each division is a multiplication.
template <class Dims, class Strides, bool Aligned>
struct Strided {
    static constexpr Run inner = run_from<Dims, Strides>(0);
    static constexpr bool packs_stay_in_run = inner.end == RANK || inner.extent % WIDTH == 0;
    static constexpr bool one_value_per_pack = packs_stay_in_run && inner.stride == 0;
    static constexpr bool whole_packs =
        Aligned && packs_stay_in_run && inner.stride == 1 && strides_keep_packs_aligned<Dims, Strides>(inner.end);

    template <int First = 0>
    static __device__ __forceinline__ Index offset(Index i) {
        constexpr Run run = run_from<Dims, Strides>(First);
        if constexpr (run.end == RANK) return i * Index(run.stride);
        else return i % Index(run.extent) * Index(run.stride) + offset<run.end>(i / Index(run.extent));
    }
};

#define UKD_LAYOUT(X, aligned) ukd::Strided<ukd::List<X##_DIMS>, ukd::List<X##_STRIDES>, aligned>
#else
#define UKD_LAYOUT(X, aligned) ukd::Dense
#endif

template <class T, class Layout>
struct Input {
    const T* data;

    __device__ __forceinline__ float element(Index i) const { return to_float(data[Layout::offset(i)]); }

    __device__ __forceinline__ Lanes pack(Index first) const {
        Lanes lanes;
        if constexpr (Layout::whole_packs) {
            const auto loaded = *reinterpret_cast<const Pack<T, WIDTH>*>(data + Layout::offset(first));
#pragma unroll
            for (int lane = 0; lane < WIDTH; ++lane) lanes[lane] = to_float(loaded[lane]);
        } else {
#pragma unroll
            for (int lane = 0; lane < WIDTH; ++lane)
                lanes[lane] = element(Layout::one_value_per_pack ? first : first + lane);
        }
        return lanes;
    }
};

#define UKD_INPUT(X) ukd::Input<ukd::X##_TYPE, UKD_LAYOUT(X, X##_ALIGNMENT % 16 == 0)>

template <class Op, class... Loaded>
__device__ __forceinline__ Pack<Y_TYPE, WIDTH> apply(Op op, const Loaded&... x) {
    Pack<Y_TYPE, WIDTH> result;
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) result[lane] = from_float<Y_TYPE>(op(x[lane]...));
    return result;
}

template <class Op, class... Inputs>
__device__ __forceinline__ void map_elements(Index count, Y_TYPE* y, Op op, Inputs... x) {
    using Output = UKD_LAYOUT(Y, false);
    const Index packs = count / WIDTH, first = Index(blockIdx.x) * (BLOCK_SIZE * ITEMS) + threadIdx.x;
    if (first < packs) {
        Pack<Y_TYPE, WIDTH> results[ITEMS];
        // With no branch between them, the loads are all in flight at once. Past the end, the first is read again.
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            const Index pack = first + item * BLOCK_SIZE;
            results[item] = apply(op, x.pack((pack < packs ? pack : first) * WIDTH)...);
        }
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
            const Index pack = first + item * BLOCK_SIZE;
            if (pack < packs) *reinterpret_cast<Pack<Y_TYPE, WIDTH>*>(y + Output::offset(pack * WIDTH)) = results[item];
        }
    }
    if (first < count % WIDTH) {
        const Index i = packs * WIDTH + first;
        y[Output::offset(i)] = from_float<Y_TYPE>(op(x.element(i)...));
    }
}

}  // namespace ukd
