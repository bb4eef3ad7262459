// AMD's matrix instructions, worked out for a whole wave at once: D = A B + C.
#pragma once

namespace ukd_cpu::matrix {

// The k of a lane's element of A or B. Its row of A, or its column of B, is the lane modulo the size.
inline unsigned term_of(const Product& shape, unsigned lane, unsigned element) {
    if (shape.layout == Layout::mfma) return lane / shape.size * shape.terms + element;
    return shape.layout == Layout::wmma_gfx11 ? element : element / 4 * 8 + lane / 16 * 4 + element % 4;
}

// The row of a lane's element of C or D. Its column is the lane modulo the size.
inline unsigned row_of(const Product& shape, unsigned lane, unsigned element) {
    if (shape.layout == Layout::mfma) return element / 4 * 8 + lane / shape.size * 4 + element % 4;
    return shape.layout == Layout::wmma_gfx11 ? 2 * element + lane / 16 : lane / 16 * 8 + element;
}

inline float widen(Format format, const void* elements, unsigned index) {
    if (format == Format::f32) return static_cast<const float*>(elements)[index];
    const unsigned short bits = static_cast<const unsigned short*>(elements)[index];
    return format == Format::f16 ? widen_half(bits) : __uint_as_float(unsigned(bits) << 16);
}

inline bool same_instruction(const Product& one, const Product& other) {
    return one.format == other.format && one.size == other.size && one.terms == other.terms;
}

// The first lane that should repeat the operands of another and does not, or zero.
inline unsigned unrepeated_lane(const Product* const* lanes) {
    if (lanes[0]->layout != Layout::wmma_gfx11) return 0;
    for (unsigned lane = 16; lane < 32; ++lane) {
        const Product &own = *lanes[lane], &twin = *lanes[lane - 16];
        if (__builtin_memcmp(own.a, twin.a, 32) || __builtin_memcmp(own.b, twin.b, 32)) return lane;
    }
    return 0;
}

inline void multiply(const Product* const* lanes, unsigned lane_count) {
    using Run = float __attribute__((vector_size(16)));
    const Product shape = *lanes[0];
    const unsigned size = shape.size, sums = size * size / lane_count;
    const unsigned givers = shape.layout == Layout::wmma_gfx11 ? 16 : lane_count, terms = shape.terms * givers / size;
    float a[32][32];
    Run b[32][8], d[32][8];
    for (unsigned lane = 0; lane < givers; ++lane) {
        for (unsigned element = 0, own = lane % size; element < shape.terms; ++element) {
            const unsigned k = term_of(shape, lane, element);
            a[own][k] = widen(shape.format, lanes[lane]->a, element);
            b[k][own / 4][own % 4] = widen(shape.format, lanes[lane]->b, element);
        }
    }
    for (unsigned row = 0; row < size; ++row) {
        for (unsigned run = 0; run < size / 4; ++run) {
            Run sum = {};
            for (unsigned k = 0; k < terms; ++k) sum += a[row][k] * b[k][run];
            d[row][run] = sum;
        }
    }
    for (unsigned lane = 0; lane < lane_count; ++lane)
        for (unsigned element = 0, own = lane % size; element < sums; ++element)
            lanes[lane]->sums[element] += d[row_of(shape, lane, element)][own / 4][own % 4];
}

}  // namespace ukd_cpu::matrix
