#include "kernels/cpu/product.h"

enum { CACHE_LINE = 64, PIECE = 256 };

MS_FORMULA void look_ahead(ms_lookahead *ahead) {
    ms_lookahead a = *ahead;
    for (int64_t line = 0; line < a.lines_per_tile && a.rows > 0; line++) {
        __builtin_prefetch(a.data + ms_lesser(a.done, a.bytes - 1), 0, 2);
        if (a.done < a.bytes) {
            a.done += CACHE_LINE;
        } else if (--a.rows > 0) {
            a.data += a.pitch;
            a.done = 0;
        }
    }
    *ahead = a;
}

/* Stores the tile at the right edge, which is narrower than a panel. */
static void store_ragged(const ms_product *p, int64_t row, int64_t column, int rows, float sums[][MS_PANEL]) {
    for (int i = 0; i < rows; i++)
        for (int64_t j = column; j < p->columns; j++) {
            int64_t at = (row + i) * p->pitch + j;
            p->out[at] = sums[i][j - column] + (p->bias ? p->bias[j] : 0) + (p->addend ? p->addend[at] : 0);
        }
}

/* `rows` is a constant, so the loops over it unroll and the sums are registers. */
MS_FORMULA void multiply_tile(const ms_product *p, int64_t row, int64_t column, int rows) {
    const float *left = p->left + row * p->left_row, *right = p->right + column / MS_PANEL * p->right_panel;
    int64_t left_row = p->left_row, left_step = p->left_step, right_step = p->right_step;
    int64_t pitch = p->pitch, at = row * pitch + column;
    ms_vector low[MS_TILE_ROWS] = {{0}}, high[MS_TILE_ROWS] = {{0}};
#pragma GCC unroll 2
    for (int64_t k = p->depth; k > 0; k--, left += left_step, right += right_step) {
        ms_vector right_low = ms_load(right), right_high = ms_load(right + MS_LANES);
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++) {
            low[i] += left[i * left_row] * right_low;
            high[i] += left[i * left_row] * right_high;
        }
    }
    if (column + MS_PANEL > p->columns) {
        float sums[MS_TILE_ROWS][MS_PANEL];
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++) {
            ms_store(sums[i], low[i]);
            ms_store(sums[i] + MS_LANES, high[i]);
        }
        store_ragged(p, row, column, rows, sums);
        return;
    }
    const float *bias = p->bias, *addend = p->addend;
    float *out = p->out;
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++, at += pitch) {
        if (bias) {
            low[i] += ms_load(bias + column);
            high[i] += ms_load(bias + column + MS_LANES);
        }
        if (addend) {
            low[i] += ms_load(addend + at);
            high[i] += ms_load(addend + at + MS_LANES);
        }
        ms_store(out + at, low[i]);
        ms_store(out + at + MS_LANES, high[i]);
    }
}

MS_FORMULA void multiply_rows(const ms_product *p, int64_t row, int rows) {
    for (int64_t column = 0; column < p->columns; column += MS_PANEL) {
        if (p->ahead) {
            int64_t at = row * p->pitch + ms_lesser(column + MS_PANEL, p->columns) - 1;
            for (int i = 0; i < rows; i++, at += p->pitch) {
                __builtin_prefetch(p->out + at, 1);
                if (p->addend && p->addend != p->out)
                    __builtin_prefetch(p->addend + at);
            }
            look_ahead(&p->ahead[0]);
            look_ahead(&p->ahead[1]);
        }
        multiply_tile(p, row, column, rows);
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

static void pack_rows(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t depth, int64_t columns, float *to) {
    float buffer[PIECE];
    for (int64_t k = 0; k < depth; k++)
        for (int64_t first = 0; first < columns; first += PIECE) {
            int64_t count = ms_lesser(PIECE, columns - first), j = 0;
            const float *from = ms_cpu_read(x->data, dtype, offset + k * x->pitch + first, count, buffer);
            float *row = to + first * depth + k * MS_PANEL;
            for (; j + MS_PANEL <= count; j += MS_PANEL) {
                ms_store(row + j * depth, ms_load(from + j));
                ms_store(row + j * depth + MS_LANES, ms_load(from + j + MS_LANES));
            }
            for (int64_t lane = 0; j < count && lane < MS_PANEL; lane++)
                row[j * depth + lane] = j + lane < count ? from[j + lane] : 0;
        }
}

/* Four columns of a panel, from four runs of `depth` elements. */
static void transpose_four(const float *const from[4], int64_t depth, float *to) {
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) {
        ms_quad in[4];
        for (int j = 0; j < 4; j++)
            memcpy(&in[j], from[j] + k, sizeof *in);
        ms_quad a = __builtin_shufflevector(in[0], in[1], 0, 4, 1, 5),
                b = __builtin_shufflevector(in[2], in[3], 0, 4, 1, 5);
        ms_quad c = __builtin_shufflevector(in[0], in[1], 2, 6, 3, 7),
                d = __builtin_shufflevector(in[2], in[3], 2, 6, 3, 7);
        ms_quad out[4] = {__builtin_shufflevector(a, b, 0, 1, 4, 5), __builtin_shufflevector(a, b, 2, 3, 6, 7),
                          __builtin_shufflevector(c, d, 0, 1, 4, 5), __builtin_shufflevector(c, d, 2, 3, 6, 7)};
        for (int i = 0; i < 4; i++)
            memcpy(to + (k + i) * MS_PANEL, &out[i], sizeof *out);
    }
    for (; k < depth; k++)
        for (int j = 0; j < 4; j++)
            to[k * MS_PANEL + j] = from[j][k];
}

static void pack_columns(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t depth, int64_t columns,
                         float *to) {
    static const float zeros[PIECE];
    float buffers[4][PIECE];
    for (int64_t j = 0; j < ms_round_up(columns, MS_PANEL); j += 4)
        for (int64_t k = 0; k < depth; k += PIECE) {
            int64_t count = ms_lesser(PIECE, depth - k), lane = j % MS_PANEL;
            const float *from[4];
            for (int i = 0; i < 4; i++)
                from[i] = j + i < columns
                              ? ms_cpu_read(x->data, dtype, offset + (j + i) * x->pitch + k, count, buffers[i])
                              : zeros;
            transpose_four(from, count, to + (j - lane) * depth + k * MS_PANEL + lane);
        }
}

void ms_cpu_pack(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t depth, int64_t columns, float *panels) {
    (x->transposed ? pack_columns : pack_rows)(x, dtype, offset, depth, columns, panels);
}
