// The functions that generated kernels call, beside the language's own.

#define INT64_MIN (-9223372036854775807 - 1)

// A NaN wins either way.
#define DEFINE_EXTREMES(T)                                                 \
    FUNCTION T maximum_##T(T a, T b) { return a > b || a != a ? a : b; } \
    FUNCTION T minimum_##T(T a, T b) { return a < b || a != a ? a : b; }

DEFINE_EXTREMES(bool)
FUNCTION bool not_bool(bool x) { return !x; }

// Division rounds down, and the remainder has the divisor's sign, as in Python. A device's tanh
// may stop an ulp short of 1, which would leave a saturated unit with a gradient.
#define DEFINE_FLOAT_FUNCTIONS(T)                                               \
    DEFINE_EXTREMES(T)                                                          \
    FUNCTION T abs_##T(T x) { return fabs(x); }                                 \
    FUNCTION T tanh_##T(T x) { return x > 20 ? 1 : x < -20 ? -1 : tanh(x); }    \
    FUNCTION T power_##T(T a, T b) { return pow(a, b); }                        \
    FUNCTION T remainder_##T(T a, T b) {                                        \
        const T rest = fmod(a, b);                                              \
        if (rest == 0) return copysign((T)0, b);                                \
        return (rest < 0) != (b < 0) ? rest + b : rest;                         \
    }                                                                           \
    FUNCTION T floor_divide_##T(T a, T b) {                                     \
        if (b == 0) return a / b;                                               \
        const T rest = fmod(a, b);                                              \
        const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0)); \
        if (quotient == 0) return copysign((T)0, a / b);                        \
        const T whole = floor(quotient);                                        \
        return quotient - whole > 0.5f ? whole + 1 : whole;                     \
    }

DEFINE_FLOAT_FUNCTIONS(f32)
DEFINE_FLOAT_FUNCTIONS(f64)

// Division by zero gives 0, as in NumPy. A divisor of -1 could trap, so it is set apart.
#define DEFINE_INTEGER_FUNCTIONS(T)                                      \
    DEFINE_EXTREMES(T)                                                   \
    FUNCTION T not_##T(T x) { return ~x; }                               \
    FUNCTION T abs_##T(T x) { return x < 0 ? (T)(0 - (u64)x) : x; }      \
    FUNCTION T remainder_##T(T a, T b) {                                 \
        const T rest = b == 0 || b == -1 ? 0 : a % b;                    \
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;     \
    }                                                                    \
    FUNCTION T floor_divide_##T(T a, T b) {                              \
        if (b == 0 || b == -1) return (u64)a * b;                        \
        return a / b - (a % b != 0 && (a < 0) != (b < 0));               \
    }                                                                    \
    FUNCTION T power_##T(T base, T exponent) {                           \
        if (exponent < 0 && base != 1 && base != -1) return 0;           \
        u64 result = 1, factor = base;                                   \
        for (u64 bits = exponent; bits; bits >>= 1, factor *= factor)    \
            if (bits & 1) result *= factor;                              \
        return result;                                                   \
    }

DEFINE_INTEGER_FUNCTIONS(u8)
DEFINE_INTEGER_FUNCTIONS(i32)
DEFINE_INTEGER_FUNCTIONS(i64)

// The 16-bit floats, rounded to the nearest and ties to even. halves.h explains the steps.
FUNCTION f32 widen_bf16(bf16 x) { return as_float((u32)x << 16); }

FUNCTION bf16 narrow_bf16(f32 x) {
    const u32 bits = as_uint(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

FUNCTION f32 widen_f16(f16 x) {
    const u32 size = x & 0x7fff, rebias = (size >= 0x7c00 ? 224 : 112) << 23;
    const u32 bits = size < 0x400 ? as_uint(size * 5.96046448e-8f) : (size << 13) + rebias;
    return as_float(bits | (u32)(x & 0x8000) << 16);
}

FUNCTION f16 narrow_f16(f32 x) {
    const u32 size = as_uint(x) & 0x7fffffff, sign = as_uint(x) >> 16 & 0x8000;
    if (size >= 0x47800000) return sign | (x != x ? 0x7e00 : 0x7c00);
    if (size < 0x38800000) return sign | (as_uint(fabs(x) + 0.5f) - as_uint(0.5f));
    return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

// A bad index becomes 0. The first work item to meet one reports it.
FUNCTION i64 check_index(i64 index, i64 bound, bool wrap, i64 number, __global i64 *status) {
    if (index < bound && index >= (wrap ? -bound : 0)) return index < 0 ? index + bound : index;
    if (atomic_cmpxchg((__global i32 *)status, 0, (i32)number) == 0) status[1] = index;
    return 0;
}

// Threefry-2x32 with 20 rounds, as in ir/primitives/elementwise.py
#define MIX(rotation) \
    first += second, second = (second << rotation | second >> (32 - rotation)) ^ first
#define MIX_AND_INJECT(a, b, c, d, n) \
    MIX(a), MIX(b), MIX(c), MIX(d), first += keys[n % 3], second += keys[(n + 1) % 3] + n

FUNCTION i32 random_bits_i32(i64 seed, i64 draw, i32 position) {
    const u32 low_key = seed, high_key = (seed ^ draw) >> 32;
    const u32 keys[] = {low_key, high_key, low_key ^ high_key ^ 0x1BD11BDA};
    u32 first = position + keys[0], second = draw + keys[1];
    MIX_AND_INJECT(13, 15, 26, 6, 1);
    MIX_AND_INJECT(17, 29, 16, 24, 2);
    MIX_AND_INJECT(13, 15, 26, 6, 3);
    MIX_AND_INJECT(17, 29, 16, 24, 4);
    MIX_AND_INJECT(13, 15, 26, 6, 5);
    return first;
}

// What rounding takes from `a + b`, exactly
FUNCTION f32 lost_in_sum(f32 a, f32 b) {
    const f32 sum = a + b;
    return fabs(a) >= fabs(b) ? (a - sum) + b : (b - sum) + a;
}
