/* Lays out the rows of a mixture of experts. Logically they lie as their choices do. The ops that declare a `routing`
 * want them sorted by expert and, where an axis of the batch splits the experts, on the rank that holds theirs. So a
 * value has up to three forms, each made once and only if something reads it:
 *
 *     logical  <- permute_rows ->  sorted  <- send_rows, return_rows ->  exchanged
 *
 * A light op that treats each row by itself runs on the form that its input has. Any other gets the logical one. */
#include "vm/graph/routing.h"
#include "vm/passes/chunks.h"
#include "vm/passes/placing.h"

#include <string.h>

/* How rows lie. NULL is the logical order. One never leaves its layer, and so not its pipeline stage. */
typedef struct order {
    ms_value *choices;
    int64_t experts;
    int layer;
    ms_phase phase;
    ms_value *index[MS_ROUTE_INDICES]; /* once exchanged, only the offsets */

    /* Once exchanged. */
    const struct order *sorted; /* before that */
    int64_t parts;              /* the units in which the axis splits the experts */
    const ms_tally *tally;
    const ms_attr *attrs; /* of its collectives */

    struct order *next; /* of the same choices */
} order;

typedef struct form {
    const order *order;
    ms_value *value;
    struct form *next;
} form;

typedef struct routed {
    order *orders;    /* that it is the choices of */
    form *forms;      /* those made so far, but for the logical one */
    const form *made; /* the one that its producer makes, unless that is the logical one */
    bool is_restored; /* the logical one has been made from that */
} routed;

typedef struct router {
    ms_lowering *l;
    routed *values; /* by id, for those that existed at the start */
    int n_tallies;
} router;

/* ---- In the placement pass ---- */

static bool splits_experts(ms_placement p) {
    return p.kind == MS_SPLIT && p.dim == 0 && !p.by_rows;
}

void ms_leave_experts(const ms_lowering *l, const ms_op *op, int axis, ms_choice *c) {
    const ms_slot_set weights = op->def->routing->weights;
    if (!c->want[op->n_in - 1].by_rows)
        return;
    for (int i = 0; i < op->n_in; i++)
        if (ms_in_mask(weights.in, i) && splits_experts(c->rule.have[i])) {
            c->want[i] = c->rule.have[i];
            c->gathers = false;
        }
    const ms_value *like = weights.out ? ms_placed_form(l, op->out[0]->like) : NULL;
    if (like && splits_experts(like->placement[axis]))
        c->made[0] = like->placement[axis];
}

/* ---- Orders ---- */

static order *new_order(router *r, order model) {
    order *made = MS_BUILD_NEW(&r->l->b, order, 1), **list = &r->values[model.choices->id].orders;
    if (!made)
        return NULL;
    *made = model;
    made->next = *list;
    return *list = made;
}

static const order *sorted_order(router *r, const ms_op *op) {
    ms_value *choices = ms_choices_of(op);
    const order wanted = {choices, ms_experts_of(op), op->source.layer, .phase = op->phase};
    for (const order *o = r->values[choices->id].orders; o; o = o->next)
        if (!o->sorted && o->experts == wanted.experts && o->layer == wanted.layer && o->phase == wanted.phase)
            return o;
    order *o = new_order(r, wanted);
    const ms_value *first = ms_emit_like(&r->l->b, "route", MS_IN(choices), op);
    if (!o || !first)
        return NULL;
    for (int i = 0; i < MS_ROUTE_INDICES; i++) {
        o->index[i] = ms_output(first, i);
        o->index[i]->from = choices->from;
        if (i != MS_ROUTE_OFFSETS)
            memcpy(o->index[i]->placement, choices->placement, sizeof choices->placement);
    }
    return o;
}

static const ms_attr *exchange_attrs(ms_builder *b, const ms_axis *over, int64_t experts, int64_t parts) {
    int64_t *sizes = MS_BUILD_NEW(b, int64_t, over->size);
    ms_attr *attrs = MS_BUILD_NEW(b, ms_attr, 3);
    if (!sizes || !attrs)
        return NULL;
    for (int member = 0; member < over->size; member++)
        sizes[member] = ms_share((ms_extent){0, experts}, experts / parts, over->size, member).count;
    attrs[0] = (ms_attr)MS_INT("ring_id", over->ring_id);
    attrs[1] = (ms_attr)MS_INTS("sizes", sizes, over->size);
    return attrs;
}

/* Whether no token can choose an expert twice. */
static bool are_distinct(const ms_value *choices) {
    while (ms_op_is(choices->producer, "place"))
        choices = choices->producer->in[0];
    const ms_op *op = choices->producer;
    return op && (op->def->flags & MS_OP_DISTINCT) && choices == op->out[op->n_out - 1] &&
           ms_axis_of(ms_op_attr(op, "axis")->i, &choices->desc) == choices->desc.ndim - 1;
}

static const order *exchanged_order(router *r, const order *sorted, int axis, int64_t parts) {
    ms_builder *b = &r->l->b;
    for (const order *o = r->values[sorted->choices->id].orders; o; o = o->next)
        if (o->sorted == sorted && o->tally->axis == axis && o->parts == parts)
            return o;
    const ms_axis *over = &r->l->mesh->axes[axis];
    const ms_attr *attrs = exchange_attrs(b, over, sorted->experts, parts);
    ms_tally *tally = MS_BUILD_NEW(b, ms_tally, 1);
    ms_value *own = sorted->index[MS_ROUTE_OFFSETS], *offsets = ms_emit_as(b, "count_rows", MS_IN(own), attrs, own);
    order *o = offsets ? new_order(r, *sorted) : NULL;
    if (!o)
        return NULL;
    const ms_value *choices = sorted->choices;
    int64_t k = choices->desc.dims[choices->desc.ndim - 1], held = attrs[1].ints[0]; /* no rank has more */
    int64_t most_choices = are_distinct(choices) && held < k ? held : k;
    *tally = (ms_tally){r->n_tallies++, axis, over->size, sorted->experts, held, most_choices};
    offsets->tally = o->tally = tally;
    o->index[MS_ROUTE_OFFSETS] = offsets;
    o->sorted = sorted;
    o->parts = parts;
    o->attrs = attrs;
    return o;
}

static const ms_value *weights_of(const ms_op *op) {
    const ms_slot_set weights = op->def->routing->weights;
    for (int i = 0; i < op->n_in; i++)
        if (ms_in_mask(weights.in, i))
            return op->in[i];
    return weights.out ? op->out[0] : NULL;
}

/* Placement leaves the experts split only on an axis that also splits the rows. */
static const order *order_for(router *r, const ms_op *op) {
    const order *o = sorted_order(r, op);
    const ms_value *weights = weights_of(op);
    for (int axis = 0; o && weights && axis < r->l->mesh->count; axis++) {
        if (!splits_experts(weights->placement[axis]))
            continue;
        if (o->sorted) {
            ms_builder_fail(&r->l->b, MS_ELAYOUT, "its experts are split over two axes; split them over one");
            return NULL;
        }
        o = exchanged_order(r, o, axis, weights->placement[axis].parts);
    }
    return o;
}

/* ---- Forms ---- */

static const form *add_form(router *r, const ms_value *logical, const order *o, ms_value *value) {
    form *f = value ? MS_BUILD_NEW(&r->l->b, form, 1) : NULL;
    if (!f)
        return NULL;
    value->tally = o->tally;
    value->from |= o->choices->from;
    *f = (form){o, value, r->values[logical->id].forms};
    return r->values[logical->id].forms = f;
}

static ms_value *in_order(router *r, ms_value *logical, const order *o);

/* What undoes an order belongs with the op that made the value in it, wherever its reader is. */
static ms_value *emit_back(router *r, const form *made, const char *type, ms_value *const *in, int n_in,
                           const ms_attr *attrs, const ms_value *logical) {
    ms_builder *b = &r->l->b, before = *b;
    b->source = made->value->producer->source;
    b->phase = made->order->phase;
    ms_value *out = ms_emit_as(b, type, in, n_in, attrs, logical);
    b->source = before.source;
    b->phase = before.phase;
    return out;
}

/* Ports and earlier passes know the logical value, so it becomes the result itself. */
static ms_value *restore(router *r, ms_value *logical) {
    routed *v = &r->values[logical->id];
    const form *made = v->made;
    if (!made || v->is_restored)
        return logical;
    const order *sorted = made->order->sorted ? made->order->sorted : made->order;
    ms_value *rows = in_order(r, logical, sorted);
    const ms_value *out = emit_back(r, made, "permute_rows", MS_IN(rows, sorted->index[MS_ROUTE_PLACE]), NULL, logical);
    if (!out)
        return NULL;
    ms_set_output(out->producer, 0, logical);
    logical->from |= sorted->choices->from;
    v->is_restored = true;
    return logical;
}

static ms_value *in_order(router *r, ms_value *logical, const order *o) {
    ms_builder *b = &r->l->b;
    if (!o)
        return restore(r, logical);
    const routed *v = &r->values[logical->id];
    for (const form *f = v->forms; f; f = f->next)
        if (f->order == o)
            return f->value;
    ms_value *value;
    if (o->sorted) {
        ms_value *rows = in_order(r, logical, o->sorted);
        value = ms_emit_as(b, "send_rows", MS_IN(rows, o->index[MS_ROUTE_OFFSETS]), o->attrs, logical);
    } else if (v->made && v->made->order->sorted == o) {
        value = emit_back(r, v->made, "return_rows", MS_IN(v->made->value), v->made->order->attrs, logical);
    } else {
        ms_value *rows = restore(r, logical);
        value = ms_emit_as(b, "permute_rows", MS_IN(rows, o->index[MS_ROUTE_ORDER]), NULL, logical);
    }
    return add_form(r, logical, o, value) ? value : NULL;
}

/* ---- Ops ---- */

/* Gives the op the operands in `rows` in that order, and the others in the logical one. */
static void rewrite(router *r, ms_op *op, const order *o, ms_slot_set rows) {
    for (int i = 0; i < op->n_in; i++)
        if (op->in[i])
            op->in[i] = in_order(r, op->in[i], ms_in_mask(rows.in, i) ? o : NULL);
    const ms_op *twin = rows.out ? ms_duplicate_op(&r->l->b, op) : NULL;
    for (int i = 0; twin && i < op->n_out; i++) {
        r->values[op->out[i]->id].made = add_form(r, op->out[i], o, twin->out[i]);
        ms_set_output(op, i, twin->out[i]);
    }
    ms_push_op(&r->l->b, op);
}

static void rewrite_routed(router *r, ms_op *op) {
    const ms_routing *routing = op->def->routing;
    const order *o = order_for(r, op);
    if (!o)
        return;
    rewrite(r, op, o, routing->rows);
    op->def = routing->sorted;
    op->in[op->n_in - 1] = o->index[routing->index];
}

static bool has_rows_of(const ms_value *value, const order *o) {
    const ms_desc *x = &value->desc, *choices = &o->choices->desc;
    bool has = ms_is_float(x->dtype) && x->ndim == choices->ndim + 1 &&
               memcmp(x->dims, choices->dims, (size_t)choices->ndim * sizeof *x->dims) == 0;
    for (int axis = 0; axis < MS_MAX_AXES; axis++) {
        ms_placement own = value->placement[axis];
        bool splits_rows = own.kind == MS_SPLIT && own.dim < choices->ndim;
        has &= ms_same_placement(splits_rows ? own : (ms_placement){0}, o->choices->placement[axis]);
    }
    return has;
}

/* The inputs that have rows, if the op can run in the order of input `known`. Else 0. */
static uint32_t inputs_by_rows(const router *r, const ms_op *op, int known, const order *o) {
    int64_t count = ms_numel(&o->choices->desc);
    if (count < 2 || op->def->flops || op->source.layer != o->layer || op->phase != o->phase)
        return 0;
    ms_operands by_rows = ms_operands_by_rows(r->l, op, known, count);
    for (int i = 0; by_rows && i < op->n_in + op->n_out; i++)
        if (by_rows & MS_BIT(i) ? !has_rows_of(ms_slot_value(op, i), o) : i >= op->n_in)
            return 0;
    return by_rows ? by_rows & (MS_BIT(op->n_in) - 1) : 0;
}

/* Rows that have reached their experts stay there, where the next product will want them. */
static void rewrite_other(router *r, ms_op *op) {
    const order *o = NULL;
    int known = 0;
    for (int i = 0; i < op->n_in; i++) {
        const form *made = op->in[i] ? r->values[op->in[i]->id].made : NULL;
        if (made && (!o || (made->order->sorted && !o->sorted))) {
            o = made->order;
            known = i;
        }
    }
    uint32_t inputs = o ? inputs_by_rows(r, op, known, o) : 0;
    rewrite(r, op, o, (ms_slot_set){inputs, inputs ? MS_ALL_INPUTS : 0});
}

static bool has_routing(const ms_program *p) {
    for (int at = 0; at < p->n_ops; at++)
        if (p->ops[at]->def->routing)
            return true;
    return false;
}

void ms_pass_route(ms_lowering *l) {
    if (l->b.status != MS_OK || !has_routing(l->b.program))
        return;
    ms_pass_prune(l, NULL); /* since no later pruning drops an exchange */
    router r = {l, MS_BUILD_NEW(&l->b, routed, l->b.program->n_values), 0};
    if (!r.values)
        return;
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        ms_op *op = ops.at[at];
        l->b.source = op->source;
        l->b.phase = op->phase;
        if (op->def->routing)
            rewrite_routed(&r, op);
        else
            rewrite_other(&r, op);
        if (l->b.status != MS_OK)
            ms_blame(op, l->b.err);
    }
    for (int i = 0; i < l->out->n_ports && l->b.status == MS_OK; i++)
        restore(&r, l->out->ports[i].value);
    ms_sort_by_phase(l);
}
