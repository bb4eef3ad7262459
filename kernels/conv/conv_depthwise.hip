// Convolution in which each output channel reads one input channel. A thread keeps the filters of THREAD_M channels
// in registers, and computes ROWS x COLUMNS pixels from one pass over the elements under them.
#include "conv_copy.h"
#include "conv_output.h"

using namespace conv;

constexpr int PLANE_TAPS = WDims::h * WDims::w;
constexpr int WINDOW_ROWS = (ROWS - 1) * Stride::h + (WDims::h - 1) * Dilation::h + 1;
constexpr int WINDOW_COLUMNS = (COLUMNS - 1) * Stride::w + (WDims::w - 1) * Dilation::w + 1;
constexpr Index TILES_H = ceil_div(YDims::h, ROWS), TILES_W = ceil_div(YDims::w, COLUMNS);
// A block takes its channels from one slab of SLAB_M.
constexpr Index SLABS = ceil_div(YDims::c, SLAB_M), TILES_C = SLAB_M / THREAD_M;

// One access takes several channels or several columns of x, whichever are adjacent.
constexpr int X_RUN = common_run(aligned_run<Element>(8, X_ALIGNMENT), XStrides::n, XStrides::d, XStrides::h);
constexpr int CHANNEL_RUN = XStrides::c == 1 && GROUP_OUTPUTS == 1 ? common_run(X_RUN, THREAD_M, XStrides::w) : 1;
constexpr int COLUMN_RUN =
    XStrides::w == 1 && CHANNEL_RUN == 1 ? common_run(X_RUN, COLUMNS * Stride::w, XDims::w, XStrides::c) : 1;
// How far a window starts past the beginning of a run.
constexpr int LEAD = (COLUMN_RUN - Padding::w % COLUMN_RUN) % COLUMN_RUN;

using Taps = Flat<WDims, WStrides>;
constexpr bool PACKED = WDims::d == 1 && Taps::value && Taps::step == 1 && WStrides::n == TAPS;
// The filters of a wave's threads lie in many lines of the cache, so a block copies its slab's to shared memory first.
constexpr int COPY_RUN = common_run(aligned_run<Element>(8, W_ALIGNMENT), SLAB_M, YDims::c);
constexpr bool STAGED = STAGE_FILTERS && PACKED && COPY_RUN * sizeof(Element) >= 4;
// The rows of a window that are read while the filters are on their way.
constexpr int ROW_VALUES = WINDOW_COLUMNS * THREAD_M;
constexpr int EARLY_ROWS = !STAGED ? 0 : WINDOW_ROWS * ROW_VALUES <= 128 ? WINDOW_ROWS : ceil_div(48, ROW_VALUES);

CONV_INLINE void read_filters(const Element* first, float (&weights)[THREAD_M][PLANE_TAPS]) {
    constexpr int RUN = PACKED ? aligned_run<Element>(THREAD_M, W_ALIGNMENT) : 1;
#pragma unroll
    for (int i = 0; i < THREAD_M * PLANE_TAPS; i += RUN) {
        const auto run = read_run<RUN>(
            first + (i / PLANE_TAPS * WStrides::n + offset_of<WStrides>(point_at<WDims>(i % PLANE_TAPS))));
#pragma unroll
        for (int j = i; j < i + RUN; ++j) {
            weights[j / PLANE_TAPS][FLIP ? PLANE_TAPS - 1 - j % PLANE_TAPS : j % PLANE_TAPS] =
                ukd::to_float(run[j - i]);
        }
    }
}

// Reads one row of the window, which starts at `column` of x.
CONV_INLINE void read_row(const Element* row, Count channel, Index column, bool present,
                          float (&values)[WINDOW_COLUMNS][THREAD_M]) {
#pragma unroll
    for (int m = 0; m < THREAD_M; m += CHANNEL_RUN) {
        const Element* first = row + Index((channel + m) / GROUP_OUTPUTS) * XStrides::c;
#pragma unroll
        for (int i = -LEAD; i < WINDOW_COLUMNS; i += COLUMN_RUN) {
            const bool inside = present & within(column + i, XDims::w);
            if (COLUMN_RUN > 1 && (i + COLUMN_RUN == 1 || i == WINDOW_COLUMNS - 1)) {
                const int only = i < 0 ? 0 : i;
                values[only][m] = ukd::to_float(read_run<1>(first + only, inside)[0]);
                continue;
            }
            const auto run = read_run<CHANNEL_RUN * COLUMN_RUN>(first + i * XStrides::w, inside);
#pragma unroll
            for (int j = 0; j < CHANNEL_RUN * COLUMN_RUN; ++j) {
                const int at = i + j % COLUMN_RUN;
                if (at >= 0 && at < WINDOW_COLUMNS) values[at][m + j % CHANNEL_RUN] = ukd::to_float(run[j]);
            }
        }
    }
}

// Left to itself, NVIDIA's compiler saves registers by putting loads off. A bound tells it how many it may use.
#if defined(UKD_CUDA) && STAGE_FILTERS
constexpr int LIVE = THREAD_M * (PLANE_TAPS + ROWS * COLUMNS);
constexpr int BLOCKS = LIVE <= (sizeof(Element) == 2 ? 126 : 80) ? 4 : LIVE <= 132 ? 3 : 2;
#define DEPTHWISE_BOUNDS __launch_bounds__(BLOCK_SIZE, BLOCKS)
#else
#define DEPTHWISE_BOUNDS __launch_bounds__(BLOCK_SIZE)
#endif

extern "C" __global__ void DEPTHWISE_BOUNDS
conv_depthwise(const Element* x, const Element* w, ukd::Tail tail, Result* __restrict__ y) {
    prefetch_filters(w);
    // Neighbouring threads take neighbouring channels or columns, as y does.
    constexpr bool BY_CHANNEL = Y_INNER == Along::channels;
    constexpr Index IMAGE_TILES = YDims::d * TILES_H * TILES_W;
    const Count slab = blockIdx.x % SLABS * SLAB_M, thread = Count(blockIdx.x / SLABS) * BLOCK_SIZE + threadIdx.x;
    const Count own = slab + (BY_CHANNEL ? thread : thread / IMAGE_TILES) % TILES_C * THREAD_M;
    const bool exists = thread < YDims::n * IMAGE_TILES * TILES_C && (YDims::c % SLAB_M == 0 || own < YDims::c);
    if (!STAGED && !exists) return;
    // A thread with no outputs stays for the copy and the barrier.
    const Count image = exists ? thread / (IMAGE_TILES * TILES_C) : 0, channel = exists ? own : slab;
    const Count tile = (BY_CHANNEL ? thread / TILES_C : thread) % IMAGE_TILES;
    const Point corner = {Index(tile / (TILES_H * TILES_W)), Index(tile / TILES_W % TILES_H * ROWS),
                          Index(tile % TILES_W * COLUMNS)};

    const Element* filters = w + Index(channel) * WStrides::n;
    ukd::await_earlier_launches();
    if constexpr (STAGED) {
        extern __shared__ float4 shared[];
        Element* const staged = reinterpret_cast<Element*>(shared);
#pragma unroll
        for (int i = 0; i < SLAB_M * TAPS; i += BLOCK_SIZE * COPY_RUN) {
            const unsigned at = i + threadIdx.x * COPY_RUN;
            const bool present = YDims::c % SLAB_M == 0 || slab * TAPS + at < YDims::c * TAPS;
            if (at < SLAB_M * TAPS) start_copy<COPY_RUN, true>(staged + at, w + slab * TAPS + at, present);
        }
        end_batch();
        filters = staged + (channel - slab) * TAPS;
    }
    const Output output = {tail, y, nullptr};
    const auto fetched = output.fetch_channels<THREAD_M>(channel);

    float sums[ROWS][COLUMNS][THREAD_M] = {};
#pragma unroll 1
    for (Index depth = 0; depth < WDims::d; ++depth) {
        Point at = window_corner(corner);
        at.d += mirrored({depth, 0, 0}).d * Dilation::d;
        const Element* window = x + (Index(image) * XStrides::n + offset_of<XStrides>(at));
        float weights[THREAD_M][PLANE_TAPS], values[WINDOW_ROWS][WINDOW_COLUMNS][THREAD_M];
        const auto read = [&](int i) {
            const bool present = within(at.d, XDims::d) & within(at.h + i, XDims::h);
            read_row(window + i * XStrides::h, channel, at.w, present, values[i]);
        };
#pragma unroll
        for (int i = 0; i < EARLY_ROWS; ++i) read(i);
        if constexpr (STAGED) {
            await_batches<0>();
            __syncthreads();
        }
        read_filters(filters + depth * WStrides::d, weights);
#pragma unroll
        for (int i = 0; i < WINDOW_ROWS; ++i) {
            if (i + EARLY_ROWS < WINDOW_ROWS) read(i + EARLY_ROWS);
#pragma unroll
            for (int row = 0; row < ROWS; ++row) {
                const int reach = i - row * Stride::h, r = reach / Dilation::h;
                if (reach < 0 || reach % Dilation::h != 0 || r >= WDims::h) continue;
#pragma unroll
                for (int j = 0; j < WDims::w * COLUMNS * THREAD_M; ++j) {
                    const int s = j / (COLUMNS * THREAD_M), column = j / THREAD_M % COLUMNS, m = j % THREAD_M;
                    float& sum = sums[row][column][m];
                    sum = fmaf(values[i][column * Stride::w + s * Dilation::w][m], weights[m][r * WDims::w + s], sum);
                }
            }
        }
    }

    ukd::admit_next_launch();

    // A run is a thread's channels, or as many of its columns as one store can take.
    constexpr Along AXIS = THREAD_M > 1 ? Along::channels : Along::pixels;
    constexpr int RUN_COLUMNS = THREAD_M > 1 ? 1 : common_run(8, COLUMNS, YDims::w), RUN = RUN_COLUMNS * THREAD_M;
    const auto channels = output.prepare(fetched);
    const Count first = image * IMAGE_PIXELS + (corner.d * YDims::h + corner.h) * YDims::w + corner.w;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; i += RUN_COLUMNS) {
        const int row = i / COLUMNS, column = i % COLUMNS;
        const bool inside = exists & (YDims::h % ROWS == 0 || corner.h + row < YDims::h) &
                            (YDims::w % COLUMNS == 0 || corner.w + column < YDims::w);
        Pack<float, RUN> run;
#pragma unroll
        for (int j = 0; j < RUN; ++j) run[j] = sums[row][column + j / THREAD_M][j % THREAD_M];
        const Count pixel = first + row * YDims::w + column;
        const auto sides = output.fetch<AXIS, RUN>(channel, inside ? pixel : first);
        output.write<AXIS>(channel, pixel, output.apply(channels, sides, run), inside);
    }
}
