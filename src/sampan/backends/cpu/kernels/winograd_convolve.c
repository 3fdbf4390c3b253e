// Convolution, or the gradient of its input, by Winograd's method: at each point, tiles by the
// source's channels, times those channels by the result's. The weight is in C order.
#include "winograd.h"

// Where all of the weight fits one block, a few tiles at a time keep theirs in the nearer caches.
enum { TAPS = FACTOR_DOWN * FACTOR_ACROSS, FEW_TILES = 4 * TILE_ROWS };

// The next two rows of taps, whichever way they lie
INLINE void prefetch_taps(const real *taps, int64_t filter) {
    if (IS_BACKWARD)
        UNROLL for (int n = 0; n < LANES * TAPS; n += LINE) __builtin_prefetch(taps + 2 * filter + n);
    else
        UNROLL for (int n = 0; n < LANES; n++) __builtin_prefetch(taps + n * filter + 2 * TAPS);
}

static void transform_filters(Stack to, const Images *weight, Range depth, Range columns) {
    const int64_t filter = weight->channels * TAPS;
    const int64_t row_stride = IS_BACKWARD ? filter : TAPS;
    const int64_t lane_stride = IS_BACKWARD ? TAPS : filter;
    real *first = weight->data + depth.begin * row_stride + columns.begin * lane_stride;
    for (int64_t row = 0; row < length_of(depth); row++)
        EACH_VECTOR(n, length_of(columns)) {
            real *taps = first + row * row_stride + n * lane_stride;
            prefetch_taps(taps, filter);
            transform_factor(points_at(to, row, n),
                             taps_at(taps, FACTOR_DOWN, FACTOR_ACROSS, lane_stride));
        }
}

static void transform_results(const Images *images, Cursor at, Stack from, int64_t tiles,
                              Range channels) {
    const int step[] = {RESULT_DOWN, RESULT_ACROSS};
    for (int64_t tile = 0; tile < tiles; tile++, advance(&at))
        EACH_VECTOR(n, length_of(channels))
            transform_result(pixels_at(images, at, channels.begin + n, ORIGIN, step),
                             points_at(from, tile, n));
}

EXPORT void run_tiles(const int64_t *arguments, const Worker *worker) {
    const Winograd *w = (const Winograd *)arguments;
    const Images *source = IS_BACKWARD ? &w->sliding.y : &w->sliding.x;
    const Images *result = IS_BACKWARD ? &w->sliding.x : &w->sliding.y;
    const int64_t down = divide_up(result->height, RESULT_DOWN);
    const int64_t across = divide_up(result->width, RESULT_ACROSS);
    const Share share =
        share_result(1, result->count * down * across, whole_vectors(result->channels), worker);
    if (is_empty(share)) return;

    const Blocks depths = blocks_of((Range){0, source->channels / LANES}, LANES, source->channels);
    const Blocks widths = blocks_of(share.panels, PANEL, result->channels);
    const int64_t all_tiles = length_of(share.rows);
    const int64_t runs = divide_up(all_tiles, depths.count == 1 ? FEW_TILES : SIDE);
    const int64_t height = smaller(round_up(divide_up(all_tiles, runs), TILE_ROWS), SIDE);
    real *scratch = worker->scratch;
    StackProduct p = {.points = POINTS};
    p.left = take_stack(&scratch, height, depths.widest);
    p.right = take_stack(&scratch, depths.widest, widths.widest);
    p.out = take_stack(&scratch, height, widths.widest);

    for (int64_t block = 0; block < widths.count; block++) {
        const Range columns = block_at(widths, block);
        for (int64_t tile = share.rows.begin; tile < share.rows.end; tile += height) {
            const Cursor at = cursor_at(tile, down, across);
            p.rows = smaller(height, share.rows.end - tile), p.columns = length_of(columns);
            for (int64_t slice = 0; slice < depths.count; slice++) {
                const Range depth = block_at(depths, slice);
                if (depths.count > 1 || tile == share.rows.begin)
                    transform_filters(p.right, &w->sliding.extra, depth, columns);
                transform_sources(p.left, source, at, p.rows, depth);
                p.depth = length_of(depth), p.accumulate = slice > 0;
                w->multiply(&p);
            }
            transform_results(result, at, p.out, p.rows, columns);
        }
    }
}
