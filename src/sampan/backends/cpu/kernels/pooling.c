// Pooling and its adjoint, for the element type `real`. The loops over channels vectorise.
#include "sliding.h"

enum { CHANNELS = 64 };  // at a time

// The taps of one window that lie inside the image
typedef struct {
    int64_t first, end, step;
} Taps;

static Taps taps_of(Window window, int64_t number, int64_t count, int64_t length) {
    if (!window.taps)
        return (Taps){number * length / count, divide_up((number + 1) * length, count), 1};
    const int64_t first = number * window.stride - window.padding;
    const int64_t skipped = first < 0 ? round_up(-first, window.dilation) : 0;
    const int64_t end = smaller(first + (window.taps - 1) * window.dilation + 1, length);
    return (Taps){first + skipped, end, window.dilation};
}

#define EACH_TAP                                                          \
    for (int64_t row = down.first; row < down.end; row += down.step)      \
        for (int64_t column = across.first; column < across.end; column += across.step)

// For each channel, the number in its image of the pixel where the guide is first largest.
static void choose(int32_t *restrict choice, const Images *guide, int64_t image, int64_t channel,
                   int64_t width, Taps down, Taps across) {
    real best[CHANNELS];
    for (int64_t n = 0; n < width; n++) choice[n] = -1, best[n] = 0;
    EACH_TAP {
        const real *values = pixel_at(guide, image, row, column) + channel;
        const int32_t pixel = (int32_t)(row * guide->width + column);
        for (int64_t n = 0; n < width; n++) {
            const int wins = (choice[n] < 0) | (values[n] > best[n]) | (values[n] != values[n]);
            best[n] = wins ? values[n] : best[n];
            choice[n] = wins ? pixel : choice[n];
        }
    }
}

// Adds what counts of one window to its pixel of `y`, or that pixel to what counts of the window.
INLINE void exchange(const Sliding *s, int64_t image, int64_t channel, int64_t width, Taps down,
                     Taps across, real *restrict pooled, const int is_backward) {
    int32_t choice[CHANNELS];
    const int is_guided = s->extra.data != 0;
    if (is_guided) choose(choice, &s->extra, image, channel, width, down, across);
    if (!is_backward) __builtin_memset(pooled, 0, width * sizeof(real));
    EACH_TAP {
        real *restrict tap = pixel_at(&s->x, image, row, column) + channel;
        real *restrict to = is_backward ? tap : pooled;
        const real *restrict from = is_backward ? pooled : tap;
        const int32_t pixel = (int32_t)(row * s->x.width + column);
        if (is_guided)
            for (int64_t n = 0; n < width; n++) {
                const real value = from[n];
                to[n] += choice[n] == pixel ? value : 0;
            }
        else
            for (int64_t n = 0; n < width; n++) to[n] += from[n];
    }
}

// A task is some channels of one image, so overlapping windows stay on one thread.
INLINE void slide(const Sliding *s, const Worker *worker, const int is_backward) {
    const int64_t blocks = divide_up(s->x.channels, CHANNELS);
    const Range tasks = share_of(s->x.count * blocks, worker);
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        const int64_t image = task / blocks, channel = task % blocks * CHANNELS;
        const int64_t width = smaller(CHANNELS, s->x.channels - channel);
        for (int64_t pixel = 0; is_backward && pixel < s->x.height * s->x.width; pixel++)
            __builtin_memset(pixel_at(&s->x, image, 0, pixel) + channel, 0, width * sizeof(real));
        for (int64_t row = 0; row < s->y.height; row++) {
            const Taps down = taps_of(s->down, row, s->y.height, s->x.height);
            for (int64_t column = 0; column < s->y.width; column++) {
                const Taps across = taps_of(s->across, column, s->y.width, s->x.width);
                real *pooled = pixel_at(&s->y, image, row, column) + channel;
                exchange(s, image, channel, width, down, across, pooled, is_backward);
            }
        }
    }
}

EXPORT void pool(const int64_t *arguments, const Worker *worker) {
    slide((const Sliding *)arguments, worker, 0);
}

EXPORT void unpool(const int64_t *arguments, const Worker *worker) {
    slide((const Sliding *)arguments, worker, 1);
}
