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
#undef UKD_HOOKS
#undef UKD_HOOK
#endif
