/* Reductions over the middle of [outer, count, inner]. Threads share the outputs, or the rows of one tall sum. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"
#include "kernels/formulas/functions.h"
#include "kernels/formulas/lines.h"

enum {
    PIECE = 1024, /* elements that are widened at a time */
    RUN = 16,     /* rows that add up in fp32 before they join a sum in double */
};

static void sum_rows(const void *context, ms_cpu_part part) {
    const ms_reduce_args *a = context;
    float buffer[PIECE];
    for (int64_t row = part.begin; row < part.end; row++) {
        double sum = 0;
        for (int64_t i = 0; i < a->count; i += PIECE) {
            int64_t count = ms_lesser(PIECE, a->count - i);
            sum += ms_sum(ms_cpu_read(a->x, a->dtype, row * a->count + i, count, buffer), count);
        }
        float result = (float)(sum * a->scale);
        ms_cpu_emit(&a->out, row, 1, &result);
    }
}

/* sums [width] = the sum of `rows` rows, the first of which starts at element `first` */
static void add_columns(const ms_reduce_args *a, int64_t first, int64_t rows, int64_t width, double *sums) {
    _Alignas(ms_vector) float buffer[PIECE], run[PIECE];
    memset(sums, 0, (size_t)width * sizeof *sums);
    for (int64_t row = 0; row < rows;) {
        ms_fill_row(0, width, run);
        int64_t end = ms_lesser(row + RUN, rows), pitch = a->inner + a->gap;
        for (; a->dtype == MS_F32 && row + 4 <= end; row += 4) { /* which keeps more reads in flight */
            const float *x = (const float *)a->x + first + row * pitch;
#pragma omp simd
            for (int64_t i = 0; i < width; i++)
                run[i] = run[i] + x[i] + x[pitch + i] + x[2 * pitch + i] + x[3 * pitch + i];
        }
        for (; row < end; row++)
            ms_add_row(ms_cpu_read(a->x, a->dtype, first + row * pitch, width, buffer), width, run);
        for (int64_t i = 0; i < width; i++)
            sums[i] += run[i];
    }
}

static void emit_columns(const ms_reduce_args *a, int64_t at, int64_t width, const double *sums) {
    _Alignas(ms_vector) float result[PIECE];
    for (int64_t i = 0; i < width; i++)
        result[i] = (float)(sums[i] * a->scale);
    ms_cpu_emit(&a->out, at, width, result);
}

static void sum_columns(const void *context, ms_cpu_part part) {
    const ms_reduce_args *a = context;
    double sums[PIECE];
    for (int64_t at = part.begin, width; at < part.end; at += width) {
        int64_t column = at % a->inner;
        width = ms_lesser(ms_lesser(PIECE, a->inner - column), part.end - at);
        add_columns(a, (at - column) * a->count + column, a->count, width, sums);
        emit_columns(a, at, width, sums);
    }
}

static void sum_own_rows(const void *context, ms_cpu_part part) {
    const ms_reduce_args *a = context;
    for (int64_t at = 0; at < a->inner; at += PIECE)
        add_columns(a, part.begin * (a->inner + a->gap) + at, part.end - part.begin, ms_lesser(PIECE, a->inner - at),
                    (double *)(void *)part.scratch + at);
}

/* A bias's gradient. Each thread reads the rows that it made, and the calling thread joins their sums. */
static ms_status sum_tall(ms_device *d, const ms_reduce_args *a, int64_t row_cost, ms_error *err) {
    MS_TRY(ms_cpu_reserve(d, 0, 2 * a->inner, err));
    ms_cpu_for(d, a->count, row_cost, sum_own_rows, a);
    double *sums = (double *)(void *)ms_cpu_scratch(d, 0);
    for (int part = 1; part < ms_cpu_parts(d, a->count, row_cost); part++) {
        const double *more = (const double *)(void *)ms_cpu_scratch(d, part);
        for (int64_t i = 0; i < a->inner; i++)
            sums[i] += more[i];
    }
    for (int64_t at = 0; at < a->inner; at += PIECE)
        emit_columns(a, at, ms_lesser(PIECE, a->inner - at), sums + at);
    return MS_OK;
}

static bool seeks_largest(ms_reduction how) {
    return how == MS_MAX || how == MS_ARGMAX;
}

static bool gives_index(ms_reduction how) {
    return how == MS_ARGMAX || how == MS_ARGMIN;
}

static void reduce_floats(const void *context, ms_cpu_part part) {
    const ms_reduce_args *a = context;
    float sign = seeks_largest(a->how) ? 1 : -1;
    for (int64_t at = part.begin; at < part.end; at++) {
        int64_t first = ms_line_start(at, a->count, a->inner), index = 0;
        float best = -INFINITY;
        double product = 1;
        for (int64_t i = 0; i < a->count; i++) {
            float x = ms_load_float(a->x, a->dtype, first + i * a->inner);
            if (a->how == MS_PRODUCT) {
                product *= x;
            } else if (!(sign * x <= best) && !isnan(best)) {
                best = sign * x;
                index = i;
            }
        }
        if (gives_index(a->how))
            ms_store_integer(a->out.data, a->out.dtype, at, index);
        else
            ms_store_double(a->out.data, a->out.dtype, at, a->how == MS_PRODUCT ? product : sign * best);
    }
}

static int64_t integer_identity(ms_reduction how, ms_dtype dtype) {
    if (how == MS_SUM || how == MS_PRODUCT)
        return how == MS_PRODUCT;
    int64_t highest = dtype == MS_I64 ? INT64_MAX : dtype == MS_I32 ? INT32_MAX : 1;
    return !seeks_largest(how) ? highest : dtype == MS_BOOL ? 0 : -highest - 1;
}

static void reduce_integers(const void *context, ms_cpu_part part) {
    const ms_reduce_args *a = context;
    for (int64_t at = part.begin; at < part.end; at++) {
        int64_t first = ms_line_start(at, a->count, a->inner), index = 0, result = integer_identity(a->how, a->dtype);
        for (int64_t i = 0; i < a->count; i++) {
            int64_t x = ms_load_integer(a->x, a->dtype, first + i * a->inner);
            if (a->how == MS_SUM) {
                result = ms_wrapping_add(result, x);
            } else if (a->how == MS_PRODUCT) {
                result = ms_wrapping_mul(result, x);
            } else if (seeks_largest(a->how) ? x > result : x < result) {
                result = x;
                index = i;
            }
        }
        ms_store_integer(a->out.data, a->out.dtype, at, gives_index(a->how) ? index : result);
    }
}

ms_status MS_CPU_KERNEL(reduce)(ms_device *d, const ms_reduce_args *a, ms_error *err) {
    int64_t outputs = a->outer * a->inner, row_cost = a->inner / 4 + 1, parts = ms_cpu_parts(d, a->count, row_cost);
    bool adds_floats = ms_is_float(a->dtype) && a->how == MS_SUM;
    if (adds_floats && a->outer == 1 && a->inner > 1 && a->count >= RUN * parts * parts && !d->reproducible)
        return sum_tall(d, a, row_cost, err);
    if (adds_floats)
        ms_cpu_for(d, outputs, a->count / 4 + 1, a->inner == 1 ? sum_rows : sum_columns, a);
    else
        ms_cpu_for(d, outputs, 2 * a->count + 1, ms_is_float(a->dtype) ? reduce_floats : reduce_integers, a);
    return MS_OK;
}
