// What -fsanitize=thread calls before each access to memory. Those to shared memory go on to cpu_races.h.
#pragma once

#define UKD_UNWATCHED __attribute__((no_sanitize("thread"), noinline))
#define UKD_REPORT(address, size, kind)                                                                         \
    if (const auto& spans = ukd_cpu::module.watched;                                                            \
        size_t(address) - spans[0].start < spans[0].bytes || size_t(address) - spans[1].start < spans[1].bytes) \
    ukd_cpu::module.access(size_t(address), size, ukd_cpu::Access::kind, __builtin_return_address(0))

#ifdef UKD_WATCHED
#define UKD_HOOK extern "C" UKD_UNWATCHED __attribute__((used, externally_visible, no_sanitize("alignment")))
#define UKD_HOOKS(prefix, size)                                                      \
    UKD_HOOK void prefix##read##size(void* at) { UKD_REPORT(at, size, read); }       \
    UKD_HOOK void prefix##write##size(void* at) { UKD_REPORT(at, size, write); }
UKD_HOOKS(__tsan_, 1) UKD_HOOKS(__tsan_, 2) UKD_HOOKS(__tsan_, 4) UKD_HOOKS(__tsan_, 8) UKD_HOOKS(__tsan_, 16)
#ifdef __clang__
UKD_HOOKS(__tsan_unaligned_, 2) UKD_HOOKS(__tsan_unaligned_, 4) UKD_HOOKS(__tsan_unaligned_, 8) UKD_HOOKS(__tsan_unaligned_, 16)
#endif
UKD_HOOK void __tsan_read_range(void* at, long size) { UKD_REPORT(at, size, read); }
UKD_HOOK void __tsan_write_range(void* at, long size) { UKD_REPORT(at, size, write); }
UKD_HOOK void __tsan_init() {}
UKD_HOOK void __tsan_vptr_update(void*, void*) {}
UKD_HOOK void __tsan_vptr_read(void*) {}

// The compiler leaves these to the C library, so the linker sends them here first.
extern "C" void *__real_memmove(void*, const void*, size_t), *__real_memset(void*, int, size_t);
UKD_HOOK void* __wrap_memmove(void* to, const void* from, size_t size) {
    UKD_REPORT(from, size, read);
    UKD_REPORT(to, size, write);
    return __real_memmove(to, from, size);
}
UKD_HOOK void* __wrap_memset(void* to, int byte, size_t size) {
    UKD_REPORT(to, size, write);
    return __real_memset(to, byte, size);
}
UKD_HOOK void* __wrap_memcpy(void*, const void*, size_t) __attribute__((alias("__wrap_memmove")));
UKD_HOOK void* __tsan_memcpy(void*, const void*, size_t) __attribute__((alias("__wrap_memmove")));
UKD_HOOK void* __tsan_memmove(void*, const void*, size_t) __attribute__((alias("__wrap_memmove")));
UKD_HOOK void* __tsan_memset(void*, int, size_t) __attribute__((alias("__wrap_memset")));

// A copy of one word becomes a plain access. GCC would write a longer one out in place, where nothing sees it.
__attribute__((always_inline)) inline void* ukd_memcpy(void* to, const void* from, size_t size) {
    const bool is_word = __builtin_constant_p(size) && size <= 8 && !(size & (size - 1));
    return is_word ? __builtin_memcpy(to, from, size) : memcpy(to, from, size);
}
#define __builtin_memcpy ukd_memcpy
#define __builtin_memset memset

// The compiler's own atomics, such as __atomic_fetch_add. They take long to compile, and few kernels use them.
#ifdef UKD_WATCHED_ATOMICS
#define UKD_UPDATE(bits, T, name, result)                                          \
    UKD_HOOK T __tsan_atomic##bits##_##name(volatile void* at, T value, int order) { \
        if (order > __ATOMIC_ACQUIRE) ukd_cpu::module.fence();                     \
        UKD_REPORT(at, sizeof(T), atomic);                                         \
        const T old = *(T*)at;                                                     \
        return *(T*)at = (result), old;                                            \
    }
#define UKD_ATOMICS(bits, T)                                                                                         \
    UKD_UPDATE(bits, T, exchange, value) UKD_UPDATE(bits, T, fetch_add, old + value)                                 \
    UKD_UPDATE(bits, T, fetch_sub, old - value) UKD_UPDATE(bits, T, fetch_and, old & value)                          \
    UKD_UPDATE(bits, T, fetch_or, old | value) UKD_UPDATE(bits, T, fetch_xor, old ^ value)                           \
    UKD_UPDATE(bits, T, fetch_nand, ~(old & value))                                                                  \
    UKD_HOOK T __tsan_atomic##bits##_load(const volatile void* at, int) {                                            \
        UKD_REPORT(at, sizeof(T), atomic);                                                                           \
        return *(T*)at;                                                                                              \
    }                                                                                                                \
    UKD_HOOK void __tsan_atomic##bits##_store(volatile void* at, T value, int order) {                               \
        __tsan_atomic##bits##_exchange(at, value, order);                                                            \
    }                                                                                                                \
    UKD_HOOK T __tsan_atomic##bits##_compare_exchange_val(volatile void* at, T expected, T value, int order, int) {  \
        return __tsan_atomic##bits##_exchange(at, *(T*)at == expected ? value : *(T*)at, order);                     \
    }                                                                                                                \
    UKD_HOOK bool __tsan_atomic##bits##_compare_exchange_strong(volatile void* at, void* seen, T value, int order, int) { \
        const T expected = *(T*)seen;                                                                                \
        return (*(T*)seen = __tsan_atomic##bits##_compare_exchange_val(at, expected, value, order, 0)) == expected;  \
    }                                                                                                                \
    UKD_HOOK bool __tsan_atomic##bits##_compare_exchange_weak(volatile void* at, void* seen, T value, int order, int) { \
        return __tsan_atomic##bits##_compare_exchange_strong(at, seen, value, order, 0);                             \
    }
UKD_ATOMICS(8, unsigned char) UKD_ATOMICS(16, unsigned short) UKD_ATOMICS(32, unsigned) UKD_ATOMICS(64, size_t)
UKD_HOOK void __tsan_atomic_thread_fence(int) { ukd_cpu::module.fence(); }
UKD_HOOK void __tsan_atomic_signal_fence(int) {}
#undef UKD_ATOMICS
#undef UKD_UPDATE
#endif

#undef UKD_HOOKS
#undef UKD_HOOK
#endif
