// Orders the kernels of one engine, by the first of its heuristics that can.
#include <algorithm>

#include "select/selection.h"

namespace ukd::core {

namespace {

Ranking unordered(Span<Offer> offers, const uint32_t* standings, Arena& arena) {
    size_t count = 0;
    for (const Offer& offer : offers) count += offer.kernels.size();
    Ranked *items = arena.allocate<Ranked>(count), *next = items;
    for (uint32_t offer = 0; offer < offers.size(); ++offer) {
        for (uint32_t kernel : offers[offer].kernels) *next++ = {NAN, kernel, standings[kernel], offer, false};
    }
    return {items, count, nullptr};
}

void order(Ranking& ranking, bool firstIsEnough) {
    const double sign = ranking.by && ranking.by->prefersLow ? -1 : 1;
    // Without scores, both comparisons of NaN are false.
    const auto precedes = [sign](const Ranked& a, const Ranked& b) {
        if (a.isAhead != b.isAhead) return a.isAhead;
        return sign * a.raw > sign * b.raw || (!(sign * a.raw < sign * b.raw) && a.standing < b.standing);
    };
    Ranked *first = ranking.items, *end = first + ranking.count;
    if (!firstIsEnough) return std::sort(first, end, precedes);
    if (first != end) std::swap(*first, *std::min_element(first, end, precedes));
}

// A kernel that the model skipped keeps its place in the following ranking, and the others fill the rest in the model's
// order. Kernels that training demoted stay last either way.
Ranking merged(Ranking own, Ranking following, const uint32_t* demotions) {
    Ranked *places = following.items, *end = places + following.count;
    for (Ranked* place = places; place != end; ++place) place->standing = place - places;
    std::sort(places, end, [&](const Ranked& a, const Ranked& b) {
        return std::pair(demotions[a.kernel], a.standing) < std::pair(demotions[b.kernel], b.standing);
    });
    std::vector<uint32_t> skipped;
    for (const Ranked& item : Span(own.items, own.count)) {
        if (std::isinf(item.raw)) skipped.push_back(item.kernel);
    }
    if (skipped.size() == own.count) return following;
    order(own, false);
    const Ranked* known = own.items;
    for (Ranked* place = places; place != end; ++place) {
        if (std::binary_search(skipped.begin(), skipped.end(), place->kernel)) place->raw = NAN;
        else *place = *known++;
    }
    return {places, own.count, own.by};
}

}  // namespace

Ranking rank(const Query& query, Chain chain, Span<Offer> offers, Arena& arena, bool firstIsEnough) {
    const Heuristic* by = chain.empty() ? nullptr : chain[0];
    const StaticOrder* listed = by ? std::get_if<StaticOrder>(&by->method) : nullptr;
    Ranking ranking = unordered(offers, listed ? listed->standings : query.engine.standings, arena);
    if (by && !listed) {
        const Chain rest(chain.data() + 1, chain.size() - 1);
        if (!score(*by, query.engine, offers, arena, ranking.items, ranking.count)) {
            return rank(query, rest, offers, arena, firstIsEnough);
        }
        ranking.by = by;
        const Trees* trees = std::get_if<Trees>(&by->method);
        const auto isSkipped = [](const Ranked& item) { return std::isinf(item.raw); };
        if (trees && trees->demotions && std::any_of(ranking.items, ranking.items + ranking.count, isSkipped)) {
            return merged(ranking, rank(query, rest, offers, arena, false), trees->demotions);
        }
    }
    order(ranking, firstIsEnough);
    return ranking;
}

std::optional<double> scoreOf(const Heuristic* by, double raw) {
    if (!by || !std::isfinite(raw)) return {};
    double score = raw;
    switch (by->transform) {
        case Heuristic::identity: break;
        case Heuristic::log: score = std::exp(raw); break;
        case Heuristic::log1p: score = std::expm1(raw); break;
        case Heuristic::exp: score = std::log(raw); break;
        case Heuristic::sqrt: score = raw >= 0 ? raw * raw : NAN; break;
    }
    return std::isfinite(score) ? std::optional(score) : std::nullopt;
}

}  // namespace ukd::core
