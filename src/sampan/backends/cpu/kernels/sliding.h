// The arguments of convolution and pooling. Images are dense, with their channels last.
#pragma once
#include "kernel.h"

// Tap t of window i lies at i * stride + t * dilation - padding. No taps means adaptive windows.
typedef struct {
    int64_t taps, stride, padding, dilation;
} Window;

typedef struct {
    real *data;
    int64_t count, channels, height, width;
} Images;

// Windows slide over `x`, and `y` has one pixel for each. `extra` is a convolution's weight, as
// images of (outputs, height, width, inputs / groups), or the guide of max pooling, or null.
typedef struct {
    Images x, y, extra;
    Window down, across;
    int64_t groups;
    int64_t parts;  // of a weight's gradient: so many weights, each summed over some of the pixels
} Sliding;

// Counts through the pixels of a grid of windows, image by image.
typedef struct {
    int64_t image, row, column, height, width;
} Cursor;

INLINE Cursor cursor_at(int64_t pixel, int64_t height, int64_t width) {
    return (Cursor){pixel / width / height, pixel / width % height, pixel % width, height, width};
}

INLINE void advance(Cursor *at) {
    if (++at->column < at->width) return;
    at->column = 0;
    if (++at->row == at->height) at->row = 0, at->image++;
}

INLINE real *pixel_at(const Images *images, int64_t image, int64_t row, int64_t column) {
    const int64_t pixel = (image * images->height + row) * images->width + column;
    return images->data + pixel * images->channels;
}

INLINE int is_inside(const Images *images, int64_t row, int64_t column) {
    return ((uint64_t)row < (uint64_t)images->height) &
           ((uint64_t)column < (uint64_t)images->width);
}
