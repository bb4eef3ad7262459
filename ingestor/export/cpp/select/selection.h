// What the stages of a selection hand to one another.
#pragma once

#include "select/tables.h"

struct ukd::Target::Impl {
    DeviceFacts facts;
    core::Word arch;
    core::Device device;
    const core::KnownTarget* known;
    size_t archClass;
};

namespace ukd::core {

// A knob that the caller set. It is a field of the metadata or a run-time knob, by its index among those.
struct Setting {
    bool isRuntime;
    uint32_t index;
    Any value;
};

// One engine's question.
struct Query {
    const Engine::Impl& engine;
    const GraphData& graph;
    const Target::Impl& target;
    const Profile& profile;
    Options options;
    Span<Setting> settings;
};

// The kernels of one pack that apply. Packs with the same binding share a scope.
struct Offer {
    const Pack* pack;
    Scope* scope;
    Indices kernels;
};

struct Ranked {
    double raw;  // The heuristic's own score, or NaN.
    uint32_t kernel, standing, offer;
    bool isAhead;  // It comes before those that are not, whatever their scores.
};

struct Ranking {
    Ranked* items;
    size_t count;
    const Heuristic* by;
};

inline void chooseKernel(Scope& s, const Engine::Impl& engine, uint32_t kernel) {
    s.values = engine.values, s.cells = engine.cells + kernel * engine.fields.size();
    s.thisKernel = Scope::anyKernel + 1 + kernel;
}

// Gives each assignment that covers the whole graph to `found`, in graph order, until that returns true.
struct Visitor {
    virtual bool found(const void* const* slots) = 0;

protected:
    ~Visitor() = default;
};
void search(const Pattern&, const GraphData&, uint64_t stepsPerAssignment, Arena&, Visitor&);

// The packs that have kernels which apply, in order. Knobs of metadata leave out none of them.
// With `firstIsEnough`, it stops once it has a kernel that those knobs admit.
Span<Offer> findOffers(const Query&, Arena&, bool firstIsEnough);
bool isAdmitted(const Query&, uint32_t kernel);
bool isAllowed(const Pack&, const Options&, bool orNamedByKnob);

// Orders the kernels by the first heuristic of the chain that can. With `firstIsEnough`, only the first is in place.
Ranking rank(const Query&, Chain, Span<Offer>, Arena&, bool firstIsEnough);
std::optional<double> scoreOf(const Heuristic*, double raw);

// Gives each item its raw score, or returns false. The items are the offers' kernels, end to end.
bool score(const Heuristic&, const Engine::Impl&, Span<Offer>, Arena&, Ranked* items, size_t count);

// The scope has the kernel chosen.
Recipe makeRecipe(const Query&, const Pack&, Scope&, uint32_t kernel);

}  // namespace ukd::core
