// A tail: the elementwise steps that follow a kernel's own work, with their side inputs.
//
// The kernel takes a `ukd::Tail` by value. For one output, `tail(value, row, column)` gives the result, with a
// coordinate for each axis. A faster kernel works on runs of N outputs, in phases:
//
//     using Steps = ukd::TailSteps<1>;                           // Values that vary only along axis 1 are shared.
//     const auto fetched = Steps::fetch_shared<N>(tail, where);  // Only loads, so it may come before the main loop.
//     const auto sides = Steps::fetch<N>(tail, where);           // Only loads, of all the other side inputs.
//     const auto shared = Steps::prepare(fetched);               // Arithmetic that serves any number of runs.
//     values = Steps::apply(shared, sides, values);
//
// `where` reads a run from a side input. `ukd::run_at<Axis>(row, column)` is one, and a kernel may write its own.
#pragma once
#include "tail_program.h"

#define UKD_TAIL_INLINE __device__ __forceinline__

namespace ukd {
namespace tail {

template <i64 Number> struct Typed { using Type = FLOAT; };
template <> struct Typed<1> { using Type = HALF; };
template <> struct Typed<2> { using Type = BFLOAT16; };
template <> struct Typed<3> { using Type = BOOLEAN; };

// A side input in memory, as a reader of runs sees it. A stride is 0 where it is broadcast.
template <int I>
struct Side : Typed<NUMBER<I, 0>> {
    static constexpr i64 alignment = NUMBER<I, 1>;
    template <int Axis> static constexpr i64 stride = Axis < RANK ? NUMBER<I, Axis < RANK ? 2 + Axis : 0> : 0;
};

template <int I> constexpr int SLOT = VALUE<I>.slot;
template <int I, int Axis> constexpr bool IS_SHARED = VALUE<I>.own.is_only_along(Axis);
// Whether a value is shared, and something that is not reads it.
template <int I, int Axis>
constexpr bool IS_PREPARED = IS_SHARED<I, Axis> && !VALUE<I>.of_readers.is_only_along(Axis) && KIND<I> != CONSTANT;

enum Phase { SHARED_SIDES, OTHER_SIDES, PREPARED };

template <int I, int Axis, Phase P>
constexpr bool IS_HELD = P == PREPARED ? IS_PREPARED<I, Axis>
                                       : (KIND<I> == IN_MEMORY || KIND<I> == BY_VALUE) &&
                                             IS_SHARED<I, Axis> == (P == SHARED_SIDES);

template <int... I> struct Numbers {};
// The numbers from 1 to Last.
template <int Last, int... I> struct Count : Count<Last - 1, Last, I...> {};
template <int... I> struct Count<0, I...> { using Type = Numbers<I...>; };

// One value for a run. A side input stays in its own type until it is used, so that nothing waits for its load.
template <int I, int N, bool AsStored>
struct Held {
    Pack<float, N> run;
};
template <int I, int N>
struct Held<I, N, true> {
    Pack<typename Side<I>::Type, N> run;
};

// One flat list of bases. Through a chain of them, NVRTC's time doubles with each value.
template <int Axis, Phase P, int N, int I, bool IsHeld, class... Bases>
struct Gathered {
    using Type = typename Gathered<Axis, P, N, I - 1, IS_HELD<I - 1, Axis, P>, Bases...>::Type;
};
template <int Axis, Phase P, int N, int I, class... Bases>
struct Gathered<Axis, P, N, I, true, Bases...> {
    using Own = Held<I, N, P != PREPARED && KIND<I> == IN_MEMORY>;
    using Type = typename Gathered<Axis, P, N, I, false, Own, Bases...>::Type;
};
template <int Axis, Phase P, int N, class... Bases>
struct Gathered<Axis, P, N, 0, false, Bases...> {
    struct Type : Bases... {};
};

// What one phase gives: a run of each value that it holds.
template <int Axis, Phase P, int N>
struct Runs : Gathered<Axis, P, N, VALUES, false>::Type {};

template <int I, int N, bool AsStored>
UKD_TAIL_INLINE auto& run_of(Held<I, N, AsStored>& held) {
    return held.run;
}

template <int I, int N, bool AsStored>
UKD_TAIL_INLINE float element(const Held<I, N, AsStored>& held, int i) {
    return to_float(held.run[i % N]);
}

// N elements that are `step` apart, in accesses of Width.
template <int N, int Width, class T>
UKD_TAIL_INLINE Pack<T, N> gather(const T* first, i64 step) {
    Pack<Pack<T, Width>, N / Width> parts;
#pragma unroll
    for (int i = 0; i < N / Width; ++i) parts[i] = *reinterpret_cast<const Pack<T, Width>*>(first + i * Width * step);
    return __builtin_bit_cast(Pack<T, N>, parts);
}

// A kernel repeats each phase for each of a thread's runs, and a compiler's time grows faster than the code. So a long
// tail's phases are compiled once, and called. Their values then pass through the stack.
constexpr bool IS_LONG = PROGRAM.length() > 56;

template <class Work>
__device__ __attribute__((noinline)) void call(Work work) {
    work();
}

template <class Work>
UKD_TAIL_INLINE void phase(Work work) {
    if constexpr (IS_LONG) call(work);
    else work();
}

template <int Along>
struct RunAt {
    i64 coordinates[RANK ? RANK : 1];

    template <class Side, int N>
    UKD_TAIL_INLINE auto read(const typename Side::Type* __restrict__ side) const {
        constexpr i64 STEP = Side::template stride<Along>, BYTES = sizeof *side;
        constexpr i64 BITS = STEP == 1 ? N | (Side::alignment + BYTES - 1) / BYTES | other_strides<Side>() : 1;
        return gather<N, int(BITS & -BITS)>(side + offset<Side>(), STEP);
    }

private:
    template <class Side, int Axis = 0>
    static __host__ __device__ constexpr i64 other_strides() {
        if constexpr (Axis == RANK) return 0;
        else return (Axis == Along ? 0 : Side::template stride<Axis>) | other_strides<Side, Axis + 1>();
    }

    template <class Side, int Axis = 0>
    UKD_TAIL_INLINE i64 offset() const {
        if constexpr (Axis == RANK) return 0;
        else return coordinates[Axis] * Side::template stride<Axis> + offset<Side, Axis + 1>();
    }
};

}  // namespace tail

// The run that starts at these coordinates and goes along an axis. Its length must divide its coordinate on that axis.
template <int Along, class... Coordinates>
UKD_TAIL_INLINE tail::RunAt<Along> run_at(Coordinates... coordinates) {
    static_assert(sizeof...(coordinates) == tail::RANK, "give a coordinate for each axis of the tail's operand");
    return {{i64(coordinates)...}};
}

// The kernel's argument. A slot has an address, or in its low bytes a float that is passed by value.
struct Tail {
    const void* slots[tail::PROGRAM.slots ? tail::PROGRAM.slots : 1];

    template <class... Coordinates>
    UKD_TAIL_INLINE float operator()(float value, Coordinates... coordinates) const;
};

// The phases, for a kernel that shares the values which vary only along Axis, or not at all.
template <int Axis, class Values = typename tail::Count<tail::VALUES - 1>::Type>
struct TailSteps;

// I numbers the values after the start. Functions that each called the next would take quadratic time to inline.
template <int Axis, int... I>
struct TailSteps<Axis, tail::Numbers<I...>> {
    template <int N> using FetchedShared = tail::Runs<Axis, tail::SHARED_SIDES, N>;
    template <int N> using Shared = tail::Runs<Axis, tail::PREPARED, N>;
    template <int N> using Sides = tail::Runs<Axis, tail::OTHER_SIDES, N>;

    // The run goes along Axis.
    template <int N, class Where>
    static UKD_TAIL_INLINE FetchedShared<N> fetch_shared(const Tail& tail, const Where& where) {
        FetchedShared<N> fetched;
        tail::phase([&] { (load<I>(fetched, tail, where), ...); });
        return fetched;
    }

    template <int N, class Where>
    static UKD_TAIL_INLINE Sides<N> fetch(const Tail& tail, const Where& where) {
        Sides<N> sides;
        tail::phase([&] { (load<I>(sides, tail, where), ...); });
        return sides;
    }

    template <int N>
    static UKD_TAIL_INLINE Shared<N> prepare(const FetchedShared<N>& fetched) {
        Shared<N> shared;
        tail::phase([&] {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                float values[tail::VALUES] = {};
                (prepare_one<I>(shared, values, fetched, i), ...);
            }
        });
        return shared;
    }

    // A run along any other axis takes the Shared<1> of its position.
    template <int M, int N>
    static UKD_TAIL_INLINE Pack<float, N> apply(const Shared<M>& shared, const Sides<N>& sides, Pack<float, N> run) {
        static_assert(M == N || M == 1);
        tail::phase([&] {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                float values[tail::VALUES] = {run[i]};
                (apply_one<I>(values, shared, sides, i), ...);
                run[i] = values[tail::VALUES - 1];
            }
        });
        return run;
    }

    // The bytes that Sides holds for each output.
    static __host__ __device__ constexpr int side_bytes() {
        return (0 + ... + (tail::IS_HELD<I, Axis, tail::OTHER_SIDES> ? sizeof(typename tail::Side<I>::Type) : 0));
    }

private:
    template <int V, tail::Phase P, int N, class Where>
    static UKD_TAIL_INLINE void load(tail::Runs<Axis, P, N>& runs, const Tail& from, const Where& where) {
        if constexpr (tail::IS_HELD<V, Axis, P>) {
            auto& run = tail::run_of<V>(runs);
            const void* slot = from.slots[tail::SLOT<V>];
            if constexpr (tail::KIND<V> == tail::IN_MEMORY) {
                using Side = tail::Side<V>;
                run = where.template read<Side, N>(static_cast<const typename Side::Type*>(slot));
            } else {
#pragma unroll
                for (int i = 0; i < N; ++i) run[i] = __uint_as_float(unsigned(reinterpret_cast<i64>(slot)));
            }
        }
    }

    template <int V, int N>
    static UKD_TAIL_INLINE void prepare_one(Shared<N>& shared, float (&values)[tail::VALUES],
                                            const FetchedShared<N>& fetched, int i) {
        if constexpr (tail::IS_HELD<V, Axis, tail::SHARED_SIDES>) values[V] = tail::element<V>(fetched, i);
        else if constexpr (tail::IS_SHARED<V, Axis>) values[V] = tail::compute<V>(values);
        if constexpr (tail::IS_PREPARED<V, Axis>) tail::run_of<V>(shared)[i] = values[V];
    }

    template <int V, int M, int N>
    static UKD_TAIL_INLINE void apply_one(float (&values)[tail::VALUES], const Shared<M>& shared, const Sides<N>& sides,
                                          int i) {
        if constexpr (tail::IS_PREPARED<V, Axis>) values[V] = tail::element<V>(shared, i);
        else if constexpr (tail::IS_HELD<V, Axis, tail::OTHER_SIDES>) values[V] = tail::element<V>(sides, i);
        else if constexpr (!tail::IS_SHARED<V, Axis> || tail::KIND<V> == tail::CONSTANT)
            values[V] = tail::compute<V>(values);
    }
};

template <class... Coordinates>
UKD_TAIL_INLINE float Tail::operator()(float value, Coordinates... coordinates) const {
    using Steps = TailSteps<0>;
    const auto where = run_at<0>(coordinates...);
    const auto shared = Steps::prepare(Steps::fetch_shared<1>(*this, where));
    return Steps::apply(shared, Steps::fetch<1>(*this, where), Pack<float, 1>{value})[0];
}

}  // namespace ukd
