// Finds which of an engine's kernels apply to a graph.
#include <algorithm>

#include "generated/registry.h"
#include "select/selection.h"

namespace ukd::core {

namespace {

// Some of a pack's kernels, as a bitset.
class Survivors {
public:
    Survivors(const Query& query, const Pack& pack, const uint64_t* offered, Scope& scope)
        : engine_(query.engine), pack_(pack), scope_(scope), words_((pack.kernelCount + 63) / 64),
          bits_(scope.arena->copy(offered, words_)) {}

    // A test runs once for each class of kernels, or for each survivor if those are fewer.
    void apply(const KernelTest& test) {
        const size_t count = test.examples.size();
        if (!count || (words_ > 1 && count > 8 && areFewerThan(count))) return keep(test.holds);
        bool holds[limits::kernelClasses];
        size_t passed = 0;
        for (size_t index = 0; index < count; ++index) {
            const bool isLeft = words_ > 1 || bits_[0] & test.classes[index];
            passed += holds[index] = isLeft && run(test.holds, test.examples[index]);
        }
        if (passed == 1) {
            const uint64_t* only = test.classes + (std::find(holds, holds + count, true) - holds) * words_;
            return intersect(only, 0);
        }
        for (size_t index = 0; index < count; ++index) {
            if (!holds[index]) intersect(test.classes + index * words_, ~uint64_t{0});
        }
    }

    template <class Holds> void keep(Holds holds) {
        forEach([&](size_t index) {
            if (!run(holds, pack_.firstKernel + index)) bits_[index / 64] ^= uint64_t{1} << index % 64;
        });
    }

    Indices listed() const {
        uint32_t *kernels = scope_.arena->allocate<uint32_t>(pack_.kernelCount), *end = kernels;
        forEach([&](size_t index) { *end++ = pack_.firstKernel + index; });
        return {kernels, size_t(end - kernels)};
    }

private:
    template <class Holds> bool run(Holds holds, uint32_t kernel) {
        chooseKernel(scope_, engine_, kernel);
        return holds(scope_);
    }
    template <class Visit> void forEach(Visit visit) const {
        for (size_t word = 0; word < words_; ++word) {
            for (uint64_t left = bits_[word]; left; left &= left - 1) visit(64 * word + __builtin_ctzll(left));
        }
    }
    bool areFewerThan(size_t count) const {
        for (size_t word = 0; word < words_; ++word) {
            for (uint64_t left = bits_[word]; left; left &= left - 1) {
                if (!--count) return false;
            }
        }
        return true;
    }
    void intersect(const uint64_t* others, uint64_t flipped) {
        uint64_t* const bits = bits_;
        for (size_t word = 0, words = words_; word < words; ++word) bits[word] &= others[word] ^ flipped;
    }

    const Engine::Impl& engine_;
    const Pack& pack_;
    Scope& scope_;
    const size_t words_;
    uint64_t* const bits_;
};

Indices kernelsThatApply(const Query& query, size_t packIndex, Scope& scope) {
    const Pack& pack = query.engine.packs[packIndex];
    if (!pack.takesTensors(scope)) return {};
    Survivors survivors(query, pack, query.profile.kernels[packIndex], scope);
    for (const KernelTest& test : pack.criteria) survivors.apply(test);
    if (!query.graph.writesNothing) {
        for (const KernelTest& test : pack.limits) survivors.apply(test);
        if (const auto cap = query.options.maxWorkspace) {
            survivors.keep([&](Scope& s) { return pack.workspaceBytes(s).value <= *cap; });
        }
    }
    return survivors.listed();
}

// A run-time knob's number as the attribute holds it.
Any asAttribute(const AttributeSpec& spec, Any number) {
    if (spec.field.code == 'f') return asFloat32(number);
    if (spec.field.code == 'd') return asFloat(number);
    const Int whole = asWhole(number);
    if (!whole.known || (spec.field.bytes == 4 && whole.value != int32_t(whole.value))) {
        throw Error("a run-time knob sets an integer attribute, and its value is not such an integer");
    }
    return whole;
}

// Gives each pack of one pattern the first assignment for which its matchers hold.
class Binder final : public Visitor {
public:
    // `scopes` has one for each of the engine's packs. The packs that still need one are in `waiting`.
    Binder(const Query& query, Arena& arena, Scope** scopes, uint32_t* waiting, size_t count)
        : query_(query), arena_(arena), scopes_(scopes), waiting_(waiting), end_(waiting + count),
          first_(query.engine.packs[*waiting]) {}

    void run() { search(*first_.pattern, query_.graph, first_.stepsPerAssignment, arena_, *this); }

    bool found(const void* const* slots) override {
        const size_t count = first_.pattern->slotCount;
        if (scope_) {
            scope_->forget();
        } else {
            slots_ = arena_.allocate<const void*>(count);
            scope_ = arena_.keep(Scope(arena_, nullptr, &query_.target.device, slots_, query_.engine.letCount));
        }
        std::copy_n(slots, count, slots_);
        scope_->graph = &query_.graph;
        if (!setKnobs()) return false;
        const auto binds = [&](uint32_t pack) {
            for (Test holds : query_.engine.packs[pack].matchers) {
                if (!holds(*scope_)) return false;
            }
            return scopes_[pack] = scope_, true;
        };
        uint32_t* end = std::remove_if(waiting_, end_, binds);
        if (std::exchange(end_, end) != end) scope_ = nullptr;
        return waiting_ == end_;
    }

private:
    // Moves the scope to a copy of the graph that has the knobs' attributes. False if the node of one was skipped.
    bool setKnobs() {
        for (const Setting& setting : query_.settings) {
            if (!setting.isRuntime) continue;
            const auto [slot, name] = first_.knobTargets[setting.index];
            if (!isKnown(scope_->node(slot))) return false;
            const Span<NodeData> old = scope_->graph->nodes;
            NodeData* nodes = arena_.copy(old.data(), old.size());
            NodeData& node = nodes[scope_->node(slot) - old.data()];
            Any* attributes = arena_.copy(node.attributes, 1 + node.spec->attributes.size());
            attributes[node.places[name]] = asAttribute(node.spec->attributes[node.places[name] - 1], setting.value);
            node.attributes = attributes;
            for (size_t each = firstPatternSlot; each < firstPatternSlot + first_.pattern->steps.size(); ++each) {
                if (isKnown(scope_->node(each))) slots_[each] = nodes + (scope_->node(each) - old.data());
            }
            GraphData* graph = arena_.keep(*scope_->graph);
            graph->nodes = {nodes, old.size()}, scope_->graph = graph;
        }
        return true;
    }

    const Query& query_;
    Arena& arena_;
    Scope** const scopes_;
    uint32_t *const waiting_, *end_;
    const Pack& first_;
    Scope* scope_ = nullptr;
    const void** slots_ = nullptr;
};

}  // namespace

bool isAllowed(const Pack& pack, const Options& options, bool orNamedByKnob) {
    for (std::string_view name : pack.relaxations) {
        bool isNamed = std::count(options.allow.begin(), options.allow.end(), name);
        for (const NamedValue& knob : options.knobs) {
            const auto* text = std::get_if<std::string_view>(&knob.value);
            isNamed |= orNamedByKnob && text && *text == name;
        }
        if (!isNamed) return false;
    }
    return true;
}

bool isAdmitted(const Query& query, uint32_t kernel) {
    const Engine::Impl& engine = query.engine;
    for (const Setting& setting : query.settings) {
        if (setting.isRuntime) continue;
        const Any& value = engine.values[engine.cells[kernel * engine.fields.size() + setting.index]];
        if (isKnown(setting.value) ? !isTrue(equal(value, setting.value)) : isKnown(value)) return false;
    }
    return true;
}

Span<Offer> findOffers(const Query& query, Arena& arena, bool firstIsEnough) {
    const Span<Pack> packs = query.engine.packs;
    Offer *offers = arena.allocate<Offer>(packs.size()), *end = offers;
    Scope** scopes = arena.allocate<Scope*>(packs.size());
    uint32_t* waiting = arena.allocate<uint32_t>(packs.size());
    bool* needsSearch = arena.allocate<bool>(packs.size());
    Scope unbound(arena, &query.graph, &query.target.device, nullptr, 0);
    for (size_t index = 0; index < packs.size(); ++index) {
        const Pack& pack = packs[index];
        scopes[index] = nullptr;
        needsSearch[index] =
            query.profile.kernels[index] && pack.admitsGraph(unbound) && isAllowed(pack, query.options, true);
    }
    for (size_t index = 0; index < packs.size(); ++index) {
        if (needsSearch[index]) {
            size_t count = 0;
            for (size_t other = index; other < packs.size(); ++other) {
                // Patterns that differ only in their names are one object, in which a knob may set different nodes.
                const bool isAlike = packs[other].pattern == packs[index].pattern &&
                                     packs[other].knobTargets.data() == packs[index].knobTargets.data();
                if (isAlike && std::exchange(needsSearch[other], false)) waiting[count++] = other;
            }
            Binder(query, arena, scopes, waiting, count).run();
        }
        const Indices kernels = scopes[index] ? kernelsThatApply(query, index, *scopes[index]) : Indices();
        if (!kernels.empty()) *end++ = {&packs[index], scopes[index], kernels};
        const auto admits = [&](uint32_t kernel) { return isAdmitted(query, kernel); };
        if (firstIsEnough && std::any_of(kernels.begin(), kernels.end(), admits)) break;
    }
    return {offers, size_t(end - offers)};
}

}  // namespace ukd::core
