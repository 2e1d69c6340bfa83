#include "kernels/cpu/product.h"

typedef struct tile {
    ms_vector low[MS_TALL_ROWS], high[MS_TALL_ROWS];
} tile;

/* `rows` is a constant here and below, so the loops over it unroll and a tile is registers. */
MS_FORMULA void add_step(tile *t, int rows, const float *left, int64_t left_row, const float *right) {
    ms_vector low = ms_load(right), high = ms_load(right + MS_LANES);
    MS_UNROLLED_FOR (int i = 0; i < rows; i++) {
        t->low[i] = ms_add_scaled(left[i * left_row], low, t->low[i]);
        t->high[i] = ms_add_scaled(left[i * left_row], high, t->high[i]);
        ms_end_row();
    }
}

/* Written in assembly because the build does not assume the instruction. */
MS_FORMULA void add_paired_step(tile *t, int rows, const float *left, int64_t left_row, const float *right) {
#if MS_LANES == 16 && defined(__AVX512F__)
    ms_vector low = ms_load(right), high = ms_load(right + MS_LANES);
    MS_UNROLLED_FOR (int i = 0; i < rows; i++) {
        ms_vector pair = _mm512_set1_ps(left[i * left_row]), low_sum = t->low[i], high_sum = t->high[i];
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(low_sum) : "v"(pair), "v"(low));
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(high_sum) : "v"(pair), "v"(high));
        t->low[i] = low_sum;
        t->high[i] = high_sum;
    }
#else
    (void)t, (void)rows, (void)left, (void)left_row, (void)right;
#endif
}

/* start_tile starts a tile with as many of the steps as it has a faster way for, and returns their number. */
#if MS_LANES == 8 && defined(__FMA__)
/* add_step, four at a time. A core that also runs another thread is short of instructions, not of
 * multipliers, and compilers spill the sums when they unroll this. */
/* clang-format off */
#define ROW(i, address)                                                                                                \
    ".if " #i " < %c[height]\n"                                                                                        \
    "vbroadcastss \\k * %c[skip]" address ", %%ymm15\n"                                                                \
    "vfmadd231ps %%ymm13, %%ymm15, %[low" #i "]\n"                                                                     \
    "vfmadd231ps %%ymm14, %%ymm15, %[high" #i "]\n"                                                                    \
    ".endif\n"
#define SUMS(i) [low##i] "=&x"(t->low[i]), [high##i] "=&x"(t->high[i])
#define FOURS(rows, after_each, after_four, bytes)                                                                     \
    __asm__(".irp sum, %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11\n"                                             \
            "vxorps \\sum, \\sum, \\sum\n"                                                                             \
            ".endr\n"                                                                                                  \
            ".p2align 5\n"                                                                                             \
            "1:\n"                                                                                                     \
            ".irp k, 0, 1, 2, 3\n"                                                                                     \
            "vmovups \\k * 64(%[right]), %%ymm13\n"                                                                    \
            "vmovups \\k * 64 + 32(%[right]), %%ymm14\n"                                                               \
            ROW(0, "(%[left])") ROW(1, "(%[left], %[row])") ROW(2, "(%[left], %[row], 2)")                             \
            ROW(3, "(%[left], %[row3])") ROW(4, "(%[left], %[row], 4)") ROW(5, "(%[left], %[row5])")                   \
            after_each ".endr\n" after_four                                                                            \
            "add $256, %[right]\n"                                                                                     \
            "cmp %[right], %[end]\n"                                                                                   \
            "jne 1b\n"                                                                                                 \
            : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), [left] "+&r"(left), [right] "+&r"(right)           \
            : [row] "r"(4 * left_row), [row3] "r"(12 * left_row), [row5] "r"(20 * left_row),                           \
              [step] "r"(4 * left_step), [end] "r"(right + steps * MS_PANEL), [skip] "i"(bytes), [height] "i"(rows)    \
            : "xmm13", "xmm14", "xmm15", "cc", "memory")
#define ALONG(rows) FOURS(rows, "", "add $16, %[left]\n", 4)
#define ACROSS(rows) FOURS(rows, "add %[step], %[left]\n", "", 0)
/* clang-format on */

MS_FORMULA int64_t start_tile(tile *t, int rows, const ms_product *p, const float *left, const float *right) {
    int64_t steps = p->depth & ~(int64_t)3, left_row = p->left_row, left_step = p->left_step;
    if (rows < 4 || steps == 0) {
        *t = (tile){0};
        return 0;
    }
    if (left_step == 1 && rows == 4)
        ALONG(4);
    else if (left_step == 1)
        ALONG(6);
    else if (rows == 4)
        ACROSS(4);
    else
        ACROSS(6);
    return steps;
}
#elif MS_NEON
/* A multiplication takes its factor from any lane of a register, so one load of the left factor serves several.
 * With intrinsics, or without `volatile`, compilers copy lanes and sums about, and spill to make room. */
#define FMLA(sum, right, lane) "fmla %[" #sum "].4s, %[" #right "].4s, %[factors].s[" #lane "]\n"
#define TWO_STEPS FMLA(a, low, 0) FMLA(b, high, 0) FMLA(a, low2, 1) FMLA(b, high2, 1)

/* Two steps, which are neighbours in each row. Four would leave a tall tile no register for the left factor. */
MS_FORMULA void add_steps_along(tile *t, int rows, const float *left, int64_t left_row, const float *right) {
    ms_vector low = ms_load(right), high = ms_load(right + MS_LANES), factors;
    ms_vector low2 = ms_load(right + MS_PANEL), high2 = ms_load(right + MS_PANEL + MS_LANES);
    __asm__("" : "+r"(left)); /* or compilers advance a pointer for each row */
    MS_UNROLLED_FOR (int i = 0; i < rows; i++)
        __asm__ volatile("ldr %d[factors], %[left]\n" TWO_STEPS
                         : [a] "+&w"(t->low[i]), [b] "+&w"(t->high[i]), [factors] "=&w"(factors)
                         : [left] "m"(*(const float(*)[2])(left + i * left_row)), [low] "w"(low), [high] "w"(high),
                           [low2] "w"(low2), [high2] "w"(high2));
}

MS_FORMULA void add_to_four_rows(ms_vector sums[4], ms_vector right, ms_vector factors) {
    __asm__ volatile(FMLA(a, right, 0) FMLA(b, right, 1) FMLA(c, right, 2) FMLA(d, right, 3)
                     : [a] "+&w"(sums[0]), [b] "+&w"(sums[1]), [c] "+&w"(sums[2]), [d] "+&w"(sums[3])
                     : [right] "w"(right), [factors] "w"(factors));
}

/* One step, whose rows are neighbours. */
MS_FORMULA void add_step_across(tile *t, int rows, const float *left, const float *right) {
    ms_vector low = ms_load(right), high = ms_load(right + MS_LANES);
    MS_UNROLLED_FOR (int i = 0; i < rows; i += 4) {
        add_to_four_rows(t->low + i, low, ms_load(left + i));
        add_to_four_rows(t->high + i, high, ms_load(left + i));
    }
}

MS_FORMULA int64_t start_tile(tile *t, int rows, const ms_product *p, const float *left, const float *right) {
    int64_t k = 0, depth = p->depth, left_row = p->left_row, left_step = p->left_step;
    *t = (tile){0};
    if (left_step == 1) {
#pragma GCC unroll 1
        for (; k + 2 <= depth; k += 2)
            add_steps_along(t, rows, left + k, left_row, right + k * MS_PANEL);
    } else if (left_row == 1 && rows % 4 == 0) {
#pragma GCC unroll 1
        for (; k < depth; k++)
            add_step_across(t, rows, left + k * left_step, right + k * MS_PANEL);
    }
    return k;
}
#else
MS_FORMULA int64_t start_tile(tile *t, int rows, const ms_product *p, const float *left, const float *right) {
    (void)rows, (void)p, (void)left, (void)right;
    *t = (tile){0};
    return 0;
}
#endif

/* Stores the tile at the right edge, which is narrower than a panel. */
static void store_ragged(const ms_product *p, int64_t row, int64_t column, int rows, float sums[][MS_PANEL]) {
    for (int i = 0; i < rows; i++)
        for (int64_t j = column; j < p->columns; j++) {
            int64_t at = (row + i) * p->pitch + j;
            p->out[at] = sums[i][j - column] + (p->bias ? p->bias[j] : 0) + (p->addend ? p->addend[at] : 0);
        }
}

MS_FORMULA void store_tile(const ms_product *p, int64_t row, int64_t column, int rows, tile *t) {
    if (column + MS_PANEL > p->columns) {
        float sums[MS_TALL_ROWS][MS_PANEL];
        MS_UNROLLED_FOR (int i = 0; i < rows; i++) {
            ms_store(sums[i], t->low[i]);
            ms_store(sums[i] + MS_LANES, t->high[i]);
        }
        store_ragged(p, row, column, rows, sums);
        return;
    }
    int64_t pitch = p->pitch, at = row * pitch + column;
    if (p->bias) {
        ms_vector low = ms_load(p->bias + column), high = ms_load(p->bias + column + MS_LANES);
        MS_UNROLLED_FOR (int i = 0; i < rows; i++) {
            t->low[i] += low;
            t->high[i] += high;
        }
    }
    if (p->addend) {
        const float *addend = p->addend + at;
        MS_UNROLLED_FOR (int i = 0; i < rows; i++) {
            t->low[i] += ms_load(addend + i * pitch);
            t->high[i] += ms_load(addend + i * pitch + MS_LANES);
        }
    }
    float *out = p->out + at;
    MS_UNROLLED_FOR (int i = 0; i < rows; i++) {
        ms_store(out + i * pitch, t->low[i]);
        ms_store(out + i * pitch + MS_LANES, t->high[i]);
    }
}

MS_FORMULA void multiply_rows(const ms_product *p, int64_t row, int rows) {
    int64_t left_row = p->left_row, left_step = p->left_step;
    const float *left = p->left + row * left_row, *right = p->right;
    for (int64_t column = 0; column < p->columns; column += MS_PANEL, right += p->right_panel) {
        __asm__("" : "+r"(column), "+r"(row)); /* or compilers keep a pointer to each row of each array, in memory */
        if (p->addend) {                       /* it is needed last, and may be far away */
            const float *last = p->addend + row * p->pitch + ms_lesser(column + MS_PANEL, p->columns) - 1;
            for (int i = 0; i < rows; i++)
                __builtin_prefetch(last + i * p->pitch);
        }
        if (p->ahead && p->ahead->per_tile > 0)
            ms_fetch_ahead(p->ahead);
        tile t;
        int64_t k = start_tile(&t, rows, p, left, right);
        if (MS_LANES == 16 && p->paired)
            for (; k < p->depth; k++)
                add_paired_step(&t, rows, left + k * left_step, left_row, right + k * MS_PANEL);
        if (MS_LANES == 16 && p->coming)
            for (const char *coming = p->coming + column / MS_PANEL * p->depth * p->coming_step; k < p->depth; k++) {
                __builtin_prefetch(coming + k * p->coming_step, 0, 2);
                add_step(&t, rows, left + k * left_step, left_row, right + k * MS_PANEL);
            }
#pragma GCC unroll 1
        for (; k < p->depth; k++)
            add_step(&t, rows, left + k * left_step, left_row, right + k * MS_PANEL);
        store_tile(p, row, column, rows, &t);
    }
}

void ms_cpu_multiply(const ms_product *p) {
    int64_t row = 0;
    for (; MS_REGISTERS == 32 && p->tall && row + MS_TALL_ROWS <= p->rows; row += MS_TALL_ROWS)
        multiply_rows(p, row, MS_TALL_ROWS);
    /* Two tiles of four rows keep the multipliers busy, where one of six and one of two would not. */
    for (; row + MS_TILE_ROWS <= p->rows && p->rows - row != MS_TILE_ROWS + 2; row += MS_TILE_ROWS)
        multiply_rows(p, row, MS_TILE_ROWS);
    for (; row + 4 <= p->rows; row += 4)
        multiply_rows(p, row, 4);
    for (; row + 2 <= p->rows; row += 2)
        multiply_rows(p, row, 2);
    if (row < p->rows)
        multiply_rows(p, row, 1);
}
