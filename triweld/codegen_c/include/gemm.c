// `tl.dot`: the product of two matrices of any strides, on one thread. Compiled once for each REAL.
//
// The right operand is packed one panel of columns at a time, while the next panel is prefetched.
// A GEMM with few rows reads its right operand only once, so it packs nothing. Nor does one whose
// right operand is stored in panels.
#include "blocks.h"

#define FEW_ROWS 16
#define SWEPT_DEPTH 16  // rows of an unpacked operand that are read side by side
#define NEAR_COLUMNS 1088  // bytes
#define MOST_DOTTED_ROWS 24
#define MOST_TURNED_DEPTH 4096

// ---- Packing

// The first `count` lanes of a vector, and zeros in the rest.
INLINE vector first_lanes(const real *start, i32 count) {
    if (count >= WIDTH) return VECTOR_AT(start);
    return (vector)load_bytes(start, count * REAL_BYTES, REAL_BYTES);
}

// Transposes a square of which only so many rows and columns exist. The rest become zeros.
INLINE void transpose_square(real *to, i64 to_stride, Matrix m, i32 rows, i32 columns) {
    vector lines[WIDTH];
    UNROLLED for (i32 c = 0; c < WIDTH; c++)
        lines[c] = c < columns ? first_lanes(at(m, 0, c), rows) : (vector){0};
    store_transposed(to, to_stride, lines);
}

// Copies a matrix into rows that are `stride` apart, and fills each up to a vector with zeros.
// It may write more rows too, up to a multiple of WIDTH.
static void pack(real *to, i64 stride, Matrix m, i32 rows, i32 columns) {
    if (m.column_stride == 1)
        for (i32 r = 0, c; r < rows; r++) {
            const real *row = at(m, r, 0);
            for (c = 0; c + WIDTH <= columns; c += WIDTH) {
                __builtin_prefetch(row + 4 * m.row_stride + c);
                VECTOR_AT(to + r * stride + c) = VECTOR_AT(row + c);
            }
            if (c < columns) VECTOR_AT(to + r * stride + c) = first_lanes(row + c, columns - c);
        }
    else if (m.row_stride == 1)
        for (i32 c = 0; c < columns; c += WIDTH)
            for (i32 r = 0; r < rows; r += WIDTH)
                if (r + WIDTH <= rows && c + WIDTH <= columns)
                    transpose_square(to + r * stride + c, stride, from(m, r, c), WIDTH, WIDTH);
                else transpose_square(to + r * stride + c, stride, from(m, r, c), rows - r, columns - c);
    else
        for (i32 r = 0; r < rows; r++)
            for (i32 c = 0; c < columns || c % WIDTH; c++)
                to[r * stride + c] = c < columns ? *at(m, r, c) : 0;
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

// ---- A stored panel of 16-bit floats

// One block of rows widens it as it goes. For more, it is widened once, into L1.
INLINE void widen_panel(const Held held, Product p, i32 n, Ahead ahead) {
    UNROLLED for (i32 rows = 2; rows <= ROWS; rows += 2)
        if (p.rows <= rows && p.columns == PANEL) return block(rows, VECTORS, 0, held, &p, &ahead);
    vector wide[DEPTH][VECTORS];
    const char *row = p.right.start;
    for (i32 k = 0; k < p.depth; k++, row += p.right.row_stride * stored_bytes(held))
        UNROLLED for (i32 v = 0; v < VECTORS; v++)
            if (v * WIDTH < p.columns) wide[k][v] = stored_vector(row, v, held);
    p.right = (Matrix){wide, PANEL, 1};
    panel(p, n, ahead);
}

static void narrow_panel(Product p, i32 n, Ahead ahead) {
    if (p.right_held == NARROW_f16) widen_panel(NARROW_f16, p, n, ahead);
    else widen_panel(NARROW_bf16, p, n, ahead);
}

// ---- The general form

static void by_panels(const Product *p, Packing *packing) {
    const i32 is_stored = p->panel_stride != 0, is_few = p->rows <= FEW_ROWS;
    const i32 is_narrow = REAL_BITS == 32 && p->right_held != WIDE;
    const i32 is_swept = is_few && p->right.column_stride == 1 && !is_stored;
    const i32 needs_l1 = is_few && p->rows > ROWS;  // for a second or third block of rows
    const i32 is_deep = is_stored && !needs_l1 && !is_narrow && p->left.column_stride == 1;
    const i32 slice = is_swept ? SWEPT_DEPTH : even_slice(p->depth, is_deep ? STORED_DEPTH : DEPTH);
    // Such rows compete for a few sets of the cache.
    const i32 is_crowded = p->left.row_stride * REAL_BYTES % 2048 == 0 && p->columns > 2 * PANEL;
    // One panel reads each element once, and so a copy gains only where the columns lie far apart.
    const i32 is_near = p->columns <= PANEL && p->left.column_stride * REAL_BYTES <= NEAR_COLUMNS;
    const i32 is_turned = p->left.column_stride != 1 && !is_near;
    const real **idle = packing->lines, **lines = idle + DEPTH;
    for (i32 k = 0; !is_stored && k < MINIMUM(slice, p->depth); k++) idle[k] = packing->right;
    for (i32 k = 0; k < p->depth; k += slice) {
        Product part = {p->rows, 0, MINIMUM(slice, p->depth - k), p->adds || k};
        part.left = from(p->left, 0, k);
        part.left_rows = p->left_rows, part.right_held = p->right_held;
        if (k + slice >= p->depth) part.stored = p->stored, part.loaded = p->loaded;
        if (!is_swept && ((is_crowded && !is_stored && !p->left_rows) || is_turned)) {
            pack(packing->left, slice + LINE, part.left, p->rows, part.depth);
            part.left = (Matrix){packing->left, slice + LINE, 1};
        }
        if (is_stored) along_panels(p, part, k, is_narrow ? narrow_panel : panel);
        else for (i32 n = 0; n < p->columns; n += PANEL) {
            part.columns = MINIMUM(PANEL, p->columns - n);
            part.right = from(p->right, k, n);
            part.result = from(p->result, 0, n);
            if (!is_swept || part.columns % WIDTH) {
                pack(packing->right, PANEL, part.right, part.depth, part.columns);
                part.right = (Matrix){packing->right, PANEL, 1};
            }
            if (is_swept) {  // each step fetches the same columns of a later slice
                const char *later = (const char *)at(p->right, k + slice, n);
                panel(part, n, (Ahead){.stream = later, .step = p->right.row_stride * REAL_BYTES});
                continue;
            }
            const real **end = list_next_panel(lines, p, k, n, slice);
            for (i32 spare = 0; end > lines && spare < part.depth; spare++) end[spare] = idle[0];
            panel(part, n, (Ahead){lines, end, idle});
        }
    }
}

// ---- Very few rows: each is a sum of the right operand's rows, which are read in order

#define SUMMED_ROWS 4
#define SUMMED_DEPTH 8  // for one row, and half of it for more

INLINE void add_rows(const i32 rows, const i32 depth, Product p, i32 k) {
    vector factors[SUMMED_ROWS][SUMMED_DEPTH];
    UNROLLED for (i32 r = 0; r < rows; r++)
        UNROLLED for (i32 d = 0; d < depth; d++) factors[r][d] = splat(*at(p.left, r, k + d));
    for (i32 n = 0; n < p.columns; n += WIDTH) {
        vector sums[SUMMED_ROWS] = {0};
        UNROLLED for (i32 d = 0; d < depth; d++) {
            const real *start = at(p.right, k + d, 0) + n;
            if (rows > 1) __builtin_prefetch(start + depth * p.right.row_stride, 0, 2);
            const vector row = VECTOR_AT(start);
            UNROLLED for (i32 r = 0; r < rows; r++) sums[r] = add_product(sums[r], factors[r][d], row);
        }
        UNROLLED for (i32 r = 0; r < rows; r++) {
            real *to = at(p.result, r, 0) + n;
            if (p.adds || k) sums[r] += VECTOR_AT(to);
            VECTOR_AT(to) = sums[r];
        }
    }
}

// The columns are whole vectors.
INLINE void by_rows(const i32 rows, Product p) {
    const i32 slice = rows == 1 ? SUMMED_DEPTH : SUMMED_DEPTH / 2;
    i32 k = 0;
    for (; k + slice <= p.depth; k += slice) add_rows(rows, slice, p, k);
    for (; k < p.depth; k++) add_rows(rows, 1, p, k);
}

// One row times a whole stored panel. That is read in order, and prefetching it only takes time.
static void row_by_panel(const Product *p, const real *right, real *result) {
    enum { TURNS = 8 / VECTORS };  // sets of sums, so that no product waits for the one before
    vector sums[TURNS][VECTORS] = {0};
    for (i32 k = 0; k < p->depth; k += TURNS)
        UNROLLED for (i32 t = 0; t < TURNS; t++, right += PANEL)
            UNROLLED for (i32 v = 0; v < VECTORS; v++)
                sums[t][v] = add_product(sums[t][v], splat(*at(p->left, 0, k + t)),
                                         VECTOR_AT(right + v * WIDTH));
    UNROLLED for (i32 v = 0; v < VECTORS; v++) {
        UNROLLED for (i32 t = 1; t < TURNS; t++) sums[0][v] += sums[t][v];
        if (p->adds) sums[0][v] += VECTOR_AT(result + v * WIDTH);
        VECTOR_AT(result + v * WIDTH) = sums[0][v];
    }
}

// ---- Few rows, and both operands contiguous along the depth: each element is one long dot product

#define DOT_ROWS (VECTORS == 4 ? 4 : 3)
#define DOT_COLUMNS 4
#define DOT_SUMS 16  // a power of two, and a whole number of vectors

// Halves the vectors by adding lanes. In the end, lane `i` has the total of what was vector `i`.
#define ADD_LANES(sums, size)                                                      \
    if (size < WIDTH) UNROLLED for (i32 i = 0; i < DOT_SUMS; i += 2 * size) {      \
        vector a = sums[i], b = sums[i + size];                                    \
        sums[i] = SHUFFLE(indices, a, b, EACH_LANE(LOW, size % WIDTH)) +           \
                  SHUFFLE(indices, a, b, EACH_LANE(HIGH, size % WIDTH));           \
    }

// It prefetches from `ahead` bytes past each of its columns, and `step` more for each vector.
INLINE void dots(const i32 rows, const Product *p, i64 ahead, i64 step) {
    vector sums[DOT_SUMS];
    UNROLLED for (i32 i = 0; i < DOT_SUMS; i++) sums[i] = (vector){0};
    const real *left[DOT_ROWS], *right[DOT_COLUMNS];
    UNROLLED for (i32 r = 0; r < rows; r++) left[r] = at(p->left, MINIMUM(r, p->rows - 1), 0);
    UNROLLED for (i32 c = 0; c < DOT_COLUMNS; c++)
        right[c] = at(p->right, 0, MINIMUM(c, p->columns - 1));
    const i64 whole = p->depth / WIDTH * WIDTH;
    for (i64 k = 0; k < whole; k += WIDTH, ahead += step) {
        vector row[DOT_ROWS];
        UNROLLED for (i32 r = 0; r < rows; r++) {
            row[r] = VECTOR_AT(left[r] + k);
#if VECTOR_BYTES > 16  // gcc would load it again for each column
            __asm__("" : "+v"(row[r]));
#endif
        }
        UNROLLED for (i32 c = 0; c < DOT_COLUMNS; c++) {
            vector column = VECTOR_AT(right[c] + k), *sum = sums + c;
            __builtin_prefetch((const char *)right[c] + ahead, 0, 2);
            UNROLLED for (i32 r = 0; r < rows; r++, sum += DOT_COLUMNS)
                *sum = add_product(*sum, column, row[r]);
        }
    }
    const i32 rest = (p->depth - whole) * REAL_BYTES;
    if (rest) UNROLLED for (i32 i = 0; i < rows * DOT_COLUMNS; i++)
        sums[i] += (vector)load_bytes(left[i / DOT_COLUMNS] + whole, rest, REAL_BYTES) *
                   (vector)load_bytes(right[i % DOT_COLUMNS] + whole, rest, REAL_BYTES);
    ADD_LANES(sums, 1) ADD_LANES(sums, 2) ADD_LANES(sums, 4) ADD_LANES(sums, 8)
    typedef real run __attribute__((vector_size(DOT_COLUMNS * REAL_BYTES), aligned(REAL_BYTES)));
    run totals[DOT_SUMS / DOT_COLUMNS];
    UNROLLED for (i32 i = 0; i < DOT_SUMS; i += WIDTH) VECTOR_AT((real *)totals + i) = sums[i];
    for (i32 r = 0; r < p->rows; r++)
        if (p->columns == DOT_COLUMNS && p->result.column_stride == 1) {
            run *to = (run *)at(p->result, r, 0);
            *to = p->adds ? *to + totals[r] : totals[r];
        } else for (i32 c = 0; c < p->columns; c++) {
            real *to = at(p->result, r, c);
            *to = p->adds ? *to + totals[r][c] : totals[r][c];
        }
}

// The blocks of some columns share the job of fetching those that come about two pages later.
static void by_dots(const Product *p) {
    const i64 later = DOT_COLUMNS * (1 + 8192 / (DOT_COLUMNS * REAL_BYTES * (p->depth + 1)));
    const i64 step = VECTOR_BYTES / ((p->rows + DOT_ROWS - 1) / DOT_ROWS);
    for (i32 n = 0; n < p->columns; n += DOT_COLUMNS) {
        i64 ahead = later * p->right.column_stride * REAL_BYTES;
        for (i32 m = 0; m < p->rows; m += DOT_ROWS, ahead += step * (p->depth / WIDTH)) {
            Product part = {MINIMUM(DOT_ROWS, p->rows - m), MINIMUM(DOT_COLUMNS, p->columns - n),
                            p->depth, p->adds, from(p->left, m, 0), from(p->right, 0, n),
                            from(p->result, m, n)};
            if (part.rows == 1) dots(1, &part, ahead, step);
            else if (part.rows == 2) dots(2, &part, ahead, step);
            else dots(DOT_ROWS, &part, ahead, step);
        }
    }
}

// Each slice of many rows stays in L1.
static void by_sliced_dots(Product p) {
    const i32 most = p.rows > DOT_ROWS ? 32768 / MAXIMUM(p.rows, FEW_ROWS) / REAL_BYTES : p.depth;
    const i32 depth = p.depth, slice = depth ? even_slice(depth, most) : 1;
    for (i32 k = 0; k < MAXIMUM(depth, 1); k += slice, p.adds = 1) {
        p.depth = MINIMUM(slice, depth - k);
        by_dots(&p);
        p.left = from(p.left, 0, slice), p.right = from(p.right, slice, 0);
    }
}

// ---- The choice of a form

static Product mirrored(Product p) {
    return (Product){p.columns, p.rows, p.depth, p.adds,
                     transposed(p.right), transposed(p.left), transposed(p.result)};
}

// The right operand's few columns, each packed along the depth.
static Matrix turned(const Product *p, Packing *packing) {
    _Static_assert(FEW_ROWS * (MOST_TURNED_DEPTH + LINE) * REAL_BYTES <= sizeof packing->left, "they fit");
    pack(packing->left, MOST_TURNED_DEPTH + LINE, transposed(p->right), p->columns, p->depth);
    return (Matrix){packing->left, 1, MOST_TURNED_DEPTH + LINE};
}

EXPORTED void multiply(const Product *given, char *scratch) {
    Product p = *given;
    Packing *packing = (Packing *)(scratch - PACKING_BYTES);
    if (!p.rows || !p.columns) return;
    const i32 is_one_panel = p.right.column_stride == 1 && p.result.column_stride == 1 &&
                             p.columns % WIDTH == 0 && p.columns == p.right.row_stride;
    if (is_one_panel && p.columns <= PANEL && !p.panel_stride) p.panel_stride = p.columns;
    if (p.left_rows && p.depth) return by_panels(&p, packing);
    const i32 has_whole_panels = p.panel_stride && p.right.row_stride == PANEL && p.right_held == WIDE;
    if (p.rows == 1 && has_whole_panels && p.result.column_stride == 1 && p.depth % 4 == 0) {
        for (; p.columns >= PANEL; p.columns -= PANEL, p.result = from(p.result, 0, PANEL)) {
            row_by_panel(&p, p.right.start, p.result.start);
            p.right.start = (real *)p.right.start + p.panel_stride;
        }
        if (!p.columns) return;
    }
    const i32 fewest = MINIMUM(p.rows, p.columns);
    const i32 suits_dots = p.left.column_stride == 1 && fewest <= MOST_DOTTED_ROWS &&
                           p.depth >= WIDTH + 7 * fewest && !p.panel_stride;
    const i32 wastes_lanes = p.columns < FEW_ROWS && p.columns % WIDTH && p.rows > FEW_ROWS;
    if (suits_dots && wastes_lanes && p.right.row_stride != 1 && p.depth <= MOST_TURNED_DEPTH)
        p.right = turned(&p, packing);
    if (!p.depth || (suits_dots && p.right.row_stride == 1))
        return by_sliced_dots(p.rows <= p.columns ? p : mirrored(p));
    if (p.result.column_stride != 1 || (p.columns == 1 && p.result.row_stride == 1))
        p = p.panel_stride ? p : mirrored(p);
    const i32 has_plain_rows = p.right.column_stride == 1 && p.result.column_stride == 1;
    if (has_plain_rows && !p.panel_stride && p.rows <= SUMMED_ROWS && p.columns >= PANEL) {
        Product whole = p;
        whole.columns = p.columns / WIDTH * WIDTH;
        UNROLLED for (i32 rows = 1; rows <= SUMMED_ROWS; rows++)
            if (p.rows == rows) by_rows(rows, whole);
        if (!(p.columns %= WIDTH)) return;
        p.right = from(p.right, 0, whole.columns), p.result = from(p.result, 0, whole.columns);
    }
    for (i32 m = 0, rows = p.rows; m < rows; m += HEIGHT) {
        p.rows = MINIMUM(HEIGHT, rows - m);
        by_panels(&p, packing);
        p.left = from(p.left, HEIGHT, 0);
        p.result = from(p.result, HEIGHT, 0);
    }
}
