// The products at the points of Winograd's method, built once for all shapes of tile.
#include "points.h"
#include "tile.h"

// One panel of the result, from the left matrix in strips of `rows`.
INLINE void multiply_strips_of(const StackProduct *p, const real *left, const real *right,
                               real *out, int64_t strips, const int rows, const int vectors) {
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
        add_to_tile(sums, lefts, p->left.column_stride, right, p->right.row_stride,
                    p->right.point_stride, p->depth, rows, vectors);
        store_tile(sums, outs, PANEL, p->accumulate, rows, vectors);
    }
}

static __attribute__((noinline)) void multiply_strips(const StackProduct *p, int64_t point,
                                                      int64_t row, int64_t column, int64_t strips,
                                                      int64_t rows) {
    const real *left = p->left.data + point * p->left.point_stride + row * p->left.row_stride;
    const real *right = p->right.data + point * p->right.point_stride + column;
    real *out = p->out.data + point * p->out.point_stride + row * p->out.row_stride + column;
    WITH_TILE_SHAPE(rows, p->columns - column, multiply_strips_of, p, left, right, out, strips)
}

// Strips have nearly equal heights, since a low one is slow.
EXPORT void multiply_stacks(const StackProduct *p) {
    const int64_t strips = divide_up(p->rows, TILE_ROWS), height = divide_up(p->rows, strips);
    const int64_t low = strips * height - p->rows, tall = strips - low;
    for (int64_t point = 0; point < p->points; point++)
        for (int64_t column = 0; column < p->columns; column += PANEL) {
            multiply_strips(p, point, 0, column, tall, height);
            if (low) multiply_strips(p, point, tall * height, column, low, height - 1);
        }
}
