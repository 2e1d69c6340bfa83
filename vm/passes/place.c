/* Carries placements from the parameters and feeds through the program, converting wherever an op needs another. */
#include "vm/passes/placing.h"

#include <stdio.h>
#include <string.h>

static const ms_placement replicated = {0}, partial_sum = {.kind = MS_PARTIAL};

static ms_value *now(const ms_value *value) {
    const ms_placed *placed = value ? value->note : NULL;
    return placed && placed->now ? placed->now : (ms_value *)value;
}

static void replace(ms_lowering *l, ms_value *value, ms_value *with) {
    ms_placed *placed = ms_placed_of(l, value);
    if (placed)
        placed->now = with;
}

static ms_value *terms_of(const ms_value *value) {
    const ms_placed *placed = value ? value->note : NULL;
    return placed ? placed->terms : NULL;
}

static void set_terms(ms_lowering *l, ms_value *value, ms_value *terms) {
    ms_placed *placed = ms_placed_of(l, value);
    if (placed)
        placed->terms = terms;
}

/* The placed form of a value of the original program. */
static ms_value *deliver(ms_lowering *l, ms_value *value, const ms_placement want[MS_AXES]) {
    const ms_placed *placed = value->note;
    return ms_convert(l, placed && placed->before ? placed->before : now(value), want);
}

static ms_placement stored(const ms_lowering *l, const ms_var *var) {
    return var->tp.kind == MS_SPLIT ? ms_split_on(l, MS_TP, var->tp.dim, var->tp.parts) : replicated;
}

/* Where a whole gradient goes. That of a value computed only from parameters stays as it is, to be reduced once per
 * step with the parameters' own. */
static ms_placement settled(const ms_value *forward, const ms_value *gradient, ms_axis axis) {
    ms_placement own = forward->placement[axis];
    if (own.kind == MS_SPLIT)
        return own;
    bool waits = axis == MS_DP ? own.kind == MS_REPLICATED : !(forward->from & MS_FROM_BATCH);
    return waits ? gradient->placement[axis] : replicated;
}

static void place_by_request(ms_lowering *l, const ms_op *op, const int *readers) {
    enum { KEEP, REPLICATED, SPLIT };
    ms_value *x = now(op->in[0]), *out = op->out[0];
    ms_placement want[MS_AXES];
    for (int axis = 0; axis < MS_AXES; axis++)
        want[axis] = out->settles ? settled(now(out->like), x, (ms_axis)axis) : x->placement[axis];
    if (ms_op_attr(op, "dp")->i == REPLICATED)
        want[MS_DP] = replicated;
    if (ms_op_attr(op, "tp")->i == REPLICATED)
        want[MS_TP] = replicated;
    if (ms_op_attr(op, "tp")->i == SPLIT) {
        int dim = ms_axis_of(ms_op_attr(op, "tp_axis")->i, &x->desc);
        want[MS_TP] = ms_split_on(l, MS_TP, dim, x->desc.dims[dim] / ms_op_attr(op, "tp_unit")->i);
    }
    replace(l, out, deliver(l, op->in[0], want));
    set_terms(l, out, terms_of(op->in[0]));
    const ms_placed *input = op->in[0]->note;
    if (l->b.status == MS_OK && readers && readers[out->id] == 1)
        ((ms_placed *)out->note)->before = input && input->before ? input->before : x;
}

/* A part of a parameter's gradient is left as a partial sum wherever the parameter is replicated. */
static void place_accumulation(ms_lowering *l, ms_op *op) {
    ms_value *sum = op->out[0];
    ms_placement tp = sum->like->placement[MS_TP];
    if (tp.kind != MS_SPLIT && now(op->in[0])->placement[MS_TP].kind != MS_REPLICATED) {
        tp = partial_sum;
        l->out->sum_over_tp = true;
    }
    sum->placement[MS_TP] = tp;
    sum->placement[MS_DP] = ms_axis_active(l, MS_DP) ? partial_sum : replicated;
    op->in[0] = deliver(l, op->in[0], sum->placement);
    ms_push_op(&l->b, op);
}

/* Once the optimizer sums any replicated parameter's gradient over tp it sums them all, so copies count only once. */
static void unify_accumulations(ms_lowering *l) {
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        ms_op *op = ops.at[at];
        if (ms_op_is(op, "accumulate") && op->out[0]->placement[MS_TP].kind == MS_REPLICATED) {
            l->b.source = op->source;
            op->out[0]->placement[MS_TP] = partial_sum;
            op->in[0] = ms_convert(l, op->in[0], op->out[0]->placement);
        }
        ms_push_op(&l->b, op);
    }
}

static void warn_of_gather(ms_lowering *l, const ms_op *op, ms_axis axis) {
    if (op->source.role & MS_BACKWARD)
        return; /* its forward op has said so */
    char text[512];
    snprintf(text, sizeof text,
             "%s: %s cannot work on an input split this way over %s, so every rank gathers all of it",
             op->source.origin ? op->source.origin : "?", op->def->name, axis == MS_TP ? "tp" : "the batch");
    for (int i = 0; i < l->out->n_warnings; i++)
        if (strcmp(l->out->warnings[i], text) == 0)
            return;
    ms_pool *pool = &l->b.program->pool;
    const char *copy = ms_pool_string(pool, text);
    if (!copy || !MS_PUSH(pool, l->out->warnings, l->out->n_warnings, copy))
        ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
}

static void place_op(ms_lowering *l, ms_op *op, const int *readers);

/* Replaces an op by the ops of its expansion, if it has one. */
static bool expand(ms_lowering *l, const ms_op *op) {
    ms_program *p = l->b.program;
    ms_value **out = MS_BUILD_NEW(&l->b, ms_value *, op->n_out);
    int mark = p->n_ops;
    if (!out || !op->def->expand || !op->def->expand(&l->b, op, op->in, out))
        return false;
    int count = p->n_ops - mark;
    ms_op **ops = MS_BUILD_NEW(&l->b, ms_op *, count);
    for (int i = 0; ops && i < count; i++)
        ops[i] = p->ops[mark + i];
    p->n_ops = mark;
    for (int i = 0; ops && i < count && l->b.status == MS_OK; i++)
        place_op(l, ops[i], NULL);
    for (int i = 0; i < op->n_out; i++)
        replace(l, op->out[i], now(out[i]));
    return true;
}

/* A partial sum that some other reader has had reduced is free to use reduced. */
static ms_value *best_form(ms_value *value) {
    if (!value || value->placement[MS_TP].kind != MS_PARTIAL)
        return value;
    ms_value *reduced = ms_find_conversion(value, (ms_placement[]){replicated, value->placement[MS_DP]});
    return reduced ? reduced : value;
}

/* A result of the feeds alone is known before the first microbatch, but only if no parameter meets its terms. */
static ms_value *known_ahead(ms_lowering *l, ms_value *value) {
    if (!value || !l->microbatched || value->placement[MS_DP].kind != MS_PARTIAL || (value->from & MS_FROM_PARAMETER) ||
        (value->producer->source.role & MS_BACKWARD))
        return value;
    return ms_convert(l, value, (ms_placement[]){value->placement[MS_TP], replicated});
}

/* One dimension cannot be split over both axes. Where the rules ask for that, the batch keeps it and tp gathers. */
static void resolve_clash(const ms_op *op, ms_choice *tp, const ms_choice *dp) {
    bool clash = false;
    for (int i = 0; i < op->n_in; i++)
        clash |= ms_splits_clash(tp->want[i], dp->want[i]);
    for (int i = 0; i < op->n_out; i++)
        clash |= ms_splits_clash(tp->made[i], dp->made[i]);
    for (int i = 0; clash && i < op->n_in; i++)
        tp->want[i] = replicated;
    for (int i = 0; clash && i < op->n_out; i++)
        tp->made[i] = replicated;
    tp->gathers |= clash;
}

/* Returns whether a sum over the batch was taken only for the sake of `exact`. */
static bool place_by_rule(ms_lowering *l, ms_op *op, bool exact) {
    ms_value **original = op->in;
    ms_choice *choices = MS_BUILD_NEW(&l->b, ms_choice, MS_AXES);
    ms_value **in = MS_BUILD_NEW(&l->b, ms_value *, op->n_in);
    if (!choices || !in)
        return false;
    for (int i = 0; i < op->n_in; i++)
        in[i] = best_form(known_ahead(l, now(original[i])));
    op->in = in;
    if (!ms_choose(l, op, MS_TP, exact, &choices[MS_TP]) || !ms_choose(l, op, MS_DP, exact, &choices[MS_DP]))
        return false;
    if ((choices[MS_TP].gathers || choices[MS_DP].gathers) && expand(l, op))
        return false;
    resolve_clash(op, &choices[MS_TP], &choices[MS_DP]);
    if (choices[MS_DP].gathers && l->microbatched && !op->def->place) {
        ms_builder_fail(&l->b, MS_ELAYOUT,
                        "it has no placement rule, so it cannot run on microbatches; leave micro_batch_size unset");
        return false;
    }

    unsigned from = 0;
    for (int i = 0; i < op->n_in; i++) {
        const ms_placement want[MS_AXES] = {choices[MS_TP].want[i], choices[MS_DP].want[i]};
        in[i] = in[i] ? deliver(l, original[i], want) : NULL;
        from |= in[i] ? in[i]->from : 0;
    }
    for (int axis = 0; axis < MS_AXES; axis++) {
        if (choices[axis].gathers)
            warn_of_gather(l, op, (ms_axis)axis);
        for (int i = 0; i < op->n_out; i++)
            op->out[i]->placement[axis] = choices[axis].made[i];
    }
    for (int i = 0; i < op->n_out; i++) {
        op->out[i]->from = from;
        ms_check_placement(l, op->out[i]);
    }
    ms_push_op(&l->b, op);
    ms_note_producer(l, op, choices);
    return choices[MS_DP].declined;
}

/* The gradient of s in s * sum / count reads sum / count in every microbatch, where only its terms exist. So a twin of
 * such an op works on those, and is pruned if no gradient reads it. */
static void place_forward(ms_lowering *l, ms_op *op) {
    ms_value **original = op->in;
    bool wanted = place_by_rule(l, op, true) && l->microbatched;
    for (int i = 0; i < op->n_in; i++)
        wanted |= terms_of(original[i]) != NULL;
    ms_op *twin = wanted ? ms_duplicate_op(&l->b, op) : NULL;
    if (!twin)
        return;
    for (int i = 0; i < op->n_in; i++)
        twin->in[i] = terms_of(original[i]) ? terms_of(original[i]) : original[i];
    place_by_rule(l, twin, false);
    for (int i = 0; i < op->n_out; i++)
        if (twin->out[i]->placement[MS_DP].kind == MS_PARTIAL && op->out[i]->placement[MS_DP].kind != MS_PARTIAL)
            set_terms(l, op->out[i], twin->out[i]);
}

static void place_backward(ms_lowering *l, ms_op *op) {
    for (int i = 0; i < op->n_in; i++)
        if (terms_of(op->in[i]))
            op->in[i] = terms_of(op->in[i]);
    place_by_rule(l, op, false);
}

static void place_op(ms_lowering *l, ms_op *op, const int *readers) {
    l->b.source = op->source;
    if (ms_has_effect(op))
        ms_builder_fail(&l->b, MS_EINVAL,
                        "it belongs in a hand-built program; a model is written as if for one device, with ms.place");
    else if (ms_op_is(op, "place"))
        place_by_request(l, op, readers);
    else if (ms_op_is(op, "accumulate"))
        place_accumulation(l, op);
    else if (op->source.role & MS_BACKWARD)
        place_backward(l, op);
    else
        place_forward(l, op);
}

static void place_input(ms_lowering *l, const ms_port *port) {
    ms_value *value = port->value;
    if (port->kind == MS_PORT_LOAD) {
        value->from = MS_FROM_PARAMETER;
        value->placement[MS_TP] = stored(l, port->var);
    }
    if ((port->kind == MS_PORT_FEED || port->kind == MS_PORT_LOAD) && port->var->batched) {
        value->from |= MS_FROM_BATCH;
        value->placement[MS_DP] = ms_split_on(l, MS_DP, 0, l->batch_rows);
    }
}

static void place_result(ms_lowering *l, ms_port *port) {
    const ms_value *value = now(port->value);
    ms_placement want[MS_AXES] = {port->kind == MS_PORT_STORE ? stored(l, port->var) : replicated, replicated};
    if (port->kind == MS_PORT_FETCH && l->fetch_own_rows && value->placement[MS_DP].kind == MS_SPLIT)
        want[MS_DP] = value->placement[MS_DP];
    if (port->kind == MS_PORT_STORE && port->var->batched)
        want[MS_DP] = ms_split_on(l, MS_DP, 0, l->batch_rows);
    l->b.source = value->producer ? value->producer->source : port->source;
    port->value = deliver(l, port->value, want);
}

void ms_pass_place(ms_lowering *l) {
    ms_lowered *out = l->out;
    const int *readers = ms_count_readers(l);
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int i = 0; i < out->n_ports; i++)
        place_input(l, &out->ports[i]);
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        place_op(l, ops.at[at], readers);
        if (l->b.status != MS_OK)
            ms_blame(ops.at[at], l->b.err);
    }
    for (int i = 0; i < out->n_ports && l->b.status == MS_OK; i++)
        if (ms_port_is_result(&out->ports[i]) && out->ports[i].kind != MS_PORT_GRADIENT)
            place_result(l, &out->ports[i]);
    if (out->sum_over_tp)
        unify_accumulations(l);
}
