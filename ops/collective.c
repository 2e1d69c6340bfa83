/* The collectives that keep a tensor's shape. Gradients are per rank: each op's is its transpose. */
#include "ops/collective.h"

#include <inttypes.h>

ms_status ms_ring_of(ms_context *ctx, const ms_attr *attrs, ms_group **out, ms_error *err) {
    int64_t id = attrs[MS_RING_ATTR].i;
    if (!ctx || id != (int)id)
        return ms_fail(err, MS_EINVAL, "there is no ring %" PRId64, id);
    return ms_find_group(ctx, (int)id, out, err);
}

ms_status ms_run_collective(const ms_launch *c, const ms_collective *call, ms_error *err) {
    ms_group *group = NULL;
    MS_TRY(ms_ring_of(c->context, c->attrs, &group, err));
    if (call->peer < 0 || call->peer >= group->size)
        return ms_fail(err, MS_EINVAL, "ring %d has no rank %d", group->id, call->peer);
    ms_comm *comm = c->device->is_host ? group->host : group->device;
    if (c->started) {
        c->started->comm = comm;
        return ms_comm_start(comm, call, &c->started->ticket, err);
    }
    MS_TRY(ms_comm_run(comm, call, err));
    return c->op->def->finish ? c->op->def->finish(c, err) : MS_OK;
}

static ms_status finish_in_place(const ms_launch *c, ms_error *err) {
    (void)c, (void)err;
    return MS_OK;
}

/* A ring that a startup program will make is checked when the op runs. */
static ms_status check_member(const ms_infer *c, const ms_attr *member, bool may_be_self, ms_error *err) {
    ms_group *group = NULL;
    if (ms_ring_of(c->context, c->attrs, &group, err) != MS_OK)
        return MS_OK;
    if (member->i < 0 || member->i >= group->size)
        return ms_fail(err, MS_EINVAL, "%s = %" PRId64 ", but the ranks of ring %d are 0 to %d", member->name,
                       member->i, group->id, group->size - 1);
    if (member->i == group->rank && !may_be_self)
        return ms_fail(err, MS_EINVAL, "%s = %" PRId64 " is this rank, which would wait for itself", member->name,
                       member->i);
    return MS_OK;
}

static ms_collective call_on(ms_collective_kind kind, const ms_launch *c) {
    const ms_desc *desc = c->n_in ? &c->in[0].desc : &c->out[0].desc;
    return (ms_collective){.kind = kind,
                           .dtype = desc->dtype,
                           .count = ms_numel(desc),
                           .in = c->n_in ? c->in[0].data : NULL,
                           .out = c->n_out ? c->out[0].data : NULL};
}

/* all_reduce. The reductions have Paddle's numbers. */

enum { REDUCE_TYPE = 1, MEAN = 4 };

static ms_status infer_all_reduce(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    ms_dtype dtype = c->in[0]->dtype;
    if (c->attrs[REDUCE_TYPE].i == MEAN && !ms_is_float(dtype))
        return ms_fail(err, MS_EDTYPE, "a mean needs floats, not %s; cast x", ms_dtype_name(dtype));
    if (c->attrs[REDUCE_TYPE].i == MS_SUM && dtype == MS_BOOL)
        return ms_fail(err, MS_EDTYPE, "a sum needs numbers, not bool; cast x, or use max for 'any' and min for 'all'");
    c->out[0] = *c->in[0];
    return MS_OK;
}

/* Every rank's result depends on this rank's x, so the gradients of all the results are summed first. */
static void grad_all_reduce(ms_grad *g) {
    ms_builder *b = g->b;
    int64_t how = g->op->attrs[REDUCE_TYPE].i;
    const ms_attr *sum = MS_ATTRS(g->op->attrs[MS_RING_ATTR]);
    if (how == MS_SUM || how == MEAN) {
        g->din[0] = ms_emit_like(b, "all_reduce", MS_IN(g->dout[0]), g->op);
        return;
    }
    ms_value *dy = ms_emit(b, "all_reduce", MS_IN(g->dout[0]), sum), *x = g->in[0];
    if (how == MS_PRODUCT) { /* the product of the others: of the non-zero ones, or 0 if another is zero */
        ms_value *zero = ms_emit_cast(b, ms_apply2(b, "eq", x, ms_emit_scalar(b, x->desc.dtype, 0)), x->desc.dtype);
        ms_value *factor = ms_apply2(b, "add", x, zero);
        ms_value *others = ms_apply2(b, "div", ms_emit_like(b, "all_reduce", MS_IN(factor), g->op), factor);
        ms_value *alone = ms_apply2(b, "eq", ms_emit(b, "all_reduce", MS_IN(zero), sum), zero);
        g->din[0] = ms_apply2(b, "mul", ms_apply2(b, "mul", dy, others), alone);
    } else { /* ties share it */
        ms_value *wins = ms_emit_cast(b, ms_apply2(b, "eq", x, g->out[0]), MS_F32);
        ms_value *share = ms_apply2(b, "div", wins, ms_emit(b, "all_reduce", MS_IN(wins), sum));
        g->din[0] = ms_apply2(b, "mul", dy, share);
    }
}

/* The sum of float16 numbers may overflow where their mean does not, so it is taken in fp32. */
static size_t workspace_all_reduce(const ms_op *op) {
    const ms_desc *x = &op->in[0]->desc;
    return op->attrs[REDUCE_TYPE].i == MEAN && x->dtype == MS_F16 ? (size_t)ms_numel(x) * sizeof(float) : 0;
}

static ms_collective all_reduce_call(const ms_launch *c) {
    bool mean = c->attrs[REDUCE_TYPE].i == MEAN;
    ms_collective call = call_on(MS_ALL_REDUCE, c);
    call.reduction = mean ? MS_SUM : (ms_reduction)c->attrs[REDUCE_TYPE].i;
    if (mean && call.dtype == MS_F16) {
        call.dtype = MS_F32;
        call.in = call.out = c->workspace;
    }
    return call;
}

static ms_status launch_all_reduce(const ms_launch *c, ms_error *err) {
    const ms_collective call = all_reduce_call(c);
    if (call.dtype != c->in[0].desc.dtype) {
        const ms_map_args widen = {
            MS_FN_COPY, 1, {call.count}, {call.out, MS_F32, {1}}, .in = {{c->in[0].data, MS_F16, {1}}}};
        MS_TRY(c->kernels->map(c->device, &widen, err));
    }
    return ms_run_collective(c, &call, err);
}

static ms_status finish_all_reduce(const ms_launch *c, ms_error *err) {
    if (c->attrs[REDUCE_TYPE].i != MEAN)
        return MS_OK;
    ms_group *group = NULL;
    MS_TRY(ms_ring_of(c->context, c->attrs, &group, err));
    const ms_collective call = all_reduce_call(c);
    const ms_strided sum = {call.out, call.dtype, {1}}, out = {c->out[0].data, c->out[0].desc.dtype, {1}};
    const ms_map_args divide = {MS_FN_AFFINE, 1, {call.count}, out, {sum}, 1.0 / group->size, 0};
    return c->kernels->map(c->device, &divide, err);
}

const ms_op_def ms_op_all_reduce = {
    .name = "all_reduce",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){MS_RING_ID,
                                   {.name = "reduce_type",
                                    .type = MS_ATTR_CHOICE,
                                    .choices = (const char *const[]){"sum", "max", "min", "product", "mean", NULL}},
                                   {0}},
    .flags = MS_OP_COMMUNICATES,
    .infer = infer_all_reduce,
    .grad = grad_all_reduce,
    .workspace = workspace_all_reduce,
    .launch = launch_all_reduce,
    .finish = finish_all_reduce,
    .overwrites = MS_BIT(0),
};

/* broadcast */

enum { ROOT = 1 };

static ms_status infer_broadcast(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    c->out[0] = *c->in[0];
    return check_member(c, &c->attrs[ROOT], true, err);
}

static void grad_broadcast(ms_grad *g) {
    ms_builder *b = g->b;
    ms_group *group = NULL;
    ms_value *sum = ms_emit(b, "all_reduce", MS_IN(g->dout[0]), MS_ATTRS(g->op->attrs[MS_RING_ATTR]));
    if (b->status == MS_OK)
        b->status = ms_ring_of(b->program->context, g->op->attrs, &group, b->err);
    if (b->status == MS_OK)
        g->din[0] = ms_emit(b, "keep_first", MS_IN(sum), MS_ATTRS(MS_INT("rank", group->rank - g->op->attrs[ROOT].i)));
}

static ms_status launch_broadcast(const ms_launch *c, ms_error *err) {
    ms_collective call = call_on(MS_BROADCAST, c);
    call.peer = (int)c->attrs[ROOT].i;
    return ms_run_collective(c, &call, err);
}

const ms_op_def ms_op_broadcast = {
    .name = "broadcast",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){MS_RING_ID, {.name = "root", .type = MS_ATTR_INT}, {0}},
    .flags = MS_OP_COMMUNICATES,
    .infer = infer_broadcast,
    .grad = grad_broadcast,
    .launch = launch_broadcast,
    .finish = finish_in_place,
    .overwrites = MS_BIT(0),
};

/* send and recv. Neither end can see whether the other needs a gradient, so it travels back only if both ask. */

enum { PEER = 1, GRADIENT, SHAPE, DTYPE };

static ms_status infer_send(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    if (c->attrs[GRADIENT].i && !ms_is_float(c->in[0]->dtype))
        return ms_fail(err, MS_EDTYPE, "%s has no gradient", ms_dtype_name(c->in[0]->dtype));
    return check_member(c, &c->attrs[PEER], false, err);
}

static ms_status infer_recv(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_attr *shape = &c->attrs[SHAPE];
    ms_desc *out = &c->out[0];
    *out = c->declared[0] ? *c->declared[0] : (ms_desc){.dtype = MS_F32, .ndim = -1};
    if (c->attrs[DTYPE].given)
        out->dtype = (ms_dtype)c->attrs[DTYPE].i;
    if (shape->given)
        MS_TRY(ms_read_shape(shape, out, err));
    if (out->ndim < 0)
        return ms_fail(err, MS_ESHAPE, "it needs a shape, as an attribute or on its output variable");
    return check_member(c, &c->attrs[PEER], false, err);
}

static void grad_send(ms_grad *g) {
    const ms_desc *x = &g->in[0]->desc;
    g->din[0] = ms_emit(g->b, "recv", MS_NO_INPUTS,
                        MS_ATTRS(g->op->attrs[MS_RING_ATTR], g->op->attrs[PEER], MS_INTS("shape", x->dims, x->ndim),
                                 MS_INT("dtype", x->dtype)));
}

static void grad_recv(ms_grad *g) {
    ms_value *dy = g->dout[0] ? g->dout[0] : ms_emit_fill(g->b, &g->out[0]->desc, 0);
    ms_emit(g->b, "send", MS_IN(dy), MS_ATTRS(g->op->attrs[MS_RING_ATTR], g->op->attrs[PEER]));
}

static ms_status launch_transfer(const ms_launch *c, ms_error *err) {
    ms_collective call = call_on(c->n_in ? MS_SEND : MS_RECV, c);
    call.peer = (int)c->attrs[PEER].i;
    return ms_run_collective(c, &call, err);
}

#define TRANSFER_ATTRS                                                                                                 \
    MS_RING_ID, {.name = "peer", .type = MS_ATTR_INT, .required = true}, {                                             \
        .name = "gradient", .type = MS_ATTR_BOOL                                                                       \
    }

const ms_op_def ms_op_send = {
    .name = "send",
    .inputs = {{.name = "x"}},
    .attrs = (const ms_attr_def[]){TRANSFER_ATTRS, {0}},
    .flags = MS_OP_COMMUNICATES,
    .infer = infer_send,
    .grad = grad_send,
    .launch = launch_transfer,
};

const ms_op_def ms_op_recv = {
    .name = "recv",
    .outputs = {{.name = "out"}},
    .attrs =
        (const ms_attr_def[]){
            TRANSFER_ATTRS, {.name = "shape", .type = MS_ATTR_INTS}, {.name = "dtype", .type = MS_ATTR_DTYPE}, {0}},
    .flags = MS_OP_COMMUNICATES,
    .infer = infer_recv,
    .grad = grad_recv,
    .launch = launch_transfer,
};

/* barrier */

static ms_status infer_barrier(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def, (void)c, (void)err;
    return MS_OK;
}

static ms_status launch_barrier(const ms_launch *c, ms_error *err) {
    return ms_run_collective(c, &(ms_collective){.kind = MS_BARRIER}, err);
}

const ms_op_def ms_op_barrier = {
    .name = "barrier",
    .attrs = (const ms_attr_def[]){MS_RING_ID, {0}},
    .flags = MS_OP_COMMUNICATES,
    .infer = infer_barrier,
    .launch = launch_barrier,
};
