/* Moves a value to another placement. Each conversion is made once, and shared by its readers. */
#include "vm/passes/placing.h"

#include <float.h>
#include <string.h>

enum { DEEPEST_NARROWING = 200 }; /* bounds the recursion */

ms_placed *ms_placed_of(ms_lowering *l, ms_value *value) {
    if (l->b.status != MS_OK)
        return NULL;
    if (!value->note)
        value->note = MS_BUILD_NEW(&l->b, ms_placed, 1);
    return value->note;
}

static ms_value *origin_of(ms_value *value) {
    const ms_placed *placed = value->note;
    return placed && placed->origin ? placed->origin : value;
}

ms_value *ms_find_conversion(ms_value *value, const ms_placement want[MS_AXES]) {
    for (ms_value *v = origin_of(value); v; v = v->note ? ((ms_placed *)v->note)->sibling : NULL)
        if (ms_same_placement(v->placement[MS_TP], want[MS_TP]) && ms_same_placement(v->placement[MS_DP], want[MS_DP]))
            return v;
    return NULL;
}

void ms_check_placement(ms_lowering *l, const ms_value *value) {
    const ms_placement *p = value->placement;
    if (ms_splits_clash(p[MS_TP], p[MS_DP]))
        ms_builder_fail(&l->b, MS_ELAYOUT,
                        "axis %d of shape %s is the batch, so it cannot be split over tp too; split another axis",
                        p[MS_TP].dim + 1, ms_shape_str(&value->desc).text);
}

/* An op can make a slice of its result alone if the inputs along that label can be made so too, as random numbers can.
 * No rank then computes the whole batch, or a whole table, only to throw most of it away. */
static bool label_narrows(const ms_rule *rule, ms_axis axis, int label, int *depth) {
    for (int i = 0; i < rule->op->n_in; i++) {
        const ms_value *in = rule->op->in[i];
        const ms_placed *placed = in ? in->note : NULL;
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
        for (int axis = 0; axis < MS_AXES; axis++) {
            ms_rule rule = choices[axis].rule;
            rule.op = op;
            for (int d = 0; d < out->desc.ndim && out->placement[axis].kind == MS_REPLICATED; d++)
                if (label_narrows(&rule, (ms_axis)axis, (uint8_t)rule.out[i][d], &placed->depth))
                    placed->narrows[axis] |= MS_BIT(d);
        }
    }
}

static ms_value *convert_axis(ms_lowering *l, ms_value *value, ms_axis axis, ms_placement to);

/* Repeats the producer of a replicated value so that it makes only the slice; NULL if it cannot. */
static ms_value *narrow(ms_lowering *l, ms_value *value, ms_axis axis, ms_placement to) {
    const ms_placed *placed = value->note;
    if (!placed || !(placed->narrows[axis] & MS_BIT(to.dim)))
        return NULL;
    const ms_op *op = value->producer;
    const ms_rule *rule = &placed->choices[axis].rule;
    int index = 0;
    while (op->out[index] != value)
        index++;
    int label = (uint8_t)rule->out[index][to.dim];
    ms_placement *want = MS_BUILD_NEW(&l->b, ms_placement, op->n_in + op->n_out);
    ms_op *copy = want && ms_label_fits(rule, label, to.parts) ? ms_duplicate_op(&l->b, op) : NULL;
    if (!copy)
        return NULL;
    ms_split_label(rule, label, to.parts, want, want + op->n_in);
    for (int i = 0; i < op->n_in; i++)
        copy->in[i] = convert_axis(l, op->in[i], axis, want[i]);
    for (int i = 0; i < op->n_out; i++)
        copy->out[i]->placement[axis] = want[op->n_in + i];
    ms_push_op(&l->b, copy);
    ms_note_producer(l, copy, placed->choices);
    return l->b.status == MS_OK ? copy->out[index] : NULL;
}

/* An op that each rank applies to what it holds, whose result is declared to have placement `as`. */
static ms_value *local(ms_lowering *l, const char *type, ms_value *const *in, int n_in, const ms_attr *attrs,
                       ms_axis axis, ms_placement as) {
    ms_value *out = l->b.status == MS_OK ? ms_emit_as(&l->b, type, in, n_in, attrs, in[0]) : NULL;
    if (out)
        out->placement[axis] = as;
    return out;
}

/* top + log(sum(exp(x - top))), with top the largest x: two all-reduces. */
static ms_value *join_logsumexp(ms_lowering *l, ms_value *x, ms_axis axis) {
    const ms_placement whole = {0}, sum = {.kind = MS_PARTIAL}, max = {.kind = MS_PARTIAL, .combine = MS_COMBINE_MAX};
    ms_value *top = local(l, "clamp", MS_IN(x), MS_ATTRS(MS_FLOAT("min", -FLT_MAX)), axis, max);
    top = convert_axis(l, top, axis, whole);
    ms_value *shifted = local(l, "sub", MS_IN(x, top), NULL, axis, sum);
    ms_value *total = convert_axis(l, local(l, "exp", MS_IN(shifted), NULL, axis, sum), axis, whole);
    ms_value *logarithm = local(l, "log", MS_IN(total), NULL, axis, whole);
    return local(l, "add", MS_IN(logarithm, top), NULL, axis, whole);
}

/* Whether one collective or copy does it. The rest go by way of replicated. */
static bool is_direct(const ms_lowering *l, ms_axis axis, ms_placement from, ms_placement to) {
    if (from.kind == MS_REPLICATED || to.kind == MS_REPLICATED || (from.kind == MS_SPLIT && to.kind == MS_PARTIAL))
        return true;
    if (to.kind == MS_PARTIAL || (axis == MS_DP && l->microbatched))
        return false;
    return from.kind == MS_SPLIT ? from.dim != to.dim : from.combine == MS_COMBINE_SUM;
}

static ms_value *make_conversion(ms_lowering *l, ms_value *value, ms_axis axis, ms_placement to) {
    ms_placement from = value->placement[axis];
    if (from.combine == MS_COMBINE_LOGSUMEXP)
        return join_logsumexp(l, value, axis);
    ms_value *out = from.kind == MS_REPLICATED && to.kind == MS_SPLIT ? narrow(l, value, axis, to) : NULL;
    out = out ? out : local(l, "place", MS_IN(value), NULL, axis, to);
    if (out && axis == MS_DP && l->microbatched && to.kind == MS_REPLICATED && (value->from & MS_FROM_PARAMETER))
        out->from |= MS_FROM_ALL_MICROBATCHES;
    return out;
}

static ms_value *convert_axis(ms_lowering *l, ms_value *value, ms_axis axis, ms_placement to) {
    if (!value || l->b.status != MS_OK)
        return NULL;
    ms_placement want[MS_AXES];
    memcpy(want, value->placement, sizeof want);
    want[axis] = to;
    if (ms_same_placement(value->placement[axis], to))
        return value;
    ms_value *out = ms_find_conversion(value, want);
    if (out)
        return out;
    if (!is_direct(l, axis, value->placement[axis], to))
        return convert_axis(l, convert_axis(l, value, axis, (ms_placement){0}), axis, to);

    out = make_conversion(l, value, axis, to);
    ms_placed *placed = out ? ms_placed_of(l, out) : NULL, *first = ms_placed_of(l, origin_of(value));
    if (!placed || !first)
        return NULL;
    placed->origin = origin_of(value);
    placed->sibling = first->sibling;
    first->sibling = out;
    ms_check_placement(l, out);
    return out;
}

ms_value *ms_convert(ms_lowering *l, ms_value *value, const ms_placement want[MS_AXES]) {
    /* tp's collectives run on the smaller side: after rows are taken or summed, and before they are gathered. */
    const ms_placement *have = value->placement;
    bool gathers_rows = have[MS_DP].kind == MS_SPLIT && !ms_splits_clash(want[MS_TP], have[MS_DP]);
    bool clashes = ms_splits_clash(have[MS_TP], want[MS_DP]);
    ms_axis first = clashes || gathers_rows ? MS_TP : MS_DP, second = first == MS_TP ? MS_DP : MS_TP;
    return convert_axis(l, convert_axis(l, value, first, want[first]), second, want[second]);
}
