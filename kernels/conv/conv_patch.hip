// 2-D convolution with few input channels in a group, on matrix cores. A block reads its filters into shared memory
// once, and then patches of x, each while it works on the last. At a pass, a wave sums WARP_M channels of 16 "strips"
// straight from the patch. A strip is STRIP_ROWS pixels below one another, whose windows share most of their rows.
#include "conv_patch.h"

using namespace conv;

constexpr int PARTS = BUNDLES * BUNDLE_PARTS, WARPS_N = THREADS / (Matrix::WAVE * PARTS);
constexpr int STRIPS = IMAGES * ROWS / STRIP_ROWS * COLUMNS;
constexpr bool WHOLE_STRIPS = YDims::h % STRIP_ROWS == 0;
// The adjacent channels of which a lane has sums.
constexpr int RUN = WARP_M / 4;

// One of a block's strips. One that does not exist stands in for the block's first.
struct Strip {
    unsigned window;
    Count first;
    Index rows;  // How many of its pixels y has.

    CONV_INLINE Strip(const Corner& corner, unsigned i) {
        const unsigned image = IMAGES == 1 ? 0 : i / (STRIPS / IMAGES);
        const unsigned row = i / COLUMNS * STRIP_ROWS - image * ROWS, column = i % COLUMNS;
        const bool in_block = STRIPS % 16 == 0 || i < STRIPS;
        const bool exists = in_block & corner.has_image(image) & (YDims::h % ROWS == 0 || corner.row + row < YDims::h) &
                            (YDims::w % COLUMNS == 0 || corner.column + column < YDims::w);
        window = in_block ? Patch::window(image, row, column) : 0;
        first = corner.image * IMAGE_PIXELS + corner.row * YDims::w + corner.column +
                (exists ? image * IMAGE_PIXELS + row * YDims::w + column : 0);
        rows = !exists ? 0 : WHOLE_STRIPS ? STRIP_ROWS : YDims::h - Index(corner.row + row);
    }
    CONV_INLINE bool has(int row) const { return (WHOLE_STRIPS ? 0 : row) < rows; }
    CONV_INLINE Count pixel(int row) const { return first + (WHOLE_STRIPS || has(row) ? row : 0) * YDims::w; }
};

// The step to a lane's chunk of the terms from `first` on. Each choice is the same for all lanes.
CONV_INLINE unsigned step_to_chunk(unsigned first, unsigned own_term) {
    if constexpr (SLOTS % Matrix::TERMS == 0) return Patch::step_to(first) + own_term;
    unsigned step = Patch::step_to(first);
#pragma unroll
    for (int term = CHUNK; term < Matrix::TERMS; term += CHUNK) {
        step = own_term == term ? Patch::step_to(first + term) : step;
    }
    return step;
}

using Sums = Pack<float, 8>[STRIP_ROWS][Matrix::RUNS];

// Each row of the strips' windows is read once, and meets every row of the filters that lies over it.
CONV_INLINE void multiply(Sums& sums, const Element* filters, const Element* window, unsigned own_term) {
    // Only so many products are unrolled, so that the kernel compiles quickly.
    constexpr int STEP_PRODUCTS = STRIP_ROWS * WDims::h * WARP_M / 16;
    constexpr int UNROLLED = divisor_within(Filters::ROW_TERMS / Matrix::TERMS, 128 / STEP_PRODUCTS);
#pragma unroll UNROLLED
    for (int term = 0; term < Filters::ROW_TERMS; term += Matrix::TERMS) {
        const Element* const column = window + step_to_chunk(term, own_term);
        Matrix::Fragment weights[WDims::h][2] = {};
#pragma unroll
        for (int i = 0; i <= (STRIP_ROWS - 1) * Stride::h + (WDims::h - 1) * Dilation::h; ++i) {
            Matrix::Fragment inputs;
            bool loaded = false;
#pragma unroll
            for (int r = 0; r < WDims::h; ++r) {
                const int reach = i - r * Dilation::h, row = reach / Stride::h;
                if (reach < 0 || reach % Stride::h != 0 || row >= STRIP_ROWS) continue;
#pragma unroll
                for (int m = 0; m < (row == 0 ? WARP_M : 0); m += 16) {
                    const Element* const own = filters + m * Filters::PITCH + r * Filters::ROW_TERMS + term;
                    Matrix::load(weights[r][m / 16], [&](int) { return own; });
                }
                if (!loaded) Matrix::load(inputs, [&](int) { return column + i * ROW_PITCH; });
                loaded = true;
                Matrix::multiply_add([&](int run) -> auto& { return sums[row][run]; }, weights[r], inputs);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY)
conv_patch(const Element* x, const Element* w, ukd::Tail tail, Result* __restrict__ y) {
    extern __shared__ float4 shared[];
    Element* const filters = reinterpret_cast<Element*>(shared);
    Element* const patches = filters + Filters::SIZE;
    prefetch_filters(w);
    const Corner start(0);
    const unsigned lane = threadIdx.x % Matrix::WAVE, warp = threadIdx.x / Matrix::WAVE, part = warp % PARTS;
    const unsigned bundle = part / BUNDLE_PARTS;
    const unsigned own_output = part % BUNDLE_PARTS * WARP_M + Matrix::wide_row(lane, 0) / 8 * RUN;
    const bool has_channels = start.has_bundle(bundle) && start.has_channel(own_output);
    const Count channel = has_channels ? (start.bundle + bundle) * BUNDLE_OUTPUTS + start.channel + own_output : 0;

    const Output output = {tail, y, nullptr};
    ukd::await_earlier_launches();
    const auto fetched = output.fetch_channels<RUN>(channel);
    stage<Patch>(start, x, patches, [&] {
        if constexpr (Filters::HAS_ZEROS) {
#pragma unroll
            for (int i = 0; i < Filters::SIZE; i += THREADS * CHUNK) {
                const unsigned at = i + threadIdx.x * CHUNK;
                if (at < Filters::SIZE) write_run(filters + at, Pack<Element, CHUNK>{});
            }
            __syncthreads();
        }
        stage<Filters>(start, w, filters, [] {});
    });
    const auto channels = output.prepare(fetched);

    const auto wide = Matrix::wide_at(lane, {part * WARP_M, 0}), narrow = Matrix::narrow_at(lane, {0, 0});
    const auto for_each_pass = [&](auto visit) {
#pragma unroll 1
        for (unsigned first = warp / PARTS * 16; first < STRIPS; first += WARPS_N * 16) visit(first);
    };
    float suspect = 0.0f;
    const auto convolve = [&](const Corner& corner, const Element* patch, unsigned first, bool is_last) {
        Sums sums = {};
        multiply(sums, filters + wide.line * Filters::PITCH + wide.term,
                 patch + bundle * SLOTS + Strip(corner, first + narrow.line).window, narrow.term);
        if (is_last) ukd::admit_next_launch();
#pragma unroll
        for (int run = 0; run < Matrix::RUNS; ++run) {
            const Strip strip(corner, first + Matrix::narrow_row(lane, run));
#pragma unroll
            for (int row = 0; row < STRIP_ROWS; ++row) {
                // An input that is not finite spoils all of a run's sums, so one of them tells.
                if constexpr (Filters::HAS_ZEROS) suspect = fmaf(sums[row][run][0], 0.0f, suspect);
                const auto sides = output.fetch<Along::channels, RUN>(channel, strip.pixel(row));
                const auto results = output.apply(channels, sides, part_of<RUN>(sums[row][run], 0));
                output.write<Along::channels>(channel, strip.pixel(row), results, has_channels & strip.has(row));
            }
        }
    };
#pragma unroll 1
    for (Count turn = 0; Corner(turn).exists; ++turn) {
        await_batches<0>();
        __syncthreads();
        const Corner next(turn + 1);
        stage<Patch>(next, x, patches + (turn + 1) % 2 * Patch::SIZE, [&] {
            for_each_pass([&](unsigned first) {
                const bool is_last = !next.exists && first + WARPS_N * 16 >= STRIPS;
                convolve(Corner(turn), patches + turn % 2 * Patch::SIZE, first, is_last);
            });
        });
        if constexpr (REPEATS == 1) break;
    }

    // The zeros that pad a filter turn an infinite input into NaN, in outputs that do not depend on it. A thread that
    // may have met one computes its outputs again, from the definition.
    if (suspect == 0.0f || !has_channels) return;
#pragma unroll 1
    for (Count turn = 0; Corner(turn).exists; ++turn) {
        for_each_pass([&](unsigned first) {
#pragma unroll 1
            for (unsigned i = 0; i < Matrix::RUNS * STRIP_ROWS * RUN; ++i) {
                const Strip strip(Corner(turn), first + Matrix::narrow_row(lane, i / (STRIP_ROWS * RUN)));
                const Count pixel = strip.pixel(i / RUN % STRIP_ROWS), own = channel + i % RUN;
                const Pack<float, 1> sum = {{plain_sum<1, 1>(x, w, pixel, own, 0, GROUP_INPUTS)}};
                output.finish<Along::channels>(own, pixel, sum, strip.has(i / RUN % STRIP_ROWS));
            }
        });
    }
}
