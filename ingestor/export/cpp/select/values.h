// The values of ukd's expression language. Each type has a value that means "unknown", which is its default.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "ukd_select.h"

// For what is shorter than a call. A compiler takes the late clauses of a matcher for rare, and would not inline it.
#ifdef __OPTIMIZE__
#define UKD_INLINE [[gnu::always_inline]] inline
#else
#define UKD_INLINE inline
#endif

namespace ukd::core {

using namespace std::string_view_literals;

// Memory that is freed all at once. Nothing in it is destroyed.
class Arena {
public:
    Arena() {}
    Arena(const Arena&) = delete;
    ~Arena();

    // The items are not initialised.
    template <class T> T* allocate(size_t count) {
        const size_t bytes = (count * sizeof(T) + 15) & ~size_t{15};
        if (bytes > left_) return static_cast<T*>(grow(bytes));
        left_ -= bytes;
        return reinterpret_cast<T*>(block_ + left_);
    }
    template <class T> T* copy(const T* items, size_t count) {
        T* copied = allocate<T>(count);
        if (count) std::memcpy(static_cast<void*>(copied), items, count * sizeof(T));
        return copied;
    }
    template <class T> T* keep(const T& item) { return new (allocate<T>(1)) T(item); }

private:
#ifdef __SANITIZE_ADDRESS__
    static constexpr size_t blockBytes = 1;  // The sanitizer then knows the bounds of each request.
#else
    static constexpr size_t blockBytes = 8192;
#endif
    void* grow(size_t bytes);

    alignas(16) char first_[blockBytes];
    char* block_ = first_;
    size_t left_ = blockBytes;
    void* newest_ = nullptr;
};

template <class T> struct Maybe {
    constexpr Maybe() = default;
    constexpr explicit Maybe(T value, bool known = true) : value(value), known(known) {}
    T value{};
    bool known = false;
};
using Int = Maybe<int64_t>;
using Float = Maybe<double>;

struct Bool {
    constexpr Bool() = default;
    constexpr explicit Bool(bool value, bool known = true) : value(known && value), known(known) {}
    bool value = false, known = false;
};

// A string. Each one that the export knows of is a single object, so that comparing addresses is enough.
struct Word {
    std::string_view text;
    bool mayBeCode;          // Whether a define may have this value.
    bool isForeign = false;  // It came from a graph, a device or a knob, and is none of those objects.
};
using Text = const Word*;

// The text must outlive the result.
Text intern(std::string_view, Arena&);

// An unknown array has no items.
struct Array {
    constexpr Array() = default;
    constexpr Array(const int64_t* items, size_t size) : items(items), size(size), known(true) {}
    template <size_t count> constexpr explicit Array(const int64_t (&items)[count]) : Array(items, count) {}
    const int64_t* begin() const { return items; }
    const int64_t* end() const { return items + size; }
    int64_t operator[](size_t index) const { return items[index]; }

    const int64_t* items = nullptr;
    uint32_t size = 0;
    bool known = false;
};

// An unknown tensor or node is an object whose fields are all unknown, so that reading one needs no test.
struct TensorData;
struct NodeData;
extern const TensorData noTensor;
extern const NodeData noNode;
using TensorRef = const TensorData*;
using NodeRef = const NodeData*;

// A value whose type is not known until it is read.
struct Any {
    enum Kind : uint8_t { unknown, boolean, whole, real, text, array, tensor, node };

    constexpr Any() : number(0) {}
    constexpr Any(Bool x) : number(x.value), kind(x.known ? boolean : unknown) {}
    constexpr Any(Int x) : number(x.value), kind(x.known ? whole : unknown) {}
    constexpr Any(Float x) : fraction(x.value), kind(x.known ? real : unknown) {}
    constexpr explicit Any(const Word& x) : address(&x), kind(text) {}
    constexpr Any(Array x) : address(x.items), size(x.size), kind(x.known ? array : unknown) {}
    Any(Text x) : address(x), kind(x ? text : unknown) {}
    Any(TensorRef x) : address(x), kind(x != &noTensor ? tensor : unknown) {}
    Any(NodeRef x) : address(x), kind(x != &noNode ? node : unknown) {}

    union {
        int64_t number;
        double fraction;
        const void* address;
    };
    uint32_t size = 0;
    Kind kind = unknown;
};

// The value, or unknown if it has another type.
template <class T> UKD_INLINE T as(const Any& x) {
    using std::is_same_v;
    if constexpr (is_same_v<T, Bool>) return Bool(x.number != 0, x.kind == Any::boolean);
    else if constexpr (is_same_v<T, Int>) return Int(x.number, x.kind == Any::whole);
    else if constexpr (is_same_v<T, Float>) return Float(x.fraction, x.kind == Any::real);
    else if constexpr (is_same_v<T, Text>) return x.kind == Any::text ? static_cast<T>(x.address) : nullptr;
    else if constexpr (is_same_v<T, TensorRef>) return x.kind == Any::tensor ? static_cast<T>(x.address) : &noTensor;
    else if constexpr (is_same_v<T, NodeRef>) return x.kind == Any::node ? static_cast<T>(x.address) : &noNode;
    else if constexpr (is_same_v<T, Any>) return x;
    else return x.kind == Any::array ? Array(static_cast<const int64_t*>(x.address), x.size) : Array();
}
template <class... Kinds> Any onlyIf(Any x, Kinds... kinds) { return ((x.kind == kinds) || ...) ? x : Any(); }

template <class T> bool isKnown(const T& x) { return x.known; }
inline bool isKnown(const Any& x) { return x.kind != Any::unknown; }
inline bool isKnown(Text x) { return x; }
inline bool isKnown(TensorRef x) { return x != &noTensor; }
inline bool isKnown(NodeRef x) { return x != &noNode; }
UKD_INLINE bool isTrue(Bool x) { return __builtin_expect(x.value, 1); }
UKD_INLINE bool isFalse(Bool x) { return __builtin_expect(x.known && !x.value, 1); }

struct GraphData;
struct Device;

// What expressions read: a graph, a device, the nodes and tensors that a pattern bound, and one kernel.
// It also keeps the value of each `let` name, which is worked out when it is first needed.
struct Scope {
    static constexpr uint32_t anyKernel = 1;

    Scope(Arena& arena, const GraphData* graph, const Device* device, const void* const* slots, size_t letCount)
        : arena(&arena), graph(graph), device(device), slots(slots), letCount(letCount),
          lets(arena.allocate<Any>(letCount)), stamps(arena.allocate<uint32_t>(letCount)) {
        forget();
    }
    // A copy that one thread may change while others read the original.
    Scope forked(Arena& other) const {
        Scope fork = *this;
        fork.arena = &other, fork.lets = other.copy(lets, letCount), fork.stamps = other.copy(stamps, letCount);
        return fork;
    }
    void forget() { std::memset(stamps, 0, letCount * sizeof *stamps); }

    TensorRef tensor(size_t slot) const { return static_cast<TensorRef>(slots[slot]); }
    NodeRef node(size_t slot) const { return static_cast<NodeRef>(slots[slot]); }
    template <class T> UKD_INLINE T kernel(size_t field) const { return as<T>(values[cells[field]]); }

    // `stamp` is `anyKernel`, or `thisKernel` for a name that reads the kernel.
    bool knows(size_t let, uint32_t stamp) const { return stamps[let] == stamp; }
    template <class T> T recall(size_t let) const { return as<T>(lets[let]); }
    template <class T> T keep(size_t let, uint32_t stamp, T value) {
        lets[let] = value, stamps[let] = stamp;
        return value;
    }

    Arena* arena;
    const GraphData* graph;
    const Device* device;
    const void* const* slots;
    size_t letCount;
    Any* lets;
    uint32_t* stamps;
    // The kernel's metadata is a row of indices into the values that its engine's kernels have.
    const Any* values = nullptr;
    const uint32_t* cells = nullptr;
    uint32_t thisKernel = 0;
};

}  // namespace ukd::core
