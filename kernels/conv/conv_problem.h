// The convolution that a kernel is compiled for, as constants made from the engine's defines.
//
// Every problem is seen as 3-D. A "pixel" is one output position of one image, and a "term" is one product in an
// output's sum. The stride of an axis of size 1 arrives as 0, so broadcasting needs no code.
#pragma once
#include "ukd.h"

#define CONV_INLINE __device__ __forceinline__

namespace conv {

using ukd::i64;
using ukd::Pack;
using Element = ukd::X_TYPE;

// Offsets are signed so that constants fold into addresses. Counts are unsigned, which makes division cheaper.
#if WIDE_INDEX
using Index = long long;
using Count = unsigned long long;
#else
using Index = int;
using Count = unsigned;
#endif

__host__ __device__ constexpr Index least(Index a, Index b) { return a < b ? a : b; }
__host__ __device__ constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// The largest power of two, at most `limit`, that divides every size.
template <class... Sizes>
__host__ __device__ constexpr int common_run(int limit, Sizes... sizes) {
    const Index bits = (Index(limit) | ... | Index(sizes));
    return int(bits & -bits);
}

// How many elements, at most `limit`, one access can take from a buffer that is aligned to so many bytes.
template <class T>
__host__ __device__ constexpr int aligned_run(int limit, i64 alignment) {
    return common_run(limit, ceil_div(common_run(16, alignment), sizeof(T)));
}

template <Index Absent, Index... Values>
struct Spatial;
template <Index Absent, Index D, Index H, Index W>
struct Spatial<Absent, D, H, W> {
    static constexpr Index d = D, h = H, w = W;
};
template <Index Absent, Index H, Index W>
struct Spatial<Absent, H, W> : Spatial<Absent, Absent, H, W> {};
template <Index Absent, Index W>
struct Spatial<Absent, W> : Spatial<Absent, Absent, Absent, W> {};

template <Index Absent, Index N, Index C, Index... Rest>
struct Axes : Spatial<Absent, Rest...> {
    static constexpr Index n = N, c = C;
};

using XDims = Axes<1, X_DIMS>;
using WDims = Axes<1, W_DIMS>;
using YDims = Axes<1, Y_DIMS>;
using XStrides = Axes<0, X_STRIDES>;
using WStrides = Axes<0, W_STRIDES>;
using YStrides = Axes<0, Y_STRIDES>;
using Padding = Spatial<0, PADDING>;
using Stride = Spatial<1, STRIDE>;
using Dilation = Spatial<1, DILATION>;

constexpr Index GROUP_INPUTS = WDims::c;
constexpr Index GROUPS = GROUP_COUNT;
constexpr Index GROUP_OUTPUTS = YDims::c / GROUPS;
constexpr Index IMAGE_PIXELS = YDims::d * YDims::h * YDims::w;
constexpr Index PIXELS = YDims::n * IMAGE_PIXELS;
constexpr Index TAPS = WDims::d * WDims::h * WDims::w;
constexpr Index TERMS = GROUP_INPUTS * TAPS;

// Whether one step leads through all the spatial positions of a tensor, in order.
template <class Dims, class Strides>
struct Flat {
    static constexpr i64 step = Dims::w > 1 ? Strides::w : Dims::h > 1 ? Strides::h : Strides::d;
    static constexpr bool value =
        (Dims::h == 1 || Strides::h == step * Dims::w) && (Dims::d == 1 || Strides::d == step * Dims::w * Dims::h);
};

struct Point {
    Index d, h, w;
};

template <class Dims>
CONV_INLINE Point point_at(Count flat) {
    return {Index(flat / (Dims::h * Dims::w) % Dims::d), Index(flat / Dims::w % Dims::h), Index(flat % Dims::w)};
}

template <class Strides>
CONV_INLINE Index offset_of(Point p) {
    return p.d * Strides::d + p.h * Strides::h + p.w * Strides::w;
}

// Where a pixel lies in a tensor that has the output's dims.
template <class Strides>
CONV_INLINE Index pixel_offset(Count pixel) {
    using Run = Flat<YDims, Strides>;
    const Index image = Index(pixel / IMAGE_PIXELS) * Strides::n;
    if constexpr (!Run::value) return image + offset_of<Strides>(point_at<YDims>(pixel));
    else if constexpr (YDims::n == 1 || Strides::n == Run::step * IMAGE_PIXELS) return Index(pixel) * Index(Run::step);
    else return image + Index(pixel % IMAGE_PIXELS) * Index(Run::step);
}

// A place in x, or a step from one. It may lie in the padding.
struct Place {
    Index offset;
    Point at;
};

CONV_INLINE Point window_corner(Point output) {
    return {output.d * Stride::d - Padding::d, output.h * Stride::h - Padding::h, output.w * Stride::w - Padding::w};
}

// The first element under a pixel's window, in the group's first channel.
CONV_INLINE Place window_at(Count pixel, Count group) {
    const Point at = window_corner(point_at<YDims>(pixel));
    const Index image = Index(pixel / IMAGE_PIXELS) * XStrides::n + Index(group) * GROUP_INPUTS * XStrides::c;
    return {image + offset_of<XStrides>(at), at};
}

// A filter tap as the window sees it: CONVOLUTION mode mirrors the filter.
CONV_INLINE Point mirrored(Point tap) {
    if constexpr (FLIP) return {WDims::d - 1 - tap.d, WDims::h - 1 - tap.h, WDims::w - 1 - tap.w};
    else return tap;
}

// The step from a window's first element to the one that a weight multiplies.
CONV_INLINE Place step_to(Count channel, Point tap) {
    const Point t = mirrored(tap);
    const Point at = {t.d * Dilation::d, t.h * Dilation::h, t.w * Dilation::w};
    return {Index(channel) * XStrides::c + offset_of<XStrides>(at), at};
}

// Whether some window reaches into the padding of each axis. Other axes need no test.
#define CONV_PADDED(axis) \
    (Padding::axis > 0 || (YDims::axis - 1) * Stride::axis + (WDims::axis - 1) * Dilation::axis >= XDims::axis)
constexpr bool PADDED_D = CONV_PADDED(d), PADDED_H = CONV_PADDED(h), PADDED_W = CONV_PADDED(w);

CONV_INLINE bool within(Index position, Index extent) { return Count(position) < Count(extent); }

CONV_INLINE bool inside(Place window, Place step) {
    return (!PADDED_D || within(window.at.d + step.at.d, XDims::d)) &
           (!PADDED_H || within(window.at.h + step.at.h, XDims::h)) &
           (!PADDED_W || within(window.at.w + step.at.w, XDims::w));
}

// One output's sum over the input channels [first, last) of its group, straight from the definition.
template <int UnrolledChannels, int UnrolledTaps>
CONV_INLINE float plain_sum(const Element* x, const Element* w, Count pixel, Count channel, Count first, Count last) {
    const Place window = window_at(pixel, channel / GROUP_OUTPUTS);
    const Element* filter = w + Index(channel) * WStrides::n;
    float sum = 0.0f;
#pragma unroll UnrolledChannels
    for (Count c = first; c < last; ++c) {
#pragma unroll UnrolledTaps
        for (Count t = 0; t < TAPS; ++t) {
            const Point tap = point_at<WDims>(t);
            const Place step = step_to(c, tap);
            const float input = inside(window, step) ? ukd::to_float(x[window.offset + step.offset]) : 0.0f;
            sum = fmaf(input, ukd::to_float(filter[Index(c) * WStrides::c + offset_of<WStrides>(tap)]), sum);
        }
    }
    return sum;
}

// Reads N adjacent elements as one access, or gives zeros without reading.
template <int N, class T>
CONV_INLINE Pack<T, N> read_run(const T* from, bool present = true) {
    if constexpr (sizeof(T) == 2 && N > 1) {
        // As whole words: choosing between 16-bit values makes the compiler take them apart and join them again.
        const auto words = read_run<N / 2>(reinterpret_cast<const unsigned*>(from), present);
        return __builtin_bit_cast(Pack<T, N>, words);
    } else {
        Pack<T, N> run = {};
        if (present) run = *reinterpret_cast<const Pack<T, N>*>(from);
        return run;
    }
}

template <int N, class T>
CONV_INLINE void write_run(T* to, const Pack<T, N>& run) {
    *reinterpret_cast<Pack<T, N>*>(to) = run;
}

}  // namespace conv
