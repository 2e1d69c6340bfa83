#include "kernels/cpu/product.h"

enum { PIECE = 256 };

typedef struct tile {
    ms_vector low[MS_TILE_ROWS], high[MS_TILE_ROWS];
} tile;

/* `rows` is a constant here and below, so the loops over it unroll and a tile is registers. */
MS_FORMULA void add_step(tile *t, int rows, const float *left, int64_t left_row, const float *right) {
    ms_vector low = ms_load(right), high = ms_load(right + MS_LANES);
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) {
        t->low[i] += left[i * left_row] * low;
        t->high[i] += left[i * left_row] * high;
    }
}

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
        float sums[MS_TILE_ROWS][MS_PANEL];
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++) {
            ms_store(sums[i], t->low[i]);
            ms_store(sums[i] + MS_LANES, t->high[i]);
        }
        store_ragged(p, row, column, rows, sums);
        return;
    }
    const float *bias = p->bias, *addend = p->addend;
    float *out = p->out;
    int64_t pitch = p->pitch, at = row * pitch + column;
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++, at += pitch) {
        if (bias) {
            t->low[i] += ms_load(bias + column);
            t->high[i] += ms_load(bias + column + MS_LANES);
        }
        if (addend) {
            t->low[i] += ms_load(addend + at);
            t->high[i] += ms_load(addend + at + MS_LANES);
        }
        ms_store(out + at, t->low[i]);
        ms_store(out + at + MS_LANES, t->high[i]);
    }
}

MS_FORMULA void multiply_rows(const ms_product *p, int64_t row, int rows) {
    int64_t left_row = p->left_row, left_step = p->left_step, right_step = p->right_step;
    for (int64_t column = 0, panel = 0; column < p->columns; column += MS_PANEL, panel += p->right_panel) {
        const float *left = p->left + row * left_row, *right = p->right + panel;
        for (int i = 0; p->addend && i < rows; i++) /* it is needed last, and may be far away */
            __builtin_prefetch(p->addend + (row + i) * p->pitch + ms_lesser(column + MS_PANEL, p->columns) - 1);
        tile t = {0};
#pragma GCC unroll 1
        for (int64_t steps = p->depth; steps > 0; steps--, left += left_step, right += right_step)
            add_step(&t, rows, left, left_row, right);
        store_tile(p, row, column, rows, &t);
    }
}

void ms_cpu_multiply(const ms_product *p) {
    int64_t row = 0;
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

/* Several rows at a time, which keeps more reads in flight and makes the writes runs. */
static void pack_rows(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t depth, int64_t columns, float *to) {
    enum { ROWS = 8 };
    for (int64_t first = 0; first < depth; first += ROWS)
        for (int64_t j = 0; j < columns; j += MS_PANEL) {
            int64_t count = ms_lesser(MS_PANEL, columns - j), end = ms_lesser(first + ROWS, depth), pitch = x->pitch;
            float *row = to + j * depth + first * MS_PANEL;
            if (dtype == MS_F32 && count == MS_PANEL) {
                const float *from = (const float *)x->data + offset + j;
                for (int64_t k = first; k < end; k++, row += MS_PANEL) {
                    ms_store(row, ms_load(from + k * pitch));
                    ms_store(row + MS_LANES, ms_load(from + k * pitch + MS_LANES));
                }
                continue;
            }
            for (int64_t k = first; k < end; k++, row += MS_PANEL) {
                ms_cpu_widen(x->data, dtype, offset + k * pitch + j, count, row);
                ms_fill_row(0, MS_PANEL - count, row + count);
            }
        }
}

enum { RUNS = 8 };

/* RUNS columns of a panel, from as many runs of `depth` elements. */
static void transpose_runs(const float *const from[RUNS], int64_t depth, float *to) {
    int64_t k = 0;
#ifdef __AVX__
    for (; k + 4 <= depth; k += 4) {
        __m256 in[4]; /* each half is a 4 x 4 block */
        for (int j = 0; j < 4; j++)
            in[j] = _mm256_loadu2_m128(from[j + 4] + k, from[j] + k);
        __m256 a = _mm256_unpacklo_ps(in[0], in[1]), b = _mm256_unpacklo_ps(in[2], in[3]);
        __m256 c = _mm256_unpackhi_ps(in[0], in[1]), d = _mm256_unpackhi_ps(in[2], in[3]);
        __m256 out[4] = {_mm256_shuffle_ps(a, b, 0x44), _mm256_shuffle_ps(a, b, 0xee), _mm256_shuffle_ps(c, d, 0x44),
                         _mm256_shuffle_ps(c, d, 0xee)};
        for (int i = 0; i < 4; i++)
            _mm256_storeu_ps(to + (k + i) * MS_PANEL, out[i]);
    }
#endif
    for (; k < depth; k++)
        for (int j = 0; j < RUNS; j++)
            to[k * MS_PANEL + j] = from[j][k];
}

static void pack_columns(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t depth, int64_t columns,
                         float *to) {
    static const float zeros[PIECE];
    float buffers[RUNS][PIECE];
    for (int64_t j = 0; j < ms_round_up(columns, MS_PANEL); j += RUNS)
        for (int64_t k = 0; k < depth; k += PIECE) {
            int64_t count = ms_lesser(PIECE, depth - k), lane = j % MS_PANEL;
            const float *from[RUNS];
            for (int i = 0; i < RUNS; i++)
                from[i] = j + i < columns
                              ? ms_cpu_read(x->data, dtype, offset + (j + i) * x->pitch + k, count, buffers[i])
                              : zeros;
            transpose_runs(from, count, to + (j - lane) * depth + k * MS_PANEL + lane);
        }
}

void ms_cpu_pack(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t depth, int64_t columns, float *panels) {
    (x->transposed ? pack_columns : pack_rows)(x, dtype, offset, depth, columns, panels);
}
