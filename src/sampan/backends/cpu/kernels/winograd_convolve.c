// Convolution, or the gradient of its input, by Winograd's method: at each point, tiles by the
// source's channels, times those channels by the result's. The weight is in C order.
#include "winograd.h"

enum { TAPS = FACTOR_DOWN * FACTOR_ACROSS, FEW_TILES = 6 * TILE_ROWS };

// Taps lie side by side in the weight, so they are first packed into panels, a piece at a time.
// A piece is long in the direction in which the weight is contiguous.
enum { PIECE_ROWS = IS_BACKWARD ? 1 : PANEL, PIECE_COLUMNS = IS_BACKWARD ? SIDE : PANEL };
_Static_assert(STACKS_BYTES + sizeof(real[PIECE_ROWS][TAPS][PIECE_COLUMNS]) <= SCRATCH_BYTES,
               "a piece follows the stacks in the scratch memory");

static void transform_filters(Stack to, const Images *weight, Range depth, Range columns,
                              real *panels) {
    const int64_t filter = weight->channels * TAPS;
    const Matrix filters = IS_BACKWARD ? (Matrix){weight->data, 0, filter, TAPS}
                                       : (Matrix){weight->data, 0, TAPS, filter};
    for (int64_t left = 0; left < length_of(columns); left += PIECE_COLUMNS)
        for (int64_t top = 0; top < length_of(depth); top += PIECE_ROWS) {
            const int64_t rows = smaller(PIECE_ROWS, length_of(depth) - top);
            const int64_t width = smaller(PIECE_COLUMNS, length_of(columns) - left);
            Matrix piece = corner(filters, depth.begin + top, columns.begin + left);
            const real *next = corner(piece, PIECE_ROWS, 0).data;
            piece.row_stride = 1;
            pack_panels(panels, rows * TAPS, piece, rows * TAPS, width);
            for (int64_t row = 0; row < rows; row++)
                for (int64_t n = 0; n < width; n += LANES) {
                    const real *ahead = next + row * filter + n * TAPS;  // in the next piece
                    UNROLL for (int k = 0; k < LANES * TAPS; k += LINE)
                        __builtin_prefetch(ahead + k, 0, 2);
                    real *taps = panels + (n / PANEL * rows + row) * TAPS * PANEL + n % PANEL;
                    transform_factor(points_at(to, top + row, left + n),
                                     taps_at(taps, FACTOR_DOWN, FACTOR_ACROSS, PANEL, 1));
                }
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
    const Share share = share_result(1, result->count * down * across,
                                     POINTS * source->channels, whole_vectors(result->channels),
                                     worker);
    if (is_empty(share)) return;

    // Where one operand is small it is transformed once, and the other passes by in thin blocks.
    const int64_t channels = source->channels, tiles = length_of(share.rows);
    const int filters_stay = channels < SIDE + LANES;
    const int sources_stay = tiles <= FEW_TILES && (tiles + 1) * channels <= 2 * SIDE * SIDE;
    const Blocks depths = blocks_of((Range){0, channels / LANES}, LANES, SIDE, channels);
    const Blocks widths =
        blocks_of(share.panels, PANEL, sources_stay ? PANEL : SIDE, result->channels);
    const int64_t runs = divide_up(tiles, filters_stay ? FEW_TILES : SIDE);
    const int64_t height =
        runs == 1 ? tiles : smaller(round_up(divide_up(tiles, runs), TILE_ROWS), SIDE);
    real *scratch = worker->scratch;
    const Stack sources = take_stack(&scratch, height, sources_stay ? channels : depths.widest);
    StackProduct p = {.points = POINTS, .left = sources};
    p.right = take_stack(&scratch, depths.widest, widths.widest);
    p.out = take_stack(&scratch, height, widths.widest);

    for (int64_t block = 0; block < widths.count; block++) {
        const Range columns = block_at(widths, block);
        for (int64_t tile = share.rows.begin; tile < share.rows.end; tile += height) {
            const Cursor at = cursor_at(tile, down, across);
            p.rows = smaller(height, share.rows.end - tile), p.columns = length_of(columns);
            for (int64_t slice = 0; slice < depths.count; slice++) {
                const Range depth = block_at(depths, slice);
                if (sources_stay) p.left.data = sources.data + depth.begin;
                if (!sources_stay || block == 0)
                    transform_sources(p.left, source, at, p.rows, depth);
                if (!filters_stay || tile == share.rows.begin)
                    transform_filters(p.right, &w->sliding.extra, depth, columns, scratch);
                p.depth = length_of(depth), p.accumulate = slice > 0;
                w->multiply(&p);
            }
            transform_results(result, at, p.out, p.rows, columns);
        }
    }
}
