/* Moves a value to another placement. Each conversion is made once, and shared by its readers. */
#include "vm/passes/placing.h"

#include <float.h>
#include <string.h>

enum { DEEPEST_NARROWING = 200 }; /* bounds the recursion */

ms_placed *ms_placed_of(ms_lowering *l, const ms_value *value) {
    ms_placing *table = l->placing;
    while (l->b.status == MS_OK && table->count <= value->id)
        if (!MS_PUSH(&l->b.program->pool, table->at, table->count, NULL))
            ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
    if (l->b.status != MS_OK)
        return NULL;
    if (!table->at[value->id])
        table->at[value->id] = MS_BUILD_NEW(&l->b, ms_placed, 1);
    return table->at[value->id];
}

static ms_value *origin_of(const ms_lowering *l, ms_value *value) {
    const ms_placed *placed = ms_find_placed(l, value);
    return placed && placed->origin ? placed->origin : value;
}

static bool is_placed_as(const ms_value *value, const ms_placement want[MS_MAX_AXES]) {
    for (int axis = 0; axis < MS_MAX_AXES; axis++)
        if (!ms_same_placement(value->placement[axis], want[axis]))
            return false;
    return true;
}

ms_value *ms_find_conversion(const ms_lowering *l, ms_value *value, const ms_placement want[MS_MAX_AXES]) {
    for (ms_value *v = origin_of(l, value); v; v = ms_find_placed(l, v) ? ms_find_placed(l, v)->sibling : NULL)
        if (is_placed_as(v, want))
            return v;
    return NULL;
}

void ms_check_placement(ms_lowering *l, const ms_value *value) {
    const ms_placement *p = value->placement;
    for (int inner = 0; inner < l->mesh->count; inner++)
        for (int outer = 0; outer < inner; outer++)
            if (!ms_can_nest(p[outer], p[inner]))
                ms_builder_fail(
                    &l->b, MS_ELAYOUT,
                    "axis %d of shape %s is the batch, so it cannot be split over %s too; split another axis",
                    p[outer].dim + 1, ms_shape_str(&value->desc).text, l->mesh->axes[outer].name);
}

/* An op can make a slice of its result alone if the inputs along that label can be made so too, as random numbers can.
 * No rank then computes the whole batch, or a whole table, only to throw most of it away. */
static bool label_narrows(const ms_lowering *l, const ms_rule *rule, int axis, int label, int *depth) {
    for (int i = 0; i < rule->op->n_in; i++) {
        const ms_value *in = rule->op->in[i];
        const ms_placed *placed = ms_find_placed(l, in);
        for (int d = 0; in && d < in->desc.ndim; d++) {
            if (rule->in[i][d] != label)
                continue;
            if (!placed || !(placed->narrows[axis] & MS_BIT(d)) || placed->depth >= DEEPEST_NARROWING)
                return false;
            *depth = placed->depth + 1 > *depth ? placed->depth + 1 : *depth;
        }
    }
    return label != 0;
}

void ms_note_producer(ms_lowering *l, const ms_op *op, const ms_choice *choices) {
    for (int i = 0; i < op->n_out; i++) {
        ms_value *out = op->out[i];
        ms_placed *placed = ms_placed_of(l, out);
        if (!placed)
            return;
        placed->choices = choices;
        for (int axis = 0; axis < l->mesh->count; axis++) {
            ms_rule rule = choices[axis].rule;
            rule.op = op;
            for (int d = 0; d < out->desc.ndim && out->placement[axis].kind == MS_REPLICATED; d++)
                if (label_narrows(l, &rule, axis, (uint8_t)rule.out[i][d], &placed->depth))
                    placed->narrows[axis] |= MS_BIT(d);
        }
    }
}

static ms_value *convert_axis(ms_lowering *l, ms_value *value, int axis, ms_placement to);

/* Repeats the producer of a replicated value so that it makes only the slice; NULL if it cannot. */
static ms_value *narrow(ms_lowering *l, ms_value *value, int axis, ms_placement to) {
    const ms_placed *placed = ms_find_placed(l, value);
    if (!placed || !(placed->narrows[axis] & MS_BIT(to.dim)))
        return NULL;
    const ms_op *op = value->producer;
    const ms_rule *rule = &placed->choices[axis].rule;
    int index = ms_output_index(value);
    int label = (uint8_t)rule->out[index][to.dim];
    ms_placement *want = MS_BUILD_NEW(&l->b, ms_placement, op->n_in + op->n_out);
    ms_op *copy = want && ms_label_fits(rule, label, to.parts) ? ms_duplicate_op(&l->b, op) : NULL;
    if (!copy)
        return NULL;
    ms_split_label(rule, label, to, want, want + op->n_in);
    for (int i = 0; i < op->n_in; i++)
        copy->in[i] = convert_axis(l, op->in[i], axis, want[i]);
    for (int i = 0; i < op->n_out; i++)
        copy->out[i]->placement[axis] = want[op->n_in + i];
    ms_push_op(&l->b, copy);
    ms_note_producer(l, copy, placed->choices);
    return l->b.status == MS_OK ? copy->out[index] : NULL;
}

/* An op that each rank applies to what it holds, whose result is declared to have placement `as`. */
static ms_value *local(ms_lowering *l, const char *type, ms_value *const *in, int n_in, const ms_attr *attrs, int axis,
                       ms_placement as) {
    ms_value *out = l->b.status == MS_OK ? ms_emit_as(&l->b, type, in, n_in, attrs, in[0]) : NULL;
    if (out)
        out->placement[axis] = as;
    return out;
}

/* top + log(sum(exp(x - top))), with top the largest x: two all-reduces. */
static ms_value *join_logsumexp(ms_lowering *l, ms_value *x, int axis) {
    const ms_placement whole = {0}, sum = {.kind = MS_PARTIAL}, max = {.kind = MS_PARTIAL, .combine = MS_COMBINE_MAX};
    ms_value *top = local(l, "clamp", MS_IN(x), MS_ATTRS(MS_FLOAT("min", -FLT_MAX)), axis, max);
    top = convert_axis(l, top, axis, whole);
    ms_value *shifted = local(l, "sub", MS_IN(x, top), NULL, axis, sum);
    ms_value *total = convert_axis(l, local(l, "exp", MS_IN(shifted), NULL, axis, sum), axis, whole);
    ms_value *logarithm = local(l, "log", MS_IN(total), NULL, axis, whole);
    return local(l, "add", MS_IN(logarithm, top), NULL, axis, whole);
}

static ms_placement unfolded(ms_placement p) {
    p.folded = false;
    return p;
}

static bool differ_by_a_fold(ms_placement a, ms_placement b) {
    return ms_same_placement(unfolded(a), unfolded(b));
}

/* Whether one collective or copy does it, apart from folding. The rest go by way of replicated. */
static bool is_direct(const ms_lowering *l, int axis, ms_placement from, ms_placement to) {
    if (differ_by_a_fold(from, to))
        return true;
    if (from.kind == MS_REPLICATED || to.kind == MS_REPLICATED || (from.kind == MS_SPLIT && to.kind == MS_PARTIAL))
        return true;
    if (to.kind == MS_PARTIAL || (l->microbatched && (from.by_rows || to.by_rows)))
        return false;
    if (ms_split_alike(from, to)) /* the edges of the blocks move */
        return !ms_splits_rows(l, axis) && from.outermost == to.outermost && !from.folded && !to.folded;
    return from.kind == MS_SPLIT || from.combine == MS_COMBINE_SUM;
}

static ms_value *make_conversion(ms_lowering *l, ms_value *value, int axis, ms_placement to) {
    ms_placement from = ms_converted_from(l, value, axis);
    if (from.combine == MS_COMBINE_LOGSUMEXP)
        return join_logsumexp(l, value, axis);
    ms_value *out = from.kind == MS_REPLICATED && to.kind == MS_SPLIT ? narrow(l, value, axis, to) : NULL;
    out = out ? out : local(l, "place", MS_IN(value), NULL, axis, to);
    if (out && ms_runs_in_time(l, axis) && to.kind == MS_REPLICATED && (value->from & MS_FROM_PARAMETER))
        out->from |= MS_FROM_ALL_MICROBATCHES;
    return out;
}

/* Whether `other` has to give its dimension up before `axis` takes or leaves `split`: it splits what that leaves, or
 * the two cannot nest. */
static bool must_yield(const ms_value *value, int other, int axis, ms_placement split) {
    ms_placement p = value->placement[other];
    if (other == axis || !ms_split_alike(p, split))
        return false;
    bool is_inside = p.outermost == split.outermost ? other > axis : split.outermost;
    return is_inside || (p.by_rows == split.by_rows && !(other < axis ? ms_can_nest(p, split) : ms_can_nest(split, p)));
}

static ms_value *unnest(ms_lowering *l, ms_value *value, int axis, ms_placement to) {
    for (int other = l->mesh->count - 1; value && other >= 0; other--)
        if (must_yield(value, other, axis, value->placement[axis]) || must_yield(value, other, axis, to))
            value = convert_axis(l, value, other, (ms_placement){0});
    return value;
}

static ms_value *convert_axis(ms_lowering *l, ms_value *value, int axis, ms_placement to) {
    if (!value || l->b.status != MS_OK)
        return NULL;
    if (ms_same_placement(value->placement[axis], to))
        return value;
    value = unnest(l, value, axis, to);
    if (!value)
        return NULL;
    ms_placement want[MS_MAX_AXES];
    memcpy(want, value->placement, sizeof want);
    want[axis] = to;
    ms_value *out = ms_find_conversion(l, value, want);
    if (out)
        return out;
    ms_placement from = value->placement[axis];
    if ((from.folded || to.folded) && !differ_by_a_fold(from, to))
        return convert_axis(l, convert_axis(l, value, axis, unfolded(from.folded ? from : to)), axis, to);
    if (!is_direct(l, axis, from, to))
        return convert_axis(l, convert_axis(l, value, axis, (ms_placement){0}), axis, to);

    out = make_conversion(l, value, axis, to);
    ms_placed *placed = out ? ms_placed_of(l, out) : NULL, *first = ms_placed_of(l, origin_of(l, value));
    if (!placed || !first)
        return NULL;
    placed->origin = origin_of(l, value);
    placed->sibling = first->sibling;
    first->sibling = out;
    ms_check_placement(l, out);
    return out;
}

/* Converts the batch's axes, or the model's: first from the inside out what is undone, so that microbatches are summed
 * before ranks are, then from the outside in what is split. */
static ms_value *convert_axes(ms_lowering *l, ms_value *value, const ms_placement want[MS_MAX_AXES], bool of_rows) {
    int order[MS_MAX_AXES] = {0};
    if (value)
        ms_nesting_order(value->placement, l->mesh->count, order);
    for (int at = l->mesh->count - 1; value && at >= 0; at--) {
        int axis = order[at];
        ms_placement from = value->placement[axis];
        if (ms_splits_rows(l, axis) != of_rows || ms_same_placement(from, want[axis]))
            continue;
        if (want[axis].kind != MS_SPLIT)
            value = convert_axis(l, value, axis, want[axis]);
        else if (!is_direct(l, axis, from, want[axis]))
            value = convert_axis(l, value, axis, (ms_placement){0});
    }
    ms_nesting_order(want, l->mesh->count, order);
    for (int again = 0; again < 2; again++) /* an axis that leaves a dimension has those inside it gathered */
        for (int at = 0; at < l->mesh->count; at++)
            if (ms_splits_rows(l, order[at]) == of_rows)
                value = convert_axis(l, value, order[at], want[order[at]]);
    return value;
}

/* The model's collectives run on the smaller side: after rows are taken or summed, and before they are gathered. But
 * one dimension is never split for both at once, unless that is how a variable is stored. */
static bool model_goes_first(const ms_lowering *l, const ms_placement *have, const ms_placement *want) {
    bool has_rows = false, waits_for_rows = false, is_in_the_way = false;
    for (int rows = 0; rows < l->mesh->count; rows++) {
        if (!ms_splits_rows(l, rows))
            continue;
        has_rows |= have[rows].by_rows;
        is_in_the_way |= ms_is_stored_split(l, rows, want[rows]);
        for (int axis = 0; !ms_splits_rows(l, axis); axis++) {
            waits_for_rows |= ms_split_alike(want[axis], have[rows]);
            is_in_the_way |= ms_split_alike(have[axis], want[rows]);
        }
    }
    return is_in_the_way || (has_rows && !waits_for_rows);
}

ms_value *ms_convert(ms_lowering *l, ms_value *value, const ms_placement want[MS_MAX_AXES]) {
    if (!value || is_placed_as(value, want))
        return value;
    bool rows_first = !model_goes_first(l, value->placement, want);
    value = convert_axes(l, convert_axes(l, value, want, rows_first), want, !rows_first);
    return convert_axes(l, value, want, true); /* the model's axes may have made the batch's give a dimension up */
}
