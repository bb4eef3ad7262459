// From finished sums to y: the bias, the activation and the widest store that the layout allows.
//
// A kernel compiled with SPLITS > 1 sums only its share of the terms. It writes to the workspace instead, and
// conv_reduce.hip adds the shares in a fixed order.
#pragma once
#include "activation.h"
#include "conv_problem.h"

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

template <int N, int From>
CONV_INLINE Pack<float, N> part_of(const Pack<float, From>& values, int first) {
    Pack<float, N> part;
#pragma unroll
    for (int i = 0; i < N; ++i) part[i] = values[first + i];
    return part;
}

// Each method takes the sums of N outputs that follow each other along an axis, from a position that N divides.
struct Output {
    const Bias* bias;
    Result* y;
    float* partial;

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
        constexpr int BIAS_RUN = output_run<Axis, BiasStrides, Bias>(N, BIAS_ALIGNMENT);
#pragma unroll
        for (int i = 0; i < (HAS_BIAS ? N : 0); i += BIAS_RUN) {
            const auto run = read_run<BIAS_RUN>(bias + offset<Axis, BiasStrides>(channel, pixel, i));
#pragma unroll
            for (int j = 0; j < BIAS_RUN; ++j) sums[i + j] += ukd::to_float(run[j]);
        }
        constexpr int RUN = output_run<Axis, YStrides, Result>(N, Y_ALIGNMENT);
#pragma unroll
        for (int i = 0; i < N; i += RUN) {
            Pack<Result, RUN> run;
#pragma unroll
            for (int j = 0; j < RUN; ++j) run[j] = ukd::from_float<Result>(activate(sums[i + j]));
            if (exists) write_run(y + offset<Axis, YStrides>(channel, pixel, i), run);
        }
    }

private:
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
