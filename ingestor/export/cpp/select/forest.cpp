#include "select/forest.h"

// The loader chooses the version that the processor can run.
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__OPTIMIZE__) && !defined(__SANITIZE_THREAD__)
#define UKD_WIDE __attribute__((target_clones("avx2", "default")))
#else
#define UKD_WIDE
#endif

namespace ukd::core {

namespace {

using Block = uint64_t __attribute__((vector_size(8 * Forest::block), aligned(8), may_alias));

template <size_t width>
[[gnu::always_inline]] inline void andBlocks(Span<Scorer::Mask> masks, size_t at, uint64_t* out) {
    Block all[width];
#pragma GCC unroll 8
    for (size_t index = 0; index < width; ++index) all[index] = reinterpret_cast<const Block*>(masks[0] + at)[index];
    for (size_t mask = 1; mask < masks.size(); ++mask) {
#pragma GCC unroll 8
        for (size_t index = 0; index < width; ++index)
            all[index] &= reinterpret_cast<const Block*>(masks[mask] + at)[index];
    }
#pragma GCC unroll 8
    for (size_t index = 0; index < width; ++index) reinterpret_cast<Block*>(out + at)[index] = all[index];
}

UKD_WIDE void andAll(Span<Scorer::Mask> masks, size_t words, uint64_t* result) {
    size_t at = 0;
    for (; at + 8 * Forest::block <= words; at += 8 * Forest::block) andBlocks<8>(masks, at, result);
    for (; at < words; at += Forest::block) andBlocks<1>(masks, at, result);
}

// The first bound that is not below the value. The last is infinite. No branch depends on the value.
const double* boundOf(const double* first, size_t count, double value) {
    for (; count > 1; count -= count / 2) first += first[count / 2 - 1] < value ? count / 2 : 0;
    return first;
}

// GCC widens the result of __builtin_ctzll in a step of its own, which is a quarter of the work of scoring.
UKD_INLINE size_t lowestBit(uint64_t word) {
#ifdef __x86_64__
    asm("rep bsf %0, %0" : "+r"(word) : : "cc");
    return word;
#else
    return __builtin_ctzll(word);
#endif
}

}  // namespace

Scorer::Scorer(const Forest& forest, Arena& arena)
    : forest_(forest), arena_(arena), rows_(arena.allocate<Mask>(forest.starts.size())),
      scratch_(arena.allocate<uint64_t>(lanes * forest.words)) {}

Scorer::Mask Scorer::intersect(Mask mask, Indices features, const double* row, uint64_t* result) {
    size_t count = 0;
    rows_[count++] = mask;
    for (uint32_t feature : features) {
        if (std::isnan(row[feature])) return nullptr;
        const size_t start = forest_.starts[feature], ranges = forest_.starts[feature + 1] - start;
        if (ranges == 1) continue;
        const size_t index = boundOf(forest_.bounds + start, ranges, row[feature]) - forest_.bounds;
        rows_[count++] = forest_.rows + index * forest_.words;
    }
    if (count == 1) return mask;
    andAll({rows_, count}, forest_.words, result);
    return result;
}

Scorer::Mask Scorer::narrowed(Mask mask, Indices features, const double* row) {
    return features.empty() ? mask : intersect(mask, features, row, arena_.allocate<uint64_t>(forest_.words));
}

bool Scorer::add(Mask problem, Mask kernel, Indices features, const double* row, double& result) {
    if (problem != problem_) flush(), problem_ = problem;
    queued_[count_] = features.empty() ? kernel : intersect(kernel, features, row, scratch_ + count_ * forest_.words);
    if (!queued_[count_]) return false;
    results_[count_++] = &result;
    if (count_ == lanes) flush();
    return true;
}

void Scorer::flush() {
    if (!count_) return;
    for (size_t lane = count_; lane < lanes; ++lane) queued_[lane] = queued_[0];
    double sums[lanes] = {};
    const double* leaves = forest_.leaves;
#pragma GCC unroll 4
    for (size_t word = 0; word < forest_.words; ++word, leaves += 64) {
        const uint64_t possible = problem_[word];
#pragma GCC unroll 8
        for (size_t lane = 0; lane < lanes; ++lane) sums[lane] += leaves[lowestBit(possible & queued_[lane][word])];
    }
#pragma GCC unroll 8
    for (size_t lane = 0; lane < lanes; ++lane) {
        if (lane < count_) *results_[lane] = sums[lane] + forest_.base;
    }
    count_ = 0;
}

}  // namespace ukd::core
