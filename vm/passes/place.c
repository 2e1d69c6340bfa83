/* Carries placements from the parameters and feeds through the program, converting wherever an op needs another. */
#include "vm/passes/placing.h"

#include <stdio.h>
#include <string.h>

static const ms_placement replicated = {0}, partial_sum = {.kind = MS_PARTIAL};

static void replace(ms_lowering *l, ms_value *value, ms_value *with) {
    ms_placed *placed = ms_placed_of(l, value);
    if (placed)
        placed->now = with;
}

static ms_value *terms_of(const ms_lowering *l, const ms_value *value) {
    const ms_placed *placed = ms_find_placed(l, value);
    return placed ? placed->terms : NULL;
}

static void set_terms(ms_lowering *l, ms_value *value, ms_value *terms) {
    ms_placed *placed = ms_placed_of(l, value);
    if (placed)
        placed->terms = terms;
}

/* The placed form of a value of the original program. */
static ms_value *deliver(ms_lowering *l, ms_value *value, const ms_placement want[MS_MAX_AXES]) {
    const ms_placed *placed = ms_find_placed(l, value);
    return ms_convert(l, placed && placed->before ? placed->before : ms_placed_form(l, value), want);
}

/* How a feed or a persistable variable lies outside the program. */
static void find_stored(const ms_lowering *l, const ms_var *var, ms_placement out[MS_MAX_AXES]) {
    memset(out, 0, MS_MAX_AXES * sizeof *out);
    for (const ms_split *split = var->splits.at; split < var->splits.at + var->splits.count; split++)
        if (ms_find_axis(l->mesh, split->axis) >= 0)
            ms_add_split(
                l, &var->desc, out, ms_find_axis(l->mesh, split->axis),
                (ms_placement){
                    .kind = MS_SPLIT, .dim = split->dim, .parts = split->parts, .outermost = split->outermost});
    for (int axis = 0; axis < l->mesh->count && var->batched && l->batch_rows > 0; axis++)
        if (ms_splits_rows(l, axis) && !ms_only_stores(l, axis) && ms_axis_active(l, axis))
            out[axis] = (ms_placement){.kind = MS_SPLIT, .parts = l->batch_rows, .by_rows = true};
}

/* Where a whole gradient goes. That of a value computed only from parameters stays as it is, to be reduced once per
 * step with the parameters' own. */
static ms_placement settled(const ms_lowering *l, const ms_value *forward, const ms_value *gradient, int axis) {
    ms_placement own = forward->placement[axis];
    if (own.kind == MS_SPLIT)
        return own;
    const ms_placed *placed = ms_find_placed(l, forward);
    ms_placement arrives = gradient->placement[axis];
    if (arrives.kind == MS_SPLIT && !ms_splits_rows(l, axis) && placed && (placed->narrows[axis] & MS_BIT(arrives.dim)))
        return arrives; /* each rank has made its own slice of the value, so none needs the whole gradient */
    bool waits = ms_splits_rows(l, axis) ? own.kind == MS_REPLICATED : !(forward->from & MS_FROM_BATCH);
    return waits ? arrives : replicated;
}

/* Changes `want` on one axis as a `place` op asks. */
static void obey(const ms_lowering *l, const ms_op *op, int axis, ms_placement want[MS_MAX_AXES]) {
    const ms_desc *desc = &op->in[0]->desc;
    const char *over = ms_op_attr(op, "over")->s;
    ms_place_to to = (ms_place_to)ms_op_attr(op, "to")->i;
    bool is_named = over && strcmp(over, l->mesh->axes[axis].factor_of) == 0;
    int dim = to == MS_PLACE_SPLIT || to == MS_PLACE_GATHERED ? ms_axis_of(ms_op_attr(op, "axis")->i, desc) : -1;
    if (to == MS_PLACE_SPLIT && is_named && !ms_splits_rows(l, axis))
        ms_add_split(l, desc, want, axis,
                     (ms_placement){.kind = MS_SPLIT,
                                    .dim = dim,
                                    .parts = desc->dims[dim] / ms_op_attr(op, "unit")->i,
                                    .outermost = ms_op_attr(op, "outermost")->i,
                                    .folded = ms_op_attr(op, "folded")->i});
    else if ((to == MS_PLACE_REPLICATED && is_named) || (to == MS_PLACE_REDUCED && want[axis].kind == MS_PARTIAL) ||
             (to == MS_PLACE_GATHERED && ms_splits_dim(want[axis], dim)))
        want[axis] = replicated;
}

static void place_by_request(ms_lowering *l, const ms_op *op, const int *readers) {
    ms_value *x = ms_placed_form(l, op->in[0]), *out = op->out[0];
    ms_placement want[MS_MAX_AXES] = {0};
    for (int axis = 0; axis < l->mesh->count; axis++)
        want[axis] = out->settles ? settled(l, ms_placed_form(l, out->like), x, axis) : x->placement[axis];
    for (int axis = 0; axis < l->mesh->count; axis++)
        obey(l, op, axis, want);
    replace(l, out, deliver(l, op->in[0], want));
    set_terms(l, out, terms_of(l, op->in[0]));
    const ms_placed *input = ms_find_placed(l, op->in[0]);
    if (l->b.status == MS_OK && readers && readers[out->id] == 1)
        ms_placed_of(l, out)->before = input && input->before ? input->before : x;
}

/* Where a part of a parameter's gradient is accumulated, on one axis. */
static ms_placement accumulated(ms_lowering *l, const ms_value *parameter, const ms_value *part, int axis) {
    ms_gradient_form form = l->mesh->axes[axis].gradient;
    if (parameter->placement[axis].kind == MS_SPLIT || form == MS_GRADIENT_WHOLE || !ms_axis_active(l, axis))
        return parameter->placement[axis];
    if (form == MS_GRADIENT_EITHER && part->placement[axis].kind == MS_REPLICATED)
        return replicated;
    l->out->left_partial |= form == MS_GRADIENT_EITHER ? MS_BIT(axis) : 0;
    return partial_sum;
}

/* The same value in the dtype in which it travels, if it is about to be summed into slices. */
static ms_value *for_the_wire(ms_lowering *l, ms_value *part, const ms_placement want[MS_MAX_AXES]) {
    bool is_scattered = false;
    for (int axis = 0; axis < l->mesh->count; axis++)
        is_scattered |= ms_is_stored_split(l, axis, want[axis]);
    if (!is_scattered || l->reduce_dtype == MS_F32 || ms_placed_form(l, part)->desc.dtype == l->reduce_dtype)
        return part;
    part = ms_placed_form(l, part);
    ms_value *cast = ms_emit_as(&l->b, "cast", MS_IN(part), MS_ATTRS(MS_INT("dtype", l->reduce_dtype)), part);
    if (!cast)
        return part;
    cast->desc.dtype = l->reduce_dtype;
    return cast;
}

/* The same value in bins, once it lies as it would without the axes of storage. */
static ms_value *in_bins(ms_lowering *l, ms_value *part, const ms_placement want[MS_MAX_AXES]) {
    ms_placement unsharded[MS_MAX_AXES] = {0};
    for (int axis = 0; axis < l->mesh->count; axis++)
        unsharded[axis] = ms_only_stores(l, axis) ? replicated : want[axis];
    ms_value *bins = ms_to_bins(l, deliver(l, part, unsharded));
    return bins ? bins : part;
}

static void place_accumulation(ms_lowering *l, ms_op *op) {
    ms_value *sum = op->out[0];
    for (int axis = 0; axis < l->mesh->count; axis++)
        sum->placement[axis] = accumulated(l, sum->like, ms_placed_form(l, op->in[0]), axis);
    if (ms_is_reproducible(l))
        sum->desc.dtype = MS_BINS;
    ms_value *part = (ms_is_reproducible(l) ? in_bins : for_the_wire)(l, op->in[0], sum->placement);
    op->in[0] = deliver(l, part, sum->placement);
    ms_push_op(&l->b, op);
}

/* Once the optimizer sums any parameter's gradient over an axis it sums them all, so copies count only once. */
static void unify_accumulations(ms_lowering *l) {
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        ms_op *op = ops.at[at];
        if (ms_op_is(op, "accumulate")) {
            ms_placement *want = op->out[0]->placement;
            for (int axis = 0; axis < l->mesh->count; axis++)
                if ((l->out->left_partial & MS_BIT(axis)) && want[axis].kind == MS_REPLICATED)
                    want[axis] = partial_sum;
            l->b.source = op->source;
            op->in[0] = ms_convert(l, op->in[0], want);
        }
        ms_push_op(&l->b, op);
    }
}

static void warn_of_gather(ms_lowering *l, const ms_op *op, int axis) {
    if (op->source.role & MS_BACKWARD)
        return; /* its forward op has said so */
    char text[512];
    snprintf(text, sizeof text,
             "%s: %s cannot work on an input split this way over %s, so every rank gathers all of it",
             op->source.origin ? op->source.origin : "?", ms_title_of(op),
             ms_splits_rows(l, axis) ? "the batch" : l->mesh->axes[axis].name);
    for (int i = 0; i < l->out->n_warnings; i++)
        if (strcmp(l->out->warnings[i], text) == 0)
            return;
    ms_pool *pool = &l->b.program->pool;
    const char *copy = ms_pool_string(pool, text);
    if (!copy || !MS_PUSH(pool, l->out->warnings, l->out->n_warnings, copy))
        ms_builder_fail(&l->b, MS_ENOMEM, "out of memory");
}

static void place_op(ms_lowering *l, ms_op *op, const int *readers);

/* Replaces an op by the ops of its expansion, if it has one. */
static bool expand(ms_lowering *l, const ms_op *op) {
    ms_program *p = l->b.program;
    ms_value **out = MS_BUILD_NEW(&l->b, ms_value *, op->n_out);
    int mark = p->n_ops;
    if (!out || !op->def->expand || !op->def->expand(&l->b, op, op->in, out))
        return false;
    int count = p->n_ops - mark;
    ms_op **ops = MS_BUILD_NEW(&l->b, ms_op *, count);
    for (int i = 0; ops && i < count; i++)
        ops[i] = p->ops[mark + i];
    p->n_ops = mark;
    for (int i = 0; ops && i < count && l->b.status == MS_OK; i++)
        place_op(l, ops[i], NULL);
    for (int i = 0; i < op->n_out; i++)
        replace(l, op->out[i], ms_placed_form(l, out[i]));
    return true;
}

/* A value's placements, but replicated where it is partial on the batch's axes, or on the model's. */
static bool find_reduced(const ms_lowering *l, const ms_value *value, bool of_rows, ms_placement out[MS_MAX_AXES]) {
    bool is_partial = false;
    memcpy(out, value->placement, MS_MAX_AXES * sizeof *out);
    for (int axis = 0; axis < l->mesh->count; axis++)
        if (ms_splits_rows(l, axis) == of_rows && out[axis].kind == MS_PARTIAL) {
            out[axis] = replicated;
            is_partial = true;
        }
    return is_partial;
}

/* A partial sum that some other reader has had reduced is free to use reduced. */
static ms_value *best_form(const ms_lowering *l, ms_value *value) {
    ms_placement want[MS_MAX_AXES];
    ms_value *reduced = value && find_reduced(l, value, false, want) ? ms_find_conversion(l, value, want) : NULL;
    return reduced ? reduced : value;
}

/* A result of the feeds alone is known before the first microbatch, but only if no parameter meets its terms. */
static ms_value *known_ahead(ms_lowering *l, ms_value *value) {
    ms_placement want[MS_MAX_AXES];
    if (!value || !l->microbatched || !find_reduced(l, value, true, want) || (value->from & MS_FROM_PARAMETER) ||
        (value->producer->source.role & MS_BACKWARD))
        return value;
    return ms_convert(l, value, want);
}

static bool choices_nest(const ms_op *op, const ms_choice *outer, const ms_choice *inner) {
    bool nest = true;
    for (int i = 0; i < op->n_in; i++)
        nest &= ms_can_nest(outer->want[i], inner->want[i]);
    for (int i = 0; i < op->n_out; i++)
        nest &= ms_can_nest(outer->made[i], inner->made[i]);
    return nest;
}

/* Where the rules ask for splits of one dimension that cannot nest, the earlier axis gathers. So the batch keeps its.
 */
static void resolve_nesting(const ms_lowering *l, const ms_op *op, ms_choice *choices) {
    for (ms_choice *inner = choices + l->mesh->count - 1; inner > choices; inner--)
        for (ms_choice *outer = choices; outer < inner; outer++) {
            if (choices_nest(op, outer, inner))
                continue;
            memset(outer->want, 0, (size_t)op->n_in * sizeof *outer->want);
            memset(outer->made, 0, (size_t)op->n_out * sizeof *outer->made);
            outer->gathers = true;
        }
}

static void follow_choices(ms_lowering *l, ms_op *op, ms_value *const *original, const ms_choice *choices) {
    unsigned from = 0;
    for (int i = 0; i < op->n_in; i++) {
        ms_placement want[MS_MAX_AXES] = {0};
        for (int axis = 0; axis < l->mesh->count; axis++)
            want[axis] = choices[axis].want[i];
        op->in[i] = op->in[i] ? deliver(l, original[i], want) : NULL;
        from |= op->in[i] ? op->in[i]->from : 0;
    }
    for (int axis = 0; axis < l->mesh->count; axis++) {
        if (choices[axis].gathers)
            warn_of_gather(l, op, axis);
        for (int i = 0; i < op->n_out; i++)
            op->out[i]->placement[axis] = choices[axis].made[i];
    }
    for (int i = 0; i < op->n_out; i++) {
        op->out[i]->from = from;
        ms_check_placement(l, op->out[i]);
    }
    ms_add_halos(l, op);
    ms_push_op(&l->b, op);
    ms_note_producer(l, op, choices);
}

/* A sum of floats over feeds alone runs ahead of the loop, on all of a rank's rows. To round alike on every layout, it
 * gets the whole batch. */
static void sum_feeds_whole(const ms_lowering *l, const ms_op *op, const ms_choice *in_time, ms_choice *choices) {
    bool sums = false;
    for (int i = 0; in_time->made && i < op->n_out; i++)
        sums |= ms_same_placement(in_time->made[i], partial_sum) && ms_is_float(op->out[i]->desc.dtype);
    for (int i = 0; i < op->n_in; i++)
        sums &= !op->in[i] || !(op->in[i]->from & MS_FROM_PARAMETER);
    for (int axis = 0; sums && axis < l->mesh->count; axis++)
        if (ms_splits_rows(l, axis)) {
            memset(choices[axis].want, 0, (size_t)op->n_in * sizeof *choices[axis].want);
            memset(choices[axis].made, 0, (size_t)op->n_out * sizeof *choices[axis].made);
        }
}

/* Returns whether a sum over microbatches was taken only for the sake of `exact`. */
static bool place_by_rule(ms_lowering *l, ms_op *op, bool exact) {
    ms_value **original = op->in;
    ms_choice *choices = MS_BUILD_NEW(&l->b, ms_choice, l->mesh->count + 1), in_time = {0};
    ms_value **in = MS_BUILD_NEW(&l->b, ms_value *, op->n_in);
    if (!choices || !in)
        return false;
    for (int i = 0; i < op->n_in; i++)
        in[i] = best_form(l, known_ahead(l, ms_placed_form(l, original[i])));
    op->in = in;
    for (int axis = 0; axis < l->mesh->count; axis++)
        if (!ms_choose(l, op, axis, exact, &choices[axis]))
            return false;
    ms_choose_blocks(l, op, choices);
    bool gathers = false;
    for (int axis = 0; axis < l->mesh->count; axis++) {
        gathers |= choices[axis].gathers;
        in_time = ms_runs_in_time(l, axis) ? choices[axis] : in_time;
    }
    if (gathers && expand(l, op))
        return false;
    if (ms_is_reproducible(l) && !(op->source.role & MS_BACKWARD))
        sum_feeds_whole(l, op, &in_time, choices);
    resolve_nesting(l, op, choices);
    if (in_time.gathers && !op->def->place) {
        ms_builder_fail(&l->b, MS_ELAYOUT,
                        "it has no placement rule, so it cannot run on microbatches; leave micro_batch_size unset");
        return false;
    }
    follow_choices(l, op, original, choices);
    return in_time.declined;
}

/* The gradient of s in s * sum / count reads sum / count in every microbatch, where only its terms exist. So a twin of
 * such an op works on those, and is pruned if no gradient reads it. */
static void place_forward(ms_lowering *l, ms_op *op) {
    ms_value **original = op->in;
    bool wanted = place_by_rule(l, op, true);
    for (int i = 0; i < op->n_in; i++)
        wanted |= terms_of(l, original[i]) != NULL;
    ms_op *twin = wanted ? ms_duplicate_op(&l->b, op) : NULL;
    if (!twin)
        return;
    for (int i = 0; i < op->n_in; i++)
        twin->in[i] = terms_of(l, original[i]) ? terms_of(l, original[i]) : original[i];
    place_by_rule(l, twin, false);
    for (int i = 0; i < op->n_out; i++)
        if (ms_in_time(l, twin->out[i]).kind == MS_PARTIAL && ms_in_time(l, op->out[i]).kind != MS_PARTIAL)
            set_terms(l, op->out[i], twin->out[i]);
}

static void place_backward(ms_lowering *l, ms_op *op) {
    for (int i = 0; i < op->n_in; i++)
        if (terms_of(l, op->in[i]))
            op->in[i] = terms_of(l, op->in[i]);
    place_by_rule(l, op, false);
}

static void place_op(ms_lowering *l, ms_op *op, const int *readers) {
    l->b.source = op->source;
    if (ms_has_effect(op))
        ms_builder_fail(&l->b, MS_EINVAL,
                        "it belongs in a hand-built program; a model is written as if for one device, with ms.place");
    else if (ms_op_is(op, "place"))
        place_by_request(l, op, readers);
    else if (ms_op_is(op, "accumulate"))
        place_accumulation(l, op);
    else if (op->source.role & MS_BACKWARD)
        place_backward(l, op);
    else
        place_forward(l, op);
}

/* The model reads a variable whole on the axes of storage. */
static void place_input(ms_lowering *l, const ms_port *port) {
    ms_value *value = port->value;
    if (port->kind != MS_PORT_FEED && port->kind != MS_PORT_LOAD)
        return;
    value->from = (port->kind == MS_PORT_LOAD ? MS_FROM_PARAMETER : 0) | (port->var->batched ? MS_FROM_BATCH : 0);
    find_stored(l, port->var, value->placement);
    ms_placement used[MS_MAX_AXES] = {0};
    for (int axis = 0; axis < l->mesh->count; axis++)
        used[axis] = ms_is_stored_split(l, axis, value->placement[axis]) ? replicated : value->placement[axis];
    l->b.source = (ms_source){.origin = port->var->origin};
    ms_value *gathered = ms_convert(l, value, used);
    if (gathered != value)
        replace(l, value, gathered);
}

static void add_fetched_block(const ms_lowering *l, const ms_desc *desc, int axis, ms_placement want[MS_MAX_AXES]) {
    const ms_fetched_blocks *blocks = l->fetch_blocks;
    for (int i = 0; i < blocks->count; i++) {
        const ms_block_split *split = &blocks->at[i];
        if (ms_find_axis(l->mesh, split->axis) != axis || split->dim >= desc->ndim)
            continue;
        int64_t size = desc->dims[split->dim], unit = size % split->unit == 0 ? split->unit : 1;
        ms_add_split(
            l, desc, want, axis,
            (ms_placement){.kind = MS_SPLIT, .dim = split->dim, .parts = size / unit, .outermost = split->outermost});
    }
}

static void place_result(ms_lowering *l, ms_port *port) {
    const ms_value *value = ms_placed_form(l, port->value);
    ms_placement want[MS_MAX_AXES] = {0};
    if (port->kind == MS_PORT_STORE)
        find_stored(l, port->var, want);
    for (int axis = 0; axis < l->mesh->count && port->kind == MS_PORT_FETCH && l->fetch_own_rows; axis++)
        if (value->placement[axis].by_rows)
            want[axis] = value->placement[axis];
    for (int axis = 0; axis < l->mesh->count && port->kind == MS_PORT_FETCH; axis++)
        add_fetched_block(l, &value->desc, axis, want);
    l->b.source = value->producer ? value->producer->source : port->source;
    port->value = deliver(l, port->value, want);
}

void ms_pass_place(ms_lowering *l) {
    l->placing = MS_BUILD_NEW(&l->b, ms_placing, 1);
    if (!l->placing)
        return;
    ms_lowered *out = l->out;
    const int *readers = ms_count_readers(l);
    ms_op_list ops = ms_take_ops(l->b.program);
    for (int i = 0; i < out->n_ports; i++)
        place_input(l, &out->ports[i]);
    for (int at = 0; at < ops.count && l->b.status == MS_OK; at++) {
        place_op(l, ops.at[at], readers);
        if (l->b.status != MS_OK)
            ms_blame(ops.at[at], l->b.err);
    }
    for (int i = 0; i < out->n_ports && l->b.status == MS_OK; i++)
        if (ms_port_is_result(&out->ports[i]) && out->ports[i].kind != MS_PORT_GRADIENT)
            place_result(l, &out->ports[i]);
    if (out->left_partial)
        unify_accumulations(l);
}
