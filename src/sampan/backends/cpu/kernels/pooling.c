// Pooling and its adjoint, for the element type `real`.
#include "channels.h"

enum { VECTORS = 4, BLOCK = VECTORS * LANES };  // of channels at a time

// The taps of one window that lie inside the image
typedef struct {
    int64_t first, end, step;
} Taps;

INLINE Taps not_before(Taps taps, int64_t start) {
    while (taps.first < start) taps.first += taps.step;
    return taps;
}

INLINE Taps taps_of(Window window, int64_t number, int64_t count, int64_t length) {
    if (!window.taps)
        return (Taps){number * length / count, divide_up((number + 1) * length, count), 1};
    const int64_t first = number * window.stride - window.padding;
    const int64_t end = smaller(first + (window.taps - 1) * window.dilation + 1, length);
    return not_before((Taps){first, end, window.dilation}, 0);
}

// One window, in one image of `x` and of the guide, and its pixel of `y`
typedef struct {
    real *x, *y;
    const real *guide;
    int64_t width, channels;
    Taps down, across;
} Patch;

INLINE Patch patch_at(const Sliding *s, int64_t image, int64_t row, int64_t column, Taps down) {
    return (Patch){
        .x = pixel_at(&s->x, image, 0, 0),
        .y = pixel_at(&s->y, image, row, column),
        .guide = s->extra.data ? pixel_at(&s->extra, image, 0, 0) : 0,
        .width = s->x.width,
        .channels = s->x.channels,
        .down = down,
        .across = taps_of(s->across, column, s->y.width, s->x.width),
    };
}

INLINE int is_empty(Patch p) {
    return p.down.first >= p.down.end || p.across.first >= p.across.end;
}

INLINE int64_t first_pixel(Patch p) { return p.down.first * p.width + p.across.first; }

#define EACH_PIXEL(p, rows)                                                         \
    for (int64_t row = rows.first; row < rows.end; row += rows.step)                \
        for (int64_t pixel = row * p.width + p.across.first;                        \
             pixel < row * p.width + p.across.end; pixel += p.across.step)
#define AT(image, pixel) (image + (pixel) * p.channels + channel + v * LANES)

// For each channel, the pixel where the guide is first largest, or last NaN
INLINE void choose(Patch p, i32 *choices, int64_t channel, const int vectors, int64_t lanes) {
    reals best[VECTORS];
    EACH_VECTOR best[v] = load_reals(AT(p.guide, first_pixel(p)), 1, lanes);
    EACH_VECTOR choices[v] = splat_i32((int32_t)first_pixel(p));
    EACH_PIXEL(p, p.down) EACH_VECTOR {
        const reals value = load_reals(AT(p.guide, pixel), 1, lanes);
        const mask wins = to_mask((value > best[v]) | (value != value));
        best[v] = where_reals(wins, value, best[v]);
        choices[v] = where_i32(wins, splat_i32((int32_t)pixel), choices[v]);
    }
}

INLINE reals if_chosen(reals value, i32 choices, int64_t pixel) {
    return where_reals(choices == (int32_t)pixel, value, (reals){0});
}

INLINE void pool_block(Patch p, int64_t channel, const int vectors, int64_t lanes) {
    reals results[VECTORS] = {0};
    if (!p.guide || is_empty(p)) {
        EACH_PIXEL(p, p.down) EACH_VECTOR results[v] += load_reals(AT(p.x, pixel), 1, lanes);
    } else if (p.guide == p.x) {
        EACH_VECTOR results[v] = load_reals(AT(p.x, first_pixel(p)), 1, lanes);
        EACH_PIXEL(p, p.down) EACH_VECTOR
            results[v] = maximum_reals(results[v], load_reals(AT(p.x, pixel), 1, lanes));
    } else {
        i32 choices[VECTORS];
        choose(p, choices, channel, vectors, lanes);
        EACH_PIXEL(p, p.down) EACH_VECTOR
            results[v] += if_chosen(load_reals(AT(p.x, pixel), 1, lanes), choices[v], pixel);
    }
    EACH_VECTOR store_reals(AT(p.y, 0), 1, results[v] + 0, lanes);  // as a sum, it is never -0
}

EXPORT void pool(const int64_t *arguments, const Worker *worker) {
    const Sliding s = *(const Sliding *)arguments;
    const int64_t height = s.y.height, width = s.y.width;
    const Region share = share_channels(s.y.count * height * width, s.y.channels, BLOCK, worker);
    for (int64_t line = share.rows.begin / width; line * width < share.rows.end; line++) {
        const int64_t image = line / height, row = line % height;
        const int64_t end = smaller(share.rows.end - line * width, width);
        const Taps down = taps_of(s.down, row, height, s.x.height);
        for (int64_t column = larger(share.rows.begin - line * width, 0); column < end; column++) {
            const Patch patch = patch_at(&s, image, row, column, down);
            EACH_BLOCK(share.columns, VECTORS, pool_block, patch);
        }
    }
}

// Adds a pixel of `y` to what counts of its window, in some of the window's `rows`. The rows
// that will be cleared next are fetched meanwhile.
INLINE void unpool_block(Patch p, Taps rows, int64_t channel, const int vectors, int64_t lanes) {
    reals values[VECTORS];
    i32 choices[VECTORS] = {0};
    EACH_VECTOR values[v] = load_reals(AT(p.y, 0), 1, lanes);
    if (p.guide) choose(p, choices, channel, vectors, lanes);
    EACH_PIXEL(p, rows) EACH_VECTOR {
        const reals value = p.guide ? if_chosen(values[v], choices[v], pixel) : values[v];
        store_reals(AT(p.x, pixel), 1, load_reals(AT(p.x, pixel), 1, lanes) + value, lanes);
        if (v * sizeof(reals) % 64 == 0) __builtin_prefetch(AT(p.x, pixel + 2 * p.width), 1, 2);
    }
}

static void clear(const Images *x, int64_t image, Range rows, Range channels) {
    const int64_t pixels = length_of(rows) * x->width;
    const int64_t bytes = length_of(channels) * sizeof(real);
    real *first = pixel_at(x, image, rows.begin, 0) + channels.begin;
    if (length_of(channels) == x->channels) __builtin_memset(first, 0, pixels * bytes);
    else for (int64_t n = 0; n < pixels; n++) __builtin_memset(first + n * x->channels, 0, bytes);
}

// Writes a band of rows of one image, from every window that reaches into it. Each row is cleared
// just before its first window, and so is in the cache for it.
static void unpool_band(const Sliding s, int64_t image, Range band, Range channels) {
    int64_t cleared = band.begin;
    for (int64_t row = 0; row < s.y.height; row++) {
        const Taps down = taps_of(s.down, row, s.y.height, s.x.height);
        const Taps own = not_before((Taps){down.first, smaller(down.end, band.end), down.step},
                                    band.begin);
        if (own.first >= own.end) continue;
        clear(&s.x, image, (Range){cleared, own.end}, channels);
        cleared = own.end;
        for (int64_t column = 0; column < s.y.width; column++) {
            const Patch patch = patch_at(&s, image, row, column, down);
            if (!is_empty(patch)) EACH_BLOCK(channels, VECTORS, unpool_block, patch, own);
        }
    }
    clear(&s.x, image, (Range){cleared, band.end}, channels);
}

// Each thread owns rows of the result, so overlapping windows meet in order.
EXPORT void unpool(const int64_t *arguments, const Worker *worker) {
    const Sliding *s = (const Sliding *)arguments;
    const int64_t height = s->x.height;
    const Region share = share_channels(s->x.count * height, s->x.channels, BLOCK, worker);
    for (int64_t image = share.rows.begin / height; image * height < share.rows.end; image++) {
        const Range band = {larger(share.rows.begin - image * height, 0),
                            smaller(share.rows.end - image * height, height)};
        unpool_band(*s, image, band, share.columns);
    }
}
