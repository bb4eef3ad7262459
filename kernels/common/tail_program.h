// The define TAIL, read at compile time into a list of values, and the arithmetic that gives each one.
//
// TAIL is the rank, and then a record for each value after the start: its kind, a count, and so many numbers.
#pragma once
#include "activation.h"
#include "ukd.h"

#ifndef TAIL
#error this kernel takes a tail: its UDD must pass {"name": "tail", "kind": "tail"} in place of any bias, \
and its pack or engine must define "TAIL": "$tail.code"
#endif

namespace ukd::tail {

// clang-format off
enum Kind {
    // hipDNN's PointwiseMode. A record has the operands, and then the bits of each Attribute, or -1 if it is not set.
    UNSET, ABS, ADD, ADD_SQUARE, BINARY_SELECT, CEIL, CMP_EQ, CMP_GE, CMP_GT, CMP_LE, CMP_LT, CMP_NEQ, DIV, ELU_BWD,
    ELU_FWD, ERF, EXP, FLOOR, GELU_APPROX_TANH_BWD, GELU_APPROX_TANH_FWD, GELU_BWD, GELU_FWD, GEN_INDEX, IDENTITY, LOG,
    LOGICAL_AND, LOGICAL_NOT, LOGICAL_OR, MAX_OP, MIN_OP, MUL, NEG, RECIPROCAL, RELU_BWD, RELU_FWD, RSQRT, SIGMOID_BWD,
    SIGMOID_FWD, SIN, SOFTPLUS_BWD, SOFTPLUS_FWD, SQRT, SUB, SWISH_BWD, SWISH_FWD, TAN, TANH_BWD, TANH_FWD,
    CONSTANT = 100,       // Its bits.
    BY_VALUE,             // No numbers.
    IN_MEMORY,            // Its type, its alignment, and a stride for each axis, which is 0 where it is broadcast.
    BATCH_NORM,           // x, mean, inverse deviation, scale, bias.
    BATCH_NORM_VARIANCE,  // x, mean, variance, scale, bias, epsilon.
    // No record has these.
    START, PRODUCT_PLUS, PRODUCT_FROM, DIV_BY_CONSTANT,
};
enum Attribute { LOWER, UPPER, SLOPE, SWISH_BETA, ELU_ALPHA, SOFTPLUS_BETA, ATTRIBUTES };
// clang-format on

constexpr i64 CODE[] = {TAIL};
constexpr int RANK = CODE[0], CODE_LENGTH = sizeof CODE / sizeof(i64), MOST_OPERANDS = 6;

// What a value varies with: a bit for each axis, and whether it depends on the start.
struct Variation {
    unsigned long long axes;
    bool follows_start;

    __host__ __device__ constexpr void include(Variation other) {
        axes |= other.axes;
        follows_start |= other.follows_start;
    }

    __host__ __device__ constexpr bool is_only_along(int axis) const {
        return !follows_start && !(axes & ~(1ull << axis));
    }
};

struct Value {
    Kind kind;
    int operand_count, operands[3];
    int numbers;  // Where its record's numbers start in CODE. For a pointwise step, where its attributes do.
    int slot;     // Its place in the kernel's argument.
    Variation own, of_readers;
};

struct Program {
    Value values[CODE_LENGTH] = {};
    int count = 0, slots = 0;

    __host__ __device__ constexpr Program(const i64 (&code)[CODE_LENGTH]) {
        // The value that each record gave. A batch norm gives several, of which only the last follows the start.
        int given[CODE_LENGTH] = {};
        values[add(START)].own.follows_start = true;
        for (int at = 1, record = 1; at < CODE_LENGTH; at += 2 + code[at + 1], ++record) {
            const auto kind = Kind(code[at]);
            const int first = at + 2, numbers = code[at + 1];
            const int reads = kind < CONSTANT ? numbers - ATTRIBUTES : kind >= BATCH_NORM ? numbers : 0;
            int in[MOST_OPERANDS] = {};
            for (int i = 0; i < reads; ++i) in[i] = given[code[first + i]];
            if (kind >= BATCH_NORM) {
                const int inverse = kind == BATCH_NORM ? in[2] : add(RSQRT, add(ADD, in[2], in[5]));
                const int scale = add(MUL, inverse, in[3]);
                given[record] = add(PRODUCT_PLUS, in[0], scale, add(PRODUCT_FROM, in[1], scale, in[4]));
                continue;
            }
            Value& value = values[given[record] = add(kind)];
            for (int i = 0; i < reads; ++i) read(value, in[i]);
            value.numbers = first + reads;
            if (kind == BY_VALUE || kind == IN_MEMORY) value.slot = slots++;
            for (int axis = 0; kind == IN_MEMORY && axis < RANK; ++axis)
                value.own.axes |= (code[first + 2 + axis] ? 1ull : 0ull) << axis;
            if (kind == DIV && values[in[1]].kind == CONSTANT) {
                // Its reciprocal must be a normal number too.
                const i64 exponent = code[values[in[1]].numbers] >> 23 & 0xff;
                if (exponent > 1 && exponent < 253) value.kind = DIV_BY_CONSTANT;
            }
        }
        for (int reader = 1; reader < count; ++reader)
            for (int i = 0; i < values[reader].operand_count; ++i)
                values[values[reader].operands[i]].of_readers.include(values[reader].own);
    }

    // Roughly, the instructions that one output takes.
    __host__ __device__ constexpr int length() const {
        int sum = 0;
        for (int value = 1; value < count; ++value) sum += length_of(values[value]);
        return sum;
    }

private:
    static __host__ __device__ constexpr int length_of(const Value& value) {
        switch (value.kind) {
            case CONSTANT: return 0;
            // One that varies along several axes, such as a residual, is loaded anew for each run.
            case IN_MEMORY: return value.own.axes & (value.own.axes - 1) ? 6 : 1;
            case GELU_BWD: return 48;
            case ELU_FWD: case ERF: case LOG: case SOFTPLUS_FWD: case SWISH_BWD: case GELU_APPROX_TANH_BWD: return 20;
            case ELU_BWD: case SIGMOID_BWD: case SQRT: case TANH_BWD: case TANH_FWD: case SIN: case TAN: return 12;
            case DIV: case EXP: case GELU_APPROX_TANH_FWD: case GELU_FWD: case RECIPROCAL: case SIGMOID_FWD:
            case SOFTPLUS_BWD: case SWISH_FWD: return 6;
            default: return 1;
        }
    }

    __host__ __device__ constexpr void read(Value& reader, int operand) {
        reader.operands[reader.operand_count++] = operand;
        reader.own.include(values[operand].own);
    }

    __host__ __device__ constexpr int add(Kind kind, int a = -1, int b = -1, int c = -1) {
        values[count].kind = kind;
        const int operands[] = {a, b, c, -1};
        for (int i = 0; operands[i] >= 0; ++i) read(values[count], operands[i]);
        return count++;
    }
};

constexpr Program PROGRAM(CODE);
constexpr int VALUES = PROGRAM.count;

// Each mention of PROGRAM costs NVRTC time in proportion to its size, so there is one for each value.
template <int I> constexpr Value VALUE = PROGRAM.values[I];

// Device code may read a constant number, but not a constant array.
template <int I> constexpr Kind KIND = VALUE<I>.kind;
template <int I, int Place> constexpr int OPERAND = VALUE<I>.operands[Place];
template <int I, int Place> constexpr i64 NUMBER = CODE[VALUE<I>.numbers + Place];

template <int I, Attribute Which>
__device__ __forceinline__ float attribute(float unset) {
    return NUMBER<I, Which> < 0 ? unset : __uint_as_float(unsigned(NUMBER<I, Which>));
}

// These are long, and a tail is repeated for each of a thread's outputs.
__device__ __attribute__((noinline)) inline float sine(float x) { return sinf(x); }
__device__ __attribute__((noinline)) inline float tangent(float x) { return tanf(x); }

// A constant or a step, from the values before it. A backward mode takes the gradient as a, and its input as b.
template <int I>
__device__ __forceinline__ float compute(const float (&values)[VALUES]) {
    constexpr Kind K = KIND<I>;
    [[maybe_unused]] const float a = values[OPERAND<I, 0>], b = values[OPERAND<I, 1>], c = values[OPERAND<I, 2>];
    if constexpr (K == CONSTANT) return __uint_as_float(unsigned(NUMBER<I, 0>));
    else if constexpr (K == PRODUCT_PLUS) return fmaf(a, b, c);
    else if constexpr (K == PRODUCT_FROM) return fmaf(-a, b, c);
    else if constexpr (K == ADD) return a + b;
    else if constexpr (K == SUB) return a - b;
    else if constexpr (K == MUL) return a * b;
    else if constexpr (K == DIV) return quotient(a, b);
    else if constexpr (K == DIV_BY_CONSTANT) return a * (1.0f / b);
    else if constexpr (K == ADD_SQUARE) return fmaf(b, b, a);
    else if constexpr (K == MIN_OP) return smaller(a, b);
    else if constexpr (K == MAX_OP) return larger(a, b);
    else if constexpr (K == CMP_EQ) return a == b;
    else if constexpr (K == CMP_NEQ) return a != b;
    else if constexpr (K == CMP_GE) return a >= b;
    else if constexpr (K == CMP_GT) return a > b;
    else if constexpr (K == CMP_LE) return a <= b;
    else if constexpr (K == CMP_LT) return a < b;
    else if constexpr (K == LOGICAL_AND) return a != 0.0f && b != 0.0f;
    else if constexpr (K == LOGICAL_OR) return a != 0.0f || b != 0.0f;
    else if constexpr (K == LOGICAL_NOT) return a == 0.0f;
    else if constexpr (K == BINARY_SELECT) return c != 0.0f ? a : b;
    else if constexpr (K == IDENTITY) return a;
    else if constexpr (K == NEG) return -a;
    else if constexpr (K == ABS) return fabsf(a);
    else if constexpr (K == CEIL) return ceilf(a);
    else if constexpr (K == FLOOR) return floorf(a);
    else if constexpr (K == RECIPROCAL) return quotient(1.0f, a);
    else if constexpr (K == SQRT) return sqrtf(a);
    else if constexpr (K == RSQRT) return rsqrtf(a);
    else if constexpr (K == EXP) return expf(a);
    else if constexpr (K == LOG) return logf(a);
    else if constexpr (K == SIN) return sine(a);
    else if constexpr (K == TAN) return tangent(a);
    else if constexpr (K == ERF) return erff(a);
    else if constexpr (K == TANH_FWD) return tanhf(a);
    else if constexpr (K == TANH_BWD) return a * (4.0f * sigmoid(2.0f * b) * sigmoid(-2.0f * b));
    else if constexpr (K == SIGMOID_FWD) return sigmoid(a);
    else if constexpr (K == SIGMOID_BWD) return a * (sigmoid(b) * sigmoid(-b));
    else if constexpr (K == GELU_FWD) return gelu(a);
    else if constexpr (K == GELU_BWD)
        return a * fmaf(0.398942280f * b, expf(-0.5f * b * b), erfcf(-0.707106781f * b) / 2);
    else if constexpr (K == GELU_APPROX_TANH_FWD) return a * sigmoid(gelu_logit(a));
    else if constexpr (K == GELU_APPROX_TANH_BWD)
        return a * gated_slope(b, gelu_logit(b), fmaf(0.214064449f * b, b, 1.59576912f));
    else if constexpr (K == SWISH_FWD || K == SWISH_BWD) {
        const float beta = attribute<I, SWISH_BETA>(1.0f);
        return K == SWISH_FWD ? a * sigmoid(beta * a) : a * gated_slope(b, beta * b, beta);
    } else if constexpr (K == SOFTPLUS_FWD || K == SOFTPLUS_BWD) {
        const float beta = attribute<I, SOFTPLUS_BETA>(1.0f);
        return K == SOFTPLUS_FWD ? quotient(softplus(beta * a), beta) : a * sigmoid(beta * b);
    } else if constexpr (K == ELU_FWD || K == ELU_BWD) {
        const float alpha = attribute<I, ELU_ALPHA>(1.0f);
        return K == ELU_FWD ? (a > 0.0f ? a : alpha * expm1f(a)) : b > 0.0f ? a : a * (alpha * expf(b));
    } else {
        static_assert(K == RELU_FWD || K == RELU_BWD, "TAIL is not the `code` of a tail");
        const float lower = attribute<I, LOWER>(0.0f), upper = attribute<I, UPPER>(__uint_as_float(0x7f800000u));
        const float slope = attribute<I, SLOPE>(0.0f);
        if constexpr (K == RELU_BWD) return a * (b <= lower ? slope : b <= upper ? 1.0f : 0.0f);
        else if (slope != 0.0f || !(lower <= upper)) return relu(a, lower, upper, slope);
        else return NUMBER<I, UPPER> < 0 ? larger(a, lower) : smaller(larger(a, lower), upper);
    }
}

}  // namespace ukd::tail
