/* out = (x - mean) * rstd * gain + bias over the last axis. x: [..., width]. gain, bias: [width].
 * rms_norm takes the mean as 0 and has no bias. */
#include "ops/common.h"
#include "ops/fp8.h"
#include "vm/passes/backward.h"

#include <math.h>
#include <string.h>

/* The gradient op has the same first two inputs. */
enum { X, GAIN, BIAS };
enum { DY = BIAS, SAVED_MEAN, SAVED_RSTD };
enum { OUT, MEAN, RSTD };
enum { RMS_RSTD = MEAN, RMS_SAVED_RSTD = SAVED_MEAN };

static const ms_attr_def attrs[] = {{.name = "epsilon", .type = MS_ATTR_FLOAT, .fallback.f = 1e-5}, {0}};

static ms_status check_parameter(const char *slot, const ms_desc *parameter, const ms_desc *x, ms_error *err) {
    if (parameter && (parameter->ndim != 1 || parameter->dims[0] != ms_last_dim(x)))
        return ms_fail(err, MS_ESHAPE, "%s %s must be a vector as long as the last axis of x %s", slot,
                       ms_shape_str(parameter).text, ms_shape_str(x).text);
    return parameter && parameter->dtype != MS_F32 ? ms_need_dtype_of(slot, parameter, "x", x, err) : MS_OK;
}

static ms_status check_x_and_gain(const ms_infer *c, ms_error *err) {
    MS_TRY(ms_need_float("x", c->in[X], err));
    MS_TRY(ms_need_ndim("x", c->in[X], 1, "[..., width]", err));
    return check_parameter("gain", c->in[GAIN], c->in[X], err);
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *bias = c->n_in > BIAS ? c->in[BIAS] : NULL;
    MS_TRY(check_x_and_gain(c, err));
    MS_TRY(check_parameter("bias", bias, c->in[X], err));
    if (c->in[GAIN] && bias)
        MS_TRY(ms_need_dtype_of("bias", bias, "gain", c->in[GAIN], err));
    if (!(c->attrs[0].f >= 0) || isinf(c->attrs[0].f))
        return ms_fail(err, MS_EINVAL, "epsilon = %g must be finite and at least 0; 1e-5 is usual", c->attrs[0].f);
    c->out[OUT] = *c->in[X];
    for (int i = OUT + 1; i < c->n_out; i++)
        c->out[i] = ms_rows_of(c->in[X], MS_F32);
    return MS_OK;
}

static void keep_whole(ms_labels labels) {
    memset(labels, 0, sizeof(ms_labels));
}

static void place(ms_rule *r) {
    ms_place_leading(r, r->op->in[X]->desc.ndim - 1);
    for (int i = GAIN; i < r->op->n_in; i++)
        keep_whole(r->in[i]);
}

/* (x - mean) rstd, in float32. `mean` may be NULL. */
static ms_value *normalized(ms_builder *b, ms_value *x, ms_value *mean, ms_value *rstd) {
    ms_value *wide = ms_emit_cast(b, x, MS_F32);
    return ms_apply2(b, "mul", mean ? ms_apply2(b, "sub", wide, ms_emit_column(b, mean, &x->desc)) : wide,
                     ms_emit_column(b, rstd, &x->desc));
}

/* Adds to x's gradient what a statistic passes on: `part`, over the width. */
static void pass_on(ms_grad *g, ms_value *part) {
    const ms_desc *x = &g->in[X]->desc;
    part = ms_emit_scale(g->b, part, 1.0 / (double)ms_last_dim(x));
    g->din[X] = g->din[X] ? ms_apply2(g->b, "add", g->din[X], part)
                          : ms_emit(g->b, "expand", MS_IN(part), MS_ATTRS(MS_INTS("shape", x->dims, x->ndim)));
}

/* For either form. The statistics have gradients since the gradient op reads them, and is differentiated in turn. */
static void grad(ms_grad *g) {
    ms_builder *b = g->b;
    int last = g->op->n_out - 1;
    ms_value *x = g->in[X], *mean = last == RSTD ? g->out[MEAN] : NULL, *rstd = g->out[last];
    if (g->dout[OUT]) {
        ms_value *dx = mean ? ms_emit(b, "layer_norm_grad", MS_IN(x, g->in[GAIN], g->dout[OUT], mean, rstd), NULL)
                            : ms_emit(b, "rms_norm_grad", MS_IN(x, g->in[GAIN], g->dout[OUT], rstd), NULL);
        for (int i = X; i < g->op->n_in; i++)
            g->din[i] = ms_output(dx, i);
    }
    if (mean && g->dout[MEAN])
        pass_on(g, ms_emit_column(b, g->dout[MEAN], &x->desc));
    if (g->dout[last]) {
        ms_value *factor = ms_emit_scale(b, ms_apply2(b, "mul", g->dout[last], ms_apply2(b, "mul", rstd, rstd)), -1);
        pass_on(g, ms_apply2(b, "mul", ms_emit_column(b, factor, &x->desc), normalized(b, x, mean, rstd)));
    }
}

static ms_layer_norm_args args_of(const ms_launch *c) {
    const ms_arg *x = &c->in[X], *gain = &c->in[GAIN];
    return (ms_layer_norm_args){.rows = ms_span(&x->desc, 0, x->desc.ndim - 1),
                                .width = ms_last_dim(&x->desc),
                                .dtype = x->desc.dtype,
                                .param_dtype = gain->data ? gain->desc.dtype : MS_F32,
                                .x = x->data,
                                .gain = gain->data};
}

/* For either form, whose last output is rstd. */
static ms_layer_norm_args forward_args(const ms_launch *c) {
    ms_layer_norm_args args = args_of(c);
    args.rms = c->n_in == BIAS;
    args.epsilon = (float)c->attrs[0].f;
    if (!args.rms && c->in[BIAS].data) {
        args.bias = c->in[BIAS].data;
        args.param_dtype = c->in[BIAS].desc.dtype;
    }
    args.y = c->out[OUT].data;
    args.mean = args.rms ? NULL : c->out[MEAN].data;
    args.rstd = c->out[c->n_out - 1].data;
    return args;
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_layer_norm_args args = forward_args(c);
    return c->kernels->layer_norm(c->device, &args, err);
}

extern const ms_op_def ms_op_add_layer_norm, ms_op_add_rms_norm;

const ms_op_def ms_op_layer_norm = {
    .name = "layer_norm",
    .inputs =
        {[X] = {.name = "x"}, [GAIN] = {.name = "gain", .optional = true}, [BIAS] = {.name = "bias", .optional = true}},
    .outputs = {[OUT] = {.name = "out"}, [MEAN] = {.name = "mean"}, [RSTD] = {.name = "rstd"}},
    .attrs = attrs,
    .infer = infer,
    .place = place,
    .grad = grad,
    .launch = launch,
    .with_residual = &ms_op_add_layer_norm,
    .with_casts = &ms_op_layer_norm_cast,
};

/* Its outputs are the gradients of X, GAIN and BIAS, from one pass over the rows. */
static ms_status infer_grad(const ms_op_def *def, ms_infer *c, ms_error *err) {
    const ms_desc *x = c->in[X];
    MS_TRY(check_x_and_gain(c, err));
    ms_desc rows = ms_rows_of(x, MS_F32);
    MS_TRY(ms_need_desc("dy", c->in[DY], x, err));
    for (int i = DY + 1; i < c->n_in; i++)
        MS_TRY(ms_need_desc(def->inputs[i].name, c->in[i], &rows, err));
    c->out[X] = *x;
    for (int i = GAIN; i < c->n_out; i++)
        c->out[i] = MS_DESC(c->in[GAIN] ? c->in[GAIN]->dtype : MS_F32, ms_last_dim(x));
    return MS_OK;
}

static void place_grad(ms_rule *r) {
    ms_place_leading(r, r->op->in[X]->desc.ndim - 1);
    keep_whole(r->in[GAIN]);
    for (int i = GAIN; i < r->op->n_out; i++)
        keep_whole(r->out[i]);
    r->linear = MS_BIT(DY);
}

/* dx = rstd (g - mean(g) - n mean(g n)), where g = dy gain and n is x normalized. The RMS form lacks mean(g). */
static bool compose_grad(ms_builder *b, const ms_op *op, ms_value *const *in, ms_value **out) {
    int last = in[X]->desc.ndim - 1;
    ms_value *mean = op->n_in > SAVED_RSTD ? in[SAVED_MEAN] : NULL, *rstd = in[op->n_in - 1];
    ms_value *n = normalized(b, in[X], mean, rstd), *dy = ms_emit_cast(b, in[DY], MS_F32);
    ms_value *g = in[GAIN] ? ms_apply2(b, "mul", dy, in[GAIN]) : dy;
    ms_value *along = ms_emit_along(b, "reduce_mean", ms_apply2(b, "mul", g, n), last);
    ms_value *rest = ms_apply2(b, "sub", g, ms_apply2(b, "mul", n, along));
    if (mean) {
        rest = ms_apply2(b, "sub", rest, ms_emit_along(b, "reduce_mean", g, last));
        out[BIAS] = ms_emit_sum_to(b, dy, &op->out[BIAS]->desc);
    }
    out[X] = ms_apply2(b, "mul", rest, ms_emit_column(b, rstd, &in[X]->desc));
    out[GAIN] = ms_emit_sum_to(b, ms_apply2(b, "mul", dy, n), &op->out[GAIN]->desc);
    return true;
}

static void grad_grad(ms_grad *g) {
    ms_grad_as_composed(g, compose_grad);
}

/* For either form, whose last input is rstd. */
static ms_status launch_grad(const ms_launch *c, ms_error *err) {
    ms_layer_norm_args args = args_of(c);
    args.rms = c->n_out == BIAS;
    args.dy = c->in[DY].data;
    args.rstd = c->in[c->n_in - 1].data;
    args.dx = ms_accumulator_of(&c->out[X]);
    args.dgain = ms_accumulator_of(&c->out[GAIN]);
    if (!args.rms) {
        args.mean = c->in[SAVED_MEAN].data;
        args.dbias = ms_accumulator_of(&c->out[BIAS]);
    }
    return c->kernels->layer_norm_grad(c->device, &args, err);
}

const ms_op_def ms_op_layer_norm_grad = {
    .name = "layer_norm_grad",
    .inputs = {[X] = {.name = "x"},
               [GAIN] = {.name = "gain", .optional = true},
               [DY] = {.name = "dy"},
               [SAVED_MEAN] = {.name = "mean"},
               [SAVED_RSTD] = {.name = "rstd"}},
    .outputs = {[X] = {.name = "dx"},
                [GAIN] = {.name = "dgain", .optional = true},
                [BIAS] = {.name = "dbias", .optional = true}},
    .flags = MS_OP_INTERNAL,
    .infer = infer_grad,
    .place = place_grad,
    .grad = grad_grad,
    .launch = launch_grad,
    .overwrites = MS_BIT(DY),
    .accumulates = MS_BIT(X) | MS_BIT(GAIN) | MS_BIT(BIAS),
    .accumulates_wide = MS_BIT(GAIN) | MS_BIT(BIAS),
};

const ms_op_def ms_op_rms_norm = {
    .name = "rms_norm",
    .inputs = {[X] = {.name = "x"}, [GAIN] = {.name = "gain", .optional = true}},
    .outputs = {[OUT] = {.name = "out"}, [RMS_RSTD] = {.name = "rstd"}},
    .attrs = attrs,
    .infer = infer,
    .place = place,
    .grad = grad,
    .launch = launch,
    .with_residual = &ms_op_add_rms_norm,
    .with_casts = &ms_op_rms_norm_cast,
};

const ms_op_def ms_op_rms_norm_grad = {
    .name = "rms_norm_grad",
    .inputs = {[X] = {.name = "x"},
               [GAIN] = {.name = "gain", .optional = true},
               [DY] = {.name = "dy"},
               [RMS_SAVED_RSTD] = {.name = "rstd"}},
    .outputs = {[X] = {.name = "dx"}, [GAIN] = {.name = "dgain", .optional = true}},
    .flags = MS_OP_INTERNAL,
    .infer = infer_grad,
    .place = place_grad,
    .grad = grad_grad,
    .launch = launch_grad,
    .overwrites = MS_BIT(DY),
    .accumulates = MS_BIT(X) | MS_BIT(GAIN),
    .accumulates_wide = MS_BIT(GAIN),
};

/* Either form of (x + offset) + residual. See with_residual in ms_op_def. */
static ms_status infer_with_residual(const ms_op_def *def, ms_infer *c, ms_error *err) {
    ms_infer norm = *c;
    norm.n_in -= 2;
    norm.n_out--;
    norm.out++;
    MS_TRY(infer(def, &norm, err));
    const ms_desc *x = c->in[X], *residual = c->in[norm.n_in], *offset = c->in[norm.n_in + 1];
    c->out[0] = *x;
    MS_TRY(ms_need_desc("residual", residual, x, err));
    return offset ? ms_need_desc("offset", offset, &MS_DESC(x->dtype, ms_last_dim(x)), err) : MS_OK;
}

static ms_status launch_with_residual(const ms_launch *c, ms_error *err) {
    ms_launch norm = *c;
    norm.n_in -= 2;
    norm.n_out--;
    norm.out++;
    ms_layer_norm_args args = forward_args(&norm);
    args.residual = c->in[norm.n_in].data;
    args.offset = c->in[norm.n_in + 1].data;
    args.sum = c->out[0].data;
    return c->kernels->layer_norm(c->device, &args, err);
}

#define RESIDUAL_AND_OFFSET                                                                                            \
    {.name = "residual"}, {                                                                                            \
        .name = "offset", .optional = true                                                                             \
    }
#define WITH_RESIDUAL                                                                                                  \
    .attrs = attrs, .flags = MS_OP_INTERNAL, .infer = infer_with_residual, .launch = launch_with_residual

const ms_op_def ms_op_add_layer_norm = {
    .name = "add_layer_norm",
    .inputs = {{.name = "x"},
               {.name = "gain", .optional = true},
               {.name = "bias", .optional = true},
               RESIDUAL_AND_OFFSET},
    .outputs = {{.name = "sum"}, {.name = "out"}, {.name = "mean"}, {.name = "rstd"}},
    WITH_RESIDUAL,
    .overwrites = MS_BIT(X) | MS_BIT(BIAS + 1),
};

const ms_op_def ms_op_add_rms_norm = {
    .name = "add_rms_norm",
    .inputs = {{.name = "x"}, {.name = "gain", .optional = true}, RESIDUAL_AND_OFFSET},
    .outputs = {{.name = "sum"}, {.name = "out"}, {.name = "rstd"}},
    WITH_RESIDUAL,
    .overwrites = MS_BIT(X) | MS_BIT(GAIN + 1),
};
