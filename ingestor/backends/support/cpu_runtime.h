// Runs a launch one block at a time. A thread keeps a fiber only once it has to wait for another thread.
// This file is compiled once, as a kernel would be, and serves every kernel in the process.
#include <stdio.h>
#include <sys/mman.h>

#include "cpu_matrix.h"
#include "cpu_order.h"
#include "cpu_races.h"
#include "empty.h"

// Saves the registers that a call preserves, stores the stack pointer, and resumes another stack.
extern "C" void ukd_switch(void** save, void* resume) asm("ukd_switch") __attribute__((visibility("hidden")));

#if defined(__x86_64__)
constexpr int frame_words = 8, return_word = 6;
asm(R"(
    .text
    .p2align 4
ukd_switch:
    pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
    movq %rsp, (%rdi)
    movq %rsi, %rsp
    popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
    ret
)");
#elif defined(__aarch64__)
constexpr int frame_words = 20, return_word = 11;
asm(R"(
    .text
    .p2align 4
ukd_switch:
    sub sp, sp, #160
    stp x19, x20, [sp, #0]
    stp x21, x22, [sp, #16]
    stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]
    stp x27, x28, [sp, #64]
    stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96]
    stp d10, d11, [sp, #112]
    stp d12, d13, [sp, #128]
    stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, #0]
    ldp x21, x22, [sp, #16]
    ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]
    ldp x27, x28, [sp, #64]
    ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96]
    ldp d10, d11, [sp, #112]
    ldp d12, d13, [sp, #128]
    ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret
)");
#else
#error "the cpu back end runs on x86-64 and 64-bit Arm"
#endif

namespace {

using namespace ukd_cpu;

// A GPU thread may have 512 KiB of its own. Pages that are never touched cost nothing.
constexpr size_t stack_bytes = 640 << 10, guard_bytes = 64 << 10;
// NaN in every floating-point type.
constexpr int poison = 0xff;
constexpr char canary = 0xfe;

struct Thread {
    void* stack_pointer;
    Site site;
    Lanes mask;
    const Product* product;
    unsigned source_lane;
    unsigned long long given;
    Exchanged received;
    const unsigned char* flag;
    unsigned char seen;
};

ukd_cpu::Module* kernel;
uint3 thread_indices[max_threads];
unsigned thread_order[max_threads];
Thread threads[max_threads];
char* stacks[max_threads];
unsigned fibers;
void* host;
char fault[1024];

// The lanes of each warp that wait for their warp, and those that wait for the block, and those that wait for a flag.
Lanes at_warp[max_warps], at_block[max_warps], at_flag[max_warps];
unsigned block_arrivals, block_votes, counted_votes;
Site block_site;
unsigned ready[max_threads], ready_count, resumed;

void abandon() {
    void* abandoned;
    ukd_switch(&abandoned, host);
}

void fail(Site site, const char* cause) {
    const uint3 thread = kernel->thread_index, block = kernel->block_index;
    snprintf(fault, sizeof fault, "%s:%u: %s, in thread (%u, %u, %u) of block (%u, %u, %u)", site.file, site.line,
             cause, thread.x, thread.y, thread.z, block.x, block.y, block.z);
    abandon();
}

void fail_in(unsigned thread, const char* cause) {
    kernel->thread_index = thread_indices[thread];
    fail(threads[thread].site, cause);
}

// races.py turns each <+offset> from the module into a file and a line.
void report(const races::Race* race) {
    if (!race) return;
    const char* const verbs[] = {"reads", "writes", "atomically updates"};
    const races::Event &first = race->first, &second = race->second;
    const uint3 one = thread_indices[first.thread], other = thread_indices[second.thread], block = kernel->block_index;
    const bool one_warp = first.thread / kernel->warp_size == second.thread / kernel->warp_size;
    snprintf(fault, sizeof fault,
             "a race on shared memory in block (%u, %u, %u): thread (%u, %u, %u) %s it<%+d>, "
             "and thread (%u, %u, %u) %s it<%+d>, with no barrier between them%s",
             block.x, block.y, block.z, one.x, one.y, one.z, verbs[first.access], first.place, other.x, other.y, other.z,
             verbs[second.access], second.place,
             one_warp && kernel->in_step ? "; lanes of one wave need __builtin_amdgcn_wave_barrier()" : "");
    abandon();
}

void access(size_t address, size_t bytes, Access kind, void* caller) {
    report(races::access(*kernel, address, bytes, kind, static_cast<char*>(caller) - reinterpret_cast<char*>(kernel)));
}

void multiply_lanes(unsigned first, Lanes members) {
    const unsigned size = kernel->warp_size;
    if (__builtin_popcountll(members) != size)
        fail_in(first + __builtin_ctzll(members), "only some lanes of the wave reach this matrix instruction");
    const Product* parts[64];
    for (unsigned lane = 0; lane < size; ++lane) parts[lane] = threads[first + lane].product;
    if (const unsigned lane = matrix::unrepeated_lane(parts))
        fail_in(first + lane, "on gfx11, lanes 16 to 31 must repeat the A and B of lanes 0 to 15");
    matrix::multiply(parts, size);
}

bool same_operation(const Thread& one, const Thread& other) {
    if (one.site.line != other.site.line || one.site.file != other.site.file) return false;
    return one.product && other.product ? matrix::same_instruction(*one.product, *other.product) : one.product == other.product;
}

// Completes the exchange that a lane waits at, if every lane that it names has arrived or returned.
// Lanes that run in step name none: those that took another branch sit the exchange out.
bool release_lanes(unsigned warp, unsigned leader) {
    const unsigned size = kernel->warp_size, first = warp * size;
    Thread* lanes = threads + first;
    const Lanes mask = lanes[leader].mask, members = mask & at_warp[warp];
    const bool in_step = kernel->in_step || mask == active_lanes;
    if (mask & at_block[warp] && !in_step) return false;
    Lanes votes = 0;
    for (Lanes rest = members; rest; rest &= rest - 1) {
        const Thread& lane = lanes[__builtin_ctzll(rest)];
        if (lane.mask != mask) return false;
        if (in_step && !same_operation(lane, lanes[leader]))
            fail_in(&lane - threads, "other lanes of the wave wait at a different shuffle, vote or matrix instruction, "
                                     "and where branches join again is not imitated");
        if (lane.given) votes |= rest & -rest;
    }
    if (lanes[leader].product) multiply_lanes(first, members);
    for (unsigned i = 0; i < size; ++i) {
        const unsigned own = order::lanes[i];
        if (!(members >> own & 1)) continue;
        const unsigned wanted = lanes[own].source_lane, source = wanted == first_lane ? __builtin_ctzll(members) : wanted % size;
        // What a lane that takes no part holds is undefined.
        lanes[own].received = {members >> source & 1 ? lanes[source].given : ~0ull, members, votes};
        ready[ready_count++] = first + own;
    }
    races::meet_warp(warp, mask, members);
    at_warp[warp] &= ~members;
    return true;
}

// Wakes the lanes whose flags have changed.
bool release_flags(unsigned warp) {
    for (unsigned i = 0; i < kernel->warp_size && at_flag[warp]; ++i) {
        const unsigned lane = order::lanes[i], thread = warp * kernel->warp_size + lane;
        if (!(at_flag[warp] >> lane & 1) || *threads[thread].flag == threads[thread].seen) continue;
        at_flag[warp] &= ~(Lanes(1) << lane);
        ready[ready_count++] = thread;
    }
    return ready_count;
}

// Called when each thread has returned or waits. One warp goes as far as it can before the next moves,
// so that a missing barrier shows.
void release() {
    ready_count = resumed = 0;
    const unsigned size = kernel->warp_size, warps = (kernel->threads + size - 1) / size;
    for (unsigned i = 0; i < warps; ++i) {
        const unsigned warp = order::warps[i];
        if (release_flags(warp)) return;
        if (!at_warp[warp] || at_flag[warp]) continue;
        for (Lanes rest = at_warp[warp]; rest; rest &= rest - 1)
            if (release_lanes(warp, __builtin_ctzll(rest))) return;
        fail_in(warp * size + __builtin_ctzll(at_warp[warp]), "only some threads of the warp reach this shuffle or barrier");
    }
    for (unsigned warp = 0; warp < warps; ++warp) {
        if (at_flag[warp]) fail_in(warp * size + __builtin_ctzll(at_flag[warp]), "no thread is left to end this wait");
        if (at_block[warp] && block_arrivals < kernel->threads)
            fail_in(warp * size + __builtin_ctzll(at_block[warp]), "only some threads of the block reach this barrier");
        at_block[warp] = 0;
    }
    races::meet_block();
    for (; ready_count < block_arrivals; ++ready_count) ready[ready_count] = thread_order[ready_count];
    counted_votes = block_votes;
    block_arrivals = block_votes = 0;
}

void run_fiber();

void* new_fiber() {
    char*& stack = stacks[fibers];
    if (!stack) {
        void* pages = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
        if (pages == MAP_FAILED || mprotect(pages, guard_bytes, PROT_NONE)) {
            snprintf(fault, sizeof fault, "out of memory for the threads' stacks");
            return host;
        }
        stack = static_cast<char*>(pages);
    }
    // Staggered, or the tops of all stacks would compete for the same few cache lines.
    void** frame = reinterpret_cast<void**>(stack + stack_bytes - fibers++ % 64 * 320) - frame_words;
    frame[return_word] = reinterpret_cast<void*>(run_fiber);
    return frame;
}

// Leaves the running fiber for whatever can run next, which may be itself.
void yield(void** save) {
    report(races::settle());
    if (kernel->started < kernel->threads) return ukd_switch(save, new_fiber());
    if (resumed == ready_count) release();
    if (resumed == ready_count) return ukd_switch(save, host);
    const unsigned next = kernel->thread = ready[resumed++];
    kernel->thread_index = thread_indices[next];
    if (save != &threads[next].stack_pointer) ukd_switch(save, threads[next].stack_pointer);
}

void run_fiber() {
    kernel->run_threads();
    void* finished;
    yield(&finished);
}

unsigned sync_block(Site site, bool vote) {
    const unsigned thread = kernel->thread;
    if (block_arrivals++ && site.line != block_site.line) fail(site, "other threads of the block wait at a different barrier");
    block_site = threads[thread].site = site;
    block_votes += vote;
    at_block[thread / kernel->warp_size] |= Lanes(1) << thread % kernel->warp_size;
    yield(&threads[thread].stack_pointer);
    return counted_votes;
}

Exchanged meet(Site site, Lanes mask, unsigned long long value, unsigned source_lane, const Product* product) {
    const Lanes lane = Lanes(1) << kernel->thread % kernel->warp_size;
    if (!(mask & lane)) fail(site, "the mask leaves out the calling thread");
    at_warp[kernel->thread / kernel->warp_size] |= lane;
    Thread& thread = threads[kernel->thread];
    thread.site = site, thread.mask = mask, thread.given = value, thread.source_lane = source_lane, thread.product = product;
    yield(&thread.stack_pointer);
    return thread.received;
}

void await_change(Site site, const unsigned char* flag) {
    at_flag[kernel->thread / kernel->warp_size] |= Lanes(1) << kernel->thread % kernel->warp_size;
    Thread& thread = threads[kernel->thread];
    thread.site = site, thread.flag = flag, thread.seen = *flag;
    yield(&thread.stack_pointer);
}

void prepare(Module* launched, uint3 grid, uint3 block, void** arguments) {
    kernel = launched;
    kernel->grid_dim = grid, kernel->block_dim = block, kernel->arguments = arguments;
    kernel->sync_block = sync_block, kernel->await_change = await_change, kernel->fail = fail, kernel->access = access;
    kernel->sync_warp = [](Site site, Lanes mask, unsigned long long value, unsigned source_lane) {
        return meet(site, mask, value, source_lane, nullptr);
    };
    kernel->multiply = [](Site site, const Product* product) { meet(site, ~0ull, 0, 0, product); };
    kernel->fence = [] { races::fence(kernel->thread); };
    kernel->threads = block.x * block.y * block.z;
    kernel->thread_indices = thread_indices, kernel->thread_order = thread_order;
    for (unsigned i = 0; i < kernel->threads; ++i) thread_indices[i] = {i % block.x, i / block.x % block.y, i / block.x / block.y};
    // A fault leaves these as they were.
    memset(at_warp, 0, sizeof at_warp), memset(at_block, 0, sizeof at_block), memset(at_flag, 0, sizeof at_flag);
    block_arrivals = block_votes = ready_count = resumed = fault[0] = 0;
}

struct Shape {
    uint3 grid, block;
    unsigned shared_bytes;
};

}  // namespace

// Gives null, or the fault that stopped the launch. A seed other than zero shuffles the order, and looks for races.
UKD_EXPORT const char* ukd_launch(Module* launched, const Shape* shape, void** arguments, unsigned seed) {
    const uint3 grid = shape->grid;
    prepare(launched, grid, shape->block, arguments);
    unsigned static_bytes;
    char* static_shared = kernel->static_shared(&static_bytes);
    char* guard = kernel->dynamic_shared + shape->shared_bytes;
    memset(guard, canary, shared_guard_bytes);
    kernel->watched[0] = {size_t(kernel->dynamic_shared), seed ? shape->shared_bytes : 0};
    kernel->watched[1] = {size_t(static_shared), seed ? static_bytes : 0};
    order::Random random = {seed};
    order::arrange_threads(random, kernel->threads, kernel->warp_size, thread_order);
    order::Blocks blocks(random, size_t(grid.x) * grid.y * grid.z);
    races::begin_launch(*kernel);
    for (size_t left = blocks.count; left; --left) {
        if (static_bytes) memset(static_shared, poison, static_bytes);
        memset(kernel->dynamic_shared, poison, shape->shared_bytes);
        const size_t block = blocks.next(), row = block / grid.x;
        kernel->block_index = {unsigned(block % grid.x), unsigned(row % grid.y), unsigned(row / grid.y)};
        kernel->started = fibers = 0;
        void* first = new_fiber();
        if (!fault[0]) ukd_switch(&host, first);
        if (fault[0]) return fault;
    }
    for (unsigned i = 0; i < shared_guard_bytes; ++i)
        if (guard[i] != canary) return "wrote past the end of its dynamic shared memory; raise shared_mem_bytes";
    return nullptr;
}
