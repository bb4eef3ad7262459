// The shapes of the data in generated/, which the rest of this folder runs.
#pragma once

#include "generated/registry.h"

// Puts a file's bytes, and a zero after them, in the program. That takes no time to compile, however long it is.
#define UKD_EMBED(name, file)                                                                                   \
    asm(".pushsection .rodata\n.balign 64\n.globl " #name "\n.hidden " #name "\n" #name ":\n.incbin \"" file \
        "\"\n.byte 0\n.popsection")

namespace ukd::core {

extern const Span<Text> allWords;  // In order of their bytes.

using Indices = Span<uint32_t>;
using Test = bool (*)(Scope&);
constexpr uint32_t none = UINT32_MAX;

// Targets

enum Backend { hip, cuda, cpu };

// The facts of one arch, or of any whose name starts in one way. An option has "{arch}" in the place of the arch.
struct KnownTarget {
    std::string_view name;
    bool isPrefix;
    Backend backend;
    Device device;
    Span<std::string_view> options;
};
extern const Span<KnownTarget> knownTargets;  // The first that fits is the one.

// Archs that every engine treats alike: one by name, or else any "sm_" from a number on, or else any at all.
struct ArchClass {
    std::string_view name;
    int fromSm;
};
extern const Span<ArchClass> archClasses;  // The first that fits is the one.

// Patterns

struct Link {
    uint64_t edge;
    uint32_t slot;
    bool isOptional;
};

// One node of a pattern. `opBits` is 0 for "any". A node that is skipped gives two slots one tensor.
struct Step {
    uint64_t opBits;
    Span<Link> inputs, outputs;
    uint32_t bypassOperand = none, bypassResult = none;
};

// A pattern's tail, which has its last slot. `outside` has a bit for each step that is not in it.
struct TailSlots {
    uint32_t start = none, operand = none, result = none;
    uint64_t outside = 0;
    bool isTaken = false;
};

struct Pattern {
    Span<Step> steps;
    uint32_t slotCount, mostNodes;
    TailSlots tail = {};
};

// Code

// A define has a function for its value, or else its whole line.
struct Define {
    std::string_view text;
    Any (*value)(Scope&) = nullptr;
};

// A program for one back end. The defines go between `head` and `tail`.
struct Assembled {
    std::string_view head, tail;
    Span<Header> headers;
    Span<std::string_view> flags;
};

struct BuiltObject {
    std::string_view builtFor;
    // It runs on these archs, or on any if there are none, unless the device has one of the clashing features.
    Span<std::string_view> archs, clashes;
    CodeObject object;
};

// HIP C++ for each GPU back end, or else code objects.
struct Source {
    const char* entry;
    Span<Assembled> programs;
    Span<BuiltObject> objects;
};

// Generated code tells this of one kernel's launches.
class Launcher {
public:
    virtual void launch(size_t index, std::array<Int, 3> grid, std::array<Int, 3> block, Int sharedMemBytes) = 0;
    virtual void pointer(std::string_view name, Int uid) = 0;
    virtual void tensorMap(std::string_view name, Int uid, std::initializer_list<Any> arrays,
                           std::initializer_list<Any> numbers) = 0;
    virtual void workspace(std::string_view name) = 0;
    virtual void tail(std::string_view name, NodeRef) = 0;
    virtual void prepared(std::string_view name) = 0;
    virtual void prepares() = 0;  // It is said of the last launch.
    virtual void preparedBytes(Int) = 0;
    // It is the value of the tensor `uid` if that is known. An array is padded to `length`.
    virtual void scalar(std::string_view name, ScalarType, Any value, Int uid = {}, size_t length = 0) = 0;
    virtual void inPlace(Int output, Int input) = 0;

protected:
    ~Launcher() = default;
};

// Packs

// Clauses that read the same fields of a kernel. Kernels that agree in those fields are a class, which has one of
// them as its example, and a bitset of the pack's kernels. There are no examples where classes would be too many.
struct KernelTest {
    Test holds;
    Indices examples;
    const uint64_t* classes;
};

struct KnobTarget {
    uint32_t slot, attribute;
};

struct Pack {
    const Pattern* pattern;
    uint64_t stepsPerAssignment;
    uint32_t firstKernel, kernelCount;
    Span<std::string_view> relaxations;
    Test admitsGraph;
    Span<Test> matchers;
    Test takesTensors;
    Span<KernelTest> criteria, limits;
    Int (*workspaceBytes)(Scope&);
    void (*launches)(Scope&, Launcher&);
    Span<KnobTarget> knobTargets;  // One for each run-time knob.
};

// Models

// Trees as leaf masks. A word has a bit for each of up to 63 leaves, and a top bit that is worth nothing. For each
// range of a feature's values, a row has the leaves that are still possible. The AND of the rows leaves one in a tree.
struct Forest {
    static constexpr size_t block = 4;  // `words` is a multiple of this.
    size_t words;
    double base;
    Indices starts;        // The first row of each feature, and then the number of rows.
    const double* bounds;  // The highest value of each row.
    const uint64_t *rows, *allLeaves;
    const double* leaves;  // 64 for each word.
};

// Rows of numbers in ascending order. `values` has an index for each.
struct Keys {
    Indices features;
    const double* rows;
    Indices values;
};

struct StaticOrder {
    const uint32_t* standings;
};

struct Formula {};

// `kernelRows` has the row of `kernelLeaves` for each kernel, or `none` if the model does not know the kernel.
// Training demotes the kernels that failed, and those have higher `demotions`. It is null unless kernels may be
// skipped.
struct Trees {
    const Forest* forest;
    const uint32_t* kernelRows;
    const uint64_t* kernelLeaves;
    const uint32_t* demotions;
};

struct GroupedTrees {
    const Forest* forest;
    Keys groups;
    Span<const Forest*> forests;
};

struct LookUp {
    Span<Span<double>> boundaries;
    Keys keys;
    const double* scores;
};

struct Term {
    uint32_t feature;
    bool takesLog;
    double mean, scale, low, high;
};

// A line is a floor, an intercept, and a weight for each term.
struct Linear {
    Span<Term> terms;
    Span<Keys> levels;  // A later match replaces an earlier one.
    const double* lines;
    uint32_t fallback;
};

struct Layer {
    const float* weights;
    Span<float> biases;
};

struct Networks {
    Span<Term> inputs;
    size_t width;
    Span<Span<Layer>> networks;
    double mean, scale;
};

// A function that writes some of a model's features into a row, and where it writes them. Unknown is NaN.
struct Features {
    void (*write)(Scope&, double* row) = nullptr;
    Indices positions;
};
template <class T> double feature(T x) { return x.known ? x.value : NAN; }
inline double feature(Any x) { return x.kind == Any::unknown ? NAN : x.kind == Any::real ? x.fraction : x.number; }

struct PackFeatures {
    bool isUsable;
    Features ofGraph = {}, ofPack = {}, ofKernel = {};
};

struct Heuristic {
    enum Transform { identity, log, log1p, exp, sqrt };
    enum Calibration { uncalibrated, tflops, time };

    std::variant<StaticOrder, Formula, Trees, GroupedTrees, LookUp, Linear, Networks> method;
    bool prefersLow;
    Transform transform;
    Calibration calibration;
    size_t featureCount;
    Span<PackFeatures> packs;
};
using Chain = Span<const Heuristic*>;

// Engines

// An engine on one class of archs.
struct Profile {
    Span<const uint64_t*> kernels;  // For each pack, the bitset of its kernels that are offered, or null for none.
    Chain ranking, calibratedRanking, estimate;
};

struct RuntimeKnob {
    std::string_view name;
    double low, high;
};

}  // namespace ukd::core

struct ukd::Engine::Impl {
    int rootRank;
    uint64_t opBits;  // The ops that its patterns start from.
    size_t letCount;
    Span<core::Pack> packs;
    Span<const core::Profile*> profiles;  // One for each of `archClasses`.

    Span<std::string_view> fields;
    core::Indices fieldKnobs;
    Span<core::RuntimeKnob> runtimeKnobs;

    // Kernels are numbered through the packs. Each has a row of `cells`, which index `values`. The values of one field
    // ascend. A standing is a place in the order by priority and id.
    const core::Any* values;
    const uint32_t *cells, *standings;
    // Kernel k's id and then its name are between places k and k + 1 of `nameStarts`.
    const char* names;
    const uint32_t* nameStarts;
    // From its start, a kernel has this for each launch: a source, a count, and then so many defines.
    const uint32_t *codeStarts, *code;
    Span<core::Source> sources;
    Span<core::Define> defines;
};
