/* Layer normalisation, and its RMS form. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"

/* The rows of a part's scratch. The sums of the parameters' gradients restart every RUN rows, and the runs are added
 * up, which keeps rounding small over a long batch. */
enum { GAIN, BIAS, INPUT, GRADIENT, GAIN_RUN, BIAS_RUN, GAIN_SUM, BIAS_SUM, SCRATCH_ROWS };
enum { RESIDUAL = GRADIENT, OFFSET, FORWARD_ROWS };
enum { RUN = 128 };

static float *scratch_row(const ms_layer_norm_args *a, float *scratch, int row) {
    return scratch + row * ms_round_up(a->width, MS_LANES);
}

static const float *parameter(const ms_layer_norm_args *a, const void *data, float absent, float *buffer) {
    if (data)
        return ms_cpu_read(data, a->param_dtype, 0, a->width, buffer);
    ms_fill_row(absent, a->width, buffer);
    return buffer;
}

/* Row `row` of the sum, as it is stored. */
static const float *add_residual(const ms_layer_norm_args *a, int64_t row, const float *offset, float *scratch) {
    int64_t width = a->width, first = row * width;
    float *buffer = scratch_row(a, scratch, INPUT), *other = scratch_row(a, scratch, RESIDUAL);
    const float *x = ms_cpu_read(a->x, a->dtype, first, width, buffer);
    if (offset) {
#pragma omp simd
        for (int64_t i = 0; i < width; i++)
            buffer[i] = x[i] + offset[i];
        ms_cpu_round(a->dtype, width, buffer);
        x = buffer;
    }
    const float *residual = ms_cpu_read(a->residual, a->dtype, first, width, other);
    float *sum = ms_cpu_target(a->sum, a->dtype, first, buffer);
#pragma omp simd
    for (int64_t i = 0; i < width; i++)
        sum[i] = x[i] + residual[i];
    ms_cpu_write(a->sum, a->dtype, first, width, sum);
    return ms_cpu_read(a->sum, a->dtype, first, width, buffer);
}

static void forward(const void *context, ms_cpu_part part) {
    const ms_layer_norm_args *a = context;
    int64_t width = a->width;
    const float *gain = parameter(a, a->gain, 1, scratch_row(a, part.scratch, GAIN));
    const float *bias = parameter(a, a->bias, 0, scratch_row(a, part.scratch, BIAS));
    float *buffer = scratch_row(a, part.scratch, INPUT), count = (float)ms_greater(width, 1);
    const float *offset =
        a->offset ? ms_cpu_read(a->offset, a->dtype, 0, width, scratch_row(a, part.scratch, OFFSET)) : NULL;
    for (int64_t row = part.begin; row < part.end; row++) {
        const float *x = a->residual ? add_residual(a, row, offset, part.scratch)
                                     : ms_cpu_read(a->x, a->dtype, row * width, width, buffer);
        float mean = a->rms ? 0 : ms_sum(x, width) / count;
        float rstd = 1 / sqrtf(ms_long_sum_of(x, x, mean, width) / count + a->epsilon);
        if (!a->rms)
            a->mean[row] = mean;
        a->rstd[row] = rstd;
        if (!a->y)
            continue;
        float *y = ms_cpu_target(a->y, a->dtype, row * width, buffer);
#pragma omp simd
        for (int64_t i = 0; i < width; i++)
            y[i] = (x[i] - mean) * rstd * gain[i] + bias[i];
        ms_cpu_write(a->y, a->dtype, row * width, width, y);
    }
}

MS_FORMULA void backward_row(const ms_layer_norm_args *a, bool rms, int64_t row, const float *gain, float *scratch) {
    int64_t width = a->width;
    float *normal = scratch_row(a, scratch, INPUT), *dnormal = scratch_row(a, scratch, GRADIENT);
    float *dgain = scratch_row(a, scratch, GAIN_RUN), *dbias = scratch_row(a, scratch, BIAS_RUN);
    const float *x = ms_cpu_read(a->x, a->dtype, row * width, width, normal);
    const float *dy = ms_cpu_read(a->dy, a->dtype, row * width, width, dnormal);
    float mean = rms ? 0 : a->mean[row], rstd = a->rstd[row];
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        float value = (x[i] - mean) * rstd, slope = dy[i];
        dgain[i] += slope * value;
        if (!rms)
            dbias[i] += slope;
        normal[i] = value;
        dnormal[i] = slope * gain[i];
    }
    float offset = rms ? 0 : ms_sum(dnormal, width) / (float)width;
    float tilt = ms_dot(dnormal, normal, width) / (float)width;
#pragma omp simd
    for (int64_t i = 0; i < width; i++)
        dnormal[i] = (dnormal[i] - offset - normal[i] * tilt) * rstd;
    if (a->dx.data)
        ms_cpu_emit(&a->dx, row * width, width, dnormal);
}

static void backward(const void *context, ms_cpu_part part) {
    const ms_layer_norm_args *a = context;
    const float *gain = parameter(a, a->gain, 1, scratch_row(a, part.scratch, GAIN));
    float *runs = scratch_row(a, part.scratch, GAIN_RUN), *sums = scratch_row(a, part.scratch, GAIN_SUM);
    int64_t both = sums - runs;
    ms_fill_row(0, both, sums);
    for (int64_t row = part.begin; row < part.end;) {
        ms_fill_row(0, both, runs);
        for (int64_t end = ms_lesser(row + RUN, part.end); row < end; row++)
            if (a->rms) /* a constant gives each form its own loops */
                backward_row(a, true, row, gain, part.scratch);
            else
                backward_row(a, false, row, gain, part.scratch);
        ms_add_row(runs, both, sums);
    }
}

/* Runs of rows, each with scratch rows of its own: one for each thread, unless threads must not matter. */
typedef struct bands {
    const ms_layer_norm_args *args;
    int64_t count;
    float *scratch;
} bands;

static int64_t scratch_floats(const ms_layer_norm_args *a) {
    return SCRATCH_ROWS * ms_round_up(a->width, MS_LANES);
}

static void backward_bands(const void *context, ms_cpu_part part) {
    const bands *b = context;
    int64_t rows = b->args->rows;
    for (int64_t i = part.begin; i < part.end; i++)
        backward(b->args, (ms_cpu_part){rows * i / b->count, rows * (i + 1) / b->count, part.index,
                                        b->scratch + i * scratch_floats(b->args)});
}

static int64_t row_cost(const ms_layer_norm_args *a) {
    return a->width + 100;
}

static void join_bands(const bands *b, int row, const ms_accumulator *accumulator) {
    const ms_layer_norm_args *a = b->args;
    if (!accumulator->data)
        return;
    float *sum = scratch_row(a, b->scratch, row);
    for (int64_t i = 1; i < b->count; i++)
        ms_add_row(sum + i * scratch_floats(a), a->width, sum);
    ms_cpu_emit(accumulator, 0, a->width, sum);
}

ms_status MS_CPU_KERNEL(layer_norm)(ms_device *d, const ms_layer_norm_args *a, ms_error *err) {
    MS_TRY(ms_cpu_reserve(d, 0, FORWARD_ROWS * ms_round_up(a->width, MS_LANES), err));
    ms_cpu_for(d, a->rows, row_cost(a), forward, a);
    return MS_OK;
}

ms_status MS_CPU_KERNEL(layer_norm_grad)(ms_device *d, const ms_layer_norm_args *a, ms_error *err) {
    enum { MOST_BANDS = 64, FEWEST_ROWS = 16 };
    bands b = {a, ms_cpu_parts(d, a->rows, row_cost(a)), NULL};
    if (d->reproducible)
        b.count = ms_lesser(ms_greater(a->rows / FEWEST_ROWS, 1), MOST_BANDS);
    MS_TRY(ms_cpu_reserve(d, (size_t)(b.count * scratch_floats(a)) * sizeof(float), 0, err));
    b.scratch = ms_cpu_shared(d);
    ms_cpu_for(d, b.count, ms_divide_up(a->rows, b.count) * row_cost(a) + 1, backward_bands, &b);
    join_bands(&b, GAIN_SUM, &a->dgain);
    join_bands(&b, BIAS_SUM, &a->dbias);
    return MS_OK;
}
