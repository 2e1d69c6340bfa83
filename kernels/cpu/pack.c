/* Copies the right factor of a product to panels of fp32. */
#include "kernels/cpu/product.h"

enum { PIECE = 256 };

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

void ms_cpu_transpose_runs(const float *const from[MS_RUNS], int64_t depth, float *to) {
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
        for (int j = 0; j < MS_RUNS; j++)
            to[k * MS_PANEL + j] = from[j][k];
}

static void pack_columns(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t depth, int64_t columns,
                         float *to) {
    static const float zeros[PIECE];
    float buffers[MS_RUNS][PIECE];
    for (int64_t j = 0; j < ms_round_up(columns, MS_PANEL); j += MS_RUNS)
        for (int64_t k = 0; k < depth; k += PIECE) {
            int64_t count = ms_lesser(PIECE, depth - k), lane = j % MS_PANEL;
            const float *from[MS_RUNS];
            for (int i = 0; i < MS_RUNS; i++)
                from[i] = j + i < columns
                              ? ms_cpu_read(x->data, dtype, offset + (j + i) * x->pitch + k, count, buffers[i])
                              : zeros;
            for (int64_t i = j + MS_RUNS; i < ms_lesser(j + 2 * MS_RUNS, columns); i++)
                ms_fetch_run(x->data, dtype, offset + i * x->pitch + k, count);
            ms_cpu_transpose_runs(from, count, to + (j - lane) * depth + k * MS_PANEL + lane);
        }
}

void ms_cpu_pack(const ms_matrix *x, ms_dtype dtype, int64_t offset, int64_t depth, int64_t columns, float *panels) {
    (x->transposed ? pack_columns : pack_rows)(x, dtype, offset, depth, columns, panels);
}
