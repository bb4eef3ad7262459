// Writes the kind and size of each of the entry point's parameters into the binary, where binary.py finds them.
#pragma once

namespace ukd_signature {

template <class T> constexpr char kind = __is_class(T) || __is_union(T) ? 'v' : 'i';
template <class T> constexpr char kind<T*> = 'p';
template <> inline constexpr char kind<float> = 'f';
template <> inline constexpr char kind<double> = 'f';

template <class T, int Place> constexpr char digit = '0' + sizeof(T) / Place % 10;

template <class Function> struct Record;

template <class... Parameters>
struct Record<void(Parameters...)> {
    char marker[14] = {'u', 'k', 'd', '-', 's', 'i', 'g', 'n', 'a', 't', 'u', 'r', 'e', ':'};
    char fields[sizeof...(Parameters) + 1][6] = {
        {kind<Parameters>, digit<Parameters, 10000>, digit<Parameters, 1000>, digit<Parameters, 100>,
         digit<Parameters, 10>, digit<Parameters, 1>}...,
        {';'}};
};

}  // namespace ukd_signature

#define UKD_RECORD_SIGNATURE(entry) \
    __attribute__((used)) __device__ ukd_signature::Record<decltype(entry)> ukd_recorded_signature{};
