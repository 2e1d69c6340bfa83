/* out[i] = x[i - by] along an axis, with zeros where that lies outside. */
#include "kernels/formulas/formula.h"
#include "ops/common.h"

enum { AXIS, BY };

/* `by`, but no further than the axis is long. */
static int64_t distance(const ms_op *op, int64_t size) {
    return ms_within(op->attrs[BY].i, -size, size);
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    int axis = 0;
    c->out[0] = *c->in[0];
    return ms_resolve_axis(c->attrs[AXIS].i, c->in[0], &axis, err);
}

static void place(ms_rule *r) {
    if (r->op->attrs[BY].i == 0)
        ms_place_elementwise(r);
    else
        ms_place_except(r, ms_op_axis(r->op));
    r->linear = MS_BIT(0);
}

static bool stencil(const ms_op *op, int dim, ms_stencil *in) {
    int64_t by = distance(op, op->in[0]->desc.dims[dim]);
    in[0] = (ms_stencil){.window = 1, .stride = 1, .low = by, .spread = 1, .far = true};
    return dim == ms_op_axis(op) && by != 0;
}

static void grad(ms_grad *g) {
    int axis = ms_op_axis(g->op);
    int64_t by = distance(g->op, g->in[0]->desc.dims[axis]);
    g->din[0] = ms_emit(g->b, "shift", MS_IN(g->dout[0]), MS_ATTRS(MS_INT("axis", axis), MS_INT("by", -by)));
}

static ms_status clear(const ms_launch *c, int axis, int64_t first, int64_t end, ms_error *err) {
    ms_map_args zeros = ms_map_into(MS_FN_FILL, &c->out[0]);
    zeros.dims[axis] = end - first;
    zeros.out = ms_strided_from(&c->out[0], axis, first);
    return end > first ? c->kernels->map(c->device, &zeros, err) : MS_OK;
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_arg *x = &c->in[0], *out = &c->out[0];
    int axis = ms_op_axis(c->op);
    int64_t size = out->desc.dims[axis], by = distance(c->op, x->whole[axis]) + x->offset[axis] - out->offset[axis];
    int64_t first = ms_within(by, 0, size), end = ms_within(by + x->desc.dims[axis], 0, size);
    MS_TRY(clear(c, axis, 0, first, err));
    MS_TRY(clear(c, axis, end, size, err));
    if (first == end)
        return MS_OK;
    ms_desc moved = out->desc;
    moved.dims[axis] = end - first;
    return ms_copy_strided(c, &moved, ms_strided_from(out, axis, first), ms_strided_from(x, axis, first - by), err);
}

const ms_op_def ms_op_shift = {
    .name = "shift",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){[AXIS] = {.name = "axis", .type = MS_ATTR_AXIS, .required = true},
                                   [BY] = {.name = "by", .type = MS_ATTR_INT, .fallback.i = 1},
                                   {0}},
    .infer = infer,
    .place = place,
    .stencil = stencil,
    .grad = grad,
    .launch = launch,
};
