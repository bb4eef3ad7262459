// Convolution in which each output channel reads one input channel. A thread keeps the filters of THREAD_M channels
// in registers, and computes ROWS x COLUMNS pixels from one pass over the elements under them.
#include "conv_output.h"

using namespace conv;

constexpr int PLANE_TAPS = WDims::h * WDims::w;
constexpr int WINDOW_ROWS = (ROWS - 1) * Stride::h + (WDims::h - 1) * Dilation::h + 1;
constexpr int WINDOW_COLUMNS = (COLUMNS - 1) * Stride::w + (WDims::w - 1) * Dilation::w + 1;
constexpr Index TILES_C = YDims::c / THREAD_M;
constexpr Index TILES_H = ceil_div(YDims::h, ROWS), TILES_W = ceil_div(YDims::w, COLUMNS);

// One access takes several channels or several columns of x, whichever are adjacent.
constexpr int X_RUN = common_run(aligned_run<Element>(8, X_ALIGNMENT), XStrides::n, XStrides::d, XStrides::h);
constexpr int CHANNEL_RUN = XStrides::c == 1 && GROUP_OUTPUTS == 1 ? common_run(X_RUN, THREAD_M, XStrides::w) : 1;
constexpr int COLUMN_RUN =
    XStrides::w == 1 && CHANNEL_RUN == 1 ? common_run(X_RUN, COLUMNS * Stride::w, XDims::w, XStrides::c) : 1;
// How far a window starts past the beginning of a run.
constexpr int LEAD = (COLUMN_RUN - Padding::w % COLUMN_RUN) % COLUMN_RUN;

CONV_INLINE void read_filters(const Element* w, Count channel, Index depth, float (&weights)[THREAD_M][PLANE_TAPS]) {
    using Taps = Flat<WDims, WStrides>;
    constexpr bool PACKED = WDims::d == 1 && Taps::value && Taps::step == 1 && WStrides::n == TAPS;
    constexpr int RUN = PACKED ? aligned_run<Element>(THREAD_M, W_ALIGNMENT) : 1;
    const Element* first = w + Index(channel) * WStrides::n + depth * WStrides::d;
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

CONV_INLINE void store_row(const Output& output, Count channel, Count pixel, Count column,
                           const float (&sums)[COLUMNS][THREAD_M]) {
    constexpr int RUN = THREAD_M > 1 ? THREAD_M : common_run(8, COLUMNS, YDims::w);
#pragma unroll
    for (int i = 0; i < COLUMNS; i += THREAD_M > 1 ? 1 : RUN) {
        Pack<float, RUN> run;
#pragma unroll
        for (int j = 0; j < RUN; ++j) run[j] = THREAD_M > 1 ? sums[i][j] : sums[i + j][0];
        if (YDims::w % COLUMNS == 0 || column + i < YDims::w) {
            output.finish<(THREAD_M > 1 ? Along::channels : Along::pixels)>(channel, pixel + i, run);
        }
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)
conv_depthwise(const Element* __restrict__ x, const Element* __restrict__ w, ukd::Tail tail,
               Result* __restrict__ y) {
    // Neighbouring threads take neighbouring channels or columns, as y does.
    constexpr bool BY_CHANNEL = Y_INNER == Along::channels;
    constexpr Index IMAGE_TILES = YDims::d * TILES_H * TILES_W;
    const Count thread = Count(blockIdx.x) * BLOCK_SIZE + threadIdx.x;
    const Count image = thread / (IMAGE_TILES * TILES_C);
    if (image >= YDims::n) return;
    const Count channel = (BY_CHANNEL ? thread : thread / IMAGE_TILES) % TILES_C * THREAD_M;
    const Count tile = (BY_CHANNEL ? thread / TILES_C : thread) % IMAGE_TILES;
    const Point corner = {Index(tile / (TILES_H * TILES_W)), Index(tile / TILES_W % TILES_H * ROWS),
                          Index(tile % TILES_W * COLUMNS)};

    float sums[ROWS][COLUMNS][THREAD_M] = {};
#pragma unroll 1
    for (Index depth = 0; depth < WDims::d; ++depth) {
        float weights[THREAD_M][PLANE_TAPS];
        read_filters(w, channel, depth, weights);
        Point at = window_corner(corner);
        at.d += mirrored({depth, 0, 0}).d * Dilation::d;
        const Element* window = x + (Index(image) * XStrides::n + offset_of<XStrides>(at));
#pragma unroll
        for (int i = 0; i < WINDOW_ROWS; ++i) {
            float values[WINDOW_COLUMNS][THREAD_M];
            read_row(window + i * XStrides::h, channel, at.w, within(at.d, XDims::d) & within(at.h + i, XDims::h),
                     values);
#pragma unroll
            for (int row = 0; row < ROWS; ++row) {
                const int reach = i - row * Stride::h, r = reach / Dilation::h;
                if (reach < 0 || reach % Dilation::h != 0 || r >= WDims::h) continue;
#pragma unroll
                for (int j = 0; j < WDims::w * COLUMNS * THREAD_M; ++j) {
                    const int s = j / (COLUMNS * THREAD_M), column = j / THREAD_M % COLUMNS, m = j % THREAD_M;
                    float& sum = sums[row][column][m];
                    sum = fmaf(values[column * Stride::w + s * Dilation::w][m], weights[m][r * WDims::w + s], sum);
                }
            }
        }
    }

    const Output output = {tail, y, nullptr};
    const Count pixel = image * IMAGE_PIXELS + (corner.d * YDims::h + corner.h) * YDims::w + corner.w;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
        if (YDims::h % ROWS == 0 || corner.h + row < YDims::h) {
            store_row(output, channel, pixel + row * YDims::w, corner.w, sums[row]);
        }
    }
}
