/* Reductions over any axes, and the index of the best element along one. */
#include "ops/common.h"

#include <math.h>

enum { AXES, KEEPDIM };
enum { MEAN = MS_ARGMIN + 1 }; /* a variant, beside those of ms_reduction */

static bool finds_index(const ms_op_def *def) {
    return def->variant == MS_ARGMAX || def->variant == MS_ARGMIN;
}

/* A bit for each reduced dimension. */
static unsigned reduced_by(const ms_op_def *def, const ms_attr *attrs, const ms_desc *x) {
    if (finds_index(def))
        return MS_BIT(ms_axis_of(attrs[AXES].i, x));
    unsigned mask = attrs[AXES].given ? 0 : MS_BIT(x->ndim) - 1;
    for (int i = 0; i < attrs[AXES].count; i++)
        mask |= MS_BIT(ms_axis_of(attrs[AXES].ints[i], x));
    return mask;
}

static unsigned reduced_in(const ms_op *op) {
    return reduced_by(op->def, op->attrs, &op->in[0]->desc);
}

static int64_t count_of(const int64_t *dims, unsigned reduced) {
    int64_t count = 1;
    for (int d = 0; d < MS_MAX_DIMS; d++)
        count *= reduced & MS_BIT(d) ? dims[d] : 1;
    return count;
}

static ms_desc reduced_shape(const ms_desc *x, unsigned reduced, bool keepdim) {
    ms_desc out = {.dtype = x->dtype};
    for (int d = 0; d < x->ndim; d++)
        if (keepdim || !(reduced & MS_BIT(d)))
            out.dims[out.ndim++] = reduced & MS_BIT(d) ? 1 : x->dims[d];
    return out;
}

static ms_status check_axes(const ms_op_def *def, const ms_attr *axes, const ms_desc *x, ms_error *err) {
    int axis = 0;
    return finds_index(def) ? ms_resolve_axis(axes->i, x, &axis, err) : ms_need_axes(axes, x, err);
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    const ms_desc *x = c->in[0];
    MS_TRY(check_axes(def, &c->attrs[AXES], x, err));
    unsigned reduced = reduced_by(def, c->attrs, x);
    bool selects = def->variant == MS_MAX || def->variant == MS_MIN;
    if (finds_index(def) && count_of(x->dims, reduced) == 0)
        return ms_fail(err, MS_ESHAPE, "x %s is empty along that axis, so it has no largest or smallest element",
                       ms_shape_str(x).text);
    c->out[0] = reduced_shape(x, reduced, c->attrs[KEEPDIM].i);
    if (finds_index(def) || (!ms_is_float(x->dtype) && !selects))
        c->out[0].dtype = def->variant == MEAN ? MS_F32 : MS_I64;
    return MS_OK;
}

/* Products and indices of slices cannot be combined, so those need their axes whole. */
static void place(ms_rule *r) {
    const ms_op *op = r->op;
    int how = op->def->variant;
    unsigned reduced = reduced_in(op);
    for (int d = 0, at = 0; d < op->in[0]->desc.ndim; d++) {
        if (!(reduced & MS_BIT(d)) || !(how == MS_PRODUCT || finds_index(op->def)))
            r->in[0][d] = (int8_t)(d + 1);
        if (!(reduced & MS_BIT(d)))
            r->out[0][at++] = r->in[0][d];
        else if (op->attrs[KEEPDIM].i)
            at++;
    }
    r->combine[0] = how == MS_MAX ? MS_COMBINE_MAX : how == MS_MIN ? MS_COMBINE_MIN : MS_COMBINE_SUM;
    if (how == MS_SUM || how == MEAN)
        r->linear = MS_BIT(0);
}

/* The least index among those that hold the best value, or a NaN. */
static bool expand_index(ms_builder *b, const ms_op *op, ms_value *const *in, ms_value **out) {
    ms_value *x = in[0];
    int axis = ms_axis_of(op->attrs[AXES].i, &x->desc);
    ms_value *best = ms_emit_along(b, op->def->variant == MS_ARGMAX ? "reduce_max" : "reduce_min", x, axis);
    ms_value *hit = ms_apply2(b, "eq", x, best);
    if (ms_is_float(x->desc.dtype))
        hit = ms_apply2(b, "logical_or", hit, ms_apply2(b, "ne", x, x));
    ms_desc column = reduced_shape(&x->desc, ~MS_BIT(axis), true);
    ms_value *index = ms_emit(b, "arange", MS_NO_INPUTS, MS_ATTRS(MS_INT("count", x->desc.dims[axis])));
    index = ms_emit_reshape(b, index, &column);
    index = ms_emit_where(b, hit, index, ms_emit_scalar(b, MS_I64, (double)x->desc.dims[axis]));
    out[0] = ms_emit_reshape(b, ms_emit_along(b, "reduce_min", index, axis), &op->out[0]->desc);
    return true;
}

/* A value of the output's shape, made to broadcast against x. */
static ms_value *aligned(ms_grad *g, ms_value *value) {
    ms_desc kept = reduced_shape(&g->in[0]->desc, reduced_in(g->op), true);
    return ms_emit_reshape(g->b, value, &kept);
}

static ms_value *reduce_alike(ms_grad *g, const char *type, ms_value *x) {
    return aligned(g, ms_emit_like(g->b, type, MS_IN(x), g->op));
}

static void grad_sum(ms_grad *g) {
    const ms_desc *x = &g->in[0]->desc;
    ms_value *dout = g->dout[0];
    int64_t count = count_of(x->dims, reduced_in(g->op));
    if (g->op->def->variant == MEAN && count > 1)
        dout = ms_emit_scale(g->b, dout, 1.0 / (double)count);
    g->din[0] = ms_emit(g->b, "expand", MS_IN(aligned(g, dout)), MS_ATTRS(MS_INTS("shape", x->dims, x->ndim)));
}

/* Equal winners share it. */
static void grad_extreme(ms_grad *g) {
    ms_value *wins = ms_apply2(g->b, "eq", g->in[0], aligned(g, g->out[0]));
    ms_value *winners = reduce_alike(g, "reduce_sum", wins);
    g->din[0] = ms_emit_masked(g->b, wins, ms_apply2(g->b, "div", aligned(g, g->dout[0]), winners));
}

static ms_value *sum_of_others(ms_grad *g, ms_value *x) {
    return ms_apply2(g->b, "sub", reduce_alike(g, "reduce_sum", x), x);
}

/* The product of the other elements, without dividing by a zero. One or two other zeros stay as factors, since second
 * and third derivatives go through them. */
static void grad_product(ms_grad *g) {
    ms_builder *b = g->b;
    ms_value *x = g->in[0], *is_zero = ms_apply(b, "logical_not", x), *zeros = ms_emit_masked(b, is_zero, x);
    ms_value *nonzero = ms_emit_where(b, is_zero, ms_emit_scalar(b, x->desc.dtype, 1), x);
    ms_value *rest = ms_apply2(b, "div", reduce_alike(g, "reduce_product", nonzero), nonzero);
    ms_value *count = sum_of_others(g, is_zero), *one = sum_of_others(g, zeros);
    ms_value *squares = sum_of_others(g, ms_apply2(b, "mul", zeros, zeros));
    ms_value *two = ms_emit_scale(b, ms_apply2(b, "sub", ms_apply2(b, "mul", one, one), squares), 0.5);
    ms_value *factor = ms_emit_where(b, ms_apply2(b, "eq", count, ms_emit_scalar(b, MS_I64, 1)), one, two);
    ms_value *is_few = ms_apply2(b, "le", count, ms_emit_scalar(b, MS_I64, 2));
    ms_value *others = ms_emit_where(b, ms_apply(b, "logical_not", count), rest,
                                     ms_emit_masked(b, is_few, ms_apply2(b, "mul", rest, factor)));
    g->din[0] = ms_apply2(b, "mul", aligned(g, g->dout[0]), others);
}

/* Sees x as the kernel's [outer, count, inner]. False if kept dimensions lie between reduced ones. */
static bool as_three(const ms_desc *x, unsigned reduced, ms_reduce_args *args) {
    args->outer = args->count = args->inner = 1;
    bool begun = false, ended = false, adjacent = true;
    for (int d = 0; d < x->ndim; d++) {
        if (x->dims[d] == 1)
            continue;
        if (reduced & MS_BIT(d)) {
            args->count *= x->dims[d];
            adjacent &= !ended;
            begun = true;
        } else {
            *(begun ? &args->inner : &args->outer) *= x->dims[d];
            ended = begun;
        }
    }
    return adjacent || ms_numel(x) == 0;
}

static ms_dtype working_dtype(const ms_op *op) {
    ms_dtype dtype = op->in[0]->desc.dtype;
    return op->def->variant == MEAN && !ms_is_float(dtype) ? MS_F32 : dtype;
}

/* Whether a float sum is two: of the last dimensions, and then of *rest, as for a bias over a batch of grids. */
static bool sums_twice(const ms_op *op, const ms_desc *x, ms_desc *rest) {
    unsigned reduced = reduced_in(op);
    *rest = *x;
    while (rest->ndim > 0 && reduced & MS_BIT(rest->ndim - 1))
        rest->ndim--;
    return ms_is_float(x->dtype) && (op->def->variant == MS_SUM || op->def->variant == MEAN) &&
           ms_span(x, rest->ndim, x->ndim) > 1 && as_three(rest, reduced, &(ms_reduce_args){0});
}

static size_t workspace(const ms_op *op) {
    const ms_desc *x = &op->in[0]->desc;
    bool direct = as_three(x, reduced_in(op), &(ms_reduce_args){0}) && working_dtype(op) == x->dtype;
    if (direct)
        return 0;
    ms_desc rest;
    if (x->dtype == MS_F32 && sums_twice(op, x, &rest))
        return (size_t)ms_numel(&rest) * sizeof(float);
    return (size_t)ms_numel(x) * ms_dtype_size(working_dtype(op));
}

/* Leaves fp32 sums in the workspace, and `args` to sum those. */
static ms_status sum_last(const ms_launch *c, const ms_desc *rest, ms_reduce_args *args, ms_error *err) {
    const ms_desc *x = &c->in[0].desc;
    const ms_reduce_args first = {.how = MS_SUM,
                                  .outer = ms_numel(rest),
                                  .count = ms_span(x, rest->ndim, x->ndim),
                                  .inner = 1,
                                  .x = args->x,
                                  .dtype = x->dtype,
                                  .scale = 1,
                                  .out = {c->workspace, NULL, MS_F32}};
    as_three(rest, reduced_in(c->op), args);
    args->x = c->workspace;
    args->dtype = MS_F32;
    return c->kernels->reduce(c->device, &first, err);
}

/* Copies x to the workspace, in the working dtype and with the reduced dimensions last. */
static ms_status rearrange(const ms_launch *c, unsigned reduced, ms_reduce_args *args, ms_error *err) {
    const ms_arg *x = &c->in[0];
    ms_strided to = {.data = c->workspace, .dtype = args->dtype};
    int64_t strides[2] = {args->count, 1}; /* of the next kept dimension, and the next reduced one */
    for (int d = x->desc.ndim - 1; d >= 0; d--) {
        int64_t *stride = &strides[reduced >> d & 1];
        to.strides[d] = *stride;
        *stride *= x->desc.dims[d];
    }
    args->x = c->workspace;
    args->outer *= args->inner;
    args->inner = 1;
    return ms_copy_strided(c, &x->desc, to, ms_strided_of(x), err);
}

/* As a bias's gradient does. */
static bool sums_rows(const ms_op *op) {
    const ms_desc *x = &op->in[0]->desc;
    return ms_is_float(x->dtype) && x->ndim > 1 && reduced_in(op) == MS_BIT(x->ndim - 1) - 1;
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_arg *x = &c->in[0];
    unsigned reduced = reduced_in(c->op);
    int how = c->op->def->variant;
    ms_reduce_args args = {.how = how == MEAN ? MS_SUM : (ms_reduction)how,
                           .x = x->data,
                           .dtype = working_dtype(c->op),
                           .scale = 1,
                           .out = ms_accumulator_of(&c->out[0])};
    /* By the logical count, so that the means of slices add up to the whole mean. */
    if (how == MEAN) {
        int64_t count = count_of(x->whole, reduced);
        args.scale = count ? (float)(1.0 / (double)count) : NAN;
    }
    ms_desc rest;
    bool adjacent = as_three(&x->desc, reduced, &args);
    if (!adjacent && args.out.dtype == MS_F32 && sums_twice(c->op, &x->desc, &rest))
        MS_TRY(sum_last(c, &rest, &args, err));
    else if (!adjacent || args.dtype != x->desc.dtype)
        MS_TRY(rearrange(c, reduced, &args, err));
    args.gap = args.inner > 1 ? ms_gap_of(x) : 0;
    return c->kernels->reduce(c->device, &args, err);
}

static const ms_attr_def over_axes[] = {
    [AXES] = {.name = "axes", .type = MS_ATTR_AXES}, [KEEPDIM] = {.name = "keepdim", .type = MS_ATTR_BOOL}, {0}};
static const ms_attr_def along_axis[] = {[AXES] = {.name = "axis", .type = MS_ATTR_AXIS, .fallback.i = -1},
                                         [KEEPDIM] = {.name = "keepdim", .type = MS_ATTR_BOOL},
                                         {0}};

#define REDUCTION(op_name, how, schema)                                                                                \
    .name = (op_name), .inputs = {{.name = "x"}}, .outputs = {{.name = "out"}}, .attrs = (schema), .variant = (how),   \
    .infer = infer, .place = place, .workspace = workspace, .launch = launch
#define SUMS                                                                                                           \
    .flags = MS_OP_REDUCES, .grad = grad_sum, .accumulates = MS_BIT(0), .accumulates_wide = MS_BIT(0),                 \
    .pitched_inputs = MS_BIT(0), .takes_pitch = sums_rows
#define INDEXES .flags = MS_OP_CONSTANT, .expand = expand_index

const ms_op_def ms_op_reduce_sum = {REDUCTION("reduce_sum", MS_SUM, over_axes), SUMS};
const ms_op_def ms_op_reduce_mean = {REDUCTION("reduce_mean", MEAN, over_axes), SUMS};
const ms_op_def ms_op_reduce_max = {REDUCTION("reduce_max", MS_MAX, over_axes), .grad = grad_extreme};
const ms_op_def ms_op_reduce_min = {REDUCTION("reduce_min", MS_MIN, over_axes), .grad = grad_extreme};
const ms_op_def ms_op_reduce_product = {REDUCTION("reduce_product", MS_PRODUCT, over_axes), .grad = grad_product};
const ms_op_def ms_op_argmax = {REDUCTION("argmax", MS_ARGMAX, along_axis), INDEXES};
const ms_op_def ms_op_argmin = {REDUCTION("argmin", MS_ARGMIN, along_axis), INDEXES};
