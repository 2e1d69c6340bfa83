/* Folds an op into the one that makes its input, where that saves a trip through memory. It works on the per-rank
 * program, so users' own layers gain as much as the built-in ones. */
#include "vm/passes/passes.h"

enum { MATMUL_BIAS = 2 };

typedef struct fusion {
    ms_lowering *l;
    ms_op_list ops;     /* a folded op leaves NULL */
    int *readers;       /* by value id */
    int *made_at;       /* likewise: its producer's place in `ops`, or -1 */
    ms_port **gradient; /* likewise: the port that it accumulates into */
    int last_effect;    /* ops before it may not read a later op's operand: an effect can change that in place */
} fusion;

static int output_index(const ms_value *value) {
    int index = 0;
    while (value->producer->out[index] != value)
        index++;
    return index;
}

static bool has_addend(const ms_value *value) {
    return value->producer->addend && value->producer->addend[output_index(value)];
}

/* Whether `reader` alone sees this value, so that its producer is free to make something else. */
static bool is_private(const fusion *f, const ms_value *value, const ms_op *reader) {
    return value->producer && f->readers[value->id] == 1 && ms_run_together(value->producer, reader) &&
           f->made_at[value->id] > f->last_effect && !has_addend(value);
}

/* The producer of `old` now makes the result of the op at `at`, which goes. */
static void absorb(fusion *f, const ms_value *old, int at) {
    ms_value *result = f->ops.at[at]->out[0];
    old->producer->out[output_index(old)] = result;
    result->producer = old->producer;
    f->made_at[result->id] = f->made_at[old->id];
    f->ops.at[at] = NULL;
}

/* x + y, where x's producer can add y itself: as a product's bias, or as an addend. */
static bool fold_add(fusion *f, int at, ms_value *x, ms_value *y) {
    const ms_op *add = f->ops.at[at];
    if (!is_private(f, x, add) || f->made_at[y->id] >= f->made_at[x->id] || y->desc.dtype != x->desc.dtype ||
        !ms_same_desc(&x->desc, &add->out[0]->desc))
        return false;
    ms_op *op = x->producer;
    if (ms_same_shape(&x->desc, &y->desc) && x->batch_dim == y->batch_dim && ms_is_float(x->desc.dtype) &&
        ms_in_mask(op->def->sinks, output_index(x))) {
        op->addend = op->addend ? op->addend : MS_BUILD_NEW(&f->l->b, ms_value *, op->n_out);
        if (!op->addend)
            return false;
        op->addend[output_index(x)] = y;
    } else if (ms_op_is(op, "matmul") && !op->in[MATMUL_BIAS] && y->desc.ndim == 1 &&
               y->desc.dims[0] == x->desc.dims[x->desc.ndim - 1] &&
               (y->batch_dim == 0) == (x->batch_dim == x->desc.ndim - 1)) {
        op->in[MATMUL_BIAS] = y;
    } else {
        return false;
    }
    absorb(f, x, at);
    return true;
}

/* Makes a product into a fused op with one more input or output, at the end of `*slots`. */
static bool extend(fusion *f, ms_op *op, const char *type, ms_value ***slots, int *count, ms_value *extra) {
    ms_builder *b = &f->l->b;
    ms_value **longer = MS_BUILD_NEW(b, ms_value *, *count + 1);
    if (!longer)
        return false;
    for (int i = 0; i < *count; i++)
        longer[i] = (*slots)[i];
    longer[(*count)++] = extra;
    *slots = longer;
    b->status = ms_find_op(b->program->registry, type, &op->def, b->err);
    return b->status == MS_OK;
}

/* A product gives the GELU of its result too, when that result has to be kept anyway. One that backward computes again
 * stays where it is. */
static void fold_gelu(fusion *f, const ms_op *gelu, int at) {
    ms_value *x = gelu->in[0], *y = gelu->out[0];
    ms_op *op = x->producer;
    if (!ms_op_is(op, "matmul") || has_addend(x) || f->readers[x->id] == 1 || !ms_run_together(op, gelu) ||
        ((op->source.role ^ gelu->source.role) & MS_BACKWARD) || !extend(f, op, "matmul_gelu", &op->out, &op->n_out, y))
        return;
    y->producer = op;
    f->made_at[y->id] = f->made_at[x->id];
    f->ops.at[at] = NULL;
}

static void fold_gelu_grad(fusion *f, const ms_op *grad, int at) {
    ms_value *dy = grad->in[0], *x = grad->in[1];
    ms_op *op = dy->producer;
    if (is_private(f, dy, grad) && ms_op_is(op, "matmul") && ms_same_desc(&dy->desc, &x->desc) &&
        f->made_at[x->id] < f->made_at[dy->id] && extend(f, op, "matmul_gelu_grad", &op->in, &op->n_in, x))
        absorb(f, dy, at);
}

/* A part of a parameter's gradient is added to the fp32 accumulator by the op that computes it. */
static void fold_accumulation(fusion *f, const ms_op *accumulate, int at) {
    ms_value *part = accumulate->in[0], *sum = accumulate->out[0];
    while (is_private(f, part, accumulate) && (part->producer->def->flags & MS_OP_VIEW))
        part = part->producer->in[0];
    if (!is_private(f, part, accumulate))
        return;
    const ms_op *op = part->producer;
    bool widens = part->desc.dtype != MS_F32;
    if (!ms_in_mask(widens ? op->def->wide_sinks : op->def->sinks, output_index(part)) ||
        (widens && ms_op_is(op, "matmul") && op->in[MATMUL_BIAS]))
        return;
    for (int i = 0; i < op->n_out; i++) /* two outputs into one accumulator would have no order */
        if (f->gradient[op->out[i]->id] && f->gradient[op->out[i]->id]->index == f->gradient[sum->id]->index)
            return;
    for (const ms_value *view = accumulate->in[0]; view != part; view = view->producer->in[0])
        f->ops.at[f->made_at[view->id]] = NULL;
    int id = sum->id;
    *sum = *part; /* the producer's shape and window */
    sum->id = id;
    sum->desc.dtype = MS_F32;
    absorb(f, part, at);
}

/* Marks the ops after `from` and before `to` that `value` depends on. False if it depends on the op at `from`. */
static bool mark_ancestors(const fusion *f, const ms_value *value, int from, int to, bool *marked) {
    if (f->made_at[value->id] >= from)
        marked[f->made_at[value->id] - from] = true;
    for (int at = to - 1; at > from; at--)
        for (int i = 0; marked[at - from] && i < f->ops.at[at]->n_in; i++) {
            const ms_value *in = f->ops.at[at]->in[i];
            if (in && f->made_at[in->id] >= from)
                marked[f->made_at[in->id] - from] = true;
        }
    return !marked[0];
}

/* The loss and its gradient in one pass over the logits. The gradient of a mean does not depend on the loss, so the ops
 * that compute it can go first. */
static void fuse_cross_entropy(fusion *f, int to) {
    enum { LOGITS, LABELS, LSE, DLOSS };
    ms_builder *b = &f->l->b;
    ms_op *grad = f->ops.at[to], *loss = grad->in[LSE]->producer;
    if (!ms_op_is(loss, "cross_entropy") || !ms_run_together(loss, grad) || loss->in[LOGITS] != grad->in[LOGITS] ||
        f->readers[grad->in[LSE]->id] != 1)
        return;
    int from = f->made_at[grad->in[LSE]->id], count = 0;
    bool *first = MS_BUILD_NEW(b, bool, to - from);
    ms_op **order = MS_BUILD_NEW(b, ms_op *, to - from + 1);
    ms_value **out = MS_BUILD_NEW(b, ms_value *, 2);
    if (!first || !order || !out || !mark_ancestors(f, grad->in[DLOSS], from, to, first))
        return;
    b->status = ms_find_op(b->program->registry, "cross_entropy_with_grad", &grad->def, b->err);
    grad->in[LSE] = grad->in[DLOSS];
    grad->n_in--;
    out[0] = grad->out[0];
    out[1] = loss->out[0];
    out[1]->producer = grad;
    grad->out = out;
    grad->n_out = 2;
    grad->source = loss->source;

    for (int at = from + 1; at < to; at++)
        if (first[at - from])
            order[count++] = f->ops.at[at];
    order[count++] = grad;
    for (int at = from + 1; at < to; at++)
        if (!first[at - from])
            order[count++] = f->ops.at[at];
    for (int at = from; at <= to; at++)
        f->ops.at[at] = order[at - from];
}

/* Takes the program's ops, and indexes them. */
static bool survey(fusion *f) {
    ms_lowering *l = f->l;
    int n_values = l->b.program->n_values;
    f->readers = ms_count_readers(l);
    f->made_at = MS_BUILD_NEW(&l->b, int, n_values);
    f->gradient = MS_BUILD_NEW(&l->b, ms_port *, n_values);
    if (!f->readers || !f->made_at || !f->gradient)
        return false;
    f->ops = ms_take_ops(l->b.program);
    f->last_effect = -1;
    for (int i = 0; i < n_values; i++)
        f->made_at[i] = -1;
    for (int at = 0; at < f->ops.count; at++)
        for (int i = 0; i < f->ops.at[at]->n_out; i++)
            f->made_at[f->ops.at[at]->out[i]->id] = at;
    for (int i = 0; i < l->out->n_ports; i++)
        if (l->out->ports[i].kind == MS_PORT_GRADIENT)
            f->gradient[l->out->ports[i].value->id] = &l->out->ports[i];
    return true;
}

static void put_back(const fusion *f) {
    for (int at = 0; at < f->ops.count; at++)
        if (f->ops.at[at])
            ms_push_op(&f->l->b, f->ops.at[at]);
}

void ms_pass_fuse(ms_lowering *l) {
    fusion f = {.l = l};
    /* This one moves ops, perhaps a collective, so it is for logical programs only, and needs a new survey each time.
     */
    for (int at = 0; l->layout && at < l->b.program->n_ops; at++)
        if (ms_op_is(l->b.program->ops[at], "cross_entropy_grad") && survey(&f)) {
            fuse_cross_entropy(&f, at);
            bool fused = !f.ops.at[at];
            put_back(&f);
            at -= fused;
        }
    if (!survey(&f))
        return;
    for (int at = 0; at < f.ops.count; at++) {
        const ms_op *op = f.ops.at[at];
        if ((op->def->flags & MS_OP_EFFECT) && !(op->def->flags & MS_OP_COMMUNICATES))
            f.last_effect = at;
        else if (ms_op_is(op, "add") && !fold_add(&f, at, op->in[0], op->in[1]))
            fold_add(&f, at, op->in[1], op->in[0]);
        else if (ms_op_is(op, "gelu") && !ms_op_attr(op, "exact")->i)
            fold_gelu(&f, op, at);
        else if (ms_op_is(op, "gelu_grad") && !ms_op_attr(op, "exact")->i)
            fold_gelu_grad(&f, op, at);
        else if (ms_op_is(op, "accumulate") && f.gradient[op->out[0]->id])
            fold_accumulation(&f, op, at);
    }
    put_back(&f);
}
