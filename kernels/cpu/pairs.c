/* Copies bfloat16 factors for a paired product. A word holds steps k and k + 1 of the depth, the first in its low half,
 * and an odd depth ends with a zero. Words are only moved here, so their bits survive being called floats. */
#include "kernels/cpu/product.h"

enum { PIECE = 256 /* words */ };

static void pair_neighbours(const uint16_t *run, int64_t depth, float *to) {
    to[(depth - 1) / 2] = 0;
    memcpy(to, run, (size_t)depth * sizeof *run);
}

/* Joins `count` elements of a row with those a pitch further on, unless it is the last of the depth. */
MS_FORMULA void pair_rows(const uint16_t *row, int64_t pitch, bool is_last, int64_t count, float *to) {
    const uint16_t *next = is_last ? row : row + pitch;
    uint32_t keep = is_last ? 0 : UINT32_MAX;
#pragma omp simd
    for (int64_t j = 0; j < count; j++) {
        uint32_t word = row[j] | ((uint32_t)next[j] << 16 & keep);
        memcpy(to + j, &word, sizeof word);
    }
}

void ms_cpu_pair_strip(const ms_matrix *x, int64_t offset, int64_t depth, ms_product *p, float *buffer) {
    const uint16_t *from = (const uint16_t *)x->data + offset;
    p->left = buffer;
    p->left_row = x->transposed ? 1 : p->depth;
    p->left_step = x->transposed ? MS_STRIP : 1;
    if (!x->transposed)
        for (int64_t i = 0; i < p->rows; i++)
            pair_neighbours(from + i * x->pitch, depth, buffer + i * p->depth);
    else if (p->rows == MS_STRIP)
        for (int64_t k = 0; k < depth; k += 2)
            pair_rows(from + k * x->pitch, x->pitch, k + 1 == depth, MS_STRIP, buffer + k / 2 * MS_STRIP);
    else
        for (int64_t k = 0; k < depth; k += 2)
            pair_rows(from + k * x->pitch, x->pitch, k + 1 == depth, p->rows, buffer + k / 2 * MS_STRIP);
}

static void pack_rows(const uint16_t *from, int64_t pitch, int64_t depth, int64_t columns, float *panels) {
    enum { ROWS = 16 };
    for (int64_t first = 0; first < depth; first += ROWS)
        for (int64_t j = 0; j < columns; j += MS_PANEL)
            for (int64_t k = first; k < ms_lesser(first + ROWS, depth); k += 2) {
                float *to = panels + j * ms_divide_up(depth, 2) + k / 2 * MS_PANEL;
                if (j + MS_PANEL <= columns) {
                    pair_rows(from + k * pitch + j, pitch, k + 1 == depth, MS_PANEL, to);
                } else {
                    ms_fill_row(0, MS_PANEL, to);
                    pair_rows(from + k * pitch + j, pitch, k + 1 == depth, columns - j, to);
                }
            }
}

static void pack_columns(const uint16_t *from, int64_t pitch, int64_t depth, int64_t columns, float *panels) {
    static const float zeros[PIECE];
    float buffers[MS_RUNS][PIECE];
    for (int64_t j = 0, words = ms_divide_up(depth, 2); j < ms_round_up(columns, MS_PANEL); j += MS_RUNS)
        for (int64_t word = 0; word < words; word += PIECE) {
            int64_t count = ms_lesser(PIECE, words - word), lane = j % MS_PANEL;
            const float *runs[MS_RUNS];
            for (int i = 0; i < MS_RUNS; i++) {
                runs[i] = j + i < columns ? buffers[i] : zeros;
                if (j + i < columns)
                    pair_neighbours(from + (j + i) * pitch + 2 * word, ms_lesser(2 * count, depth - 2 * word),
                                    buffers[i]);
            }
            for (int64_t i = j + MS_RUNS; i < ms_lesser(j + 2 * MS_RUNS, columns); i++)
                ms_fetch_run(from, MS_BF16, i * pitch + 2 * word, ms_lesser(2 * count, depth - 2 * word));
            ms_cpu_transpose_runs(runs, count, panels + (j - lane) * words + word * MS_PANEL + lane);
        }
}

void ms_cpu_pack_pairs(const ms_matrix *x, int64_t offset, int64_t depth, int64_t columns, float *panels) {
    (x->transposed ? pack_columns : pack_rows)((const uint16_t *)x->data + offset, x->pitch, depth, columns, panels);
}
