/* A sharded parameter is whole only while a layer reads it. Placement has gathered each once, at the start. Here every
 * visit to a layer, forward or backward, gets a gather of its own just before its first reader, and its own copy of
 * what is computed from the weights alone. Pruning then drops the first ones. */
#include "vm/passes/passes.h"

typedef struct weight {
    bool is_gathered; /* or computed from one that is, and from nothing that varies */
    int visit;        /* in which `copy` was made, from 1 */
    ms_value *copy;
} weight;

typedef struct gatherer {
    ms_lowering *l;
    weight *values; /* by id, for those that existed at the start */
    int visit;
} gatherer;

static bool is_gather(const ms_lowering *l, const ms_op *op) {
    if (!ms_op_is(op, "place") || op->in[0]->producer)
        return false;
    int axis = ms_converted_axis(op);
    return ms_is_stored_split(l, axis, op->in[0]->placement[axis]);
}

static bool makes_weights(const gatherer *g, const ms_op *op) {
    if (is_gather(g->l, op))
        return true;
    bool reads_one = false;
    for (int i = 0; i < op->n_in; i++)
        reads_one |= op->in[i] && g->values[op->in[i]->id].is_gathered;
    bool is_forward = !(op->source.role & MS_BACKWARD);
    return reads_one && is_forward && op->phase == MS_BEFORE && op->out[0]->from == MS_FROM_PARAMETER;
}

static bool is_pending(const gatherer *g, const ms_value *value) {
    return value && g->values[value->id].is_gathered && g->values[value->id].visit != g->visit;
}

static void read_copies(const gatherer *g, ms_op *op) {
    for (int i = 0; i < op->n_in; i++)
        if (op->in[i] && g->values[op->in[i]->id].is_gathered)
            op->in[i] = g->values[op->in[i]->id].copy;
}

/* Depth first, on a stack with room for every op. The copies stay forward ops, which a pipeline puts where they are
 * read. */
static void gather_for(gatherer *g, const ms_op *wanted, const ms_op *reader, const ms_op **stack) {
    stack[0] = wanted;
    for (int depth = 0; depth >= 0;) {
        const ms_op *op = stack[depth];
        int i = 0;
        while (i < op->n_in && !is_pending(g, op->in[i]))
            i++;
        if (i < op->n_in) {
            stack[++depth] = op->in[i]->producer;
            continue;
        }
        ms_op *copy = ms_duplicate_op(&g->l->b, op);
        if (!copy)
            return;
        copy->phase = reader->phase;
        copy->source = reader->source;
        copy->source.role = op->source.role;
        read_copies(g, copy);
        for (i = 0; i < op->n_out; i++)
            g->values[op->out[i]->id] = (weight){.is_gathered = true, .visit = g->visit, .copy = copy->out[i]};
        ms_push_op(&g->l->b, copy);
        depth--;
    }
}

static bool is_same_visit(const ms_op *a, const ms_op *b) {
    return a->phase == b->phase && a->source.layer == b->source.layer && a->source.in_layer == b->source.in_layer &&
           !((a->source.role ^ b->source.role) & MS_BACKWARD);
}

void ms_pass_regather(ms_lowering *l) {
    gatherer g = {l, MS_BUILD_NEW(&l->b, weight, l->b.program->n_values), 0};
    const ms_op **stack = MS_BUILD_NEW(&l->b, const ms_op *, l->b.program->n_ops), *latest = NULL;
    if (!g.values || !stack)
        return;
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        ms_op *op = ops.at[at];
        if (makes_weights(&g, op)) {
            for (int i = 0; i < op->n_out; i++)
                g.values[op->out[i]->id].is_gathered = true;
        } else {
            g.visit += !latest || !is_same_visit(latest, op);
            latest = op;
            for (int i = 0; i < op->n_in; i++)
                if (is_pending(&g, op->in[i]))
                    gather_for(&g, op->in[i]->producer, op, stack);
            if (l->b.status == MS_OK)
                read_copies(&g, op);
        }
        ms_push_op(&l->b, op);
    }
}
