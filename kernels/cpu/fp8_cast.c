/* Casts to fp8, a tile at a time, and their scales. */
#include "kernels/cpu/table.h"
#include "kernels/formulas/fp8.h"

enum { TILE_ROWS = MS_FP8_MULTIPLE, TILE_COLUMNS = 256, COST = 4 };

static float largest_of(const float *maxima, int64_t count) {
    float largest = 0;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < count; i++)
        largest = maxima[i] > largest ? maxima[i] : largest;
    return largest;
}

ms_status MS_CPU_KERNEL(fp8_scales)(ms_device *d, const ms_fp8_history_args *a, ms_error *err) {
    (void)d, (void)err;
    for (int64_t tensor = 0; tensor < a->tensors; tensor++) {
        float *ring = a->history + tensor * a->slots;
        int64_t running = ms_fp8_running_slot(a);
        float maximum = fmaxf(largest_of(ring, running), largest_of(ring + running + 1, a->slots - running - 1));
        a->scales[tensor] = ms_fp8_scale_of(a, tensor, maximum);
    }
    return MS_OK;
}

ms_status MS_CPU_KERNEL(fp8_record)(ms_device *d, const ms_fp8_history_args *a, ms_error *err) {
    (void)d, (void)err;
    for (int64_t tensor = 0; tensor < a->tensors; tensor++)
        ms_fp8_record(a, tensor);
    return MS_OK;
}

typedef struct casting {
    const ms_fp8_cast_args *a;
    const ms_fp8_copies *out;
    int which;     /* result */
    float *maxima; /* by part */
} casting;

static void read_parameter(const ms_fp8_cast_args *a, const void *data, float absent, int64_t column, int64_t count,
                           float *values) {
    if (data)
        ms_cpu_widen(data, a->param_dtype, column, count, values);
    for (int64_t i = 0; !data && i < count; i++)
        values[i] = absent;
}

MS_FORMULA void apply(ms_fp8_source source, int which, int64_t count, float in[3][TILE_COLUMNS]) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        in[0][i] = ms_fp8_result(source, which, in[0][i], in[1][i], in[2][i]);
}

/* Leaves a piece of one row of the result in in[0], rounded. */
static void compute(const casting *c, int64_t row, int64_t column, int64_t count, float in[3][TILE_COLUMNS]) {
    const ms_fp8_cast_args *a = c->a;
    int64_t at = row * a->columns + column;
    for (int i = 0; i < ms_fp8_input_count(a->source); i++)
        ms_cpu_widen(a->in[i], a->dtype, at, count, in[i]);
    if (a->source == MS_FP8_NORM) {
        read_parameter(a, a->gain, 1, column, count, in[1]);
        read_parameter(a, a->bias, 0, column, count, in[2]);
        float mean = a->mean ? a->mean[row] : 0, rstd = a->rstd[row];
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            in[0][i] = (in[0][i] - mean) * rstd;
    }
    switch (a->source) { /* a loop for each, which then vectorises */
    case MS_FP8_PLAIN: break;
    case MS_FP8_GELU: apply(MS_FP8_GELU, 0, count, in); break;
    case MS_FP8_GELU_ERF: apply(MS_FP8_GELU_ERF, 0, count, in); break;
    case MS_FP8_NORM: apply(MS_FP8_NORM, 0, count, in); break;
    case MS_FP8_GELU_GRAD: apply(MS_FP8_GELU_GRAD, 0, count, in); break;
    case MS_FP8_GELU_ERF_GRAD: apply(MS_FP8_GELU_ERF_GRAD, 0, count, in); break;
    case MS_FP8_SWIGLU: apply(MS_FP8_SWIGLU, 0, count, in); break;
    case MS_FP8_SWIGLU_GRAD: apply(MS_FP8_SWIGLU_GRAD, c->which, count, in); break;
    }
    if (c->out->kept)
        ms_cpu_narrow(c->out->kept, a->dtype, at, count, in[0]);
    if (a->source != MS_FP8_PLAIN)
        ms_cpu_round(a->dtype, count, in[0]);
}

/* Gives the largest finite magnitude. */
MS_FORMULA float encode(ms_dtype dtype, float factor, const float *values, int64_t count, uint8_t *codes) {
    float largest = 0;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < count; i++) {
        float x = ms_finite_or_nan(values[i]), size = ms_choose(x == x, fabsf(x), 0);
        largest = size > largest ? size : largest;
        codes[i] = ms_float_to_fp8(dtype, x * factor);
    }
    return largest;
}

static float cast_tile(const casting *c, int64_t top, int64_t left, float in[3][TILE_COLUMNS]) {
    const ms_fp8_cast_args *a = c->a;
    const ms_fp8_copies *out = c->out;
    int64_t count = ms_lesser(TILE_COLUMNS, a->columns - left);
    int64_t padded = ms_lesser(TILE_COLUMNS, a->padded_columns - left);
    uint8_t codes[TILE_ROWS][TILE_COLUMNS] = {{0}};
    float largest = 0;
    for (int64_t r = 0; r < TILE_ROWS && top + r < a->rows && count > 0; r++) {
        compute(c, top + r, left, count, in);
        if (out->scale && out->dtype == MS_E4M3)
            largest = fmaxf(largest, encode(MS_E4M3, out->scale->factor, in[0], count, codes[r]));
        else if (out->scale)
            largest = fmaxf(largest, encode(MS_E5M2, out->scale->factor, in[0], count, codes[r]));
    }
    for (int64_t r = 0; out->rows && r < TILE_ROWS; r++)
        memcpy((uint8_t *)out->rows + (top + r) * a->padded_columns + left, codes[r], (size_t)padded);
    for (int64_t i = 0; out->transposed && i < padded; i++) {
        uint8_t *to = (uint8_t *)out->transposed + (left + i) * a->padded_rows + top;
        for (int r = 0; r < TILE_ROWS; r++)
            to[r] = codes[r][i];
    }
    return largest;
}

static void cast_stripes(const void *context, ms_cpu_part part) {
    const casting *c = context;
    float in[3][TILE_COLUMNS] = {{0}}, largest = 0;
    for (int64_t stripe = part.begin; stripe < part.end; stripe++)
        for (int64_t left = 0; left < c->a->padded_columns; left += TILE_COLUMNS)
            largest = fmaxf(largest, cast_tile(c, stripe * TILE_ROWS, left, in));
    c->maxima[part.index] = largest;
}

ms_status MS_CPU_KERNEL(fp8_cast)(ms_device *d, const ms_fp8_cast_args *a, ms_error *err) {
    int64_t stripes = a->padded_rows / TILE_ROWS, cost = a->padded_columns * TILE_ROWS * COST;
    int parts = ms_cpu_parts(d, stripes, cost);
    MS_TRY(ms_cpu_reserve(d, (size_t)parts * sizeof(float), 0, err));
    for (int which = 0; which < ms_fp8_result_count(a->source); which++) {
        const casting c = {a, &a->out[which], which, ms_cpu_shared(d)};
        ms_cpu_for(d, stripes, cost, cast_stripes, &c);
        if (c.out->scale)
            c.out->scale->maximum = fmaxf(c.out->scale->maximum, largest_of(c.maxima, parts));
    }
    return MS_OK;
}
