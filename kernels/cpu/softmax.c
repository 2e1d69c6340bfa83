/* Softmax and its logarithm, a line of `count` elements at a time. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"
#include "kernels/formulas/lines.h"

static const float *read_line(const ms_softmax_args *a, const void *data, int64_t start, float *buffer) {
    if (a->inner == 1)
        return ms_cpu_read(data, a->dtype, start, a->count, buffer);
    for (int64_t i = 0; i < a->count; i++)
        buffer[i] = ms_load_float(data, a->dtype, start + i * a->inner);
    return buffer;
}

static float *line_target(const ms_softmax_args *a, void *data, int64_t start, float *buffer) {
    return a->inner == 1 ? ms_cpu_target(data, a->dtype, start, buffer) : buffer;
}

static void write_line(const ms_softmax_args *a, void *data, int64_t start, const float *values) {
    if (a->inner == 1)
        ms_cpu_write(data, a->dtype, start, a->count, values);
    else
        for (int64_t i = 0; i < a->count; i++)
            ms_store_float(data, a->dtype, start + i * a->inner, values[i]);
}

static void forward(const void *context, ms_cpu_part part) {
    const ms_softmax_args *a = context;
    int64_t count = a->count;
    float *powers = part.scratch + count;
    for (int64_t line = part.begin; line < part.end; line++) {
        int64_t start = ms_line_start(line, count, a->inner);
        const float *x = read_line(a, a->x, start, part.scratch);
        float *y = line_target(a, a->y, start, powers), shift = ms_exp_shift(ms_largest(x, count));
        ms_exp_row(x, shift, count, powers);
        float sum = ms_sum(powers, count);
        if (a->log) {
            float log_sum = logf(sum);
#pragma omp simd
            for (int64_t i = 0; i < count; i++)
                y[i] = x[i] - shift - log_sum;
        } else {
            ms_scale_row(powers, 1 / sum, count, y);
        }
        write_line(a, a->y, start, y);
    }
}

static void backward(const void *context, ms_cpu_part part) {
    const ms_softmax_args *a = context;
    int64_t count = a->count;
    for (int64_t line = part.begin; line < part.end; line++) {
        int64_t start = ms_line_start(line, count, a->inner);
        const float *y = read_line(a, a->y, start, part.scratch + count),
                    *dy = read_line(a, a->dy, start, part.scratch);
        float *dx = line_target(a, a->dx, start, part.scratch);
        if (a->log) {
            float sum = ms_sum(dy, count);
#pragma omp simd
            for (int64_t i = 0; i < count; i++)
                dx[i] = dy[i] - ms_exp(y[i]) * sum;
        } else {
            float mean = ms_dot(dy, y, count);
#pragma omp simd
            for (int64_t i = 0; i < count; i++)
                dx[i] = y[i] * (dy[i] - mean);
        }
        write_line(a, a->dx, start, dx);
    }
}

static ms_status for_lines(ms_device *d, const ms_softmax_args *a, ms_cpu_body *body, ms_error *err) {
    if (a->outer * a->count * a->inner == 0)
        return MS_OK;
    MS_TRY(ms_cpu_reserve(d, 0, 2 * a->count, err));
    ms_cpu_for(d, a->outer * a->inner, 2 * a->count + 50, body, a);
    return MS_OK;
}

ms_status MS_CPU_KERNEL(softmax)(ms_device *d, const ms_softmax_args *a, ms_error *err) {
    return for_lines(d, a, forward, err);
}

ms_status MS_CPU_KERNEL(softmax_grad)(ms_device *d, const ms_softmax_args *a, ms_error *err) {
    return for_lines(d, a, backward, err);
}
