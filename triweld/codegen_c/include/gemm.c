// `tl.dot`: the product of two matrices of any strides, on one thread. Compiled once for each REAL.
//
// A block of ROWS by VECTORS registers sums over a slice of the depth. The right operand is packed
// one panel of such columns at a time, while the next panel is prefetched. A GEMM with few rows
// reads its right operand only once, so it packs nothing.
#include "call.h"

#if REAL_BITS == 32
#define FUSED_MULTIPLY_ADD "vfmadd231ps"
typedef f32 real;
typedef i32 indices __attribute__((vector_size(VECTOR_BYTES)));
#else
#define FUSED_MULTIPLY_ADD "vfmadd231pd"
typedef f64 real;
typedef i64 indices __attribute__((vector_size(VECTOR_BYTES)));
#endif
#define REAL_BYTES (REAL_BITS / 8)
#define WIDTH (VECTOR_BYTES / REAL_BYTES)
typedef real vector __attribute__((vector_size(VECTOR_BYTES)));
typedef vector in_memory __attribute__((aligned(REAL_BYTES), may_alias));
#define VECTOR_AT(address) (*(in_memory *)(address))

#if WIDTH == 16
#define EACH_LANE LIST_16
#elif WIDTH == 8
#define EACH_LANE LIST_8
#elif WIDTH == 4
#define EACH_LANE LIST_4
#else
#define EACH_LANE LIST_2
#endif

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
#define FEW_ROWS 16
#define SWEPT_DEPTH 16  // rows of an unpacked operand that the hardware prefetches side by side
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

// Left to itself, gcc loads all of a step's operands first, and then runs out of registers.
INLINE vector add_product(vector sum, vector a, vector b) {
#if VECTOR_BYTES > 16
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
        left[r] = at(p->left, MINIMUM(r, p->rows - 1), 0);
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
                sums[r][v] = add_product(sums[r][v], left[r][k] - (vector){0}, row[v]);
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

// ---- Packing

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

INLINE void transpose_square(real *to, i64 to_stride, const real *from, i64 from_stride) {
    vector rows[WIDTH];
    UNROLLED for (i32 r = 0; r < WIDTH; r++) rows[r] = VECTOR_AT(from + r * from_stride);
    SWAP_SQUARES(rows, 8) SWAP_SQUARES(rows, 4) SWAP_SQUARES(rows, 2) SWAP_SQUARES(rows, 1)
    UNROLLED for (i32 r = 0; r < WIDTH; r++) VECTOR_AT(to + r * to_stride) = rows[r];
}

// Copies a matrix into rows that are `stride` apart, and fills each up to a vector with zeros.
static void pack(real *to, i64 stride, Matrix m, i32 rows, i32 columns) {
    i32 whole_rows = 0, whole_columns = columns / WIDTH * WIDTH;
    if (m.column_stride == 1) {
        for (; whole_rows < rows; whole_rows++) {
            const real *row = at(m, whole_rows, 0);
            for (i32 c = 0; c < whole_columns; c += WIDTH) {
                __builtin_prefetch(row + 4 * m.row_stride + c);
                VECTOR_AT(to + whole_rows * stride + c) = VECTOR_AT(row + c);
            }
        }
    } else if (m.row_stride == 1) {
        whole_rows = rows / WIDTH * WIDTH;
        for (i32 c = 0; c < whole_columns; c += WIDTH)
            for (i32 r = 0; r < whole_rows; r += WIDTH)
                transpose_square(to + r * stride + c, stride, at(m, r, c), m.column_stride);
    }
    for (i32 r = whole_columns == columns ? whole_rows : 0; r < rows; r++) {
        if (whole_columns < columns) VECTOR_AT(to + r * stride + whole_columns) = (vector){0};
        for (i32 c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            to[r * stride + c] = *at(m, r, c);
    }
}

// Lists the cache lines of a matrix, and gives the end of the list.
static const real **list_lines(const real **to, Matrix m, i32 rows, i32 columns) {
    if (m.column_stride != 1)
        return m.row_stride == 1 ? list_lines(to, transposed(m), columns, rows) : to;
    for (i32 r = 0; r < rows; r++)
        for (i32 c = 0; c < columns; c += LINE) *to++ = at(m, r, c);
    return to;
}

// Lists the lines of the right operand's panel that comes after the one at row `k` and column `n`.
static const real **list_next_panel(const real **to, const Product *p, i32 k, i32 n, i32 slice) {
    n = n + PANEL < p->columns ? n + PANEL : 0;
    k = n ? k : k + slice;
    if (k >= p->depth) return to;
    i32 rows = MINIMUM(slice, p->depth - k), columns = MINIMUM(PANEL, p->columns - n);
    return list_lines(to, from(p->right, k, n), rows, columns);
}

// ---- The general form

// All the blocks down one panel. They share out the lines from `ahead` to `end`.
static void panel(Product p, const real **ahead, const real **end, const real **idle) {
    for (i32 rows = p.rows; rows > 0; rows -= ROWS) {
        p.rows = MINIMUM(rows, ROWS);
        any_block(&p, ahead < end ? ahead : idle);
        ahead += p.depth;
        p.left = from(p.left, ROWS, 0);
        p.result = from(p.result, ROWS, 0);
    }
}

static void by_panels(const Product *p, Packing *packing) {
    const i32 is_swept = p->rows <= FEW_ROWS && p->right.column_stride == 1;
    const i32 most = is_swept ? SWEPT_DEPTH : DEPTH;
    const i32 slices = (p->depth + most - 1) / most;
    const i32 slice = ((p->depth + slices - 1) / slices + WIDTH - 1) / WIDTH * WIDTH;
    const real **idle = packing->lines, **lines = idle + DEPTH;
    for (i32 k = 0; k < MINIMUM(slice, p->depth); k++) idle[k] = packing->right;
    for (i32 k = 0; k < p->depth; k += slice) {
        Product part = {p->rows, 0, MINIMUM(slice, p->depth - k), p->adds || k};
        part.left = from(p->left, 0, k);
        if (!is_swept && (p->columns > 2 * PANEL || p->left.column_stride != 1)) {
            pack(packing->left, slice + LINE, part.left, p->rows, part.depth);
            part.left = (Matrix){packing->left, slice + LINE, 1};
        }
        for (i32 n = 0; n < p->columns; n += PANEL) {
            part.columns = MINIMUM(PANEL, p->columns - n);
            part.right = from(p->right, k, n);
            part.result = from(p->result, 0, n);
            if (!is_swept || part.columns % WIDTH) {
                pack(packing->right, PANEL, part.right, part.depth, part.columns);
                part.right = (Matrix){packing->right, PANEL, 1};
            }
            const real **end = is_swept ? lines : list_next_panel(lines, p, k, n, slice);
            for (i32 spare = 0; end > lines && spare < part.depth; spare++) end[spare] = idle[0];
            panel(part, lines, end, idle);
        }
    }
}

// ---- Few rows, and both operands contiguous along the depth: each element is one long dot product

#define DOT_ROWS (VECTORS == 4 ? 4 : 3)
#define DOT_COLUMNS 4
#define PARTNER(lane, distance) (lane ^ (distance))
#define FOLD(x, distance) \
    if (distance < WIDTH) x += SHUFFLE(indices, x, x, EACH_LANE(PARTNER, distance % WIDTH));

// `ahead` is how far past each of its columns a block prefetches.
INLINE void dots(const i32 rows, const Product *p, i64 ahead) {
    vector sums[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (i32 r = 0; r < rows; r++)
        UNROLLED for (i32 c = 0; c < DOT_COLUMNS; c++) sums[r][c] = (vector){0};
    const real *left[DOT_ROWS], *right[DOT_COLUMNS];
    UNROLLED for (i32 r = 0; r < rows; r++) left[r] = at(p->left, MINIMUM(r, p->rows - 1), 0);
    UNROLLED for (i32 c = 0; c < DOT_COLUMNS; c++)
        right[c] = at(p->right, 0, MINIMUM(c, p->columns - 1));
    const i64 whole = p->depth / WIDTH * WIDTH;
    for (i64 k = 0; k < whole; k += WIDTH)
        UNROLLED for (i32 c = 0; c < DOT_COLUMNS; c++) {
            vector column = VECTOR_AT(right[c] + k);
            __builtin_prefetch(right[c] + k + ahead, 0, 2);
            UNROLLED for (i32 r = 0; r < rows; r++)
                sums[r][c] = add_product(sums[r][c], column, VECTOR_AT(left[r] + k));
        }
    real totals[DOT_ROWS][DOT_COLUMNS];
    UNROLLED for (i32 r = 0; r < rows; r++)
        UNROLLED for (i32 c = 0; c < DOT_COLUMNS; c++) {
            vector x = sums[r][c];
            FOLD(x, 8) FOLD(x, 4) FOLD(x, 2) FOLD(x, 1)
            totals[r][c] = x[0];
        }
    for (i32 r = 0; r < p->rows; r++)
        for (i32 c = 0; c < p->columns; c++) {
            real total = totals[r][c], *to = at(p->result, r, c);
            for (i64 k = whole; k < p->depth; k++)
                total += *at(p->left, r, k) * *at(p->right, k, c);
            *to = p->adds ? *to + total : total;
        }
}

static void by_dots(const Product *p) {
    for (i32 n = 0; n < p->columns; n += DOT_COLUMNS)
        for (i32 m = 0; m < p->rows; m += DOT_ROWS) {
            Product part = {MINIMUM(DOT_ROWS, p->rows - m), MINIMUM(DOT_COLUMNS, p->columns - n),
                            p->depth, p->adds, from(p->left, m, 0), from(p->right, 0, n),
                            from(p->result, m, n)};
            i64 ahead = m ? 0 : DOT_COLUMNS * p->right.column_stride;
            if (part.rows == 1) dots(1, &part, ahead);
            else if (part.rows == 2) dots(2, &part, ahead);
            else dots(DOT_ROWS, &part, ahead);
        }
}

// ---- The choice of a form

static Product mirrored(Product p) {
    return (Product){p.columns, p.rows, p.depth, p.adds,
                     transposed(p.right), transposed(p.left), transposed(p.result)};
}

EXPORTED void multiply(const Product *given, char *scratch) {
    Product p = *given;
    if (!p.rows || !p.columns) return;
    i32 is_along_depth = p.left.column_stride == 1 && p.right.row_stride == 1;
    i32 fewest = MINIMUM(p.rows, p.columns);
    if (!p.depth || (is_along_depth && fewest <= FEW_ROWS && p.depth >= 2 * WIDTH * fewest)) {
        p = p.rows <= p.columns ? p : mirrored(p);
        return by_dots(&p);
    }
    if (p.result.column_stride != 1 || (p.columns == 1 && p.result.row_stride == 1))
        p = mirrored(p);
    for (i32 m = 0, rows = p.rows; m < rows; m += HEIGHT) {
        p.rows = MINIMUM(HEIGHT, rows - m);
        by_panels(&p, (Packing *)(scratch - PACKING_BYTES));
        p.left = from(p.left, HEIGHT, 0);
        p.result = from(p.result, HEIGHT, 0);
    }
}
