// The loops of a matrix product.
//
// A block of the right matrix is packed into panels, each one tile wide, and stays in the
// second-level cache. A few rows of the left matrix, in the first-level cache, then pass along it.
#pragma once
#include "tile.h"

enum { BLOCK_DEPTH = 256, GROUP_ROWS = 8 * TILE_ROWS, STRIP_ROWS = 8 };
_Static_assert(BLOCK_BYTES + sizeof(real[BLOCK_DEPTH][GROUP_ROWS]) <= SCRATCH_BYTES,
               "a block of panels and a group of rows share the scratch memory");

typedef struct {
    int64_t batches, rows, depth, columns;
    Matrix left;
    real *out;
    Epilogue *epilogue;
    const int64_t *epilogue_arguments;
    // If set, it stands for `left`: it gives a group of rows, which it may copy into `scratch`.
    Matrix (*gather)(const void *gathered, int64_t batch, Range rows, Range depth, real *scratch);
    const void *gathered;
} Product;

typedef struct {
    const real *data;
    int64_t stride;  // from one panel to the next
} Panels;

// Gives a block of the right matrix as panels, which it may pack into `scratch`.
typedef Panels Supplier(const void *source, int64_t batch, Range depth, Range columns,
                        real *scratch);

// Gathers a few rows of a transposed left matrix, which would otherwise cost a cache line, and
// often a page, for every step of the microkernel.
static Matrix pack_rows(real *group, Matrix m, int64_t rows, int64_t depth) {
    for (int64_t k = 0; k < depth; k++) {
        const real *from = corner(m, 0, k).data;
        real *to = group + k * GROUP_ROWS;
        UNROLL for (int n = 0; n <= GROUP_ROWS; n += LINE)
            __builtin_prefetch(from + 8 * m.column_stride + n);
        if (rows == GROUP_ROWS) __builtin_memcpy(to, from, sizeof(real[GROUP_ROWS]));
        else __builtin_memcpy(to, from, rows * sizeof(real));
    }
    return (Matrix){group, 0, 1, GROUP_ROWS};
}

// One tile's rows of such a group, close enough together to stay in the first-level cache. The
// values after them, which the scratch memory always has, come along.
INLINE Matrix pack_strip(real *strip, Matrix group, int64_t depth) {
    for (int64_t k = 0; k < depth; k++)
        __builtin_memcpy(strip + k * STRIP_ROWS, group.data + k * GROUP_ROWS,
                         sizeof(real[STRIP_ROWS]));
    return (Matrix){strip, 0, 1, STRIP_ROWS};
}

typedef struct {
    Matrix left;
    const real *panel;
    int64_t depth, columns;  // the columns that remain in the block
    real *out;
    int64_t out_stride;
    int accumulate;
} Tile;

INLINE void multiply_tile_of(const Tile *tile, const int rows, const int vectors) {
    const real *left[TILE_ROWS];
    real *out[TILE_ROWS];
    UNROLL for (int row = 0; row < rows; row++) {
        left[row] = corner(tile->left, row, 0).data;
        out[row] = tile->out + row * tile->out_stride;
    }
    Sums sums;
    start_tile(sums, out, rows, vectors);
    add_to_tile(sums, left, tile->left.column_stride, tile->panel, PANEL, PREFETCH_ROWS * PANEL,
                tile->depth, rows, vectors);
    store_tile(sums, out, tile->columns, tile->accumulate, rows, vectors);
}

static __attribute__((noinline)) void multiply_tile(const Tile *tile, int64_t rows) {
    WITH_TILE_SHAPE(rows, tile->columns, multiply_tile_of, tile)
}

INLINE void prefetch_run(const real *run, int64_t length) {
    for (int64_t n = 0; n < length; n += LINE) __builtin_prefetch(run + n, 0, 2);
}

// A group of rows times a block. Tiles have nearly equal heights, since a low one is slow.
static void multiply_group(const Product *p, Matrix left, Panels right, real *out, Range rows,
                           Range depth, Range columns, const real *scratch) {
    _Alignas(64) real packed[BLOCK_DEPTH * STRIP_ROWS];
    const int is_gathered = left.data == scratch && left.column_stride == GROUP_ROWS;
    const int packs = is_gathered && length_of(columns) > 4 * PANEL;  // enough to repay the copy
    const int64_t tiles = divide_up(length_of(rows), TILE_ROWS);
    for (int64_t number = 0; number < tiles; number++) {
        const Range part = part_of(length_of(rows), number, tiles);
        const Range strip = {rows.begin + part.begin, rows.begin + part.end};
        Tile tile = {
            .left = corner(left, part.begin, 0),
            .panel = right.data,
            .depth = length_of(depth),
            .columns = length_of(columns),
            .out = out + strip.begin * p->columns + columns.begin,
            .out_stride = p->columns,
            .accumulate = depth.begin > 0,
        };
        if (packs) tile.left = pack_strip(packed, tile.left, tile.depth);
        for (int64_t n = 0; tile.columns > 0; tile.columns -= PANEL, n++) {
            if (n < TILE_ROWS && left.column_stride == 1)  // a row of the next strip
                prefetch_run(corner(left, part.end + n, 0).data, tile.depth);
            multiply_tile(&tile, length_of(part));
            tile.panel += right.stride;
            tile.out += PANEL;
        }
        if (p->epilogue && depth.end == p->depth)
            p->epilogue(p->epilogue_arguments, strip, columns);
    }
}

static void multiply_block(const Product *p, int64_t batch, Panels right, Range rows, Range depth,
                           Range columns, real *scratch) {
    const Matrix left = corner(batch_of(p->left, batch), 0, depth.begin);
    real *out = p->out + batch * p->rows * p->columns;
    const int is_transposed = left.row_stride == 1 && left.column_stride > GROUP_ROWS;
    for (int64_t row = rows.begin; row < rows.end; row += GROUP_ROWS) {
        const Range group = {row, smaller(row + GROUP_ROWS, rows.end)};
        Matrix source = corner(left, row, 0);
        if (is_transposed)
            source = pack_rows(scratch, source, group.end - row, length_of(depth));
        if (p->gather) source = p->gather(p->gathered, batch, group, depth, scratch);
        multiply_group(p, source, right, out, group, depth, columns, scratch);
    }
}

static void multiply_share(const Product *p, Supplier *supply, const void *source,
                           const Worker *worker) {
    real *panels = worker->scratch, *rows = panels + BLOCK_BYTES / sizeof(real);
    const Share share = share_result(p->batches, p->rows, p->depth, p->columns, worker);
    const int64_t slices = p->depth ? divide_up(p->depth, BLOCK_DEPTH) : 1;
    const int64_t blocks = count_blocks(share.panels, divide_up(p->depth, slices));
    for (int64_t batch = share.batches.begin; batch < share.batches.end; batch++)
        for (int64_t block = 0; block < blocks; block++)
            for (int64_t slice = 0; slice < slices; slice++) {
                const Range columns = block_columns(share.panels, block, blocks, p->columns);
                const Range depth = part_of(p->depth, slice, slices);
                const Panels right = supply(source, batch, depth, columns, panels);
                multiply_block(p, batch, right, share.rows, depth, columns, rows);
            }
}
