/* Copies factors to the layouts that products read: fp32, or words that hold bfloat16 steps k and k + 1, the first in
 * the low half. An odd depth ends with a zero. Words are only moved here, so their bits survive being called floats. */
#include "kernels/cpu/product.h"

enum { PIECE = 256, RUNS = 8 };

static const float *pair_neighbours(const uint16_t *run, int64_t depth, float *to) {
    to[(depth - 1) / 2] = 0;
    memcpy(to, run, (size_t)depth * sizeof *run);
    return to;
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

static void pack_paired_rows(const uint16_t *from, int64_t pitch, int64_t depth, int64_t columns, float *panels) {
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
                    const float *next = from + ms_lesser(k + ROWS, depth - 1) * pitch;
                    __builtin_prefetch(next);
                    __builtin_prefetch(next + MS_LANES);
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
#elif MS_NEON
    for (; k + 4 <= depth; k += 4)
        for (int j = 0; j < RUNS; j += 4) {
            float32x4x2_t even = vzipq_f32(ms_load(from[j] + k), ms_load(from[j + 2] + k));
            float32x4x2_t odd = vzipq_f32(ms_load(from[j + 1] + k), ms_load(from[j + 3] + k));
            for (int64_t half = 0; half < 2; half++) {
                float *row = to + (k + 2 * half) * MS_PANEL + j;
                ms_store(row, vzip1q_f32(even.val[half], odd.val[half]));
                ms_store(row + MS_PANEL, vzip2q_f32(even.val[half], odd.val[half]));
            }
        }
#endif
    for (; k < depth; k++)
        for (int j = 0; j < RUNS; j++)
            to[k * MS_PANEL + j] = from[j][k];
}

static void pack_columns(const ms_matrix *x, ms_dtype dtype, bool paired, int64_t offset, int64_t depth,
                         int64_t columns, float *to) {
    static const float zeros[PIECE];
    float buffers[RUNS][PIECE];
    int64_t per_word = paired ? 2 : 1, words = ms_divide_up(depth, per_word);
    for (int64_t j = 0; j < ms_round_up(columns, MS_PANEL); j += RUNS)
        for (int64_t word = 0; word < words; word += PIECE) {
            int64_t k = word * per_word, count = ms_lesser(PIECE * per_word, depth - k), lane = j % MS_PANEL;
            const float *from[RUNS];
            for (int i = 0; i < RUNS; i++) {
                int64_t at = offset + (j + i) * x->pitch + k;
                from[i] = j + i >= columns ? zeros
                          : paired         ? pair_neighbours((const uint16_t *)x->data + at, count, buffers[i])
                                           : ms_cpu_read(x->data, dtype, at, count, buffers[i]);
            }
            for (int64_t i = j + RUNS; i < ms_lesser(j + 2 * (int64_t)RUNS, columns); i++)
                ms_fetch_run(x->data, dtype, offset + i * x->pitch + k, count);
            transpose_runs(from, ms_lesser(PIECE, words - word), to + (j - lane) * words + word * MS_PANEL + lane);
        }
}

void ms_cpu_pack(const ms_matrix *x, ms_dtype dtype, bool paired, int64_t offset, int64_t depth, int64_t columns,
                 float *panels) {
    if (x->transposed)
        pack_columns(x, dtype, paired, offset, depth, columns, panels);
    else if (paired)
        pack_paired_rows((const uint16_t *)x->data + offset, x->pitch, depth, columns, panels);
    else
        pack_rows(x, dtype, offset, depth, columns, panels);
}
