// The thread pool, and the interpreter of the commands that commands.py writes.
//
// Every thread walks the whole program, takes its own share of each kernel, and meets the others at
// a barrier before the next, except in a loop whose rows they divide. The caller is thread 0, and
// makes one call at a time.
#include <stdatomic.h>
#include <stdlib.h>

#include "system.h"

enum { MAX_THREADS = 256, MAX_ARGUMENTS = 1024, MAX_COUNTERS = 2 + 64, CACHE_LINE = 64 };
enum { LARGE_PAGE = 2 << 20 };
enum { SPINS_BEFORE_YIELDING = 400, NANOSECONDS_BEFORE_SLEEPING = 500000 };

// Commands are runs of 64-bit words.
enum { LAUNCH, REPEAT, STOP_IF_FAILED };

// Followed by its arguments, and then by the terms that are added to them.
typedef struct {
    int64_t command;
    Kernel *kernel;
    int64_t is_parallel, timer, arguments, terms;
} Launch;

// Adds `factor` times an address of the job, or times loop counter `~source`, to an argument.
typedef struct {
    int64_t argument, source, factor;
} Term;

// Followed by the `words` of its body. The step is counter `counter`, and its parity the next.
// If it has independent `rows`, and `least` of them for each thread, the threads take their own.
typedef struct {
    int64_t command, length, counter, words, rows, least;
} Repeat;

// Two counters are zero unless this thread has its own rows: the first, and how many it lacks.
enum { FIRST_ROW, ROWS_LACKED };

typedef struct {
    const int64_t *commands;
    int64_t words;
    const int64_t *addresses;
    int64_t threads;
    Status *status;
    int64_t *timers;  // nanoseconds by kernel, or null
} Job;

typedef struct {
    _Alignas(CACHE_LINE) atomic_long jobs_given;
    Monitor monitor;
    void *scratch;
    int64_t counters[MAX_COUNTERS];
    int is_alone;  // it is in a loop with its own rows
    int is_ahead;  // it may have left a kernel that other threads are still in
} Thread;

static Job job;
static Thread threads[MAX_THREADS];
static int64_t started;  // threads, with the caller
static struct {
    _Alignas(CACHE_LINE) atomic_long arrived;
    _Alignas(CACHE_LINE) atomic_long round;
} barrier;

static void pause_after(int64_t spins) {
    if (spins < SPINS_BEFORE_YIELDING) relax();
    else yield_processor();
}

static void meet(void) {
    const int64_t count = job.threads;
    if (count == 1) return;
    const long round = atomic_load(&barrier.round);
    if (atomic_fetch_add(&barrier.arrived, 1) + 1 == count) {
        atomic_store_explicit(&barrier.arrived, 0, memory_order_relaxed);
        atomic_store_explicit(&barrier.round, round + 1, memory_order_release);
    }
    for (int64_t spins = 0; atomic_load(&barrier.round) == round; spins++) pause_after(spins);
}

static const int64_t *launch(Thread *self, const Launch *command) {
    const int64_t index = self - threads;
    const int64_t *constants = (const int64_t *)(command + 1);
    const Term *terms = (const Term *)(constants + command->arguments);

    // Thread 0 runs the small kernels alone, so a run of them needs no barriers.
    const int is_shared = command->is_parallel && !self->is_alone;
    if (!self->is_alone) {
        if (is_shared || self->is_ahead) meet();
        self->is_ahead = is_shared;
    }
    const int64_t start = job.timers ? nanoseconds() : 0;
    if (is_shared || self->is_alone || index == 0) {
        int64_t arguments[MAX_ARGUMENTS];
        for (int64_t n = 0; n < command->arguments; n++) arguments[n] = constants[n];
        for (const Term *term = terms; term < terms + command->terms; term++) {
            const int64_t source = term->source;
            const int64_t value = source < 0 ? self->counters[~source] : job.addresses[source];
            arguments[term->argument] += term->factor * value;
        }
        const int64_t place = is_shared ? index : 0, count = is_shared ? job.threads : 1;
        command->kernel(arguments, &(Worker){place, count, self->scratch, job.status});
    }
    if (job.timers) {
        if (is_shared) meet();
        if (index == 0) job.timers[command->timer] += nanoseconds() - start;
    }
    return (const int64_t *)(terms + command->terms);
}

static void interpret(Thread *self, const int64_t *next, const int64_t *end);

static void repeat(Thread *self, const Repeat *loop) {
    const int64_t *body = (const int64_t *)(loop + 1);
    for (int64_t step = 0; step < loop->length; step++) {
        self->counters[loop->counter] = step;
        self->counters[loop->counter + 1] = step % 2;
        interpret(self, body, body + loop->words);
    }
}

static void repeat_alone(Thread *self, const Repeat *loop) {
    const Range rows = part_of(loop->rows, self - threads, job.threads);
    meet();
    self->counters[FIRST_ROW] = rows.begin;
    self->counters[ROWS_LACKED] = loop->rows - length_of(rows);
    self->is_alone = self->is_ahead = 1;
    if (length_of(rows)) repeat(self, loop);
    self->is_alone = self->counters[FIRST_ROW] = self->counters[ROWS_LACKED] = 0;
}

static void interpret(Thread *self, const int64_t *next, const int64_t *end) {
    while (next < end) {
        if (*next == LAUNCH) {
            next = launch(self, (const Launch *)next);
        } else if (*next == REPEAT) {
            const Repeat *loop = (const Repeat *)next;
            if (loop->rows && loop->rows >= loop->least * job.threads) repeat_alone(self, loop);
            else repeat(self, loop);
            next = (const int64_t *)(loop + 1) + loop->words;
        } else {  // no check comes after this one, so all threads see the same status
            meet();
            if (job.status->check) return;
            next++;
        }
    }
}

static void work(Thread *self) {
    const uint64_t mode = float_mode();
    set_float_mode(mode | FLUSH_SUBNORMALS);  // they can cost a hundred cycles an operation
    self->is_ahead = 0;
    interpret(self, job.commands, job.commands + job.words);
    set_float_mode(mode);
    meet();
}

// Spins across the gap between two training steps, and sleeps through anything longer.
static void await_job(Thread *self, long jobs_done) {
    const int64_t deadline = nanoseconds() + NANOSECONDS_BEFORE_SLEEPING;
    for (int64_t spins = 0; nanoseconds() < deadline; spins++) {
        if (atomic_load(&self->jobs_given) != jobs_done) return;
        pause_after(spins);
    }
    monitor_lock(&self->monitor);
    while (atomic_load(&self->jobs_given) == jobs_done) monitor_wait(&self->monitor);
    monitor_unlock(&self->monitor);
}

static THREAD_FUNCTION(serve) {
    for (long jobs_done = 0;; jobs_done++) {
        await_job(argument, jobs_done);
        work(argument);
    }
    return 0;
}

static int prepare(Thread *thread) {
    if (!thread->scratch) {
        const char *memory = malloc(SCRATCH_BYTES + LARGE_PAGE);  // kept for the process's life
        if (!memory) return 0;
        thread->scratch = (void *)round_up((intptr_t)memory, LARGE_PAGE);
        prefer_large_pages(thread->scratch, SCRATCH_BYTES);
    }
    atomic_store(&thread->jobs_given, 0);
    monitor_create(&thread->monitor);
    return thread == threads || start_thread(serve, thread);
}

// Returns 0, having run nothing, if the system would not give the threads.
EXPORT int run(const int64_t *commands, int64_t words, const int64_t *addresses, int64_t count,
               Status *status, int64_t *timers) {
    for (; started < count; started++)
        if (started == MAX_THREADS || !prepare(&threads[started])) return 0;
    job = (Job){commands, words, addresses, count, status, timers};
    for (Thread *thread = threads + 1; thread < threads + count; thread++) {
        monitor_lock(&thread->monitor);
        atomic_fetch_add(&thread->jobs_given, 1);
        monitor_notify(&thread->monitor);
        monitor_unlock(&thread->monitor);
    }
    work(threads);
    return 1;
}

// For the child of a fork, which has its parent's memory and none of its threads.
EXPORT void forget_threads(void) {
    started = 0;
    atomic_store(&barrier.arrived, 0);
}
