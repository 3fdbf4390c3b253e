// Float32's transcendental functions. A lane's result never depends on the other lanes.
//
// The polynomials are minimax fits for the least relative error in the function's result. Each
// error stated is a bound in units in the last place (ulps), with or without fused multiply-adds.
// Subnormal numbers count as zero, as in all compiled code, so results below 1e-37 may lose digits.
#pragma once
#include "vector.h"

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

INLINE f32 polynomial(f32 x, const float *coefficients, int count) {  // highest power first
    f32 total = splat_f32(coefficients[0]);
    UNROLL for (int n = 1; n < count; n++)
        total = multiply_add(total, x, splat_f32(coefficients[n]));
    return total;
}

// Of an odd `count` of terms, taken in pairs, which halves the chain of dependent operations
INLINE f64 polynomial_f64(f64 x, const double *coefficients, int count) {
    f64 total = splat_f64(coefficients[0]);
    UNROLL for (int n = 1; n < count; n += 2)
        total = total * (x * x) + (coefficients[n] * x + coefficients[n + 1]);
    return total;
}

// Both pass NaN on.
INLINE f32 at_most(f32 x, float limit) { return lesser_of(splat_f32(limit), x); }
INLINE f32 at_least(f32 x, float limit) { return greater_of(splat_f32(limit), x); }

INLINE f32 size_of(f32 x) { return (f32)((i32)x & INT32_MAX); }
INLINE f32 flip_sign(f32 x, i32 top_bit) { return (f32)((i32)x ^ (top_bit & INT32_MIN)); }

// ---- Exponentials

#define ROUNDER 0x1.8p23f  // adding this rounds a number to an integer, held in the sum's low bits
#define LN2 0.693147181f
// ln 2 in two parts, the first short enough that its product with an exponent is exact
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f

// e^x = 2^n e^r with |r| <= ln 2 / 2. Float32 has no 2^128, so the power is kept halved.
typedef struct {
    f32 n, half_power;
} Octave;

INLINE Octave octave_of(f32 x) {  // for n from -126, whose half power is 0, to 128
    const f32 rounder = splat_f32(ROUNDER + 126);
    const f32 shifted = multiply_add(x, splat_f32(1 / LN2), rounder);
    return (Octave){shifted - rounder, (f32)((u32)shifted << 23)};
}

INLINE f32 beyond_octave(f32 x, f32 n) {  // r
    return multiply_add(n, splat_f32(-LN2_LOW), multiply_add(n, splat_f32(-LN2_HIGH), x));
}

// (e^x - 1) / 2, which keeps its digits near zero
INLINE f32 half_expm1(f32 r, f32 half_power) {
    const float terms[] = {0.0013870646f, 0.008366259f, 0.041667435f, 0.16666546f, 0.49999997f};
    const f32 fraction = multiply_add(polynomial(r, terms, COUNT(terms)), r * r, r);
    return multiply_add(fraction, half_power, half_power - 0.5f);
}

// For uses in which an error in e^x matters less as |x| grows, so that one part of ln 2 will do
INLINE f32 rough_half_expm1(f32 x) {
    const Octave octave = octave_of(x);
    return half_expm1(multiply_add(octave.n, splat_f32(-LN2), x), octave.half_power);
}

// 1.5 ulps. Results below 1.7e-38, the edge of the subnormal numbers, are zero.
INLINE f32 exp_f32(f32 x) {
    const float twice[] = {
        2 * 0.0013820743f, 2 * 0.008368676f, 2 * 0.041668266f, 2 * 0.16666521f, 2 * 0.49999994f,
        2, 2,
    };
    x = at_least(at_most(x, 89), -87.5f);
    const Octave octave = octave_of(x);
    return polynomial(beyond_octave(x, octave.n), twice, COUNT(twice)) * octave.half_power;
}

// 2 ulps
INLINE f32 expm1_f32(f32 x) {
    const f32 bounded = at_least(at_most(x, 89), -20);
    const Octave octave = octave_of(bounded);
    const f32 result = 2 * half_expm1(beyond_octave(bounded, octave.n), octave.half_power);
    return where_f32(size_of(x) < 0x1p-30f, x, result);
}

// 3 ulps
INLINE f32 sigmoid_f32(f32 x) { return 1 / (1 + exp_f32(-x)); }

// 3 ulps. tanh |x| = t / (t + 1) for t = (e^(2|x|) - 1) / 2, and is 1 from 10 on.
INLINE f32 tanh_f32(f32 x) {
    const f32 t = rough_half_expm1(2 * at_most(size_of(x), 10));
    return flip_sign(t / (t + 1), (i32)x);
}

// 2.5 ulps. erf |x| = 1 - e^y for y = ln erfc |x|, which is smooth and near -|x| (|x| + 1).
INLINE f32 erf_f32(f32 x) {
    const float terms[] = {
        9.388222e-06f, -0.00011886361f, 0.0006373708f, -0.0016756874f, 0.00016951175f,
        0.01914782f,   -0.102776304f,   -0.63661957f,  -0.12837917f,
    };
    const f32 size = at_most(size_of(x), 4.25f);
    const f32 y = multiply_add(polynomial(size, terms, COUNT(terms)), size, -size);
    return flip_sign(size_of(2 * rough_half_expm1(y)), (i32)x);
}

// ---- Logarithms and powers

// Splits a positive x into m 2^n with m within a factor of sqrt 2 of 1.
INLINE f32 mantissa_of(f32 x, f32 *n) {
    const i32 exponent = ((i32)x - (i32)splat_f32(0.70710678f)) >> 23;
    *n = convert(exponent, f32);
    return (f32)((i32)x - (exponent << 23));
}

// `usual`, or the logarithm of an x that is zero, negative, infinite or NaN
INLINE f32 or_special_log(f32 x, f32 usual) {
    const f32 special =
        where_f32(x == 0, splat_f32(-INFINITY), where_f32(x < 0, splat_f32(NAN), x));
    return where_f32((x > 0) & (x < INFINITY), usual, special);
}

// ln x + `correction`, from ln m = 2 atanh s for s = (m - 1) / (m + 1)
INLINE f32 corrected_log(f32 x, f32 correction) {
    const float series[] = {2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3};
    f32 n;
    const f32 m = mantissa_of(x, &n), s = (m - 1) / (m + 1);
    const f32 tiny = multiply_add(n, splat_f32(LN2_LOW), correction);
    const f32 small = multiply_add(polynomial(s * s, series, COUNT(series)), s * s * s, tiny);
    return or_special_log(x, multiply_add(n, splat_f32(LN2_HIGH), 2 * s + small));
}

// 3 ulps
INLINE f32 log_f32(f32 x) { return corrected_log(x, splat_f32(0)); }

// 3 ulps. The correction is for what rounding took from 1 + x.
INLINE f32 log1p_f32(f32 x) {
    const f32 sum = 1 + x;
    return where_f32(sum == 1, x, corrected_log(sum, (x - (sum - 1)) / sum));
}

// 2^(y log2 x) for x >= 0. The exponential magnifies the logarithm's error, so both are float64.
INLINE f32 positive_power(f32 x, f32 y) {
    const double log2_terms[] = {
        0.3407403188877, 0.4116721162165, 0.5770835960878, 0.9617966732761, 2.88539008179,
    };
    const double exp2_terms[] = {
        0.0001535336547969, 0.001339887477359, 0.009618437345461, 0.05550332469903,
        0.2402264791372,    0.693147202856,    1,
    };
    f32 n;
    const f64 m = convert(mantissa_of(x, &n), f64), s = (m - 1) / (m + 1);
    const f64 fraction = s * polynomial_f64(s * s, log2_terms, COUNT(log2_terms));
    const f64 exponent = convert(y, f64) * (convert(or_special_log(x, n), f64) + fraction);

    const double rounder = 0x1.8p52 + 1023;
    const f64 shifted = exponent + rounder, rest = exponent - (shifted - rounder);
    const f64 scale = (f64)((i64)shifted << 52);
    const f64 power = polynomial_f64(rest, exp2_terms, COUNT(exp2_terms)) * scale;
    const f32 rough = convert(exponent, f32);
    return where_f32(size_of(rough) > 200, (f32)((rough > 0) & (i32)splat_f32(INFINITY)),
                     convert(power, f32));
}

// 0.6 ulps, so a power that float32 can hold is exact. The special cases are those of C's `pow`.
INLINE f32 power_f32(f32 x, f32 y) {
    const f32 small = where_f32(size_of(y) < 0x1p24f, y, splat_f32(0));  // larger ones are even
    const i32 whole = convert(small, i32);
    const mask is_whole = convert(whole, f32) == small;
    const mask is_complex = ~is_whole & (x < 0) & (x > -INFINITY);
    const mask is_one = (y == 0) | (x == 1) | ((x == -1) & (size_of(y) == INFINITY));
    const f32 power = flip_sign(positive_power(size_of(x), y), (i32)x & is_whole & whole << 31);
    return where_f32(is_one, splat_f32(1), where_f32(is_complex, splat_f32(NAN), power));
}

// ---- Sine and cosine

// pi / 2 in two parts. The first has 33 bits, so its product with a count below 2^20 is exact.
#define HALF_PI_HIGH 0x1.921fb544p0
#define HALF_PI_LOW 0x1.0b4611a626331p-34
#define LARGE_ANGLE 0x1p20f

RARE void mend_large_angles(f32 *result, const f32 *angles, int is_cosine) {
    for (int lane = 0; lane < LANES; lane++) {
        const float x = (*angles)[lane];
        if (x > LARGE_ANGLE) (*result)[lane] = is_cosine ? __builtin_cosf(x) : __builtin_sinf(x);
    }
}

// For x >= 0, which is n quarter turns and r. A cosine is the sine of one quarter turn more.
INLINE f32 wave(f32 x, const int is_cosine) {
    const float sine_terms[] = {-0.00019435083f, 0.008331511f, -0.16666643f};
    const float cosine_terms[] = {2.4344688e-05f, -0.0013886474f, 0.041666627f, -0.5f, 1};
    const f32 rounder = splat_f32(ROUNDER + is_cosine);
    const f32 shifted = multiply_add(x, splat_f32(1 / HALF_PI_HIGH), rounder);
    const f64 n = convert(shifted - rounder, f64);
    const f32 r = convert(convert(x, f64) - n * HALF_PI_HIGH - n * HALF_PI_LOW, f32);
    const f32 sine = multiply_add(polynomial(r * r, sine_terms, COUNT(sine_terms)), r * r * r, r);
    const f32 cosine = polynomial(r * r, cosine_terms, COUNT(cosine_terms));
    const i32 quarter = (i32)shifted;
    const f32 result = flip_sign(where_f32((quarter & 1) == 0, sine, cosine), quarter << 30);
    if (__builtin_expect(!any_lane(x > LARGE_ANGLE), 1)) return result;
    f32 mended = result, angles = x;
    mend_large_angles(&mended, &angles, is_cosine);
    return mended;
}

// 2 ulps
INLINE f32 sin_f32(f32 x) { return flip_sign(wave(size_of(x), 0), (i32)x); }
INLINE f32 cos_f32(f32 x) { return wave(size_of(x), 1); }
