// The products at the points of Winograd's method, built once for all shapes of tile.
#include "points.h"
#include "prefetch.h"

INLINE Matrix matrix_at(Stack stack, int64_t point) {
    return (Matrix){stack.data + point * stack.point_stride, 0, stack.row_stride,
                    stack.column_stride};
}

// One panel of the result, from the left matrix in strips of `rows`. Each strip fetches the next
// point's panel, except with AVX-512, where the first-level cache has room for only one.
INLINE void multiply_strips_of(const StackProduct *p, Prefetcher *f, const real *left,
                               const real *right, real *out, int64_t strips, const int rows,
                               const int vectors) {
    const int64_t left_stride = p->left.row_stride, out_stride = p->out.row_stride;
    for (; strips > 0; strips--, left += rows * left_stride, out += rows * out_stride) {
        const real *lefts[TILE_ROWS];
        real *outs[TILE_ROWS];
        UNROLL for (int row = 0; row < rows; row++) {
            lefts[row] = left + row * left_stride;
            outs[row] = out + row * out_stride;
        }
        Sums sums;
        start_tile(sums, outs, rows, vectors);
        add_and_prefetch(f, sums, lefts, p->left.column_stride, right, p->right.row_stride,
                         PREFETCHES ? 0 : p->right.point_stride, p->depth, rows, vectors);
        store_tile(sums, outs, PANEL, p->accumulate, rows, vectors);
    }
}

static __attribute__((noinline)) void multiply_strips(const StackProduct *p, Prefetcher *f,
                                                      int64_t point, int64_t row, int64_t column,
                                                      int64_t strips, int64_t rows) {
    const real *left = p->left.data + point * p->left.point_stride + row * p->left.row_stride;
    const real *right = p->right.data + point * p->right.point_stride + column;
    real *out = p->out.data + point * p->out.point_stride + row * p->out.row_stride + column;
    WITH_TILE_SHAPE(rows, p->columns - column, multiply_strips_of, p, f, left, right, out, strips)
}

static void prefetch_point(Prefetcher *f, const StackProduct *p, int64_t point) {
    const Range rows = {0, p->rows}, depth = {0, p->depth}, columns = {0, p->columns};
    clear_prefetcher(f);
    if (point < p->points && p->columns > 2 * LANES) {
        add_runs(f, runs_of(matrix_at(p->out, point), rows, columns));
        add_runs(f, runs_of(matrix_at(p->left, point), rows, depth));
        add_runs(f, runs_of(matrix_at(p->right, point), depth, columns));
    }
    start_prefetcher(f, p->rows, p->depth, p->columns);
}

// Strips have nearly equal heights, since a low one is slow.
EXPORT void multiply_stacks(const StackProduct *p) {
    const int64_t strips = divide_up(p->rows, TILE_ROWS), height = divide_up(p->rows, strips);
    const int64_t low = strips * height - p->rows, tall = strips - low;
    Prefetcher f;
    for (int64_t point = 0; point < p->points; point++) {
        if (PREFETCHES) prefetch_point(&f, p, point + 1);
        for (int64_t column = 0; column < p->columns; column += PANEL) {
            multiply_strips(p, &f, point, 0, column, tall, height);
            if (low) multiply_strips(p, &f, point, tall * height, column, low, height - 1);
        }
    }
}
