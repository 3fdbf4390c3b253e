// Between images and a chunk of their patches: (windows, groups, taps down, taps across, channels
// of a group). An item moves RUN neighbouring channels of one pixel, and visits all its taps.

#define EACH_CHANNEL _Pragma("unroll") for (i32 n = 0; n < RUN; n++)

// Where a channel is in a patch, at the first tap.
FUNCTION i64 start_in_patch(const i32 channel, const i32 group_channels, const i32 taps) {
    return channel + (i64)(channel / group_channels) * group_channels * (taps - 1);
}

// Makes the patches of `count` windows, from `first_window` on.
KERNEL(GROUP_X, 1) unfold(IN(real, x), OUT(real, patches), const i64 first_window, const i64 count,
                          const i64 channels, const i64 group_channels, AXIS(down), AXIS(across)) {
    READ_AXIS(down);
    READ_AXIS(across);
    const i64 element = (i64)get_global_id(0) * RUN;
    if (element >= count * channels) return;
    const Place window = locate(element, first_window, down.count, across.count, channels);
    const i32 taps = down.taps * across.taps;
    x += x_offset + window.image * down.length * across.length * channels + window.channel;
    patches += patches_offset + (window.pixel - first_window) * taps * channels;
    patches += start_in_patch(window.channel, group_channels, taps);

    for (i32 i = 0; i < down.taps; i++) {
        const i32 row = window.row * down.stride - down.padding + i * down.dilation;
        for (i32 j = 0; j < across.taps; j++, patches += group_channels) {
            const i32 column = window.column * across.stride - across.padding + j * across.dilation;
            real values[RUN];
            EACH_CHANNEL values[n] = 0;
            if (row >= 0 && row < down.length && column >= 0 && column < across.length) {
                EACH_CHANNEL values[n] = x[((i64)row * across.length + column) * channels + n];
            }
            EACH_CHANNEL patches[n] = values[n];
        }
    }
}

// The adjoint: each pixel from `first_pixel` up to `end_pixel` sums the taps that lie on it. Those
// before `fresh_pixel` already hold the sums of earlier chunks.
KERNEL(GROUP_X, 1) fold(OUT(real, x), IN(real, patches), const i64 first_window, const i64 count,
                        const i64 channels, const i64 group_channels, AXIS(down), AXIS(across),
                        const i64 first_pixel, const i64 fresh_pixel, const i64 end_pixel) {
    READ_AXIS(down);
    READ_AXIS(across);
    const i64 element = (i64)get_global_id(0) * RUN;
    if (element >= (end_pixel - first_pixel) * channels) return;
    const Place at = locate(element, first_pixel, down.length, across.length, channels);
    const Range rows = windows_over(down, at.row), columns = windows_over(across, at.column);
    const i32 taps = down.taps * across.taps;
    x += x_offset + first_pixel * channels + element;
    patches += patches_offset + start_in_patch(at.channel, group_channels, taps);

    real sums[RUN];
    EACH_CHANNEL sums[n] = 0;
    if (at.pixel < fresh_pixel) {
        EACH_CHANNEL sums[n] = x[n];
    }
    for (i32 row = rows.first; row < rows.end; row++) {
        const i32 i = tap_at(down, row, at.row);
        for (i32 column = columns.first; i >= 0 && column < columns.end; column++) {
            const i32 j = tap_at(across, column, at.column);
            const i64 window = (at.image * down.count + row) * across.count + column - first_window;
            if (j < 0 || window < 0 || window >= count) continue;
            const i64 start = window * taps * channels + (i * across.taps + j) * group_channels;
            EACH_CHANNEL sums[n] += patches[start + n];
        }
    }
    EACH_CHANNEL x[n] = sums[n];
}
