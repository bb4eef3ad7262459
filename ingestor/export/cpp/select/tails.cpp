// Reads a tail, and writes the numbers that describe it to a kernel, as umd/matching/tails.py does.
#include <algorithm>

#include "generated/registry.h"
#include "select/core.h"

namespace ukd::core {

namespace {

const StepSpec* specOf(const NodeData& node) {
    const Text operation = node.attribute<Text>(a_operation), kind = operation ? operation : node.op;
    for (const StepSpec& spec : stepSpecs) {
        if (spec.kind == kind) return &spec;
    }
    return nullptr;
}

int64_t typeNumber(Text type) { return std::find(sideTypes.begin(), sideTypes.end(), type) - sideTypes.begin(); }
bool isFloatType(Text type) { return size_t(typeNumber(type)) < sideTypes.size() - 1; }
bool isSideType(Text type) { return size_t(typeNumber(type)) < sideTypes.size(); }
bool isPointwise(const NodeData& node) { return node.places[a_operation]; }
bool isByChannel(const NodeData& node, uint64_t edge) {
    return !isPointwise(node) && edge != Edge::keyOf(e_x) && edge != Edge::keyOf(e_epsilon);
}
bool isConstant(TensorRef side) { return isKnown(side->value) && !isTrue(side->is_runtime_pass_by_value); }

bool fitsStep(const NodeData& node, uint64_t edge, Array dims, Array full, bool isValue) {
    const auto areOnes = [&](int64_t from) {
        return std::count(dims.begin() + from, dims.end(), 1) == dims.size - from;
    };
    if (isByChannel(node, edge)) {
        if (full.size < 2 || dims.size < 2 || (isValue && dims.size != full.size)) return false;
        return dims[0] == 1 && dims[1] == full[1] && areOnes(2);
    }
    if (!isPointwise(node)) return edge == Edge::keyOf(e_x) ? isTrue(equal(dims, full)) : areOnes(0);
    const auto fits = [](int64_t size, int64_t whole) { return size == 1 || size == whole; };
    return dims.size <= full.size && std::equal(dims.begin(), dims.end(), full.end() - dims.size, fits);
}

bool isSoundSide(TensorRef side) {
    if (side->producer) return false;
    if (isConstant(side)) return side->value_f32.known;
    if (isTrue(side->is_virtual)) return false;
    if (isTrue(side->is_runtime_pass_by_value)) return true;
    return isSideType(side->dtype) && !isTrue(side->ragged) && !(leastOf(side->strides).value < 0);
}

// Whether the result has the dims that the operands broadcast to. They are known to broadcast.
bool isBroadcast(const NodeData& node, Array result) {
    size_t rank = 0;
    for (const Edge& edge : node.inputs()) rank = std::max<size_t>(rank, edge.tensor->dims.size);
    for (size_t back = 1; back <= rank && rank == result.size; ++back) {
        int64_t size = 1;
        for (const Edge& edge : node.inputs()) {
            if (const Array dims = edge.tensor->dims; size == 1 && back <= dims.size) size = dims[dims.size - back];
        }
        if (size != result[rank - back]) return false;
    }
    return rank == result.size;
}

int64_t floatBits(Float value) {
    const float narrow = value.value;
    uint32_t bits = 0x7FC00000;
    if (narrow == narrow) std::memcpy(&bits, &narrow, sizeof bits);
    return value.known ? int64_t{bits} : -1;
}

}  // namespace

const TailData* readTail(const GraphData& graph, TensorRef start, uint64_t nodes, Arena& arena) {
    const size_t count = __builtin_popcountll(nodes);
    if (count > limits::tailSteps) return nullptr;
    const auto producerBit = [&](TensorRef x) {
        return x->producer ? uint64_t{1} << (x->producer - graph.nodes.data()) : 0;
    };
    uint8_t* order = arena.allocate<uint8_t>(count);
    TensorRef *passed = arena.allocate<TensorRef>(count * limits::stepOperands), result = start;
    size_t steps = 0, sides = 0;
    Int bytes(0), span(0);
    uint64_t pending = nodes, unread = 0;
    bool readsStart = !count;
    while (pending) {
        const auto waits = [&](const Edge& edge) { return producerBit(edge.tensor) & pending; };
        uint64_t left = pending;
        const auto first = [&]() -> const NodeData& { return graph.nodes[__builtin_ctzll(left)]; };
        while (std::any_of(first().inputs().begin(), first().inputs().end(), waits)) left &= left - 1;
        const NodeData& node = first();
        const StepSpec* spec = specOf(node);
        if (!spec || node.inputCount != spec->edges.size() || !isFloatType(node.compute_data_type)) return nullptr;
        for (uint64_t edge : spec->edges) {
            const TensorRef operand = node.on(edge);
            const bool isValue = operand == start || producerBit(operand) & nodes;
            if (!isKnown(operand) || !fitsStep(node, edge, operand->dims, start->dims, isValue)) return nullptr;
            readsStart |= operand == start, unread &= ~producerBit(operand);
            if (!isValue && !isSoundSide(operand)) return nullptr;
            if (isValue || isConstant(operand)) continue;
            passed[sides++] = operand;
            if (isTrue(operand->is_runtime_pass_by_value)) continue;
            bytes = add(bytes, multiply(operand->numel, operand->element_bytes)), span = greatest(span, operand->span);
        }
        order[steps++] = __builtin_ctzll(left), pending ^= left & -left;
        result = node.outputs()[0].tensor;
        if (isPointwise(node) ? !isBroadcast(node, result->dims) : !isTrue(equal(result->dims, start->dims)))
            return nullptr;
        const bool staysFloat = spec->isTest ? isSideType(result->dtype) : isFloatType(result->dtype);
        if (pending && !(staysFloat && isTrue(result->is_virtual))) return nullptr;
        if (pending) unread |= left & -left;
    }
    if (unread || !readsStart) return nullptr;
    return arena.keep(
        TailData{noNode, Int(steps), Int(sides), bytes, span, start, result, {order, steps}, {passed, sides}});
}

const TailData* tailOf(NodeRef node) {
    static const TailData absent{noNode, {}, {}, {}, {}};
    return isKnown(node) ? static_cast<const TailData*>(node) : &absent;
}

Array code(Scope& s, NodeRef bound) {
    if (!isKnown(bound)) return {};
    const TailData& tail = *tailOf(bound);
    const int64_t rank = tail.start->dims.size;
    std::vector<int64_t> numbers{rank}, operands;
    // The tensor of each record, or null for a side input, which has a record each time that it is read.
    std::vector<TensorRef> values{tail.start};
    for (uint8_t index : tail.order) {
        const NodeData& node = s.graph->nodes[index];
        const StepSpec& spec = *specOf(node);
        operands.clear();
        for (uint64_t edge : spec.edges) {
            const TensorRef x = node.on(edge);
            operands.push_back(std::find(values.begin(), values.end(), x) - values.begin());
            if (size_t(operands.back()) < values.size()) continue;
            values.push_back(nullptr);
            if (isTrue(x->is_runtime_pass_by_value)) {
                numbers.insert(numbers.end(), {records::byValue, 0});
            } else if (isConstant(x)) {
                numbers.insert(numbers.end(), {records::constant, 1, floatBits(x->value_f32)});
            } else {
                const int64_t alignment = std::gcd(x->alignment.value, 16);
                numbers.insert(numbers.end(), {records::inMemory, 2 + rank, typeNumber(x->dtype), alignment});
                const int64_t first = isByChannel(node, edge) ? 0 : x->dims.size - rank;
                for (int64_t axis = first; axis < first + rank; ++axis)
                    numbers.push_back(axis >= 0 && axis < x->dims.size && x->dims[axis] != 1 ? x->strides[axis] : 0);
            }
        }
        if (isPointwise(node)) {
            for (uint16_t name : stepAttributes) operands.push_back(floatBits(node.attribute<Float>(name)));
        }
        numbers.insert(numbers.end(), {spec.number, int64_t(operands.size())});
        numbers.insert(numbers.end(), operands.begin(), operands.end());
        values.push_back(node.outputs()[0].tensor);
    }
    return {s.arena->copy(numbers.data(), numbers.size()), numbers.size()};
}

}  // namespace ukd::core
