// Convolution with one filter for each channel, and both of its gradients. Lanes are channels.
#include "channels.h"

enum {
    VECTORS = 2,        // of channels in a tile
    PIXELS = 4,         // in a tile of the result: with two vectors, eight independent sums
    AHEAD = 8,          // pixels to prefetch: a tile's order defeats the processor's own guesses
    TAPS = 3,           // in a tile of the weight's gradient, which share each load of `y`
    BAND_PIXELS = 128,  // summed at a time for that gradient, while they are in the cache
    BLOCK = VECTORS * LANES,
};

// ---- Forward, and the gradient of the input: each pixel of the result gathers from its taps

// What one tap multiplies for each pixel of a tile. Outside the image that is a row of zeros.
typedef struct {
    const real *weights, *sources[PIXELS];
} Term;

// Filters are applied to a group of channels at a time, so that they fit the scratch memory.
enum { FILTER_ELEMENTS = SCRATCH_BYTES / 4 / sizeof(real) };
_Static_assert(MAX_TAPS * BLOCK <= FILTER_ELEMENTS, "a group has at least a block of channels");

typedef struct {
    real filters[FILTER_ELEMENTS];  // (tap, the group's channel)
    real zeros[FILTER_ELEMENTS];
    Term terms[MAX_TAPS];
} Workspace;
_Static_assert(sizeof(Workspace) <= SCRATCH_BYTES, "the workspace is the scratch memory");

// Pixels of one row of the result. Their sources lie `shift` beyond those that the terms name.
typedef struct {
    const Term *terms, *end;
    const real *newest;  // the first pixel's furthest source, whose row has yet to be cached
    real *out;
    int64_t pixels, in_step, out_step, shift;  // the last three in elements
} Tile;

INLINE void gather_block(Tile tile, int64_t channel, const int vectors, int64_t lanes) {
    reals sums[PIXELS][VECTORS] = {0};
    for (const Term *term = tile.terms; term < tile.end; term++) EACH_VECTOR {
        const reals weight = load_reals(term->weights + channel + v * LANES, 1, lanes);
        const int64_t offset = tile.shift + channel + v * LANES;
        UNROLL for (int n = 0; n < PIXELS; n++)
            sums[n][v] += weight * load_reals(term->sources[n] + offset, 1, lanes);
    }
    UNROLL for (int n = 0; n < PIXELS; n++) {
        real *const out = tile.out + n * tile.out_step + channel;
        if (n < tile.pixels) EACH_VECTOR store_reals(out + v * LANES, 1, sums[n][v], lanes);
        __builtin_prefetch(out + AHEAD * tile.out_step, 1);
        __builtin_prefetch(tile.newest + (n + AHEAD) * tile.in_step + tile.shift + channel);
    }
}

// Where a result's pixel reads a tap along one axis. A stride hides some taps from the gradient.
INLINE int reads(Window window, int is_backward, int64_t pixel, int64_t tap, int64_t *source) {
    const int64_t reach = tap * window.dilation - window.padding;
    *source = is_backward ? pixel - reach : pixel * window.stride + reach;
    if (!is_backward || window.stride == 1) return 1;
    const int is_seen = *source % window.stride == 0;
    *source /= window.stride;
    return is_seen;
}

typedef struct {
    const Images *source, *result;
    Window down, across;
    int is_backward;
    int64_t in_step, out_step;  // in columns, from one pixel of a tile to the next
    Range channels;
    Workspace *space;
} Gathering;

// Lists the terms of the tile at a pixel. Returns how many tiles from this one on can share them,
// by a shift, because they lie wholly inside the image.
static int64_t list_terms(const Gathering *g, int64_t image, int64_t row, int64_t column,
                          Tile *tile) {
    const Images source = *g->source;
    const int64_t channels = length_of(g->channels);
    int64_t leftmost = 0, rightmost = 0, down, across;
    Term *term = g->space->terms;
    const real *newest = source.data;
    for (int64_t i = 0; i < g->down.taps; i++) {
        if (!reads(g->down, g->is_backward, row, i, &down)) continue;
        if (down < 0 || down >= source.height) continue;
        const real *line = pixel_at(&source, image, down, 0) + g->channels.begin;
        for (int64_t j = 0; j < g->across.taps; j++) {
            if (!reads(g->across, g->is_backward, column, j, &across)) continue;
            term->weights = g->space->filters + (i * g->across.taps + j) * channels;
            UNROLL for (int n = 0; n < PIXELS; n++) {
                const int64_t at = across + n * g->in_step;
                const int is_real = (uint64_t)at < (uint64_t)source.width;
                term->sources[n] = is_real ? line + at * source.channels : g->space->zeros;
            }
            leftmost = smaller(leftmost, across);
            rightmost = larger(rightmost, across + (PIXELS - 1) * g->in_step);
            if (line + across * source.channels > newest) newest = line + across * source.channels;
            term++;
        }
    }
    tile->end = term, tile->newest = newest, tile->shift = 0;
    if (leftmost < 0 || rightmost >= source.width) return 1;
    return divide_up(source.width - rightmost, PIXELS * g->in_step);
}

// The pixels of a row from `column` on, `out_step` apart, which all see the same taps
static void gather_row(const Gathering *g, int64_t image, int64_t row, int64_t column) {
    const Range channels = {0, length_of(g->channels)};
    Tile tile = {
        .terms = g->space->terms,
        .in_step = g->in_step * g->source->channels,
        .out_step = g->out_step * g->result->channels,
    };
    int64_t rest = divide_up(g->result->width - column, g->out_step);
    for (int64_t sharing = 0; rest > 0; rest -= PIXELS, column += PIXELS * g->out_step, sharing--) {
        if (!sharing) sharing = list_terms(g, image, row, column, &tile);
        tile.out = pixel_at(g->result, image, row, column) + g->channels.begin;
        tile.pixels = rest;
        EACH_BLOCK(channels, VECTORS, gather_block, tile);
        tile.shift += PIXELS * tile.in_step;
    }
}

static void gather(const Sliding *s, int is_backward, const Worker *worker) {
    Gathering g = {
        .source = is_backward ? &s->y : &s->x,
        .result = is_backward ? &s->x : &s->y,
        .down = s->down,
        .across = s->across,
        .is_backward = is_backward,
        .in_step = is_backward ? 1 : s->across.stride,
        .out_step = is_backward ? s->across.stride : 1,
        .space = worker->scratch,
    };
    const int64_t height = g.result->height, taps = s->down.taps * s->across.taps;
    const int64_t group = FILTER_ELEMENTS / taps / BLOCK * BLOCK;
    const Region share = share_channels(g.result->count * height, s->x.channels, BLOCK, worker);
    for (int64_t first = share.columns.begin; first < share.columns.end; first += group) {
        const int64_t channels = smaller(group, share.columns.end - first);
        g.channels = (Range){first, first + channels};
        __builtin_memset(g.space->zeros, 0, channels * sizeof(real));
        for (int64_t tap = 0; tap < taps; tap++)
            for (int64_t n = 0; n < channels; n++)
                g.space->filters[tap * channels + n] = s->extra.data[(first + n) * taps + tap];
        for (int64_t line = share.rows.begin; line < share.rows.end; line++)
            for (int64_t column = 0; column < smaller(g.out_step, g.result->width); column++)
                gather_row(&g, line / height, line % height, column);
    }
}

EXPORT void convolve(const int64_t *arguments, const Worker *worker) {
    gather((const Sliding *)arguments, 0, worker);
}

EXPORT void convolve_back(const int64_t *arguments, const Worker *worker) {
    gather((const Sliding *)arguments, 1, worker);
}

// ---- The gradient of the weight. Threads divide the weights, and each sums over all the pixels.

// Up to TAPS neighbouring taps of a block of channels, and their running sums
typedef struct {
    reals totals[TAPS][VECTORS];
    Range channels;
    int64_t down, across, taps;  // the first tap, and how many there are
} Task;

// Adds the products of some rows of `y`, which are counted through all its images.
INLINE void correlate_block(const Sliding *s, Task *task, Range lines, int64_t channel,
                            const int vectors, int64_t lanes) {
    const Images x = s->x, y = s->y;
    const Window down = s->down, across = s->across;
    int64_t reaches[TAPS];  // a tap that the task lacks is always outside the image
    UNROLL for (int n = 0; n < TAPS; n++) {
        const int64_t reach = (task->across + n) * across.dilation - across.padding;
        reaches[n] = n < task->taps ? reach : x.width;
    }

    reals sums[TAPS][VECTORS] = {0};
    const int64_t band = length_of(lines), end = y.width * across.stride;
    int64_t image = lines.begin / y.height, row = lines.begin % y.height;
    for (int64_t line = lines.begin; line < lines.end; line++, row++) {
        if (row == y.height) row = 0, image++;
        const int64_t source_row = row * down.stride + task->down * down.dilation - down.padding;
        if (source_row < 0 || source_row >= x.height) continue;
        const real *source = pixel_at(&x, image, source_row, 0) + channel;
        const real *grad = pixel_at(&y, image, row, 0) + channel;
        for (int64_t at = 0; at < end; at += across.stride, grad += y.channels) {
            if (task->down == down.taps - 1) {  // the next band
                __builtin_prefetch(grad + band * y.width * y.channels, 0, 2);
                __builtin_prefetch(source + (band * down.stride * x.width + at) * x.channels, 0, 2);
            }
            reals grads[VECTORS];
            EACH_VECTOR grads[v] = load_reals(grad + v * LANES, 1, lanes);
            UNROLL for (int n = 0; n < TAPS; n++) {
                if ((uint64_t)(at + reaches[n]) >= (uint64_t)x.width) continue;
                const real *values = source + (at + reaches[n]) * x.channels;
                EACH_VECTOR sums[n][v] += grads[v] * load_reals(values + v * LANES, 1, lanes);
            }
        }
    }
    const int64_t first = (channel - task->channels.begin) / LANES;
    UNROLL for (int n = 0; n < TAPS; n++) EACH_VECTOR task->totals[n][first + v] += sums[n][v];
}

static void run_tasks(const Sliding *s, Task *tasks, int64_t count) {
    const int64_t lines = s->y.count * s->y.height;
    const int64_t band = divide_up(BAND_PIXELS, larger(s->y.width, 1));
    for (int64_t line = 0; line < lines; line += band)
        for (Task *task = tasks; task < tasks + count; task++)
            EACH_BLOCK(task->channels, VECTORS, correlate_block, s, task,
                       (Range){line, smaller(line + band, lines)});

    for (const Task *task = tasks; task < tasks + count; task++)
        for (int64_t channel = task->channels.begin; channel < task->channels.end; channel++) {
            real *weights = pixel_at(&s->extra, channel, task->down, task->across);
            for (int64_t n = 0; n < task->taps; n++)
                weights[n] = ((const real *)task->totals[n])[channel - task->channels.begin];
        }
}

EXPORT void correlate(const int64_t *arguments, const Worker *worker) {
    const Sliding *s = (const Sliding *)arguments;
    const int64_t rows = divide_up(s->x.channels, BLOCK) * s->down.taps;  // of taps, in all blocks
    const int64_t taps = rows * divide_up(s->across.taps, TAPS) < worker->count ? 1 : TAPS;
    const int64_t runs = divide_up(s->across.taps, taps);  // in each of those rows
    const Range share = share_of(rows * runs, worker);
    Task *const tasks = worker->scratch;
    int64_t count = 0;
    for (int64_t n = share.begin; n < share.end; n++) {
        const int64_t channel = n / runs / s->down.taps * BLOCK, across = n % runs * taps;
        tasks[count++] = (Task){
            .channels = {channel, smaller(channel + BLOCK, s->x.channels)},
            .down = n / runs % s->down.taps,
            .across = across,
            .taps = smaller(taps, s->across.taps - across),
        };
        if (n + 1 == share.end || count == SCRATCH_BYTES / sizeof(Task)) {
            run_tasks(s, tasks, count);
            count = 0;
        }
    }
}
