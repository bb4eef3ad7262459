// HIP as people write it. Each check that fails leaves its line in `failed`. The values come from memory, so that
// the checks run on the device: `one` is 1.
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#include <algorithm>
#include <array>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdint>
#include <limits>
#include <stddef.h>
#include <type_traits>
#include <utility>

#define CHECK(...) (*failed++ = (__VA_ARGS__) ? 0 : __LINE__)
#define SAME(...) static_assert(std::is_same_v<__VA_ARGS__>)

typedef std::conditional<true, half, float>::type Chosen;
SAME(Chosen, half);
SAME(int64_t, long long);
SAME(std::uint8_t, uchar);
SAME(std::make_unsigned_t<int16_t>, ushort);
SAME(std::make_signed_t<const uint>, const std::int32_t);
SAME(std::decay_t<const int (&)[2]>, const int*);
SAME(std::remove_cv_t<std::remove_pointer_t<const half* const>>, __half);
SAME(std::common_type_t<char, int, float>, float);
SAME(std::conditional_t<std::is_same<ptrdiff_t, std::intptr_t>::value, std::enable_if_t<true, int>, void>, int);
SAME(std::make_index_sequence<3>, std::index_sequence<0, 1, 2>);
static_assert(std::is_base_of_v<std::true_type, std::is_pointer<int*>> && std::is_convertible_v<int, float>);
static_assert(std::is_signed_v<float> && std::is_unsigned_v<size_t> && !std::is_signed_v<float4>);
static_assert(std::is_floating_point_v<_Float16> && !std::is_arithmetic_v<half> && std::is_trivially_copyable_v<half2>);
static_assert(std::numeric_limits<int8_t>::min() == INT8_MIN && std::numeric_limits<uint64_t>::max() == UINT64_MAX);
static_assert(std::numeric_limits<const float>::lowest() == -FLT_MAX && std::numeric_limits<int>::max() == INT_MAX);
static_assert(std::numeric_limits<double>::infinity() > DBL_MAX && std::max({1, 3, 2}) == std::clamp(9, 0, 3));
struct Mixed { char first; float4 second; };
static_assert(offsetof(Mixed, second) == 16 && alignof(__half2) == 4 && sizeof(__hip_bfloat162) == 4);
template <> struct std::numeric_limits<Mixed> { static constexpr int digits = 7; };

// Each 16-bit type is a type of its own.
template <class T> struct Tag { static_assert(false, "no such type"); };
template <> struct Tag<half> {};
template <> struct Tag<_Float16> {};
template <> struct Tag<__bf16> {};
template <> struct Tag<hip_bfloat16> {};
template <> struct Tag<__hip_bfloat16> {};

typedef float Four __attribute__( ( ext_vector_type( 4 ) ) );
typedef __attribute__((__vector_size__(4 * sizeof(int)))) unsigned int Bits;
using Halves = _Float16 __attribute__((ext_vector_type(8)));
template <class T, int N> using Sized = T __attribute__((vector_size(N * sizeof(T))));
#define EXTENDED(name, T, N) \
    using name = T           \
        __attribute__((ext_vector_type(N)));
EXTENDED(Three, unsigned short, 3)
static_assert(sizeof(Bits) == 16 && sizeof(Halves) == 16 && sizeof(Sized<__bf16, 4>) == 8 && sizeof(Three) == 8);

template <class T>
__device__ bool rounds(float one, float step) {
    T sum = T(one) + T(step / 4);
    const bool was_rounded = float(sum) == 1;
    sum += T(step), sum *= T(2.0f);
    return was_rounded && float(-sum) == -2 - 2 * step && sum > T(one) && sizeof(sum / sum) == 2;
}

extern "C" __global__ void kernel(const float* given, int* failed) {
    const float one = *given;
    const int lane = hipThreadIdx_x, whole = one;
    failed += lane * 64;
    assert(given != NULL);

    CHECK(std::exp(one - 1) == 1 && std::fma(one, 2.0f, 3.0f) == 5 && std::sqrt(4 * whole) == 2 && std::abs(-one) == 1);
    CHECK(sizeof(std::pow(one, 2)) == 8 && sizeof(std::tanh(one)) == 4 && std::ldexp(one, 3) == 8 && std::lround(one * 2.5f) == 3);
    CHECK(std::isinf(one * INFINITY) && std::isnan(one * NAN) && fminf(one, HUGE_VALF) == 1 && fabs(sin(M_PI_2 * one) - 1) < 1e-9);
    CHECK(__float2int_rn(one * 2.5f) == 2 && __float2int_ru(one / 4) == 1 && __saturatef(one * 3) == 1 && __fmul_rn(one, 3) == 3);
    CHECK(__brev(whole) == 1u << 31 && __mul24(whole, -3) == -3 && __clzll(whole) == 63 && __builtin_popcount(whole * 7) == 3);
    std::array<int, 2> two = {whole, 5};
    std::swap(two[0], two.back());
    CHECK(two[0] == 5 && std::min(two[1], 3) == 1 && __ocml_exp2_f32(one) == 2);

    CHECK(rounds<half>(one, 0x1p-10f) && rounds<_Float16>(one, 0x1p-10f));
    CHECK(rounds<__bf16>(one, 0x1p-7f) && rounds<hip_bfloat16>(one, 0x1p-7f) && rounds<__hip_bfloat16>(one, 0x1p-7f));
    CHECK(float(_Float16(double(one))) == 1 && float(static_cast<__bf16>(one)) == 1 && hip_bfloat16(one).data == 0x3f80);
    const __half2 pair = __floats2half2_rn(one, 2), sum = __hfma2(pair, pair, __hadd2(pair, __half2half2(1.0f)));
    CHECK(__low2float(sum) == 3 && __high2float(sum * pair) == 14 && __half22float2(-pair).y == -2 && __hlt(pair.x, pair.y));
    CHECK(__high2float(__hmax2(pair, sum)) == 7 && !std::isnan(hip_bfloat16(one)));
    CHECK(__half_as_ushort(__float2half_ru(one + 1e-6f)) == 0x3c01 && __half_as_ushort(__float2half_rz(one - 1e-6f)) == 0x3bff);
    CHECK(__half_raw(half(one)).x == 0x3c00 && __half2float(hsqrt(__int2half_rn(4 * whole))) == 2 && __half2int_rz(pair.y) == 2);
    const __hip_bfloat162 brains = __float22bfloat162_rn(make_float2(one, 3));
    CHECK(__bfloat162float(__hmul2(brains, brains).y) == 9 && __bfloat16_as_ushort(__float2bfloat16(one)) == 0x3f80);
    CHECK(float(__shfl_xor(__hip_bfloat16(lane), 1)) == (lane ^ 1) && __low2float(__shfl(__floats2half2_rn(lane, 0), 3)) == 3);

    float4 four = make_float4(one, 2, 3, 4) * 2.0f + make_float4(1, 1, 1, 1);
    four -= 1, four /= four;
    const int2 shifted = (make_int2(whole, 2) << make_int2(1, 2)) | make_int2(1, 1);
    CHECK(four == make_float4(1, 1, 1, 1) && (-four).w == -1 && (3 - four).z == 2 && shifted.y == 9 && make_ulong2(whole, 2).x == 1);

    Four first = {one}, every = one;
    every = every * 2.0f + first, every.w += 5;
    const Halves zeros = {};
    Sized<int, 4> counted = {whole, 2, 3, 4};
    counted += counted;
    CHECK(first.y == 0 && every[0] == 3 && every.y == 2 && every[3] == 7 && float(zeros[7]) == 0 && counted[3] == 8);
    CHECK(__builtin_bit_cast(Bits, first)[0] == 0x3f800000 && __builtin_convertvector(counted, Four).y == 4);

    const half stored = zeros[1];
    const _Float16 loaded = hexp(stored);
    CHECK(__builtin_elementwise_max(first, every).y == 2 && float(__builtin_elementwise_fma(loaded, loaded, loaded)) == 2);

    CHECK(__bitextract_u32(0xabcdu, 8, 4) == 0xb && __bitextract_u32(~0u, 0, 32) == 0 && __bitextract_u64(5ull << 40, 40, 2) == 1);
    CHECK(__bitinsert_u32(0xabcdu, 0x15, 8, 4) == 0xa5cd && __bitinsert_u64(1, 3, 40, 1) == (1ull << 40 | 1));
    CHECK(__builtin_amdgcn_readfirstlane(lane + 7) == 7 && __builtin_amdgcn_readlane(lane * 2, 3) == 6 && __lane_id() == lane);
    CHECK(__builtin_amdgcn_ds_bpermute(4 * (lane ^ 5), lane) == (lane ^ 5) && __builtin_amdgcn_rcpf(one * 4) == 0.25f);
    int first_odd = 1;
    if (lane % 2) first_odd = __builtin_amdgcn_readfirstlane(lane);
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    CHECK(first_odd == 1 && __builtin_nontemporal_load(given) == 1);
}
