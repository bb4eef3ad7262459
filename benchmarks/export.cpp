// What export.py times. Each function does its work `count` times, and gives a result to check.
#include "select/forest.h"
#include "select/selection.h"

using namespace ukd;
using namespace ukd::core;

namespace by_hand {

// A graph as a provider would hold it once it is bound, with enums as numbers and `packed` worked out.
enum Type : int8_t { FLOAT = 1, HALF, BFLOAT16 };
enum Mode : int8_t { CROSS_CORRELATION = 2, ADD = 2, RELU_FWD = 34 };
struct Tensor {
    std::vector<int64_t> dims, strides;
    Type type;
    bool isVirtual, isPacked;
};
struct Node {
    Mode mode;
    Type compute;
    std::vector<int64_t> stride, dilation;
};
struct Fused {
    size_t nodeCount;
    const Node *conv, *add, *relu;
    const Tensor *x, *w, *acc, *bias, *sum, *y;
};

// It guards its indices, its divisor and its product, as it must to give the same verdicts.
bool rule(const Fused& layer, int64_t tileK) {
    const Tensor &x = *layer.x, &w = *layer.w, &y = *layer.y, *bias = layer.bias;
    const Node& conv = *layer.conv;
    int64_t extent;
    return layer.nodeCount == 3 && conv.mode == CROSS_CORRELATION && conv.compute == FLOAT && layer.add->mode == ADD &&
           layer.relu->mode == RELU_FWD && layer.acc->isVirtual && layer.sum->isVirtual && !y.isVirtual &&
           x.dims.size() == 4 && (x.type == HALF || x.type == BFLOAT16) && w.type == x.type && y.type == x.type &&
           bias && (bias->type == FLOAT || bias->type == x.type) && x.isPacked && w.isPacked && y.isPacked &&
           x.strides[1] == 1 && w.dims.size() > 2 && w.dims[1] == x.dims[1] && bias->dims.size() > 1 &&
           y.dims.size() > 1 && bias->dims[1] == y.dims[1] && 1 <= w.dims[2] && w.dims[2] <= 7 &&
           !conv.stride.empty() && conv.stride[0] <= 2 && !conv.dilation.empty() && conv.dilation[0] == 1 &&
           !__builtin_mul_overflow(x.dims[0], x.strides[0], &extent) && extent < int64_t{1} << 31 &&
           x.dims[1] % 8 == 0 && tileK > 0 && y.dims[1] % tileK == 0;
}

}  // namespace by_hand

#pragma GCC visibility push(default)
extern "C" {

double ruleByHand(long count) {
    using namespace by_hand;
    const Node conv{CROSS_CORRELATION, FLOAT, {1, 1}, {1, 1}}, add{ADD, FLOAT}, relu{RELU_FWD, FLOAT};
    const by_hand::Tensor x{{32, 64, 56, 56}, {200704, 1, 3584, 64}, HALF, false, true}, y = x,
        w{{64, 64, 3, 3}, {576, 1, 192, 64}, HALF, false, true}, bias{{1, 64, 1, 1}, {64, 1, 1, 1}, HALF, false, true},
        acc{x.dims, x.strides, FLOAT, true, true}, sum = acc;
    const Fused layer{3, &conv, &add, &relu, &x, &w, &acc, &bias, &sum, &y};
    // Neither rule can be inlined into its loop.
    bool (*volatile holds)(const Fused&, int64_t) = rule;
    long accepted = 0;
    for (long left = count; left--;) accepted += holds(layer, 32);
    return accepted == count;
}

double exportedRule(long count, const char* bytes, size_t size) {
    const Graph graph(bytes, size);
    const Target target = Target::named("gfx942");
    const Engine::Impl& engine = *engines()[0].impl;
    Arena arena;
    const Query query{engine, graph.impl->data, *target.impl, *engine.profiles[target.impl->archClass], {}, {}};
    const Offer offer = findOffers(query, arena, false)[0];
    chooseKernel(*offer.scope, engine, 0);
    const Test ofGraph = offer.pack->matchers[0], ofKernel = offer.pack->criteria[0].holds;
    long accepted = 0;
    for (long left = count; left--;) accepted += ofGraph(*offer.scope) && ofKernel(*offer.scope);
    return accepted == count;
}

double selectFromBytes(long count, const char* bytes, size_t size) {
    static const Target target = Target::named("sm_90");
    double score = 0;
    while (count--) {
        const Graph graph(bytes, size);
        score = *select(graph, target)[0].best()->score;
    }
    return score;
}

// `rows` has a row of features for each candidate of each problem. The first `ofProblem` features are the problem's,
// and those from `firstMixed` on are of both.
double rankCatalogs(long count, long words, long features, const uint32_t* starts, const double* bounds,
                    const uint64_t* masks, const uint64_t* allLeaves, const double* leaves, const uint64_t* kernels,
                    long ofProblem, long firstMixed, long problems, long candidates, const double* rows,
                    double* scores) {
    const Forest forest{size_t(words), 0, {starts, size_t(features + 1)}, bounds, masks, allLeaves, leaves};
    std::vector<uint32_t> every(features);
    std::iota(every.begin(), every.end(), 0);
    const Indices own(every.data(), ofProblem), mixed(every.data() + firstMixed, features - firstMixed);
    while (count--) {
        for (long first = 0; first < problems * candidates; first += candidates) {
            Arena arena;
            Scorer scorer(forest, arena);
            const Scorer::Mask problem = scorer.narrowed(allLeaves, own, rows + first * features);
            for (long index = 0; index < candidates; ++index) {
                scorer.add(problem, kernels + index * words, mixed, rows + (first + index) * features,
                           scores[first + index]);
            }
            scorer.flush();
        }
    }
    return scores[0];
}
}
#pragma GCC visibility pop
