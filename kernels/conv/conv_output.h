// From finished sums to y: the tail, and the widest store that the layout allows.
//
// A kernel compiled with SPLITS > 1 sums only its share of the terms. It writes to the workspace instead, and
// conv_reduce.hip adds the shares in a fixed order.
#pragma once
#include "conv_problem.h"
#include "tail.h"

namespace conv {

using Result = ukd::Y_TYPE;

enum class Along { channels, pixels };

constexpr Along Y_INNER = YStrides::c == 1 ? Along::channels : Along::pixels;

// How many of N elements along an axis one access can take, in a tensor that has the output's dims.
template <Along Axis, class Strides, class T>
__host__ __device__ constexpr int output_run(int n, i64 alignment) {
    using Run = Flat<YDims, Strides>;
    const int limit = common_run(aligned_run<T>(n, alignment), Strides::n);
    if (Axis == Along::channels) return Strides::c == 1 ? common_run(limit, Strides::d, Strides::h, Strides::w) : 1;
    return Run::value && Run::step == 1 ? common_run(limit, IMAGE_PIXELS, Strides::c) : 1;
}

// The workspace holds one packed copy of the output for each split, with the same inner axis as y.
constexpr Index OUTPUTS = PIXELS * YDims::c;
constexpr int PARTIAL_RUN = common_run(4, Y_INNER == Along::channels ? YDims::c : PIXELS);

template <int N, class T, int From>
CONV_INLINE Pack<T, N> part_of(const Pack<T, From>& values, int first) {
    Pack<T, N> part;
#pragma unroll
    for (int i = 0; i < N; ++i) part[i] = values[first + i];
    return part;
}

// A side input's strides, with the spatial axes that the problem lacks.
template <class Side, int RANK = ukd::tail::RANK>
struct SideStrides {
    static constexpr Index n = Side::template stride<0>, c = Side::template stride<1>;
    static constexpr Index d = RANK > 4 ? Side::template stride<RANK - 3> : 0;
    static constexpr Index h = RANK > 3 ? Side::template stride<RANK - 2> : 0, w = Side::template stride<RANK - 1>;
};

// Where a run lies in a tensor that has the output's dims.
template <Along Axis>
struct RunAt {
    Count channel, pixel;

    template <class Strides>
    CONV_INLINE Index offset(int along) const {
        if constexpr (Axis == Along::pixels) return Index(channel) * Strides::c + pixel_offset<Strides>(pixel + along);
        else return (Index(channel) + along) * Strides::c + pixel_offset<Strides>(pixel);
    }

    // Without __restrict__, each store to y would make `finish` load and prepare the same channels again.
    template <class Side, int N, class T>
    CONV_INLINE Pack<T, N> read(const T* __restrict__ side) const {
        constexpr int RUN = output_run<Axis, SideStrides<Side>, T>(N, Side::alignment);
        Pack<Pack<T, RUN>, N / RUN> runs;
#pragma unroll
        for (int i = 0; i < N; i += RUN) runs[i / RUN] = read_run<RUN>(side + offset<SideStrides<Side>>(i));
        return __builtin_bit_cast(Pack<T, N>, runs);
    }
};

using TailSteps = ukd::TailSteps<1>;
// What the tail reads for a run of N channels, whatever the pixel: first as it was loaded, then ready for use.
template <int N> using FetchedChannels = TailSteps::FetchedShared<N>;
template <int N> using Channels = TailSteps::Shared<N>;
// What the tail reads for N outputs besides, such as a residual, as it was loaded.
template <int N> using Sides = TailSteps::Sides<N>;
// The bytes that Sides holds for each output, so that a kernel can tell how many it has registers for.
constexpr int SIDE_BYTES = TailSteps::side_bytes();

// A run is N outputs that follow each other along an axis, from a position that N divides.
//
// `store` and `finish` do everything for one run. A kernel that wants its loads early, or shared, takes the phases:
//
//     const auto fetched = output.fetch_channels<8>(channel);                 // Only loads: before the main loop.
//     const auto sides = output.fetch<Along::channels, 8>(channel, pixel);    // Only loads: as early as registers allow.
//     const auto channels = output.prepare(fetched);                          // Once for any number of pixels.
//     const auto results = output.apply(channels, sides, sums);               // Arithmetic, and rounding to y's type.
//     output.write<Along::channels>(channel, pixel, results, exists);
//
// In the phases `channel` counts through all groups, and the whole run must exist: clamp the position of one that
// does not. A run along pixels takes the Channels<1> of its channel. What the tail does not need costs nothing.
// A kernel with SPLITS > 1 leaves the tail to conv_reduce.hip, and so calls `store`.
struct Output {
    ukd::Tail tail;
    Result* y;
    float* partial;

    template <int N>
    CONV_INLINE FetchedChannels<N> fetch_channels(Count channel) const {
        return TailSteps::fetch_shared<N>(tail, RunAt<Along::channels>{channel, 0});
    }

    template <int N>
    static CONV_INLINE Channels<N> prepare(const FetchedChannels<N>& fetched) {
        return TailSteps::prepare(fetched);
    }

    template <Along Axis, int N>
    CONV_INLINE Sides<N> fetch(Count channel, Count pixel) const {
        return TailSteps::fetch<N>(tail, RunAt<Axis>{channel, pixel});
    }

    template <int C, int N>
    static CONV_INLINE Pack<Result, N> apply(const Channels<C>& channels, const Sides<N>& sides, Pack<float, N> sums) {
        const Pack<float, N> values = TailSteps::apply(channels, sides, sums);
        Pack<Result, N> results;
#pragma unroll
        for (int i = 0; i < N; ++i) results[i] = ukd::from_float<Result>(values[i]);
        return results;
    }

    template <Along Axis, int N>
    CONV_INLINE void write(Count channel, Count pixel, const Pack<Result, N>& results, bool exists = true) const {
        constexpr int RUN = output_run<Axis, YStrides, Result>(N, Y_ALIGNMENT);
        const RunAt<Axis> at = {channel, pixel};
#pragma unroll
        for (int i = 0; i < N; i += RUN)
            if (exists) write_run(y + at.template offset<YStrides>(i), part_of<RUN>(results, i));
    }

    // For tiles: `channel` counts within the group, and whatever lies past the last channel or pixel is dropped.
    template <Along Axis, int N>
    CONV_INLINE void store(Count group, Count channel, Count pixel, const Pack<float, N>& sums) const {
        constexpr int WHOLE = common_run(N, Axis == Along::channels ? GROUP_OUTPUTS : PIXELS);
#pragma unroll
        for (int i = 0; i < N; i += WHOLE) {
            const Count c = channel + (Axis == Along::channels ? i : 0), p = pixel + (Axis == Along::pixels ? i : 0);
            const bool exists = c < GROUP_OUTPUTS && p < PIXELS;
            // Clamping, in place of a branch around the whole, lets the loads of the tail overlap.
            const Count k = group * GROUP_OUTPUTS + (c < GROUP_OUTPUTS ? c : 0);
            if constexpr (SPLITS == 1) finish<Axis>(k, p < PIXELS ? p : 0, part_of<WHOLE>(sums, i), exists);
            else if (exists) set_aside<Axis>(k, p, part_of<WHOLE>(sums, i));
        }
    }

    template <Along Axis, int N>
    CONV_INLINE void finish(Count channel, Count pixel, Pack<float, N> sums, bool exists = true) const {
        ukd::tail::phase([&] {
            const auto channels = prepare(fetch_channels<Axis == Along::channels ? N : 1>(channel));
            write<Axis>(channel, pixel, apply(channels, fetch<Axis, N>(channel, pixel), sums), exists);
        });
    }

private:
    template <Along Axis, int N>
    CONV_INLINE void set_aside(Count channel, Count pixel, const Pack<float, N>& sums) const {
        constexpr int RUN = Axis == Y_INNER ? common_run(N, PARTIAL_RUN) : 1;
        float* share = partial + i64(blockIdx.y) * OUTPUTS;
#pragma unroll
        for (int i = 0; i < N; i += RUN) {
            const Count c = channel + (Axis == Along::channels ? i : 0), p = pixel + (Axis == Along::pixels ? i : 0);
            write_run(share + (Y_INNER == Along::channels ? p * YDims::c + c : c * PIXELS + p), part_of<RUN>(sums, i));
        }
    }
};

}  // namespace conv
