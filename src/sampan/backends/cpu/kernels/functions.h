// The elementwise functions of generated kernels.
//
// The float32 exponential, logarithm, sigmoid and tanh are vector code, within a few units in the
// last place. The rest, and all of float64, call the C library lane by lane.
#pragma once
#include "vector.h"

#define UNARY_BY_LANE(name, T, function)      \
    INLINE T name##_##T(T x) {                \
        EACH_LANE x[lane] = function(x[lane]); \
        return x;                             \
    }
#define BINARY_BY_LANE(name, T, function)              \
    INLINE T name##_##T(T a, T b) {                    \
        EACH_LANE a[lane] = function(a[lane], b[lane]); \
        return a;                                      \
    }
#define FROM_LIBRARY(name, function)                 \
    UNARY_BY_LANE(name, f32, __builtin_##function##f) \
    UNARY_BY_LANE(name, f64, __builtin_##function)

FROM_LIBRARY(abs, fabs)
FROM_LIBRARY(floor, floor)
FROM_LIBRARY(sqrt, sqrt)
FROM_LIBRARY(expm1, expm1)
FROM_LIBRARY(log1p, log1p)
FROM_LIBRARY(erf, erf)
FROM_LIBRARY(sin, sin)
FROM_LIBRARY(cos, cos)
UNARY_BY_LANE(exp, f64, __builtin_exp)
UNARY_BY_LANE(log, f64, __builtin_log)
UNARY_BY_LANE(tanh, f64, __builtin_tanh)
BINARY_BY_LANE(power, f32, __builtin_powf)
BINARY_BY_LANE(power, f64, __builtin_pow)

INLINE f64 sigmoid_f64(f64 x) { return 1 / (1 + exp_f64(-x)); }

// Kernels are built without contraction, so that a value computed in two of them is the same in
// both. Only these polynomials ask for fused multiply-adds.
INLINE f32 multiply_add(f32 a, f32 b, f32 c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    EACH_LANE a[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return a;
#else
    return a * b + c;
#endif
}

INLINE f32 polynomial(f32 x, const float *coefficients, int count) {  // highest power first
    f32 total = splat_f32(coefficients[0]);
    UNROLL for (int n = 1; n < count; n++)
        total = multiply_add(total, x, splat_f32(coefficients[n]));
    return total;
}

// ln 2 in two parts, the first short enough that its product with an exponent is exact
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f

INLINE f32 power_of_two(i32 exponent) { return (f32)((exponent + 127) << 23); }

// Splits x into n ln 2 + r with |r| <= ln 2 / 2, and returns e^r - 1 from its Taylor series.
INLINE f32 reduced_expm1(f32 x, i32 *n) {
    const f32 rounder = splat_f32(0x1.8p23f);  // adding this leaves an integer in the low bits
    const f32 shifted = multiply_add(x, splat_f32(1.44269504f), rounder);
    const f32 whole = shifted - rounder;
    const f32 rough = multiply_add(whole, splat_f32(-LN2_HIGH), x);
    const f32 r = multiply_add(whole, splat_f32(-LN2_LOW), rough);
    const float series[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2};
    *n = (i32)shifted - (i32)rounder;
    return multiply_add(polynomial(r, series, 6), r * r, r);
}

INLINE f32 at_most(f32 x, float limit) { return where_f32(x > limit, splat_f32(limit), x); }
INLINE f32 at_least(f32 x, float limit) { return where_f32(x < limit, splat_f32(limit), x); }

INLINE f32 exp_f32(f32 x) {
    i32 n;
    const f32 mantissa = reduced_expm1(at_least(at_most(x, 89), -105), &n) + 1;
    return mantissa * power_of_two(n >> 1) * power_of_two(n - (n >> 1));  // 2^n alone may not fit
}

INLINE f32 sigmoid_f32(f32 x) { return 1 / (1 + exp_f32(-x)); }

// tanh |x| = t / (t + 2) for t = e^(2|x|) - 1, which stays accurate near zero. It is 1 from 10 on.
INLINE f32 tanh_f32(f32 x) {
    const i32 sign = (i32)x & INT32_MIN;
    i32 n;
    const f32 fraction = reduced_expm1(2 * at_most((f32)((i32)x ^ sign), 10), &n);
    const f32 t = multiply_add(fraction, power_of_two(n), power_of_two(n) - 1);
    return (f32)((i32)(t / (t + 2)) | sign);
}

// For x = m 2^n with m within a factor of sqrt 2 of 1, ln m = 2 atanh s with s = (m - 1) / (m + 1).
INLINE f32 log_f32(f32 x) {
    const i32 n = ((i32)x - (i32)splat_f32(0.70710678f)) >> 23;
    const f32 m = (f32)((i32)x - (n << 23));
    const f32 s = (m - 1) / (m + 1);
    const float series[] = {2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3};
    const f32 whole = convert(n, f32);
    const f32 small = multiply_add(polynomial(s * s, series, 4), s * s * s, whole * LN2_LOW);
    const f32 result = multiply_add(whole, splat_f32(LN2_HIGH), 2 * s + small);
    const f32 special =
        where_f32(x == 0, splat_f32(-INFINITY), where_f32(x < 0, splat_f32(NAN), x));
    return where_f32((x > 0) & (x < INFINITY), result, special);
}

// Division rounds down, and the remainder has the divisor's sign, as in Python.
#define DEFINE_FLOAT_DIVISION(T, Element, suffix)                                         \
    RARE Element T##_remainder(Element a, Element b) {                                    \
        const Element rest = __builtin_fmod##suffix(a, b);                                \
        if (rest == 0) return __builtin_copysign##suffix(0, b);                           \
        return (rest < 0) != (b < 0) ? rest + b : rest;                                   \
    }                                                                                     \
    RARE Element T##_quotient(Element a, Element b) {                                     \
        if (b == 0) return a / b;                                                         \
        const Element rest = __builtin_fmod##suffix(a, b);                                \
        const Element quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));   \
        if (quotient == 0) return __builtin_copysign##suffix(0, a / b);                   \
        const Element whole = __builtin_floor##suffix(quotient);                          \
        return quotient - whole > 0.5f ? whole + 1 : whole;                               \
    }                                                                                     \
    BINARY_BY_LANE(remainder, T, T##_remainder)                                           \
    BINARY_BY_LANE(floor_divide, T, T##_quotient)

DEFINE_FLOAT_DIVISION(f32, float, f)
DEFINE_FLOAT_DIVISION(f64, double, )

// Integer division by zero gives 0, as in NumPy. A divisor of -1 could trap, so it is set apart.
RARE int64_t integer_remainder(int64_t a, int64_t b) {
    const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

RARE int64_t integer_quotient(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return a * b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

RARE int64_t integer_power(int64_t base, int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    int64_t result = 1;
    for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, base *= base)
        if (bits & 1) result *= base;
    return result;
}

#define DEFINE_INTEGER_FUNCTIONS(T)                                      \
    INLINE T abs_##T(T x) { return where_##T(to_mask(x < 0), -x, x); }   \
    BINARY_BY_LANE(remainder, T, integer_remainder)                      \
    BINARY_BY_LANE(floor_divide, T, integer_quotient)                    \
    BINARY_BY_LANE(power, T, integer_power)

DEFINE_INTEGER_FUNCTIONS(u8)
DEFINE_INTEGER_FUNCTIONS(i32)
DEFINE_INTEGER_FUNCTIONS(i64)

// Threefry-2x32 with 20 rounds, as in ir/primitives/threefry.py
INLINE i32 random_bits_i32(i64 seed, i64 draw, i32 position) {
    const int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    const u32 low_key = convert(seed, u32), high_key = convert((seed ^ draw) >> 32, u32);
    const u32 keys[] = {low_key, high_key, low_key ^ high_key ^ 0x1BD11BDA};
    u32 first = (u32)position + keys[0], second = convert(draw, u32) + keys[1];
    UNROLL for (int turn = 0; turn < 20; turn++) {
        const int rotation = rotations[turn % 8];
        first += second;
        second = (second << rotation | second >> (32 - rotation)) ^ first;
        if (turn % 4 == 3) {
            const uint32_t injection = turn / 4 + 1;
            first += keys[injection % 3];
            second += keys[(injection + 1) % 3] + injection;
        }
    }
    return (i32)first;
}
