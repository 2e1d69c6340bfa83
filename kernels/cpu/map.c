/* Element-wise functions, alone or in a chain. The innermost dimension is taken a piece at a time: operands that are
 * not dense in the type of the arithmetic are gathered into buffers, so one vector loop for each function serves every
 * layout. A chain's piece stays in the first-level cache from one step to the next. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"
#include "kernels/formulas/map_layout.h"

#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed" /* the loops that call the C library stay scalar */
#endif

enum { PIECE = 512, MOST_ARRAYS = MS_CHAIN_INPUTS + MS_CHAIN_OUTPUTS };
enum { OUT, IN }; /* a map's arrays */

/* A run along the innermost dimension. */
typedef struct piece {
    int64_t index, count;         /* row-major, in the output */
    int64_t offsets[MOST_ARRAYS]; /* of its first element in each array */
    float *scratch;
} piece;

typedef void piece_function(const void *args, const piece *p);

typedef struct job {
    const void *args;
    piece_function *run;
    int ndim, count;
    const int64_t *dims;
    const ms_strided *arrays[MOST_ARRAYS];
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

/* Where to compute what `scatter` will then store. */
static float *target(const ms_strided *out, int64_t stride, int64_t offset, float *buffer) {
    return stride == 1 ? ms_cpu_target(out->data, out->dtype, offset, buffer) : buffer;
}

static void scatter(const ms_strided *out, int64_t stride, int64_t offset, int64_t count, const float *values) {
    if (stride == 1)
        ms_cpu_write(out->data, out->dtype, offset, count, values);
    else
        for (int64_t i = 0; i < count; i++)
            ms_store_float(out->data, out->dtype, offset + i * stride, values[i]);
}

MS_FORMULA void apply_as(ms_function fn, const float *const in[3], float a, float b, int64_t count, float *out) {
    const float *x = in[0], *y = in[1], *z = in[2];
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        out[i] = ms_apply_float(fn, x[i], y[i], z[i], a, b);
}

static void apply(ms_function fn, const float *const in[3], float a, float b, int64_t count, float *out) {
    switch (fn) {
#define CASE(name, operands)                                                                                           \
    case MS_FN_##name: apply_as(MS_FN_##name, in, a, b, count, out); break;
        MS_FUNCTIONS(CASE)
#undef CASE
    default: break;
    }
}

static void walk(const void *context, ms_cpu_part part) {
    const job *j = context;
    int last = j->ndim - 1;
    int64_t position[MS_MAX_DIMS] = {0}, rest = part.begin;
    for (int d = last; d >= 0; rest /= j->dims[d--])
        position[d] = rest % j->dims[d];
    piece p = {.scratch = part.scratch};
    for (p.index = part.begin; p.index < part.end; p.index += p.count) {
        p.count = ms_lesser(ms_lesser(PIECE, j->dims[last] - position[last]), part.end - p.index);
        for (int i = 0; i < j->count; i++) {
            p.offsets[i] = 0;
            for (int d = 0; d <= last; d++)
                p.offsets[i] += position[d] * j->arrays[i]->strides[d];
        }
        j->run(j->args, &p);
        position[last] += p.count;
        for (int d = last; d > 0 && position[d] == j->dims[d]; d--) {
            position[d] = 0;
            position[d - 1]++;
        }
    }
}

/* ---- One function ---- */

static void run_floats(const void *args, const piece *p) {
    const ms_map_args *a = args;
    _Alignas(ms_vector) float buffers[IN + 3][PIECE];
    int last = a->ndim - 1, operands = ms_operand_count(a->fn);
    const float *in[3] = {0};
    for (int i = 0; i < 3; i++)
        in[i] = i >= operands
                    ? in[0]
                    : gather(&a->in[i], a->in[i].strides[last], p->offsets[IN + i], p->count, buffers[IN + i]);
    float *out = target(&a->out, a->out.strides[last], p->offsets[OUT], buffers[OUT]);
    apply(a->fn, in, (float)a->a, (float)a->b, p->count, out);
    scatter(&a->out, a->out.strides[last], p->offsets[OUT], p->count, out);
}

static const int64_t *gather_integers(const ms_strided *x, int64_t stride, int64_t offset, int64_t count,
                                      int64_t *buffer) {
    if (stride == 1 && x->dtype == MS_I64)
        return (const int64_t *)x->data + offset;
    if (stride == 0) {
        int64_t value = ms_load_integer(x->data, x->dtype, offset);
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            buffer[i] = value;
    } else {
        for (int64_t i = 0; i < count; i++)
            buffer[i] = ms_load_integer(x->data, x->dtype, offset + i * stride);
    }
    return buffer;
}

MS_FORMULA void apply_integers_as(ms_function fn, const int64_t *const in[3], int64_t a, int64_t b, int64_t count,
                                  int64_t *out) {
    const int64_t *x = in[0], *y = in[1], *z = in[2];
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        out[i] = ms_apply_integer(fn, x[i], y[i], z[i], a, b);
}

static void apply_integers(ms_function fn, const int64_t *const in[3], int64_t a, int64_t b, int64_t count,
                           int64_t *out) {
    switch (fn) {
#define CASE(name, operands)                                                                                           \
    case MS_FN_##name: apply_integers_as(MS_FN_##name, in, a, b, count, out); break;
        MS_FUNCTIONS(CASE)
#undef CASE
    default: break;
    }
}

MS_FORMULA void scatter_integers_as(void *data, ms_dtype dtype, int64_t stride, int64_t offset, int64_t count,
                                    const int64_t *values) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        ms_store_integer(data, dtype, offset + i * stride, values[i]);
}

static void scatter_integers(const ms_strided *out, int64_t stride, int64_t offset, int64_t count,
                             const int64_t *values) {
    if (stride == 1 && out->dtype == MS_I64)
        scatter_integers_as(out->data, MS_I64, 1, offset, count, values);
    else if (stride == 1 && out->dtype == MS_F32)
        scatter_integers_as(out->data, MS_F32, 1, offset, count, values);
    else
        scatter_integers_as(out->data, out->dtype, stride, offset, count, values);
}

static void run_integers(const void *args, const piece *p) {
    const ms_map_args *a = args;
    _Alignas(ms_vector) int64_t buffers[IN + 3][PIECE];
    int last = a->ndim - 1, operands = ms_operand_count(a->fn);
    const int64_t *in[3] = {0};
    for (int i = 0; i < 3; i++)
        in[i] = i >= operands
                    ? in[0]
                    : gather_integers(&a->in[i], a->in[i].strides[last], p->offsets[IN + i], p->count, buffers[IN + i]);
    apply_integers(a->fn, in, ms_saturate_i64(a->a), ms_saturate_i64(a->b), p->count, buffers[OUT]);
    scatter_integers(&a->out, a->out.strides[last], p->offsets[OUT], p->count, buffers[OUT]);
}

static void run_generator(const void *args, const piece *p) {
    const ms_map_args *a = args;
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

static void run_copy(const void *args, const piece *p) {
    const ms_map_args *a = args;
    int64_t size = (int64_t)ms_dtype_size(a->out.dtype);
    memmove((char *)a->out.data + p->offsets[OUT] * size, (const char *)a->in[0].data + p->offsets[IN] * size,
            (size_t)(p->count * size));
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
    const ms_map_args m = ms_map_merged(a);
    const job j = {&m, choose(&m), m.ndim, IN + ms_operand_count(m.fn), m.dims, {&m.out, &m.in[0], &m.in[1], &m.in[2]}};
    ms_cpu_for(d, count, 1, walk, &j);
    return MS_OK;
}

/* ---- A chain ---- */

/* A register is where its array lies if that is dense fp32, and otherwise a piece of scratch. */
static void run_chain(const void *args, const piece *p) {
    const ms_chain_args *a = args;
    const ms_chain *chain = &a->chain;
    const float *registers[MS_CHAIN_INPUTS + MS_CHAIN_STEPS];
    int last = a->ndim - 1;
    for (int64_t i = 0; i < chain->inputs; i++)
        registers[i] =
            gather(&a->arrays[i], a->arrays[i].strides[last], p->offsets[i], p->count, p->scratch + i * PIECE);
    for (const ms_chain_step *s = chain->steps; s < chain->steps + chain->count; s++) {
        const float *const in[3] = {registers[s->from[0]], registers[s->from[1]], registers[s->from[2]]};
        int array = chain->inputs + s->output;
        float *result = p->scratch + (int64_t)s->to * PIECE;
        if (s->output >= 0)
            result = target(&a->arrays[array], a->arrays[array].strides[last], p->offsets[array], result);
        apply((ms_function)s->fn, in, s->a, s->b, p->count, result);
        if (s + 1 < chain->steps + chain->count)
            ms_cpu_round((ms_dtype)s->dtype, p->count, result);
        if (s->output >= 0)
            scatter(&a->arrays[array], a->arrays[array].strides[last], p->offsets[array], p->count, result);
        registers[s->to] = result;
    }
}

ms_status MS_CPU_KERNEL(chain)(ms_device *d, const ms_chain_args *a, ms_error *err) {
    int64_t count = ms_count_of(a->ndim, a->dims);
    if (count == 0)
        return MS_OK;
    const ms_chain_args m = ms_chain_merged(a);
    job j = {&m, run_chain, m.ndim, m.chain.inputs + m.chain.outputs, m.dims, {0}};
    for (int i = 0; i < j.count; i++)
        j.arrays[i] = &m.arrays[i];
    MS_TRY(ms_cpu_reserve(d, 0, (int64_t)m.chain.registers * PIECE, err));
    ms_cpu_for(d, count, 1 + m.chain.count / 4, walk, &j);
    return MS_OK;
}
