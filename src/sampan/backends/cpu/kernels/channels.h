// What pooling and depthwise convolution share: vectors of LANES channels of the type `real`, and a
// division of work. `real_vector` is vector.h's name for such a vector.
#pragma once
#include "sliding.h"
#include "vector.h"

#define JOIN(a, b) a##b
#define TYPED(prefix, T) JOIN(prefix, T)
typedef real_vector reals;
#define load_reals TYPED(load_, real_vector)
#define store_reals TYPED(store_, real_vector)
#define where_reals TYPED(where_, real_vector)
#define maximum_reals TYPED(maximum_, real_vector)

// Rows, or pixels, of all the images in turn. If there are too few to go round, threads also divide
// the channels, in runs of `run`.
INLINE Region share_channels(int64_t rows, int64_t channels, int64_t run, const Worker *worker) {
    const int64_t runs = divide_up(channels, run);
    const int64_t parts = rows < worker->count ? smaller(worker->count / rows, runs) : 1;
    const int64_t teams = worker->count / parts, team = worker->index / parts;
    const Range own = part_of(runs, worker->index % parts, parts);
    return (Region){team < teams ? part_of(rows, team, teams) : (Range){0, 0},
                    {own.begin * run, smaller(own.end * run, channels)}};
}

// Calls `function(..., channel, vectors, lanes)` on blocks of `block` whole vectors, and then on
// single ones, of which the last may be partial.
#define EACH_BLOCK(channels, block, function, ...)                                  \
    do {                                                                            \
        int64_t channel = (channels).begin;                                         \
        for (; channel + block * LANES <= (channels).end; channel += block * LANES) \
            function(__VA_ARGS__, channel, block, LANES);                           \
        for (; channel + LANES <= (channels).end; channel += LANES)                 \
            function(__VA_ARGS__, channel, 1, LANES);                               \
        if (channel < (channels).end)                                               \
            function(__VA_ARGS__, channel, 1, (channels).end - channel);            \
    } while (0)

#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)

INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
