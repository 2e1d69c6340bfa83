/* Element-wise functions. The innermost dimension is taken a piece at a time: operands that are not dense in the type
 * of the arithmetic are gathered into buffers, so one vector loop for each function serves every layout. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"
#include "kernels/formulas/map_layout.h"

#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed" /* the loops that call the C library stay scalar */
#endif

enum { PIECE = 512, OUT = 3, ARRAYS = 4 };

/* A run along the innermost dimension. */
typedef struct piece {
    int64_t index, count;    /* row-major, in the output */
    int64_t offsets[ARRAYS]; /* of its first element in each operand, then in the output */
} piece;

typedef void piece_function(const ms_map_args *a, const piece *p);

typedef struct job {
    ms_map_args args;
    piece_function *run;
} job;

static const float *gather(const ms_strided *x, int64_t stride, int64_t offset, int64_t count, float *buffer) {
    if (stride == 1)
        return ms_cpu_read(x->data, x->dtype, offset, count, buffer);
    if (stride == 0)
        ms_fill_row(ms_load_float(x->data, x->dtype, offset), count, buffer);
    else
        for (int64_t i = 0; i < count; i++)
            buffer[i] = ms_load_float(x->data, x->dtype, offset + i * stride);
    return buffer;
}

MS_FORMULA void apply(ms_function fn, const float *const in[3], float a, float b, int64_t count, float *out) {
    const float *x = in[0], *y = in[1], *z = in[2];
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        out[i] = ms_apply_float(fn, x[i], y[i], z[i], a, b);
}

static void run_floats(const ms_map_args *a, const piece *p) {
    _Alignas(ms_vector) float buffers[ARRAYS][PIECE];
    int last = a->ndim - 1, operands = ms_operand_count(a->fn);
    const float *in[3] = {gather(&a->in[0], a->in[0].strides[last], p->offsets[0], p->count, buffers[0])};
    for (int i = 1; i < 3; i++)
        in[i] = i < operands ? gather(&a->in[i], a->in[i].strides[last], p->offsets[i], p->count, buffers[i]) : in[0];
    int64_t stride = a->out.strides[last], offset = p->offsets[OUT];
    float *out = stride == 1 ? ms_cpu_target(a->out.data, a->out.dtype, offset, buffers[OUT]) : buffers[OUT];
    switch (a->fn) {
#define CASE(name, operands)                                                                                           \
    case MS_FN_##name: apply(MS_FN_##name, in, (float)a->a, (float)a->b, p->count, out); break;
        MS_FUNCTIONS(CASE)
#undef CASE
    default: return;
    }
    if (stride == 1)
        ms_cpu_write(a->out.data, a->out.dtype, offset, p->count, out);
    else
        for (int64_t i = 0; i < p->count; i++)
            ms_store_float(a->out.data, a->out.dtype, offset + i * stride, out[i]);
}

static void run_integers(const ms_map_args *a, const piece *p) {
    int last = a->ndim - 1, operands = ms_operand_count(a->fn);
    int64_t first = ms_saturate_i64(a->a), second = ms_saturate_i64(a->b), in[3] = {0};
    for (int64_t i = 0; i < p->count; i++) {
        for (int j = 0; j < operands; j++)
            in[j] = ms_load_integer(a->in[j].data, a->in[j].dtype, p->offsets[j] + i * a->in[j].strides[last]);
        ms_store_integer(a->out.data, a->out.dtype, p->offsets[OUT] + i * a->out.strides[last],
                         ms_apply_integer(a->fn, in[0], in[1], in[2], first, second));
    }
}

static void run_generator(const ms_map_args *a, const piece *p) {
    int64_t stride = a->out.strides[a->ndim - 1], offset = p->offsets[OUT];
    if (a->fn == MS_FN_FILL && stride == 1 && ms_is_float(a->out.dtype)) {
        float buffer[PIECE], *out = ms_cpu_target(a->out.data, a->out.dtype, offset, buffer);
        ms_fill_row((float)a->a, p->count, out);
        ms_cpu_write(a->out.data, a->out.dtype, offset, p->count, out);
        return;
    }
    for (int64_t i = 0; i < p->count; i++)
        ms_store_double(a->out.data, a->out.dtype, offset + i * stride, ms_generate(a->fn, p->index + i, a->a, a->b));
}

static void run_copy(const ms_map_args *a, const piece *p) {
    int64_t size = (int64_t)ms_dtype_size(a->out.dtype);
    memmove((char *)a->out.data + p->offsets[OUT] * size, (const char *)a->in[0].data + p->offsets[0] * size,
            (size_t)(p->count * size));
}

static void walk(const void *context, ms_cpu_part part) {
    const job *j = context;
    const ms_map_args *a = &j->args;
    const ms_strided *arrays[ARRAYS] = {&a->in[0], &a->in[1], &a->in[2], &a->out};
    int last = a->ndim - 1, operands = ms_operand_count(a->fn);
    int64_t position[MS_MAX_DIMS] = {0}, rest = part.begin;
    for (int d = last; d >= 0; rest /= a->dims[d--])
        position[d] = rest % a->dims[d];
    for (int64_t index = part.begin; index < part.end;) {
        piece p = {index, ms_lesser(ms_lesser(PIECE, a->dims[last] - position[last]), part.end - index), {0}};
        for (int i = 0; i < ARRAYS; i++)
            for (int d = 0; d <= last && (i < operands || i == OUT); d++)
                p.offsets[i] += position[d] * arrays[i]->strides[d];
        j->run(a, &p);
        index += p.count;
        position[last] += p.count;
        for (int d = last; d > 0 && position[d] == a->dims[d]; d--) {
            position[d] = 0;
            position[d - 1]++;
        }
    }
}

static piece_function *choose(const ms_map_args *a) {
    int last = a->ndim - 1;
    if (ms_operand_count(a->fn) == 0)
        return run_generator;
    if (a->fn == MS_FN_COPY && a->in[0].dtype == a->out.dtype && a->in[0].strides[last] == 1 &&
        a->out.strides[last] == 1)
        return run_copy;
    return ms_map_is_integer(a) ? run_integers : run_floats;
}

ms_status MS_CPU_KERNEL(map)(ms_device *d, const ms_map_args *a, ms_error *err) {
    (void)err;
    int64_t count = ms_map_count(a);
    if (count == 0)
        return MS_OK;
    job j = {.args = ms_map_merged(a)};
    j.run = choose(&j.args);
    ms_cpu_for(d, count, 1, walk, &j);
    return MS_OK;
}
