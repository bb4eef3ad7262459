// Finds the ways in which a pattern covers a graph, by bounded backtracking.
#include <algorithm>

#include "generated/registry.h"
#include "select/selection.h"

namespace ukd::core {

namespace {

// A slot that nothing has bound yet is null. Each depth has its own copy of the slots.
class Search {
public:
    Search(const Pattern& pattern, const GraphData& graph, uint64_t stepsPerAssignment, Arena& arena, Visitor& visitor)
        : pattern_(pattern), graph_(graph), nodes_(graph.nodes), stepsPerAssignment_(stepsPerAssignment),
          arena_(arena), visitor_(visitor),
          stack_(arena.allocate<const void*>((pattern.steps.size() + 2) * pattern.slotCount)) {
        std::fill_n(stack_, pattern.slotCount, nullptr);
    }

    // Each of these returns true to end the search. `used` has a bit for each node of the graph.
    bool extend(size_t depth, uint64_t used) {
        if (depth == pattern_.steps.size()) return (pattern_.tail.isTaken || used == everyNode()) && finish(depth);
        const Step& step = pattern_.steps[depth];
        for (uint64_t left = nodesNear(step, slotsAt(depth)); left; left &= left - 1) {
            const uint64_t bit = left & -left;
            const NodeRef node = &nodes_[__builtin_ctzll(bit)];
            if (stepsLeft_ <= 0) return true;
            if (used & bit) continue;
            if (!step.opBits) {
                if (bindAny(depth, node, used | bit)) return true;
            } else if (step.opBits & bitOf(node->spec)) {
                if (bind(depth, node, false) && extend(depth + 1, used | bit)) return true;
                if (commutes(node) && bind(depth, node, true) && extend(depth + 1, used | bit)) return true;
            }
        }
        return step.bypassOperand != none && stepsLeft_ > 0 && skip(depth) && extend(depth + 1, used);
    }

private:
    uint64_t everyNode() const { return (uint64_t{1} << nodes_.size()) - 1; }
    const void** slotsAt(size_t depth) const { return stack_ + depth * pattern_.slotCount; }
    const void** nextSlots(size_t depth) const {
        std::copy_n(slotsAt(depth), pattern_.slotCount, slotsAt(depth + 1));
        return slotsAt(depth + 1);
    }

    bool finish(size_t depth) {
        const void** slots = nextSlots(depth);
        for (size_t slot = firstPatternSlot; slot < pattern_.slotCount; ++slot) {
            if (!slots[slot])
                slots[slot] = slot < firstPatternSlot + depth ? static_cast<const void*>(&noNode) : &noTensor;
        }
        if (pattern_.tail.start != none && !bindTail(slots)) return false;
        stepsLeft_ -= stepsPerAssignment_;
        return visitor_.found(slots);
    }

    bool bindTail(const void** slots) {
        const TailSlots& ends = pattern_.tail;
        const void*& own = slots[pattern_.slotCount - 1];
        if (!ends.isTaken) return own = &noNode, slots[ends.result] = slots[ends.operand], true;
        const auto start = static_cast<TensorRef>(slots[ends.start]);
        uint64_t steps = everyNode();
        for (uint64_t left = ends.outside; left; left &= left - 1) {
            const auto node = static_cast<NodeRef>(slots[firstPatternSlot + __builtin_ctzll(left)]);
            if (isKnown(node)) steps ^= uint64_t{1} << (node - nodes_.data());
        }
        stepsLeft_ -= nodes_.size();
        if (start != tailStart_ || steps != tailSteps_)
            tail_ = isKnown(start) ? readTail(graph_, start, steps, arena_) : nullptr;
        tailStart_ = start, tailSteps_ = steps;
        if (tail_) own = static_cast<NodeRef>(tail_), slots[ends.result] = tail_->result;
        return tail_;
    }

    static bool commutes(NodeRef node) {
        const Op& op = *node->spec;
        if (!op.commutes || !op.commutes(node)) return false;
        const TensorRef left = node->on(Edge::keyOf(op.left)), right = node->on(Edge::keyOf(op.right));
        return areKnown(left, right) && left != right;
    }

    bool bind(size_t depth, NodeRef node, bool isSwapped) {
        --stepsLeft_;
        const Step& step = pattern_.steps[depth];
        // Each edge needs a link. Asking first keeps a step short, however many edges a graph gives a node.
        if (node->edges.size() > step.inputs.size() + step.outputs.size()) return false;
        const void** slots = nextSlots(depth);
        slots[firstPatternSlot + depth] = node;
        const uint64_t left = Edge::keyOf(node->spec->left), right = Edge::keyOf(node->spec->right);
        for (const Span<Link>& links : {step.inputs, step.outputs}) {
            for (const auto& [edge, slot, isOptional] : links) {
                const TensorRef tensor = node->on(!isSwapped      ? edge
                                                  : edge == left  ? right
                                                  : edge == right ? left
                                                                  : edge);
                if ((slots[slot] && slots[slot] != tensor) || !(isOptional || isKnown(tensor))) return false;
                slots[slot] = tensor;
            }
        }
        for (const Edge& edge : node->edges) {
            const Span<Link> links = edge.spec->isOutput ? step.outputs : step.inputs;
            const Link* link = links.begin();
            while (link != links.end() && link->edge != edge.key) ++link;
            if (link == links.end()) return false;
        }
        return true;
    }

    // The tensors that one variable of an "any" node may stand for, and which of them is being tried.
    struct Choices {
        uint32_t slot;
        std::vector<TensorRef> tensors;
        size_t chosen = 0;
    };

    std::vector<Choices> choicesFor(size_t depth, NodeRef node) const {
        const Step& step = pattern_.steps[depth];
        std::vector<Choices> all;
        for (const auto& [links, edges] : {std::pair(step.inputs, node->inputs()), {step.outputs, node->outputs()}}) {
            for (const Link& link : links) {
                auto own = std::find_if(all.begin(), all.end(), [&](auto& each) { return each.slot == link.slot; });
                const bool isNew = own == all.end();
                if (isNew) own = all.insert(own, {link.slot, {}});
                const void* bound = slotsAt(depth)[link.slot];
                std::vector<TensorRef> kept;
                for (const Edge& edge : edges) {
                    const auto has = [&](auto& items) { return std::count(items.begin(), items.end(), edge.tensor); };
                    const bool mayBe = isNew ? !bound || bound == edge.tensor : has(own->tensors);
                    if (mayBe && !has(kept)) kept.push_back(edge.tensor);
                    // So many tensors can never all be bound.
                    if (kept.size() > pattern_.slotCount) return {{link.slot, {}}};
                }
                own->tensors = std::move(kept);
            }
        }
        return all;
    }

    bool bindAny(size_t depth, NodeRef node, uint64_t used) {
        std::vector<Choices> all = choicesFor(depth, node);
        const int64_t work = 1 + (node->edges.size() * all.size() + pattern_.slotCount) / 64;
        stepsLeft_ -= work;
        if (std::any_of(all.begin(), all.end(), [](auto& each) { return each.tensors.empty(); })) return false;
        for (bool isLeft = true; isLeft;) {
            if (stepsLeft_ <= 0) return true;
            stepsLeft_ -= work;
            const auto isChosen = [&](const Edge& edge) {
                return std::any_of(all.begin(), all.end(), [&](auto& x) { return x.tensors[x.chosen] == edge.tensor; });
            };
            if (std::all_of(node->edges.begin(), node->edges.end(), isChosen)) {
                const void** slots = nextSlots(depth);
                slots[firstPatternSlot + depth] = node;
                for (const Choices& each : all) slots[each.slot] = each.tensors[each.chosen];
                if (extend(depth + 1, used)) return true;
            }
            // The last variable changes fastest.
            isLeft = false;
            for (auto each = all.rbegin(); !isLeft && each != all.rend(); ++each) {
                isLeft = (each->chosen = (each->chosen + 1) % each->tensors.size());
            }
        }
        return false;
    }

    bool skip(size_t depth) {
        const Step& step = pattern_.steps[depth];
        const void** slots = nextSlots(depth);
        const void *operand = slots[step.bypassOperand], *result = slots[step.bypassResult];
        if (operand && result && operand != result) return false;
        for (const Link& link : step.outputs) {
            if (!slots[link.slot]) slots[link.slot] = &noTensor;
        }
        slots[step.bypassOperand] = slots[step.bypassResult] = operand ? operand : result ? result : &noTensor;
        --stepsLeft_;
        return true;
    }

    // In a large graph, only the nodes that touch a tensor which is already bound.
    uint64_t nodesNear(const Step& step, const void* const* slots) {
        uint64_t near = everyNode();
        if (nodes_.size() <= limits::smallGraph) return near;
        const void* bound = nullptr;
        for (const Span<Link>& links : {step.inputs, step.outputs}) {
            for (const Link& link : links) {
                if (!bound && slots[link.slot] != &noTensor) bound = slots[link.slot];
            }
        }
        if (bound) near = static_cast<TensorRef>(bound)->nodeBits;
        stepsLeft_ -= __builtin_popcountll(near) / limits::smallGraph;
        return near;
    }

    const Pattern& pattern_;
    const GraphData& graph_;
    const Span<NodeData> nodes_;
    const int64_t stepsPerAssignment_;
    Arena& arena_;
    Visitor& visitor_;
    const void** const stack_;
    int64_t stepsLeft_ = limits::searchSteps;
    // Assignments that differ only in the names of a tail's steps share its reading.
    TensorRef tailStart_ = nullptr;
    uint64_t tailSteps_ = 0;
    const TailData* tail_ = nullptr;
};

}  // namespace

void search(const Pattern& pattern, const GraphData& graph, uint64_t stepsPerAssignment, Arena& arena,
            Visitor& visitor) {
    static_assert(limits::patternNodes + limits::tailSteps < 64);
    if (graph.nodes.size() > pattern.mostNodes) return;
    Search(pattern, graph, stepsPerAssignment, arena, visitor).extend(0, 0);
}

}  // namespace ukd::core
