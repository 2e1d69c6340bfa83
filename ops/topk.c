/* The k largest or smallest elements along an axis, in order, and their indices. Without k, all of them: a sort. */
#include "ops/common.h"
#include "vm/device/line_kernels.h"

enum { VALUES, INDICES };
enum { AXIS, K, LARGEST, SIZE = K };

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *x = c->in[0];
    int axis = 0;
    MS_TRY(ms_resolve_axis(c->attrs[AXIS].i, x, &axis, err));
    int64_t k = c->attrs[K].given ? c->attrs[K].i : x->dims[axis];
    if (k < 0 || k > x->dims[axis])
        return ms_fail(err, MS_ESHAPE, "k is %lld, but must be from 0 to the %lld elements along axis %d of shape %s",
                       (long long)k, (long long)x->dims[axis], axis + 1, ms_shape_str(x).text);
    c->out[VALUES] = *x;
    c->out[VALUES].dims[axis] = k;
    c->out[INDICES] = c->out[VALUES];
    c->out[INDICES].dtype = MS_I64;
    return MS_OK;
}

static void place(ms_rule *r) {
    ms_place_except(r, ms_op_axis(r->op));
}

static void grad(ms_grad *g) {
    const ms_attr *axis = &g->op->attrs[AXIS];
    const ms_desc *x = &g->in[0]->desc;
    g->din[0] = ms_emit(g->b, "topk_grad", MS_IN(g->dout[VALUES], g->out[INDICES]),
                        MS_ATTRS(*axis, MS_INT("size", x->dims[ms_axis_of(axis->i, x)])));
}

static ms_topk_args args_of(const ms_launch *c, const ms_desc *x, const ms_arg *indices) {
    int axis = ms_axis_of(c->attrs[AXIS].i, x);
    return (ms_topk_args){.outer = ms_span(x, 0, axis),
                          .count = x->dims[axis],
                          .inner = ms_span(x, axis + 1, x->ndim),
                          .k = indices->desc.dims[axis],
                          .dtype = x->dtype,
                          .indices = indices->data};
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    ms_topk_args args = args_of(c, &c->in[0].desc, &c->out[INDICES]);
    args.largest = c->attrs[LARGEST].i;
    args.x = c->in[0].data;
    args.values = c->out[VALUES].data;
    return c->kernels->topk(c->device, &args, err);
}

const ms_op_def ms_op_topk = {
    .name = "topk",
    .inputs = {{.name = "x"}},
    .outputs = {[VALUES] = {.name = "values"}, [INDICES] = {.name = "indices"}},
    .attrs = (const ms_attr_def[]){[AXIS] = {.name = "axis", .type = MS_ATTR_AXIS, .fallback.i = -1},
                                   [K] = {.name = "k", .type = MS_ATTR_INT},
                                   [LARGEST] = {.name = "largest", .type = MS_ATTR_BOOL, .fallback.i = 1},
                                   {0}},
    .flags = MS_OP_DISTINCT,
    .infer = infer,
    .place = place,
    .grad = grad,
    .launch = launch,
};

/* dx has `size` along the axis. */
static ms_status infer_grad(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    int axis = 0;
    MS_TRY(ms_resolve_axis(c->attrs[AXIS].i, c->in[VALUES], &axis, err));
    MS_TRY(ms_need_float("dvalues", c->in[VALUES], err));
    ms_desc indices = *c->in[VALUES];
    indices.dtype = MS_I64;
    MS_TRY(ms_need_desc("indices", c->in[INDICES], &indices, err));
    c->out[0] = *c->in[VALUES];
    c->out[0].dims[axis] = c->attrs[SIZE].i;
    return MS_OK;
}

static void place_grad(ms_rule *r) {
    ms_place_except(r, ms_op_axis(r->op));
    r->linear = MS_BIT(VALUES);
}

static void grad_grad(ms_grad *g) {
    g->din[VALUES] = ms_emit(g->b, "gather", MS_IN(g->dout[0], g->in[INDICES]), MS_ATTRS(g->op->attrs[AXIS]));
}

static ms_status launch_grad(const ms_launch *c, ms_error *err) {
    ms_topk_args args = args_of(c, &c->out[0].desc, &c->in[INDICES]);
    args.dvalues = c->in[VALUES].data;
    args.dx = c->out[0].data;
    return c->kernels->topk_grad(c->device, &args, err);
}

const ms_op_def ms_op_topk_grad = {
    .name = "topk_grad",
    .inputs = {[VALUES] = {.name = "dvalues"}, [INDICES] = {.name = "indices"}},
    .outputs = {{.name = "dx"}},
    .attrs = (const ms_attr_def[]){[AXIS] = {.name = "axis", .type = MS_ATTR_AXIS, .required = true},
                                   [SIZE] = {.name = "size", .type = MS_ATTR_INT, .required = true},
                                   {0}},
    .flags = MS_OP_INTERNAL,
    .infer = infer_grad,
    .place = place_grad,
    .grad = grad_grad,
    .launch = launch_grad,
};
