// Matrix products on a GPU. A group computes one block of the result, and an item keeps
// ITEM_ROWS x ITEM_COLUMNS of its sums in registers. Both operands pass through local memory, SLAB
// steps of the depth at a time, and the next slab is fetched while this one is multiplied.

#define ITEMS (GROUP_X * GROUP_Y)
#define LEFT_SHARE (BLOCK_ROWS * SLAB / ITEMS)
#define RIGHT_SHARE (BLOCK_COLUMNS * SLAB / ITEMS)
#define ITEM_ROWS (BLOCK_ROWS / GROUP_Y)
#define ITEM_COLUMNS (BLOCK_COLUMNS / GROUP_X)

// An item's rows and columns come in fours, each of which is one wide read of local memory.
#define OWNED(n, item, items) (((n) / 4 * (items) + (item)) * 4 + (n) % 4)

// Where an item's n-th element lies in a slab: its line (a row on the left, a column on the right)
// and its step. Neighbouring items take neighbours in memory, whichever way the matrix is stored.
// The number of `lines` is a power of two.
FUNCTION int2 place_of(const int n, const int lines, const Operand operand) {
    const uint element = n * ITEMS + get_local_id(1) * GROUP_X + get_local_id(0);
    return operand.is_along_depth ? (int2)(element / SLAB, element % SLAB)
                                  : (int2)(element & (lines - 1), element / lines);
}

FUNCTION real fetch(const int n, const int lines, const Operand operand, const i64 first_step,
                    const i64 depth) {
    const int2 place = place_of(n, lines, operand);
    if (place.x >= operand.lines || place.y >= depth - first_step) return 0;
    __global const real *slab = operand.start + first_step * operand.depth_stride;
    return slab[place.x * operand.line_stride + place.y * operand.depth_stride];
}

KERNEL(GROUP_X, GROUP_Y) multiply(PRODUCT_PARAMETERS) {
    // The padding spreads the steps of one line over the banks.
    __local real left_slab[SLAB][BLOCK_ROWS + 4] __attribute__((aligned(16)));
    __local real right_slab[SLAB][BLOCK_COLUMNS + 4] __attribute__((aligned(16)));
    FIND_BLOCK(block);
    const int x = get_local_id(0), y = get_local_id(1);

    real sums[ITEM_ROWS][ITEM_COLUMNS], next_left[LEFT_SHARE], next_right[RIGHT_SHARE];
    EACH(i, ITEM_ROWS) EACH(j, ITEM_COLUMNS) sums[i][j] = 0;
    EACH(n, LEFT_SHARE) next_left[n] = fetch(n, BLOCK_ROWS, block.left, 0, block.depth);
    EACH(n, RIGHT_SHARE) next_right[n] = fetch(n, BLOCK_COLUMNS, block.right, 0, block.depth);

    for (i64 next = SLAB; next < block.depth + SLAB; next += SLAB) {
        EACH(n, LEFT_SHARE) {
            const int2 place = place_of(n, BLOCK_ROWS, block.left);
            left_slab[place.y][place.x] = next_left[n];
            next_left[n] = fetch(n, BLOCK_ROWS, block.left, next, block.depth);
        }
        EACH(n, RIGHT_SHARE) {
            const int2 place = place_of(n, BLOCK_COLUMNS, block.right);
            right_slab[place.y][place.x] = next_right[n];
            next_right[n] = fetch(n, BLOCK_COLUMNS, block.right, next, block.depth);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int step = 0; step < SLAB; step++) {
            real factors[ITEM_COLUMNS];
            EACH(j, ITEM_COLUMNS) factors[j] = right_slab[step][OWNED(j, x, GROUP_X)];
            EACH(i, ITEM_ROWS) {
                const real factor = left_slab[step][OWNED(i, y, GROUP_Y)];
                EACH(j, ITEM_COLUMNS) sums[i][j] += factor * factors[j];
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    EACH(i, ITEM_ROWS) EACH(j, ITEM_COLUMNS) {
        const int row = OWNED(i, y, GROUP_Y), column = OWNED(j, x, GROUP_X);
        if (row < block.left.lines && column < block.right.lines) {
            __global real *result = block.out + row * out_row_stride + column;
            *result = add ? *result + sums[i][j] : sums[i][j];
        }
    }
}
