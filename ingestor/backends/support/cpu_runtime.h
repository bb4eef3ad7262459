// Runs a launch one block at a time. A thread keeps a fiber only once it has to wait for another thread.
// This file is compiled once, as a kernel would be, and serves every kernel in the process.
#include <stdio.h>
#include <sys/mman.h>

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

using ukd_cpu::Exchanged;
using ukd_cpu::Site;

constexpr unsigned max_threads = 1024, max_warps = max_threads / 32;
// A GPU thread may have 512 KiB of its own. Pages that are never touched cost nothing.
constexpr size_t stack_bytes = 640 << 10, guard_bytes = 64 << 10;
// NaN in every floating-point type.
constexpr int poison = 0xff;
constexpr char canary = 0xfe;

struct Thread {
    void* stack_pointer;
    Site site;
    unsigned mask, source_lane;
    unsigned long long given;
    Exchanged received;
};

ukd_cpu::Module* kernel;
uint3 thread_indices[max_threads];
Thread threads[max_threads];
char* stacks[max_threads];
unsigned fibers;
void* host;
char fault[512];

// The lanes of each warp that wait for their warp, and those that wait for the block.
unsigned at_warp[max_warps], at_block[max_warps];
unsigned block_arrivals, block_votes, counted_votes;
Site block_site;
unsigned ready[max_threads], ready_count, resumed;

void fail(Site site, const char* cause) {
    const uint3 thread = kernel->thread_index, block = kernel->block_index;
    snprintf(fault, sizeof fault, "%s:%u: %s, in thread (%u, %u, %u) of block (%u, %u, %u)", site.file, site.line,
             cause, thread.x, thread.y, thread.z, block.x, block.y, block.z);
    void* abandoned;
    ukd_switch(&abandoned, host);
}

// Completes one exchange if every lane that it names has arrived or returned.
bool release_lanes(unsigned warp, unsigned mask) {
    if (mask & at_block[warp]) return false;
    Thread* lanes = threads + warp * 32;
    const unsigned members = mask & at_warp[warp];
    unsigned votes = 0;
    for (unsigned rest = members; rest; rest &= rest - 1) {
        const Thread& lane = lanes[__builtin_ctz(rest)];
        if (lane.mask != mask) return false;
        if (lane.given) votes |= rest & -rest;
    }
    for (unsigned rest = members; rest; rest &= rest - 1) {
        Thread& lane = lanes[__builtin_ctz(rest)];
        // What a lane that takes no part holds is undefined.
        lane.received = {members >> lane.source_lane & 1 ? lanes[lane.source_lane].given : ~0ull, votes};
        ready[ready_count++] = &lane - threads;
    }
    at_warp[warp] &= ~members;
    return true;
}

void fail_in(unsigned thread, const char* cause) {
    kernel->thread_index = thread_indices[thread];
    fail(threads[thread].site, cause);
}

// Called when each thread has returned or waits. One warp goes as far as it can before the next moves,
// so that a missing barrier shows.
void release() {
    ready_count = resumed = 0;
    const unsigned warps = (kernel->threads + 31) / 32;
    for (unsigned warp = 0; warp < warps; ++warp) {
        if (!at_warp[warp]) continue;
        for (unsigned rest = at_warp[warp]; rest; rest &= rest - 1)
            if (release_lanes(warp, threads[warp * 32 + __builtin_ctz(rest)].mask)) return;
        fail_in(warp * 32 + __builtin_ctz(at_warp[warp]), "only some threads of the warp reach this shuffle or barrier");
    }
    for (unsigned warp = 0; warp < warps; ++warp) {
        if (at_block[warp] && block_arrivals < kernel->threads)
            fail_in(warp * 32 + __builtin_ctz(at_block[warp]), "only some threads of the block reach this barrier");
        at_block[warp] = 0;
    }
    for (; ready_count < block_arrivals; ++ready_count) ready[ready_count] = ready_count;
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
    at_block[thread / 32] |= 1u << thread % 32;
    yield(&threads[thread].stack_pointer);
    return counted_votes;
}

Exchanged sync_warp(Site site, unsigned mask, unsigned long long value, unsigned source_lane) {
    const unsigned lane = 1u << kernel->thread % 32;
    if (!(mask & lane)) fail(site, "the mask leaves out the calling thread");
    at_warp[kernel->thread / 32] |= lane;
    Thread& thread = threads[kernel->thread];
    thread.site = site, thread.mask = mask, thread.given = value, thread.source_lane = source_lane % 32;
    yield(&thread.stack_pointer);
    return thread.received;
}

void prepare(ukd_cpu::Module* launched, uint3 grid, uint3 block, void** arguments) {
    kernel = launched;
    kernel->grid_dim = grid, kernel->block_dim = block, kernel->arguments = arguments;
    kernel->sync_block = sync_block, kernel->sync_warp = sync_warp, kernel->fail = fail;
    kernel->threads = block.x * block.y * block.z;
    kernel->thread_indices = thread_indices;
    for (unsigned i = 0; i < kernel->threads; ++i) thread_indices[i] = {i % block.x, i / block.x % block.y, i / block.x / block.y};
    // A fault leaves these as they were.
    memset(at_warp, 0, sizeof at_warp), memset(at_block, 0, sizeof at_block);
    block_arrivals = block_votes = ready_count = resumed = fault[0] = 0;
}

struct Shape {
    uint3 grid, block;
    unsigned shared_bytes;
};

}  // namespace

// Gives null, or the fault that stopped the launch.
UKD_EXPORT const char* ukd_launch(ukd_cpu::Module* launched, const Shape* shape, void** arguments) {
    prepare(launched, shape->grid, shape->block, arguments);
    unsigned static_bytes;
    char* static_shared = kernel->static_shared(&static_bytes);
    char* guard = kernel->dynamic_shared + shape->shared_bytes;
    memset(guard, canary, ukd_cpu::shared_guard_bytes);
    for (unsigned z = 0; z < shape->grid.z; ++z)
        for (unsigned y = 0; y < shape->grid.y; ++y)
            for (unsigned x = 0; x < shape->grid.x; ++x) {
                if (static_bytes) memset(static_shared, poison, static_bytes);
                memset(kernel->dynamic_shared, poison, shape->shared_bytes);
                kernel->block_index = {x, y, z};
                kernel->started = fibers = 0;
                void* first = new_fiber();
                if (!fault[0]) ukd_switch(&host, first);
                if (fault[0]) return fault;
            }
    for (unsigned i = 0; i < ukd_cpu::shared_guard_bytes; ++i)
        if (guard[i] != canary) return "wrote past the end of its dynamic shared memory; raise shared_mem_bytes";
    return nullptr;
}

extern "C" __global__ void ukd_no_kernel() {}
