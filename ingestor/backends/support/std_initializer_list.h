// std::initializer_list, in the layout that compilers expect. NVRTC has its own.
#pragma once

#ifndef UKD_CUDA
namespace std {
template <class T>
class initializer_list {
    const T* first;
    size_t count;
    constexpr initializer_list(const T* first, size_t count) : first(first), count(count) {}

public:
    constexpr initializer_list() : first(nullptr), count(0) {}
    constexpr size_t size() const { return count; }
    constexpr const T* begin() const { return first; }
    constexpr const T* end() const { return first + count; }
};
}  // namespace std
#endif
