// `tl.dot` of bf16, for a CPU that multiplies two at once and adds both products to an fp32.
//
// Both operands are packed as pairs of neighbours along the depth. The rest is as in gemm.c.
#define REAL_BITS 16
#include "blocks.h"

typedef u32 words __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));
typedef bf16 halves __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2), may_alias));

// Each line is a row of the left operand, or a column of the right. A tile holds its bf16 as fp32.
typedef struct {
    const char *start;
    i64 line_step, depth_step, size;  // in bytes
    i32 lines, depth;
} Operand;

static Operand operand(Matrix m, i32 is_narrow, i32 lines, i32 depth) {
    i64 size = is_narrow ? 2 : 4;
    return (Operand){m.start, m.row_stride * size, m.column_stride * size, size, lines, depth};
}

INLINE const char *element(Operand x, i64 line, i64 k) {
    return x.start + line * x.line_step + k * x.depth_step;
}

// As much as there is of so many lines from `line` on, and so many elements from `k` on.
INLINE Operand part_of(Operand x, i32 line, i32 lines, i32 k, i32 depth) {
    x.start = element(x, line, k);
    x.lines = MINIMUM(lines, x.lines - line), x.depth = MINIMUM(depth, x.depth - k);
    return x;
}

INLINE u32 one_pair(Operand x, i32 line, i32 pair) {
    const char *first = element(x, line, 2 * pair) + x.size - 2;
    u32 second = 2 * pair + 1 < x.depth ? *(bf16 *)(first + x.depth_step) : 0;
    return *(bf16 *)first | second << 16;
}

#define EVEN(lane, odd) (2 * lane + odd)

// Neighbouring pairs of one line, or else one pair of neighbouring lines.
INLINE vector pairs(Operand x, i32 line, i32 pair, const i32 along_depth, const i32 is_narrow) {
    const char *from = element(x, line, 2 * pair);
    const char *next = from + (along_depth ? VECTOR_BYTES : x.depth_step);
    if (is_narrow && along_depth) return (vector) * (words *)from;
    if (is_narrow) {
        words first = __builtin_convertvector(*(halves *)from, words);
        return (vector)(first | __builtin_convertvector(*(halves *)next, words) << 16);
    }
    words a = *(words *)from, b = *(words *)next;
    words first = along_depth ? SHUFFLE(indices, a, b, EACH_LANE(EVEN, 0)) : a;
    words second = along_depth ? SHUFFLE(indices, a, b, EACH_LANE(EVEN, 1)) : b;
    return (vector)(first >> 16 | (second & 0xffff0000));
}

// The left operand gets a row for each line, and the right one a row for each pair.
INLINE void pack_as(real *to, i64 stride, Operand x, const i32 is_left, const i32 along_depth,
                    const i32 is_narrow) {
    const i32 is_transposed = is_left != along_depth;
    const i32 is_contiguous = (along_depth ? x.depth_step : x.line_step) == x.size;
    const i32 line_block = is_transposed || !along_depth ? WIDTH : 1;
    const i32 pair_block = is_transposed || along_depth ? WIDTH : 1;
    const i32 whole_lines = x.lines / line_block * line_block * is_contiguous;
    const i32 whole_pairs = x.depth / 2 / pair_block * pair_block;
    const i64 line_step = is_left ? stride : 1, pair_step = is_left ? 1 : stride;
    const i32 runs = along_depth ? whole_lines : whole_pairs;
    for (i32 run = 0; run < runs; run += is_transposed ? WIDTH : 1)
        for (i32 along = 0; along < (along_depth ? whole_pairs : whole_lines); along += WIDTH) {
            const i32 line = along_depth ? run : along, pair = along_depth ? along : run;
            vector rows[WIDTH];
            UNROLLED for (i32 r = 0; r < (is_transposed ? WIDTH : 1); r++)
                rows[r] = pairs(x, line + r * along_depth, pair + r * !along_depth, along_depth,
                                is_narrow);
            real *place = to + line * line_step + pair * pair_step;
            if (is_transposed) store_transposed(place, stride, rows);
            else VECTOR_AT(place) = rows[0];
        }
    const i32 padded = is_left ? x.lines : (x.lines + WIDTH - 1) / WIDTH * WIDTH;
    for (i32 line = 0; line < padded; line++)
        for (i32 pair = line < whole_lines ? whole_pairs : 0; 2 * pair < x.depth; pair++)
            ((u32 *)to)[line * line_step + pair * pair_step] =
                line < x.lines ? one_pair(x, line, pair) : 0;
}

INLINE void pack(real *to, i64 stride, Operand x, const i32 is_left) {
    if (x.size == 2 && x.depth_step == 2) pack_as(to, stride, x, is_left, 1, 1);
    else if (x.size == 2) pack_as(to, stride, x, is_left, 0, 1);
    else if (x.depth_step == 4) pack_as(to, stride, x, is_left, 1, 0);
    else pack_as(to, stride, x, is_left, 0, 0);
}

// Lists the cache lines of a panel that is still in its tensor, and gives the end of the list.
static const real **list_lines(const real **to, Operand x) {
    const i32 along_depth = x.depth_step == 2;
    if (x.size != 2 || !(along_depth || x.line_step == 2)) return to;
    for (i32 run = 0; run < (along_depth ? x.lines : x.depth); run++)
        for (i32 along = 0; along < (along_depth ? x.depth : x.lines); along += 2 * LINE)
            *to++ = (const real *)(along_depth ? element(x, run, along) : element(x, along, run));
    return to;
}

// `p` has the result, and the right operand if that is stored in panels.
static void by_panels(Operand left, Operand right, const Product *p, Packing *packing) {
    const i32 slices = (left.depth + 2 * DEPTH - 1) / (2 * DEPTH);
    const i32 slice = ((left.depth + slices - 1) / slices + 2 * WIDTH - 1) / (2 * WIDTH) * 2 * WIDTH;
    const real **idle = packing->lines, **lines = idle + DEPTH;
    for (i32 pair = 0; pair < slice / 2; pair++) idle[pair] = packing->right;
    for (i32 k = 0; k < left.depth; k += slice) {
        Operand rows = part_of(left, 0, left.lines, k, slice);
        Product part = {rows.lines, 0, (rows.depth + 1) / 2, p->adds || k};
        part.left = (Matrix){packing->left, slice / 2 + LINE, 1};
        part.right = (Matrix){packing->right, PANEL, 1};
        pack(packing->left, part.left.row_stride, rows, 1);
        if (p->panel_stride) along_panels(p, part, k / 2);
        else for (i32 n = 0; n < right.lines; n += PANEL) {
            Operand columns = part_of(right, n, PANEL, k, slice);
            pack(packing->right, PANEL, columns, 0);
            part.columns = columns.lines, part.result = from(p->result, 0, n);
            const i32 next = n + PANEL < right.lines ? n + PANEL : 0;
            const real **end =
                list_lines(lines, part_of(right, next, PANEL, next ? k : k + slice, slice));
            for (i32 spare = 0; end > lines && spare < part.depth; spare++) end[spare] = idle[0];
            panel(part, (Ahead){lines, end, idle});
        }
    }
}

EXPORTED void multiply(const Product *p, char *scratch) {
    Operand left = operand(p->left, p->is_left_narrow, p->rows, p->depth);
    Operand right = operand(transposed(p->right), p->is_right_narrow, p->columns, p->depth);
    Matrix result = p->result;
    if (result.column_stride != 1) {
        Operand other = left;
        left = right, right = other, result = transposed(result);
    }
    for (i32 m = 0; m < left.lines && !p->depth && !p->adds; m++)
        for (i32 n = 0; n < right.lines; n++) *at(result, m, n) = 0;
    Product part = *p;
    for (i32 m = 0; m < left.lines && p->depth; m += HEIGHT) {
        Operand rows = part_of(left, m, HEIGHT, 0, p->depth);
        part.rows = rows.lines, part.result = from(result, m, 0);
        by_panels(rows, right, &part, (Packing *)(scratch - PACKING_BYTES));
    }
}
