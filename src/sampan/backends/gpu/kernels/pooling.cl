// Pooling of `x` into `y`, and its adjoint. An item makes one of the `count` elements of a result.
// If IS_GUIDED, `choices` has the shape of `y` and names the one pixel that counts in each window.

#define GEOMETRY const i64 count, const i64 channels, AXIS(down), AXIS(across)
#if IS_GUIDED
#define CHOICES , IN(i64, choices)
#else
#define CHOICES
#endif

#define EACH_TAP(window)                                                                    \
    const Range rows = taps_of(down, window.row), columns = taps_of(across, window.column); \
    for (i64 row = rows.first; row < rows.end; row += down.dilation)                        \
        for (i32 column = columns.first; column < columns.end; column += across.dilation)
#define PIXEL_OF_TAP(window) ((window.image * down.length + row) * across.length + column)

// The pixel where the guide is first largest, or -1 for a window that is all padding. NaN wins.
KERNEL(GROUP_X, 1) choose(IN(real, guide), OUT(i64, choices), GEOMETRY) {
    READ_AXIS(down);
    READ_AXIS(across);
    const i64 element = get_global_id(0);
    if (element >= count) return;
    const Place window = locate(element, 0, down.count, across.count, channels);
    i64 choice = -1;
    real best = 0;
    EACH_TAP(window) {
        const real value = guide[guide_offset + PIXEL_OF_TAP(window) * channels + window.channel];
        if (choice < 0 || value > best || value != value) {
            best = value;
            choice = PIXEL_OF_TAP(window);
        }
    }
    choices[choices_offset + element] = choice;
}

KERNEL(GROUP_X, 1) pool(IN(real, x), OUT(real, y), GEOMETRY CHOICES) {
    READ_AXIS(down);
    READ_AXIS(across);
    const i64 element = get_global_id(0);
    if (element >= count) return;
    const Place window = locate(element, 0, down.count, across.count, channels);
    x += x_offset + window.channel;
    real sum = 0;
#if IS_GUIDED
    const i64 choice = choices[choices_offset + element];
    if (choice >= 0) sum += x[choice * channels];
#else
    EACH_TAP(window) sum += x[PIXEL_OF_TAP(window) * channels];
#endif
    y[y_offset + element] = sum;
}

KERNEL(GROUP_X, 1) unpool(IN(real, y), OUT(real, x), GEOMETRY CHOICES) {
    READ_AXIS(down);
    READ_AXIS(across);
    const i64 element = get_global_id(0);
    if (element >= count) return;
    const Place at = locate(element, 0, down.length, across.length, channels);
    const Range rows = windows_over(down, at.row), columns = windows_over(across, at.column);
    real sum = 0;
    for (i32 row = rows.first; row < rows.end; row++)
        for (i32 column = columns.first; column < columns.end; column++) {
            const i64 window = (at.image * down.count + row) * across.count + column;
            const i64 source = window * channels + at.channel;
#if IS_GUIDED
            const bool counts = choices[choices_offset + source] == at.pixel;
#else
            const bool counts =
                tap_at(down, row, at.row) >= 0 && tap_at(across, column, at.column) >= 0;
#endif
            if (counts) sum += y[y_offset + source];
        }
    x[x_offset + element] = sum;
}
