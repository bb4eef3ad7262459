// 3x3 convolution as 16 matrix products, one for each position of a transformed patch. A block transforms its inputs
// on the way into shared memory and its outputs on the way out. A thread sums THREAD_M channels of THREAD_N patches.
#include "conv_block.h"
#include "conv_copy.h"
#include "conv_winograd.h"

using namespace conv;

constexpr Index PATCHES_H = ceil_div(YDims::h, 2), PATCHES_W = ceil_div(YDims::w, 2);
constexpr Index PATCHES = YDims::n * PATCHES_H * PATCHES_W;
constexpr int THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N;
constexpr int TEAM_THREADS = THREADS_M * THREADS_N, THREADS = POSITIONS * TEAM_THREADS;

// A stage is the filters and then the patches, each as [channel][position][row]. When neighbouring threads load
// neighbouring channels, four spare floats for each channel keep them in different banks.
constexpr bool BY_CHANNEL = XStrides::c == 1;
constexpr int FILTER_PITCH = POSITIONS * TILE_M, PATCH_PITCH = POSITIONS * TILE_N + (BY_CHANNEL ? 4 : 0);
constexpr int FILTERS_SIZE = TILE_K * FILTER_PITCH, STAGE_SIZE = FILTERS_SIZE + TILE_K * PATCH_PITCH;

using Work = BlockWork<PATCHES, ceil_div(GROUP_INPUTS, TILE_K)>;

struct Patch {
    Count image, row, column;

    CONV_INLINE explicit Patch(Count index)
        : image(index / (PATCHES_H * PATCHES_W)),
          row(index / PATCHES_W % PATCHES_H * 2),
          column(index % PATCHES_W * 2) {}
    CONV_INLINE Count pixel() const { return image * IMAGE_PIXELS + row * YDims::w + column; }
};

// Holds a thread's 4x4 windows of x in registers, from when they are asked for until the step before has been computed.
class PatchLoader {
    static constexpr int CHANNEL_LANES = least(TILE_K, THREADS / TILE_N), OWN_CHANNELS = TILE_K / CHANNEL_LANES;
    const Element* x;
    Point corner;
    unsigned own_patch, own_channel;
    float windows[OWN_CHANNELS][4][4];

    static CONV_INLINE bool idle() { return THREADS > CHANNEL_LANES * TILE_N && threadIdx.x >= CHANNEL_LANES * TILE_N; }

public:
    CONV_INLINE PatchLoader(const Element* source, const Work& work) {
        own_patch = BY_CHANNEL ? threadIdx.x / CHANNEL_LANES : threadIdx.x % TILE_N;
        own_channel = BY_CHANNEL ? threadIdx.x % CHANNEL_LANES : threadIdx.x / TILE_N;
        const Place window = window_at(Patch(least(work.column + own_patch, PATCHES - 1)).pixel(), work.group);
        x = source + window.offset;
        corner = window.at;
    }

    CONV_INLINE void fetch(Count step) {
        if (idle()) return;
#pragma unroll
        for (int c = 0; c < OWN_CHANNELS; ++c) {
            const Count channel = step * TILE_K + own_channel + c * CHANNEL_LANES;
            const Element* first = x + Index(channel) * XStrides::c;
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const bool present = (GROUP_INPUTS % TILE_K == 0 || channel < GROUP_INPUTS) &
                                     within(corner.h + i / 4, XDims::h) & within(corner.w + i % 4, XDims::w);
                windows[c][i / 4][i % 4] =
                    ukd::to_float(read_run<1>(first + offset_of<XStrides>({0, i / 4, i % 4}), present)[0]);
            }
        }
    }

    // Stores B' d B for each window d.
    CONV_INLINE void deliver(float* patches) const {
        if (idle()) return;
        const auto mix = [](float a, float b, float c, float d) {
            return Pack<float, 4>{{a - c, b + c, c - b, b - d}};
        };
#pragma unroll
        for (int c = 0; c < OWN_CHANNELS; ++c) {
            float* to = patches + (own_channel + c * CHANNEL_LANES) * PATCH_PITCH + own_patch;
            const auto& d = windows[c];
            Pack<float, 4> columns[4];
#pragma unroll
            for (int j = 0; j < 4; ++j) columns[j] = mix(d[0][j], d[1][j], d[2][j], d[3][j]);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const Pack<float, 4> row = mix(columns[0][i], columns[1][i], columns[2][i], columns[3][i]);
#pragma unroll
                for (int j = 0; j < 4; ++j) to[(4 * i + j) * TILE_N] = row[j];
            }
        }
    }
};

CONV_INLINE void copy_filters(float* to, const float* from) {
    constexpr int LANES = TILE_M / 4;
    const unsigned line = threadIdx.x / LANES, column = threadIdx.x % LANES * 4;
    from += Index(line) * FILTER_OUTPUTS + column;
#pragma unroll
    for (int i = 0; i < TILE_K * POSITIONS; i += THREADS / LANES) {
        start_copy<4, false>(to + (line + i) * TILE_M + column, from + i * FILTER_OUTPUTS, true);
    }
    end_batch();
}

// Reads a thread's N rows, which come in fours that are `Spacing` apart.
template <int Spacing, int N>
CONV_INLINE void read_quads(const float* first, Pack<float, 4> (&quads)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) quads[i] = read_run<4>(first + i * Spacing);
}

CONV_INLINE bool is_finite(float value) { return fabsf(value) <= 3.4e38f; }

// Whether an output's own operands are not finite, or are so large that a transform may overflow. No value on the way
// exceeds the sum of the inputs' sizes, the sum of the weights' sizes, or nine times the product of the two.
CONV_INLINE bool has_extreme_operands(const Element* x, const Element* w, Count pixel, Count channel, Count first,
                                      Count last) {
    const Place window = window_at(pixel, channel / GROUP_OUTPUTS);
    const Element* filter = w + Index(channel) * WStrides::n;
    float inputs = 0.0f, weights = 0.0f;
#pragma unroll 1
    for (Count term = first * TAPS; term < last * TAPS; ++term) {
        const Point tap = point_at<WDims>(term % TAPS);
        const Place step = step_to(term / TAPS, tap);
        if (inside(window, step)) inputs += fabsf(ukd::to_float(x[window.offset + step.offset]));
        weights += fabsf(ukd::to_float(filter[Index(term / TAPS) * WStrides::c + offset_of<WStrides>(tap)]));
    }
    return !is_finite((4.0f * inputs) * (4.0f * weights));
}

// The transforms subtract neighbours, so they turn an infinity into NaN. Such outputs are summed again, plainly.
// A NaN that the operands do not explain is kept: it comes from a fault, such as a race, which checks must see.
__device__ __noinline__ float recompute(float found, const Element* x, const Element* w, Count pixel, Count channel,
                                        Count first_step, Count steps) {
    const Count first = first_step * TILE_K, last = least((first_step + steps) * TILE_K, GROUP_INPUTS);
    if (!has_extreme_operands(x, w, pixel, channel, first, last)) return found;
    return plain_sum<1, 1>(x, w, pixel, channel, first, last);
}

// Stores A' m A, the outputs of one channel of one patch, from its 16 sums that lie `Spacing` apart.
template <int Spacing>
CONV_INLINE void store_patch(const float* m, const Element* x, const Element* w, const Output& output, const Work& work,
                             Count channel, Count index) {
    if (channel >= GROUP_OUTPUTS || index >= PATCHES) return;
    const auto fold = [](float a, float b, float c, float d) { return Pack<float, 2>{{a + b + c, b - c - d}}; };
    Pack<float, 2> columns[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        columns[j] = fold(m[j * Spacing], m[(4 + j) * Spacing], m[(8 + j) * Spacing], m[(12 + j) * Spacing]);
    }
    const Patch patch(index);
    constexpr int RUN = common_run(2, YDims::w);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const Pack<float, 2> row = fold(columns[0][i], columns[1][i], columns[2][i], columns[3][i]);
#pragma unroll
        for (int j = 0; j < 2; j += RUN) {
            if ((YDims::h % 2 && patch.row + i >= YDims::h) || (YDims::w % 2 && patch.column + j >= YDims::w)) continue;
            const Count pixel = patch.pixel() + i * YDims::w + j;
            Pack<float, RUN> run;
#pragma unroll
            for (int k = 0; k < RUN; ++k) {
                run[k] = row[j + k];
                if (!is_finite(run[k])) {
                    run[k] = recompute(run[k], x, w, pixel + k, work.group * GROUP_OUTPUTS + channel, work.first_step,
                                       work.steps);
                }
            }
            output.store<Along::pixels>(work.group, channel, pixel, run);
        }
    }
}

extern "C" __global__ void CONV_LAUNCH_BOUNDS(THREADS)
conv_winograd(const Element* __restrict__ x, const Element* __restrict__ w, ukd::Tail tail,
              Result* __restrict__ y, float* __restrict__ workspace, const float* __restrict__ filters) {
    extern __shared__ float4 shared[];
    float* const stages = reinterpret_cast<float*>(shared);
    const Work work;
    const Square<THREADS_N> square(threadIdx.x % TEAM_THREADS);
    const unsigned position = threadIdx.x / TEAM_THREADS;

    PatchLoader loader(x, work);
    const auto request = [&](Count step, float* stage) {
        loader.fetch(step);
        copy_filters(stage, filters + transformed_offset(work.group, step * TILE_K, work.channel));
    };
    request(work.first_step, stages);
    Pack<float, 4> sums[THREAD_M][THREAD_N / 4] = {};
#pragma unroll 1
    for (Count step = 0; step < work.steps; ++step) {
        float* const stage = stages + step % 2 * STAGE_SIZE;
        loader.deliver(stage + FILTERS_SIZE);
        await_batches<0>();
        __syncthreads();
        if (step + 1 < work.steps) request(work.first_step + step + 1, stages + (step + 1) % 2 * STAGE_SIZE);
#pragma unroll
        for (int k = 0; k < TILE_K; ++k) {
            Pack<float, 4> a[THREAD_M / 4], b[THREAD_N / 4];
            read_quads<4 * THREADS_M>(stage + k * FILTER_PITCH + position * TILE_M + 4 * square.down, a);
            read_quads<4 * THREADS_N>(stage + FILTERS_SIZE + k * PATCH_PITCH + position * TILE_N + 4 * square.across,
                                      b);
#pragma unroll
            for (int i = 0; i < THREAD_M * THREAD_N; ++i) {
                const int m = i / THREAD_N, n = back_and_forth<THREAD_N>(i);
                sums[m][n / 4][n % 4] = fmaf(a[m / 4][m % 4], b[n / 4][n % 4], sums[m][n / 4][n % 4]);
            }
        }
    }

    // The positions of a patch are in different threads. They meet in shared memory, half of the channels at a time.
    constexpr int CHANNELS = TILE_M / 2, PITCH = TILE_N + 4, SPACING = CHANNELS * PITCH;
    const Output output = {tail, y, workspace};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        __syncthreads();
#pragma unroll
        for (int m = 0; m < THREAD_M / 2; ++m) {
            float* to = stages + position * SPACING + ((m / 4 * THREADS_M + square.down) * 4 + m % 4) * PITCH +
                        4 * square.across;
#pragma unroll
            for (int n = 0; n < THREAD_N / 4; ++n) {
                write_run(to + n * 4 * THREADS_N, moved_quad(&sums[half * THREAD_M / 2 + m][n][0]));
            }
        }
        __syncthreads();
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < CHANNELS * TILE_N; i += THREADS) {
            const unsigned channel = Y_INNER == Along::channels ? i % 8 + i / (8 * TILE_N) * 8 : i / TILE_N;
            const unsigned patch = (Y_INNER == Along::channels ? i / 8 : i) % TILE_N;
            store_patch<SPACING>(stages + channel * PITCH + patch, x, w, output, work,
                                 work.channel + half * CHANNELS + channel, work.column + patch);
        }
    }
}
