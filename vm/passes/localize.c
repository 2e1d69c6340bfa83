/* Turns a placed program into one rank's: shapes become slices, and conversions become the ops that carry them out. */
#include "vm/graph/routing.h"
#include "vm/passes/halo.h"

/* What rank r of an axis that splits the value has of `outer`. */
static ms_extent share_of(const ms_lowering *l, const ms_value *value, int axis, ms_extent outer, int r) {
    ms_placement p = value->placement[axis];
    return ms_share_on(&l->mesh->axes[axis], p, value->whole[p.dim], outer, r);
}

/* What the axes outside this one leave this rank of the dimension that it splits. */
static ms_extent outer_extent(const ms_lowering *l, const ms_value *value, int axis) {
    int dim = value->placement[axis].dim, order[MS_MAX_AXES] = {0};
    ms_extent extent = {0, value->whole[dim]};
    ms_nesting_order(value->placement, l->mesh->count, order);
    for (int at = 0; at < l->mesh->count && order[at] != axis; at++)
        if (ms_splits_dim(value->placement[order[at]], dim))
            extent = share_of(l, value, order[at], extent, l->mesh->axes[order[at]].rank);
    return extent;
}

static int mirror_of(const ms_axis *axis) {
    return axis->size - 1 - axis->rank;
}

/* What rank r gives away in a fold. */
static ms_extent second_half(const ms_lowering *l, const ms_value *value, int axis, int r) {
    ms_extent slice = share_of(l, value, axis, outer_extent(l, value, axis), r);
    return (ms_extent){slice.first + slice.count - slice.count / 2, slice.count / 2};
}

static void shrink(const ms_lowering *l, ms_value *value) {
    int order[MS_MAX_AXES] = {0};
    ms_nesting_order(value->placement, l->mesh->count, order);
    for (int at = 0; at < l->mesh->count; at++) {
        int axis = order[at], rank = l->mesh->axes[axis].rank;
        ms_placement p = value->placement[axis];
        if (p.kind != MS_SPLIT)
            continue;
        ms_extent extent = share_of(l, value, axis, outer_extent(l, value, axis), rank);
        value->offset[p.dim] = extent.first;
        value->desc.dims[p.dim] = extent.count;
        if (p.folded) {
            ms_extent taken = second_half(l, value, axis, mirror_of(&l->mesh->axes[axis]));
            value->desc.dims[p.dim] += taken.count - second_half(l, value, axis, rank).count;
            value->folded_count = taken.count;
            value->folded_offset = taken.first;
        }
    }
    ms_placement time = ms_in_time(l, value);
    if (time.kind == MS_SPLIT && value->producer && value->producer->phase == MS_EACH_MICROBATCH &&
        value->carry != MS_CARRY_ROWS) {
        value->batch_dim = time.dim;
        value->batch_unit = value->whole[time.dim] / time.parts;
        value->desc.dims[time.dim] = value->batch_unit * l->out->micro_rows;
    }
}

/* Exchanged rows lie along the last of their leading dimensions, with room for those of all the axis's ranks. */
static void bound(const ms_lowering *l, ms_value *value) {
    ms_placement batch = value->placement[value->tally->axis];
    int64_t rows = value->tally->ranks * l->most_rows;
    rows = rows < l->batch_rows ? rows : l->batch_rows;
    value->batch_dim = value->desc.ndim - 2;
    if (value->desc.dims[value->batch_dim] > value->tally->most_choices)
        value->desc.dims[value->batch_dim] = value->tally->most_choices;
    for (int d = 0; d <= value->batch_dim; d++) {
        rows *= d == batch.dim ? value->whole[d] / batch.parts : value->desc.dims[d];
        value->desc.dims[d] = 1;
        value->offset[d] = 0;
    }
    value->desc.dims[value->batch_dim] = rows;
}

/* An attribute that lists each rank's extent along the split. */
static ms_attr sizes(ms_lowering *l, const char *name, const ms_value *value, int axis) {
    int size = l->mesh->axes[axis].size;
    ms_extent outer = outer_extent(l, value, axis);
    int64_t *counts = MS_BUILD_NEW(&l->b, int64_t, size);
    for (int r = 0; counts && r < size; r++)
        counts[r] = share_of(l, value, axis, outer, r).count;
    return (ms_attr)MS_INTS(name, counts, size);
}

/* The same for a fold or its undoing, where a rank has a piece for itself and then one for its mirror. */
static ms_attr halves(ms_lowering *l, const char *name, const ms_value *value, int axis) {
    const ms_axis *over = &l->mesh->axes[axis];
    ms_placement p = value->placement[axis];
    int64_t *counts = MS_BUILD_NEW(&l->b, int64_t, over->size);
    if (counts) {
        int64_t swapped = second_half(l, value, axis, p.folded ? mirror_of(over) : over->rank).count;
        counts[over->rank] = value->desc.dims[p.dim] - swapped;
        counts[mirror_of(over)] += swapped;
    }
    return (ms_attr)MS_INTS(name, counts, over->size);
}

static void carry_out(ms_lowering *l, ms_op *op) {
    static const char *const reductions[] = {
        [MS_COMBINE_SUM] = "sum", [MS_COMBINE_MAX] = "max", [MS_COMBINE_MIN] = "min"};
    int axis = ms_converted_axis(op);
    const ms_axis *over = &l->mesh->axes[axis];
    const ms_value *x = op->in[0], *out = op->out[0];
    ms_placement from = ms_converted_from(l, x, axis), to = out->placement[axis];
    ms_attr ring = MS_INT("ring_id", over->ring_id);
    if (from.kind == MS_REPLICATED && to.kind == MS_SPLIT)
        ms_change_op(&l->b, op, "take", NULL);
    else if (from.kind == MS_REPLICATED)
        ms_change_op(&l->b, op, "keep_first",
                     MS_ATTRS(MS_INT("rank", over->rank), MS_INT("microbatch", ms_runs_in_time(l, axis))));
    else if (to.kind == MS_PARTIAL)
        ms_change_op(&l->b, op, "put", MS_ATTRS(MS_INT("clear", true)));
    else if (ms_runs_in_time(l, axis))
        return; /* the microbatches have been collected, so it stays a view */
    else if (from.kind == MS_PARTIAL && to.kind == MS_REPLICATED)
        ms_change_op(&l->b, op, "all_reduce", MS_ATTRS(ring, MS_STRING("reduce_type", reductions[from.combine])));
    else if (from.kind == MS_PARTIAL)
        ms_change_op(&l->b, op, "reduce_scatter", MS_ATTRS(ring, MS_INT("axis", to.dim), sizes(l, "sizes", out, axis)));
    else if (to.kind == MS_REPLICATED)
        ms_change_op(&l->b, op, "all_gather", MS_ATTRS(ring, MS_INT("axis", from.dim), sizes(l, "sizes", x, axis)));
    else if (from.folded != to.folded)
        ms_change_op(&l->b, op, "all_to_all",
                     MS_ATTRS(ring, MS_INT("split_axis", from.dim), halves(l, "split_sizes", x, axis),
                              MS_INT("concat_axis", to.dim), halves(l, "concat_sizes", out, axis),
                              MS_INT("descending", mirror_of(over) < over->rank)));
    else if (from.dim == to.dim)
        ms_exchange_blocks(l, op);
    else
        ms_change_op(&l->b, op, "all_to_all",
                     MS_ATTRS(ring, MS_INT("split_axis", to.dim), sizes(l, "split_sizes", out, axis),
                              MS_INT("concat_axis", from.dim), sizes(l, "concat_sizes", x, axis)));
}

void ms_pass_localize(ms_lowering *l) {
    const ms_program *p = l->b.program;
    for (int i = 0; i < p->n_values; i++) {
        ms_value *value = p->values[i];
        shrink(l, value);
        if (value->tally && value->placement[value->tally->axis].by_rows)
            bound(l, value);
    }
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        if (ms_op_is(ops.at[at], "place"))
            carry_out(l, ops.at[at]);
        else if (ms_op_is(ops.at[at], "halo"))
            ms_exchange_blocks(l, ops.at[at]);
        ms_push_op(&l->b, ops.at[at]);
    }
}
