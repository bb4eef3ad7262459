// Implicit GEMM on matrix cores, NVIDIA's or AMD's, with float sums. Fastest when channels are last.
#include "conv_wave.h"

using namespace conv;

// Where a large tile's sums do not fit in shared memory, as on AMD, a lone team stores them from its registers.
#ifdef ALWAYS_JOIN
constexpr bool JOINED = true;
#else
constexpr bool JOINED = SLICES > 1;
#endif

using WindowTile = MatrixTile<TILE_N, false>;

// On AMD, room for two waves on a SIMD also keeps the compiler from moving the sums between its two kinds of register.
extern "C" __global__ void __launch_bounds__(THREADS, OCCUPANCY)
conv_mma(const Element* x, const Element* w, ukd::Tail tail,
         Result* __restrict__ y, float* __restrict__ partial) {
    extern __shared__ float4 shared[];
    const Work work;
    const Output output = {tail, y, partial};
    Join<THREADS, SLICES> join(output, work, shared);
    Wave wave;
    const auto multiply = [&](const Element* filters, const Element* windows, auto prefetch) {
        prefetch();
        wave.multiply_add(filters, [&](int k, auto& pixels) {
            WindowTile::read(windows, Matrix::narrow_at(wave.lane, {wave.pixel, wave.term + k}), pixels);
        });
    };
    for_each_step<FilterTile, WindowTile, THREADS>(work, x, w, join.spare, multiply, [&] {
        if constexpr (JOINED) join.fetch();
    });

    if constexpr (JOINED) {
        wave.finish(join);
    } else {
#pragma unroll
        for (int run = 0; run < Wave::RUNS; ++run) {
            const auto [channel, pixel] = wave.place_of(run);
            output.store<Along::channels>(work.group, work.channel + channel, work.column + pixel, wave.sums[run]);
        }
    }
}
