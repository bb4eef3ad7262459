// Works out the features of each kernel, and runs a heuristic's model on them.
#include <algorithm>

#include "select/forest.h"
#include "select/selection.h"

namespace ukd::core {

namespace {

const double* writeFeatures(const Features& features, Scope& scope, double* row) {
    if (features.write) features.write(scope, row);
    return row;
}

// The value of the key that `numberAt` spells, or `otherwise`.
template <class NumberAt> uint32_t valueOfKey(const Keys& keys, NumberAt numberAt, uint32_t otherwise) {
    const size_t width = keys.features.size();
    for (size_t low = 0, high = keys.values.size(); low < high;) {
        const size_t middle = (low + high) / 2;
        const double* key = keys.rows + middle * width;
        size_t column = 0;
        while (column < width && key[column] == numberAt(column)) ++column;
        if (column == width) return keys.values[middle];
        if (key[column] < numberAt(column)) low = middle + 1;
        else high = middle;
    }
    return otherwise;
}

double predict(const Formula&, const double* row) { return row[0]; }

double predict(const Linear& model, const double* row) {
    uint32_t chosen = model.fallback;
    for (const Keys& keys : model.levels) {
        chosen = valueOfKey(keys, [&](size_t column) { return row[keys.features[column]]; }, chosen);
    }
    const double *line = model.lines + chosen * (2 + model.terms.size()), *weight = line + 2;
    double sum = 0;
    for (const Term& term : model.terms) {
        const double value = term.takesLog ? std::log1p(std::max(row[term.feature], 0.0)) : row[term.feature];
        sum += *weight++ * std::clamp((value - term.mean) / term.scale, term.low, term.high);
    }
    return std::max(line[1] + sum, line[0]);
}

// Networks run in 32 bits, as in hipDNN.
double predict(const Networks& model, const double* row) {
    std::vector<float> inputs, values, next;
    for (const Term& term : model.inputs) {
        const double value = row[term.feature];
        if (std::isinf(value)) return NAN;
        inputs.push_back((std::copysign(std::log1p(std::fabs(value)), value) - term.mean) / term.scale);
    }
    inputs.resize(model.width);
    double total = 0;
    for (const Span<Layer>& layers : model.networks) {
        values = inputs;
        for (const Layer& layer : layers) {
            next.clear();
            for (float bias : layer.biases) {
                const float* weights = layer.weights + next.size() * values.size();
                const float sum = std::inner_product(values.begin(), values.end(), weights, 0.0f) + bias;
                next.push_back(&layer + 1 == layers.end() ? sum : sum / (1 + std::exp(-sum)));
            }
            values.swap(next);
        }
        total += values[0];
    }
    return model.mean + model.scale * (total / model.networks.size());
}

// One heuristic at work on some offers. Each call returns false if it cannot score them.
struct Scoring {
    const Heuristic& heuristic;
    const Engine::Impl& engine;
    const Span<Offer> offers;
    Arena& arena;
    Ranked* const items;
    const size_t count;

    const PackFeatures& featuresOf(const Offer& offer) const {
        return heuristic.packs[offer.pack - engine.packs.data()];
    }
    double worst() const { return heuristic.prefersLow ? INFINITY : -INFINITY; }

    // Calls `visit` with each item and its whole row.
    template <class Visit> bool eachRow(Visit visit) const {
        double* row = arena.allocate<double>(heuristic.featureCount);
        Ranked* item = items;
        for (const Offer& offer : offers) {
            const PackFeatures& features = featuresOf(offer);
            if (!features.isUsable) return false;
            writeFeatures(features.ofGraph, *offer.scope, row), writeFeatures(features.ofPack, *offer.scope, row);
            for (uint32_t kernel : offer.kernels) {
                chooseKernel(*offer.scope, engine, kernel);
                writeFeatures(features.ofKernel, *offer.scope, row);
                if (std::any_of(row, row + heuristic.featureCount, [](double x) { return std::isnan(x); }))
                    return false;
                if (!visit(*item++, row)) return false;
            }
        }
        return true;
    }

    template <class Model> bool operator()(const Model& model) const {
        return eachRow([&](Ranked& item, const double* row) { return !std::isnan(item.raw = predict(model, row)); });
    }

    bool operator()(const StaticOrder&) const { return false; }

    bool operator()(const LookUp& model) const {
        bool hasAny = false;
        const auto lookUp = [&](Ranked& item, const double* row) {
            const auto bucketAt = [&](size_t column) {
                const Span<double> ends = model.boundaries[column];
                return std::upper_bound(ends.begin(), ends.end(), row[model.keys.features[column]]) - ends.begin();
            };
            const uint32_t entry = valueOfKey(model.keys, bucketAt, none);
            item.raw = entry == none ? worst() : model.scores[entry], hasAny |= entry != none;
            return true;
        };
        return eachRow(lookUp) && hasAny;
    }

    // The kernels in the group of the best one come first, and are scored again by that group's own trees.
    bool operator()(const GroupedTrees& model) const {
        uint32_t* every = arena.allocate<uint32_t>(heuristic.featureCount);
        std::iota(every, every + heuristic.featureCount, 0);
        const auto scoreWith = [&](const Forest& forest, auto isWanted) {
            Scorer scorer(forest, arena);
            const bool isScored = eachRow([&](Ranked& item, const double* row) {
                if (!isWanted(item, row[model.groups.features[0]])) return true;
                return scorer.add(forest.allLeaves, forest.allLeaves, {every, heuristic.featureCount}, row, item.raw);
            });
            return scorer.flush(), isScored;
        };
        double* groups = arena.allocate<double>(count);
        if (!scoreWith(*model.forest,
                       [&](Ranked& item, double group) { return groups[&item - items] = group, true; })) {
            return false;
        }
        // The lowest group wins a tie.
        const auto merit = [&](size_t at) {
            return std::pair((heuristic.prefersLow ? -1 : 1) * items[at].raw, -groups[at]);
        };
        size_t best = 0;
        for (size_t index = 1; index < count; ++index) best = merit(index) > merit(best) ? index : best;
        const uint32_t own = valueOfKey(model.groups, [&](size_t) { return groups[best]; }, none);
        return scoreWith(own == none ? *model.forest : *model.forests[own],
                         [&](Ranked& item, double group) { return item.isAhead = group == groups[best]; });
    }

    // What it cannot score has the worst score, if it may skip kernels.
    bool operator()(const Trees& model) const {
        Scorer scorer(*model.forest, arena);
        double* row = arena.allocate<double>(heuristic.featureCount);
        Scorer::Mask ofGraph = nullptr;
        std::pair<const Scope*, const Features*> applied;
        Ranked* first = items;
        for (const Offer& offer : offers) {
            const PackFeatures& features = featuresOf(offer);
            Scope& scope = *offer.scope;
            if (features.isUsable && (applied.first != &scope || applied.second->write != features.ofGraph.write)) {
                applied = {&scope, &features.ofGraph};
                writeFeatures(features.ofGraph, scope, row);
                ofGraph = scorer.narrowed(model.forest->allLeaves, features.ofGraph.positions, row);
            }
            Scorer::Mask problem = features.isUsable ? ofGraph : nullptr;
            if (problem)
                problem =
                    scorer.narrowed(problem, features.ofPack.positions, writeFeatures(features.ofPack, scope, row));
            Ranked* const end = first + offer.kernels.size();
            for (Ranked* item = first; problem && item != end; ++item) {
                const uint32_t own = model.kernelRows[item->kernel];
                if (own == none) {
                    item->raw = worst();
                    if (!model.demotions) return false;
                    continue;
                }
                chooseKernel(scope, engine, item->kernel);
                writeFeatures(features.ofKernel, scope, row);
                const Scorer::Mask kernel = model.kernelLeaves + own * model.forest->words;
                if (!scorer.add(problem, kernel, features.ofKernel.positions, row, item->raw)) problem = nullptr;
            }
            if (!problem) {
                if (!model.demotions) return false;
                scorer.flush();
                for (Ranked* item = first; item != end; ++item) item->raw = worst();
            }
            first = end;
        }
        return scorer.flush(), true;
    }
};

}  // namespace

bool score(const Heuristic& by, const Engine::Impl& engine, Span<Offer> offers, Arena& arena, Ranked* items,
           size_t count) {
    return std::visit(Scoring{by, engine, offers, arena, items, count}, by.method);
}

}  // namespace ukd::core
