/* Dimension d of the result is dimension axes[d] of x. Without `axes`, the last two swap. */
#include "ops/common.h"

static int source_of(const ms_attr *axes, const ms_desc *x, int d) {
    if (axes->given)
        return ms_axis_of(axes->ints[d], x);
    return d < x->ndim - 2 ? d : 2 * x->ndim - 3 - d;
}

static ms_status check_permutation(const ms_attr *axes, const ms_desc *x, ms_error *err) {
    if (axes->count != x->ndim)
        return ms_fail(err, MS_ESHAPE, "x %s has %d axes, but %d are listed; list each one once", ms_shape_str(x).text,
                       x->ndim, axes->count);
    return ms_need_axes(axes, x, err);
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *x = c->in[0];
    const ms_attr *axes = &c->attrs[0];
    MS_TRY(axes->given ? check_permutation(axes, x, err) : ms_need_ndim("x", x, 2, "[..., rows, columns]", err));
    c->out[0] = *x;
    for (int d = 0; d < x->ndim; d++)
        c->out[0].dims[d] = x->dims[source_of(axes, x, d)];
    return MS_OK;
}

static void place(ms_rule *r) {
    const ms_desc *x = &r->op->in[0]->desc;
    ms_label_leading(r->in[0], x->ndim);
    for (int d = 0; d < x->ndim; d++)
        r->out[0][d] = r->in[0][source_of(&r->op->attrs[0], x, d)];
    r->linear = MS_BIT(0);
}

static void grad(ms_grad *g) {
    const ms_desc *x = &g->in[0]->desc;
    int64_t inverse[MS_MAX_DIMS] = {0};
    for (int d = 0; d < x->ndim; d++)
        inverse[source_of(&g->op->attrs[0], x, d)] = d;
    g->din[0] = ms_emit(g->b, "transpose", MS_IN(g->dout[0]), MS_ATTRS(MS_INTS("axes", inverse, x->ndim)));
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_arg *x = &c->in[0], *out = &c->out[0];
    ms_strided dense = ms_strided_of(x), from = dense;
    for (int d = 0; d < x->desc.ndim; d++)
        from.strides[d] = dense.strides[source_of(&c->attrs[0], &x->desc, d)];
    return ms_copy_strided(c, &out->desc, ms_strided_of(out), from, err);
}

const ms_op_def ms_op_transpose = {
    .name = "transpose",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){{.name = "axes", .type = MS_ATTR_AXES}, {0}},
    .infer = infer,
    .place = place,
    .grad = grad,
    .launch = launch,
};
