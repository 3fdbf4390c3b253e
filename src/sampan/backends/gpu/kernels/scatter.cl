// Adds or writes `count` rows of `element` into those of `out` that their indices name. The indices
// come stably sorted, with the `order` that sorted them, so each run of equal ones is in order.
// A long run is joined in two stages: first each stretch of STRETCH rows that lies within it.

#if IS_GATED
#define GATE , STATUS
#else
#define GATE
#endif

// An item has one column of one stretch.
KERNEL(GROUP_X, 1) join_stretches(const i64 count, const i64 width, IN(i64, indices),
                                  IN(i64, order), IN(element, rows), const i64 row_stride,
                                  const i64 column_stride, OUT(element, joined), const i64 add) {
    const i64 item = get_global_id(0);
    if (item >= count / STRETCH * width) return;
    const i64 first = item / width * STRETCH, column = item % width;
    indices += indices_offset + first;
    if (indices[0] != indices[STRETCH - 1]) return;

    order += order_offset + first;
    rows += rows_offset + column * column_stride;
    element result = rows[order[0] * row_stride];
    for (i32 n = 1; n < STRETCH; n++) {
        const element value = rows[order[n] * row_stride];
        result = add ? result PLUS value : value;
    }
    joined[joined_offset + item] = result;
}

// An item has one column of one index. Only the first of a run goes on, so no two share a result.
KERNEL(GROUP_X, 1) scatter(const i64 count, const i64 width, IN(i64, indices), IN(i64, order),
                           IN(element, rows), const i64 row_stride, const i64 column_stride,
                           IN(element, joined), const i64 add, OUT(element, out) GATE) {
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
    for (i64 n = first; n < count && indices[n] == index;) {
        const bool is_joined =
            n % STRETCH == 0 && n + STRETCH <= count && indices[n + STRETCH - 1] == index;
        const element value = is_joined ? joined[joined_offset + n / STRETCH * width + column]
                                        : rows[order[order_offset + n] * row_stride];
        result = add ? result PLUS value : value;
        n += is_joined ? STRETCH : 1;
    }
    *out = result;
}
