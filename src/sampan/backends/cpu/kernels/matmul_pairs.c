// The product of strided bfloat16 matrices, summed and written in float32. Below, `depth` counts
// halves, and `pairs` is what product.h calls the depth.
#include "pairs.h"

typedef Halves Operand;
#include "matmul.h"

INLINE int64_t depth_of(const Matmul *m, Range pairs) {
    return smaller(2 * pairs.end, m->depth) - 2 * pairs.begin;
}

static Panels supply_pairs(const void *source, int64_t batch, Range pairs, Range columns,
                           real *scratch) {
    const Matmul *m = source;
    if (m->is_packed) return packed_block(m, divide_up(m->depth, 2), pairs, columns);
    pack_pair_panels(scratch, halves_from(m->right, batch, 2 * pairs.begin, columns.begin),
                     depth_of(m, pairs), length_of(columns));
    return (Panels){scratch, length_of(pairs) * PANEL};
}

// Rows that are made of whole, aligned pairs are read where they lie. Others are copied.
static Matrix gather_pairs(const void *source, int64_t batch, Range rows, Range pairs,
                           real *scratch) {
    const Matmul *m = source;
    const Halves left = halves_from(m->left, batch, rows.begin, 2 * pairs.begin);
    const int64_t height = length_of(rows), depth = depth_of(m, pairs);
    if (left.column_stride == 1) {
        if (depth % 2 == 0 && left.row_stride % 2 == 0 && (uintptr_t)left.data % sizeof(real) == 0)
            return (Matrix){(const real *)left.data, 0, left.row_stride / 2, 1};
        const int64_t pitch = length_of(pairs);
        for (int64_t row = 0; row < height; row++) {
            real *to = scratch + row * pitch;
            if (depth % 2) to[pitch - 1] = 0;
            __builtin_memcpy(to, halves_from(left, 0, row, 0).data, depth * sizeof(uint16_t));
        }
        return (Matrix){scratch, 0, pitch, 1};
    }
    const Halves transposed = {left.data, 0, left.column_stride, left.row_stride};
    for (int64_t k = 0; k < depth; k += 2) {
        UNROLL for (int n = 0; n <= GROUP_ROWS; n += GROUP_ROWS / 2) {
            __builtin_prefetch(halves_from(transposed, 0, k + 16, n).data);
            __builtin_prefetch(halves_from(transposed, 0, k + 17, n).data);
        }
        real *to = scratch + k / 2 * GROUP_ROWS;
        if (height == GROUP_ROWS) pair_rows(to, transposed, k, depth, GROUP_ROWS);
        else pair_rows(to, transposed, k, depth, height);
    }
    return (Matrix){scratch, 0, 1, GROUP_ROWS};
}

EXPORT void multiply(const int64_t *arguments, const Worker *worker) {
    const Matmul *m = (const Matmul *)arguments;
    const Product product = {
        .batches = m->batches,
        .rows = m->rows,
        .depth = divide_up(m->depth, 2),
        .columns = m->columns,
        .out = m->out,
        .epilogue = m->epilogue,
        .epilogue_arguments = m->epilogue_arguments,
        .epilogue_operands = m->epilogue_operands,
        .gather = gather_pairs,
        .gathered = m,
    };
    multiply_share(&product, supply_pairs, m, worker);
}

EXPORT void pack(const int64_t *arguments, const Worker *worker) {
    const Packing *p = (const Packing *)arguments;
    const Range own = columns_to_pack(p, worker);
    if (own.begin < own.end)
        pack_pair_panels(p->out + own.begin * divide_up(p->depth, 2),
                         halves_from(p->matrix, 0, 0, own.begin), p->depth, length_of(own));
}
