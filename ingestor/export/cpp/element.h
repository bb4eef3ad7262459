// Reads one element of a tensor from host memory.
#pragma once

#include <cmath>

#include "flatbuffer.h"

namespace ukd::element {

// It holds every double and every 64-bit integer exactly.
using Number = long double;
using Reader = Number (*)(const char*);

// Which codes of a small float are not numbers.
enum class Specials { ieee, allOnes, negativeZero };

template <class T> Number plain(const char* at) { return flatbuffer::load<T>(at); }

template <class Bits, int mantissaBits, int bias, Specials specials> Number small(const char* at) {
    constexpr unsigned sign = 1u << (8 * sizeof(Bits) - 1), one = 1u << mantissaBits, infinity = sign - one;
    const unsigned bits = flatbuffer::load<Bits>(at), magnitude = bits & (sign - 1);
    const int exponent = magnitude >> mantissaBits;
    double value = std::ldexp(exponent ? one + magnitude % one : 2 * magnitude, exponent - bias - mantissaBits);
    if (specials == Specials::ieee && magnitude >= infinity) value = magnitude == infinity ? INFINITY : NAN;
    if (specials == Specials::allOnes && magnitude == sign - 1) value = NAN;
    if (specials == Specials::negativeZero && bits == sign) value = NAN;
    return bits & sign ? -value : value;
}

inline Number powerOfTwo(const char* at) {
    const int bits = flatbuffer::load<uint8_t>(at);
    return bits == 255 ? NAN : std::ldexp(1.0, bits - 127);
}

// Null for a type that is narrower than a byte.
inline Reader readerFor(std::string_view dtype) {
    static constexpr std::pair<std::string_view, Reader> readers[] = {
        {"FLOAT", plain<float>},
        {"DOUBLE", plain<double>},
        {"INT64", plain<int64_t>},
        {"INT32", plain<int32_t>},
        {"INT8", plain<int8_t>},
        {"UINT8", plain<uint8_t>},
        {"BOOLEAN", plain<bool>},
        {"HALF", small<uint16_t, 10, 15, Specials::ieee>},
        {"BFLOAT16", small<uint16_t, 7, 127, Specials::ieee>},
        {"FP8_E5M2", small<uint8_t, 2, 15, Specials::ieee>},
        {"FP8_E4M3", small<uint8_t, 3, 7, Specials::allOnes>},
        {"FP8_E5M2_FNUZ", small<uint8_t, 2, 16, Specials::negativeZero>},
        {"FP8_E4M3_FNUZ", small<uint8_t, 3, 8, Specials::negativeZero>},
        {"FP8_E8M0", powerOfTwo},
    };
    for (const auto& [name, reader] : readers) {
        if (name == dtype) return reader;
    }
    return nullptr;
}

}  // namespace ukd::element
