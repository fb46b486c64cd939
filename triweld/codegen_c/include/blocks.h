// What the GEMMs share: a block of ROWS by VECTORS registers, which sums over a slice of the depth.
//
// With REAL_BITS of 16, each `real` of an operand is a pair of bf16, and the sums are fp32.
#pragma once
#include "memory.h"
#undef EACH_LANE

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
#define STORED_DEPTH 512  // of a panel that needs no packing, and streams from L2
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

// What the blocks of a panel prefetch, a little at each step of the depth.
typedef struct {
    const real **lines, **end, **idle;  // a list of cache lines, and one for when that has run out
    const char *stream;                 // or, with no list, the memory from here on
    i64 step;                           // in bytes
} Ahead;

INLINE void block(const i32 rows, const i32 vectors, const i32 is_listed, const Product *p,
                  Ahead *ahead) {
    vector sums[ROWS][VECTORS];
    const real *left[ROWS], *right = p->right.start;
    UNROLLED for (i32 r = 0; r < rows; r++) {
        const i32 row = MINIMUM(r, p->rows - 1);
        left[r] = at(p->left, row, 0) + (p->left_rows ? p->left_rows[row] : 0);
        UNROLLED for (i32 v = 0; v < vectors; v++) sums[r][v] = (vector){0};
        UNROLLED for (i32 c = 0; c < vectors * WIDTH; c += LINE)
            __builtin_prefetch((real *)p->result.start + r * p->result.row_stride + c, 1);
    }
    const i64 left_step = p->left.column_stride, right_step = p->right.row_stride;
    const real **line = ahead->lines < ahead->end ? ahead->lines : ahead->idle;
    const real *end = right + p->depth * right_step;
    const char *stream = ahead->stream;
    const i64 step = ahead->step;
    i64 k = 0;
#pragma GCC unroll 2
    do {
        vector row[VECTORS];
        __builtin_prefetch(is_listed ? (const char *)*line++ : stream, 0, 2);
        if (!is_listed && vectors * WIDTH > 2 * LINE) __builtin_prefetch(stream + 64, 0, 2);
        UNROLLED for (i32 v = 0; v < vectors; v++) row[v] = VECTOR_AT(right + v * WIDTH);
        UNROLLED for (i32 r = 0; r < rows; r++)
            UNROLLED for (i32 v = 0; v < vectors; v++)
                sums[r][v] = add_product(sums[r][v], splat(left[r][k]), row[v]);
        k += left_step;
        __asm__("" : "+r"(k));  // one index serves all the rows
        right += right_step;
        stream += step;
    } while (right != end);
    if (is_listed) ahead->lines += p->depth;
    else ahead->stream = stream;
    const i32 live = p->rows, adds = p->adds;
    const i32 last = (p->columns - (vectors - 1) * WIDTH) * REAL_BYTES;  // of the last vector
    const Matrix result = p->result;
    UNROLLED for (i32 r = 0; r < rows; r++)
        if (r < rows - 1 || r < live) UNROLLED for (i32 v = 0; v < vectors; v++) {
            real *to = at(result, r, 0) + v * WIDTH;
            if (v < vectors - 1 || __builtin_expect(last == VECTOR_BYTES, 1)) {
                if (adds) sums[r][v] += VECTOR_AT(to);
                VECTOR_AT(to) = sums[r][v];
            } else {
                if (adds) sums[r][v] += (vector)load_bytes(to, last, REAL_BYTES);
                store_bytes(to, (bytes)sums[r][v], last, REAL_BYTES);
            }
        }
}

typedef void Block(const Product *, Ahead *);
#define BLOCK(rows, vectors, is_listed)                                                   \
    static void block_##rows##_##vectors##_##is_listed(const Product *p, Ahead *ahead) { \
        block(rows, vectors, is_listed, p, ahead);                                        \
    }
#define NAME(rows, vectors, is_listed) block_##rows##_##vectors##_##is_listed,
#define EACH_HEIGHT(f, vectors) \
    f(2, vectors, 0) f(2, vectors, 1) f(4, vectors, 0) f(4, vectors, 1) f(6, vectors, 0) f(6, vectors, 1)
#if VECTORS == 4
#define EACH_BLOCK(f) EACH_HEIGHT(f, 1) EACH_HEIGHT(f, 2) EACH_HEIGHT(f, 3) EACH_HEIGHT(f, 4)
#else
#define EACH_BLOCK(f) EACH_HEIGHT(f, 1) EACH_HEIGHT(f, 2)
#endif
EACH_BLOCK(BLOCK)
static Block *const blocks[VECTORS][ROWS / 2][2] = {EACH_BLOCK(NAME)};

// All the blocks down one panel. Two rows alone would wait for their loads, so 8 go as 4 and 4.
static void panel(Product p, Ahead ahead) {
    for (i32 rows = p.rows; rows > 0; rows -= p.rows) {
        p.rows = rows == 7 || rows == 8 ? 4 : MINIMUM(rows, ROWS);
        blocks[(p.columns - 1) / WIDTH][(p.rows - 1) / 2][ahead.lines != 0](&p, &ahead);
        p.left = from(p.left, p.rows, 0);
        p.left_rows += p.left_rows ? p.rows : 0;
        p.result = from(p.result, p.rows, 0);
    }
}

// ---- A right operand that is stored in panels

INLINE real *in_panels(const Product *p, i32 k, i32 n) {
    const i32 width = p->right.row_stride;
    return (real *)p->right.start + n / width * p->panel_stride + (i64)k * width + n % width;
}

// Multiplies `part`, the slice of `p` from `k` on, by each panel. The blocks of one fetch the next,
// and those of the last fetch what the next slice, call or program is likely to begin with.
static void along_panels(const Product *p, Product part, i32 k) {
    const i32 width = p->right.row_stride;
    const i64 step = width * REAL_BYTES / ((p->rows + ROWS - 1) / ROWS);
    const i32 is_last = (i64)(k + part.depth) * width == p->panel_stride;
    for (i32 n = 0; n < p->columns; n += part.columns) {
        part.columns = MINIMUM(MINIMUM(PANEL, width - n % width), p->columns - n);
        part.right = (Matrix){in_panels(p, k, n), width, 1};
        part.result = from(p->result, 0, n);
        const real *next = n + part.columns < p->columns ? in_panels(p, k, n + part.columns)
                                                         : in_panels(p, k + part.depth, is_last * n);
        // One block cannot keep up with its own loads, and would only confuse the hardware.
        panel(part, (Ahead){.stream = (const char *)next, .step = step > 128 ? 0 : step});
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
