// All that a generated kernel needs.
#pragma once
#include "functions.h"
#include "memory.h"
#include "sleef.h"

// Runs its statements for the elements from `start` to `end`: `count` of them from `at` on.
#define EACH_VECTOR(...) VECTOR_LOOP(, __VA_ARGS__)
// For a short body that takes four accumulators in turn, which then need no moves.
#define FOUR_VECTORS_AT_ONCE(...) VECTOR_LOOP(_Pragma("GCC unroll 4"), __VA_ARGS__)
// For a body that may run twice. The last vector overlaps the one before, and so needs no mask.
#define OVERLAPPING_VECTORS(...)                                                          \
    if (end - start < LANES) {                                                            \
        const i64 at = start, count = end - start;                                        \
        __VA_ARGS__                                                                       \
    } else for (i64 next = start; next < end; next += LANES) {                            \
        const i64 at = MINIMUM(next, end - LANES), count = LANES;                         \
        __VA_ARGS__                                                                       \
    }
// For a row of `size` elements from zero on. If one vector holds it, `at` is a constant.
// On AVX2 a single vector has one body, whole or ragged: given two, gcc runs out of registers.
#define ONE_VECTOR(size, ...)                                     \
    for (i64 at = 0; at < size; at += LANES)                      \
        if ((LANES != 8 || size > LANES) && at + LANES <= end) {  \
            const i32 count = LANES;                              \
            __VA_ARGS__                                           \
        } else if (at < end) {                                    \
            const i32 count = MINIMUM(end - at, LANES);           \
            __VA_ARGS__                                           \
        }
#define VECTOR_LOOP(unrolled, ...)                 \
    {                                              \
        i64 at = start;                            \
        unrolled                                   \
        for (; at + LANES <= end; at += LANES) {   \
            const i32 count = LANES;               \
            __VA_ARGS__                            \
        }                                          \
        if (at < end) {                            \
            const i32 count = end - at;            \
            __VA_ARGS__                            \
        }                                          \
    }

// Leaves in each lane of `total` the combination of all its lanes.
#define FOLD(T, total, combined)                                                             \
    FOLD_STEP(T, total, combined, 8) FOLD_STEP(T, total, combined, 4)                        \
    FOLD_STEP(T, total, combined, 2) FOLD_STEP(T, total, combined, 1)
#define FOLD_STEP(T, total, combined, distance)                                              \
    if (distance < LANES) {                                                                  \
        T##v other = SHUFFLE(T##_mask, total, total, EACH_LANE(PARTNER, distance % LANES));  \
        total = combined;                                                                    \
    }
#define PARTNER(lane, distance) (lane ^ (distance))

// Rotates `x` to higher lanes. gcc would shuffle a vector of two registers lane by lane.
#define MOVED_UP(T, x, distance) ({                                                          \
    enum { N = sizeof(T) / 4 };                                                              \
    union { T##v all; i32v parts[N]; } from_ = {x}, to_;                                     \
    for (i32 k = 0; k < N; k++)                                                              \
        to_.parts[k] = SHUFFLE(i32v, from_.parts[N - 1 - k], from_.parts[k],                 \
                               EACH_LANE(EARLIER, distance * N));                            \
    to_.all; })
#define EARLIER(lane, distance) ((LANES + lane - distance) & (2 * LANES - 1))

// An fp64 sum is kept in one register, since gcc would keep a vector of two in memory.
typedef f64 f64_sums __attribute__((vector_size(VECTOR_BYTES)));
INLINE f64_sums added_in_pairs(f64v x) {
    union { f64v whole; f64_sums halves[2]; } both = {x};
    return both.halves[0] + both.halves[1];
}
INLINE f64 total_of(f64_sums x) {
    _Pragma("GCC unroll 4") for (i32 half = LANES / 4; half > 0; half /= 2)
        _Pragma("GCC unroll 4") for (i32 lane = 0; lane < half; lane++) x[lane] += x[lane + half];
    return x[0];
}

// Adds so many fp32 sums to their fp64 totals. They then start again from zero, or take the totals.
INLINE void carry_over(f32 *sums, f64 *totals, i32 end, const i32 is_last) {
    const i32 start = 0;
    EACH_VECTOR(
        f64v total = load_f64(totals + at, count) + CONVERT(load_f32(sums + at, count), f64v);
        store_f64(totals + at, total, count);
        store_f32(sums + at, is_last ? CONVERT(total, f32v) : splat_f32(0), count);
    )
}

// A masked row of up to 512 elements is read from here.
static const f64 zeros[8 + 512 + 8] __attribute__((aligned(64)));
#define OFFSET_OF_ZEROS(pointer) (((i64)(zeros + 8) - (i64)(pointer)) / (i64)sizeof *(pointer))

#define ENDLESS 0x7fffffff

// How many of `first`, `first + 1`, ... lie below `limit`, up to `most`.
INLINE i32 count_below(i64 first, i64 limit, i32 most) {
    return first < limit ? MINIMUM((u64)limit - (u64)first, (u64)most) : 0;
}

// How many steps it takes for `index < limit` to change.
INLINE i32 until_crossing(i64 index, i64 step, i64 limit) {
    if ((index < limit) != (step > 0)) return ENDLESS;
    u64 distance = step > 0 ? (u64)limit - (u64)index - 1 : (u64)index - (u64)limit;
    return MINIMUM(distance / (u64)(step > 0 ? step : -step), ENDLESS - 1) + 1;
}

// How many steps `index / divisor` is sure to stay the same.
INLINE i32 until_next_quotient(i64 index, i64 step, i64 divisor) {
    if (index < 0 || divisor <= 0) return 1;
    return until_crossing(index % divisor, step, step > 0 ? divisor : 0);
}
