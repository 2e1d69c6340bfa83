/* Parts of a tensor along one axis: cutting one out, and joining several. */
#include "kernels/formulas/formula.h"
#include "ops/common.h"

#include <inttypes.h>
#include <string.h>

/* `first` and `last` are as a script writes them: from 1, inclusive, and from -1 at the end. */
enum { AXIS, FIRST, LAST, STEP, SIZE };

#define RANGE_ATTRS                                                                                                    \
    [AXIS] = {.name = "axis", .type = MS_ATTR_AXIS, .required = true},                                                 \
    [FIRST] = {.name = "first", .type = MS_ATTR_INT, .fallback.i = 1},                                                 \
    [LAST] = {.name = "last", .type = MS_ATTR_INT, .fallback.i = -1},                                                  \
    [STEP] = {.name = "step", .type = MS_ATTR_INT, .fallback.i = 1}

static int64_t position(int64_t index, int64_t size) {
    return index < 0 ? size + 1 + index : index;
}

static ms_status infer_part(const ms_attr *attrs, const ms_desc *x, ms_desc *out, ms_error *err) {
    int axis = 0;
    MS_TRY(ms_resolve_axis(attrs[AXIS].i, x, &axis, err));
    int64_t size = x->dims[axis], first = position(attrs[FIRST].i, size), last = position(attrs[LAST].i, size);
    if (attrs[STEP].i < 1)
        return ms_fail(err, MS_EINVAL, "step = %" PRId64 " must be at least 1", attrs[STEP].i);
    if (first < 1 || last > size || last < first - 1)
        return ms_fail(err, MS_ESHAPE,
                       "%" PRId64 " to %" PRId64 " is not a range within axis %d of shape %s; positions run from 1 to "
                       "%" PRId64 ", or from -1 at the end",
                       attrs[FIRST].i, attrs[LAST].i, axis + 1, ms_shape_str(x).text, size);
    *out = *x;
    out->dims[axis] = last < first ? 0 : (last - first) / attrs[STEP].i + 1;
    return MS_OK;
}

/* Where `part` lies in `whole`, from index `start` of the axis on. */
static ms_strided view_of(const ms_arg *whole, const ms_arg *part, int axis, int64_t start, int64_t step) {
    ms_strided view = ms_strided_from(whole, axis, start);
    view.strides[axis] *= part->desc.dims[axis] > 1 ? step : 1;
    return view;
}

/* The elements of a range that this rank has: all of them, unless the tensor is split along the axis. */
typedef struct overlap {
    ms_desc shape;
    ms_strided in_whole, in_part;
} overlap;

static overlap overlap_of(const ms_launch *c, const ms_arg *whole, const ms_arg *part) {
    int axis = ms_axis_of(c->attrs[AXIS].i, &whole->desc);
    int64_t size = whole->desc.dims[axis], count = part->desc.dims[axis];
    int64_t start = position(c->attrs[FIRST].i, whole->whole[axis]) - 1 + part->offset[axis] - whole->offset[axis];
    overlap o = {part->desc, view_of(whole, part, axis, ms_within(start, 0, size), c->attrs[STEP].i),
                 ms_strided_from(part, axis, ms_within(-start, 0, count))};
    o.shape.dims[axis] = ms_within(start + count, 0, size) - ms_within(start, 0, size);
    return o;
}

static ms_status infer_slice(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    return infer_part(c->attrs, c->in[0], &c->out[0], err);
}

/* A range that is all of the axis is a copy, and keeps a split there too. One position of a split axis, such as a
 * sequence's first, is a sum to which the other ranks add zeros. */
static void place_slice(ms_rule *r) {
    const ms_desc *in = &r->op->in[0]->desc, *out = &r->op->out[0]->desc;
    int axis = ms_axis_of(r->op->attrs[AXIS].i, in);
    if (ms_same_shape(in, out))
        ms_place_elementwise(r);
    else
        ms_place_except(r, axis);
    if (ms_is_float(in->dtype) && in->dims[axis] > 1 && out->dims[axis] == 1)
        r->in[0][axis] = MS_SPARE_LABEL;
    else if (in->dims[axis] == 1 && out->dims[axis] > 1) /* its gradient */
        r->out[0][axis] = MS_SPARE_LABEL;
    r->linear = MS_BIT(0);
}

static void grad_slice(ms_grad *g) {
    const ms_attr *attrs = g->op->attrs;
    const ms_desc *x = &g->in[0]->desc;
    g->din[0] = ms_same_shape(x, &g->out[0]->desc)
                    ? g->dout[0]
                    : ms_emit(g->b, "slice_grad", MS_IN(g->dout[0]),
                              MS_ATTRS(attrs[AXIS], attrs[FIRST], attrs[LAST], attrs[STEP],
                                       MS_INT("size", x->dims[ms_axis_of(attrs[AXIS].i, x)])));
}

static ms_status launch_slice(const ms_launch *c, ms_error *err) {
    const ms_arg *out = &c->out[0];
    overlap o = overlap_of(c, &c->in[0], out);
    if (!ms_same_shape(&o.shape, &out->desc))
        MS_TRY(c->device->ops->zero(c->device, out->data, ms_desc_bytes(&out->desc), err));
    return ms_copy_strided(c, &o.shape, o.in_part, o.in_whole, err);
}

const ms_op_def ms_op_slice = {
    .name = "slice",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){RANGE_ATTRS, {0}},
    .infer = infer_slice,
    .place = place_slice,
    .grad = grad_slice,
    .launch = launch_slice,
};

/* Zeros of `size` along the axis, with dy in the range. */
static ms_status infer_slice_grad(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    int axis = 0;
    ms_desc part = {0};
    MS_TRY(ms_resolve_axis(c->attrs[AXIS].i, c->in[0], &axis, err));
    c->out[0] = *c->in[0];
    c->out[0].dims[axis] = c->attrs[SIZE].i;
    MS_TRY(ms_desc_check(&c->out[0], err));
    MS_TRY(infer_part(c->attrs, &c->out[0], &part, err));
    return ms_need_desc("dy", c->in[0], &part, err);
}

static void grad_slice_grad(ms_grad *g) {
    g->din[0] = ms_emit_like(g->b, "slice", MS_IN(g->dout[0]), g->op);
}

static ms_status launch_slice_grad(const ms_launch *c, ms_error *err) {
    const ms_arg *dy = &c->in[0], *dx = &c->out[0];
    overlap o = overlap_of(c, dx, dy);
    if (!dx->addend) {
        MS_TRY(c->device->ops->zero(c->device, dx->data, ms_desc_bytes(&dx->desc), err));
        return ms_copy_strided(c, &o.shape, o.in_whole, o.in_part, err);
    }
    if (dx->addend != dx->data)
        MS_TRY(c->device->ops->copy(c->device, dx->data, dx->addend, ms_desc_bytes(&dx->desc), err));
    ms_map_args add = ms_map_into(MS_FN_ADD, dy);
    memcpy(add.dims, o.shape.dims, sizeof add.dims);
    add.out = add.in[0] = o.in_whole;
    add.in[1] = o.in_part;
    return c->kernels->map(c->device, &add, err);
}

const ms_op_def ms_op_slice_grad = {
    .name = "slice_grad",
    .inputs = {{.name = "dy"}},
    .outputs = {{.name = "dx"}},
    .attrs = (const ms_attr_def[]){RANGE_ATTRS, [SIZE] = {.name = "size", .type = MS_ATTR_INT, .required = true}, {0}},
    .flags = MS_OP_INTERNAL,
    .infer = infer_slice_grad,
    .place = place_slice,
    .grad = grad_slice_grad,
    .launch = launch_slice_grad,
    .accumulates = MS_BIT(0),
    .accumulates_wide = MS_BIT(0),
};

static ms_status infer_concat(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    if (c->n_in == 0)
        return ms_fail(err, MS_EINVAL, "the list is empty; give at least one tensor");
    int axis = 0;
    MS_TRY(ms_resolve_axis(c->attrs[AXIS].i, c->in[0], &axis, err));
    ms_desc *out = &c->out[0];
    *out = *c->in[0];
    for (int i = 1; i < c->n_in; i++) {
        ms_desc expected = *out;
        expected.dims[axis] = c->in[i]->dims[axis];
        if (!ms_same_shape(c->in[i], &expected))
            return ms_fail(err, MS_ESHAPE, "item 1 has shape %s and item %d has %s; they may differ only along axis %d",
                           ms_shape_str(c->in[0]).text, i + 1, ms_shape_str(c->in[i]).text, axis + 1);
        out->dtype = ms_promote(out, c->in[i]);
        out->dims[axis] += c->in[i]->dims[axis];
        MS_TRY(ms_desc_check(out, err));
    }
    return MS_OK;
}

static void place_concat(ms_rule *r) {
    ms_place_except(r, ms_op_axis(r->op));
    r->additive = MS_ALL_INPUTS;
}

static void grad_concat(ms_grad *g) {
    int axis = ms_axis_of(g->op->attrs[AXIS].i, &g->out[0]->desc);
    int64_t done = 0;
    for (int i = 0; i < g->op->n_in; i++) {
        int64_t first = done + 1;
        done += g->in[i]->desc.dims[axis];
        if (g->wanted[i])
            g->din[i] = ms_emit(g->b, "slice", MS_IN(g->dout[0]),
                                MS_ATTRS(MS_INT("axis", axis), MS_INT("first", first), MS_INT("last", done)));
    }
}

static ms_status launch_concat(const ms_launch *c, ms_error *err) {
    const ms_arg *out = &c->out[0];
    int axis = ms_axis_of(c->attrs[AXIS].i, &out->desc);
    int64_t done = 0;
    for (const ms_arg *x = c->in; x < c->in + c->n_in; x++) {
        MS_TRY(ms_copy_strided(c, &x->desc, ms_strided_from(out, axis, done), ms_strided_of(x), err));
        done += x->desc.dims[axis];
    }
    return MS_OK;
}

const ms_op_def ms_op_concat = {
    .name = "concat",
    .inputs = {{.name = "x", .list = true}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){[AXIS] = {.name = "axis", .type = MS_ATTR_AXIS}, {0}},
    .infer = infer_concat,
    .place = place_concat,
    .grad = grad_concat,
    .launch = launch_concat,
};
