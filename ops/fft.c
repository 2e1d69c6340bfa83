/* Fourier transforms along one axis. A complex array has a last dimension of 2.
 *   rfft:   real to the first `modes` of its spectrum     irfft: those to `size` reals     fft: complex to complex
 * irfft counts each paired mode twice, for its conjugate. So each is the other's gradient, once `paired` undoes that.
 */
#include "ops/common.h"
#include "vm/device/fft_kernels.h"

#include <inttypes.h>
#include <math.h>

enum { AXIS, SCALE, LENGTH, PAIRED, INVERSE = LENGTH };
enum { MOST_POINTS = 1 << 30 };

static ms_status need_line(const ms_op_def *def, const ms_infer *c, int *axis, ms_error *err) {
    const ms_desc *x = c->in[0];
    MS_TRY(ms_need_float("x", x, err));
    MS_TRY(ms_resolve_axis(c->attrs[AXIS].i, x, axis, err));
    if (def->variant != MS_FFT_FROM_REAL && (ms_last_dim(x) != 2 || *axis == x->ndim - 1))
        return ms_fail(err, MS_ESHAPE,
                       "x %s must have a last axis of 2, for real and imaginary parts, after the axis to transform",
                       ms_shape_str(x).text);
    if (x->dims[*axis] < 1 || x->dims[*axis] > MOST_POINTS)
        return ms_fail(err, MS_ESHAPE, "axis %d of x %s must have a size from 1 to 2^30", *axis + 1,
                       ms_shape_str(x).text);
    return MS_OK;
}

static ms_status need_modes(int64_t modes, int64_t size, ms_error *err) {
    if (size < 1 || size > MOST_POINTS)
        return ms_fail(err, MS_ESHAPE, "size must be from 1 to 2^30, not %" PRId64, size);
    if (modes < 1 || modes > size / 2 + 1)
        return ms_fail(err, MS_ESHAPE, "a signal of length %" PRId64 " has 1 to %" PRId64 " modes, not %" PRId64, size,
                       size / 2 + 1, modes);
    return MS_OK;
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    int axis = 0;
    MS_TRY(need_line(def, c, &axis, err));
    const ms_desc *x = c->in[0];
    ms_desc *out = &c->out[0];
    *out = *x;
    if (def->variant == MS_FFT_FORWARD)
        return MS_OK;
    if (def->variant == MS_FFT_TO_REAL) {
        *out = ms_rows_of(x, x->dtype);
        out->dims[axis] = c->attrs[LENGTH].i;
        return need_modes(x->dims[axis], out->dims[axis], err);
    }
    if (x->ndim == MS_MAX_DIMS)
        return ms_fail(err, MS_ESHAPE,
                       "x %s has too many dimensions to add an axis for real and imaginary parts; merge two axes first",
                       ms_shape_str(x).text);
    out->dims[out->ndim++] = 2;
    out->dims[axis] = c->attrs[LENGTH].given ? c->attrs[LENGTH].i : x->dims[axis] / 2 + 1;
    return need_modes(out->dims[axis], x->dims[axis], err);
}

/* The dimensions that both sides have, without a complex one's last. */
static int grid_ndim(const ms_op_def *def, const ms_desc *x) {
    return x->ndim - (def->variant != MS_FFT_FROM_REAL);
}

static void place(ms_rule *r) {
    ms_place_leading(r, grid_ndim(r->op->def, &r->op->in[0]->desc));
    r->in[0][ms_op_axis(r->op)] = r->out[0][ms_op_axis(r->op)] = 0;
    r->linear = MS_BIT(0);
    r->moves = true;
}

static void grad(ms_grad *g) {
    const ms_attr *attrs = g->op->attrs;
    int64_t axis = ms_op_axis(g->op), length = g->in[0]->desc.dims[axis];
    ms_attr back[5] = {MS_INT("axis", axis), MS_FLOAT("scale", attrs[SCALE].f)};
    const char *name = "fft";
    if (g->op->def->variant == MS_FFT_FORWARD) {
        back[2] = (ms_attr)MS_INT("inverse", !attrs[INVERSE].i);
    } else {
        bool from_real = g->op->def->variant == MS_FFT_FROM_REAL;
        name = from_real ? "irfft" : "rfft";
        back[2] = (ms_attr)MS_INT(from_real ? "size" : "modes", length);
        back[3] = (ms_attr)MS_FLOAT("paired", attrs[PAIRED].f * (from_real ? 0.5 : 2));
    }
    g->din[0] = ms_emit(g->b, name, MS_IN(g->dout[0]), back);
}

static double flops(const ms_op *op) {
    const ms_desc *longer = op->def->variant == MS_FFT_TO_REAL ? &op->out[0]->desc : &op->in[0]->desc;
    return 2.5 * (double)ms_numel(longer) * log2((double)longer->dims[ms_op_axis(op)]);
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_desc *x = &c->in[0].desc, *y = &c->out[0].desc;
    int axis = ms_axis_of(c->attrs[AXIS].i, x);
    ms_fft_kind kind = (ms_fft_kind)c->op->def->variant;
    ms_fft_args args = {.kind = kind == MS_FFT_FORWARD && c->attrs[INVERSE].i ? MS_FFT_BACKWARD : kind,
                        .outer = ms_span(x, 0, axis),
                        .size = (kind == MS_FFT_TO_REAL ? y : x)->dims[axis],
                        .modes = (kind == MS_FFT_TO_REAL ? x : y)->dims[axis],
                        .inner = ms_span(x, axis + 1, grid_ndim(c->op->def, x)),
                        .scale = (float)c->attrs[SCALE].f,
                        .paired = kind == MS_FFT_FORWARD ? 1 : (float)c->attrs[PAIRED].f,
                        .dtype = x->dtype,
                        .x = c->in[0].data,
                        .y = c->out[0].data};
    return c->kernels->fft(c->device, &args, err);
}

#define TRANSFORM(op, kind, last_axis, ...)                                                                            \
    const ms_op_def ms_op_##op = {                                                                                     \
        .name = #op,                                                                                                   \
        .inputs = {{.name = "x"}},                                                                                     \
        .outputs = {{.name = "out"}},                                                                                  \
        .attrs = (const ms_attr_def[]){{.name = "axis", .type = MS_ATTR_AXIS, .fallback.i = (last_axis)},              \
                                       {.name = "scale", .type = MS_ATTR_FLOAT, .fallback.f = 1},                      \
                                       __VA_ARGS__,                                                                    \
                                       {0}},                                                                           \
        .variant = (kind),                                                                                             \
        .infer = infer,                                                                                                \
        .place = place,                                                                                                \
        .grad = grad,                                                                                                  \
        .flops = flops,                                                                                                \
        .launch = launch,                                                                                              \
    }

TRANSFORM(rfft, MS_FFT_FROM_REAL, -1, {.name = "modes", .type = MS_ATTR_INT},
          {.name = "paired", .type = MS_ATTR_FLOAT, .fallback.f = 1});
TRANSFORM(irfft, MS_FFT_TO_REAL, -2, {.name = "size", .type = MS_ATTR_INT, .required = true},
          {.name = "paired", .type = MS_ATTR_FLOAT, .fallback.f = 1});
TRANSFORM(fft, MS_FFT_FORWARD, -2, {.name = "inverse", .type = MS_ATTR_BOOL});
