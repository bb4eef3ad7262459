// Convolution on matrix cores for small 2-D problems whose output is as large as their input, with stride 1.
// The windows of a tile's pixels then lie in one band of consecutive pixels, which a block reads once for all the taps.
// It loads its whole share of the channels at the start. A step is TILE_K channels.
#include "conv_wave.h"

using namespace conv;

constexpr int OWN_STEPS = ceil_div(GROUP_INPUTS, TILE_K) / SPLITS;
static_assert(TAP_MAJOR && Filters::ADJACENT && ceil_div(GROUP_INPUTS, TILE_K) % SPLITS == 0);

CONV_INLINE bool is_channel(Index channel) { return GROUP_INPUTS % TILE_K == 0 || channel < GROUP_INPUTS; }

// A step stays within one tap. Its place has the channel as its w.
struct TapFilters : Filters {
    static CONV_INLINE Place term(Count first, Count more) {
        return {Index(first + more), {0, 0, Index(channel_of(first) + more)}};
    }
    static CONV_INLINE bool holds(Place, Place term) { return is_channel(term.at.w); }
};

// The band's pixels, followed by at least a line of zeros, which stands for the padding.
struct Band {
    static constexpr int BEFORE = Padding::h * XDims::w + Padding::w;
    static constexpr int USED = TILE_N + (WDims::h - 1) * Dilation::h * XDims::w + (WDims::w - 1) * Dilation::w;
    static constexpr int ROWS = BAND_ROWS, TERM_RUN = Windows::TERM_RUN, ROW_RUN = 1;
    static constexpr bool ADJACENT = true, REREAD = false;
    static_assert(USED < ROWS && ROWS % (THREADS * 16 / (TILE_K * sizeof(Element))) == 0);

    static CONV_INLINE Place row(Count row, Count group) {
        const Count pixel = Work().column + row - BEFORE;
        const bool present = (row < USED) & (pixel < PIXELS);
        return {pixel_offset<XStrides>(present ? pixel : 0) + Index(group) * GROUP_INPUTS, {0, 0, present}};
    }
    static CONV_INLINE Place term(Count first, Count more) { return {Index(first + more), {}}; }
    static CONV_INLINE bool holds(Place row, Place term) { return bool(row.at.w) & is_channel(term.offset); }
    static CONV_INLINE const Element* element(const Element* x, Place row, Place term) {
        return x + row.offset + term.offset;
    }
};

using BandTile = MatrixTile<Band::ROWS, false>;
constexpr int STEP_SIZE = BandTile::SIZE + TAPS * FilterTile::SIZE;

extern "C" __global__ void CONV_CLUSTER_DIMS __launch_bounds__(THREADS, 1)
conv_band(const Element* x, const Element* w, ukd::Tail tail, Result* __restrict__ y, float* __restrict__ partial) {
    extern __shared__ float4 shared[];
    prefetch_filters(w);
    const Work work;
    Join<THREADS, SLICES> join({tail, y, partial}, work, shared);
    Element* const tiles = reinterpret_cast<Element*>(join.spare);
    Wave wave;

    // Where the lane reads each of its pixels under each tap. A zero is in the bank that the pixel would have had.
    unsigned places[WARP_N / 16][TAPS];
#pragma unroll
    for (int n = 0; n < WARP_N / 16; ++n) {
        const auto own = Matrix::narrow_at(wave.lane, {wave.pixel + n * 16, wave.term});
        const Place window = {0, window_corner(point_at<YDims>(work.column + own.line))};
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
            const Place step = step_to(0, point_at<WDims>(tap));
            const unsigned place = BandTile::swizzled(own.line + step.at.h * XDims::w + step.at.w, own.term);
            places[n][tap] = inside(window, step) ? place : BandTile::SIZE - TILE_K + place % TILE_K;
#ifdef UKD_CUDA
            // This keeps the arithmetic ahead of the wait.
            asm volatile("" : "+r"(places[n][tap]));
#endif
        }
    }

    // A batch of copies is one row of the filters, and the first of a step has the band too.
    const Loader<TapFilters, FilterTile, THREADS> filters(w, work.group, work.channel);
    const Loader<Band, BandTile, THREADS> band(x, work.group, 0);
    ukd::await_earlier_launches();
#pragma unroll 1
    for (int step = 0; step < OWN_STEPS; ++step) {
        const Count channel = ((SPLITS == 1 ? 0 : blockIdx.y) * OWN_STEPS + step) * TILE_K;
        Element* const tile = tiles + step * STEP_SIZE;
        band.load(tile, channel);
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
            filters.load(tile + BandTile::SIZE + tap * FilterTile::SIZE, tap * GROUP_INPUTS + channel);
            if (tap % WDims::w == WDims::w - 1) end_batch();
        }
    }
    join.fetch();

#pragma unroll 1
    for (int step = 0; step < OWN_STEPS; ++step) {
        const Element* const tile = tiles + step * STEP_SIZE;
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
            if (tap % WDims::w == 0) {
                await_batches<OWN_STEPS * WDims::h - 1>();
                __syncthreads();
                // An empty batch keeps the number to wait for the same.
                end_batch();
            }
            wave.multiply_add(tile + BandTile::SIZE + tap * FilterTile::SIZE, [&](int k, auto& pixels) {
#pragma unroll
                for (int n = 0; n < WARP_N / 16; ++n)
                    Matrix::load(pixels[n], [&](int) { return tile + (places[n][tap] ^ k); });
            });
        }
    }
    ukd::admit_next_launch();
    wave.finish(join);
}
