// Scattering and sorting rows of the element type `element`.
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

typedef struct {
    int64_t rows, length;
    const element *values;
    int64_t row_stride, column_stride;
    int64_t *out;
} Sort;

// NaN comes last, and equal values keep their order.
INLINE int precedes(const element *values, int64_t stride, int64_t i, int64_t j) {
    const element a = values[i * stride], b = values[j * stride];
    if (a == b || (a != a && b != b)) return i < j;
    return a < b || b != b;
}

static void sift_down(int64_t *heap, int64_t size, int64_t at, const element *values,
                      int64_t stride) {
    const int64_t sinking = heap[at];
    for (int64_t child = 2 * at + 1; child < size; at = child, child = 2 * at + 1) {
        if (child + 1 < size && precedes(values, stride, heap[child], heap[child + 1])) child++;
        if (precedes(values, stride, heap[child], sinking)) break;
        heap[at] = heap[child];
    }
    heap[at] = sinking;
}

// Heapsort, which needs no memory beside its result.
EXPORT void argsort(const int64_t *arguments, const Worker *worker) {
    const Sort s = *(const Sort *)arguments;
    const Range share = share_of(s.rows, worker);
    for (int64_t row = share.begin; row < share.end; row++) {
        const element *values = s.values + row * s.row_stride;
        int64_t *order = s.out + row * s.length;
        for (int64_t n = 0; n < s.length; n++) order[n] = n;
        for (int64_t n = s.length / 2 - 1; n >= 0; n--)
            sift_down(order, s.length, n, values, s.column_stride);
        for (int64_t size = s.length - 1; size > 0; size--) {
            const int64_t largest = order[0];
            order[0] = order[size];
            order[size] = largest;
            sift_down(order, size, 0, values, s.column_stride);
        }
    }
}
