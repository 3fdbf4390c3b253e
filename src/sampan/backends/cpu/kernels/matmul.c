// The matrix product, for the element type `real` and a tile of TILE_ROWS by TILE_VECTORS vectors.
//
// A block of the right matrix is packed into panels, each one tile wide, and stays in the
// second-level cache. A few rows of the left matrix, in the first-level cache, then pass along it
// while the microkernel holds one tile of the result in registers.
#include "kernel.h"

typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real))));
typedef real quad __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real))));

#ifndef BLOCK_DEPTH
#define BLOCK_DEPTH 256
#endif
#ifndef BLOCK_BYTES
#define BLOCK_BYTES (256 << 10)
#endif
#ifndef GROUP_TILES
#define GROUP_TILES 8
#endif
#ifndef AHEAD
#define AHEAD 16
#endif
enum {
    LANES = VECTOR_BYTES / sizeof(real),
    PANEL = TILE_VECTORS * LANES,
    LINE = 64 / sizeof(real),
    GROUP_ROWS = GROUP_TILES * TILE_ROWS,
};

typedef struct {
    const real *data;
    int64_t batch_stride, row_stride, column_stride;
} Matrix;

typedef struct {
    int64_t batches, rows, depth, columns;
    Matrix left, right;
    real *out;
    int64_t is_packed;  // `right.data` holds what `pack` wrote
    Epilogue *epilogue;
    int64_t epilogue_arguments[];
} Product;

INLINE Matrix corner(Matrix m, int64_t row, int64_t column) {
    m.data += row * m.row_stride + column * m.column_stride;
    return m;
}

// ---- Packing

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
typedef __typeof__(_Generic((real)0, float: (int32_t)0, double: (int64_t)0)) real_bits;
typedef real_bits quad_indices __attribute__((vector_size(sizeof(quad))));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (quad_indices){__VA_ARGS__})
#endif

// Four columns of four values, each contiguous in `from`, become four rows of a panel.
INLINE void transpose_quads(real *to, const real *from, int64_t stride) {
    quad in[4];
    UNROLL for (int n = 0; n < 4; n++) in[n] = *(const quad *)(from + n * stride);
    const quad front01 = SHUFFLE(in[0], in[1], 0, 4, 1, 5), back01 = SHUFFLE(in[0], in[1], 2, 6, 3, 7);
    const quad front23 = SHUFFLE(in[2], in[3], 0, 4, 1, 5), back23 = SHUFFLE(in[2], in[3], 2, 6, 3, 7);
    *(quad *)(to + 0 * PANEL) = SHUFFLE(front01, front23, 0, 1, 4, 5);
    *(quad *)(to + 1 * PANEL) = SHUFFLE(front01, front23, 2, 3, 6, 7);
    *(quad *)(to + 2 * PANEL) = SHUFFLE(back01, back23, 0, 1, 4, 5);
    *(quad *)(to + 3 * PANEL) = SHUFFLE(back01, back23, 2, 3, 6, 7);
}

// Rows `first` to `depth` of one panel, of which `width` columns are real and the rest zero.
static void pack_by_element(real *panel, Matrix m, int64_t first, int64_t depth, int64_t width) {
    for (int64_t k = first; k < depth; k++)
        for (int64_t column = 0; column < PANEL; column++)
            panel[k * PANEL + column] = column < width ? *corner(m, k, column).data : 0;
}

// Copies (depth, columns) of `m` into panels of (depth, PANEL), reading along whichever way it lies.
static void pack_panels(real *panels, Matrix m, int64_t depth, int64_t columns) {
    const int64_t whole = columns / PANEL * PANEL;
    if (m.column_stride == 1) {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t column = 0; column < whole; column += PANEL) {
                const real *from = corner(m, k, column).data;
                __builtin_prefetch(from + 4 * m.row_stride);
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    ((vector *)(panels + column * depth + k * PANEL))[v] = ((const vector *)from)[v];
            }
    } else {
        const int64_t quads = m.row_stride == 1 ? depth / 4 * 4 : 0;
        for (int64_t column = 0; column < whole; column += PANEL) {
            real *panel = panels + column * depth;
            for (int64_t n = 0; n < PANEL; n += 4)
                for (int64_t k = 0; k < quads; k += 4) {
                    const real *from = corner(m, k, column + n).data;
                    __builtin_prefetch(from + (4 + k / 4 % 4) * m.column_stride);
                    transpose_quads(panel + k * PANEL + n, from, m.column_stride);
                }
            pack_by_element(panel, corner(m, 0, column), quads, depth, PANEL);
        }
    }
    if (whole < columns)
        pack_by_element(panels + whole * depth, corner(m, 0, whole), 0, depth, columns - whole);
}

// Gathers a few rows of a transposed left matrix, which would otherwise cost a cache line, and
// often a page, for every step of the microkernel.
static Matrix pack_rows(real *group, Matrix m, int64_t rows, int64_t depth) {
    for (int64_t k = 0; k < depth; k++) {
        const real *from = corner(m, 0, k).data;
        UNROLL for (int n = 0; n <= GROUP_ROWS; n += LINE)
            __builtin_prefetch(from + 8 * m.column_stride + n);
        if (rows == GROUP_ROWS) __builtin_memcpy(group + k * GROUP_ROWS, from, sizeof(real[GROUP_ROWS]));
        else __builtin_memcpy(group + k * GROUP_ROWS, from, rows * sizeof(real));
    }
    return (Matrix){group, 0, 1, GROUP_ROWS};
}

// ---- The microkernel

typedef struct {
    Matrix left;
    const real *panel;
    int64_t depth;
    real *out;
    int64_t out_stride;
    int accumulate;  // add to `out`, which holds the product over the earlier part of the depth
} Tile;

INLINE void multiply_tile_of(const Tile *tile, const int rows, const int vectors) {
    vector sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = (vector){0};
        UNROLL for (int n = 0; n < vectors * LANES; n += LINE)
            __builtin_prefetch(tile->out + row * tile->out_stride + n, 1);
    }
    const real *left = tile->left.data, *panel = tile->panel;
    const int64_t row_stride = tile->left.row_stride, depth_stride = tile->left.column_stride;
    _Pragma("GCC unroll 4") for (int64_t k = tile->depth; k > 0; k--) {
        vector right[TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) right[v] = ((const vector *)panel)[v];
        if (AHEAD) UNROLL for (int n = 0; n < PANEL; n += LINE) __builtin_prefetch(panel + AHEAD * PANEL + n);
        UNROLL for (int row = 0; row < rows; row++) {
            const real factor = left[row * row_stride];
            UNROLL for (int v = 0; v < vectors; v++) sums[row][v] += factor * right[v];
        }
        left += depth_stride;
        panel += PANEL;
    }
    real *out = tile->out;
    const int64_t out_stride = tile->out_stride;
    const int accumulate = tile->accumulate;
    UNROLL for (int row = 0; row < rows; row++) {
        vector *line = (vector *)(out + row * out_stride);
        UNROLL for (int v = 0; v < vectors; v++)
            line[v] = accumulate ? line[v] + sums[row][v] : sums[row][v];
    }
}

// Each height has two forms: a whole panel, and half of one for a matrix's last columns.
static void multiply_tile(const Tile *tile, int64_t rows, int is_narrow) {
#define HEIGHT(height)                                                    \
    case height:                                                          \
        if (is_narrow) multiply_tile_of(tile, height, TILE_VECTORS / 2);  \
        else multiply_tile_of(tile, height, TILE_VECTORS);                \
        break;
    _Static_assert(TILE_ROWS == 6, "the cases below are the heights of a tile");
    switch (rows) { HEIGHT(1) HEIGHT(2) HEIGHT(3) HEIGHT(4) HEIGHT(5) HEIGHT(6) }
}

static void multiply_edge_tile(Tile tile, int64_t rows, int64_t columns) {
    real spare[TILE_ROWS][PANEL];
    const Tile padded = {tile.left, tile.panel, tile.depth, spare[0], PANEL, 0};
    multiply_tile(&padded, rows, columns <= PANEL / 2);
    for (int64_t row = 0; row < rows; row++) {
        real *out = tile.out + row * tile.out_stride;
        for (int64_t n = 0; n < columns; n++) out[n] = (tile.accumulate ? out[n] : 0) + spare[row][n];
    }
}

// ---- Blocking

// One packed block of the right matrix, and where its products go
typedef struct {
    const real *panels;
    int64_t panel_stride;
    Range depth, columns;
    real *out;
} Block;

// A group of rows times a block. Tiles have nearly equal heights, since a low one is slow.
static void multiply_group(const Product *p, const Block *block, Matrix left, Range rows) {
    const int64_t tiles = divide_up(rows.end - rows.begin, TILE_ROWS);
    const int64_t depth = block->depth.end - block->depth.begin;
    for (int64_t number = 0; number < tiles; number++) {
        const Range part = part_of(rows.end - rows.begin, number, tiles);
        const int64_t first = rows.begin + part.begin, height = part.end - part.begin;
        Tile tile = {corner(left, part.begin, 0), block->panels, depth,
                     block->out + first * p->columns + block->columns.begin, p->columns,
                     block->depth.begin > 0};
        for (int64_t rest = block->columns.end - block->columns.begin; rest > 0; rest -= PANEL) {
            if (rest >= PANEL || rest == PANEL / 2) multiply_tile(&tile, height, rest < PANEL);
            else multiply_edge_tile(tile, height, rest);
            tile.panel += block->panel_stride;
            tile.out += PANEL;
        }
        if (p->epilogue && block->depth.end == p->depth)
            p->epilogue(p->epilogue_arguments, (Range){first, first + height}, block->columns);
    }
}

static void multiply_region(const Product *p, int64_t batch, Range rows, Range panels, real *scratch) {
    Matrix left = p->left, right = p->right;
    left.data += batch * left.batch_stride;
    right.data += batch * right.batch_stride;
    real *packed_rows = scratch + BLOCK_BYTES / sizeof(real);
    const int is_transposed = left.row_stride == 1 && left.column_stride > GROUP_ROWS;

    const int64_t slices = p->depth ? divide_up(p->depth, BLOCK_DEPTH) : 1;
    const int64_t panel_bytes = (p->depth ? divide_up(p->depth, slices) : 1) * sizeof(real[PANEL]);
    const int64_t blocks = divide_up(panels.end - panels.begin, BLOCK_BYTES / panel_bytes);
    for (int64_t number = 0; number < blocks; number++) {
        const Range part = part_of(panels.end - panels.begin, number, blocks);
        const Range columns = {(panels.begin + part.begin) * PANEL,
                               smaller((panels.begin + part.end) * PANEL, p->columns)};
        for (int64_t slice = 0; slice < slices; slice++) {
            const Range k = part_of(p->depth, slice, slices);
            const int64_t depth = k.end - k.begin;
            Block block = {scratch, depth * PANEL, k, columns, p->out + batch * p->rows * p->columns};
            if (p->is_packed) {
                block.panels = right.data + columns.begin * p->depth + k.begin * PANEL;
                block.panel_stride = p->depth * PANEL;
            } else {
                pack_panels(scratch, corner(right, k.begin, columns.begin), depth,
                            columns.end - columns.begin);
            }
            for (int64_t row = rows.begin; row < rows.end; row += GROUP_ROWS) {
                const Range group = {row, smaller(row + GROUP_ROWS, rows.end)};
                Matrix source = corner(left, row, k.begin);
                if (is_transposed) source = pack_rows(packed_rows, source, group.end - row, depth);
                multiply_group(p, &block, source, group);
            }
        }
    }
}

// How many ways to split the rows among `threads`, which split the columns for the rest. Beside
// its arithmetic, a thread pays to fetch its rows and its columns, as if each were a few more.
static int64_t choose_row_parts(const Product *p, int64_t threads) {
    int64_t best = 1, least = INT64_MAX;
    for (int64_t parts = 1; parts <= threads; parts++) {
        const int64_t rows = divide_up(p->rows, parts);
        const int64_t columns = divide_up(divide_up(p->columns, PANEL), threads / parts) * PANEL;
        const int64_t cost = rows * columns + 8 * rows + 12 * columns;
        if (cost < least) best = parts, least = cost;
    }
    return best;
}

EXPORT void multiply(const int64_t *arguments, const Worker *worker) {
    const Product *p = (const Product *)arguments;
    const int64_t panels = divide_up(p->columns, PANEL);
    if (p->batches % worker->count == 0 || p->batches > 4 * worker->count) {
        const Range share = share_of(p->batches, worker);
        for (int64_t batch = share.begin; batch < share.end; batch++)
            multiply_region(p, batch, (Range){0, p->rows}, (Range){0, panels}, worker->scratch);
        return;
    }
    const int64_t row_parts = choose_row_parts(p, worker->count);
    const int64_t column_parts = worker->count / row_parts;
    if (worker->index >= row_parts * column_parts) return;
    const Range rows = part_of(p->rows, worker->index / column_parts, row_parts);
    const Range share = part_of(panels, worker->index % column_parts, column_parts);
    for (int64_t batch = 0; batch < p->batches; batch++)
        multiply_region(p, batch, rows, share, worker->scratch);
}

typedef struct {
    int64_t depth, columns;
    Matrix matrix;
    real *out;
} Packing;

// Packs a whole matrix, for the products of a loop.
EXPORT void pack(const int64_t *arguments, const Worker *worker) {
    const Packing *p = (const Packing *)arguments;
    const Range share = share_of(divide_up(p->columns, PANEL), worker);
    const int64_t first = share.begin * PANEL, end = smaller(share.end * PANEL, p->columns);
    if (first < end)
        pack_panels(p->out + first * p->depth, corner(p->matrix, 0, first), p->depth, end - first);
}
