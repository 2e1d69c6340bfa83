/* A reproducible program takes every sum over microbatches, and over the ranks that share them, in MS_BINS. A
 * microbatch's term is the same on every layout, and the order of such a sum does not matter. */
#include "vm/passes/passes.h"

#include <inttypes.h>

enum { TOTAL_BITS = 30, WIDEST = 24, NARROWEST = 14 }; /* see kernels/formulas/bins.h */

/* The most parts that any parameter's gradient has in a microbatch. */
static int most_parts(ms_lowering *l) {
    int *parts = MS_BUILD_NEW(&l->b, int, l->b.program->n_vars), most = 1;
    for (const ms_port *port = l->out->ports; parts && port < l->out->ports + l->out->n_ports; port++)
        if (port->kind == MS_PORT_GRADIENT && ++parts[port->var->id] > most)
            most = parts[port->var->id];
    return most;
}

void ms_choose_bin_width(ms_lowering *l) {
    int64_t size = l->layout->micro_batch_size,
            microbatches = size && l->batch_rows ? (l->batch_rows - 1) / size + 1 : 1;
    int64_t each = most_parts(l), room = ((int64_t)1 << (TOTAL_BITS - NARROWEST)) - 1;
    for (const ms_axis *axis = l->mesh->axes; axis < l->mesh->axes + l->mesh->count; axis++)
        each *= axis->kind == MS_AXIS_MODEL ? axis->size : 1;
    if (microbatches > room / each) {
        ms_builder_fail(&l->b, MS_ELAYOUT,
                        "a reproducible run of this model can sum at most %" PRId64 " microbatches, but the batch has "
                        "%" PRId64 "; raise micro_batch_size",
                        room / each, microbatches);
        return;
    }
    l->out->bin_width = WIDEST;
    while (microbatches * each >= (int64_t)1 << (TOTAL_BITS - l->out->bin_width))
        l->out->bin_width--;
}

static ms_value *convert(ms_lowering *l, const char *type, ms_value *x) {
    return x ? ms_emit_as(&l->b, type, MS_IN(x), MS_ATTRS(MS_INT("width", l->out->bin_width)), x) : NULL;
}

ms_value *ms_to_bins(ms_lowering *l, ms_value *x) {
    ms_value *out = convert(l, "to_bins", x);
    if (out)
        out->desc.dtype = MS_BINS;
    return out;
}

/* The axis of the rows over which the op sums floats, or -1. */
static int summed_axis(const ms_lowering *l, const ms_op *op) {
    if (!ms_op_is(op, "place") || !ms_is_float(op->in[0]->desc.dtype))
        return -1;
    int axis = ms_converted_axis(op);
    ms_placement from = op->in[0]->placement[axis];
    return ms_splits_rows(l, axis) && from.kind == MS_PARTIAL && from.combine == MS_COMBINE_SUM ? axis : -1;
}

/* Microbatches are summed first, and the ranks go on from those bins. */
void ms_pass_bin(ms_lowering *l) {
    ms_value **binned = MS_BUILD_NEW(&l->b, ms_value *, l->b.program->n_values);
    if (!binned)
        return;
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        ms_op *op = ops.at[at];
        l->b.source = op->source;
        int axis = summed_axis(l, op);
        ms_value *bins = axis < 0 ? NULL : binned[op->in[0]->id];
        if (axis >= 0 && ms_runs_in_time(l, axis) && !(op->in[0]->from & MS_FROM_PARAMETER)) {
            ms_builder_fail(&l->b, MS_ELAYOUT,
                            "its gradient needs a sum over the batch that depends on no parameter, "
                            "which a reproducible run cannot take there; compute that sum in the model");
            ms_blame(op, l->b.err);
        } else if (axis >= 0 && ms_runs_in_time(l, axis)) {
            bins = ms_to_bins(l, op->in[0]);
        }
        ms_push_op(&l->b, op);
        if (bins) {
            int id = op->out[0]->id;
            op->in[0] = bins;
            binned[id] = ms_write_wider(op, 0, convert(l, "from_bins", op->out[0]), MS_BINS);
        }
    }
}
