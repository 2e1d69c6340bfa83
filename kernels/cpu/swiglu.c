/* SwiGLU, a piece at a time. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"

enum { PIECE = 512, COST = 2 };

static void forward(const void *context, ms_cpu_part part) {
    const ms_swiglu_args *a = context;
    _Alignas(ms_vector) float buffers[2][PIECE];
    for (int64_t at = part.begin; at < part.end; at += PIECE) {
        int64_t count = ms_lesser(PIECE, part.end - at);
        const float *gate = ms_cpu_read(a->gate, a->dtype, at, count, buffers[0]);
        const float *up = ms_cpu_read(a->up, a->dtype, at, count, buffers[1]);
        float *y = ms_cpu_target(a->y, a->dtype, at, buffers[0]);
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            y[i] = ms_silu(gate[i]) * up[i];
        ms_cpu_write(a->y, a->dtype, at, count, y);
    }
}

static void backward(const void *context, ms_cpu_part part) {
    const ms_swiglu_args *a = context;
    _Alignas(ms_vector) float buffers[3][PIECE];
    for (int64_t at = part.begin; at < part.end; at += PIECE) {
        int64_t count = ms_lesser(PIECE, part.end - at);
        const float *gate = ms_cpu_read(a->gate, a->dtype, at, count, buffers[0]);
        const float *up = ms_cpu_read(a->up, a->dtype, at, count, buffers[1]);
        const float *dy = ms_cpu_read(a->dy, a->dtype, at, count, buffers[2]);
        float *dgate = ms_cpu_target(a->dgate, a->dtype, at, buffers[0]);
        float *dup = ms_cpu_target(a->dup, a->dtype, at, buffers[1]);
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            ms_swiglu_gradient(gate[i], up[i], dy[i], &dgate[i], &dup[i]);
        ms_cpu_write(a->dgate, a->dtype, at, count, dgate);
        ms_cpu_write(a->dup, a->dtype, at, count, dup);
    }
}

ms_status MS_CPU_KERNEL(swiglu)(ms_device *d, const ms_swiglu_args *a, ms_error *err) {
    (void)err;
    ms_cpu_for(d, a->count, COST, forward, a);
    return MS_OK;
}

ms_status MS_CPU_KERNEL(swiglu_grad)(ms_device *d, const ms_swiglu_args *a, ms_error *err) {
    (void)err;
    ms_cpu_for(d, a->count, COST, backward, a);
    return MS_OK;
}
