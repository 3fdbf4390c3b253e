// What cuBLAS leaves to us. An `element` is an integer as wide as the matrices' numbers.

// Copies strided matrices, `count` elements in all, into dense ones.
KERNEL(GROUP_X, 1) densify(const i64 count, const i64 rows, const i64 columns, OUT(element, dense),
                           IN(element, source), const i64 batch_stride, const i64 row_stride,
                           const i64 column_stride) {
    const i64 item = get_global_id(0), line = item / columns;
    if (item >= count) return;
    const i64 start = line / rows * batch_stride + line % rows * row_stride;
    dense[dense_offset + item] = source[source_offset + start + item % columns * column_stride];
}

// The product of matrices without any depth.
KERNEL(GROUP_X, 1) clear(const i64 count, const i64 rows, const i64 columns, OUT(element, out),
                         const i64 batch_stride, const i64 row_stride) {
    const i64 item = get_global_id(0), line = item / columns;
    if (item >= count) return;
    out[out_offset + line / rows * batch_stride + line % rows * row_stride + item % columns] = 0;
}
