/* A 16-bit sum over microbatches or ranks is made, carried and exchanged in fp32, and rounded once, as a kernel's own
 * sums are. The terms of a product over the model's axes are as large as an activation, so those travel in 16 bits, and
 * the transport adds them in fp32. */
#include "vm/passes/passes.h"

typedef struct widening {
    bool wanted;
    ms_value *wide; /* the same in fp32 */
} widening;

bool ms_has_wide_terms(const ms_lowering *l, const ms_value *value, int axis) {
    while (ms_op_is(value->producer, "place"))
        value = value->producer->in[0];
    return ms_splits_rows(l, axis) || (value->producer && (value->producer->def->flags & MS_OP_REDUCES));
}

static bool takes_wide_sum(const ms_lowering *l, const ms_op *op) {
    if (!ms_op_is(op, "place") || !ms_is_16_bit(op->in[0]->desc.dtype))
        return false;
    int axis = ms_converted_axis(op);
    if (ms_is_stored_split(l, axis, op->out[0]->placement[axis]) && l->reduce_dtype != MS_F32)
        return false;
    ms_placement from = ms_converted_from(l, op->in[0], axis);
    return from.kind == MS_PARTIAL && from.combine == MS_COMBINE_SUM && ms_has_wide_terms(l, op->in[0], axis);
}

static bool takes_term(const ms_op *op) {
    return ms_op_is(op, "to_bins");
}

static ms_value *cast(ms_lowering *l, ms_value *x, ms_dtype dtype) {
    ms_value *out = ms_emit_as(&l->b, "cast", MS_IN(x), MS_ATTRS(MS_INT("dtype", dtype)), x);
    if (out)
        out->desc.dtype = dtype;
    return out;
}

ms_value *ms_write_wider(ms_op *op, int output, ms_value *wide, ms_dtype dtype) {
    if (!wide)
        return NULL;
    ms_op *rounding = wide->producer;
    ms_set_output(rounding, 0, op->out[output]);
    ms_set_output(op, output, wide);
    rounding->in[0] = wide;
    wide->desc.dtype = dtype;
    return wide;
}

void ms_pass_widen(ms_lowering *l) {
    widening *values = MS_BUILD_NEW(&l->b, widening, l->b.program->n_values);
    bool *sums = MS_BUILD_NEW(&l->b, bool, l->b.program->n_ops);
    if (!values || !sums)
        return;
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int at = 0; at < ops.count; at++) {
        sums[at] = takes_wide_sum(l, ops.at[at]);
        if (sums[at] || (takes_term(ops.at[at]) && ms_is_16_bit(ops.at[at]->in[0]->desc.dtype)))
            values[ops.at[at]->in[0]->id].wanted = true;
    }
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        ms_op *op = ops.at[at];
        l->b.source = op->source;
        if (sums[at]) {
            ms_value *wide = values[op->in[0]->id].wide;
            op->in[0] = wide ? wide : cast(l, op->in[0], MS_F32);
        }
        if ((ms_op_is(op, "accumulate") || takes_term(op)) && values[op->in[0]->id].wide) /* both take fp32 */
            op->in[0] = values[op->in[0]->id].wide;
        ms_push_op(&l->b, op);
        for (int i = 0; i < op->n_out; i++) {
            widening *out = &values[op->out[i]->id];
            if (sums[at] || (out->wanted && ms_in_mask(op->def->accumulates_wide, i)))
                out->wide = ms_write_wider(op, i, cast(l, op->out[i], op->out[i]->desc.dtype), MS_F32);
        }
    }
}
