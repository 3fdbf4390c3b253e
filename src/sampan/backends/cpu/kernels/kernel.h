// What every kernel shares: its signature, and the division of its work among threads.
#pragma once
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLL _Pragma("GCC unroll 64")

enum { SCRATCH_BYTES = 1 << 20 };

// The first index check that failed, counted from 1, and the index that it found.
typedef struct {
    int64_t check, index;
} Status;

typedef struct {
    int64_t index, count;  // this thread's place among those that run the kernel
    void *scratch;         // SCRATCH_BYTES of its own, aligned to a cache line
    Status *status;
} Worker;

// Every argument is 64 bits wide, so a kernel may read them as a struct of integers and pointers.
typedef void Kernel(const int64_t *arguments, const Worker *worker);

typedef struct {
    int64_t begin, end;
} Range;

typedef void Epilogue(const int64_t *arguments, Range rows, Range columns);

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// One of `parts` nearly equal parts of [0, total).
INLINE Range part_of(int64_t total, int64_t part, int64_t parts) {
    return (Range){total * part / parts, total * (part + 1) / parts};
}

INLINE Range share_of(int64_t total, const Worker *worker) {
    return part_of(total, worker->index, worker->count);
}

// A thread's tasks, each one block of one row. Rows are cut only if there are too few to share
// evenly, or if they are wider than `max_width`. Blocks begin on whole cache lines of floats.
typedef struct {
    Range tasks;
    int64_t blocks, width;
} Blocking;

INLINE Blocking share_blocks(int64_t rows, int64_t columns, int64_t max_width, const Worker *worker) {
    const int64_t cuts = rows % worker->count == 0 || rows > 8 * worker->count ? 1 : worker->count;
    const int64_t blocks = round_up(divide_up(columns, max_width), cuts);
    const int64_t width = blocks ? round_up(divide_up(columns, blocks), 16) : 0;
    return (Blocking){share_of(rows * blocks, worker), blocks, width};
}
