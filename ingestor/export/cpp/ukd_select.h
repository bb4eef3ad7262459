// The selection library: which kernels apply to a hipDNN graph, how they rank, and how each is launched.
//
//     const ukd::Target target = ukd::Target::named("gfx942");
//     const ukd::Graph graph(bytes, size);
//     const ukd::Catalog catalog = ukd::engines()[0].select(graph, target);
//     if (const auto best = catalog.best()) launch(catalog.recipe(*best));
//
// Nothing here changes once it is made, so any number of threads may share any object. Nothing needs a GPU.
// Views and pointers are of static data, unless a comment names what they must not outlive.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace ukd {

// A fault in what the caller gave: a graph's bytes, a target's name, a knob or a relaxation.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// A view of consecutive items.
template <class T> class Span {
public:
    constexpr Span() = default;
    constexpr Span(const T* data, size_t size) : data_(data), size_(size) {}
    template <class Items, class = decltype(static_cast<const T*>(std::data(std::declval<const Items&>())))>
    constexpr Span(const Items& items) : Span(std::data(items), std::size(items)) {}

    constexpr const T* data() const { return data_; }
    constexpr const T* begin() const { return data_; }
    constexpr const T* end() const { return data_ + size_; }
    constexpr size_t size() const { return size_; }
    constexpr bool empty() const { return size_ == 0; }
    constexpr const T& operator[](size_t index) const { return data_[index]; }

private:
    const T* data_ = nullptr;
    size_t size_ = 0;
};

// The value of a metadata field or a knob. The first alternative means that there is none.
using Value = std::variant<std::monostate, bool, int64_t, double, std::string_view, Span<int64_t>>;

struct NamedValue {
    std::string_view name;
    Value value;
};

// The version of ukd that exported this library.
const char* version();

// Devices

// What a device reports about itself. A criterion reads an absent fact as unknown.
struct DeviceFacts {
    std::string arch;  // Such as "gfx942:sramecc+:xnack-". It also decides the launch limits and the compiler.
    int64_t warpSize = 0;
    int64_t ldsSize = 0;  // The most shared memory that one block may use, in bytes.
    std::optional<int64_t> cuCount, totalGlobalMem;
    std::optional<int64_t> memoryBusWidth, memoryClockRate;  // In bits and kHz.
    std::optional<int64_t> pciChipId;
};

// A device to select for. Make it once: it holds all the work that does not depend on a graph. Copies share that.
class Target {
public:
    // Both throw Error unless the arch is spelt like one. A named target has its vendor's published figures.
    explicit Target(DeviceFacts facts);
    static Target named(std::string_view arch);

    const DeviceFacts& facts() const;

    struct Impl;
    std::shared_ptr<const Impl> impl;
};

// Graphs

// A tensor that the caller supplies or receives. It must not outlive its graph.
struct Tensor {
    int64_t uid;
    std::string_view name;
    std::string_view dtype;       // As descriptors spell it, such as "BFLOAT16".
    Span<int64_t> dims, strides;  // Strides count elements.
    int64_t elementBytes;         // 0 for a type that is narrower than a byte.
    int64_t alignment;
    bool isRuntimePassByValue;
};

// A graph in hipDNN's binary form. It must not outlive the bytes, which need no alignment.
class Graph {
public:
    // Checks every byte that it will read, and throws Error unless they are a sound graph.
    Graph(const void* bytes, size_t size);
    Graph(Graph&&) noexcept;
    ~Graph();

    // In order of uid. Virtual tensors and constants are in neither list.
    std::vector<Tensor> inputs() const;
    std::vector<Tensor> outputs() const;

    struct Impl;
    std::unique_ptr<const Impl> impl;
};

// Launches

enum class ScalarType { i32, u32, i64, f32 };

struct Argument {
    enum class Kind {
        pointer,        // The address of the tensor `uid`, or null when there is no `uid`.
        workspace,      // The address of the workspace.
        prepared,       // The address of the prepared memory. See `Recipe`.
        scalar,         // `bytes`: one number of `type`, or an array of them that is passed by value.
        runtimeScalar,  // The value of the pass-by-value tensor `uid`, as `type`.
        // A CUtensorMap of the tensor `uid`, which the caller encodes. `bytes` holds int64_t: five each, padded with
        // zeros, for the UDD's dims, strides, box, steps, lower_corner and upper_corner, and then one each for the
        // bytes of an element, swizzle, round_to_tf32 and whether the map is of the im2col kind.
        tensorMap,
        sides,  // One value with 8 bytes for each of `parts`, or for one if there are none. A scalar starts its 8.
    };

    std::string_view name;
    Kind kind;
    ScalarType type;
    std::optional<int64_t> uid;
    std::string bytes;
    std::vector<Argument> parts = {};
};

// A file that a program includes by `name`.
struct Header {
    const char* name;
    const char* text;
};

// All that HIPRTC is given, or NVRTC for an NVIDIA target. The binary records the entry point's parameters as
// "ukd-signature:", then a signature, then ";". A signature has a letter and five digits for each parameter: p for
// a pointer, i for an integer, f for a float or v for any other value, and then its size in bytes.
struct Program {
    std::string main;
    Span<Header> headers;
    std::vector<std::string> options;
};

// An AMD code object that runs on the target, and the entry point's signature according to its notes.
struct CodeObject {
    std::string_view bytes;
    std::string_view signature;
};

struct Launch {
    std::variant<Program, CodeObject> code;
    const char* entry;
    std::array<uint32_t, 3> grid, block;
    uint32_t sharedMemBytes;
    std::vector<Argument> arguments;
};

// An output and an input that may be given the very same memory, if their layouts are the same.
struct InPlace {
    int64_t output, input;
};

// One kernel's launches for one graph, in order. There are none when the outputs are empty. It may outlive the graph.
struct Recipe {
    std::vector<Launch> launches;
    int64_t workspaceBytes = 0;  // The workspace is aligned to 16 bytes.
    std::vector<InPlace> inPlace;
    // So many launches at the start write only the prepared memory, which is the last bytes of the workspace. A caller
    // whose tensors for those launches are constant may run them once, on memory of its own, and leave those bytes out.
    size_t preparing = 0;
    int64_t preparedBytes = 0;
};

// Selection

struct Kernel {
    std::string_view name;
    std::string_view id;
    Span<std::string_view> relaxations;
    uint32_t index;  // Its place among its engine's kernels.
};

struct Candidate {
    Kernel kernel;
    std::optional<double> score;  // Absent where no heuristic gives one.
};

// What a caller may set for one graph: one of `values`, or for a run-time knob a number in `range`.
struct Knob {
    std::string_view name;
    Value defaultValue;  // None if the best kernel lacks the field, or the graph leaves the attribute unset.
    std::vector<Value> values;
    std::optional<std::array<double, 2>> range;
};

// A pack is left out unless each of its relaxations is in `allow`, or is the value of one of `knobs`.
// A catalog must not outlive what these view.
struct Options {
    Span<NamedValue> knobs;
    Span<std::string_view> allow;
    std::optional<int64_t> maxWorkspace;
};

struct Engine;

// The kernels of one engine that apply to one graph. It must not outlive the graph.
// Each call works out only what it gives, so keep an answer that you need twice.
class Catalog {
public:
    struct Impl;
    explicit Catalog(std::unique_ptr<const Impl>);
    Catalog(Catalog&&) noexcept;
    Catalog& operator=(Catalog&&) noexcept;
    ~Catalog();

    const Engine& engine() const;
    std::optional<Candidate> best() const;
    std::vector<Candidate> candidates() const;  // Best first.
    std::vector<Knob> knobs() const;            // Their values are not narrowed by the knobs that are set.

    // For a candidate of this catalog. `recipe` throws Error for a kernel whose code cannot run on the target.
    int64_t workspaceBytes(const Candidate&) const;
    Recipe recipe(const Candidate&) const;

private:
    std::unique_ptr<const Impl> impl_;
};

struct Engine {
    const char* name;
    int64_t id;
    Span<std::string_view> behaviorNotes;
    Span<std::string_view> relaxations;  // All that its packs state.
    bool hasSources;                     // Whether any of its kernels is compiled at run time.

    // It ranks nothing, and stops at the first kernel that applies. Both throw Error for a knob or a relaxation
    // that no engine has, and for a run-time knob outside its range.
    bool isApplicable(const Graph&, const Target&, const Options& = {}) const;
    Catalog select(const Graph&, const Target&, const Options& = {}) const;

    // The fields that one of this engine's kernels has.
    std::vector<NamedValue> metadata(const Kernel&) const;

    struct Impl;
    const Impl* impl;
};

Span<Engine> engines();  // In order of their names.

// Engines are ordered by their estimate of their speed, or by their best kernel's score.
enum class EngineOrder { estimate, score };

// A catalog for each engine that applies, best first. `preferred`, or else the graph's preferred engine, leads.
std::vector<Catalog> select(const Graph&, const Target&, const Options& = {}, const Engine* preferred = nullptr,
                            EngineOrder = EngineOrder::estimate);

}  // namespace ukd
