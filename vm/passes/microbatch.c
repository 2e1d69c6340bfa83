/* An op runs once per microbatch if it touches a value that is split or partial in time. Making such a value
 * whole again needs all the microbatches: it happens after the loop or, if the value depends on feeds alone, in a copy
 * of its ops that runs beforehand on all of the rank's rows. Everything else runs once. */
#include "vm/passes/passes.h"

typedef struct timing {
    ms_value *ahead;    /* its copy before the loop */
    ms_value *piece;    /* of a feed: the current microbatch's rows */
    const ms_op *cause; /* after the loop: the first op that needed the whole batch */
} timing;

static ms_phase phase_of(const ms_value *value) {
    return value && value->producer ? value->producer->phase : MS_BEFORE;
}

static bool varies(const ms_lowering *l, const ms_value *value) {
    return value && ms_in_time(l, value).kind != MS_REPLICATED;
}

static bool closes(const ms_lowering *l, const ms_op *op) {
    return ms_op_is(op, "place") && varies(l, op->in[0]) && !varies(l, op->out[0]);
}

static ms_value *ahead(const timing *values, ms_value *value) {
    return phase_of(value) == MS_BEFORE ? value : values[value->id].ahead;
}

/* Copies an op of the loop to before it. Copies that nothing reads are pruned. */
static void copy_ahead(ms_lowering *l, timing *values, const ms_op *op) {
    ms_op *copy = ms_duplicate_op(&l->b, op);
    if (!copy)
        return;
    copy->phase = MS_BEFORE;
    for (int i = 0; i < op->n_in; i++)
        copy->in[i] = ahead(values, op->in[i]);
    for (int i = 0; i < op->n_out; i++)
        values[op->out[i]->id].ahead = copy->out[i];
    ms_push_op(&l->b, copy);
}

static ms_value *piece_of(ms_lowering *l, timing *values, ms_value *value) {
    timing *t = varies(l, value) && !value->producer ? &values[value->id] : NULL;
    if (t && !t->piece)
        t->piece = ms_emit_as(&l->b, "take", MS_IN(value), NULL, value);
    return t ? t->piece : value;
}

/* What all the microbatches made of `value`, on this rank. */
static ms_value *collect(ms_lowering *l, ms_value *value) {
    if (phase_of(value) != MS_EACH_MICROBATCH)
        return value;
    ms_placement time = ms_in_time(l, value);
    ms_value *all = time.kind == MS_SPLIT ? ms_emit_as(&l->b, "put", MS_IN(value), NULL, value)
                                          : ms_emit_as(&l->b, "accumulate", MS_IN(value),
                                                       MS_ATTRS(MS_INT("combine", time.combine)), value);
    if (all)
        all->carry = time.kind == MS_SPLIT ? MS_CARRY_ROWS : MS_CARRY_SUM;
    return all;
}

static void refuse(ms_lowering *l, const ms_op *op, const ms_op *cause) {
    ms_builder_fail(
        &l->b, MS_ELAYOUT,
        "it needs a result of the whole batch, which is not known until the last microbatch, but %s depends "
        "on it in each one. After a sum over the batch, use only ops linear in that sum, or leave "
        "micro_batch_size unset%s%s",
        op->source.role & MS_BACKWARD ? "the gradient" : "the model", l->layout->pipeline ? " and pp at 1" : "",
        l->layout->reproducible ? ", in a run that is not reproducible" : "");
    ms_blame(cause, l->b.err);
}

static void schedule(ms_lowering *l, timing *values, ms_op *op) {
    bool each = false, after = false, from_parameter = false;
    const ms_op *cause = NULL;
    for (int i = 0; i < op->n_in; i++) {
        each |= varies(l, op->in[i]);
        from_parameter |= op->in[i] && (op->in[i]->from & MS_FROM_PARAMETER);
        if (phase_of(op->in[i]) == MS_AFTER) {
            after = true;
            cause = cause ? cause : values[op->in[i]->id].cause;
        }
    }
    for (int i = 0; i < op->n_out; i++)
        each |= varies(l, op->out[i]);
    if (after && !cause && !ms_op_is(op, "place"))
        cause = op;

    if (closes(l, op)) {
        op->phase = from_parameter ? MS_AFTER : MS_BEFORE;
        op->in[0] = from_parameter ? collect(l, op->in[0]) : ahead(values, op->in[0]);
    } else if (each && after) {
        refuse(l, op, cause ? cause : op);
    } else if (each) {
        op->phase = MS_EACH_MICROBATCH;
        if (!from_parameter)
            copy_ahead(l, values, op);
        for (int i = 0; i < op->n_in; i++)
            op->in[i] = piece_of(l, values, op->in[i]);
    } else {
        op->phase = after ? MS_AFTER : MS_BEFORE;
    }
    for (int i = 0; i < op->n_out && op->phase == MS_AFTER; i++)
        values[op->out[i]->id].cause = cause;
    ms_push_op(&l->b, op);
}

void ms_pass_microbatch(ms_lowering *l) {
    timing *values = MS_BUILD_NEW(&l->b, timing, l->b.program->n_values); /* by id */
    if (!values)
        return;
    l->b.phase = MS_EACH_MICROBATCH; /* of all that this pass emits */
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        l->b.source = ops.at[at]->source;
        schedule(l, values, ops.at[at]);
    }
    for (int i = 0; i < l->out->n_ports && l->b.status == MS_OK; i++) {
        ms_port *port = &l->out->ports[i];
        if ((port->kind == MS_PORT_FETCH || port->kind == MS_PORT_STORE) && port->value->producer) {
            l->b.source = port->value->producer->source;
            port->value = collect(l, port->value);
        }
    }
    ms_sort_by_phase(l);
}

void ms_sort_by_phase(ms_lowering *l) {
    ms_op_list ops = ms_take_ops(l->b.program);
    for (ms_phase phase = MS_BEFORE; phase <= MS_AFTER; phase++)
        for (int at = 0; at < ops.count; at++)
            if (ops.at[at]->phase == phase)
                ms_push_op(&l->b, ops.at[at]);
}
