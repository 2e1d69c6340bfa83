/* Applies an op's placement rule on one axis: what its inputs must be, and what its outputs then are. */
#include "vm/passes/placing.h"

static const ms_placement partial_sum = {.kind = MS_PARTIAL};

ms_placement ms_split_on(const ms_lowering *l, ms_axis axis, int dim, int64_t parts) {
    if (!ms_axis_active(l, axis) || parts == 0)
        return (ms_placement){0};
    /* An even split has the largest units, which survive the most reshapes. Rows stay rows, for the microbatches. */
    if (axis == MS_TP && parts % l->layout->size[axis] == 0)
        parts = l->layout->size[axis];
    return (ms_placement){.kind = MS_SPLIT, .dim = dim, .parts = parts};
}

/* The dimension with this label, or -1. */
static int labelled(const ms_value *value, const ms_labels labels, int label) {
    for (int d = 0; value && d < value->desc.ndim; d++)
        if (labels[d] == label)
            return d;
    return -1;
}

static bool divides(ms_value *const *values, ms_labels *labels, int count, int label, int64_t parts) {
    for (int i = 0; i < count; i++) {
        int d = labelled(values[i], labels[i], label);
        if (d >= 0 && values[i]->desc.dims[d] % parts != 0)
            return false;
    }
    return true;
}

bool ms_label_fits(const ms_rule *rule, int label, int64_t parts) {
    const ms_op *op = rule->op;
    return label && rule->grain[label] % parts == 0 && divides(op->in, rule->in, op->n_in, label, parts) &&
           divides(op->out, rule->out, op->n_out, label, parts);
}

void ms_split_label(const ms_rule *rule, int label, int64_t parts, ms_placement *want, ms_placement *made) {
    const ms_op *op = rule->op;
    for (int i = 0; i < op->n_in; i++) {
        int d = labelled(op->in[i], rule->in[i], label);
        want[i] = d < 0 ? (ms_placement){0} : (ms_placement){.kind = MS_SPLIT, .dim = d, .parts = parts};
    }
    for (int i = 0; i < op->n_out; i++) {
        int d = labelled(op->out[i], rule->out[i], label);
        made[i] = d < 0 ? (ms_placement){.kind = MS_PARTIAL, .combine = i < MS_MAX_SLOTS ? rule->combine[i] : 0}
                        : (ms_placement){.kind = MS_SPLIT, .dim = d, .parts = parts};
    }
}

/* Whether splitting this label puts a gradient straight into its value's placement. */
static bool suits_gradient(const ms_rule *rule, ms_axis axis, int label) {
    const ms_value *like = rule->op->n_out ? rule->op->out[0]->like : NULL;
    const ms_placed *placed = like ? like->note : NULL;
    like = placed && placed->now ? placed->now : like;
    return like && like->placement[axis].kind == MS_SPLIT && rule->out[0][like->placement[axis].dim] == label;
}

/* The input whose split the op follows, or -1. When inputs conflict the activation moves, never the parameter. */
static int leading_input(ms_choice *c, ms_axis axis) {
    const ms_rule *rule = &c->rule;
    int best = -1, best_claim = 0;
    for (int i = 0; i < rule->op->n_in; i++) {
        if (rule->have[i].kind != MS_SPLIT)
            continue;
        int label = (uint8_t)rule->in[i][rule->have[i].dim];
        if (!ms_label_fits(rule, label, rule->have[i].parts)) {
            c->gathers = true;
            continue;
        }
        int claim = 1 + suits_gradient(rule, axis, label) + 2 * !(rule->op->in[i]->from & MS_FROM_BATCH);
        if (claim > best_claim) {
            best = i;
            best_claim = claim;
        }
    }
    return best;
}

/* Whether the op would round terms to 16 bits that are to be summed in fp32, or may make NaN of them. */
static bool spoils_terms(const ms_rule *rule, ms_axis axis, int input) {
    const ms_value *x = rule->op->in[input];
    if (ms_in_mask(rule->singular, input))
        return true;
    return ms_is_16_bit(x->desc.dtype) ? ms_has_wide_terms(x, axis) : ms_is_16_bit(rule->op->out[0]->desc.dtype);
}

/* Lets partial sums through an op that is linear in the inputs in `mask`. A split input can count as a partial sum, by
 * padding with zeros; that is worth it only to avoid a gather that microbatches make impossible. */
static bool pass_sums(ms_choice *c, ms_axis axis, uint32_t mask, bool pad, bool exact) {
    const ms_op *op = c->rule.op;
    bool any = false, spoiled = false;
    for (int i = 0; i < op->n_in; i++) {
        ms_placement have = c->rule.have[i];
        bool sums = ms_same_placement(have, partial_sum) || (pad && have.kind == MS_SPLIT);
        if (have.kind != MS_REPLICATED && !(sums && ms_in_mask(mask, i)))
            return false;
        if (axis == MS_DP && op->in[i] && (op->in[i]->from & MS_FROM_ALL_MICROBATCHES))
            return false;
        any |= sums;
        spoiled |= sums && exact && spoils_terms(&c->rule, axis, i);
    }
    c->declined |= spoiled;
    if (spoiled)
        return false;
    for (int i = 0; any && i < op->n_in; i++)
        c->want[i] = ms_in_mask(mask, i) ? partial_sum : (ms_placement){0};
    for (int i = 0; any && i < op->n_out; i++)
        c->made[i] = partial_sum;
    return any;
}

static bool pass_any_sums(ms_choice *c, ms_axis axis, bool pad, bool exact) {
    if (c->rule.additive && pass_sums(c, axis, c->rule.additive, pad, exact))
        return true;
    for (int i = 0; i < c->rule.op->n_in && i < 31; i++)
        if (ms_in_mask(c->rule.linear, i) && pass_sums(c, axis, MS_BIT(i), pad, exact))
            return true;
    return false;
}

bool ms_choose(ms_lowering *l, const ms_op *op, ms_axis axis, bool exact, ms_choice *c) {
    ms_placement *placements = MS_BUILD_NEW(&l->b, ms_placement, 2 * op->n_in + op->n_out);
    ms_labels *labels = MS_BUILD_NEW(&l->b, ms_labels, op->n_in + op->n_out);
    if (!placements || !labels)
        return false;
    ms_placement *have = placements + op->n_in + op->n_out;
    *c = (ms_choice){.rule = {.op = op, .have = have, .in = labels, .out = labels + op->n_in},
                     .want = placements,
                     .made = placements + op->n_in};
    if (!ms_axis_active(l, axis))
        return true;
    bool any_partial = false;
    for (int i = 0; i < op->n_in; i++) {
        have[i] = op->in[i] ? op->in[i]->placement[axis] : (ms_placement){0};
        any_partial |= have[i].kind == MS_PARTIAL;
    }
    if (op->def->place)
        op->def->place(&c->rule);

    int leader = leading_input(c, axis);
    bool pad = axis == MS_DP && l->microbatched && (op->source.role & MS_BACKWARD) && (any_partial || c->gathers);
    if ((leader < 0 || pad) && pass_any_sums(c, axis, pad, exact))
        c->gathers = false;
    else if (leader >= 0)
        ms_split_label(&c->rule, (uint8_t)c->rule.in[leader][have[leader].dim], have[leader].parts, c->want, c->made);
    return true;
}
