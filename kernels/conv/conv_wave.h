// A wave's part of a tile on matrix cores: WARP_M channels of WARP_N pixels, over one slice of each step's terms.
#pragma once
#include "conv_join.h"
#include "conv_matrix_tile.h"

namespace conv {

constexpr int WARPS_M = TILE_M / WARP_M, TEAM_THREADS = Matrix::WAVE * WARPS_M * (TILE_N / WARP_N);
constexpr int THREADS = TEAM_THREADS * SLICES, SLICE_TERMS = TILE_K / SLICES;
static_assert(SLICE_TERMS % Matrix::TERMS == 0, "a slice is a whole number of products");

using FilterTile = MatrixTile<TILE_M, true>;

struct Wave {
    // A run is eight channels of one pixel. A lane has Matrix::RUNS of them for every 32 channels of 16 pixels.
    static constexpr int RUNS_M = WARP_M / 32, RUNS = WARP_N / 16 * Matrix::RUNS * RUNS_M;
    const unsigned lane = threadIdx.x % Matrix::WAVE, number = threadIdx.x % TEAM_THREADS / Matrix::WAVE;
    const unsigned channel = number % WARPS_M * WARP_M, pixel = number / WARPS_M * WARP_N;
    const unsigned term = SLICES == 1 ? 0 : threadIdx.x / TEAM_THREADS * SLICE_TERMS;
    Pack<float, 8> sums[RUNS] = {};

    // Adds a step's products. `read_pixels(k, fragments)` reads the windows, from term k of the slice on.
    template <class ReadPixels>
    CONV_INLINE void multiply_add(const Element* filters, ReadPixels read_pixels) {
#pragma unroll
        for (int k = 0; k < SLICE_TERMS; k += Matrix::TERMS) {
            Matrix::Fragment channels[WARP_M / 16], pixels[WARP_N / 16];
            FilterTile::read(filters, Matrix::wide_at(lane, {channel, term + k}), channels);
            read_pixels(k, pixels);
#pragma unroll
            for (int n = 0; n < WARP_N / 16; ++n) {
#pragma unroll
                for (int m = 0; m < RUNS_M; ++m) {
                    const auto run = [&](int own) -> auto& { return sums[(n * Matrix::RUNS + own) * RUNS_M + m]; };
                    Matrix::multiply_add(run, channels + 2 * m, pixels[n]);
                }
            }
        }
    }

    CONV_INLINE TilePlace place_of(unsigned run) const {
        const unsigned m = run % RUNS_M, own = run / RUNS_M;
        return {channel + m * 32 + Matrix::wide_row(lane, own), pixel + Matrix::narrow_row(lane, own)};
    }

    CONV_INLINE void finish(Join<THREADS, SLICES>& join) const {
        __syncthreads();
        join.finish(sums, [&](unsigned run) { return place_of(run); });
    }
};

}  // namespace conv
