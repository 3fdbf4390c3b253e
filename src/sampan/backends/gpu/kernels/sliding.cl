// The geometry of windows that slide over dense (images, height, width, channels) memory.

// Along one axis, `count` windows slide over `length` elements. Adaptive ones have no `taps`.
typedef struct {
    i32 length, count, taps, stride, padding, dilation;
} Axis;

#define AXIS(name)                                                          \
    const i64 name##_length, const i64 name##_count, const i64 name##_taps, \
    const i64 name##_stride, const i64 name##_padding, const i64 name##_dilation
#define READ_AXIS(name)                                                        \
    const Axis name = {(i32)name##_length, (i32)name##_count, (i32)name##_taps, \
                       (i32)name##_stride, (i32)name##_padding, (i32)name##_dilation}

typedef struct {
    i32 first, end;
} Range;

typedef struct {
    i64 pixel, image;  // the pixel counts through all the images
    i32 row, column, channel;
} Place;

// Of numbers that are not negative. GPUs divide 64-bit ones many times more slowly.
FUNCTION i64 quotient(const i64 a, const i64 b) { return (a | b) >> 32 ? a / b : (u32)a / (u32)b; }

// Where the n-th element after the start of `first_pixel` is.
FUNCTION Place locate(const i64 n, const i64 first_pixel, const i32 height, const i32 width,
                      const i64 channels) {
    const i64 passed = quotient(n, channels), pixel = first_pixel + passed;
    const i64 line = quotient(pixel, width), image = quotient(line, height);
    const Place place = {pixel, image, (i32)(line - image * height), (i32)(pixel - line * width),
                         (i32)(n - passed * channels)};
    return place;
}

// With `from` things spread over `to` others, those that thing `n` overlaps.
FUNCTION Range overlapped(const i64 n, const i64 from, const i64 to) {
    const Range range = {(i32)quotient(n * to, from), (i32)quotient((n + 1) * to + from - 1, from)};
    return range;
}

// The positions of a window's taps inside the image, which are `dilation` apart.
FUNCTION Range taps_of(const Axis axis, const i32 window) {
    if (!axis.taps) return overlapped(window, axis.count, axis.length);
    const i32 start = window * axis.stride - axis.padding;
    const i32 skipped = start < 0 ? (axis.dilation - 1 - start) / axis.dilation : 0;
    const Range taps = {start + skipped * axis.dilation,
                        min(start + (axis.taps - 1) * axis.dilation + 1, axis.length)};
    return taps;
}

// The windows that span a position. If they are dilated, some may have no tap on it.
FUNCTION Range windows_over(const Axis axis, const i32 position) {
    if (!axis.taps) return overlapped(position, axis.length, axis.count);
    const i32 padded = position + axis.padding;
    const i32 earliest = max(padded - (axis.taps - 1) * axis.dilation, 0);
    const Range windows = {(earliest + axis.stride - 1) / axis.stride,
                           min(padded / axis.stride + 1, axis.count)};
    return windows;
}

// Which tap of a window that spans a position lies on it, or -1. An adaptive window always has one.
FUNCTION i32 tap_at(const Axis axis, const i32 window, const i32 position) {
    const i32 distance = position + axis.padding - window * axis.stride;
    if (!axis.taps) return 0;
    if (axis.dilation == 1) return distance;
    const i32 tap = distance / axis.dilation;
    return (i64)tap * axis.dilation == distance ? tap : -1;
}
