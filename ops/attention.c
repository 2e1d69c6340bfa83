/* out = dropout(softmax(cap(scale * q k') + bias)) v for each head; the scores are never stored.
 * cap(s) is soft_cap * tanh(s / soft_cap), if that is given.
 * q, out: [..., q_length, heads * size]. k, v: [..., k_length, kv_heads * size]. lse: [..., heads, q_length].
 * `heads` is the logical count, and kv_heads follows from k's width.
 * key_start, key_end: [..., q_length] integers that bound the keys that each query sees. key_mask: [..., k_length]
 * bools. bias: [..., heads, q_length, k_length], broadcast along all but its last axis. With by_distance, that axis is
 * indexed by key - query + q_length - 1. A window counts back from a causal query's own key, or else from key_end. */
#include "ops/attention.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
    Q = MS_ATTENTION_Q,
    K = MS_ATTENTION_K,
    V,
    KEY_START,
    KEY_END,
    KEY_MASK,
    BIAS = MS_ATTENTION_BIAS,
    SAVED_OUT,
    SAVED_LSE,
    DY
};
enum { OUT, LSE };
enum { DBIAS = V + 1 };
enum { HEADS, CAUSAL, SCALE, DROPOUT, IS_TEST, BY_DISTANCE, SOFT_CAP, WINDOW };
enum { BY_HEAD = MS_SPARE_LABEL, BY_QUERY };

static const ms_attr_def attrs[] = {[HEADS] = {.name = "heads", .type = MS_ATTR_INT, .required = true},
                                    [CAUSAL] = {.name = "causal", .type = MS_ATTR_BOOL},
                                    [SCALE] = {.name = "scale", .type = MS_ATTR_FLOAT},
                                    [DROPOUT] = {.name = "dropout", .type = MS_ATTR_FLOAT},
                                    [IS_TEST] = {.name = "is_test", .type = MS_ATTR_BOOL},
                                    [BY_DISTANCE] = {.name = "by_distance", .type = MS_ATTR_BOOL},
                                    [SOFT_CAP] = {.name = "soft_cap", .type = MS_ATTR_FLOAT},
                                    [WINDOW] = {.name = "window", .type = MS_ATTR_INT},
                                    MS_STREAM_ATTRS,
                                    {0}};

static int64_t length_of(const ms_desc *x) {
    return x->dims[x->ndim - 2];
}

static double rate_of(const ms_attr *given) {
    return given[IS_TEST].i ? 0 : given[DROPOUT].f;
}

static ms_status check_heads(const ms_desc *q, const ms_desc *k, int64_t heads, ms_error *err) {
    if (heads < 1 || ms_last_dim(q) < heads || ms_last_dim(q) % heads != 0)
        return ms_fail(err, MS_ESHAPE,
                       "the last axis of q %s does not divide into heads = %" PRId64 "; it must be heads * size",
                       ms_shape_str(q).text, heads);
    int64_t size = ms_last_dim(q) / heads, kv_heads = ms_last_dim(k) / size;
    if (kv_heads < 1 || ms_last_dim(k) % size != 0 || heads % kv_heads != 0)
        return ms_fail(err, MS_ESHAPE,
                       "q %s has %" PRId64 " heads of size %" PRId64 ", so the last axis of k %s must be %" PRId64
                       " times a divisor of %" PRId64,
                       ms_shape_str(q).text, heads, size, ms_shape_str(k).text, size, heads);
    return MS_OK;
}

static ms_status check_bound(const char *slot, const ms_desc *bound, const ms_desc *q, ms_error *err) {
    if (!bound)
        return MS_OK;
    ms_desc queries = ms_rows_of(q, bound->dtype);
    if (!ms_same_shape(bound, &queries))
        return ms_fail(err, MS_ESHAPE, "%s %s must hold one key for each query of q %s; give it the shape %s", slot,
                       ms_shape_str(bound).text, ms_shape_str(q).text, ms_shape_str(&queries).text);
    return ms_need_ids(slot, bound, err);
}

static ms_status check_mask(const ms_desc *mask, const ms_desc *k, ms_error *err) {
    ms_desc keys = ms_rows_of(k, MS_BOOL);
    return mask ? ms_need_desc("key_mask", mask, &keys, err) : MS_OK;
}

static ms_desc lse_of(const ms_infer *c) {
    ms_desc lse = *c->in[Q];
    lse.dtype = MS_F32;
    lse.dims[lse.ndim - 2] = c->attrs[HEADS].i;
    lse.dims[lse.ndim - 1] = length_of(c->in[Q]);
    return lse;
}

/* The size of the axis that lies `back` before the last; 1 if there is none. */
static int64_t from_end(const int64_t *dims, int ndim, int back) {
    return back < ndim ? dims[ndim - 1 - back] : 1;
}

/* A causal query sees no key after its own, so it needs no bias for those distances. */
static ms_status check_bias(const ms_infer *c, ms_error *err) {
    const ms_desc *bias = c->in[BIAS];
    if (!bias)
        return MS_OK;
    MS_TRY(ms_need_float("bias", bias, err));
    ms_desc full = lse_of(c);
    if (full.ndim == MS_MAX_DIMS)
        return ms_fail(err, MS_ESHAPE, "with a bias, q may have at most %d dimensions; merge its batch dimensions",
                       MS_MAX_DIMS - 1);
    int64_t keys = length_of(c->in[K]), ahead = c->attrs[BY_DISTANCE].i ? length_of(c->in[Q]) - 1 : 0;
    bool is_short = c->attrs[CAUSAL].i && bias->ndim > 0 && ms_last_dim(bias) == keys;
    full.dims[full.ndim++] = is_short ? keys : keys + ahead;
    bool fits = bias->ndim > 0 && bias->ndim <= full.ndim && ms_last_dim(bias) == ms_last_dim(&full);
    bool all_rows = true, one_row = true;
    for (int back = 1; fits && back < full.ndim; back++) {
        int64_t size = from_end(bias->dims, bias->ndim, back), wanted = full.dims[full.ndim - 1 - back];
        all_rows &= back < 3 || size == wanted;
        one_row &= back < 3 || size == 1;
        fits = (size == wanted || size == 1) && (all_rows || one_row);
    }
    if (fits)
        return MS_OK;
    return ms_fail(err, MS_ESHAPE,
                   "bias %s must have shape %s, or size 1 for its heads, its queries or all of its batch axes",
                   ms_shape_str(bias).text, ms_shape_str(&full).text);
}

static ms_status check_cap_and_window(const ms_infer *c, ms_error *err) {
    const ms_attr *cap = &c->attrs[SOFT_CAP], *window = &c->attrs[WINDOW];
    if (cap->given && !(cap->f >= FLT_MIN && cap->f <= FLT_MAX))
        return ms_fail(err, MS_EINVAL, "soft_cap = %g must be positive and finite; leave it out for no cap", cap->f);
    if (window->given && window->i < 1)
        return ms_fail(err, MS_EINVAL, "window = %" PRId64 " must be at least 1; leave it out for no window",
                       window->i);
    if (window->given && !c->attrs[CAUSAL].i && !c->in[KEY_END])
        return ms_fail(err, MS_EINVAL,
                       "window counts back from each query's last key, so give causal or key_end with it");
    return MS_OK;
}

static ms_status check_inputs(const ms_infer *c, ms_error *err) {
    const ms_desc *q = c->in[Q], *k = c->in[K], *v = c->in[V];
    MS_TRY(ms_need_float("q", q, err));
    MS_TRY(ms_need_dtype_of("k", k, "q", q, err));
    MS_TRY(ms_need_dtype_of("v", v, "q", q, err));
    MS_TRY(ms_need_ndim("q", q, 2, "[..., length, heads * size]", err));
    bool alike = k->ndim == q->ndim && ms_same_shape(k, v);
    for (int d = 0; alike && d < q->ndim - 2; d++)
        alike = k->dims[d] == q->dims[d];
    if (!alike)
        return ms_fail(err, MS_ESHAPE,
                       "q %s, k %s and v %s do not fit: k and v must have one shape, which may differ from q's only in "
                       "the last two axes",
                       ms_shape_str(q).text, ms_shape_str(k).text, ms_shape_str(v).text);
    MS_TRY(check_heads(q, k, c->attrs[HEADS].i, err));
    MS_TRY(check_bound("key_start", c->in[KEY_START], q, err));
    MS_TRY(check_bound("key_end", c->in[KEY_END], q, err));
    MS_TRY(check_mask(c->in[KEY_MASK], k, err));
    MS_TRY(check_bias(c, err));
    MS_TRY(check_cap_and_window(c, err));
    if (length_of(k) < length_of(q) && (c->attrs[CAUSAL].i || length_of(k) == 0))
        return ms_fail(err, MS_ESHAPE, "with q %s and k %s some queries would see no key; give %s",
                       ms_shape_str(q).text, ms_shape_str(k).text,
                       c->attrs[CAUSAL].i ? "as many keys as queries, or drop causal" : "a key");
    if (!isfinite(c->attrs[SCALE].f))
        return ms_fail(err, MS_EINVAL, "scale = %g must be finite; leave it out for 1 / sqrt(size)", c->attrs[SCALE].f);
    return ms_need_rate(&c->attrs[DROPOUT], err);
}

static ms_status infer(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    MS_TRY(check_inputs(c, err));
    c->out[OUT] = *c->in[Q];
    c->out[LSE] = lse_of(c);
    return MS_OK;
}

/* The axes of a bias or its gradient up to the queries go with those of lse, unless they are broadcast. */
static void label_bias(const ms_value *bias, ms_labels labels, const ms_desc *lse, const ms_labels lse_labels) {
    for (int d = 0; bias && d < bias->desc.ndim; d++) {
        int own = d + lse->ndim + 1 - bias->desc.ndim;
        labels[d] = (int8_t)(own < lse->ndim && bias->desc.dims[d] == lse->dims[own] ? lse_labels[own] : 0);
    }
}

/* Ranks hold whole groups of heads, or some queries and all the keys. The kernel finds its dropout mask from one first
 * row, so with dropout only the outermost batch dimension may be split. */
static void label(ms_rule *r, const ms_value *sums, ms_labels lse) {
    const ms_op *op = r->op;
    const ms_desc *q = &op->in[Q]->desc;
    int last = q->ndim - 1;
    ms_place_leading(r, last > 2 && rate_of(op->attrs) > 0 ? 1 : last - 1);
    for (int i = 0; i < op->n_in; i++)
        r->in[i][last] = BY_HEAD;
    for (int i = 0; i < op->n_out; i++)
        r->out[i][last] = BY_HEAD;
    lse[last - 1] = BY_HEAD;
    lse[last] = BY_QUERY;
    r->in[Q][last - 1] = r->in[KEY_START][last - 1] = r->in[KEY_END][last - 1] = r->out[0][last - 1] = BY_QUERY;
    r->takes_folds = r->have[Q].dim == last - 1;
    r->grain[BY_HEAD] = ms_last_dim(&op->in[K]->desc) / (ms_last_dim(q) / op->attrs[HEADS].i);
    label_bias(op->in[BIAS], r->in[BIAS], &sums->desc, lse);
}

static void place(ms_rule *r) {
    label(r, r->op->out[LSE], r->out[LSE]);
}

static void grad(ms_grad *g) {
    if (!ms_only_first_flows(g))
        return;
    ms_value *dq = ms_emit_like(g->b, "attention_grad",
                                MS_IN(g->in[Q], g->in[K], g->in[V], g->in[KEY_START], g->in[KEY_END], g->in[KEY_MASK],
                                      g->in[BIAS], g->out[OUT], g->out[LSE], g->dout[OUT]),
                                g->op);
    for (int i = Q; i <= V; i++)
        g->din[i] = ms_output(dq, i);
    if (g->wanted[BIAS])
        g->din[BIAS] = ms_emit_sum_to(g->b, ms_output(dq, DBIAS), &g->in[BIAS]->desc);
}

/* How many keys the queries of a run see together. */
static double pairs_of(const ms_op *op, const ms_query_run *run) {
    bool causal = op->attrs[CAUSAL].i;
    double queries = (double)run->count, keys = (double)(length_of(&op->in[K]->desc) - (causal ? run->after : 0));
    double most = op->attrs[WINDOW].given ? fmin(keys, (double)op->attrs[WINDOW].i) : keys;
    /* The first causal queries fall short of that by 1, 2 and so on. */
    double short_ones = causal ? fmax(0, most - (keys - queries) - 1) : 0;
    return queries * most - short_ones * (short_ones + 1) / 2;
}

/* Two products over those pairs. */
static double flops(const ms_op *op) {
    const ms_value *q = op->in[Q];
    ms_arg slice = {.desc = q->desc};
    memcpy(slice.offset, q->offset, sizeof slice.offset);
    memcpy(slice.whole, q->whole, sizeof slice.whole);
    ms_query_run runs[MS_QUERY_RUNS];
    ms_find_query_runs(q, &slice, runs);
    double widths = (double)ms_span(&q->desc, 0, q->desc.ndim - 2) * (double)ms_last_dim(&q->desc);
    return 4 * widths * (pairs_of(op, &runs[0]) + pairs_of(op, &runs[1]));
}

static size_t workspace_for(const ms_op *op, bool backward) {
    const ms_value *q = op->in[Q];
    int64_t heads = ms_last_dim(&q->desc) / (q->whole[q->desc.ndim - 1] / op->attrs[HEADS].i);
    return ms_has_all_queries(op) ? 0 : ms_query_runs_workspace(op, heads, backward);
}

static size_t workspace(const ms_op *op) {
    return workspace_for(op, false);
}

static ms_score_bias bias_of(const ms_launch *c) {
    const ms_arg *x = &c->in[BIAS];
    int ndim = x->desc.ndim;
    if (!x->data)
        return (ms_score_bias){0};
    ms_score_bias bias = {x->data, x->desc.dtype, c->attrs[BY_DISTANCE].i, .queries = from_end(x->desc.dims, ndim, 1),
                          .width = ms_last_dim(&x->desc)};
    int64_t heads = from_end(x->desc.dims, ndim, 2);
    bias.head_stride = heads > 1 ? bias.queries * bias.width : 0;
    bias.row_stride = ndim > 3 && ms_span(&x->desc, 0, ndim - 3) > 1 ? heads * bias.queries * bias.width : 0;
    return bias;
}

static ms_attention_args args_of(const ms_launch *c) {
    const ms_arg *q = &c->in[Q], *k = &c->in[K];
    int last = q->desc.ndim - 1;
    int64_t size = q->whole[last] / c->attrs[HEADS].i;
    return (ms_attention_args){.batch = ms_span(&q->desc, 0, last - 1),
                               .q_length = length_of(&q->desc),
                               .k_length = length_of(&k->desc),
                               .heads = q->desc.dims[last] / size,
                               .kv_heads = k->desc.dims[last] / size,
                               .head_size = size,
                               .causal = c->attrs[CAUSAL].i,
                               .scale = (float)(c->attrs[SCALE].given ? c->attrs[SCALE].f : 1 / sqrt((double)size)),
                               .dropout = (float)rate_of(c->attrs),
                               .key = ms_random_key_of(c),
                               .first_row = q->offset[0] * ms_span(&q->desc, 1, last - 1),
                               .first_head = q->offset[last] / size,
                               .whole_heads = c->attrs[HEADS].i,
                               .dtype = q->desc.dtype,
                               .q_pitch = q->pitch,
                               .kv_pitch = k->pitch,
                               .q = q->data,
                               .k = k->data,
                               .v = c->in[V].data,
                               .key_start = {c->in[KEY_START].data, c->in[KEY_START].desc.dtype},
                               .key_end = {c->in[KEY_END].data, c->in[KEY_END].desc.dtype},
                               .key_mask = c->in[KEY_MASK].data,
                               .bias = bias_of(c),
                               .soft_cap = (float)c->attrs[SOFT_CAP].f,
                               .window = c->attrs[WINDOW].i};
}

static ms_status launch(const ms_launch *c, ms_error *err) {
    ms_attention_args args = args_of(c);
    args.y = c->out[OUT].data;
    args.lse = c->out[LSE].data;
    return ms_has_all_queries(c->op) ? c->kernels->attention(c->device, &args, err) : ms_attend_by_runs(c, &args, err);
}

#define KEYS_AND_VALUES (MS_BIT(K) | MS_BIT(V))
#define OPERANDS                                                                                                       \
    [Q] = {.name = "q"}, [K] = {.name = "k"}, [V] = {.name = "v"},                                                     \
    [KEY_START] = {.name = "key_start", .optional = true}, [KEY_END] = {.name = "key_end", .optional = true},          \
    [KEY_MASK] = {.name = "key_mask", .optional = true}, [BIAS] = {.name = "bias", .optional = true}

const ms_op_def ms_op_attention = {
    .name = "attention",
    .inputs = {OPERANDS},
    .outputs = {[OUT] = {.name = "out"}, [LSE] = {.name = "lse"}},
    .attrs = attrs,
    .flags = MS_OP_RANDOM | MS_OP_HAS_PATHS,
    .infer = infer,
    .place = place,
    .grad = grad,
    .flops = flops,
    .workspace = workspace,
    .launch = launch,
    .takes_pitch = ms_has_all_queries,
    .pitched_inputs = MS_BIT(Q) | KEYS_AND_VALUES,
    .same_pitch = {{KEYS_AND_VALUES, 0}},
};

static ms_status infer_grad(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    MS_TRY(check_inputs(c, err));
    ms_desc lse = lse_of(c);
    MS_TRY(ms_need_desc("y", c->in[SAVED_OUT], c->in[Q], err));
    MS_TRY(ms_need_desc("lse", c->in[SAVED_LSE], &lse, err));
    MS_TRY(ms_need_desc("dy", c->in[DY], c->in[Q], err));
    for (int i = Q; i <= V; i++)
        c->out[i] = *c->in[i];
    const ms_desc *bias = c->in[BIAS];
    c->out[DBIAS] = lse; /* a bias's gradient for each batch row and head */
    c->out[DBIAS].dims[lse.ndim - 1] = bias ? from_end(bias->dims, bias->ndim, 1) : 0;
    if (bias)
        c->out[DBIAS].dims[c->out[DBIAS].ndim++] = ms_last_dim(bias);
    return MS_OK;
}

static void place_grad(ms_rule *r) {
    const ms_desc *lse = &r->op->in[SAVED_LSE]->desc;
    int queries = lse->ndim - 1;
    label(r, r->op->in[SAVED_LSE], r->in[SAVED_LSE]);
    r->in[SAVED_OUT][queries - 1] = r->in[DY][queries - 1] = BY_QUERY;
    memcpy(r->out[DBIAS], r->in[SAVED_LSE], sizeof(ms_labels));
    if (r->op->out[DBIAS]->desc.dims[queries] != lse->dims[queries])
        r->out[DBIAS][queries] = 0;
    r->linear = MS_BIT(DY);
}

/* Five products: the scores again, and two gradients for each of the forward ones. */
static double flops_grad(const ms_op *op) {
    return 2.5 * flops(op);
}

static size_t workspace_grad(const ms_op *op) {
    return workspace_for(op, true);
}

static ms_status launch_grad(const ms_launch *c, ms_error *err) {
    ms_attention_args args = args_of(c);
    args.y = c->in[SAVED_OUT].data;
    args.lse = c->in[SAVED_LSE].data;
    args.dy = c->in[DY].data;
    args.dq = c->out[Q].data;
    args.dk = c->out[K].data;
    args.dv = c->out[V].data;
    args.bias.gradient = c->out[DBIAS].data;
    return ms_has_all_queries(c->op) ? c->kernels->attention_grad(c->device, &args, err)
                                     : ms_attend_by_runs(c, &args, err);
}

const ms_op_def ms_op_attention_grad = {
    .name = "attention_grad",
    .inputs = {OPERANDS, [SAVED_OUT] = {.name = "y"}, [SAVED_LSE] = {.name = "lse"}, [DY] = {.name = "dy"}},
    .outputs = {[Q] = {.name = "dq"},
                [K] = {.name = "dk"},
                [V] = {.name = "dv"},
                [DBIAS] = {.name = "dbias", .optional = true}},
    .attrs = attrs,
    .flags = MS_OP_RANDOM | MS_OP_INTERNAL | MS_OP_HAS_PATHS,
    .infer = infer_grad,
    .place = place_grad,
    .flops = flops_grad,
    .workspace = workspace_grad,
    .launch = launch_grad,
    .takes_pitch = ms_has_all_queries,
    .pitched_inputs = MS_BIT(Q) | KEYS_AND_VALUES,
    .pitched_outputs = MS_BIT(Q) | KEYS_AND_VALUES,
    .same_pitch = {{MS_BIT(Q), MS_BIT(Q)}, {KEYS_AND_VALUES, KEYS_AND_VALUES}},
};
