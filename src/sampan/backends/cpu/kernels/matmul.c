// The product of strided matrices.
#include "dots.h"

typedef struct {
    int64_t batches, rows, depth, columns;
    Matrix left, right;
    real *out;
    int64_t is_packed;  // `right.data` holds what `pack` wrote
    Epilogue *epilogue;
    int64_t epilogue_arguments[];
} Matmul;

static Panels supply_matrix(const void *source, int64_t batch, Range depth, Range columns,
                            real *scratch) {
    const Matmul *m = source;
    if (m->is_packed)
        return (Panels){m->right.data + columns.begin * m->depth + depth.begin * PANEL,
                        m->depth * PANEL};
    const Matrix block = corner(batch_of(m->right, batch), depth.begin, columns.begin);
    const int64_t rows = length_of(depth);
    pack_panels(scratch, rows, block, rows, length_of(columns));
    return (Panels){scratch, rows * PANEL};
}

EXPORT void multiply(const int64_t *arguments, const Worker *worker) {
    const Matmul *m = (const Matmul *)arguments;
    const Product product = {m->batches, m->rows, m->depth,    m->columns,
                             m->left,    m->out,  m->epilogue, m->epilogue_arguments};
    if (!m->is_packed && suits_dots(&product, m->right)) dot_share(&product, m->right, worker);
    else multiply_share(&product, supply_matrix, m, worker);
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
        pack_panels(p->out + first * p->depth, p->depth, corner(p->matrix, 0, first), p->depth,
                    end - first);
}
