// What the GEMMs share: a block of ROWS by VECTORS registers, which sums over a slice of the depth.
//
// With REAL_BITS of 16, each `real` of an operand is a pair of bf16, and the sums are fp32.
#pragma once
#include "call.h"

#if REAL_BITS != 64
#define FUSED_MULTIPLY_ADD "vfmadd231ps"
#define EACH_LANE EACH_32_BITS
typedef f32 real;
typedef i32 indices __attribute__((vector_size(VECTOR_BYTES)));
#else
#define FUSED_MULTIPLY_ADD "vfmadd231pd"
#define EACH_LANE EACH_64_BITS
typedef f64 real;
typedef i64 indices __attribute__((vector_size(VECTOR_BYTES)));
#endif
#define REAL_BYTES (REAL_BITS == 64 ? 8 : 4)
#define WIDTH (VECTOR_BYTES / REAL_BYTES)
typedef real vector __attribute__((vector_size(VECTOR_BYTES)));
typedef vector in_memory __attribute__((aligned(REAL_BYTES), may_alias));
#define VECTOR_AT(address) (*(in_memory *)(address))

#define ROWS 6
#if VECTOR_BYTES == 64 || defined(__aarch64__)  // 32 registers
#define VECTORS 4
#else
#define VECTORS 2
#endif
#define PANEL (VECTORS * WIDTH)
#define LINE (64 / REAL_BYTES)
#define DEPTH (VECTOR_BYTES == 64 ? 128 : 1024 / REAL_BYTES)  // so that L1 holds a panel
#define HEIGHT (86 * ROWS)  // of the left operand's packed part, which L2 holds
#define UNROLLED _Pragma("GCC unroll 16")

typedef struct {
    real left[HEIGHT * (DEPTH + LINE) + WIDTH], right[DEPTH * PANEL];
    const real *lines[2 * DEPTH * PANEL / LINE + 2 * PANEL + 2 * DEPTH];
} Packing;
_Static_assert(sizeof(Packing) <= PACKING_BYTES, "the packed operands have to fit");

INLINE real *at(Matrix m, i64 row, i64 column) {
    return (real *)m.start + row * m.row_stride + column * m.column_stride;
}
INLINE Matrix from(Matrix m, i64 row, i64 column) {
    return (Matrix){at(m, row, column), m.row_stride, m.column_stride};
}
INLINE Matrix transposed(Matrix m) { return (Matrix){m.start, m.column_stride, m.row_stride}; }

// It copies bits, since a pair of bf16 may look like a signalling NaN.
#define SAME(lane, x) x
INLINE vector splat(real x) { return (vector){EACH_LANE(SAME, x)}; }

// Left to itself, gcc loads all of a step's operands first, and then runs out of registers.
INLINE vector add_product(vector sum, vector a, vector b) {
#if REAL_BITS == 16 && defined(__AVX512BF16__)
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif REAL_BITS == 16
    sum += (vector)((indices)a & -65536) * (vector)((indices)b & -65536);
    return sum + (vector)((indices)a << 16) * (vector)((indices)b << 16);
#elif VECTOR_BYTES > 16
    __asm__ volatile(FUSED_MULTIPLY_ADD " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

// ---- One block of registers

// Each step of the depth also prefetches one line of `ahead`.
INLINE void block(const i32 rows, const i32 vectors, const Product *p, const real **ahead) {
    vector sums[ROWS][VECTORS];
    const real *left[ROWS], *right = p->right.start;
    UNROLLED for (i32 r = 0; r < rows; r++) {
        const i32 row = MINIMUM(r, p->rows - 1);
        left[r] = at(p->left, row, 0) + (p->left_rows ? p->left_rows[row] : 0);
        UNROLLED for (i32 v = 0; v < vectors; v++) sums[r][v] = (vector){0};
        UNROLLED for (i32 c = 0; c < vectors * WIDTH; c += LINE)
            __builtin_prefetch(at(p->result, r, 0) + c, 1);
    }
    const i64 left_step = p->left.column_stride, right_step = p->right.row_stride;
    const real **end = ahead + p->depth;
    i64 k = 0;
#pragma GCC unroll 4
    do {
        vector row[VECTORS];
        __builtin_prefetch(*ahead, 0, 2);
        UNROLLED for (i32 v = 0; v < vectors; v++) row[v] = VECTOR_AT(right + v * WIDTH);
        UNROLLED for (i32 r = 0; r < rows; r++)
            UNROLLED for (i32 v = 0; v < vectors; v++)
                sums[r][v] = add_product(sums[r][v], splat(left[r][k]), row[v]);
        k += left_step;
        __asm__("" : "+r"(k));  // one index serves all the rows
        right += right_step;
    } while (++ahead < end);
    const i32 live = p->rows, adds = p->adds;
    const Matrix result = p->result;
    UNROLLED for (i32 r = 0; r < rows; r++) {
        real *to = at(result, r, 0);
        if (r < rows - 1 || r < live) UNROLLED for (i32 v = 0; v < vectors; v++) {
            if (adds) sums[r][v] += VECTOR_AT(to + v * WIDTH);
            VECTOR_AT(to + v * WIDTH) = sums[r][v];
        }
    }
}

typedef void Block(const Product *, const real **);
#define BLOCK(rows, vectors) \
    static void block_##rows##_##vectors(const Product *p, const real **ahead) { \
        block(rows, vectors, p, ahead); \
    }
#define BLOCKS(vectors) BLOCK(2, vectors) BLOCK(4, vectors) BLOCK(6, vectors)
#define LISTED(vectors) {block_2_##vectors, block_4_##vectors, block_6_##vectors}
BLOCKS(1) BLOCKS(2)
#if VECTORS == 4
BLOCKS(3) BLOCKS(4)
static Block *const blocks[][3] = {LISTED(1), LISTED(2), LISTED(3), LISTED(4)};
#else
static Block *const blocks[][3] = {LISTED(1), LISTED(2)};
#endif

// A block whose last vector is ragged goes by way of a whole one.
static void any_block(const Product *p, const real **ahead) {
    Block *run = blocks[(p->columns - 1) / WIDTH][(p->rows - 1) / 2];
    if (p->columns % WIDTH == 0) return run(p, ahead);
    real whole[ROWS][PANEL];
    Product padded = *p;
    padded.result = (Matrix){whole, PANEL, 1};
    padded.adds = 0;
    run(&padded, ahead);
    for (i32 r = 0; r < p->rows; r++) {
        real *to = at(p->result, r, 0);
        i32 c = 0;
        for (; c + WIDTH <= p->columns; c += WIDTH)
            if (p->adds) VECTOR_AT(&to[c]) += VECTOR_AT(&whole[r][c]);
            else VECTOR_AT(&to[c]) = VECTOR_AT(&whole[r][c]);
        for (; c < p->columns; c++) to[c] = whole[r][c] + (p->adds ? to[c] : 0);
    }
}

// All the blocks down one panel. They share out the lines from `ahead` to `end`.
static void panel(Product p, const real **ahead, const real **end, const real **idle) {
    for (i32 rows = p.rows; rows > 0; rows -= ROWS) {
        p.rows = MINIMUM(rows, ROWS);
        any_block(&p, ahead < end ? ahead : idle);
        ahead += p.depth;
        p.left = from(p.left, ROWS, 0);
        p.left_rows += p.left_rows ? ROWS : 0;
        p.result = from(p.result, ROWS, 0);
    }
}

// ---- Transposing

// Swaps the off-diagonal squares of the given size, in each square of twice that size.
#define LOW(lane, size) (lane & (size) ? WIDTH + lane - (size) : lane)
#define HIGH(lane, size) (lane & (size) ? WIDTH + lane : lane + (size))
#define SWAP_SQUARES(rows, size)                                                   \
    if (size < WIDTH) UNROLLED for (i32 r = 0; r < WIDTH; r++) {                   \
        if (r & size) continue;                                                    \
        vector a = rows[r], b = rows[(r + size) % WIDTH];                          \
        rows[r] = SHUFFLE(indices, a, b, EACH_LANE(LOW, size % WIDTH));            \
        rows[(r + size) % WIDTH] = SHUFFLE(indices, a, b, EACH_LANE(HIGH, size % WIDTH)); \
    }

INLINE void store_transposed(real *to, i64 to_stride, vector *rows) {
    SWAP_SQUARES(rows, 8) SWAP_SQUARES(rows, 4) SWAP_SQUARES(rows, 2) SWAP_SQUARES(rows, 1)
    UNROLLED for (i32 r = 0; r < WIDTH; r++) VECTOR_AT(to + r * to_stride) = rows[r];
}
