// The common transcendental functions of fp32, a vector at a time. The rest come from sleef.h
// and libm.
//
// Each polynomial is a minimax fit of the relative error over the interval named beside it, with
// its coefficients rounded to fp32 one after another, lowest first.
#pragma once
#include "vectors.h"

INLINE f32v multiply_add(f32v a, f32v b, f32v c) {
#if defined(__clang__)
#pragma clang fp contract(on)
    return a * b + c;
#elif LANES == 16
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif LANES == 8
    return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__)
    return __builtin_aarch64_fmav4sf(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE f32v horner(f32v x, const f32 *coefficients, const i32 count) {
    f32v sum = splat_f32(coefficients[count - 1]);
#pragma GCC unroll 16
    for (i32 k = count - 2; k >= 0; k--) sum = multiply_add(sum, x, splat_f32(coefficients[k]));
    return sum;
}
#define POLYNOMIAL(x, ...) horner(x, (const f32[]){__VA_ARGS__}, sizeof((f32[]){__VA_ARGS__}) / 4)

#define ROUNDER 0x1.8p23f  // adding it leaves the nearest integer in the low bits
#define LOG2_E 1.44269504f
#define LN2_HIGH 0x1.62e4p-1f  // short, so that its product with an exponent is exact
#define LN2_LOW 1.42860677e-6f

// A NaN passes through.
INLINE f32v at_most(f32v x, f32 limit) {
#if LANES > 4
    __asm__("vminps %2, %1, %0" : "=v"(x) : "v"(splat_f32(limit)), "v"(x));
    return x;
#else
    return select_f32(x > limit, splat_f32(limit), x);
#endif
}

// As `maximum_f32`, in fewer instructions where `b` is not a constant.
INLINE f32v larger(f32v a, f32v b) {
#if LANES > 4  // it gives `b` if either is a NaN
    __asm__("vmaxps %2, %1, %0" : "=v"(b) : "v"(a), "v"(b));
    return (f32v)((i32v)b | is_nan_f32(a));
#else
    return maximum_f32(a, b);
#endif
}

// `x * 2^n`, for `rounded = n + ROUNDER`. It rounds once, also to a subnormal.
INLINE f32v scaled(f32v x, f32v rounded) {
#if LANES == 16
    __asm__("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(rounded - ROUNDER));
    return x;
#else
    i32v n = (i32v)rounded - (i32v)splat_f32(ROUNDER), half = n >> 1;
    return x * (f32v)((half + 127) << 23) * (f32v)((n - half + 127) << 23);
#endif
}

// With `x = n * ln(2) + r`, gives `exp(r) - 1` and sets `rounded` to `n + ROUNDER`.
INLINE f32v reduced_expm1(f32v x, f32v *rounded) {
    *rounded = multiply_add(x, splat_f32(LOG2_E), splat_f32(ROUNDER));
    f32v n = *rounded - ROUNDER;
    f32v r = multiply_add(n, splat_f32(-LN2_LOW), multiply_add(n, splat_f32(-LN2_HIGH), x));
    // |r| < ln(2) / 2
    f32v rest = POLYNOMIAL(r, 0.49999997f, 0.166665465f, 0.0416674353f, 0.00836627185f,
                           0.00138706958f);
    return multiply_add(r * r, rest, r);
}

// Where the result is zero nothing is computed, since an underflow is slow on many chips.
INLINE f32v exp_f32(f32v x) {
    i32v counts = ~(x < -104.0f);
    f32v rounded, rest = reduced_expm1(at_most((f32v)((i32v)x & counts), 89), &rounded);
    return (f32v)((i32v)scaled(rest + 1, rounded) & counts);
}

// |r| <= 1/2
INLINE f32v reduced_exp2(f32v r) {
    return POLYNOMIAL(r, 1, 0.693147182f, 0.240226477f, 0.0555035956f, 0.00961849932f,
                      0.00133909704f, 0.000153293106f);
}

INLINE f32v exp2_f32(f32v x) {
#if LANES == 16  // these instructions take infinities as they are
    f32v r;
    __UINT16_TYPE__ counts;
    __asm__("vcmpnltps %2, %1, %0" : "=k"(counts) : "v"(x), "v"(splat_f32(-150)));
    __asm__("vreduceps $8, %1, %0" : "=v"(r) : "v"(x));
    __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(x) : "v"(reduced_exp2(r)), "v"(x - r), "Yk"(counts));
    return x;
#else
    i32v counts = ~(x < -150.0f);
    x = at_most((f32v)((i32v)x & counts), 129);
    f32v rounded = x + ROUNDER;
    return (f32v)((i32v)scaled(reduced_exp2(x - (rounded - ROUNDER)), rounded) & counts);
#endif
}

INLINE f32v expm1_f32(f32v x) {
    f32v rounded, rest = reduced_expm1(-at_most(-at_most(x, 89), 20), &rounded);
    f32v half = scaled(splat_f32(0.5f), rounded);  // the whole power may overflow
    return select_f32(rounded == ROUNDER, copysign_f32(rest, x),
                      2 * multiply_add(half, rest, half - 0.5f));
}

INLINE f32v tanh_f32(f32v x) {
    f32v rounded, rest = reduced_expm1(2 * at_most(absolute_f32(x), 10), &rounded);
    f32v power = (f32v)(((i32v)rounded + 127) << 23), grown = multiply_add(power, rest, power - 1);
    return copysign_f32(grown / (grown + 2), x);
}

// With `x = 2^n * m` and m near 1, gives `log(m)`. It takes a positive, finite x.
INLINE f32v reduced_log(f32v x, f32v *n) {
    i32v is_subnormal = x < 0x1p-126f;
    i32v bits = (i32v)select_f32(is_subnormal, x * 0x1p23f, x);
    i32v exponent = (bits - (i32v)splat_f32(2.0f / 3)) >> 23;
    f32v f = (f32v)(bits - (exponent << 23)) - 1;
    *n = CONVERT(exponent - (is_subnormal & 23), f32v);
    // |f| <= 1/3
    f32v rest = POLYNOMIAL(f, -0.5f, 0.333332151f, -0.249998003f, 0.20010446f, -0.166803762f,
                           0.140053064f, -0.121857136f, 0.139868975f, -0.12885657f);
    return multiply_add(f * f, rest, f);
}

// `n * per_power + log(m) * per_log`, and the right answer for zero, infinity and the negative.
INLINE f32v logarithm(f32v x, f32 per_power, f32 per_log) {
    f32v n, rest = reduced_log(x, &n);
    f32v result = multiply_add(n, splat_f32(per_power), rest * per_log);
    f32v edge = select_f32(x == 0, splat_f32(-INFINITE), splat_f32(NOT_A_NUMBER));
    return select_f32(x > 0, select_f32(x == INFINITE, x, result), edge);
}

INLINE f32v log_f32(f32v x) { return logarithm(x, 0.693147181f, 1); }
INLINE f32v log2_f32(f32v x) { return logarithm(x, 1, LOG2_E); }
INLINE f32v log10_f32(f32v x) { return logarithm(x, 0.301029996f, 0.434294482f); }

// The second term puts back what the sum rounded away.
INLINE f32v log1p_f32(f32v x) {
    f32v sum = x + 1, lost = (x - (sum - 1)) / sum;
    lost = (f32v)((i32v)lost & ~is_nan_f32(lost));
    return select_f32(x == 0, x, log_f32(sum) + lost);
}

INLINE f32v erf_f32(f32v x) {
    f32v size = at_most(absolute_f32(x), 4);
    // erf(x) / x - 1, for |x| <= 1
    f32v near = POLYNOMIAL(size * size, 0.128379166f, -0.37612626f, 0.112835787f, -0.0268533472f,
                           0.0051871622f, -0.00079978531f, 7.80690316e-05f);
    // erfc(x) ^ (1 / 8), for 1 <= x <= 4
    f32v root = POLYNOMIAL(size - 1, 0.793580174f, -0.26177913f, -0.0404494852f, 0.0186553709f,
                           0.00278852438f, -0.00154778454f, 0.000144685153f);
    root *= root;
    root *= root;
    f32v far = multiply_add(-root, root, splat_f32(1));
    return copysign_f32(select_f32(size > 1, far, multiply_add(size, near, size)), x);
}

OUT_OF_LINE __attribute__((cold)) f32v turned_sine_of_libm(f32v x, i32 quarters) {
    return BY_LANE(f32v, quarters ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]));
}

// `sin(x + quarters * pi / 2)`. The angle is reduced in fp64, which is enough for a small one.
INLINE f32v turned_sine(f32v x, i32 quarters) {
    f32v rounded = multiply_add(x, splat_f32(0.636619772f), splat_f32(ROUNDER));
    f64v n = CONVERT(rounded - ROUNDER, f64v);
    f32v r = CONVERT(CONVERT(x, f64v) - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34, f32v);
    i32v quadrant = (i32v)rounded + quarters;
    // |r| <= pi / 4
    f32v s = r * r, odd = POLYNOMIAL(s, -0.166666538f, 0.00833210163f, -0.000195067973f);
    f32v sine = copysign_f32(multiply_add(r * s, odd, r), r);
    f32v cosine = POLYNOMIAL(s, 1, -0.5f, 0.0416666456f, -0.00138872978f, 2.44300882e-05f);
    f32v chosen = select_f32((quadrant & 1) == 0, sine, cosine);
    f32v result = (f32v)((i32v)chosen ^ (quadrant & 2) << 30);
    i32v is_small = absolute_f32(x) < 0x1p17f;
    if (!any_false(is_small, LANES)) return result;
    return select_f32(is_small, result, turned_sine_of_libm(x, quarters));
}

INLINE f32v sin_f32(f32v x) { return turned_sine(x, 0); }
INLINE f32v cos_f32(f32v x) { return turned_sine(x, 1); }

// libm has none. Halley's method, from a rough inverse of `erf(x)^2 = 1 - exp(-4 x^2 / pi)`.
static inline f64 inverse_erf(f64 y) {
    f64 size = __builtin_fabs(y);
    if (!(size < 1)) return size == 1 ? y * INFINITE : NOT_A_NUMBER;
    f64 x = __builtin_sqrt(-0.785398163397448 * __builtin_log1p(-size * size));
    for (i32 k = 0; k < 12; k++) {
        f64 miss = size < 0.5 ? __builtin_erf(x) - size : 1 - size - __builtin_erfc(x);
        f64 step = miss * 0.886226925452758 * __builtin_exp(x * x);
        x -= step /= 1 + x * step;
        if (__builtin_fabs(step) <= 1e-7 * x) break;
    }
    return __builtin_copysign(x, y);
}

INLINE f32v erfinv_f32(f32v x) { return BY_LANE(f32v, inverse_erf(x[lane])); }
INLINE f64v erfinv_f64(f64v x) { return BY_LANE(f64v, inverse_erf(x[lane])); }
