// From finished sums to y: the bias, the activation and the widest store that the layout allows.
//
// A kernel compiled with SPLITS > 1 sums only its share of the terms. It writes to the workspace instead, and
// conv_reduce.hip adds the shares in a fixed order.
#pragma once
#include "activation.h"
#include "conv_problem.h"
#include "tail.h"

namespace conv {

using Result = ukd::Y_TYPE;
using Bias = ukd::BIAS_TYPE;
using BiasStrides = Axes<0, BIAS_STRIDES>;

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

CONV_INLINE float activate(float value) {
#if defined(RELU_UPPER)
    return ukd::relu(value, RELU_LOWER, RELU_UPPER, RELU_SLOPE);
#elif HAS_RELU
    return ukd::relu(value, RELU_LOWER, RELU_SLOPE);
#else
    return value;
#endif
}

template <int N, class T, int From>
CONV_INLINE Pack<T, N> part_of(const Pack<T, From>& values, int first) {
    Pack<T, N> part;
#pragma unroll
    for (int i = 0; i < N; ++i) part[i] = values[first + i];
    return part;
}

// What the tail reads for a run of N channels, whatever the pixel: first as it was loaded, then ready for use.
template <int N>
struct FetchedChannels {
    Pack<Bias, N> bias;
};
template <int N>
struct Channels {
    Pack<float, N> bias;
};
// What the tail reads for N outputs besides, such as a residual, as it was loaded.
template <int N>
struct Sides {
    Pack<Bias, N> bias;
};
constexpr bool BIAS_BY_CHANNEL = !(BiasStrides::n | BiasStrides::d | BiasStrides::h | BiasStrides::w);
// The bytes that Sides holds for each output, so that a kernel can tell how many it has registers for.
constexpr int SIDE_BYTES = HAS_BIAS && !BIAS_BY_CHANNEL ? sizeof(Bias) : 0;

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
        return {fetch_bias<HAS_BIAS && BIAS_BY_CHANNEL, Along::channels, N>(channel, 0)};
    }

    template <int N>
    static CONV_INLINE Channels<N> prepare(const FetchedChannels<N>& fetched) {
        Channels<N> channels;
#pragma unroll
        for (int i = 0; i < N; ++i) channels.bias[i] = ukd::to_float(fetched.bias[i]);
        return channels;
    }

    template <Along Axis, int N>
    CONV_INLINE Sides<N> fetch(Count channel, Count pixel) const {
        return {fetch_bias<HAS_BIAS && !BIAS_BY_CHANNEL, Axis, N>(channel, pixel)};
    }

    template <int C, int N>
    static CONV_INLINE Pack<Result, N> apply(const Channels<C>& channels, const Sides<N>& sides, Pack<float, N> sums) {
        static_assert(C == N || C == 1);
        Pack<Result, N> results;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (HAS_BIAS) sums[i] += BIAS_BY_CHANNEL ? channels.bias[i % C] : ukd::to_float(sides.bias[i]);
            results[i] = ukd::from_float<Result>(activate(sums[i]));
        }
        return results;
    }

    template <Along Axis, int N>
    CONV_INLINE void write(Count channel, Count pixel, const Pack<Result, N>& results, bool exists = true) const {
        constexpr int RUN = output_run<Axis, YStrides, Result>(N, Y_ALIGNMENT);
#pragma unroll
        for (int i = 0; i < N; i += RUN)
            if (exists) write_run(y + offset<Axis, YStrides>(channel, pixel, i), part_of<RUN>(results, i));
    }

    // For tiles: `channel` counts within the group, and whatever lies past the last channel or pixel is dropped.
    template <Along Axis, int N>
    CONV_INLINE void store(Count group, Count channel, Count pixel, const Pack<float, N>& sums) const {
        constexpr int WHOLE = common_run(N, Axis == Along::channels ? GROUP_OUTPUTS : PIXELS);
#pragma unroll
        for (int i = 0; i < N; i += WHOLE) {
            const Count c = channel + (Axis == Along::channels ? i : 0), p = pixel + (Axis == Along::pixels ? i : 0);
            const bool exists = c < GROUP_OUTPUTS && p < PIXELS;
            // Clamping, in place of a branch around the whole, lets the loads of the bias overlap.
            const Count k = group * GROUP_OUTPUTS + (c < GROUP_OUTPUTS ? c : 0);
            if constexpr (SPLITS == 1) finish<Axis>(k, p < PIXELS ? p : 0, part_of<WHOLE>(sums, i), exists);
            else if (exists) set_aside<Axis>(k, p, part_of<WHOLE>(sums, i));
        }
    }

    template <Along Axis, int N>
    CONV_INLINE void finish(Count channel, Count pixel, Pack<float, N> sums, bool exists = true) const {
        const auto channels = prepare(fetch_channels<Axis == Along::channels ? N : 1>(channel));
        write<Axis>(channel, pixel, apply(channels, fetch<Axis, N>(channel, pixel), sums), exists);
    }

private:
    template <bool Wanted, Along Axis, int N>
    CONV_INLINE Pack<Bias, N> fetch_bias(Count channel, Count pixel) const {
        constexpr int RUN = output_run<Axis, BiasStrides, Bias>(N, BIAS_ALIGNMENT);
        Pack<Pack<Bias, RUN>, N / RUN> runs = {};
#pragma unroll
        for (int i = 0; i < (Wanted ? N : 0); i += RUN)
            runs[i / RUN] = read_run<RUN>(tail + offset<Axis, BiasStrides>(channel, pixel, i));
        return __builtin_bit_cast(Pack<Bias, N>, runs);
    }

    template <Along Axis, class Strides>
    static CONV_INLINE Index offset(Count channel, Count pixel, int along) {
        if constexpr (Axis == Along::pixels) return Index(channel) * Strides::c + pixel_offset<Strides>(pixel + along);
        else return (Index(channel) + along) * Strides::c + pixel_offset<Strides>(pixel);
    }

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
