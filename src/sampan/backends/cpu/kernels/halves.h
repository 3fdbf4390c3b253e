// The 16-bit floats. Kernels hold them as bits, and only these casts look inside.
// Narrowing rounds to the nearest, and ties to even.
#pragma once
#include "vector.h"

typedef VECTOR_OF(uint16_t) f16;
DEFINE_VECTOR(f16, uint16_t, i16)

// A bfloat16 is the upper half of a float32, and in a register it stays there. Mixed precision
// rounds every product and widens it at once, which then moves no lanes.
typedef u32 bf16;

INLINE bf16 spread_bf16(f16 x) { return convert(x, u32) << 16; }
INLINE bf16 where_bf16(mask condition, bf16 a, bf16 b) {
    return (bf16)where_i32(condition, (i32)a, (i32)b);
}
INLINE bf16 load_one_bf16(const uint16_t *from) { return spread_bf16(load_one_f16(from)); }
INLINE bf16 load_bf16(const uint16_t *from, int64_t stride, int64_t lanes) {
    return spread_bf16(load_f16(from, stride, lanes));
}
INLINE bf16 gather_bf16(const uint16_t *from, int64_t stride, i64 rows, int64_t row_stride,
                        int64_t lanes) {
    return spread_bf16(gather_f16(from, stride, rows, row_stride, lanes));
}
INLINE void store_bf16(uint16_t *to, int64_t stride, bf16 x, int64_t lanes) {
    store_f16(to, stride, convert(x >> 16, f16), lanes);
}

INLINE f32 widen_bf16(bf16 x) { return (f32)x; }

INLINE bf16 narrow_bf16(f32 x) {
    const u32 bits = (u32)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return where_bf16(x != x, (bf16)splat_f32(NAN), rounded);
}

// A float16 has 13 bits fewer of fraction, and an exponent whose bias is less by 112. Twice that
// takes its infinity to float32's. Below 2^-14 it counts in units of 2^-24.
INLINE f32 widen_f16(f16 x) {
    const i32 bits = convert(x, i32), size = bits & 0x7fff;
    const i32 normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
    const i32 small = (i32)(convert(size, f32) * 0x1p-24f);
    return (f32)(where_i32(size < 0x400, small, normal) | (bits & 0x8000) << 16);
}

INLINE f16 narrow_f16(f32 x) {
    const i32 size = (i32)x & INT32_MAX;
    const i32 normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const i32 small = (i32)((f32)size + 0.5f) - (i32)splat_f32(0.5f);  // whose last bit is 2^-24
    const i32 large = 0x7c00 | ((x != x) & 0x200);
    const i32 bits =
        where_i32(size >= 0x47800000, large, where_i32(size < 0x38800000, small, normal));
    return convert(bits | ((i32)x >> 16 & 0x8000), f16);
}
