// <cstdint>, <cstddef> and HIP's short names. The types are HIPRTC's, whose int64_t is a long long.
#pragma once

// Where a source declares one of these itself, dialect.py renames it with ukd_own_, also after `std::`.
#define UKD_INTEGER(name, ...) \
    typedef __VA_ARGS__ name;  \
    namespace std { using ::name; typedef name ukd_own_##name; } \
    namespace __hip_internal { typedef __VA_ARGS__ name, ukd_own_##name; }
#define UKD_INTEGERS(name, type) UKD_INTEGER(name, signed type) UKD_INTEGER(u##name, unsigned type)
UKD_INTEGERS(int8_t, char) UKD_INTEGERS(int_least8_t, char) UKD_INTEGERS(int_fast8_t, char)
UKD_INTEGERS(int16_t, short) UKD_INTEGERS(int_least16_t, short) UKD_INTEGERS(int_fast16_t, int)
UKD_INTEGERS(int32_t, int) UKD_INTEGERS(int_least32_t, int) UKD_INTEGERS(int_fast32_t, int)
UKD_INTEGERS(int64_t, long long) UKD_INTEGERS(int_least64_t, long long) UKD_INTEGERS(int_fast64_t, long long)
UKD_INTEGERS(intptr_t, long) UKD_INTEGERS(intmax_t, long long)
UKD_INTEGER(ptrdiff_t, long)
#undef UKD_INTEGERS
#undef UKD_INTEGER

namespace std {
using ::size_t;
using nullptr_t = decltype(nullptr);
}  // namespace std

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef unsigned long long ullong;
