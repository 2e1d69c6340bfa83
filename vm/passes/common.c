/* Computes once what a program computes several times: an op goes if an earlier one is the same function of the same
 * values. Backward's copy of a forward op stays, since it is there to save memory. */
#include "vm/base/hash.h"
#include "vm/passes/fusion.h"

typedef struct table {
    const ms_op **ops; /* open addressing; NULL is free */
    size_t mask;
} table;

static uint64_t hash_of(const ms_op *op) {
    uint64_t hash = ms_hash_string(0, op->def->name);
    for (int i = 0; i < op->n_in; i++)
        hash = ms_hash_int(hash, op->in[i] ? op->in[i]->id : -1);
    for (int i = 0, count = op->n_in ? 0 : ms_attr_count(op->def); i < count; i++)
        hash = op->attrs[i].tensor ? ms_hash_desc(hash, &op->attrs[i].tensor->desc) : ms_hash_attr(hash, &op->attrs[i]);
    return hash;
}

static bool is_repeat(const ms_op *a, const ms_op *b) {
    bool same = a->def == b->def && a->n_in == b->n_in && a->n_out == b->n_out && ms_run_together(a, b) &&
                !((a->source.role ^ b->source.role) & MS_BACKWARD);
    for (int i = 0; same && i < a->n_in; i++)
        same = a->in[i] == b->in[i];
    for (int i = 0; same && i < a->n_out; i++)
        same = a->out[i]->desc.dtype == b->out[i]->desc.dtype && ms_same_extents(a->out[i], b->out[i]);
    return same && ms_same_attrs(a, b);
}

/* The first op that this one repeats, or this one. */
static const ms_op *first_of(table *t, const ms_op *op) {
    size_t at = hash_of(op) & t->mask;
    while (t->ops[at] && !is_repeat(t->ops[at], op))
        at = (at + 1) & t->mask;
    return t->ops[at] ? t->ops[at] : (t->ops[at] = op);
}

/* A host's op may have a state of its own. */
static bool is_pure(const ms_op *op, const bool *is_port) {
    bool pure = !ms_has_effect(op) && !(op->def->flags & MS_OP_FOREIGN);
    for (int i = 0; pure && i < op->n_out; i++)
        pure = !op->out[i]->carry && !is_port[op->out[i]->id];
    return pure;
}

static void drop_repeats(ms_fusion *f, table *t, ms_value **stand_ins, const bool *is_port) {
    for (int at = 0; at < f->o.ops.count; at++) {
        ms_op *op = f->o.ops.at[at];
        for (int i = 0; i < op->n_in; i++)
            if (op->in[i] && stand_ins[op->in[i]->id])
                op->in[i] = stand_ins[op->in[i]->id];
        const ms_op *first = is_pure(op, is_port) ? first_of(t, op) : op;
        if (first == op)
            continue;
        for (int i = 0; i < op->n_out; i++)
            stand_ins[op->out[i]->id] = first->out[i];
        f->o.ops.at[at] = NULL;
    }
}

void ms_pass_common(ms_lowering *l) {
    ms_fusion f;
    if (!ms_begin_fusion(l, &f))
        return;
    size_t size = 2;
    while (size < 2 * (size_t)f.o.ops.count)
        size *= 2;
    table t = {MS_FUSION_NEW(&f, const ms_op *, size), size - 1};
    ms_value **stand_ins = MS_FUSION_NEW(&f, ms_value *, l->b.program->n_values);
    bool *is_port = MS_FUSION_NEW(&f, bool, l->b.program->n_values);
    if (t.ops && stand_ins && is_port) {
        for (int i = 0; i < l->out->n_ports; i++)
            is_port[l->out->ports[i].value->id] = true;
        drop_repeats(&f, &t, stand_ins, is_port);
    }
    ms_end_fusion(&f);
}
