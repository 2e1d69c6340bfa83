/* Which operands of an op go row by row. Its placement rule says so: what ranks can share, chunks can. */
#include "vm/passes/chunks.h"

#include <string.h>

int ms_last_row_dim(const ms_value *value, int64_t rows) {
    int64_t span = 1;
    for (int d = 0; d < value->desc.ndim; d++) {
        span *= value->whole[d];
        if (span == rows)
            return d;
    }
    return -1;
}

static bool splits_up_to(ms_placement p, int dim) {
    return p.kind == MS_SPLIT && p.dim <= dim;
}

/* Whether each rank and microbatch has as many of the rows of one as of the other. */
static bool hold_alike(const ms_value *a, const ms_value *b, int64_t rows) {
    int last_a = ms_last_row_dim(a, rows), last_b = ms_last_row_dim(b, rows);
    bool alike = last_a >= 0 && last_b >= 0 && a->batch_dim <= last_a && b->batch_dim <= last_b &&
                 (a->batch_dim < 0) == (b->batch_dim < 0);
    for (int axis = 0; axis < MS_MAX_AXES; axis++)
        alike &= splits_up_to(a->placement[axis], last_a) == splits_up_to(b->placement[axis], last_b);
    return alike;
}

/* A view, or a collective over an axis that leaves the rows where they are. */
static bool keeps_rows(const ms_op *op, int64_t rows) {
    if (op->n_in != 1 || op->n_out != 1 || !hold_alike(op->in[0], op->out[0], rows))
        return false;
    return (op->def->flags & MS_OP_VIEW) ||
           !splits_up_to(op->in[0]->placement[ms_converted_axis(op)], ms_last_row_dim(op->in[0], rows));
}

/* Asks the rule about a copy of the op with logical shapes. The inputs' labels are followed by the outputs'. */
static bool ask_rule(ms_lowering *l, const ms_op *op, ms_rule *rule) {
    int count = op->n_in + op->n_out;
    ms_op *logical = MS_BUILD_NEW(&l->b, ms_op, 1);
    ms_value *values = MS_BUILD_NEW(&l->b, ms_value, count), **operands = MS_BUILD_NEW(&l->b, ms_value *, count);
    ms_labels *labels = MS_BUILD_NEW(&l->b, ms_labels, count);
    const ms_placement *replicated = MS_BUILD_NEW(&l->b, ms_placement, op->n_in);
    if (l->b.status != MS_OK)
        return false;
    for (int i = 0; i < count; i++)
        if (ms_slot_value(op, i)) {
            values[i] = *ms_slot_value(op, i);
            values[i].desc = ms_whole_desc(&values[i]);
            operands[i] = &values[i];
        }
    *logical = *op;
    logical->in = operands;
    logical->out = operands + op->n_in;
    *rule = (ms_rule){.op = logical, .have = replicated, .in = labels, .out = labels + op->n_in};
    op->def->place(rule);
    return true;
}

typedef enum holding { NO_ROWS, ALL_ROWS, SOME_DIMS } holding;

static holding holding_of(const ms_rule *rule, int operand, int known, int64_t rows) {
    const ms_value *value = ms_slot_value(rule->op, operand), *sample = ms_slot_value(rule->op, known);
    const int8_t *own = rule->in[operand], *labels = rule->in[known];
    bool any = false, all = hold_alike(value, sample, rows);
    for (int d = 0, last = ms_last_row_dim(sample, rows); d <= last; d++) {
        if (sample->whole[d] == 1)
            continue;
        if (!labels[d] || rule->grain[labels[d]])
            return SOME_DIMS;
        any |= memchr(own, labels[d], (size_t)value->desc.ndim) != NULL;
        all &= d < value->desc.ndim && own[d] == labels[d] && value->whole[d] == sample->whole[d];
    }
    if (!any)
        return NO_ROWS;
    return all ? ALL_ROWS : SOME_DIMS;
}

ms_operands ms_operands_by_rows(ms_lowering *l, const ms_op *op, int known, int64_t rows) {
    if (op->def->flags & (MS_OP_VIEW | MS_OP_COMMUNICATES))
        return keeps_rows(op, rows) ? 3 : 0;
    /* Random numbers depend on an element's place, which a chunk does not know, and a host's op may too. */
    unsigned unfit = MS_OP_RANDOM | MS_OP_FOREIGN | MS_OP_EFFECT;
    ms_rule rule;
    if ((op->def->flags & unfit) || !op->def->place || op->n_in + op->n_out > MS_MAX_SLOTS || !ask_rule(l, op, &rule))
        return 0;
    ms_operands by_rows = 0;
    for (int i = 0; i < op->n_in + op->n_out; i++) {
        holding held = ms_slot_value(op, i) ? holding_of(&rule, i, known, rows) : NO_ROWS;
        if (held == SOME_DIMS || (held == NO_ROWS && i >= op->n_in && rule.combine[i - op->n_in] != MS_COMBINE_SUM))
            return 0;
        by_rows |= held == ALL_ROWS ? MS_BIT(i) : 0;
    }
    return by_rows & (MS_BIT(op->n_in) - 1) ? by_rows : 0;
}
