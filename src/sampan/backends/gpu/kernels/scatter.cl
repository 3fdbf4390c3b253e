// Adds or writes `count` rows of `element` into those of `out` that their indices name. The indices
// come stably sorted, with the `order` that sorted them, so each run of equal ones is in order.

#if IS_GATED
#define GATE , STATUS
#else
#define GATE
#endif

// An item has one column of one index. Only the first of a run goes on, so no two share a result.
KERNEL(GROUP_X, 1) scatter(const i64 count, const i64 width, IN(i64, indices), IN(i64, order),
                           IN(element, rows), const i64 row_stride, const i64 column_stride,
                           OUT(element, out), const i64 add GATE) {
#if IS_GATED
    if (HAS_FAILED) return;
#endif
    const i64 item = get_global_id(0);
    if (item >= count * width) return;
    const i64 first = item / width, column = item - first * width;
    indices += indices_offset;
    const i64 index = indices[first];
    if (first > 0 && indices[first - 1] == index) return;

    rows += rows_offset + column * column_stride;
    out += out_offset + index * width + column;
    element result = *out;
    for (i64 n = first; n < count && indices[n] == index; n++) {
        const element value = rows[order[order_offset + n] * row_stride];
        result = add ? result PLUS value : value;
    }
    *out = result;
}
