/* Convolution over 1 to 3 spatial axes, and its two gradients. Each of the three ops is the gradient of the other two.
 * x: [batch, in, ...]. y: [batch, out, ...]. weight: [out, in / groups, taps...].
 * bias: [channels, 1, ...], as it broadcasts to the result.
 *
 * y's position o meets x's o * stride + tap * dilation - low. A negative padding crops. */
#include "ops/common.h"
#include "vm/device/conv_kernels.h"

#include <inttypes.h>

/* The attributes. All but `groups` have an entry for each spatial axis, or none for the default. Only conv_weight_grad
 * has `taps`. */
enum { STRIDE, DILATION, LOW, HIGH, CIRCULAR, GROUPS, TAPS };

/* An op's variant is the role that it computes. Its inputs 0 and 1 have the other two, in this order. */
enum { X, Y, WEIGHT, ROLES };
enum { BIAS = 2 };
enum { FIRST_AXIS = 2, MOST_STEP = 1 << 24 };

static const char *const op_names[ROLES] = {[X] = "conv_transpose", [Y] = "conv", [WEIGHT] = "conv_weight_grad"};

/* The input that has a role, which is not the variant. */
static int slot_of(const ms_op_def *def, int role) {
    return role - (role > def->variant);
}

/* A list attribute's entry for a spatial axis, from 0. */
static int64_t along(const ms_attr *attrs, int which, int axis) {
    if (attrs[which].count > 0)
        return attrs[which].ints[axis];
    return which == STRIDE || which == DILATION;
}

/* How many positions of x one position of y spans. */
static int64_t reach_of(const ms_attr *attrs, int axis, int64_t taps) {
    return (taps - 1) * along(attrs, DILATION, axis) + 1;
}

static int64_t padding_of(const ms_attr *attrs, int axis) {
    return along(attrs, LOW, axis) + along(attrs, HIGH, axis);
}

static ms_status need_list(const ms_op_def *def, const ms_infer *c, int which, int64_t least, int64_t most,
                           ms_error *err) {
    const ms_attr *list = &c->attrs[which];
    int axes = c->in[0]->ndim - FIRST_AXIS;
    if (list->count != axes && (list->count > 0 || def->attrs[which].required))
        return ms_fail(err, MS_ESHAPE, "%s has %d entries, but x %s has %d spatial axes; give one for each",
                       def->attrs[which].name, list->count, ms_shape_str(c->in[0]).text, axes);
    for (int i = 0; i < list->count; i++)
        if (list->ints[i] < least || list->ints[i] > most)
            return ms_fail(err, MS_EINVAL, "%s must be from %" PRId64 " to %" PRId64 ", not %" PRId64,
                           def->attrs[which].name, least, most, list->ints[i]);
    return MS_OK;
}

static ms_status need_operands(const ms_op_def *def, const ms_infer *c, ms_error *err) {
    const ms_desc *x = c->in[0], *other = c->in[1];
    const char *name = def->inputs[1].name;
    MS_TRY(ms_need_float("x", x, err));
    MS_TRY(ms_need_dtype_of(name, other, "x", x, err));
    if (x->ndim <= FIRST_AXIS || x->ndim > FIRST_AXIS + MS_CONV_AXES)
        return ms_fail(err, MS_ESHAPE, "x %s must be [batch, channels] and then 1 to 3 spatial axes; reshape it",
                       ms_shape_str(x).text);
    if (other->ndim != x->ndim)
        return ms_fail(err, MS_ESHAPE,
                       "x %s has %d spatial axes after its batch and channels, so %s %s must have %d dimensions too",
                       ms_shape_str(x).text, x->ndim - FIRST_AXIS, name, ms_shape_str(other).text, x->ndim);
    MS_TRY(need_list(def, c, STRIDE, 1, MOST_STEP, err));
    MS_TRY(need_list(def, c, DILATION, 1, MOST_STEP, err));
    MS_TRY(need_list(def, c, LOW, -MOST_STEP, MOST_STEP, err));
    MS_TRY(need_list(def, c, HIGH, -MOST_STEP, MOST_STEP, err));
    MS_TRY(need_list(def, c, CIRCULAR, 0, 1, err));
    int64_t groups = c->attrs[GROUPS].i;
    if (groups < 1 || groups > MOST_STEP || x->dims[1] % groups != 0)
        return ms_fail(err, MS_ESHAPE, "groups = %" PRId64 " must divide the %" PRId64 " channels of x %s", groups,
                       x->dims[1], ms_shape_str(x).text);
    for (int d = FIRST_AXIS; d < x->ndim; d++)
        if (x->dims[d] < 1 || other->dims[d] < 1 || x->dims[d] > INT32_MAX || other->dims[d] > INT32_MAX)
            return ms_fail(err, MS_ESHAPE, "axis %d of x %s and of %s %s must have a size from 1 to 2^31 - 1", d + 1,
                           ms_shape_str(x).text, name, ms_shape_str(other).text);
    return MS_OK;
}

/* Sets y's spatial sizes. */
static ms_status slide(const ms_attr *attrs, const ms_desc *x, const ms_desc *weight, ms_desc *y, ms_error *err) {
    for (int d = FIRST_AXIS, axis = 0; d < x->ndim; d++, axis++) {
        int64_t reach = reach_of(attrs, axis, weight->dims[d]), padded = x->dims[d] + padding_of(attrs, axis);
        if (reach > padded)
            return ms_fail(err, MS_ESHAPE,
                           "the kernel of weight %s spans %" PRId64 " positions along axis %d, but x %s has %" PRId64
                           " there with its padding; pad more, or use a smaller kernel or a larger input",
                           ms_shape_str(weight).text, reach, d + 1, ms_shape_str(x).text, padded);
        y->dims[d] = (padded - reach) / along(attrs, STRIDE, axis) + 1;
    }
    return MS_OK;
}

static ms_status need_bias(const ms_infer *c, ms_error *err) {
    ms_desc bias = {.dtype = c->out[0].dtype, .ndim = c->out[0].ndim - 1};
    for (int d = 0; d < bias.ndim; d++)
        bias.dims[d] = d == 0 ? c->out[0].dims[1] : 1;
    return c->in[BIAS] ? ms_need_desc("bias", c->in[BIAS], &bias, err) : MS_OK;
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    MS_TRY(need_operands(def, c, err));
    const ms_desc *x = c->in[0], *weight = c->in[1];
    int64_t groups = c->attrs[GROUPS].i;
    if (x->dims[1] / groups != weight->dims[1] || weight->dims[0] % groups != 0)
        return ms_fail(err, MS_ESHAPE,
                       "x %s has %" PRId64 " channels, so with groups = %" PRId64 " the weight must be [%s, %" PRId64
                       ", ...], not %s; channels come second in both",
                       ms_shape_str(x).text, x->dims[1], groups, groups > 1 ? "a multiple of groups" : "outputs",
                       x->dims[1] / groups, ms_shape_str(weight).text);
    c->out[0] = *x;
    c->out[0].dims[1] = weight->dims[0];
    MS_TRY(slide(c->attrs, x, weight, &c->out[0], err));
    return need_bias(c, err);
}

static ms_status infer_transpose(const ms_op_def *def, ms_infer *c, ms_error *err) {
    MS_TRY(need_operands(def, c, err));
    const ms_desc *y = c->in[0], *weight = c->in[1];
    ms_desc *x = &c->out[0];
    if (y->dims[1] != weight->dims[0] || weight->dims[1] > INT32_MAX)
        return ms_fail(err, MS_ESHAPE,
                       "x %s has %" PRId64 " channels, so the weight must be [%" PRId64
                       ", outputs / groups, ...], not %s",
                       ms_shape_str(y).text, y->dims[1], y->dims[1], ms_shape_str(weight).text);
    *x = *y;
    x->dims[1] = weight->dims[1] * c->attrs[GROUPS].i;
    for (int d = FIRST_AXIS, axis = 0; d < y->ndim; d++, axis++) {
        int64_t whole = (y->dims[d] - 1) * along(c->attrs, STRIDE, axis) + reach_of(c->attrs, axis, weight->dims[d]);
        x->dims[d] = whole - padding_of(c->attrs, axis);
        if (x->dims[d] < 1)
            return ms_fail(err, MS_ESHAPE,
                           "x %s and weight %s give %" PRId64 " positions along axis %d, and the padding takes %" PRId64
                           " away; pad less",
                           ms_shape_str(y).text, ms_shape_str(weight).text, whole, d + 1, padding_of(c->attrs, axis));
    }
    return need_bias(c, err);
}

static ms_status infer_weight_grad(const ms_op_def *def, ms_infer *c, ms_error *err) {
    MS_TRY(need_operands(def, c, err));
    MS_TRY(need_list(def, c, TAPS, 1, INT32_MAX, err));
    const ms_desc *x = c->in[0], *y = c->in[1];
    int64_t groups = c->attrs[GROUPS].i;
    ms_desc *weight = &c->out[0], expected = *x;
    *weight = *x;
    weight->dims[0] = expected.dims[1] = y->dims[1] / groups * groups;
    weight->dims[1] = x->dims[1] / groups;
    for (int d = FIRST_AXIS; d < x->ndim; d++)
        weight->dims[d] = along(c->attrs, TAPS, d - FIRST_AXIS);
    MS_TRY(slide(c->attrs, x, weight, &expected, err));
    return ms_need_desc("dy", y, &expected, err);
}

static ms_value *value_of(const ms_op *op, int role) {
    return role == op->def->variant ? op->out[0] : op->in[slot_of(op->def, role)];
}

/* Groups are split whole. With one group, either side's channels may be split. */
static void place(ms_rule *r) {
    enum { BATCH = 1, IN = MS_SPARE_LABEL, OUT };
    const ms_op *op = r->op;
    int8_t *labels[ROLES];
    for (int role = 0; role < ROLES; role++)
        labels[role] = role == op->def->variant ? r->out[0] : r->in[slot_of(op->def, role)];
    bool has_bias = op->n_in > BIAS && op->in[BIAS];
    labels[X][0] = labels[Y][0] = BATCH;
    if (op->attrs[GROUPS].i > 1) {
        labels[X][1] = labels[Y][1] = labels[WEIGHT][0] = OUT;
        r->grain[OUT] = op->attrs[GROUPS].i;
    } else { /* each part of a sum over channels would add the bias again */
        labels[X][1] = labels[WEIGHT][1] = has_bias && op->def->variant == Y ? 0 : IN;
        labels[Y][1] = labels[WEIGHT][0] = has_bias && op->def->variant == X ? 0 : OUT;
    }
    if (has_bias) {
        r->in[BIAS][0] = r->out[0][1];
    } else if (op->def->variant == WEIGHT) {
        r->linear = MS_BIT(0) | MS_BIT(1);
    } else {
        ms_mark_product(r, 0, 1);
        ms_mark_product(r, 1, 0);
    }
}

static bool stencil(const ms_op *op, int dim, ms_stencil *in) {
    int axis = dim - FIRST_AXIS;
    if (axis < 0)
        return false;
    ms_stencil of_x = {.window = reach_of(op->attrs, axis, value_of(op, WEIGHT)->desc.dims[dim]),
                       .stride = along(op->attrs, STRIDE, axis),
                       .low = along(op->attrs, LOW, axis),
                       .spread = 1};
    int64_t end = (value_of(op, Y)->desc.dims[dim] - 1) * of_x.stride - of_x.low + of_x.window;
    bool leaves_x = of_x.low > 0 || end > value_of(op, X)->desc.dims[dim];
    of_x.periodic = leaves_x && along(op->attrs, CIRCULAR, axis);
    in[0] = op->def->variant == X ? ms_transposed(of_x) : of_x;
    if (op->def->variant == WEIGHT)
        in[1] = (ms_stencil){.window = 1, .stride = 1, .spread = 1, .summed = true};
    return true;
}

/* The op that computes `role` from the other two. Its high padding ends at the last position that y meets, which gives
 * conv_transpose its size. */
static ms_value *emit(ms_builder *b, const ms_op *op, int role, ms_value *const values[ROLES]) {
    const ms_desc *x = &value_of(op, X)->desc, *y = &value_of(op, Y)->desc, *weight = &value_of(op, WEIGHT)->desc;
    int axes = x->ndim - FIRST_AXIS;
    int64_t high[MS_CONV_AXES];
    for (int d = FIRST_AXIS, axis = 0; d < x->ndim; d++, axis++)
        high[axis] = (y->dims[d] - 1) * along(op->attrs, STRIDE, axis) + reach_of(op->attrs, axis, weight->dims[d]) -
                     along(op->attrs, LOW, axis) - x->dims[d];
    ms_attr attrs[TAPS + 2] = {{0}};
    for (int i = 0; i < TAPS; i++) {
        attrs[i] = op->attrs[i];
        attrs[i].name = op->def->attrs[i].name;
    }
    attrs[HIGH] = (ms_attr)MS_INTS("high", high, axes);
    if (role == WEIGHT)
        attrs[TAPS] = (ms_attr)MS_INTS("taps", weight->dims + FIRST_AXIS, axes);
    return ms_emit(b, op_names[role], MS_IN(values[role == X ? Y : X], values[role == WEIGHT ? Y : WEIGHT]), attrs);
}

static void grad(ms_grad *g) {
    const ms_op_def *def = g->op->def;
    ms_value *values[ROLES];
    for (int role = 0; role < ROLES; role++)
        values[role] = role == def->variant ? g->dout[0] : g->in[slot_of(def, role)];
    for (int role = 0; role < ROLES; role++) {
        int slot = slot_of(def, role);
        if (role != def->variant && g->wanted[slot])
            g->din[slot] = emit(g->b, g->op, role, values);
    }
    if (def->variant != WEIGHT && g->wanted[BIAS])
        g->din[BIAS] = ms_emit_sum_to(g->b, g->dout[0], &g->in[BIAS]->desc);
}

static double flops(const ms_op *op) {
    const ms_desc *weight = &value_of(op, WEIGHT)->desc;
    return 2.0 * (double)ms_numel(&value_of(op, Y)->desc) * (double)ms_span(weight, 1, weight->ndim);
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_op_def *def = c->op->def;
    const ms_arg *of[ROLES];
    for (int role = 0; role < ROLES; role++)
        of[role] = role == def->variant ? &c->out[0] : &c->in[slot_of(def, role)];
    const ms_desc *x = &of[X]->desc, *y = &of[Y]->desc, *weight = &of[WEIGHT]->desc;
    int64_t groups = c->attrs[GROUPS].i > 1 && x->dims[1] > 0 ? x->dims[1] / weight->dims[1] : 1;
    ms_conv_args args = {.batch = x->dims[0],
                         .groups = groups,
                         .in = weight->dims[1],
                         .out = weight->dims[0] / groups,
                         .dtype = c->in[0].desc.dtype,
                         .x = def->variant == X ? NULL : of[X]->data,
                         .y = def->variant == Y ? NULL : of[Y]->data,
                         .weight = def->variant == WEIGHT ? NULL : of[WEIGHT]->data,
                         .bias = c->n_in > BIAS ? c->in[BIAS].data : NULL,
                         .result = ms_accumulator_of(&c->out[0])};
    for (int i = 0; i < MS_CONV_AXES; i++) {
        int d = x->ndim - MS_CONV_AXES + i, axis = d - FIRST_AXIS;
        args.axes[i] = (ms_conv_axis){.x = 1, .y = 1, .taps = 1, .stride = 1, .dilation = 1};
        if (axis < 0)
            continue;
        int64_t stride = along(c->attrs, STRIDE, axis);
        bool is_whole = x->dims[d] == of[X]->whole[d] && y->dims[d] == of[Y]->whole[d];
        args.axes[i] = (ms_conv_axis){.x = x->dims[d],
                                      .y = y->dims[d],
                                      .taps = weight->dims[d],
                                      .stride = stride,
                                      .dilation = along(c->attrs, DILATION, axis),
                                      .low = along(c->attrs, LOW, axis) + of[X]->offset[d] - of[Y]->offset[d] * stride,
                                      .circular = is_whole && along(c->attrs, CIRCULAR, axis)};
    }
    switch (def->variant) {
    case X: return c->kernels->conv_transpose(c->device, &args, err);
    case Y: return c->kernels->conv(c->device, &args, err);
    default: return c->kernels->conv_weight_grad(c->device, &args, err);
    }
}

#define ATTRS                                                                                                          \
    [STRIDE] = {.name = "stride", .type = MS_ATTR_INTS}, [DILATION] = {.name = "dilation", .type = MS_ATTR_INTS},      \
    [LOW] = {.name = "low", .type = MS_ATTR_INTS}, [HIGH] = {.name = "high", .type = MS_ATTR_INTS},                    \
    [CIRCULAR] = {.name = "circular", .type = MS_ATTR_INTS},                                                           \
    [GROUPS] = {.name = "groups", .type = MS_ATTR_INT, .fallback.i = 1}

static const ms_attr_def attrs[] = {ATTRS, {0}};

#define SHARED                                                                                                         \
    .outputs = {{.name = "out"}}, .place = place, .stencil = stencil, .grad = grad, .flops = flops, .launch = launch,  \
    .accumulates = MS_BIT(0)

#define LAYER(op)                                                                                                      \
    .name = #op, .inputs = {{.name = "x"}, {.name = "weight"}, {.name = "bias", .optional = true}}, .attrs = attrs,    \
    .flags = MS_OP_COSTLY | MS_OP_CONTRACTS | MS_OP_HAS_PATHS, SHARED, .epilogues = (const ms_epilogue[]) {            \
        {MS_FN_ADD, &ms_op_##op, .operand = BIAS}, {                                                                   \
            0                                                                                                          \
        }                                                                                                              \
    }

const ms_op_def ms_op_conv = {.variant = Y, .infer = infer, LAYER(conv)};

const ms_op_def ms_op_conv_transpose = {.variant = X, .infer = infer_transpose, LAYER(conv_transpose)};

const ms_op_def ms_op_conv_weight_grad = {
    .name = "conv_weight_grad",
    .inputs = {{.name = "x"}, {.name = "dy"}},
    .attrs = (const ms_attr_def[]){ATTRS, [TAPS] = {.name = "taps", .type = MS_ATTR_INTS, .required = true}, {0}},
    .flags = MS_OP_INTERNAL | MS_OP_HAS_PATHS,
    .variant = WEIGHT,
    .infer = infer_weight_grad,
    .accumulates_wide = MS_BIT(0),
    SHARED,
};
