// Scoring by leaf masks. The order of the ANDs is free, so what many kernels share is applied once.
#pragma once

#include "select/tables.h"

namespace ukd::core {

// Scores candidates for one problem after another. It holds room for its work, and so is for one thread.
class Scorer {
public:
    // The leaves that are still possible.
    using Mask = const uint64_t*;

    Scorer(const Forest&, Arena&);

    // The mask with some features of a row applied. It is null if one of them is NaN.
    Mask narrowed(Mask, Indices features, const double* row);

    // Queues a candidate, whose score is in `result` after the next `flush`. False if a feature is NaN.
    bool add(Mask problem, Mask kernel, Indices features, const double* row, double& result);
    void flush();

private:
    // Trees are added in order, as training added them, so only several sums at once keep the processor busy.
    static constexpr size_t lanes = 4;
    Mask intersect(Mask, Indices features, const double* row, uint64_t* result);

    const Forest& forest_;
    Arena& arena_;
    Mask* rows_;
    uint64_t* scratch_;  // For a mask in each lane.
    Mask problem_ = nullptr, queued_[lanes];
    double* results_[lanes];
    size_t count_ = 0;
};

}  // namespace ukd::core
