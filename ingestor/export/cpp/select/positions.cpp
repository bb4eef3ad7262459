// The parts of a graph under the names by which hipDNN's heuristics read them.
#include <algorithm>

#include "generated/registry.h"
#include "generated/words.h"
#include "select/graph.h"

namespace ukd::core {

namespace {

template <class Test> bool anyEdge(NodeRef node, Test test) {
    return std::any_of(node->edges.begin(), node->edges.end(), test);
}
bool isOpKnown(NodeRef node) { return node->spec && node->spec != ops.data(); }
bool isRagged(NodeRef node) { return anyEdge(node, [](const Edge& edge) { return isTrue(edge.tensor->ragged); }); }
bool isUnsettled(NodeRef node) { return anyEdge(node, [](const Edge& edge) { return edge.spec->isUnsettled; }); }

// Every tensor once, in the order in which hipDNN lists them, if that order is known.
std::optional<std::vector<TensorRef>> listedTensors(const GraphData& graph) {
    std::vector<TensorRef> listed;
    std::vector<char> isListed(graph.tensors.size());
    for (const NodeData& node : graph.nodes) {
        if (!isOpKnown(&node) || isRagged(&node) || isUnsettled(&node)) return {};
        for (size_t rank = 0; rank < node.spec->edges.size(); ++rank) {
            for (const Edge& edge : node.edges) {
                if (edge.spec->rank == rank && !std::exchange(isListed[edge.tensor - graph.tensors.data()], true)) {
                    listed.push_back(edge.tensor);
                }
            }
        }
    }
    return listed;
}

bool isPlainAttention(NodeRef node) {
    const auto on = [&](uint16_t name) { return node->on(Edge::keyOf(name)); };
    for (uint16_t name : {e_q, e_k, e_v, e_o}) {
        if (on(name)->dims.size != 4 || !on(name)->type->isFloat) return false;
    }
    const auto isSet = [&](size_t name) { return isTrue(node->attribute<Bool>(name)); };
    const Int left = node->attribute<Int>(a_left_bound), right = node->attribute<Int>(a_right_bound);
    const Text alignment = node->attribute<Text>(a_diagonal_alignment);
    const bool isCausal = isSet(a_causal_mask) || isTrue(equal(right, Int(0)));
    const bool isBottomRight = isSet(a_causal_mask_bottom_right) || (isCausal && alignment == &w_BOTTOM_RIGHT);
    return !isSet(a_padding_mask) && !isSet(a_alibi_mask) &&
           !isFalse(equal(node->attribute<Float>(a_dropout_probability), Float(0))) && !isTrue(atMost(Int(0), left)) &&
           !isFalse(atMost(Int(-1), right, Int(0))) && on(e_k)->dims[1] == on(e_v)->dims[1] &&
           !(isBottomRight && on(e_q)->dims[2] > on(e_k)->dims[2]);
}

// Whether hipDNN has a count for the node.
bool isCounted(NodeRef node) {
    if (node->spec->isProduct) return !anyEdge(node, [](const Edge& edge) { return !edge.tensor->type->isFloat; });
    if (!node->spec->isAttention) return true;
    return !anyEdge(node, [](const Edge& edge) { return !edge.spec->isCounted; }) && isPlainAttention(node);
}

}  // namespace

NodeRef nodeAt(Scope& s, uint64_t index) { return index < s.graph->nodes.size() ? &s.graph->nodes[index] : &noNode; }

TensorRef tensorAt(Scope& s, uint64_t index) {
    const auto listed = listedTensors(*s.graph);
    return listed && index < listed->size() ? (*listed)[index] : &noTensor;
}

Int tensorCount(Scope& s) {
    const auto listed = listedTensors(*s.graph);
    return listed ? Int(listed->size()) : Int();
}

Bool isDataDependent(NodeRef node) {
    if (isRagged(node) || anyEdge(node, [](const Edge& edge) { return edge.spec->decidesWork; })) return Bool(true);
    return Bool(false, isOpKnown(node) && !isUnsettled(node));
}

Int countedFlops(Scope& s, NodeRef node) {
    const Int count = isOpKnown(node) && !isTrue(isDataDependent(node)) && isCounted(node) ? nodeFlops(s, node) : Int();
    return count.value ? count : Int();
}

Int flopsOfOp(Scope& s, size_t tag) {
    Int total(0, isFalse(s.graph->is_override_shape_enabled));
    for (const NodeData& node : s.graph->nodes) {
        if (node.spec == &ops[tag]) total = add(total, countedFlops(s, &node));
    }
    return total;
}

}  // namespace ukd::core
