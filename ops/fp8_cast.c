/* x [..., columns] as padded fp8 matrices, plain and transposed, and the activations and norms that cast their own
 * results so (see vm/passes/fp8.h). Each also raises its tensor's maximum, in place in `scales`. */
#include "kernels/formulas/fp8.h"
#include "ops/fp8.h"

enum { TENSORS, DTYPES, OWN_ATTR };
enum { X, GAIN, BIAS }; /* a norm's */
enum { COPIES = 2 };    /* of each result */

static ms_status infer_copies(const ms_op_def *def, ms_infer *c, ms_error *err) {
    const ms_desc *x = c->in[X];
    const ms_attr *dtypes = &c->attrs[DTYPES];
    int results = ms_fp8_result_count((ms_fp8_source)def->variant), own = c->n_out - COPIES * results;
    MS_TRY(ms_need_float("x", x, err));
    MS_TRY(ms_need_ndim("x", x, 1, "[..., columns]", err));
    MS_TRY(ms_need_fp8_tensors(c->in[c->n_in - 1], &c->attrs[TENSORS], results, -1, err));
    int64_t rows = ms_fp8_padded(ms_span(x, 0, x->ndim - 1)), columns = ms_fp8_padded(ms_last_dim(x));
    for (int i = 0; i < results && own >= 0; i++) {
        if (dtypes->count != results || (dtypes->ints[i] != MS_E4M3 && dtypes->ints[i] != MS_E5M2))
            return ms_fail(err, MS_EDTYPE, "dtypes must give e4m3 or e5m2 for each result");
        c->out[own + COPIES * i] = MS_DESC((ms_dtype)dtypes->ints[i], rows, columns);
        c->out[own + COPIES * i + 1] = MS_DESC((ms_dtype)dtypes->ints[i], columns, rows);
    }
    for (int i = 0; i < own; i++)
        c->out[i] = i < results ? *x : ms_rows_of(x, MS_F32);
    return MS_OK;
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    for (int i = X + 1; i < c->n_in - 1; i++)
        MS_TRY(ms_need_desc(def->inputs[i].name, c->in[i], c->in[X], err));
    return infer_copies(def, c, err);
}

static ms_fp8_cast_args args_of(const ms_launch *c) {
    const ms_desc *x = &c->in[X].desc;
    int results = ms_fp8_result_count((ms_fp8_source)c->op->def->variant), own = c->n_out - COPIES * results;
    ms_fp8_cast_args args = {.source = (ms_fp8_source)c->op->def->variant,
                             .rows = ms_span(x, 0, x->ndim - 1),
                             .columns = ms_last_dim(x),
                             .dtype = x->dtype,
                             .in = {c->in[X].data}};
    args.padded_rows = ms_fp8_padded(args.rows);
    args.padded_columns = ms_fp8_padded(args.columns);
    for (int i = 0; i < results; i++) {
        args.out[i].scale = ms_fp8_scale_in(&c->in[c->n_in - 1], c->attrs[TENSORS].ints[i]);
        args.out[i].kept = own > 0 ? c->out[i].data : NULL;
    }
    for (int i = 0; own >= 0 && own + i < c->n_out; i++) { /* a short microbatch may have a full one's padding */
        const ms_arg *copy = &c->out[own + i];
        ms_fp8_copies *out = &args.out[i / COPIES];
        int transposed = i % COPIES;
        if (!copy->data)
            continue;
        *(transposed ? &out->transposed : &out->rows) = copy->data;
        out->dtype = copy->desc.dtype;
        args.padded_rows = copy->desc.dims[transposed];
        args.padded_columns = copy->desc.dims[!transposed];
    }
    return args;
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    ms_fp8_cast_args args = args_of(c);
    for (int i = X + 1; i < c->n_in - 1; i++)
        args.in[i] = c->in[i].data;
    const ms_attr *exact = ms_op_attr(c->op, "exact");
    if (exact && exact->i)
        args.source = args.source == MS_FP8_GELU ? MS_FP8_GELU_ERF : MS_FP8_GELU_ERF_GRAD;
    return c->kernels->fp8_cast(c->device, &args, err);
}

/* clang-format off */
#define CAST_ATTRS [TENSORS] = {.name = "tensors", .type = MS_ATTR_INTS}, [DTYPES] = {.name = "dtypes", .type = MS_ATTR_INTS}
#define SCALES {.name = "scales"}
#define OPTIONAL(slot) {.name = slot, .optional = true}
#define BOTH(prefix) OPTIONAL(prefix "plain"), OPTIONAL(prefix "transposed")
#define CAST(op, source) .name = #op, .variant = MS_FP8_##source, .infer = infer, .launch = launch
/* clang-format on */

static const ms_attr_def attrs[] = {CAST_ATTRS, {0}};
static const ms_attr_def gelu_attrs[] = {CAST_ATTRS, {.name = "exact", .type = MS_ATTR_BOOL}, {0}};
static const ms_attr_def norm_attrs[] = {
    CAST_ATTRS, {.name = "epsilon", .type = MS_ATTR_FLOAT, .fallback.f = 1e-5}, {0}};

const ms_op_def ms_op_fp8_cast = {CAST(fp8_cast, PLAIN), .inputs = {{.name = "x"}, SCALES}, .outputs = {BOTH("")},
                                  .attrs = attrs, .flags = MS_OP_INTERNAL};

/* Only the maximum, for a step that has no scales yet. */
const ms_op_def ms_op_fp8_measure = {CAST(fp8_measure, PLAIN), .inputs = {{.name = "x"}, SCALES}, .attrs = attrs,
                                     .flags = MS_OP_INTERNAL | MS_OP_EFFECT};

const ms_op_def ms_op_gelu_cast = {CAST(gelu_cast, GELU), .inputs = {{.name = "x"}, SCALES},
                                   .outputs = {OPTIONAL("out"), BOTH("")}, .attrs = gelu_attrs,
                                   .flags = MS_OP_INTERNAL};

const ms_op_def ms_op_gelu_grad_cast = {
    CAST(gelu_grad_cast, GELU_GRAD), .inputs = {{.name = "dy"}, {.name = "saved"}, SCALES},
    .outputs = {OPTIONAL("out"), BOTH("")}, .attrs = gelu_attrs, .flags = MS_OP_INTERNAL};

const ms_op_def ms_op_swiglu_cast = {CAST(swiglu_cast, SWIGLU), .inputs = {{.name = "gate"}, {.name = "up"}, SCALES},
                                     .outputs = {OPTIONAL("out"), BOTH("")}, .attrs = attrs, .flags = MS_OP_INTERNAL};

const ms_op_def ms_op_swiglu_grad_cast = {CAST(swiglu_grad_cast, SWIGLU_GRAD),
                                          .inputs = {{.name = "gate"}, {.name = "up"}, {.name = "dy"}, SCALES},
                                          .outputs = {OPTIONAL("dgate"), OPTIONAL("dup"), BOTH("dgate_"), BOTH("dup_")},
                                          .attrs = attrs, .flags = MS_OP_INTERNAL};

static ms_status infer_norm(const ms_op_def *def, ms_infer *c, ms_error *err) {
    const ms_desc *x = c->in[X], *gain = c->in[GAIN];
    MS_TRY(infer_copies(def, c, err));
    for (int i = GAIN; i < c->n_in - 1; i++) {
        const ms_desc *like = gain ? gain : c->in[i];
        if (c->in[i])
            MS_TRY(ms_need_desc(def->inputs[i].name, c->in[i],
                                &MS_DESC(like->dtype == MS_F32 ? MS_F32 : x->dtype, ms_last_dim(x)), err));
    }
    return MS_OK;
}

/* A transposed copy is written in tiles, which cannot see a whole row. So the norm's own kernel goes first, and writes
 * only the statistics, unless something else reads its result. */
static ms_status launch_norm(const ms_launch *c, ms_error *err) {
    ms_fp8_cast_args cast = args_of(c);
    bool rms = c->op->def == &ms_op_rms_norm_cast;
    const ms_arg *gain = &c->in[GAIN], *bias = rms ? &(ms_arg){0} : &c->in[BIAS];
    const ms_layer_norm_args norm = {.rows = cast.rows,
                                     .width = cast.columns,
                                     .epsilon = (float)c->attrs[OWN_ATTR].f,
                                     .dtype = cast.dtype,
                                     .param_dtype = (gain->data ? gain : bias)->desc.dtype,
                                     .x = cast.in[X],
                                     .gain = gain->data,
                                     .bias = bias->data,
                                     .mean = rms ? NULL : c->out[1].data,
                                     .rstd = c->out[rms ? 1 : 2].data,
                                     .y = cast.out[0].kept,
                                     .rms = rms};
    MS_TRY(c->kernels->layer_norm(c->device, &norm, err));
    if (norm.y) {
        cast.source = MS_FP8_PLAIN;
        cast.in[X] = norm.y;
        cast.out[0].kept = NULL;
    } else {
        cast.mean = norm.mean;
        cast.rstd = norm.rstd;
        cast.gain = norm.gain;
        cast.bias = norm.bias;
        cast.param_dtype = norm.param_dtype;
    }
    return c->kernels->fp8_cast(c->device, &cast, err);
}

#define NORM                                                                                                           \
    .variant = MS_FP8_NORM, .attrs = norm_attrs, .flags = MS_OP_INTERNAL, .infer = infer_norm, .launch = launch_norm

const ms_op_def ms_op_layer_norm_cast = {.name = "layer_norm_cast",
                                         .inputs = {{.name = "x"}, OPTIONAL("gain"), OPTIONAL("bias"), SCALES},
                                         .outputs = {OPTIONAL("out"), {.name = "mean"}, {.name = "rstd"}, BOTH("")},
                                         NORM};

const ms_op_def ms_op_rms_norm_cast = {.name = "rms_norm_cast",
                                       .inputs = {{.name = "x"}, OPTIONAL("gain"), SCALES},
                                       .outputs = {OPTIONAL("out"), {.name = "rstd"}, BOTH("")},
                                       NORM};
