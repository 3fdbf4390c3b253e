// Vectors of LANES elements, and the few operations on them that compilers do not find in plain C.
//
// Those call x86 builtins where a vector fills a register, and have a portable form with the same
// result. The intrinsics' header would cost more to read than a kernel costs to build.
#pragma once
#include "kernel.h"

#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++)
#define VECTOR_OF(type) __attribute__((vector_size(LANES * sizeof(type)))) type
#define convert __builtin_convertvector

typedef VECTOR_OF(float) f32;
typedef VECTOR_OF(double) f64;
typedef VECTOR_OF(uint8_t) u8;
typedef VECTOR_OF(int16_t) i16;
typedef VECTOR_OF(int32_t) i32;
typedef VECTOR_OF(uint32_t) u32;
typedef VECTOR_OF(int64_t) i64;
typedef i32 mask;  // a boolean: all ones or all zeros in a register, and 1 or 0 in memory

// GCC's builtin for an instruction on a whole `f32`. Clang needs none.
#if defined(__clang__)
#elif defined(__AVX512F__) && LANES == 16
#define X86(name, ...) __builtin_ia32_##name##512_mask(__VA_ARGS__, (f32){0}, -1, 4)
#define X86_FUSED(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)
#define X86_SIGNS(x) __builtin_ia32_ptestmd512(x, x, -1)
#elif defined(__AVX__) && LANES == 8
#define X86(name, ...) __builtin_ia32_##name##256(__VA_ARGS__)
#define X86_FUSED __builtin_ia32_vfmaddps256
#define X86_SIGNS(x) __builtin_ia32_movmskps256((f32)x)
#elif defined(__SSE__) && LANES == 4
#define X86(name, ...) __builtin_ia32_##name(__VA_ARGS__)
#define X86_FUSED __builtin_ia32_vfmaddps
#define X86_SIGNS(x) __builtin_ia32_movmskps((f32)x)
#endif

// These two give `b` if either is NaN.
#ifdef X86
INLINE f32 greater_of(f32 a, f32 b) { return X86(maxps, a, b); }
INLINE f32 lesser_of(f32 a, f32 b) { return X86(minps, a, b); }
INLINE int any_lane(mask x) { return X86_SIGNS(x) != 0; }
#else
INLINE f32 greater_of(f32 a, f32 b) { return (f32)(((i32)a & (a > b)) | ((i32)b & ~(a > b))); }
INLINE f32 lesser_of(f32 a, f32 b) { return (f32)(((i32)a & (a < b)) | ((i32)b & ~(a < b))); }
INLINE int any_lane(mask x) {
    int32_t any = 0;
    EACH_LANE any |= x[lane];
    return any < 0;
}
#endif

// Generated kernels are built without contraction, so that a value computed in two of them is the
// same in both. This is rounded once in all of them, or twice in all if the processor cannot fuse.
INLINE f32 multiply_add(f32 a, f32 b, f32 c) {
#if defined(__FMA__) && defined(X86)
    return X86_FUSED(a, b, c);
#elif defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    EACH_LANE a[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return a;
#else
    return a * b + c;
#endif
}

// ---- Moving the first `bytes` of a vector of `size` bytes, and touching no memory beyond them

typedef int words4 __attribute__((vector_size(16), aligned(1)));
typedef int words8 __attribute__((vector_size(32), aligned(1)));
typedef int words16 __attribute__((vector_size(64), aligned(1)));

// For a whole number of 32-bit words. Zeros the rest, and returns whether the processor could.
INLINE int load_first(void *vector, int size, const void *from, int bytes) {
#ifdef __AVX512F__
    if (size == 64) {
        const uint16_t chosen = (1 << bytes / 4) - 1;
        *(words16 *)vector = __builtin_ia32_loaddqusi512_mask(from, (words16){0}, chosen);
        return 1;
    }
#endif
#ifdef __AVX2__
    if (size == 32) {
        const words8 chosen = (words8){0, 4, 8, 12, 16, 20, 24, 28} < bytes;
        *(words8 *)vector = __builtin_ia32_maskloadd256(from, chosen);
        return 1;
    }
    if (size == 16) {
        *(words4 *)vector = __builtin_ia32_maskloadd(from, (words4){0, 4, 8, 12} < bytes);
        return 1;
    }
#endif
    return 0;
}

// `bytes` is less than `size` and a multiple of `unit`. AVX2's masked store takes 20 cycles on
// Zen 3, far longer than a plain one for each bit of the length.
INLINE void store_first(void *to, const void *vector, int size, int bytes, int unit) {
#ifdef __AVX512F__
    if (size == 64 && unit >= 4) {
        __builtin_ia32_storedqusi512_mask(to, *(const words16 *)vector, (1 << bytes / 4) - 1);
        return;
    }
#endif
    UNROLL for (int bit = __builtin_ctz(unit); bit < __builtin_ctz(size); bit++) {
        const int piece = 1 << bit, start = bytes & -2 * piece;
        if (bytes & piece)
            __builtin_memcpy((char *)to + start, (const char *)vector + start, piece);
    }
}
