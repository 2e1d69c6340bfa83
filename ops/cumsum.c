/* Running sums along an axis, from its start or from its end. Each direction is the other's gradient. */
#include "ops/common.h"
#include "vm/device/line_kernels.h"

enum { AXIS, REVERSE };

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    int axis = 0;
    c->out[0] = *c->in[0];
    if (!ms_is_float(c->in[0]->dtype))
        c->out[0].dtype = MS_I64;
    return ms_resolve_axis(c->attrs[AXIS].i, c->in[0], &axis, err);
}

static void place(ms_rule *r) {
    ms_place_except(r, ms_op_axis(r->op));
    r->linear = MS_BIT(0);
}

static void grad(ms_grad *g) {
    const ms_attr *attrs = g->op->attrs;
    g->din[0] = ms_emit(g->b, "cumsum", MS_IN(g->dout[0]), MS_ATTRS(attrs[AXIS], MS_INT("reverse", !attrs[REVERSE].i)));
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_desc *x = &c->in[0].desc;
    int axis = ms_axis_of(c->attrs[AXIS].i, x);
    ms_cumsum_args args = {.outer = ms_span(x, 0, axis),
                           .count = x->dims[axis],
                           .inner = ms_span(x, axis + 1, x->ndim),
                           .reverse = c->attrs[REVERSE].i,
                           .dtype = x->dtype,
                           .x = c->in[0].data,
                           .y = c->out[0].data};
    return c->kernels->cumsum(c->device, &args, err);
}

const ms_op_def ms_op_cumsum = {
    .name = "cumsum",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){[AXIS] = {.name = "axis", .type = MS_ATTR_AXIS, .fallback.i = -1},
                                   [REVERSE] = {.name = "reverse", .type = MS_ATTR_BOOL},
                                   {0}},
    .infer = infer,
    .place = place,
    .grad = grad,
    .launch = launch,
};
