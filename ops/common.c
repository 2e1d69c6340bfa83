#include "ops/common.h"

#include "vm/graph/edit.h"

#include <math.h>
#include <string.h>

ms_status ms_need_float(const char *slot, const ms_desc *x, ms_error *err) {
    if (!ms_is_float(x->dtype))
        return ms_fail(err, MS_EDTYPE, "%s must hold floats, but is %s; cast it to float32", slot, ms_desc_str(x).text);
    return MS_OK;
}

ms_status ms_need_ids(const char *slot, const ms_desc *x, ms_error *err) {
    if (!ms_is_integer(x->dtype))
        return ms_fail(err, MS_EDTYPE, "%s must hold integers, but is %s; make it with dtype int64, or cast it", slot,
                       ms_desc_str(x).text);
    return MS_OK;
}

ms_status ms_need_ndim(const char *slot, const ms_desc *x, int least, const char *form, ms_error *err) {
    if (x->ndim < least)
        return ms_fail(err, MS_ESHAPE, "%s must have shape %s, but has %s; reshape it", slot, form,
                       ms_shape_str(x).text);
    return MS_OK;
}

ms_status ms_need_dtype_of(const char *slot, const ms_desc *x, const char *other, const ms_desc *y, ms_error *err) {
    if (x->dtype != y->dtype)
        return ms_fail(err, MS_EDTYPE, "%s is %s but %s is %s; cast one to the other's dtype", other,
                       ms_desc_str(y).text, slot, ms_desc_str(x).text);
    return MS_OK;
}

ms_status ms_need_desc(const char *slot, const ms_desc *x, const ms_desc *expected, ms_error *err) {
    if (!ms_same_desc(x, expected))
        return ms_fail(err, x->dtype == expected->dtype ? MS_ESHAPE : MS_EDTYPE, "%s must be %s, but is %s", slot,
                       ms_desc_str(expected).text, ms_desc_str(x).text);
    return MS_OK;
}

ms_status ms_need_axes(const ms_attr *axes, const ms_desc *x, ms_error *err) {
    int axis = 0;
    unsigned seen = 0;
    for (int i = 0; i < axes->count; i++) {
        MS_TRY(ms_resolve_axis(axes->ints[i], x, &axis, err));
        if (seen & MS_BIT(axis))
            return ms_fail(err, MS_EINVAL, "axis %d of shape %s is listed twice", axis + 1, ms_shape_str(x).text);
        seen |= MS_BIT(axis);
    }
    return MS_OK;
}

ms_status ms_need_rate(const ms_attr *rate, ms_error *err) {
    if (!(rate->f >= 0 && (float)rate->f < 1))
        return ms_fail(err, MS_EINVAL, "%s = %g is a dropout probability, so it must be at least 0 and below 1",
                       rate->name, rate->f);
    return MS_OK;
}

ms_status ms_read_shape(const ms_attr *shape, ms_desc *out, ms_error *err) {
    if (shape->count > MS_MAX_DIMS)
        return ms_fail(err, MS_ESHAPE, "%s has %d dimensions, and the limit is %d", shape->name, shape->count,
                       MS_MAX_DIMS);
    out->ndim = shape->count;
    for (int d = 0; d < MS_MAX_DIMS; d++)
        out->dims[d] = d < shape->count ? shape->ints[d] : 0;
    return MS_OK;
}

ms_status ms_infer_same(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def, (void)err;
    c->out[0] = *c->in[0];
    return MS_OK;
}

ms_status ms_infer_never(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def, (void)c;
    return ms_fail(err, MS_EINVAL, "this op is internal to the compiler, and cannot be called directly");
}

static int kind_of(ms_dtype dtype) {
    return ms_is_float(dtype) ? 2 : ms_is_integer(dtype);
}

ms_dtype ms_promote(const ms_desc *x, const ms_desc *y) {
    if (kind_of(x->dtype) != kind_of(y->dtype))
        return kind_of(x->dtype) > kind_of(y->dtype) ? x->dtype : y->dtype;
    if (x->dtype == y->dtype || (x->ndim == 0) != (y->ndim == 0))
        return x->ndim ? x->dtype : y->dtype;
    return ms_is_float(x->dtype) ? MS_F32 : MS_I64;
}

void ms_label_leading(ms_labels labels, int count) {
    for (int d = 0; d < count; d++)
        labels[d] = (int8_t)(d + 1);
}

void ms_place_leading(ms_rule *r, int count) {
    for (int i = 0; i < r->op->n_in; i++)
        ms_label_leading(r->in[i], count);
    for (int i = 0; i < r->op->n_out; i++)
        ms_label_leading(r->out[i], count);
}

void ms_place_except(ms_rule *r, int axis) {
    const ms_desc *out = &r->op->out[0]->desc;
    ms_place_leading(r, out->ndim);
    for (int i = 0; i < r->op->n_in; i++)
        r->in[i][ms_axis_of(axis, out)] = 0;
    for (int i = 0; i < r->op->n_out; i++)
        r->out[i][ms_axis_of(axis, out)] = 0;
}

void ms_place_elementwise(ms_rule *r) {
    const ms_desc *out = &r->op->out[0]->desc;
    ms_label_leading(r->out[0], out->ndim);
    for (int i = 0; i < r->op->n_in; i++) {
        const ms_desc *x = &r->op->in[i]->desc;
        for (int d = 0, at = out->ndim - x->ndim; d < x->ndim; d++, at++)
            if (x->dims[d] == out->dims[at])
                r->in[i][d] = r->out[0][at];
    }
}

void ms_place_linear(ms_rule *r) {
    ms_place_elementwise(r);
    r->linear = MS_BIT(0);
}

static const ms_value *behind_views(const ms_value *x) {
    while (x->producer && (x->producer->def->flags & MS_OP_VIEW))
        x = x->producer->in[0];
    return x;
}

/* Whether x is one repeated number, whose size is at least `least` and is finite in its dtype. */
static bool is_number_from(const ms_value *x, double least) {
    if (!ms_op_is(x->producer, "fill_constant"))
        return false;
    double size = fabs(ms_op_attr(x->producer, "value")->f);
    return size >= least && size <= (x->desc.dtype == MS_F16 ? 0x1p15 : 0x1p127);
}

void ms_mark_product(ms_rule *r, int input, int factor) {
    const ms_value *x = behind_views(r->op->in[factor]);
    bool is_weight = !x->producer && x->var && x->var->parameter; /* one that is not finite is no model at all */
    r->linear |= MS_BIT(input);
    if (ms_is_float(x->desc.dtype) && !is_weight && !is_number_from(x, 0))
        r->singular |= MS_BIT(input);
}

void ms_mark_quotient(ms_rule *r, int input, int divisor) {
    r->linear |= MS_BIT(input);
    if (!is_number_from(behind_views(r->op->in[divisor]), 1))
        r->singular |= MS_BIT(input);
}

ms_value *ms_apply(ms_builder *b, const char *type, ms_value *x) {
    return ms_emit(b, type, MS_IN(x), NULL);
}

ms_value *ms_apply2(ms_builder *b, const char *type, ms_value *x, ms_value *y) {
    return ms_emit(b, type, MS_IN(x, y), NULL);
}

ms_value *ms_emit_scalar(ms_builder *b, ms_dtype dtype, double value) {
    return ms_emit_fill(b, &(ms_desc){.dtype = dtype}, value);
}

ms_value *ms_emit_scale(ms_builder *b, ms_value *x, double scale) {
    return ms_emit(b, "scale", MS_IN(x), MS_ATTRS(MS_FLOAT("scale", scale)));
}

ms_value *ms_emit_where(ms_builder *b, ms_value *condition, ms_value *x, ms_value *y) {
    return ms_emit(b, "where", MS_IN(condition, x, y), NULL);
}

ms_value *ms_emit_masked(ms_builder *b, ms_value *condition, ms_value *x) {
    return x ? ms_emit_where(b, condition, x, ms_emit_scalar(b, x->desc.dtype, 0)) : NULL;
}

ms_value *ms_emit_reshape(ms_builder *b, ms_value *x, const ms_desc *shape) {
    if (!x || ms_same_shape(&x->desc, shape))
        return x;
    return ms_emit(b, "reshape", MS_IN(x), MS_ATTRS(MS_INTS("shape", shape->dims, shape->ndim)));
}

ms_value *ms_emit_column(ms_builder *b, ms_value *x, const ms_desc *rows) {
    ms_desc column = *rows;
    column.dims[column.ndim - 1] = 1;
    return ms_emit_reshape(b, x, &column);
}

ms_value *ms_emit_sum_to(ms_builder *b, ms_value *x, const ms_desc *shape) {
    if (!x || ms_same_shape(&x->desc, shape))
        return x;
    int64_t axes[MS_MAX_DIMS];
    int count = 0, leading = x->desc.ndim - shape->ndim;
    for (int d = 0; d < x->desc.ndim; d++)
        if (d < leading || shape->dims[d - leading] != x->desc.dims[d])
            axes[count++] = d;
    x = ms_emit(b, "reduce_sum", MS_IN(x), MS_ATTRS(MS_INTS("axes", axes, count), MS_INT("keepdim", count > leading)));
    return ms_emit_reshape(b, x, shape);
}

ms_value *ms_emit_along(ms_builder *b, const char *type, ms_value *x, int axis) {
    const int64_t axes[] = {axis};
    return ms_emit(b, type, MS_IN(x), MS_ATTRS(MS_INTS("axes", axes, 1), MS_INT("keepdim", true)));
}

void ms_grad_identity(ms_grad *g) {
    g->din[0] = g->dout[0];
}

bool ms_only_first_flows(ms_grad *g) {
    for (int i = 1; i < g->op->n_out; i++)
        if (g->dout[i]) {
            ms_builder_fail(g->b, MS_EINVAL,
                            "the loss depends on the output '%s', which has no gradient; use ms.detach on it",
                            g->op->def->outputs[i].name);
            return false;
        }
    return true;
}

ms_strided ms_strided_from(const ms_arg *x, int axis, int64_t position) {
    ms_strided view = ms_strided_of(x);
    view.data = (char *)view.data + (size_t)(position * view.strides[axis]) * ms_dtype_size(view.dtype);
    return view;
}

ms_map_args ms_map_into(ms_function fn, const ms_arg *out) {
    ms_map_args map = {.fn = fn, .ndim = out->desc.ndim, .out = ms_strided_of(out)};
    memcpy(map.dims, out->desc.dims, sizeof map.dims);
    return map;
}

ms_strided ms_broadcast_of(const ms_arg *x, const ms_desc *to) {
    ms_strided view = {.data = x->data, .dtype = x->desc.dtype};
    int64_t stride = 1;
    for (int d = x->desc.ndim - 1, at = to->ndim - 1; d >= 0; d--, at--) {
        view.strides[at] = x->desc.dims[d] == to->dims[at] ? stride : 0;
        stride *= d == x->desc.ndim - 1 ? x->desc.dims[d] + ms_gap_of(x) : x->desc.dims[d];
    }
    return view;
}

ms_status ms_copy_strided(const ms_launch *c, const ms_desc *shape, ms_strided to, ms_strided from, ms_error *err) {
    ms_map_args map = {.fn = MS_FN_COPY, .ndim = shape->ndim, .out = to, .in = {from}};
    memcpy(map.dims, shape->dims, sizeof map.dims);
    return c->kernels->map(c->device, &map, err);
}

size_t ms_ids_workspace(const ms_value *ids) {
    return ids->desc.dtype == MS_I64 ? 0 : (size_t)ms_numel(&ids->desc) * sizeof(int64_t);
}

ms_status ms_wide_ids(const ms_launch *c, const ms_arg *ids, const int64_t **out, ms_error *err) {
    *out = ids->data;
    if (ids->desc.dtype == MS_I64)
        return MS_OK;
    ms_strided wide = ms_strided_of(ids);
    wide.dtype = MS_I64;
    *out = wide.data = c->workspace;
    return ms_copy_strided(c, &ids->desc, wide, ms_strided_of(ids), err);
}

/* A look-up in a table with no columns. */
ms_status ms_check_ids(const ms_launch *c, const int64_t *ids, int64_t count, int64_t limit, ms_error *err) {
    ms_embedding_args args = {.count = count, .vocabulary = limit, .dtype = MS_F32, .ids = ids, .guard = c->guard};
    return c->kernels->embedding(c->device, &args, err);
}
