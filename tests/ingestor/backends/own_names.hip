// A source that brings its own declarations of names that the dialect has, some as other types.
#include <cstdint>
typedef unsigned short ushort;
typedef unsigned long uint64_t;
using int64_t = std::int64_t;
#if 0
typedef char uint8_t;
#endif
struct half { char bytes[3]; };
typedef _Float16 half2 __attribute__((ext_vector_type(2)));
constexpr float FLT_MAX = 5;
#define INFINITY 6

namespace std {
template <class T> struct remove_reference { using type = char; };
template <class T> using remove_reference_t = typename remove_reference<T>::type;
template <class T> struct numeric_limits { static constexpr int digits = 7; };
}  // namespace std
namespace mine { using uint32_t = char; }

__device__ float4 operator+(float4 a, float4) { return a; }
__device__ float __bfloat162float(int) { return 8; }

extern "C" __global__ void kernel(int* out) {
    const int uint = 9, own[] = {
        sizeof(uint8_t), sizeof(ushort), sizeof(half), sizeof(half2) * sizeof(mine::uint32_t), int(FLT_MAX), INFINITY,
        std::numeric_limits<int>::digits, int(__bfloat162float(0)), uint, int((make_float4(10, 0, 0, 0) + make_float4(1, 1, 1, 1)).x),
        sizeof(std::uint64_t) + sizeof(std::remove_reference_t<int&>) + sizeof(uint32_t) / 2, __LINE__};
    const struct { int first, end; } range = {.first = 0, .end = 12};
    for (int i = range.first; i < range.end; ++i) out[i] = own[i];
}
