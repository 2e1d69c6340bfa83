/* Has the marked products of a per-rank program read fp8 copies of their operands. A value is cast once for all of its
 * readers: by the op that makes it if that one can, and before the microbatches if it is made before them. The step
 * begins by working out the scales, and ends by recording the maxima of all ranks. */
#include "vm/device/fp8_kernels.h"
#include "vm/passes/fp8.h"

#include <stdio.h>

enum { PLAIN, TRANSPOSED, COPIES };
enum { MOST_RESULTS = 2 }; /* that one op casts */

typedef struct cast {
    int tensor;
    bool is_made;
    ms_value *copies[COPIES];
    struct cast *next; /* of the same value, with another scale */
} cast;

typedef struct caster {
    ms_lowering *l;
    const ms_fp8_request *request;
    ms_op_list ops;
    cast **casts; /* by value id, for those that existed at the start */
    ms_value *history, *scales;
} caster;

static bool is_marked(const ms_op *op) {
    return ms_op_attr(op, "x_tensor") != NULL;
}

static bool is_gradient(const caster *c, int tensor) {
    return tensor < c->l->out->fp8.gradients;
}

static int64_t dtype_of(const caster *c, int tensor) {
    return is_gradient(c, tensor) ? c->request->gradient_dtype : MS_E4M3;
}

/* The cast that a marked op needs of operand 0 or 1. NULL once the builder has failed. */
static cast *cast_for(const caster *c, const ms_op *op, int operand) {
    int tensor = (int)ms_op_attr(op, operand ? "y_tensor" : "x_tensor")->i;
    cast **found = &c->casts[op->in[operand]->id];
    while (*found && (*found)->tensor != tensor)
        found = &(*found)->next;
    if (!*found && (*found = MS_BUILD_NEW(&c->l->b, cast, 1)))
        (*found)->tensor = tensor;
    return *found;
}

static void run_like(ms_builder *b, const ms_op *op) {
    b->source = op->source;
    b->phase = op->phase;
    b->segment = op->segment;
}

/* A short microbatch shortens the copies too if that needs no other padding. Otherwise they get more zeros. */
static void take_copies(cast *made, const ms_value *x, ms_value *const *copies) {
    int last = x->desc.ndim - 1, side = x->batch_dim == last;
    int64_t unit = x->batch_unit;
    for (int d = 0; d < last && !side; d++)
        unit *= d == x->batch_dim ? 1 : x->desc.dims[d];
    made->is_made = true;
    for (int copy = PLAIN; copy < COPIES; copy++) {
        made->copies[copy] = copies[copy];
        if (x->batch_dim >= 0 && unit % MS_FP8_MULTIPLE == 0) {
            copies[copy]->batch_dim = side ^ copy;
            copies[copy]->batch_unit = unit;
        }
    }
}

static void make_cast(const caster *c, const ms_op *reader, int operand) {
    cast *wanted = cast_for(c, reader, operand);
    if (!wanted || wanted->is_made)
        return;
    ms_value *x = reader->in[operand];
    const int64_t tensor = wanted->tensor, dtype = dtype_of(c, wanted->tensor);
    ms_value *first = ms_emit(&c->l->b, c->request->measures ? "fp8_measure" : "fp8_cast", MS_IN(x, c->scales),
                              MS_ATTRS(MS_INTS("tensors", &tensor, 1), MS_INTS("dtypes", &dtype, 1)));
    wanted->is_made = true;
    if (first)
        take_copies(wanted, x, first->producer->out);
}

/* For the loop, which begins at `at`. */
static void cast_ahead(const caster *c, int at) {
    for (; at < c->ops.count && c->ops.at[at]->phase == MS_EACH_MICROBATCH; at++) {
        const ms_op *op = c->ops.at[at];
        run_like(&c->l->b, &(ms_op){.source = op->source, .phase = MS_BEFORE});
        for (int i = 0; i < 2 && is_marked(op); i++)
            if (!op->in[i]->producer || op->in[i]->producer->phase == MS_BEFORE)
                make_cast(c, op, i);
    }
}

/* The op's `with_casts` form, if a result of it is to be cast and that form takes its inputs; else the op. */
static ms_op *with_casts(const caster *c, ms_op *op) {
    const ms_op_def *def = op->def->with_casts;
    if (!def || c->request->measures || ms_is_reproducible(c->l)) /* a cut or a recomputation would part the two */
        return op;
    int results = (ms_slot_count(def->outputs) - op->n_out) / COPIES, n_attrs = 2;
    int64_t tensors[MOST_RESULTS], dtypes[MOST_RESULTS];
    bool any = false;
    for (int i = 0; i < results; i++) {
        const cast *wanted = c->casts[op->out[i]->id];
        tensors[i] = wanted ? wanted->tensor : -1;
        dtypes[i] = wanted ? dtype_of(c, wanted->tensor) : MS_E4M3;
        any |= wanted != NULL;
    }
    ms_attr attrs[MS_MAX_ATTRS + 1] = {MS_INTS("tensors", tensors, results), MS_INTS("dtypes", dtypes, results)};
    for (int i = 0; i < ms_attr_count(op->def); i++)
        if (op->attrs[i].given)
            attrs[n_attrs++] = op->attrs[i];
    ms_value *in[MS_MAX_SLOTS];
    for (int i = 0; i < op->n_in; i++)
        in[i] = op->in[i];
    in[op->n_in] = c->scales;
    ms_op *fused = NULL;
    ms_error refusal;
    if (!any ||
        ms_make_op(c->l->b.program, def, in, op->n_in + 1, NULL, 0, attrs, &op->source, &fused, &refusal) != MS_OK)
        return op;
    fused->phase = op->phase;
    fused->segment = op->segment;
    for (int i = 0; i < op->n_out; i++) {
        ms_set_output(fused, i, op->out[i]);
        if (i < results && tensors[i] >= 0)
            take_copies(c->casts[op->out[i]->id], op->out[i], fused->out + op->n_out + (ptrdiff_t)COPIES * i);
    }
    return fused;
}

/* An fp8 product sums along the rows of both operands, so it reads whichever copy of each has that dimension last. */
static void multiply(const caster *c, const ms_op *op) {
    const cast *x = cast_for(c, op, 0), *y = cast_for(c, op, 1);
    ms_value *out = op->out[0];
    if (c->l->b.status != MS_OK)
        return;
    const int64_t tensors[] = {x->tensor, y->tensor};
    ms_value *made = ms_emit(&c->l->b, "fp8_matmul",
                             MS_IN(x->copies[ms_op_attr(op, "transpose_x")->i ? TRANSPOSED : PLAIN],
                                   y->copies[ms_op_attr(op, "transpose_y")->i ? PLAIN : TRANSPOSED], c->scales,
                                   op->n_in > 2 ? op->in[2] : NULL),
                             MS_ATTRS(MS_INTS("tensors", tensors, 2), MS_INTS("shape", out->desc.dims, out->desc.ndim),
                                      MS_INT("dtype", out->desc.dtype),
                                      MS_INT("fast", !is_gradient(c, x->tensor) && !is_gradient(c, y->tensor))));
    if (made)
        ms_set_output(made->producer, 0, out);
}

static void begin_step(caster *c) {
    ms_builder *b = &c->l->b;
    ms_fp8_tensors *tensors = &c->l->out->fp8;
    ms_var *var = NULL;
    char name[32]; /* a scope's variable keeps its shape, and another call of the model may have more layers */
    snprintf(name, sizeof name, "fp8.history.%d", tensors->count);
    b->status = ms_create_var(b->program, name, &MS_DESC(MS_F32, tensors->count, c->request->history + 1), true, NULL,
                              &var, b->err);
    if (b->status == MS_OK)
        b->status = ms_read_var(b->program, var, &c->history, b->err);
    if (b->status != MS_OK)
        return;
    tensors->history = var;
    ms_add_port(c->l, MS_PORT_LOAD, 0, var, c->history);
    run_like(b, &(ms_op){.phase = MS_BEFORE});
    c->scales = ms_emit(b, "fp8_scales", MS_IN(c->history),
                        MS_ATTRS(MS_INT("gradients", tensors->gradients), MS_INT("margin", c->request->margin),
                                 MS_INT("hybrid", c->request->gradient_dtype == MS_E5M2)));
}

/* The casts write their maxima into the scales, so an op with an effect has to come between them and a collective. */
static ms_value *join_maxima(const caster *c, ms_value *scales, int ring_id) {
    if (scales == c->scales)
        scales = ms_emit(&c->l->b, "fp8_maxima", MS_IN(scales), NULL);
    return ms_emit(&c->l->b, "all_reduce", MS_IN(scales),
                   MS_ATTRS(MS_INT("ring_id", ring_id), MS_STRING("reduce_type", "max")));
}

static void end_step(const caster *c) {
    ms_lowering *l = c->l;
    ms_value *scales = c->scales;
    run_like(&l->b, &(ms_op){.source.role = MS_OPTIMIZE, .phase = l->microbatched ? MS_AFTER : MS_BEFORE});
    for (int axis = 0; axis < l->mesh->count; axis++)
        if (l->mesh->axes[axis].size > 1 && !ms_only_stores(l, axis))
            scales = join_maxima(c, scales, l->mesh->axes[axis].ring_id);
    if (l->layout->pipeline)
        scales = join_maxima(c, scales, MS_RING_PP);
    ms_emit(&l->b, "fp8_record", MS_IN(c->history, scales), MS_ATTRS(MS_INT("gradients", l->out->fp8.gradients)));
}

void ms_pass_cast_linears(ms_lowering *l, const ms_fp8_request *request) {
    caster c = {.l = l, .request = request, .casts = MS_BUILD_NEW(&l->b, cast *, l->b.program->n_values)};
    if (!c.casts || !l->out->fp8.count)
        return;
    c.ops = ms_take_ops(l->b.program);
    for (int at = 0; at < c.ops.count; at++)
        for (int i = 0; i < 2 && is_marked(c.ops.at[at]); i++)
            cast_for(&c, c.ops.at[at], i);
    if (l->b.status == MS_OK)
        begin_step(&c);
    for (int at = 0; at < c.ops.count && l->b.status == MS_OK; at++) {
        ms_op *op = c.ops.at[at];
        if (at == 0 || c.ops.at[at - 1]->phase != op->phase)
            cast_ahead(&c, at);
        run_like(&l->b, op);
        for (int i = 0; i < 2 && is_marked(op); i++)
            make_cast(&c, op, i);
        if (is_marked(op) && !request->measures)
            multiply(&c, op);
        else
            ms_push_op(&l->b, with_casts(&c, op));
    }
    end_step(&c);
}
