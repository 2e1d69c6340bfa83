/* An fp8 product, emulated in fp32. The terms are exact, and each sum takes them in order, so no element depends on how
 * the rows or columns are shared out. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"
#include "kernels/formulas/fp8.h"

/* A tile of the result. The operands' padding covers its rows. */
enum { ROWS = 4, VECTORS = MS_REGISTERS == 32 ? 4 : 2, COLUMNS = VECTORS * MS_LANES };

typedef struct product {
    const ms_fp8_matmul_args *args;
    float *a;          /* decoded */
    float values[256]; /* of b's codes */
} product;

static void decode_a(const void *context, ms_cpu_part part) {
    const product *p = context;
    const uint8_t *restrict codes = p->args->a.data;
    float *restrict a = p->a;
    if (p->args->a.dtype == MS_E4M3)
#pragma omp simd
        for (int64_t i = part.begin; i < part.end; i++)
            a[i] = ms_fp8_to_float(MS_E4M3, codes[i]);
    else
#pragma omp simd
        for (int64_t i = part.begin; i < part.end; i++)
            a[i] = ms_fp8_to_float(MS_E5M2, codes[i]);
}

/* panel [k, COLUMNS], from `count` rows of b. */
static void decode_b(const product *p, int64_t first, int64_t count, float *panel) {
    int64_t k = p->args->k;
    if (count < COLUMNS)
        memset(panel, 0, (size_t)k * COLUMNS * sizeof *panel);
    for (int64_t from = 0; from < k; from += MS_FP8_MULTIPLE)
        for (int64_t j = 0; j < count; j++) {
            const uint8_t *codes = (const uint8_t *)p->args->b.data + (first + j) * k;
            for (int64_t i = from; i < from + MS_FP8_MULTIPLE; i++)
                panel[i * COLUMNS + j] = p->values[codes[i]];
        }
}

static void multiply_tile(const float *a, const float *panel, int64_t k, float tile[ROWS][COLUMNS]) {
    ms_vector sums[ROWS][VECTORS] = {{{0}}};
    for (int64_t i = 0; i < k; i++) {
#pragma GCC unroll 4
        for (int64_t r = 0; r < ROWS; r++)
#pragma GCC unroll 4
            for (int64_t v = 0; v < VECTORS; v++)
                sums[r][v] += a[r * k + i] * ms_load(panel + i * COLUMNS + v * MS_LANES);
    }
#pragma GCC unroll 4
    for (int64_t r = 0; r < ROWS; r++)
#pragma GCC unroll 4
        for (int64_t v = 0; v < VECTORS; v++)
            ms_store(&tile[r][v * MS_LANES], sums[r][v]);
}

static void multiply_panels(const void *context, ms_cpu_part part) {
    const product *p = context;
    const ms_fp8_matmul_args *a = p->args;
    float inverse = a->a.scale->inverse * a->b.scale->inverse, tile[ROWS][COLUMNS], bias[COLUMNS] = {0};
    for (int64_t left = part.begin * COLUMNS; left < part.end * COLUMNS; left += COLUMNS) {
        int64_t count = ms_lesser(COLUMNS, a->n - left);
        decode_b(p, left, count, part.scratch);
        if (a->bias)
            ms_cpu_widen(a->bias, a->out.dtype, left, count, bias);
        for (int64_t top = 0; top < a->m; top += ROWS) {
            multiply_tile(p->a + top * a->k, part.scratch, a->k, tile);
            for (int64_t r = 0; r < ROWS && top + r < a->m; r++) {
#pragma omp simd
                for (int j = 0; j < COLUMNS; j++)
                    tile[r][j] = tile[r][j] * inverse + bias[j];
                ms_cpu_emit(&a->out, (top + r) * a->n + left, count, tile[r]);
            }
        }
    }
}

ms_status MS_CPU_KERNEL(fp8_matmul)(ms_device *d, const ms_fp8_matmul_args *a, ms_error *err) {
    int64_t elements = ms_round_up(a->m, ROWS) * a->k;
    MS_TRY(ms_cpu_reserve(d, (size_t)elements * sizeof(float), a->k * COLUMNS, err));
    product p = {.args = a, .a = ms_cpu_shared(d)};
    for (int code = 0; code < MS_COUNT(p.values); code++)
        p.values[code] = ms_fp8_to_float(a->b.dtype, (uint8_t)code);
    ms_cpu_for(d, elements, 1, decode_a, &p);
    ms_cpu_for(d, ms_divide_up(a->n, COLUMNS), elements * VECTORS, multiply_panels, &p);
    return MS_OK;
}
