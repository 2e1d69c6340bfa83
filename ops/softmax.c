/* Softmax and its logarithm along one axis. When that axis is split, they become float32 reductions and maps. */
#include "ops/common.h"
#include "vm/passes/backward.h"

enum { PLAIN, LOG }; /* the variants */
enum { DY, Y };

static const ms_attr_def attrs[] = {{.name = "axis", .type = MS_ATTR_AXIS, .fallback.i = -1}, {0}};

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    int axis = 0;
    c->out[0] = *c->in[0];
    MS_TRY(ms_need_float(def->inputs[0].name, c->in[0], err));
    MS_TRY(ms_resolve_axis(c->attrs[0].i, c->in[0], &axis, err));
    return c->n_in > Y ? ms_need_desc("y", c->in[Y], c->in[DY], err) : MS_OK;
}

static void place(ms_rule *r) {
    ms_place_except(r, ms_op_axis(r->op));
}

static bool expand(ms_builder *b, const ms_op *op, ms_value *const *in, ms_value **out) {
    ms_value *x = ms_emit_cast(b, in[0], MS_F32);
    ms_value *shifted = ms_apply2(b, "sub", x, ms_emit_along(b, "reduce_max", x, ms_op_axis(op)));
    ms_value *powers = ms_apply(b, "exp", shifted), *total = ms_emit_along(b, "reduce_sum", powers, ms_op_axis(op));
    ms_value *y = op->def->variant == LOG ? ms_apply2(b, "sub", shifted, ms_apply(b, "log", total))
                                          : ms_apply2(b, "div", powers, total);
    out[0] = ms_emit_cast(b, y, in[0]->desc.dtype);
    return true;
}

static void grad(ms_grad *g) {
    const char *type = g->op->def->variant == LOG ? "log_softmax_grad" : "softmax_grad";
    g->din[0] = ms_emit_like(g->b, type, MS_IN(g->dout[0], g->out[0]), g->op);
}

static ms_softmax_args args_of(const ms_launch *c) {
    const ms_desc *x = &c->in[0].desc;
    int axis = ms_op_axis(c->op);
    return (ms_softmax_args){.outer = ms_span(x, 0, axis),
                             .count = x->dims[axis],
                             .inner = ms_span(x, axis + 1, x->ndim),
                             .log = c->op->def->variant == LOG,
                             .dtype = x->dtype};
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    ms_softmax_args args = args_of(c);
    args.x = c->in[0].data;
    args.y = c->out[0].data;
    return c->kernels->softmax(c->device, &args, err);
}

#define FORWARD                                                                                                        \
    .inputs = {{.name = "x"}}, .outputs = {{.name = "out"}}, .attrs = attrs, .infer = infer, .place = place,           \
    .expand = expand, .grad = grad, .launch = launch

const ms_op_def ms_op_softmax = {.name = "softmax", .variant = PLAIN, FORWARD};
const ms_op_def ms_op_log_softmax = {.name = "log_softmax", .variant = LOG, FORWARD};

static void place_grad(ms_rule *r) {
    place(r);
    r->linear = MS_BIT(DY);
}

/* y (dy - sum(dy y)), or for the logarithm dy - exp(y) sum(dy). */
static bool expand_grad(ms_builder *b, const ms_op *op, ms_value *const *in, ms_value **out) {
    ms_value *dy = ms_emit_cast(b, in[DY], MS_F32), *y = ms_emit_cast(b, in[Y], MS_F32);
    if (op->def->variant == LOG)
        y = ms_apply(b, "exp", y);
    else
        dy = ms_apply2(b, "mul", dy, y);
    ms_value *share = ms_apply2(b, "mul", y, ms_emit_along(b, "reduce_sum", dy, ms_op_axis(op)));
    out[0] = ms_emit_cast(b, ms_apply2(b, "sub", dy, share), in[DY]->desc.dtype);
    return true;
}

static void grad_grad(ms_grad *g) {
    ms_grad_as_composed(g, expand_grad);
}

static ms_status launch_grad(const ms_launch *c, ms_error *err) {
    ms_softmax_args args = args_of(c);
    args.dy = c->in[DY].data;
    args.y = c->in[Y].data;
    args.dx = c->out[0].data;
    return c->kernels->softmax_grad(c->device, &args, err);
}

#define GRADIENT                                                                                                       \
    .inputs = {[DY] = {.name = "dy"}, [Y] = {.name = "y"}}, .outputs = {{.name = "dx"}}, .attrs = attrs,               \
    .flags = MS_OP_INTERNAL, .infer = infer, .place = place_grad, .expand = expand_grad, .launch = launch_grad,        \
    .grad = grad_grad, .overwrites = MS_BIT(DY)

const ms_op_def ms_op_softmax_grad = {.name = "softmax_grad", .variant = PLAIN, GRADIENT};
const ms_op_def ms_op_log_softmax_grad = {.name = "log_softmax_grad", .variant = LOG, GRADIENT};
