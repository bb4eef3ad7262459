// What follows from a graph once it is read.
#include "select/graph.h"

#include <algorithm>

#include "generated/registry.h"

namespace ukd::core {

namespace {

bool isEmpty(const TensorData& tensor) { return tensor.numel.known && !tensor.numel.value; }

// Axes of size 1 may have any stride, and so may every axis of a tensor with no elements.
bool isDense(const TensorData& tensor, Array order) {
    Int step(1);
    for (size_t place = order.size; place--;) {
        const int64_t axis = order[place];
        if (tensor.dims[axis] == 1) continue;
        if (!step.known || tensor.strides[axis] != step.value) return isEmpty(tensor);
        step = multiply(step, Int(tensor.dims[axis]));
    }
    return true;
}

Array strideOrder(Array strides, Arena& arena) {
    const size_t rank = strides.size;
    int64_t* axes = arena.allocate<int64_t>(rank);
    // Equal strides hide the order, so hipDNN first asks whether the channels look innermost.
    bool isChannelsLast = false;
    if (rank > 2) {
        const auto [low, high] = std::minmax_element(strides.begin() + 2, strides.end());
        isChannelsLast = strides[0] >= *high && strides[1] <= *low && strides[1] < *high;
    }
    for (size_t count = 0; count < rank; ++count) {
        const size_t axis = !isChannelsLast || !count ? count : count + 1 < rank ? count + 1 : 1;
        size_t place = count;
        for (; place && strides[axes[place - 1]] < strides[axis]; --place) axes[place] = axes[place - 1];
        axes[place] = axis;
    }
    return {axes, rank};
}

// Counts may pass 64 bits and still have a ratio. A long double holds every count that is an Int exactly.
using Count = std::optional<long double>;

Int wholeCount(Count count) { return count && std::fabs(*count) < 0x1p63L ? Int(*count) : Int(); }

Count flopsOf(Scope& s, NodeRef node) {
    if (!node->spec->flops) return {};
    Arena arena;
    const void** slots = arena.allocate<const void*>(1 + node->spec->edges.size());
    size_t slot = 0;
    slots[slot++] = node;
    for (const EdgeSpec& edge : node->spec->edges) slots[slot++] = node->on(Edge::keyOf(edge.name));
    Scope own(arena, s.graph, s.device, slots, flopsLetCount);
    const Any count = node->spec->flops(own);
    if (!isKnown(count)) return {};
    return count.kind == Any::whole ? count.number : static_cast<long double>(std::trunc(count.fraction));
}

Count flopsOf(Scope& s, const GraphData* graph) {
    long double total = 0;
    for (const NodeData& node : graph->nodes) {
        const Count count = flopsOf(s, &node);
        if (!count) return {};
        total += *count;
    }
    return total;
}

Count bytesOf(const GraphData* graph) {
    long double total = 0;
    for (const TensorData& tensor : graph->tensors) {
        if (isTrue(tensor.is_virtual)) continue;
        if (!tensor.type->bits) return {};
        if (tensor.numel.known) {
            total += (Wide{tensor.numel.value} * tensor.type->bits + 7) / 8;
        } else {
            total +=
                std::accumulate(tensor.dims.begin(), tensor.dims.end(), tensor.type->bits / 8.0L, std::multiplies());
        }
    }
    return total;
}

}  // namespace

void deriveLayout(TensorData& tensor, Arena& arena) {
    Int numel(1), span(1);
    for (size_t axis = 0; axis < tensor.dims.size; ++axis) {
        if (!tensor.dims[axis]) {
            numel = span = Int(0);
            break;
        }
        numel = multiply(numel, Int(tensor.dims[axis]));
        span = fitted(span.value + Wide{tensor.dims[axis] - 1} * magnitude(tensor.strides[axis]), span.known);
    }
    tensor.numel = numel, tensor.span = span;
    tensor.stride_order = strideOrder(tensor.strides, arena);
    tensor.packed = Bool(isDense(tensor, tensor.stride_order));
}

Bool hasLayout(TensorRef tensor, Array order) {
    if (!areKnown(tensor, order)) return {};
    uint64_t seen = 0;
    for (const uint64_t axis : order) {
        if (axis >= tensor->dims.size || seen >> axis & 1) return Bool(false);
        seen |= uint64_t{1} << axis;
    }
    return Bool(order.size == tensor->dims.size && isDense(*tensor, order));
}

Bool may_overlap_itself(Scope&, TensorRef tensor) {
    if (!isKnown(tensor)) return {};
    const size_t rank = tensor->dims.size;
    std::array<int64_t, 2> axes[limits::rank];
    for (size_t axis = 0; axis < rank; ++axis) axes[axis] = {tensor->strides[axis], tensor->dims[axis]};
    std::sort(axes, axes + rank);
    Wide span = 1;
    for (const auto& [stride, size] : Span(&axes[0], rank)) {
        if (size > 1 && stride < span) return Bool(true);
        span += Wide{size - 1} * stride;
    }
    return Bool(false);
}

Int nodeFlops(Scope& s, NodeRef node) { return wholeCount(flopsOf(s, node)); }
Int flops(Scope& s, const GraphData* graph) { return wholeCount(flopsOf(s, graph)); }
Int logical_bytes(Scope&, const GraphData* graph) { return wholeCount(bytesOf(graph)); }

Float arithmetic_intensity(Scope& s, const GraphData* graph) {
    const Count work = flopsOf(s, graph), bytes = bytesOf(graph);
    if (!work || !bytes || !*bytes) return {};
    const Float ratio = divide(wholeCount(work), wholeCount(bytes));
    return ratio.known ? ratio : Float(*work / *bytes);
}

TensorRef tensorWithUid(const GraphData* graph, Int uid) {
    const auto precedes = [](TensorRef tensor, int64_t uid) { return tensor->uid.value < uid; };
    const TensorRef* found = std::lower_bound(graph->byUid.begin(), graph->byUid.end(), uid.value, precedes);
    return found != graph->byUid.end() && isTrue(equal((*found)->uid, uid)) ? *found : &noTensor;
}

static Tensor described(TensorRef t) {
    return {t->uid.value, t->name, t->dtype->text, {t->dims.items, t->dims.size}, {t->strides.items, t->strides.size},
            t->element_bytes.value, t->alignment.value, isTrue(t->is_runtime_pass_by_value)};
}

}  // namespace ukd::core

namespace ukd {

Graph::Graph(const void* bytes, size_t size) : impl(new Impl(bytes, size)) {}
Graph::Graph(Graph&&) noexcept = default;
Graph::~Graph() = default;

std::vector<Tensor> Graph::inputs() const {
    using namespace core;
    const GraphData& graph = impl->data;
    std::vector<char> isUsed(graph.tensors.size());
    for (const NodeData& node : graph.nodes) {
        for (const Edge& edge : node.edges) {
            for (TensorRef tensor : {edge.tensor, tensorWithUid(&graph, edge.tensor->ragged_offset_tensor_uid)}) {
                if (isKnown(tensor)) isUsed[tensor - graph.tensors.data()] = true;
            }
        }
    }
    std::vector<Tensor> inputs;
    for (TensorRef tensor : graph.byUid) {
        const bool isConstant = isKnown(tensor->value) && !isTrue(tensor->is_runtime_pass_by_value);
        if (isUsed[tensor - graph.tensors.data()] && !isTrue(tensor->is_virtual) && !tensor->producer && !isConstant) {
            inputs.push_back(described(tensor));
        }
    }
    return inputs;
}

std::vector<Tensor> Graph::outputs() const {
    std::vector<Tensor> outputs;
    for (int64_t uid : impl->data.output_uids) {
        outputs.push_back(core::described(core::tensorWithUid(&impl->data, core::Int(uid))));
    }
    return outputs;
}

}  // namespace ukd
