/* Folds an op into the one that makes its input, where that saves a trip through memory. Ops declare what they can take
 * (see ms_op_def), and this pass decides where that is safe. It works on the per-rank program, so users' own layers
 * gain as much as the built-in ones. */
#include "vm/passes/passes.h"

#include <string.h>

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

/* Whether the producer of x can read `operand` too: it exists by then, and a short microbatch shortens both alike.
 * Their logical extents must agree too. A slice's may be 1 on one rank alone, and all ranks must fuse alike, since the
 * order of their collectives follows from the list of ops. */
static bool is_at_hand(const fusion *f, const ms_value *operand, const ms_value *x) {
    int lead = x->desc.ndim - operand->desc.ndim, batch_dim = x->batch_dim - lead; /* shapes align at their ends */
    if (lead < 0 || memcmp(x->whole + lead, operand->whole, (size_t)operand->desc.ndim * sizeof *x->whole) != 0)
        return false;
    return f->made_at[operand->id] < f->made_at[x->id] && operand->batch_dim == (batch_dim < 0 ? -1 : batch_dim);
}

/* x + y, where the producer of x accumulates onto y. */
static bool fold_addend(fusion *f, int at, ms_value *x, ms_value *y) {
    const ms_op *add = f->ops.at[at];
    ms_op *op = x->producer;
    if (!is_private(f, x, add) || !is_at_hand(f, y, x) || !ms_is_float(x->desc.dtype) ||
        !ms_same_desc(&x->desc, &y->desc) || !ms_can_accumulate(op, output_index(x), x->desc.dtype))
        return false;
    op->addend = op->addend ? op->addend : MS_BUILD_NEW(&f->l->b, ms_value *, op->n_out);
    if (!op->addend)
        return false;
    op->addend[output_index(x)] = y;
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
static bool is_worth_keeping(const fusion *f, const ms_value *x, const ms_op *reader) {
    return f->readers[x->id] > 1 && ms_run_together(x->producer, reader) &&
           !((x->producer->source.role ^ reader->source.role) & MS_BACKWARD);
}

/* function(x, operand), where the producer of x has that epilogue. `operand` may be NULL. */
static bool fold_epilogue(fusion *f, int at, ms_function function, ms_value *x, ms_value *operand) {
    const ms_op *op = x->producer, *reader = f->ops.at[at];
    const ms_epilogue *e = find_epilogue(x, function);
    if (!e || !(e->keeps ? is_worth_keeping(f, x, reader) : is_private(f, x, reader)))
        return false;
    ms_value *in[MS_MAX_SLOTS] = {0}, *result = reader->out[0];
    for (int i = 0; i < op->n_in; i++)
        in[i] = op->in[i];
    if (operand) {
        if (in[e->operand] || !is_at_hand(f, operand, x))
            return false;
        in[e->operand] = operand;
    }
    ms_value *const out[] = {x, result};
    ms_op *fused = ms_substitute(&f->l->b, e->fused, in, ms_slot_count(e->fused->inputs), e->keeps ? out : &result, op);
    if (!fused)
        return false;
    f->ops.at[f->made_at[x->id]] = fused;
    f->made_at[result->id] = f->made_at[x->id];
    f->ops.at[at] = NULL;
    return true;
}

static bool fold_sum(fusion *f, int at, ms_value *x, ms_value *y) {
    return fold_addend(f, at, x, y) || fold_epilogue(f, at, MS_FN_ADD, x, y);
}

static void fold_elementwise(fusion *f, const ms_op *op, int at) {
    ms_function function = op->def->computes(op);
    if (function == MS_FN_ADD) {
        if (!fold_sum(f, at, op->in[0], op->in[1]))
            fold_sum(f, at, op->in[1], op->in[0]);
    } else if (op->n_in <= 2) {
        fold_epilogue(f, at, function, op->in[0], op->n_in == 2 ? op->in[1] : NULL);
    }
}

/* A part of a parameter's gradient is added to the fp32 accumulator by the op that computes it. */
static void fold_accumulation(fusion *f, const ms_op *accumulate, int at) {
    ms_value *part = accumulate->in[0], *sum = accumulate->out[0];
    while (is_private(f, part, accumulate) && (part->producer->def->flags & MS_OP_VIEW))
        part = part->producer->in[0];
    if (!is_private(f, part, accumulate))
        return;
    const ms_op *op = part->producer;
    if (!ms_can_accumulate(op, output_index(part), MS_F32))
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

/* The index of the slot of this name, or -1. */
static int slot_named(const ms_slot *slots, const char *name) {
    int index = ms_slot_count(slots) - 1;
    while (index >= 0 && strcmp(slots[index].name, name) != 0)
        index--;
    return index;
}

static ms_value *input_named(const ms_op *op, const char *name) {
    int index = slot_named(op->def->inputs, name);
    return index < 0 ? NULL : op->in[index];
}

static ms_value *output_named(const ms_op *op, const char *name) {
    int index = slot_named(op->def->outputs, name);
    return index < 0 ? NULL : op->out[index];
}

/* The op that `grad` can run together with, or NULL. Both must read the same inputs, and only `grad` may read the
 * results that their joint form leaves out. */
static const ms_op *find_forward(const fusion *f, const ms_op *grad) {
    const ms_op_def *joint = grad->def->with_forward;
    const ms_op *op = NULL;
    for (int i = 0; i < grad->n_in; i++)
        if (grad->in[i] && grad->in[i]->producer && grad->in[i]->producer->def == grad->def->forward)
            op = grad->in[i]->producer;
    if (!op || !ms_run_together(op, grad))
        return NULL;
    for (int i = 0; i < op->n_in; i++)
        if (op->in[i] != input_named(grad, op->def->inputs[i].name))
            return NULL;
    for (int i = 0; i < op->n_out; i++)
        if (slot_named(joint->outputs, op->def->outputs[i].name) < 0 && f->readers[op->out[i]->id] != 1)
            return NULL;
    return op;
}

/* Marks, from the op at `from` on, those that make any of these values. */
static void mark_producers(const fusion *f, ms_value *const *values, int count, int from, bool *marked) {
    for (int i = 0; i < count; i++)
        if (values[i] && f->made_at[values[i]->id] >= from)
            marked[f->made_at[values[i]->id] - from] = true;
}

/* Replaces the ops at `from` and `to` by one. Of those between them, the marked go before it and the others after. */
static void replace_pair(fusion *f, int from, int to, ms_op *joint, const bool *marked) {
    ms_op **order = MS_BUILD_NEW(&f->l->b, ms_op *, to - from + 1);
    if (!order)
        return;
    int count = 0;
    for (int at = from + 1; at < to; at++)
        if (marked[at - from])
            order[count++] = f->ops.at[at];
    order[count++] = joint;
    for (int at = from + 1; at < to; at++)
        if (!marked[at - from])
            order[count++] = f->ops.at[at];
    for (int at = from; at <= to; at++)
        f->ops.at[at] = order[at - from];
}

/* A gradient op and its forward op in one pass. The gradient of a mean does not depend on the loss, for one, so the ops
 * that compute it can go first. */
static void join_forward(fusion *f, int to) {
    const ms_op *grad = f->ops.at[to], *forward = find_forward(f, grad);
    if (!forward)
        return;
    const ms_op_def *def = grad->def->with_forward;
    ms_value *in[MS_MAX_SLOTS], *out[MS_MAX_SLOTS];
    int n_in = ms_slot_count(def->inputs), from = f->made_at[forward->out[0]->id];
    for (int i = 0; i < n_in; i++)
        in[i] = input_named(grad, def->inputs[i].name);
    for (int i = 0, n_out = ms_slot_count(def->outputs); i < n_out; i++) {
        ms_value *own = output_named(grad, def->outputs[i].name);
        out[i] = own ? own : output_named(forward, def->outputs[i].name);
    }

    bool *needed = MS_BUILD_NEW(&f->l->b, bool, to - from);
    if (!needed)
        return;
    mark_producers(f, in, n_in, from, needed);
    for (int at = to - 1; at > from; at--)
        if (needed[at - from])
            mark_producers(f, f->ops.at[at]->in, f->ops.at[at]->n_in, from, needed);
    if (needed[0]) /* the gradient depends on the forward result */
        return;
    ms_op *joint = ms_substitute(&f->l->b, def, in, n_in, out, forward);
    if (joint)
        replace_pair(f, from, to, joint, needed);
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
    /* Joining moves ops, perhaps a collective, so it is for logical programs only, and needs a new survey each time. */
    for (int at = 0; l->layout && at < l->b.program->n_ops; at++)
        if (l->b.program->ops[at]->def->with_forward && survey(&f)) {
            join_forward(&f, at);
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
        else if (op->def->computes)
            fold_elementwise(&f, op, at);
        else if (ms_op_is(op, "accumulate") && f.gradient[op->out[0]->id])
            fold_accumulation(&f, op, at);
    }
    put_back(&f);
}
