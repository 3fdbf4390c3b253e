// Scattering rows of the element type `element`.
#include "kernel.h"

typedef struct {
    int64_t count, width;
    const int64_t *indices;
    int64_t index_stride;
    const element *rows;
    int64_t row_stride, column_stride;
    element *out;
    int64_t out_rows, add;
} Scatter;

INLINE void scatter_row(element *restrict to, const element *restrict from, int64_t stride,
                        int64_t width, int add) {
    for (int64_t n = 0; n < width; n++) to[n] = add ? to[n] + from[n * stride] : from[n * stride];
}

// Each thread owns a range of the destination's rows, so repeated indices meet in order.
EXPORT void scatter(const int64_t *arguments, const Worker *worker) {
    const Scatter s = *(const Scatter *)arguments;
    const Range owned = share_of(s.out_rows, worker);
    for (int64_t n = 0; n < s.count; n++) {
        const int64_t index = s.indices[n * s.index_stride];
        if (index < owned.begin || index >= owned.end) continue;
        const element *from = s.rows + n * s.row_stride;
        element *to = s.out + index * s.width;
        if (s.add && s.column_stride == 1) scatter_row(to, from, 1, s.width, 1);  // in vectors
        else scatter_row(to, from, s.column_stride, s.width, s.add);
    }
}
