// Reads FlatBuffers that nobody has verified. Every read is checked against the buffer's end, and needs no alignment.
// Offsets only lead forward, so no walk can loop; but tables may be shared, so a reader must limit what it copies.
#pragma once

#include <cstring>
#include <type_traits>

#include "ukd_select.h"

namespace ukd::flatbuffer {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8, "needs a 64-bit little-endian machine");

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse() { throw Error("the bytes are not a whole FlatBuffer"); }

template <class T> T load(const char* at) {
    if constexpr (std::is_same_v<T, bool>) {
        return *at != 0;
    } else {
        T value;
        std::memcpy(&value, at, sizeof value);
        return value;
    }
}

// A place in a buffer. Positions have 64 bits and offsets 32, so that no sum overflows.
struct Cursor {
    std::string_view buffer;
    size_t position = 0;

    const char* need(size_t bytes) const {
        if (position + bytes > buffer.size()) refuse();
        return buffer.data() + position;
    }
    template <class T> T read() const { return load<T>(need(sizeof(T))); }
    Cursor operator+(size_t bytes) const { return {buffer, position + bytes}; }
    Cursor follow() const { return *this + read<uint32_t>(); }
};

class Table;

// A vector of numbers or of tables. Its whole extent is checked at once; the caller keeps an index below `size()`.
template <class T> class Vector {
public:
    Vector() = default;
    explicit Vector(Cursor at) : first_(at + 4), size_(at.read<uint32_t>()) { first_.need(size_ * step); }

    size_t size() const { return size_; }
    const char* bytes() const { return first_.buffer.data() + first_.position; }
    T operator[](size_t index) const {
        if constexpr (std::is_same_v<T, Table>) {
            return T((first_ + index * step).follow());
        } else {
            return load<T>(bytes() + index * step);
        }
    }

private:
    static constexpr size_t step = std::is_same_v<T, Table> ? 4 : sizeof(T);
    Cursor first_;
    size_t size_ = 0;
};

// Fields go by slot. An absent table, vector or string reads as an empty one; `has` tells them apart.
class Table {
public:
    Table() = default;
    explicit Table(Cursor at) : at_(at) {
        const int64_t position = static_cast<int64_t>(at.position) - at.read<int32_t>();
        if (position < 0) refuse();
        const Cursor vtable{at.buffer, static_cast<size_t>(position)};
        const size_t bytes = vtable.read<uint16_t>();
        if (bytes < 4) refuse();
        offsets_ = vtable.need(bytes) + 4;
        slots_ = (bytes - 4) / 2;
    }

    static Table root(const void* bytes, size_t size) {
        if (!bytes) refuse();
        return Table(Cursor{{static_cast<const char*>(bytes), size}}.follow());
    }

    bool has(size_t slot) const { return offset(slot) != 0; }

    // A number, or a struct of them.
    template <class T> T scalar(size_t slot, T absent = {}) const { return has(slot) ? field(slot).read<T>() : absent; }
    Table table(size_t slot) const { return has(slot) ? Table(field(slot).follow()) : Table(); }
    template <class T> Vector<T> vector(size_t slot) const {
        return has(slot) ? Vector<T>(field(slot).follow()) : Vector<T>();
    }
    std::string_view string(size_t slot) const {
        const auto text = vector<char>(slot);
        return {text.bytes(), text.size()};
    }

    // The layout of a table that is not absent: its vtable, its own size in bytes, and where a field is.
    std::string_view vtable() const { return {offsets_ - 4, load<uint16_t>(offsets_ - 4)}; }
    size_t size() const { return load<uint16_t>(offsets_ - 2); }
    size_t offset(size_t slot) const { return slot < slots_ ? load<uint16_t>(offsets_ + 2 * slot) : 0; }
    Cursor field(size_t slot) const { return at_ + offset(slot); }

private:
    Cursor at_;
    const char* offsets_ = nullptr;
    size_t slots_ = 0;
};

}  // namespace ukd::flatbuffer
