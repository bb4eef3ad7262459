// The library's public calls.
#include <algorithm>
#include <cstdio>

#include "select/selection.h"

namespace ukd {

using namespace core;

struct Catalog::Impl {
    // There are no offers if the engine lacks one of the knobs.
    Impl(const Engine& engine, const Graph& graph, const Target& target, const Options& options, bool firstIsEnough);

    // The offers with scopes of their own, which a call may change.
    Span<Offer> forked(Arena& other) const {
        Offer* copies = other.copy(offers.data(), offers.size());
        for (size_t index = 0; index < offers.size(); ++index) {
            const bool isShared = index && offers[index].scope == offers[index - 1].scope;
            copies[index].scope = isShared ? copies[index - 1].scope : other.keep(offers[index].scope->forked(other));
        }
        return {copies, offers.size()};
    }

    // A lone kernel is not scored.
    Ranking ranked(Arena& other, bool firstIsEnough) const {
        const bool isTrivial = offers.empty() || (offers.size() == 1 && offers[0].kernels.size() == 1);
        return rank(query, isTrivial ? Chain() : query.profile.ranking, forked(other), other, firstIsEnough);
    }

    Candidate candidate(const Ranking& ranking, const Ranked& item) const {
        const char* id = query.engine.names + query.engine.nameStarts[item.kernel];
        const size_t size = query.engine.nameStarts[item.kernel + 1] - query.engine.nameStarts[item.kernel],
                     idSize = 36;
        return {{{id + idSize, size - idSize}, {id, idSize}, offers[item.offer].pack->relaxations, item.kernel},
                scoreOf(ranking.by, item.raw)};
    }

    // The kernel alone, in a scope that has it chosen. `kernel` must outlive the result.
    Offer only(const uint32_t& kernel, Arena& other) const {
        for (const Offer& offer : offers) {
            if (!std::binary_search(offer.kernels.begin(), offer.kernels.end(), kernel)) continue;
            Scope* scope = other.keep(offer.scope->forked(other));
            chooseKernel(*scope, query.engine, kernel);
            return {offer.pack, scope, {&kernel, 1}};
        }
        throw Error("the kernel is not a candidate of this catalog");
    }

    bool hasCandidates() const {
        for (const Offer& offer : offers) {
            for (uint32_t kernel : offer.kernels) {
                if (isAdmitted(query, kernel)) return true;
            }
        }
        return false;
    }

    // A calibrated score as a speed, which can be compared across engines.
    std::optional<double> tflops(Chain chain, uint32_t kernel) const {
        Arena other;
        const Offer offer = only(kernel, other);
        const Ranking ranking = rank(query, chain, {&offer, 1}, other, true);
        const auto score = scoreOf(ranking.by, ranking.items[0].raw);
        if (!score || *score <= 0) return {};
        if (ranking.by->calibration == Heuristic::tflops) return score;
        const Int work = flops(*offer.scope, offer.scope->graph);
        return work.known && work.value ? std::optional(work.value / *score * 1e-9) : std::nullopt;
    }

    std::optional<double> speed(EngineOrder order) const {
        Arena other;
        std::optional<double> top;
        if (order == EngineOrder::score)
            top = tflops(query.profile.calibratedRanking, ranked(other, true).items[0].kernel);
        if (top) return top;
        // The estimate is asked about one kernel of each set of relaxations.
        for (const Offer& offer : offers) {
            const auto isAlike = [own = offer.pack->relaxations](const Offer& other) {
                const auto theirs = other.pack->relaxations;
                return std::equal(own.begin(), own.end(), theirs.begin(), theirs.end());
            };
            if (std::none_of(offers.data(), &offer, isAlike))
                top = std::max(top, tflops(query.profile.estimate, offer.kernels[0]));
        }
        return top;
    }

    const Engine& engine;
    const Target target;  // The caller's may be a temporary.
    Query query;
    Span<Offer> offers;
    Arena arena;
};

namespace {

Any fromValue(const Value& value, Arena& arena) {
    if (const auto* truth = std::get_if<bool>(&value)) return Bool(*truth);
    if (const auto* whole = std::get_if<int64_t>(&value)) return Int(*whole);
    if (const auto* real = std::get_if<double>(&value)) return Float(*real);
    if (const auto* text = std::get_if<std::string_view>(&value)) return intern(*text, arena);
    if (const auto* items = std::get_if<Span<int64_t>>(&value)) return Array(items->data(), items->size());
    return {};
}

Value toValue(Any value) {
    switch (value.kind) {
        case Any::boolean: return value.number != 0;
        case Any::whole: return value.number;
        case Any::real: return value.fraction;
        case Any::text: return as<Text>(value)->text;
        case Any::array: return Span<int64_t>(as<Array>(value).items, value.size);
        default: return {};
    }
}

std::optional<Setting> settingIn(const Engine::Impl& engine, const NamedValue& knob, Arena& arena) {
    for (uint32_t field : engine.fieldKnobs) {
        if (engine.fields[field] == knob.name) return Setting{false, field, fromValue(knob.value, arena)};
    }
    for (uint32_t index = 0; index < engine.runtimeKnobs.size(); ++index) {
        const auto [name, low, high] = engine.runtimeKnobs[index];
        if (name != knob.name) continue;
        const Any value = fromValue(knob.value, arena);
        if (isTrue(atMost(Float(low), asFloat(value), Float(high)))) return Setting{true, index, value};
        char range[64];
        std::snprintf(range, sizeof range, "%g to %g", low, high);
        throw Error("the knob \"" + std::string(name) + "\" takes a number from " + range);
    }
    return {};
}

void checkOptions(const Options& options) {
    for (const NamedValue& knob : options.knobs) {
        Arena arena;
        bool isKnown = false;
        for (const Engine& engine : engines()) isKnown |= settingIn(*engine.impl, knob, arena).has_value();
        if (!isKnown) throw Error("no engine has a knob \"" + std::string(knob.name) + "\"");
    }
    for (std::string_view name : options.allow) {
        const auto states = [&](const Engine& each) {
            return std::count(each.relaxations.begin(), each.relaxations.end(), name);
        };
        if (std::none_of(engines().begin(), engines().end(), states)) {
            throw Error("no pack has a relaxation \"" + std::string(name) + "\"");
        }
    }
}

}  // namespace

Catalog::Impl::Impl(const Engine& engine, const Graph& graph, const Target& target, const Options& options,
                    bool firstIsEnough)
    : engine(engine), target(target),
      query{*engine.impl, graph.impl->data, *target.impl, *engine.impl->profiles[target.impl->archClass], options, {}} {
    Setting *settings = arena.allocate<Setting>(options.knobs.size()), *next = settings;
    for (const NamedValue& knob : options.knobs) {
        const auto setting = settingIn(query.engine, knob, arena);
        if (!setting) return;
        *next++ = *setting;
    }
    query.settings = {settings, options.knobs.size()};
    if (query.engine.opBits & query.graph.opBits) offers = findOffers(query, arena, firstIsEnough);
}

Catalog::Catalog(std::unique_ptr<const Impl> impl) : impl_(std::move(impl)) {}
Catalog::Catalog(Catalog&&) noexcept = default;
Catalog& Catalog::operator=(Catalog&&) noexcept = default;
Catalog::~Catalog() = default;

const Engine& Catalog::engine() const { return impl_->engine; }

std::optional<Candidate> Catalog::best() const {
    Arena arena;
    const Ranking ranking = impl_->ranked(arena, impl_->query.settings.empty());
    for (const Ranked& item : Span(ranking.items, ranking.count)) {
        if (isAdmitted(impl_->query, item.kernel)) return impl_->candidate(ranking, item);
    }
    return {};
}

std::vector<Candidate> Catalog::candidates() const {
    Arena arena;
    const Ranking ranking = impl_->ranked(arena, false);
    std::vector<Candidate> candidates;
    for (const Ranked& item : Span(ranking.items, ranking.count)) {
        if (isAdmitted(impl_->query, item.kernel)) candidates.push_back(impl_->candidate(ranking, item));
    }
    return candidates;
}

std::vector<Knob> Catalog::knobs() const {
    if (impl_->offers.empty()) return {};
    Arena arena;
    const Engine::Impl& engine = impl_->query.engine;
    const Ranking ranking = impl_->ranked(arena, false);
    const Span<Ranked> items(ranking.items, ranking.count);
    // A default is what the caller gets with no knob set, so it is not from a pack that only a knob let in.
    const Ranked* top = std::find_if(items.begin(), items.end(), [&](const Ranked& item) {
        return isAllowed(*impl_->offers[item.offer].pack, impl_->query.options, false);
    });
    if (top == items.end()) top = items.begin();
    std::vector<Knob> knobs;
    for (uint32_t field : engine.fieldKnobs) {
        const auto cellOf = [&](const Ranked& item) {
            return engine.cells[item.kernel * engine.fields.size() + field];
        };
        uint32_t *cells = arena.allocate<uint32_t>(items.size()),
                 *end = std::transform(items.begin(), items.end(), cells, cellOf);
        std::sort(cells, end);
        Knob& knob = knobs.emplace_back(Knob{engine.fields[field], toValue(engine.values[cellOf(*top)]), {}, {}});
        for (uint32_t cell : Span(cells, std::unique(cells, end) - cells)) {
            if (isKnown(engine.values[cell])) knob.values.push_back(toValue(engine.values[cell]));
        }
    }
    const Offer& offer = impl_->offers[top->offer];
    for (size_t index = 0; index < engine.runtimeKnobs.size(); ++index) {
        const auto [name, low, high] = engine.runtimeKnobs[index];
        const auto [slot, attribute] = offer.pack->knobTargets[index];
        if (const NodeRef node = offer.scope->node(slot); isKnown(node)) {
            knobs.push_back({name, toValue(node->attribute<Any>(attribute)), {}, {{low, high}}});
        }
    }
    return knobs;
}

int64_t Catalog::workspaceBytes(const Candidate& candidate) const {
    Arena arena;
    const Offer offer = impl_->only(candidate.kernel.index, arena);
    return impl_->query.graph.writesNothing ? 0 : offer.pack->workspaceBytes(*offer.scope).value;
}

Recipe Catalog::recipe(const Candidate& candidate) const {
    Arena arena;
    const Offer offer = impl_->only(candidate.kernel.index, arena);
    return makeRecipe(impl_->query, *offer.pack, *offer.scope, candidate.kernel.index);
}

bool Engine::isApplicable(const Graph& graph, const Target& target, const Options& options) const {
    checkOptions(options);
    return Catalog::Impl(*this, graph, target, options, true).hasCandidates();
}

Catalog Engine::select(const Graph& graph, const Target& target, const Options& options) const {
    checkOptions(options);
    return Catalog(std::make_unique<Catalog::Impl>(*this, graph, target, options, false));
}

std::vector<NamedValue> Engine::metadata(const Kernel& kernel) const {
    std::vector<NamedValue> metadata;
    const uint32_t* cell = impl->cells + kernel.index * impl->fields.size();
    for (std::string_view field : impl->fields) {
        if (const Any value = impl->values[*cell++]; isKnown(value)) metadata.push_back({field, toValue(value)});
    }
    return metadata;
}

std::vector<Catalog> select(const Graph& graph, const Target& target, const Options& options, const Engine* preferred,
                            EngineOrder order) {
    checkOptions(options);
    std::vector<Catalog> catalogs;
    std::vector<const Catalog::Impl*> found;
    for (const Engine& engine : engines()) {
        if (!(engine.impl->opBits & graph.impl->data.opBits)) continue;
        auto catalog = std::make_unique<Catalog::Impl>(engine, graph, target, options, false);
        if (catalog->hasCandidates()) found.push_back(catalog.get()), catalogs.emplace_back(std::move(catalog));
    }
    if (catalogs.size() < 2) return catalogs;
    // The engines are in order of their names, which breaks a tie.
    std::vector<std::tuple<bool, int, double, size_t>> precedence;
    for (const Catalog::Impl* catalog : found) {
        const Engine& engine = catalog->engine;
        const bool leads = preferred ? preferred == &engine : graph.impl->data.preferredEngine == engine.id;
        precedence.emplace_back(!leads, engine.impl->rootRank, -catalog->speed(order).value_or(-INFINITY),
                                precedence.size());
    }
    std::sort(precedence.begin(), precedence.end());
    std::vector<Catalog> ordered;
    for (const auto& each : precedence) ordered.push_back(std::move(catalogs[std::get<3>(each)]));
    return ordered;
}

}  // namespace ukd
