/* Taking tokens to their experts' rows, and back. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"
#include "vm/device/expert_kernels.h"

enum { AHEAD = 4 /* rows */, FETCHED = 256 /* elements */ };

/* Rows lie far apart, so the start of each is prefetched. The hardware prefetcher finds the rest. */
MS_FORMULA void fetch_row(const void *data, ms_dtype dtype, int64_t row, int64_t width) {
    if (data && row >= 0)
        ms_fetch_run(data, dtype, row * width, ms_lesser(width, FETCHED));
}

static bool names_an_expert(const ms_route_args *a, int64_t slot) {
    return a->choices[slot] >= 0 && a->choices[slot] < a->experts;
}

/* A few cycles for each slot, whose row then takes many thousands: one thread is enough. */
ms_status MS_CPU_KERNEL(route)(ms_device *d, const ms_route_args *a, ms_error *err) {
    (void)d, (void)err;
    int64_t *next = a->offsets + 1, used = 0; /* next[e] is a count, then the next free row, and so ends as e's end */
    memset(a->offsets, 0, (size_t)(a->experts + 1) * sizeof *a->offsets);
    for (int64_t slot = 0; slot < a->slots; slot++)
        if (names_an_expert(a, slot))
            next[a->choices[slot]]++;
        else if (a->choices[slot] != MS_NO_EXPERT)
            ms_cpu_raise(a->guard, a->choices[slot], a->experts);
    for (int64_t expert = 0; expert < a->experts; expert++) {
        int64_t count = next[expert];
        next[expert] = used;
        used += count;
    }
    for (int64_t slot = 0; slot < a->slots; slot++) {
        int64_t row = names_an_expert(a, slot) ? next[a->choices[slot]]++ : MS_NO_EXPERT;
        a->place[slot] = row;
        if (row != MS_NO_EXPERT)
            a->order[row] = slot;
    }
    for (int64_t row = used; row < a->slots; row++)
        a->order[row] = MS_NO_EXPERT;
    return MS_OK;
}

static void copy_rows(const void *context, ms_cpu_part part) {
    const ms_dispatch_args *a = context;
    size_t bytes = (size_t)a->width * ms_dtype_size(a->dtype);
    for (int64_t row = part.begin; row < part.end; row++) {
        char *to = (char *)a->y + (size_t)row * bytes;
        if (row + AHEAD < part.end && a->order[row + AHEAD] >= 0)
            fetch_row(a->x, a->dtype, a->order[row + AHEAD] / a->k, a->width);
        if (a->order[row] >= 0)
            memcpy(to, (const char *)a->x + (size_t)(a->order[row] / a->k) * bytes, bytes);
        else if (a->clear)
            memset(to, 0, bytes);
    }
}

ms_status MS_CPU_KERNEL(dispatch)(ms_device *d, const ms_dispatch_args *a, ms_error *err) {
    (void)err;
    if (a->width > 0)
        ms_cpu_for(d, a->rows, a->width / 4 + 20, copy_rows, a);
    return MS_OK;
}

static float weight_of(const ms_combine_args *a, int64_t slot) {
    return a->weights ? a->weights[slot] : 1;
}

static int64_t coming_row(const ms_combine_args *a, int64_t slot) {
    return slot + AHEAD < a->tokens * a->k ? a->place[slot + AHEAD] : MS_NO_EXPERT;
}

static void add_scaled_row(const float *x, float scale, int64_t count, float *sum) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        sum[i] += scale * x[i];
}

static void add_choices(const void *context, ms_cpu_part part) {
    const ms_combine_args *a = context;
    int64_t width = a->width;
    float *sum = part.scratch, *buffer = sum + width;
    for (int64_t token = part.begin; token < part.end; token++) {
        ms_fill_row(0, width, sum);
        for (int64_t slot = token * a->k; slot < (token + 1) * a->k; slot++) {
            fetch_row(a->x, a->dtype, coming_row(a, slot), width);
            if (a->place[slot] >= 0)
                add_scaled_row(ms_cpu_read(a->x, a->dtype, a->place[slot] * width, width, buffer), weight_of(a, slot),
                               width, sum);
        }
        ms_cpu_emit(&a->y, token * width, width, sum);
    }
}

ms_status MS_CPU_KERNEL(combine)(ms_device *d, const ms_combine_args *a, ms_error *err) {
    if (a->width == 0)
        return MS_OK;
    MS_TRY(ms_cpu_reserve(d, 0, 2 * a->width, err));
    ms_cpu_for(d, a->tokens, (a->k + 1) * a->width / 4 + 20, add_choices, a);
    return MS_OK;
}

static void spread_gradient(const void *context, ms_cpu_part part) {
    const ms_combine_args *a = context;
    int64_t width = a->width;
    float *buffer = part.scratch + width;
    for (int64_t token = part.begin; token < part.end; token++) {
        const float *dy = ms_cpu_read(a->dy, a->dtype, token * width, width, part.scratch);
        for (int64_t slot = token * a->k; slot < (token + 1) * a->k; slot++) {
            fetch_row(a->dweights ? a->x : NULL, a->dtype, coming_row(a, slot), width);
            fetch_row(a->dx, a->dtype, coming_row(a, slot), width);
            bool has_row = a->place[slot] >= 0 && width > 0;
            int64_t at = a->place[slot] * width;
            if (a->dweights)
                a->dweights[slot] = has_row ? ms_dot(dy, ms_cpu_read(a->x, a->dtype, at, width, buffer), width) : 0;
            if (a->dx && has_row) {
                float *dx = ms_cpu_target(a->dx, a->dtype, at, buffer);
                ms_scale_row(dy, weight_of(a, slot), width, dx);
                ms_cpu_write(a->dx, a->dtype, at, width, dx);
            }
        }
    }
}

static void clear_spare_rows(const void *context, ms_cpu_part part) {
    const ms_combine_args *a = context;
    size_t bytes = (size_t)a->width * ms_dtype_size(a->dtype);
    for (int64_t row = part.begin; row < part.end; row++)
        if (a->order[row] < 0)
            memset((char *)a->dx + (size_t)row * bytes, 0, bytes);
}

ms_status MS_CPU_KERNEL(combine_grad)(ms_device *d, const ms_combine_args *a, ms_error *err) {
    MS_TRY(ms_cpu_reserve(d, 0, 2 * a->width, err));
    ms_cpu_for(d, a->tokens, (a->k + 1) * a->width / 2 + 20, spread_gradient, a);
    if (a->clear && a->dx)
        ms_cpu_for(d, a->rows, 2, clear_spare_rows, a);
    return MS_OK;
}
