/* Turns a placed program into one rank's: shapes become slices, and conversions become the ops that carry them out. */
#include "vm/passes/passes.h"

/* Where rank r's slice starts along a split dimension; r may be one past the last rank. */
static int64_t slice_start(const ms_lowering *l, const ms_value *value, ms_axis axis, int r) {
    ms_placement p = value->placement[axis];
    int64_t unit = value->whole[p.dim] / p.parts;
    return unit * (axis == MS_DP ? l->layout->first_row[r] : ms_first_unit(p.parts, l->layout->size[axis], r));
}

static void shrink(const ms_lowering *l, ms_value *value) {
    for (int axis = 0; axis < MS_AXES; axis++) {
        ms_placement p = value->placement[axis];
        if (p.kind != MS_SPLIT)
            continue;
        int rank = l->layout->rank[axis];
        value->offset[p.dim] = slice_start(l, value, (ms_axis)axis, rank);
        value->desc.dims[p.dim] = slice_start(l, value, (ms_axis)axis, rank + 1) - value->offset[p.dim];
        if (axis == MS_DP && value->producer && value->producer->phase == MS_EACH_MICROBATCH &&
            value->carry != MS_CARRY_ROWS) {
            value->batch_dim = p.dim;
            value->batch_unit = value->whole[p.dim] / p.parts;
            value->desc.dims[p.dim] = value->batch_unit * l->out->micro_rows;
        }
    }
}

/* An attribute that lists each rank's extent along the split. */
static ms_attr sizes(ms_lowering *l, const char *name, const ms_value *value, ms_axis axis) {
    int size = l->layout->size[axis];
    int64_t *extents = MS_BUILD_NEW(&l->b, int64_t, size);
    for (int r = 0; extents && r < size; r++)
        extents[r] = slice_start(l, value, axis, r + 1) - slice_start(l, value, axis, r);
    return (ms_attr)MS_INTS(name, extents, size);
}

static void become(ms_lowering *l, ms_op *op, const char *type, const ms_attr *attrs) {
    ms_builder *b = &l->b;
    if (b->status == MS_OK)
        b->status = ms_find_op(b->program->registry, type, &op->def, b->err);
    if (b->status == MS_OK)
        b->status = ms_resolve_attrs(b->program, op->def, attrs, &op->attrs, b->err);
}

static void carry_out(ms_lowering *l, ms_op *op) {
    static const char *const reductions[] = {
        [MS_COMBINE_SUM] = "sum", [MS_COMBINE_MAX] = "max", [MS_COMBINE_MIN] = "min"};
    ms_axis axis = ms_converted_axis(op);
    const ms_value *x = op->in[0], *out = op->out[0];
    ms_placement from = x->placement[axis], to = out->placement[axis];
    ms_attr ring = MS_INT("ring_id", axis == MS_TP ? MS_RING_TP : MS_RING_DP);
    if (from.kind == MS_REPLICATED && to.kind == MS_SPLIT)
        become(l, op, "take", NULL);
    else if (from.kind == MS_REPLICATED)
        become(l, op, "keep_first",
               MS_ATTRS(MS_INT("rank", l->layout->rank[axis]), MS_INT("microbatch", axis == MS_DP)));
    else if (to.kind == MS_PARTIAL)
        become(l, op, "put", MS_ATTRS(MS_INT("clear", true)));
    else if (l->layout->size[axis] == 1)
        return; /* only the microbatches were apart, and they have been collected: it stays a view */
    else if (from.kind == MS_PARTIAL && to.kind == MS_REPLICATED)
        become(l, op, "all_reduce", MS_ATTRS(ring, MS_STRING("reduce_type", reductions[from.combine])));
    else if (from.kind == MS_PARTIAL)
        become(l, op, "reduce_scatter", MS_ATTRS(ring, MS_INT("axis", to.dim), sizes(l, "sizes", out, axis)));
    else if (to.kind == MS_REPLICATED)
        become(l, op, "all_gather", MS_ATTRS(ring, MS_INT("axis", from.dim), sizes(l, "sizes", x, axis)));
    else
        become(l, op, "all_to_all",
               MS_ATTRS(ring, MS_INT("split_axis", to.dim), sizes(l, "split_sizes", out, axis),
                        MS_INT("concat_axis", from.dim), sizes(l, "concat_sizes", x, axis)));
}

void ms_pass_localize(ms_lowering *l) {
    const ms_program *p = l->b.program;
    for (int i = 0; i < p->n_values; i++)
        shrink(l, p->values[i]);
    for (int at = 0; at < p->n_ops && l->b.status == MS_OK; at++)
        if (ms_op_is(p->ops[at], "place"))
            carry_out(l, p->ops[at]);
}
