/* Removes work whose result nobody sees. */
#include "vm/passes/passes.h"

static void count_inputs(const ms_op *op, int *readers, int change) {
    for (int i = 0; i < ms_operand_total(op); i++)
        if (ms_operand(op, i))
            readers[ms_operand(op, i)->id] += change;
}

int *ms_count_readers(ms_lowering *l) {
    const ms_program *p = l->b.program;
    int *readers = MS_BUILD_NEW(&l->b, int, p->n_values);
    if (!readers)
        return NULL;
    for (int i = 0; i < p->n_ops; i++)
        count_inputs(p->ops[i], readers, 1);
    for (int i = 0; i < l->out->n_ports; i++)
        readers[l->out->ports[i].value->id] += ms_port_is_result(&l->out->ports[i]);
    return readers;
}

void ms_pass_prune(ms_lowering *l, const ms_value *keep) {
    int *readers = ms_count_readers(l);
    if (!readers)
        return;
    if (keep)
        readers[keep->id]++;
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int at = ops.count - 1; at >= 0; at--) {
        const ms_op *op = ops.at[at];
        bool live = ms_has_effect(op) || (!l->layout && (op->def->flags & MS_OP_FAULTS));
        for (int i = 0; i < op->n_out; i++)
            live |= readers[op->out[i]->id] > 0;
        if (!live) {
            count_inputs(op, readers, -1);
            ops.at[at] = NULL;
        } else if (op->n_out && op->out[0]->settles) { /* it is yet to be placed, and follows that value */
            readers[op->out[0]->like->id]++;
        }
    }
    for (int at = 0; at < ops.count; at++)
        if (ops.at[at])
            ms_push_op(&l->b, ops.at[at]);
}

void ms_pass_trim(ms_lowering *l) {
    const ms_program *p = l->b.program;
    int *readers = ms_count_readers(l);
    for (int at = 0; readers && at < p->n_ops; at++) {
        ms_op *op = p->ops[at];
        for (int i = 0; i < op->n_out && i < MS_MAX_SLOTS && !op->def->outputs[i].list && op->def->outputs[i].name; i++)
            if (op->def->outputs[i].optional && !readers[op->out[i]->id])
                op->out[i] = NULL;
    }
}
