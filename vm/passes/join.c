/* Makes one op of several that share an operand or add up to one result: the products for Q, K and V, say, and each of
 * their gradients. Nothing is copied for that. The memory pass puts the parts' activations side by side, and the job
 * stacks their parameters, so only parts for which both can be done are joined. */
#include "vm/passes/fusion.h"
#include "vm/passes/rows.h"

typedef struct group {
    const ms_op_def *joint;
    int at, count;               /* where it runs. Until the end, one of its parts stands for it there */
    ms_op *parts[MS_MOST_PARTS]; /* in the program's order */
} group;

typedef struct joiner {
    ms_fusion f;
    const bool *dense; /* by value id */
    group **open;      /* likewise: the latest group that shares the value, or whose sum it is */
    group **groups;    /* by place */
} joiner;

static bool can_arrange(const joiner *j, const ms_value *value, ms_arrangement how, bool is_output) {
    if (!value || how == MS_SHARED || how == MS_SUMMED)
        return true;
    if (how == MS_ABREAST)
        return !j->dense[value->id];
    return is_output ? j->f.gradient[value->id] != NULL : !value->producer && value->var && value->var->persistable;
}

static bool can_be_part(const joiner *j, const ms_op *op, const ms_joining *how) {
    bool can = (!how->applies || how->applies(op)) && can_arrange(j, op->out[0], how->out, true) &&
               (how->out == MS_SUMMED || !ms_addend(op, 0));
    for (int i = 0; can && i < op->n_in; i++)
        can = can_arrange(j, op->in[i], how->in[i], false);
    return can;
}

/* Whether two operands in one slot can be neighbours. */
static bool go_together(const joiner *j, const ms_value *a, const ms_value *b, ms_arrangement how) {
    if (how == MS_SHARED || !a || !b)
        return a == b;
    const ms_port *of_a = j->f.gradient[a->id], *of_b = j->f.gradient[b->id];
    return a != b && a->desc.dtype == b->desc.dtype && a->desc.ndim == b->desc.ndim &&
           !(of_a && of_b && of_a->index == of_b->index);
}

static bool can_take(const joiner *j, const group *g, const ms_op *op, int at) {
    const ms_joining *how = g->joint->joining;
    bool can = g->count < MS_MOST_PARTS && ms_are_neighbours(&j->f, g->at, at);
    if (how->out == MS_SUMMED)
        can = can && j->f.o.readers[ms_addend(op, 0)->id] == 1;
    for (int p = 0; can && p < g->count; p++) {
        can = go_together(j, g->parts[p]->out[0], op->out[0], how->out);
        for (int i = 0; can && i < op->n_in; i++)
            can = go_together(j, g->parts[p]->in[i], op->in[i], how->in[i]);
    }
    return can;
}

static const ms_value *shared_input(const ms_op *op, const ms_joining *how) {
    int i = 0;
    while (how->in[i] != MS_SHARED)
        i++;
    return op->in[i];
}

/* Parts that read only shared and stored values go up to the first, since their results may soon be read. The others
 * go down to the last: nothing else reads a term of their sum, or an accumulator. */
static void add_part(joiner *j, const ms_op_def *joint, ms_op *op, int at) {
    const ms_joining *how = joint->joining;
    const ms_value *link = how->out == MS_SUMMED ? ms_addend(op, 0) : shared_input(op, how);
    group *g = link ? j->open[link->id] : NULL;
    if (!g || g->joint != joint || !can_take(j, g, op, at)) {
        if (!(g = MS_FUSION_NEW(&j->f, group, 1)))
            return;
        *g = (group){joint, at, 0, {0}};
    } else if (how->out == MS_ABREAST) {
        j->f.o.ops.at[at] = NULL;
    } else {
        j->f.o.ops.at[g->at] = NULL;
        g->at = at;
    }
    g->parts[g->count++] = op;
    j->groups[g->at] = j->open[(how->out == MS_SUMMED ? op->out[0] : shared_input(op, how))->id] = g;
}

/* Backward meets the parts in reverse, and they must lie in memory as forward has them. */
static ms_op *joint_op(joiner *j, const group *g) {
    const ms_op *first = g->parts[0], *last = g->parts[g->count - 1];
    ms_arrangement result = g->joint->joining->out;
    ms_op *op = ms_new_fused_op(&j->f, g->joint, g->count * first->n_in, result == MS_SUMMED ? 1 : g->count, first);
    for (int p = 0; op && p < g->count; p++) {
        const ms_op *part = g->parts[result == MS_ABREAST ? p : g->count - 1 - p];
        for (int i = 0; i < part->n_in; i++)
            op->in[p * part->n_in + i] = part->in[i];
        if (p < op->n_out)
            ms_set_output(op, p, result == MS_SUMMED ? last->out[0] : part->out[0]);
    }
    if (op && result == MS_SUMMED)
        op->addend = first->addend;
    return op;
}

static void form_groups(joiner *j) {
    for (int at = 0; at < j->f.o.ops.count; at++) {
        ms_op *op = j->f.o.ops.at[at];
        j->f.last_barrier = ms_is_barrier(op) ? at : j->f.last_barrier;
        for (int k = 0; k < MS_COUNT(op->def->joints); k++)
            if (op->def->joints[k] && can_be_part(j, op, op->def->joints[k]->joining)) {
                add_part(j, op->def->joints[k], op, at);
                break;
            }
    }
}

void ms_pass_join(ms_lowering *l) {
    int n_values = l->b.program->n_values;
    bool *dense = MS_BUILD_NEW(&l->b, bool, n_values);
    if (!dense)
        return;
    ms_find_dense(l->out, dense);
    joiner j = {.dense = dense};
    if (!ms_begin_fusion(l, &j.f))
        return;
    j.open = MS_FUSION_NEW(&j.f, group *, n_values);
    j.groups = MS_FUSION_NEW(&j.f, group *, j.f.o.ops.count);
    if (j.open && j.groups)
        form_groups(&j);
    for (int at = 0; at < j.f.o.ops.count && l->b.status == MS_OK; at++)
        if (j.f.o.ops.at[at] && j.groups[at] && j.groups[at]->count > 1)
            j.f.o.ops.at[at] = joint_op(&j, j.groups[at]);
    ms_end_fusion(&j.f);
}
