#include "kernels/cpu/conv_product.h"

/* A tile's rows and vectors, and a single row's vectors. */
enum { TALLEST = MS_REGISTERS == 32 ? 8 : 4, WIDE = 3, WIDEST = 8 };

/* `rows` and `vectors` are constants, so the loops over them unroll and the sums are registers. */
MS_FORMULA void multiply_tile(const ms_conv_product *p, int64_t row, int64_t column, int rows, int vectors) {
    if (p->ahead->per_tile > 0)
        ms_fetch_ahead(p->ahead);
    ms_vector sums[TALLEST][WIDEST];
    MS_UNROLLED_FOR (int i = 0; i < rows; i++)
        MS_UNROLLED_FOR (int j = 0; j < vectors; j++)
            sums[i][j] = (ms_vector){0};
    int64_t left_row = p->left_row;
    const float *lefts = p->left + row * left_row, *rights = p->right + column;
#pragma GCC unroll 1
    for (const ms_conv_step *step = p->steps, *end = step + p->depth; step < end; step++) {
        const float *left = lefts + step->left, *right = rights + step->right;
        __asm__("" : "+r"(left), "+r"(right)); /* or compilers add the step to a pointer for each row */
        ms_vector x[WIDEST];
        MS_UNROLLED_FOR (int64_t j = 0; j < vectors; j++)
            x[j] = ms_load(right + j * MS_LANES);
        MS_UNROLLED_FOR (int i = 0; i < rows; i++) {
            MS_UNROLLED_FOR (int j = 0; j < vectors; j++)
                sums[i][j] = ms_add_scaled(left[i * left_row], x[j], sums[i][j]);
            ms_end_row();
        }
    }
    const float *start = p->start;
    int64_t pitch = p->pitch;
    float *out = p->out + row * pitch + column;
    MS_UNROLLED_FOR (int i = 0; i < rows; i++, out += pitch)
        MS_UNROLLED_FOR (int64_t j = 0; j < vectors; j++)
            ms_store(out + j * MS_LANES, sums[i][j] + (start ? ms_splat(start[row + i]) : ms_load(out + j * MS_LANES)));
}

/* The right factor's part stays in the first cache while the tiles go down. */
MS_FORMULA void multiply_column(const ms_conv_product *p, int64_t rows, int64_t column, int vectors) {
    int64_t row = 0;
    for (; row + TALLEST <= rows; row += TALLEST)
        multiply_tile(p, row, column, TALLEST, vectors);
    if (TALLEST > 4 && row < rows)
        multiply_tile(p, row, column, 4, vectors);
}

void ms_cpu_multiply_steps(const ms_conv_product *p) {
    int64_t vectors = ms_divide_up(p->columns, MS_LANES), rows = p->rows / 4 * 4;
    for (int64_t done = 0, count; rows > 0 && done < vectors; done += count) {
        count = vectors - done == WIDE + 1 ? 2 : ms_lesser(WIDE, vectors - done);
        if (count == WIDE)
            multiply_column(p, rows, done * MS_LANES, WIDE);
        else if (count == 2)
            multiply_column(p, rows, done * MS_LANES, 2);
        else
            multiply_column(p, rows, done * MS_LANES, 1);
    }
    for (int64_t row = rows; row < p->rows; row++) {
        int64_t done = 0;
        for (; done + WIDEST <= vectors; done += WIDEST)
            multiply_tile(p, row, done * MS_LANES, 1, WIDEST);
        for (; done < vectors; done++)
            multiply_tile(p, row, done * MS_LANES, 1, 1);
    }
}
