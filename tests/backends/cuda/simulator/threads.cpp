// Runs a grid. The threads of a block are fibers, which take turns from barrier to barrier.
#include <ucontext.h>
#include <xmmintrin.h>

#include "device.h"

struct Index { unsigned x, y, z; } threadIdx, blockIdx, blockDim;

static struct Fiber { ucontext_t context; char stack[1 << 16]; } fibers[1024];
static ucontext_t scheduler;
static Fiber *current;
static unsigned waiting;
static std::function<void()> kernel;

void __syncthreads() {
    require(current, "all of a block's threads must reach a barrier");
    waiting++;
    swapcontext(&current->context, &scheduler);
}

static void resume(unsigned thread, bool is_new) {
    threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
    current = &fibers[thread];
    if (is_new) {
        getcontext(&current->context);
        current->context.uc_stack = {current->stack, 0, sizeof current->stack};
        current->context.uc_link = &scheduler;
        makecontext(&current->context, [] { kernel(); }, 0);
    }
    swapcontext(&scheduler, &current->context);
    current = nullptr;
}

static void run_block(unsigned threads) {
    waiting = 0;
    resume(0, true);
    const bool has_barriers = waiting;
    for (unsigned thread = 1; thread < threads; thread++) {
        if (has_barriers) resume(thread, true);
        else threadIdx = {thread % blockDim.x, thread / blockDim.x, 0}, kernel();
    }
    while (waiting) {
        require(waiting == threads, "all of a block's threads must reach a barrier");
        waiting = 0;
        for (unsigned thread = 0; thread < threads; thread++) resume(thread, false);
    }
}

void run_grid(const unsigned *grid, const unsigned *block, void (*thread)(const long long *),
              const long long *arguments) {
    const unsigned control = _mm_getcsr();
    _mm_setcsr(control | 0x8040);  // subnormals are flushed, as by --ftz
    kernel = [=] { thread(arguments); };
    blockDim = {block[0], block[1], block[2]};
    for (unsigned z = 0; z < grid[2]; z++)
        for (unsigned y = 0; y < grid[1]; y++)
            for (unsigned x = grid[0]; x-- > 0;) {  // blocks may run in any order
                blockIdx = {x, y, z};
                run_block(block[0] * block[1]);
            }
    _mm_setcsr(control);
}
