/* Applies an op's placement rule on one axis: what its inputs must be, and what its outputs then are. */
#include "vm/passes/placing.h"

static const ms_placement partial_sum = {.kind = MS_PARTIAL};

static int64_t least_multiple(int64_t a, int64_t b) {
    int64_t divisor = a;
    for (int64_t rest = b; rest != 0;) {
        int64_t next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    return a / divisor * b;
}

void ms_add_split(const ms_lowering *l, const ms_desc *desc, ms_placement placements[MS_MAX_AXES], int axis,
                  ms_placement split) {
    placements[axis] = (ms_placement){0};
    if (!ms_axis_active(l, axis) || split.parts == 0)
        return;
    placements[axis] = split;
    int dim = split.dim, order[MS_MAX_AXES] = {0};
    int64_t outer = 1, ranks = 1;
    for (int a = 0; a < l->mesh->count; a++)
        if (a != axis && ms_split_alike(placements[a], split) && (split.folded || placements[a].folded))
            placements[a] = (ms_placement){0};
    ms_nesting_order(placements, l->mesh->count, order);
    for (int at = 0; at < l->mesh->count; at++) {
        int a = order[at];
        ms_placement *p = &placements[a];
        if (!ms_splits_dim(*p, dim) || p->by_rows)
            continue;
        bool is_even = outer == ranks;
        ranks *= l->mesh->axes[a].size;
        p->parts = least_multiple(outer, p->parts);
        if (p->parts < ranks && desc->dims[dim] % least_multiple(p->parts, ranks) == 0 && outer > 1)
            p->parts = least_multiple(p->parts, ranks); /* or some ranks would get nothing */
        if (is_even && p->parts % ranks == 0)           /* the largest units survive the most reshapes */
            p->parts = ranks;
        outer = p->parts;
    }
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

void ms_split_label(const ms_rule *rule, int label, ms_placement like, ms_placement *want, ms_placement *made) {
    const ms_op *op = rule->op;
    for (int i = 0; i < op->n_in; i++) {
        int d = labelled(op->in[i], rule->in[i], label);
        like.dim = d;
        want[i] = d < 0 ? (ms_placement){0} : like;
    }
    for (int i = 0; i < op->n_out; i++) {
        int d = labelled(op->out[i], rule->out[i], label);
        like.dim = d;
        made[i] = d < 0 ? (ms_placement){.kind = MS_PARTIAL, .combine = i < MS_MAX_SLOTS ? rule->combine[i] : 0} : like;
    }
}

/* Whether splitting this label puts a gradient straight into its value's placement. */
static bool suits_gradient(const ms_lowering *l, const ms_rule *rule, int axis, int label) {
    const ms_value *like = rule->op->n_out ? ms_placed_form(l, rule->op->out[0]->like) : NULL;
    return like && like->placement[axis].kind == MS_SPLIT && rule->out[0][like->placement[axis].dim] == label;
}

/* The input whose split the op follows, or -1. When inputs conflict the activation moves rather than the parameter,
 * but the batch's rows stay. */
static int leading_input(const ms_lowering *l, ms_choice *c, int axis) {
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
        int claim = 1 + suits_gradient(l, rule, axis, label) + 2 * !(rule->op->in[i]->from & MS_FROM_BATCH);
        claim += 4 * rule->have[i].by_rows;
        if (claim > best_claim) {
            best = i;
            best_claim = claim;
        }
    }
    return best;
}

/* For a rule that `moves`: splits the input's largest free dimension instead, which costs an all-to-all. */
static void move_split(const ms_lowering *l, ms_choice *c, int axis) {
    const ms_value *x = c->rule.op->in[0];
    ms_placement have = c->rule.have[0];
    unsigned taken = 0;
    for (int other = 0; other < l->mesh->count; other++)
        if (other != axis && x->placement[other].kind == MS_SPLIT)
            taken |= MS_BIT(x->placement[other].dim);
    int best = -1;
    for (int d = 0; d < x->desc.ndim; d++)
        if (!(taken & MS_BIT(d)) && x->desc.dims[d] > 1 && ms_label_fits(&c->rule, c->rule.in[0][d], x->desc.dims[d]) &&
            (best < 0 || x->desc.dims[d] >= x->desc.dims[best]))
            best = d;
    if (best < 0 || ms_splits_rows(l, axis) || (taken & MS_BIT(have.dim)))
        return;
    ms_placement moved[MS_MAX_AXES] = {0};
    ms_add_split(l, &x->desc, moved, axis, (ms_placement){.kind = MS_SPLIT, .dim = best, .parts = x->desc.dims[best]});
    ms_split_label(&c->rule, c->rule.in[0][best], moved[axis], c->want, c->made);
    c->gathers = false;
}

/* Whether the op would round terms to 16 bits that are to be summed in fp32, or may make NaN of them. */
static bool loses_accuracy(const ms_lowering *l, const ms_rule *rule, int axis, int input) {
    const ms_value *x = rule->op->in[input];
    if (ms_in_mask(rule->singular, input))
        return true;
    return ms_is_16_bit(x->desc.dtype) ? ms_has_wide_terms(l, x, axis) : ms_is_16_bit(rule->op->out[0]->desc.dtype);
}

/* Lets partial sums through an op that is linear in the inputs in `mask`. A split input can count as a partial sum, by
 * padding with zeros; that is worth it only to avoid a gather that microbatches make impossible. */
static bool pass_sums(const ms_lowering *l, ms_choice *c, int axis, uint32_t mask, bool pad, bool exact) {
    const ms_op *op = c->rule.op;
    bool any = false, inexact = false;
    for (int i = 0; i < op->n_in; i++) {
        ms_placement have = c->rule.have[i];
        bool sums = ms_same_placement(have, partial_sum) || (pad && have.kind == MS_SPLIT);
        if (have.kind != MS_REPLICATED && !(sums && ms_in_mask(mask, i)))
            return false;
        if (ms_splits_rows(l, axis) && op->in[i] && (op->in[i]->from & MS_FROM_ALL_MICROBATCHES))
            return false;
        any |= sums;
        inexact |= sums && exact && loses_accuracy(l, &c->rule, axis, i);
    }
    c->declined |= inexact;
    if (inexact)
        return false;
    for (int i = 0; any && i < op->n_in; i++)
        c->want[i] = ms_in_mask(mask, i) ? partial_sum : (ms_placement){0};
    for (int i = 0; any && i < op->n_out; i++)
        c->made[i] = partial_sum;
    return any;
}

static bool pass_any_sums(const ms_lowering *l, ms_choice *c, int axis, bool pad, bool exact) {
    if (c->rule.additive && pass_sums(l, c, axis, c->rule.additive, pad, exact))
        return true;
    for (int i = 0; i < c->rule.op->n_in && i < 31; i++)
        if (ms_in_mask(c->rule.linear, i) && pass_sums(l, c, axis, MS_BIT(i), pad, exact))
            return true;
    return false;
}

bool ms_choose(ms_lowering *l, const ms_op *op, int axis, bool exact, ms_choice *c) {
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
    for (int i = 0; i < op->n_in; i++)
        have[i].folded &= c->rule.takes_folds;

    int leader = leading_input(l, c, axis);
    bool pad =
        ms_splits_rows(l, axis) && l->microbatched && (op->source.role & MS_BACKWARD) && (any_partial || c->gathers);
    if ((leader < 0 || pad) && pass_any_sums(l, c, axis, pad, exact))
        c->gathers = false;
    else if (leader >= 0)
        ms_split_label(&c->rule, (uint8_t)c->rule.in[leader][have[leader].dim], have[leader], c->want, c->made);
    else if (c->gathers && c->rule.moves)
        move_split(l, c, axis);
    if (op->def->routing)
        ms_leave_experts(l, op, axis, c);
    return true;
}
