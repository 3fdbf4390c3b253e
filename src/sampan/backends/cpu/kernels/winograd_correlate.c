// The gradient of a convolution's weight by Winograd's method: at each point, y's channels by
// tiles, times tiles by x's channels. Each part of the tiles gives a weight of its own, in C order.
#include "winograd.h"

enum { TAPS = RESULT_DOWN * RESULT_ACROSS };

static void transform_gradients(Stack to, const Images *y, Cursor at, int64_t tiles,
                                Range channels) {
    const int step[] = {FACTOR_DOWN, FACTOR_ACROSS};
    for (int64_t tile = 0; tile < tiles; tile++, advance(&at))
        EACH_VECTOR(n, length_of(channels))
            transform_factor(points_at(to, tile, n),
                             pixels_at(y, at, channels.begin + n, ORIGIN, step));
}

static void transform_filters(real *weight, int64_t channels, Stack from, Range rows,
                              Range columns) {
    for (int64_t row = 0; row < length_of(rows); row++)
        EACH_VECTOR(n, length_of(columns)) {
            real *taps = weight + ((rows.begin + row) * channels + columns.begin + n) * TAPS;
            transform_result(taps_at(taps, RESULT_DOWN, RESULT_ACROSS, 1, TAPS),
                             points_at(from, row, n));
        }
}

static void correlate_part(const Winograd *w, int64_t part, const Worker *worker) {
    const Images *x = &w->sliding.x, *y = &w->sliding.y;
    const int64_t down = divide_up(y->height, FACTOR_DOWN);
    const int64_t across = divide_up(y->width, FACTOR_ACROSS);
    const Range tiles = part_of(y->count * down * across, part, w->sliding.parts);
    const Share share = share_result(1, whole_vectors(y->channels), POINTS * length_of(tiles),
                                     whole_vectors(x->channels), worker);
    if (is_empty(share)) return;
    const Range vectors = {share.rows.begin / LANES, share.rows.end / LANES};
    const Blocks heights = blocks_of(vectors, LANES, SIDE, y->channels);
    const Blocks widths = blocks_of(share.panels, PANEL, SIDE, x->channels);

    // A slice as deep as the block is wide takes no more cache than the sums that it adds to.
    const int64_t most_tiles = smaller(round_up(x->channels + y->channels, 32), SIDE);
    const int64_t slices = length_of(tiles) ? divide_up(length_of(tiles), most_tiles) : 1;
    real *scratch = worker->scratch;
    const Stack gradients = take_stack(&scratch, most_tiles, heights.widest);
    StackProduct p = {.points = POINTS};
    p.left = (Stack){gradients.data, gradients.point_stride, 1, gradients.row_stride};
    p.right = take_stack(&scratch, most_tiles, widths.widest);
    p.out = take_stack(&scratch, heights.widest, widths.widest);

    real *weight = w->sliding.extra.data + part * y->channels * x->channels * TAPS;
    for (int64_t block = 0; block < heights.count * widths.count; block++) {
        const Range rows = block_at(heights, block / widths.count);
        const Range columns = block_at(widths, block % widths.count);
        p.rows = length_of(rows), p.columns = length_of(columns);
        for (int64_t slice = 0; slice < slices; slice++) {
            const Range depth = piece_of(tiles, slice, slices);
            const Cursor at = cursor_at(depth.begin, down, across);
            p.depth = length_of(depth), p.accumulate = slice > 0;
            if (slices > 1 || block % widths.count == 0)
                transform_gradients(gradients, y, at, p.depth, rows);
            transform_sources(p.right, x, at, p.depth, columns);
            w->multiply(&p);
        }
        transform_filters(weight, x->channels, p.out, rows, columns);
    }
}

EXPORT void run_tiles(const int64_t *arguments, const Worker *worker) {
    const Winograd *w = (const Winograd *)arguments;
    const Team team = join_team(w->sliding.parts, worker);
    for (int64_t part = team.tasks.begin; part < team.tasks.end; part++)
        correlate_part(w, part, &team.member);
}
