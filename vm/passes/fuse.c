/* Folds an op into the one that makes its input, or a residual into the one that reads it, where that saves a trip
 * through memory. Ops declare what they can take (see ms_op_def), and this pass decides where that is safe. */
#include "vm/passes/fusion.h"

/* Whether `reader` alone sees this value, so that its producer is free to make something else. */
static bool is_private(const ms_fusion *f, const ms_value *value, const ms_op *reader) {
    return value->producer && f->o.readers[value->id] == 1 && ms_run_together(value->producer, reader) &&
           f->o.made_at[value->id] > f->last_barrier && !ms_addend(value->producer, ms_output_index(value));
}

/* The producer of `old` now makes the result of the op at `at`, which goes. */
static void absorb(ms_fusion *f, const ms_value *old, int at) {
    ms_value *result = f->o.ops.at[at]->out[0];
    ms_set_output(old->producer, ms_output_index(old), result);
    f->o.made_at[result->id] = f->o.made_at[old->id];
    f->o.ops.at[at] = NULL;
}

/* Whether the producer of x can read `operand` too: it exists by then, and a short microbatch shortens both alike.
 * Their logical extents must agree too. A slice's may be 1 on one rank alone. With `broadcasts`, the operand's
 * may be 1. */
static bool is_at_hand(const ms_fusion *f, const ms_value *operand, const ms_value *x, bool broadcasts) {
    int lead = x->desc.ndim - operand->desc.ndim, batch_dim = x->batch_dim - lead; /* shapes align at their ends */
    if (lead < 0)
        return false;
    for (int d = 0; d < operand->desc.ndim; d++)
        if (operand->whole[d] != x->whole[lead + d] && !(broadcasts && operand->whole[d] == 1))
            return false;
    return f->o.made_at[operand->id] < f->o.made_at[x->id] && operand->batch_dim == (batch_dim < 0 ? -1 : batch_dim);
}

/* x + y, where the producer of x accumulates onto y. */
static bool fold_addend(ms_fusion *f, int at, ms_value *x, ms_value *y) {
    const ms_op *add = f->o.ops.at[at];
    ms_op *op = x->producer;
    if (!is_private(f, x, add) || !is_at_hand(f, y, x, false) || !ms_is_float(x->desc.dtype) ||
        !ms_same_desc(&x->desc, &y->desc) || !ms_can_accumulate(op, ms_output_index(x), x->desc.dtype))
        return false;
    op->addend = op->addend ? op->addend : MS_BUILD_NEW(&f->o.l->b, ms_value *, op->n_out);
    if (!op->addend)
        return false;
    op->addend[ms_output_index(x)] = y;
    absorb(f, x, at);
    return true;
}

/* How the producer of x would apply this function to it, or NULL. */
static const ms_epilogue *find_epilogue(const ms_value *x, ms_function function) {
    const ms_op *op = x->producer;
    if (!op || op->out[0] != x || op->addend)
        return NULL;
    for (const ms_epilogue *e = op->def->epilogues; e && e->fused; e++)
        if (e->function == function)
            return e;
    return NULL;
}

/* Writing both x and a function of it pays only if x has to be kept anyway. A reader that backward computes again stays
 * where it is. */
static bool is_worth_keeping(const ms_fusion *f, const ms_value *x, const ms_op *reader) {
    return f->o.readers[x->id] > 1 && ms_run_together(x->producer, reader) &&
           !((x->producer->source.role ^ reader->source.role) & MS_BACKWARD);
}

/* function(x, operand), where the producer of x has that epilogue. `operand` may be NULL. */
static bool fold_epilogue(ms_fusion *f, int at, ms_function function, ms_value *x, ms_value *operand) {
    const ms_op *op = x->producer, *reader = f->o.ops.at[at];
    const ms_epilogue *e = find_epilogue(x, function);
    if (!e || !(e->keeps ? is_worth_keeping(f, x, reader) : is_private(f, x, reader)))
        return false;
    ms_value *in[MS_MAX_SLOTS] = {0}, *result = reader->out[0];
    for (int i = 0; i < op->n_in; i++)
        in[i] = op->in[i];
    if (operand) {
        bool sees_logical_shapes = e->fused->stencil != NULL; /* so its rule decides alike on every rank */
        if (in[e->operand] || !is_at_hand(f, operand, x, sees_logical_shapes))
            return false;
        in[e->operand] = operand;
    }
    ms_value *const out[] = {x, result};
    ms_op *fused =
        ms_substitute(&f->o.l->b, e->fused, in, ms_slot_count(e->fused->inputs), e->keeps ? out : &result, op);
    if (!fused)
        return false;
    f->o.ops.at[f->o.made_at[x->id]] = fused;
    f->o.made_at[result->id] = f->o.made_at[x->id];
    f->o.ops.at[at] = NULL;
    return true;
}

static bool fold_sum(ms_fusion *f, int at, ms_value *x, ms_value *y) {
    return fold_addend(f, at, x, y) || fold_epilogue(f, at, MS_FN_ADD, x, y);
}

static void fold_elementwise(ms_fusion *f, const ms_op *op, int at) {
    ms_function function = op->def->computes(op);
    if (function == MS_FN_ADD) {
        if (!fold_sum(f, at, op->in[0], op->in[1]))
            fold_sum(f, at, op->in[1], op->in[0]);
    } else if (op->n_in <= 2) {
        fold_epilogue(f, at, function, op->in[0], op->n_in == 2 ? op->in[1] : NULL);
    }
}

/* A part of a parameter's gradient is added to the accumulator by the op that computes it. */
static void fold_accumulation(ms_fusion *f, const ms_op *accumulate, int at) {
    ms_value *part = accumulate->in[0], *sum = accumulate->out[0];
    while (is_private(f, part, accumulate) && (part->producer->def->flags & MS_OP_VIEW))
        part = part->producer->in[0];
    if (!is_private(f, part, accumulate))
        return;
    const ms_op *op = part->producer;
    ms_dtype dtype = sum->desc.dtype;
    if (!ms_can_accumulate(op, ms_output_index(part), dtype))
        return;
    for (int i = 0; i < op->n_out; i++) /* two outputs into one accumulator would have no order */
        if (f->gradient[op->out[i]->id] && f->gradient[op->out[i]->id]->index == f->gradient[sum->id]->index)
            return;
    for (const ms_value *view = accumulate->in[0]; view != part; view = view->producer->in[0])
        f->o.ops.at[f->o.made_at[view->id]] = NULL;
    int id = sum->id;
    *sum = *part; /* the producer's shape and window */
    sum->id = id;
    sum->desc.dtype = dtype;
    absorb(f, part, at);
}

/* ---- A residual joins the op that reads it ---- */

static const ms_op *addition_of(const ms_value *value) {
    const ms_op *op = value->producer;
    return op && op->def->computes && op->def->computes(op) == MS_FN_ADD ? op : NULL;
}

/* Whether the op at `at` is the first to read this result of an op near it. */
static bool reads_first(const ms_fusion *f, const ms_value *value, int at) {
    int made_at = f->o.made_at[value->id];
    bool first = ms_are_neighbours(f, made_at, at);
    for (int between = made_at + 1; first && between < at; between++)
        for (int i = 0; f->o.ops.at[between] && i < ms_operand_total(f->o.ops.at[between]); i++)
            first &= ms_operand(f->o.ops.at[between], i) != value;
    return first;
}

/* A chain would add the residual at no cost. */
static bool ends_a_chain(const ms_fusion *f, const ms_value *value) {
    const ms_op *op = value->producer;
    return op && op->def->computes && f->o.readers[value->id] == 1;
}

/* x + residual is the input of the op at `at`. A bias that could not join its product comes along. */
static bool fold_residual(ms_fusion *f, int at, ms_value *x, ms_value *residual) {
    const ms_op *op = f->o.ops.at[at], *shift = addition_of(x);
    ms_value *in[MS_MAX_SLOTS] = {x}, *out[MS_MAX_SLOTS] = {op->in[0]}, *sum = op->in[0];
    if (!ms_same_extents(x, sum) || !ms_same_extents(residual, sum))
        return false;
    for (int i = 1; i < op->n_in; i++)
        in[i] = op->in[i];
    for (int i = 0; i < op->n_out; i++)
        out[i + 1] = op->out[i];
    in[op->n_in] = residual;
    bool shifts = shift && f->o.readers[x->id] == 1 && ms_are_neighbours(f, f->o.made_at[x->id], at) &&
                  ms_same_extents(shift->in[0], sum) && shift->in[1]->desc.ndim == 1 &&
                  shift->in[1]->whole[0] == sum->whole[sum->desc.ndim - 1];
    if (shifts) {
        in[0] = shift->in[0];
        in[op->n_in + 1] = shift->in[1];
    }
    if (ends_a_chain(f, in[0]) || ends_a_chain(f, residual))
        return false;
    ms_op *fused = ms_substitute(&f->o.l->b, op->def->with_residual, in, op->n_in + 2, out, op);
    if (!fused)
        return false;
    if (shifts)
        f->o.ops.at[f->o.made_at[x->id]] = NULL;
    f->o.ops.at[f->o.made_at[sum->id]] = NULL;
    f->o.made_at[sum->id] = at;
    f->o.ops.at[at] = fused;
    return true;
}

static void fold_sum_before(ms_fusion *f, const ms_op *op, int at) {
    const ms_op *add = addition_of(op->in[0]);
    if (add && reads_first(f, op->in[0], at) && !fold_residual(f, at, add->in[0], add->in[1]))
        fold_residual(f, at, add->in[1], add->in[0]);
}

void ms_pass_fuse(ms_lowering *l) {
    ms_fusion f;
    if (!ms_begin_fusion(l, &f))
        return;
    bool may_round_differently = !ms_is_reproducible(l); /* what can be folded depends on cuts and recomputation */
    for (int at = 0; at < f.o.ops.count; at++) {
        const ms_op *op = f.o.ops.at[at];
        if (ms_is_barrier(op))
            f.last_barrier = at;
        else if (op->def->computes && may_round_differently)
            fold_elementwise(&f, op, at);
        else if (op->def->with_residual && may_round_differently)
            fold_sum_before(&f, op, at);
        else if (ms_op_is(op, "accumulate") && f.gradient[op->out[0]->id])
            fold_accumulation(&f, op, at);
    }
    ms_end_fusion(&f);
}
