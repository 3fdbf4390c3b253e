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

// Each thread owns a range of the destination's rows, so repeated indices meet in order.
EXPORT void scatter(const int64_t *arguments, const Worker *worker) {
    const Scatter s = *(const Scatter *)arguments;
    const Range owned = share_of(s.out_rows, worker);
    for (int64_t n = 0; n < s.count; n++) {
        const int64_t index = s.indices[n * s.index_stride];
        if (index < owned.begin || index >= owned.end) continue;
        const element *restrict from = s.rows + n * s.row_stride;
        element *restrict to = s.out + index * s.width;
        for (int64_t column = 0; column < s.width; column++) {
            const element value = from[column * s.column_stride];
            to[column] = s.add ? to[column] + value : value;
        }
    }
}
