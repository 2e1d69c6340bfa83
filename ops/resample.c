/* Pooling and interpolation along one axis, which gets `size` positions. A grid takes one op for each of its axes.
 *
 * resample is linear, and with `transposed` is its own gradient. window_max also gives `taps`, the place of each winner
 * in its window. resample picks by those, so both have derivatives of any order. */
#include "kernels/formulas/resample.h"
#include "ops/common.h"

#include <inttypes.h>
#include <string.h>

enum { X, TAPS };
enum { AXIS, SIZE, WINDOW, STRIDE, DILATION, PADDING, MODE, TRANSPOSED };
enum { MOST = 1 << 30 };

static const char *const modes[] = {"nearest", "linear", "corners", "mean", "inner_mean", "pick", NULL};

static ms_resampling mode_named(const char *name) {
    int how = 0;
    while (how < MS_RESAMPLE_PICK && strcmp(modes[how], name) != 0)
        how++;
    return (ms_resampling)how;
}

static bool seeks(const ms_op_def *def) {
    return def->variant == MS_RESAMPLE_MAX;
}

static bool is_transposed(const ms_op_def *def, const ms_attr *attrs) {
    return !seeks(def) && attrs[TRANSPOSED].i;
}

/* `count` is x's whole size along the axis. */
static ms_resampler map_of(const ms_op_def *def, const ms_attr *attrs, int64_t count) {
    bool transposed = is_transposed(def, attrs);
    ms_resampler map = {.how = seeks(def) ? MS_RESAMPLE_MAX : mode_named(attrs[MODE].s),
                        .sources = transposed ? attrs[SIZE].i : count,
                        .targets = transposed ? count : attrs[SIZE].i,
                        .window = attrs[WINDOW].i,
                        .stride = attrs[STRIDE].i,
                        .dilation = attrs[DILATION].i,
                        .padding = attrs[PADDING].i};
    if (map.how == MS_RESAMPLE_CORNERS && (map.sources == 1 || map.targets == 1))
        map.how = MS_RESAMPLE_NEAREST;
    return map;
}

static ms_status need_mode(const ms_infer *c, int axis, ms_error *err) {
    ms_resampling how = mode_named(c->attrs[MODE].s);
    if ((how == MS_RESAMPLE_PICK) != (c->in[TAPS] != NULL))
        return ms_fail(err, MS_EINVAL, "mode 'pick' needs the input taps, and no other mode takes it");
    if (how != MS_RESAMPLE_PICK)
        return c->attrs[DILATION].i == 1 ? MS_OK : ms_fail(err, MS_EINVAL, "only mode 'pick' takes a dilation");
    ms_desc taps = *c->in[X];
    taps.dtype = MS_I32;
    if (!c->attrs[TRANSPOSED].i)
        taps.dims[axis] = c->attrs[SIZE].i;
    return ms_need_desc("taps", c->in[TAPS], &taps, err);
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    const ms_desc *x = c->in[X];
    int axis = 0;
    MS_TRY(ms_need_float("x", x, err));
    MS_TRY(ms_resolve_axis(c->attrs[AXIS].i, x, &axis, err));
    if (x->dims[axis] < 1 || x->dims[axis] > MOST)
        return ms_fail(err, MS_ESHAPE, "axis %d of x %s must have a size from 1 to 2^30", axis + 1,
                       ms_shape_str(x).text);
    for (int i = SIZE; i <= PADDING; i++)
        if (c->attrs[i].i < (i != PADDING) || c->attrs[i].i > MOST)
            return ms_fail(err, MS_EINVAL, "%s must be from %d to 2^30, not %" PRId64, def->attrs[i].name, i != PADDING,
                           c->attrs[i].i);
    c->out[0] = *x;
    c->out[0].dims[axis] = c->attrs[SIZE].i;
    MS_TRY(ms_desc_check(&c->out[0], err));
    if (!seeks(def))
        return need_mode(c, axis, err);
    c->out[TAPS] = c->out[0];
    c->out[TAPS].dtype = MS_I32;
    return MS_OK;
}

static void place(ms_rule *r) {
    ms_place_except(r, ms_op_axis(r->op));
    r->linear = seeks(r->op->def) ? 0 : MS_BIT(X);
}

static bool stencil(const ms_op *op, int dim, ms_stencil *in) {
    if (dim != ms_op_axis(op))
        return false;
    bool transposed = is_transposed(op->def, op->attrs);
    ms_resampler map = map_of(op->def, op->attrs, op->in[X]->desc.dims[dim]);
    ms_reach reach = ms_reach_of(&map);
    in[X] = (ms_stencil){.window = reach.window, .stride = reach.stride, .low = reach.low, .spread = reach.spread};
    if (transposed)
        in[X] = ms_transposed(in[X]);
    in[X].window = in[X].window < 1 ? 1 : in[X].window;
    in[X].far = map.how <= MS_RESAMPLE_CORNERS;
    if (map.how == MS_RESAMPLE_PICK)
        in[TAPS] = transposed ? in[X] : (ms_stencil){.window = 1, .stride = 1, .spread = 1};
    return true;
}

static void grad(ms_grad *g) {
    const ms_op *op = g->op;
    ms_attr attrs[TRANSPOSED + 2] = {[MODE] = MS_STRING("mode", seeks(op->def) ? "pick" : op->attrs[MODE].s),
                                     [TRANSPOSED] = MS_INT("transposed", !is_transposed(op->def, op->attrs))};
    for (int i = AXIS; i <= PADDING; i++)
        attrs[i] = (ms_attr)MS_INT(op->def->attrs[i].name, op->attrs[i].i);
    attrs[SIZE].i = g->in[X]->desc.dims[ms_op_axis(op)];
    g->din[X] = ms_emit(g->b, "resample", MS_IN(g->dout[0], seeks(op->def) ? g->out[TAPS] : g->in[TAPS]), attrs);
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_op_def *def = c->op->def;
    const ms_arg *x = &c->in[X], *y = &c->out[0], *taps = seeks(def) ? &c->out[TAPS] : &c->in[TAPS];
    int axis = ms_axis_of(c->attrs[AXIS].i, &x->desc);
    const ms_resample_args args = {.map = map_of(def, c->attrs, x->whole[axis]),
                                   .transposed = is_transposed(def, c->attrs),
                                   .outer = ms_span(&x->desc, 0, axis),
                                   .inner = ms_span(&x->desc, axis + 1, x->desc.ndim),
                                   .x_first = x->offset[axis],
                                   .x_count = x->desc.dims[axis],
                                   .y_first = y->offset[axis],
                                   .y_count = y->desc.dims[axis],
                                   .dtype = x->desc.dtype,
                                   .x = x->data,
                                   .taps = taps->data,
                                   .taps_first = taps->offset[axis],
                                   .taps_count = taps->desc.dims[axis],
                                   .y = ms_accumulator_of(y)};
    return c->kernels->resample(c->device, &args, err);
}

#define ATTRS                                                                                                          \
    [AXIS] = {.name = "axis", .type = MS_ATTR_AXIS, .fallback.i = -1},                                                 \
    [SIZE] = {.name = "size", .type = MS_ATTR_INT, .required = true},                                                  \
    [WINDOW] = {.name = "window", .type = MS_ATTR_INT, .fallback.i = 1},                                               \
    [STRIDE] = {.name = "stride", .type = MS_ATTR_INT, .fallback.i = 1},                                               \
    [DILATION] = {.name = "dilation", .type = MS_ATTR_INT, .fallback.i = 1},                                           \
    [PADDING] = {.name = "padding", .type = MS_ATTR_INT}
#define SHARED .infer = infer, .place = place, .stencil = stencil, .grad = grad, .launch = launch

const ms_op_def ms_op_resample = {
    .name = "resample",
    .inputs = {[X] = {.name = "x"}, [TAPS] = {.name = "taps", .optional = true}},
    .outputs = {{.name = "out"}},
    .attrs =
        (const ms_attr_def[]){ATTRS,
                              [MODE] = {.name = "mode", .type = MS_ATTR_STRING, .required = true, .choices = modes},
                              [TRANSPOSED] = {.name = "transposed", .type = MS_ATTR_BOOL},
                              {0}},
    SHARED,
    .accumulates = MS_BIT(0),
};

const ms_op_def ms_op_window_max = {
    .name = "window_max",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}, [TAPS] = {.name = "taps"}},
    .attrs = (const ms_attr_def[]){ATTRS, {0}},
    .variant = MS_RESAMPLE_MAX,
    SHARED,
};
