// Graphs and devices as expressions read them. A field has the name that it has in descriptors.
#pragma once

#include "select/core.h"

namespace ukd::core {

// The registry of ops, which generated/registry.cpp fills in.

// A field of a FlatBuffer table. `code` is the Python `struct` format of the number, or of a vector's element.
struct WireField {
    uint16_t slot;
    uint8_t bytes;
    char code;
    int64_t absent = 0;
};

struct EdgeSpec {
    uint16_t name, slot;
    bool isOutput, isOptional, isVector;
    // These are for references by position: the edge's place in hipDNN's order, and how it bears on counting work.
    uint16_t rank;
    bool decidesWork, isUnsettled, isCounted;
};

struct AttributeSpec {
    enum Kind { number, choice, text, ints, opaque };
    Kind kind;
    WireField field;
    Any absent;
    Span<Text> choices;
};

struct Op {
    Text opcode;
    Span<WireField> fields;
    Span<EdgeSpec> edges;
    Span<AttributeSpec> attributes;
    // For each attribute that any op has, one more than its index here, or 0.
    const uint8_t* places;
    // Its scope has the node, and then a tensor for each of `edges`.
    Any (*flops)(Scope&);
    // Two edges may change places while `commutes` is true.
    bool (*commutes)(NodeRef);
    uint16_t left, right;
    bool isProduct, isAttention;
};

struct DataType {
    Text name;
    int bits;
    bool isFloat;
};

struct ValueArm {
    Text name;
    char code;
};

extern const Span<Op> ops;  // By tag. The first stands for any op that is not known.
extern const Span<DataType> dataTypes;
extern const Span<ValueArm> valueArms;
extern const size_t flopsLetCount;

// What a graph's bytes are read into

struct TensorData {
    Array dims, strides;
    Text dtype = nullptr;
    Bool packed, is_virtual, is_runtime_pass_by_value, ragged;
    Int uid, numel, span, element_bytes, alignment, ragged_offset_tensor_uid, ragged_offset_multiplier;
    Array stride_order;
    Text value_type = nullptr;
    Any value;
    Float value_f32;

    std::string_view name;
    const DataType* type = nullptr;
    NodeRef producer = nullptr;
    uint64_t nodeBits = 0;  // A bit for each node that has it on an edge, if the graph is small enough to be searched.
};

struct Edge {
    // The edge's name, and its index in a vector.
    static constexpr uint64_t keyOf(uint64_t name, uint64_t index = 0) { return name << 32 | index; }
    uint64_t key;
    const EdgeSpec* spec;
    TensorRef tensor;
};

struct NodeData {
    Span<Edge> inputs() const { return {edges.data(), inputCount}; }
    Span<Edge> outputs() const { return {edges.data() + inputCount, edges.size() - inputCount}; }
    TensorRef on(uint64_t key) const {
        for (const Edge& edge : edges) {
            if (edge.key == key) return edge.tensor;
        }
        return &noTensor;
    }
    template <class T> UKD_INLINE T attribute(size_t name) const { return as<T>(attributes[places[name]]); }

    const uint8_t* places;
    const Any* attributes;  // The first is unknown.
    Text op = nullptr, compute_data_type = nullptr;
    const Op* spec = nullptr;
    Span<Edge> edges = {};
    size_t inputCount = 0;
};

struct GraphData {
    Int node_count;
    Bool is_override_shape_enabled;
    Array version_floor, output_uids;
    TensorRef empty_by_value_tensor = &noTensor;

    Span<NodeData> nodes;
    Span<TensorData> tensors;
    Span<TensorRef> byUid;
    std::optional<int64_t> preferredEngine;
    bool writesNothing = true;
    uint64_t opBits = 0;
};

// The tail of a graph. It is bound as a node is, and names its steps by their places among the graph's nodes.
struct TailData : NodeData {
    Int step_count, side_count, side_bytes, side_span;
    TensorRef start = &noTensor, result = &noTensor;
    Span<uint8_t> order = {};
    Span<TensorRef> passed = {};  // The side inputs, less the constants.
};

// What a step may be: a pointwise operation, or another op. Its record in a tail's code starts with `number`.
struct StepSpec {
    Text kind;
    int64_t number;
    Span<uint64_t> edges;
    bool isTest;
};
extern const Span<StepSpec> stepSpecs;
extern const Span<Text> sideTypes;  // The floats, and then BOOLEAN.
extern const Span<uint16_t> stepAttributes;

// The nodes that have these bits as the tail that follows `start`, or null if they are none.
const TailData* readTail(const GraphData&, TensorRef start, uint64_t nodes, Arena&);
const TailData* tailOf(NodeRef);
Array code(Scope&, NodeRef tail);

inline uint64_t bitOf(const Op* op) { return uint64_t{1} << (op - ops.data()); }

// Throws Error unless the bytes are a sound graph.
void readGraph(const void* bytes, size_t size, Arena&, GraphData&);

// Fills in the fields that follow from a tensor's dims and strides.
void deriveLayout(TensorData&, Arena&);

Bool hasLayout(TensorRef, Array order);
Bool may_overlap_itself(Scope&, TensorRef);
Int flops(Scope&, const GraphData*);
Int logical_bytes(Scope&, const GraphData*);
Float arithmetic_intensity(Scope&, const GraphData*);
Int nodeFlops(Scope&, NodeRef);
TensorRef tensorWithUid(const GraphData*, Int uid);
inline const GraphData* tensors(Scope&, const GraphData* graph) { return graph; }
inline TensorRef at(const GraphData* tensors, Int uid) { return tensorWithUid(tensors, uid); }

// References by position, such as $graph.nodes[0].q. What hipDNN would not give is unknown.
NodeRef nodeAt(Scope&, uint64_t index);
TensorRef tensorAt(Scope&, uint64_t index);
Int tensorCount(Scope&);
Bool isDataDependent(NodeRef);
Int countedFlops(Scope&, NodeRef);
Int flopsOfOp(Scope&, size_t tag);

}  // namespace ukd::core

struct ukd::Graph::Impl {
    Impl(const void* bytes, size_t size) { core::readGraph(bytes, size, arena, data); }
    core::GraphData data;
    core::Arena arena;
};
