// The matrices in the middle of Winograd's method: one for each point of a tile.
#pragma once
#include "kernel.h"

typedef struct {
    real *data;
    int64_t point_stride, row_stride, column_stride;
} Stack;

// `out = left @ right` at each point, or `+=`. Rows of `right` and `out` are whole vectors.
typedef struct {
    int64_t points, rows, depth, columns;
    Stack left, right, out;
    int accumulate;
} StackProduct;

typedef void MultiplyStacks(const StackProduct *product);
