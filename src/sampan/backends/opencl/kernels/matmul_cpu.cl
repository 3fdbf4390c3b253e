// Matrix products on a CPU, where the items of a group would take turns and lose their registers at
// each barrier. So a group is one item. It copies a slab of each operand into local memory, which
// stays in cache, and walks over its block with a tile of vectors of LANES elements.

#define TILE_ROWS 6  // by two vectors: twelve sums, which leaves four of AVX2's registers free
#define TILE_COLUMNS (2 * LANES)

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define load_vector(from) JOIN(vload, LANES)(0, from)
#define store_vector(value, to) JOIN(vstore, LANES)(value, 0, to)
typedef JOIN(real, LANES) Vector;

// The padding spreads a slab's lines over the sets of the cache.
#define LEFT_PITCH ((BLOCK_ROWS > SLAB ? BLOCK_ROWS : SLAB) + TILE_COLUMNS)
#define RIGHT_PITCH (BLOCK_COLUMNS + TILE_COLUMNS)

// Copies `count` runs of `length` elements, to `pitch` elements apart.
FUNCTION void copy_runs(__local real *to, const int pitch, __global const real *from,
                        const i64 run_stride, const i64 stride, const int count, const int length) {
    const int in_vectors = stride == 1 ? length / LANES * LANES : 0;
    for (int run = 0; run < count; run++, to += pitch, from += run_stride) {
        for (int n = 0; n < in_vectors; n += LANES)
            *(__local Vector *)(to + n) = load_vector(from + n);
        for (int n = in_vectors; n < length; n++) to[n] = from[n * stride];
    }
}

// Transposes a square of LANES x LANES elements, by unzipping its vectors log2(LANES) times.
FUNCTION void copy_square(__local real *to, __global const real *from, const i64 line_stride) {
    Vector lines[LANES], unzipped[LANES];
    EACH(n, LANES) lines[n] = load_vector(from + n * line_stride);
    EACH(round, LANES == 8 ? 3 : 2) {
        EACH(n, LANES / 2) {
            unzipped[n] = (Vector)(lines[2 * n].even, lines[2 * n + 1].even);
            unzipped[n + LANES / 2] = (Vector)(lines[2 * n].odd, lines[2 * n + 1].odd);
        }
        EACH(n, LANES) lines[n] = unzipped[n];
    }
    EACH(n, LANES) *(__local Vector *)(to + n * RIGHT_PITCH) = lines[n];
}

// Fills a (steps, columns) slab, with zeros up to a whole tile.
FUNCTION void copy_right(__local real *slab, const Operand right, const i64 first_step,
                         const int steps) {
    __global const real *from = right.start + first_step * right.depth_stride;
    const int in_tiles = right.lines / TILE_COLUMNS * TILE_COLUMNS;
    if (in_tiles < right.lines)
        for (int step = 0; step < steps; step++)
            EACH(j, 2) ((__local Vector *)(slab + step * RIGHT_PITCH + in_tiles))[j] = 0;
    const int square_steps = right.depth_stride == 1 ? steps / LANES * LANES : 0;
    const int square_lines = right.lines / LANES * LANES;
    for (int line = 0; line < square_lines; line += LANES)
        for (int step = 0; step < square_steps; step += LANES)
            copy_square(slab + step * RIGHT_PITCH + line, from + line * right.line_stride + step,
                        right.line_stride);
    copy_runs(slab + square_lines, RIGHT_PITCH, from + square_lines * right.line_stride,
              right.depth_stride, right.line_stride, square_steps, right.lines - square_lines);
    copy_runs(slab + square_steps * RIGHT_PITCH, RIGHT_PITCH,
              from + square_steps * right.depth_stride, right.depth_stride, right.line_stride,
              steps - square_steps, right.lines);
}

// One tile, of which `rows` and `columns` or more exist. Rows beyond the last repeat it.
FUNCTION void multiply_tile(__local const real *left, const int row_pitch, const int step_pitch,
                            __local const real *right, const int steps, __global real *out,
                            const i64 out_row_stride, const int rows, const int columns,
                            const int add) {
    __local const real *lines[TILE_ROWS];
    Vector sums[TILE_ROWS][2];
    EACH(i, TILE_ROWS) {
        lines[i] = left + min(i, rows - 1) * row_pitch;
        sums[i][0] = sums[i][1] = 0;
    }
    for (i64 step = 0; step < steps; step++) {
        __local const Vector *factors = (__local const Vector *)(right + step * RIGHT_PITCH);
        EACH(i, TILE_ROWS) EACH(j, 2) sums[i][j] += lines[i][step * step_pitch] * factors[j];
    }
    if (rows >= TILE_ROWS && columns >= TILE_COLUMNS) {
        EACH(i, TILE_ROWS) EACH(j, 2) {
            __global real *to = out + i * out_row_stride + j * LANES;
            store_vector(add ? load_vector(to) + sums[i][j] : sums[i][j], to);
        }
        return;
    }
    real edge[TILE_ROWS][TILE_COLUMNS];
    EACH(i, TILE_ROWS) EACH(j, 2) store_vector(sums[i][j], edge[i] + j * LANES);
    for (int i = 0; i < min(rows, TILE_ROWS); i++, out += out_row_stride)
        for (int j = 0; j < min(columns, TILE_COLUMNS); j++)
            out[j] = add ? out[j] + edge[i][j] : edge[i][j];
}

KERNEL(1, 1) multiply(PRODUCT_PARAMETERS) {
    __local Vector left_vectors[(LEFT_PITCH - TILE_COLUMNS) * LEFT_PITCH / LANES];
    __local Vector right_vectors[SLAB * RIGHT_PITCH / LANES];
    __local real *left_slab = (__local real *)left_vectors;
    __local real *right_slab = (__local real *)right_vectors;
    FIND_BLOCK(block);
    // The left slab keeps the order of its matrix, because its elements are read one at a time.
    const Operand a = block.left;
    const int row_pitch = a.is_along_depth ? LEFT_PITCH : 1;
    const int step_pitch = a.is_along_depth ? 1 : LEFT_PITCH;

    for (i64 first_step = 0; first_step == 0 || first_step < block.depth; first_step += SLAB) {
        const int steps = min(block.depth - first_step, (i64)SLAB);
        __global const real *from = a.start + first_step * a.depth_stride;
        if (a.is_along_depth)
            copy_runs(left_slab, LEFT_PITCH, from, a.line_stride, a.depth_stride, a.lines, steps);
        else
            copy_runs(left_slab, LEFT_PITCH, from, a.depth_stride, a.line_stride, steps, a.lines);
        copy_right(right_slab, block.right, first_step, steps);
        for (int column = 0; column < block.right.lines; column += TILE_COLUMNS)
            for (int row = 0; row < a.lines; row += TILE_ROWS)
                multiply_tile(left_slab + row * row_pitch, row_pitch, step_pitch,
                              right_slab + column, steps, block.out + row * out_row_stride + column,
                              out_row_stride, a.lines - row, block.right.lines - column,
                              add || first_step);
    }
}
