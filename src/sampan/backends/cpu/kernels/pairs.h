// The tile for bfloat16. Two neighbours along the depth make a pair, which is as wide as a float,
// so the tile and its loops take pairs for floats, over half the depth.
#pragma once
#include "kernel.h"

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));

// Adds to each lane the dot product of `pair` with that lane of `pairs`. Both instructions take
// subnormals as zero. x86 rounds each sum to the nearest, the upper product's first. Arm adds the
// two products first, and rounds to odd. Assembly needs no header, and suits GCC and Clang alike.
INLINE floats add_pairs(floats sums, float pair, floats pairs) {
    uint32_t bits;  // spread as an integer, since a pair need not be a valid float
    __builtin_memcpy(&bits, &pair, sizeof bits);
#if defined(__AVX512BF16__) && VECTOR_BYTES == 64
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(pairs), "v"(bits + (words){0}));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && VECTOR_BYTES == 16
    __asm__("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sums) : "w"(pairs), "w"(pair));
#else  // as x86 does it, so that the rest can be tested on any processor
    const words left = bits + (words){0}, right = (words)pairs;
    sums += (floats)(left & 0xffff0000) * (floats)(right & 0xffff0000);
    sums += (floats)(left << 16) * (floats)(right << 16);
#endif
    return sums;
}

#define MULTIPLY_ADD add_pairs
#include "tile.h"

// ---- Packing. An odd depth ends in pairs whose second half is zero.

typedef struct {
    const uint16_t *data;
    int64_t batch_stride, row_stride, column_stride;
} Halves;

// The part of a matrix that starts at (row, column)
INLINE Halves halves_from(Halves m, int64_t batch, int64_t row, int64_t column) {
    m.data += batch * m.batch_stride + row * m.row_stride + column * m.column_stride;
    return m;
}

INLINE void interleave(uint16_t *restrict to, const uint16_t *restrict first,
                       const uint16_t *restrict second, int64_t count) {
    for (int64_t n = 0; n < count; n++) to[2 * n] = first[n], to[2 * n + 1] = second[n];
}

// Rows `k` and `k + 1` of `m`, which has `depth` of them, become one row of `width` pairs.
INLINE void pair_rows(real *to, Halves m, int64_t k, int64_t depth, int64_t width) {
    uint16_t *halves = (uint16_t *)to;
    const uint16_t *first = halves_from(m, 0, k, 0).data, *second = first + m.row_stride;
    if (k + 1 < depth && m.column_stride == 1) {
        interleave(halves, first, second, width);
        return;
    }
    for (int64_t n = 0; n < width; n++) {
        halves[2 * n] = first[n * m.column_stride];
        halves[2 * n + 1] = k + 1 < depth ? second[n * m.column_stride] : 0;
    }
}

// Four columns of eight halves, each contiguous in `m`, become four rows of a panel.
INLINE void transpose_pairs(real *to, Halves m) {
    quad columns[4];
    UNROLL for (int n = 0; n < 4; n++)
        __builtin_memcpy(&columns[n], halves_from(m, 0, 0, n).data, sizeof(quad));
    transpose_quads(to, (const real *)columns, 4);
}

// One panel, of which `width` columns are real and the rest zero
static void pack_pair_panel(real *panel, Halves m, int64_t depth, int64_t width) {
    const int64_t tall = m.row_stride == 1 ? depth / 8 * 8 : 0, wide = width / 4 * 4;
    if (width < PANEL) __builtin_memset(panel, 0, divide_up(depth, 2) * sizeof(real[PANEL]));
    for (int64_t n = 0; n < wide; n += 4)
        for (int64_t k = 0; k < tall; k += 8) {
            __builtin_prefetch(halves_from(m, 0, k, n + 4 + k / 8 % 4).data);  // the next four
            transpose_pairs(panel + k / 2 * PANEL + n, halves_from(m, 0, k, n));
        }
    for (int64_t k = 0; k < depth; k += 2) {
        const int64_t done = k < tall ? wide : 0;
        pair_rows(panel + k / 2 * PANEL + done, halves_from(m, 0, 0, done), k, depth, width - done);
    }
}

// Copies (depth, columns) of `m` into panels of pairs, reading along whichever way it lies.
static void pack_pair_panels(real *panels, Halves m, int64_t depth, int64_t columns) {
    const int64_t pitch = divide_up(depth, 2);
    const int64_t whole = m.column_stride == 1 ? columns / PANEL * PANEL : 0;
    for (int64_t k = 0; k < depth; k += 2)
        for (int64_t column = 0; column < whole; column += PANEL) {
            const Halves part = halves_from(m, 0, 0, column);
            __builtin_prefetch(halves_from(part, 0, k + 8, 0).data);
            __builtin_prefetch(halves_from(part, 0, k + 9, 0).data);
            pair_rows(panels + column * pitch + k / 2 * PANEL, part, k, depth, PANEL);
        }
    for (int64_t column = whole; column < columns; column += PANEL)
        pack_pair_panel(panels + column * pitch, halves_from(m, 0, 0, column), depth,
                        smaller(columns - column, PANEL));
}
