/* The loss of each item, from logits [..., classes] and labels [...]. Four ops share one kernel:
 *   cross_entropy            (logits, labels)             -> loss, lse
 *   cross_entropy_parts      (logits, labels)             -> picked, lse   over a rank's share of the classes
 *   cross_entropy_grad       (logits, labels, lse, dloss) -> dlogits       likewise
 *   cross_entropy_with_grad  (logits, labels, dloss)      -> dlogits, loss made by the fusion pass
 * All but the logits, their gradient and the labels are float32, with one element per item. */
#include "ops/common.h"
#include "vm/passes/backward.h"

enum { LOGITS, LABELS };
enum { IGNORE_INDEX, LABEL_SMOOTHING };
enum { LOSS, PARTS, GRAD, WITH_GRAD }; /* the variants */

static const ms_attr_def attrs[] = {[IGNORE_INDEX] = {.name = "ignore_index", .type = MS_ATTR_INT, .fallback.i = -100},
                                    [LABEL_SMOOTHING] = {.name = "label_smoothing", .type = MS_ATTR_FLOAT},
                                    {0}};

static bool makes_dlogits(const ms_op_def *def) {
    return def->variant == GRAD || def->variant == WITH_GRAD;
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    const ms_desc *logits = c->in[LOGITS], *labels = c->in[LABELS];
    double smoothing = c->attrs[LABEL_SMOOTHING].f;
    MS_TRY(ms_need_float("logits", logits, err));
    MS_TRY(ms_need_ids("labels", labels, err));
    MS_TRY(ms_need_ndim("logits", logits, 1, "[..., classes]", err));
    ms_desc items = ms_rows_of(logits, MS_F32);
    if (!ms_same_shape(labels, &items))
        return ms_fail(err, MS_ESHAPE,
                       "logits %s need labels of shape %s, one class index per item, but they have %s; the classes "
                       "are the last axis of the logits",
                       ms_shape_str(logits).text, ms_shape_str(&items).text, ms_shape_str(labels).text);
    if (!(smoothing >= 0 && smoothing <= 1))
        return ms_fail(err, MS_EINVAL, "label_smoothing = %g must be from 0 to 1", smoothing);
    for (int i = LABELS + 1; i < c->n_in; i++)
        MS_TRY(ms_need_desc(def->inputs[i].name, c->in[i], &items, err));
    for (int i = 0; i < c->n_out; i++)
        c->out[i] = i == 0 && makes_dlogits(def) ? *logits : items;
    return MS_OK;
}

static void place(ms_rule *r) {
    int variant = r->op->def->variant, last = r->op->in[LOGITS]->desc.ndim - 1;
    ms_place_leading(r, last);
    if (variant == PARTS) {
        r->in[LOGITS][last] = MS_SPARE_LABEL;
        r->combine[1] = MS_COMBINE_LOGSUMEXP;
    } else if (variant == GRAD) {
        r->in[LOGITS][last] = r->out[0][last] = MS_SPARE_LABEL;
        r->linear = MS_BIT(r->op->n_in - 1);
    }
}

static bool expand(ms_builder *b, const ms_op *op, ms_value *const *in, ms_value **out) {
    ms_value *picked = ms_emit_like(b, "cross_entropy_parts", in, op->n_in, op);
    /* Both are reduced as they are: added to a partial sum, lse would cost the difference its precision. */
    ms_value *lse = ms_emit(b, "place", MS_IN(ms_output(picked, 1)), MS_ATTRS(MS_STRING("to", "reduced")));
    picked = ms_emit(b, "place", MS_IN(picked), MS_ATTRS(MS_STRING("to", "reduced")));
    ms_value *scored = ms_apply2(b, "ne", in[LABELS], ms_emit_scalar(b, MS_I64, (double)op->attrs[IGNORE_INDEX].i));
    out[0] = ms_emit_masked(b, scored, ms_apply2(b, "sub", lse, picked));
    out[1] = lse;
    return true;
}

static void grad(ms_grad *g) {
    if (ms_only_first_flows(g))
        g->din[LOGITS] =
            ms_emit_like(g->b, "cross_entropy_grad", MS_IN(g->in[LOGITS], g->in[LABELS], g->out[1], g->dout[0]), g->op);
}

/* dloss (softmax - target), which stands for lse's share too. */
static bool compose_grad(ms_builder *b, const ms_op *op, ms_value *const *in, ms_value **out) {
    int64_t classes = ms_last_dim(&in[LOGITS]->desc);
    double smoothing = op->attrs[LABEL_SMOOTHING].f;
    ms_value *labels = ms_emit_column(b, in[LABELS], &in[LOGITS]->desc);
    ms_value *dloss = ms_emit_column(b, in[op->n_in - 1], &in[LOGITS]->desc);
    ms_value *all = ms_emit(b, "arange", MS_NO_INPUTS, MS_ATTRS(MS_INT("count", classes)));
    ms_value *hits = ms_emit_cast(b, ms_apply2(b, "eq", labels, all), MS_F32);
    ms_value *target =
        ms_emit(b, "scale", MS_IN(hits),
                MS_ATTRS(MS_FLOAT("scale", 1 - smoothing), MS_FLOAT("offset", smoothing / (double)classes)));
    ms_value *excess = ms_apply2(b, "sub", ms_apply(b, "softmax", ms_emit_cast(b, in[LOGITS], MS_F32)), target);
    ms_value *scored = ms_apply2(b, "ne", labels, ms_emit_scalar(b, MS_I64, (double)op->attrs[IGNORE_INDEX].i));
    out[0] = ms_apply2(b, "mul", excess, ms_emit_masked(b, scored, dloss));
    return true;
}

static void grad_grad(ms_grad *g) {
    ms_grad_as_composed(g, compose_grad);
}

static size_t workspace(const ms_op *op) {
    return ms_ids_workspace(op->in[LABELS]);
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_arg *logits = &c->in[LOGITS];
    int variant = c->op->def->variant, last = logits->desc.ndim - 1;
    ms_cross_entropy_args args = {.rows = ms_span(&logits->desc, 0, last),
                                  .classes = logits->desc.dims[last],
                                  .first = logits->offset[last],
                                  .vocabulary = logits->whole[last],
                                  .ignore = c->attrs[IGNORE_INDEX].i,
                                  .smoothing = (float)c->attrs[LABEL_SMOOTHING].f,
                                  .dtype = logits->desc.dtype,
                                  .logits = logits->data,
                                  .pitch = logits->pitch,
                                  .guard = c->guard};
    MS_TRY(ms_wide_ids(c, &c->in[LABELS], &args.labels, err));
    if (makes_dlogits(c->op->def)) {
        args.whole_lse = variant == GRAD ? c->in[LABELS + 1].data : NULL;
        args.dloss = c->in[c->n_in - 1].data;
        args.dlogits = c->out[0].data;
        args.dlogits_pitch = c->out[0].pitch;
        args.loss = variant == WITH_GRAD ? c->out[1].data : NULL;
    } else {
        *(variant == LOSS ? &args.loss : &args.picked) = c->out[0].data;
        args.lse = c->out[1].data;
    }
    return c->kernels->cross_entropy(c->device, &args, err);
}

#define CROSS_ENTROPY(op_name, which)                                                                                  \
    .name = (op_name), .variant = (which), .attrs = attrs, .infer = infer, .place = place, .workspace = workspace,     \
    .launch = launch, .pitched_inputs = MS_BIT(LOGITS),                                                                \
    .fault = "label|labels count from 0, so check the data, raise the vocabulary size or set ignore_index"

const ms_op_def ms_op_cross_entropy = {
    CROSS_ENTROPY("cross_entropy", LOSS),
    .inputs = {{.name = "logits"}, {.name = "labels"}},
    .outputs = {{.name = "loss"}, {.name = "lse"}},
    .flags = MS_OP_SCORES | MS_OP_FAULTS,
    .expand = expand,
    .grad = grad,
};

const ms_op_def ms_op_cross_entropy_parts = {
    CROSS_ENTROPY("cross_entropy_parts", PARTS),
    .inputs = {{.name = "logits"}, {.name = "labels"}},
    .outputs = {{.name = "picked"}, {.name = "lse"}},
    .flags = MS_OP_SCORES | MS_OP_FAULTS | MS_OP_INTERNAL,
};

const ms_op_def ms_op_cross_entropy_with_grad = {
    CROSS_ENTROPY("cross_entropy_with_grad", WITH_GRAD),
    .inputs = {{.name = "logits"}, {.name = "labels"}, {.name = "dloss"}},
    .outputs = {{.name = "dlogits"}, {.name = "loss"}},
    .flags = MS_OP_SCORES | MS_OP_FAULTS | MS_OP_INTERNAL,
    .overwrites = MS_BIT(LOGITS),
    .pitched_outputs = MS_BIT(0),
};

const ms_op_def ms_op_cross_entropy_grad = {
    CROSS_ENTROPY("cross_entropy_grad", GRAD),
    .inputs = {{.name = "logits"}, {.name = "labels"}, {.name = "lse"}, {.name = "dloss"}},
    .outputs = {{.name = "dlogits"}},
    .flags = MS_OP_SCORES | MS_OP_FAULTS | MS_OP_INTERNAL,
    .grad = grad_grad,
    .forward = &ms_op_cross_entropy,
    .with_forward = &ms_op_cross_entropy_with_grad,
    .overwrites = MS_BIT(LOGITS),
    .pitched_outputs = MS_BIT(0),
};
