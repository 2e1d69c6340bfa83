/* Reverse-mode differentiation: each op's gradient is more graph, appended in reverse order. */
#include "vm/passes/backward.h"

#include "vm/passes/passes.h"

#include <stdio.h>
#include <string.h>

typedef struct node {
    bool frozen, needed; /* needed: it depends on a target, and so can pass a gradient on */
    int target;          /* from 1, its place among the targets; else 0 */
    ms_value *gradient;  /* the sum of its parts so far */
    ms_value *products;  /* under tp, the sum of the parts that matmuls gave, which `gradient` then lacks */
} node;

typedef struct tape {
    ms_builder *b;
    ms_lowering *lowering;   /* of a Trainer's step; else NULL */
    const ms_source *caller; /* of a model's own call; else NULL */
    ms_pool pool;
    node *nodes; /* by id, for the values that existed at the start */
    int n_ops;
} tape;

/* A variable is differentiated as the run finds it or, if the program makes it, as it ends. */
static ms_value *target_value(const ms_var *var) {
    return var->initial ? var->initial : var->current;
}

/* A send and its recv that were asked to carry the gradient back, whatever this rank needs. */
static bool crosses_ranks(const ms_op *op) {
    const ms_attr *gradient = op->def->flags & MS_OP_COMMUNICATES ? ms_op_attr(op, "gradient") : NULL;
    return gradient && gradient->i;
}

static bool is_needed(const tape *t, const ms_value *value) {
    return value && t->nodes[value->id].needed;
}

static bool is_logical(const tape *t) {
    return t->lowering || t->caller;
}

/* Marks what depends on the values that are marked, in the ops from `first` on. */
static void spread_need(tape *t, int first) {
    for (int at = first; at < t->n_ops; at++) {
        const ms_op *op = t->b->program->ops[at];
        bool needed = crosses_ranks(op);
        for (int i = 0; i < op->n_in; i++)
            needed |= is_needed(t, op->in[i]) && !(op->def->flags & MS_OP_CONSTANT);
        for (int i = 0; i < op->n_out; i++)
            t->nodes[op->out[i]->id].needed |=
                needed && ms_is_float(op->out[i]->desc.dtype) && !t->nodes[op->out[i]->id].frozen;
    }
}

/* Marks the values that depend on the targets. */
static bool open_tape(tape *t, ms_var *const *targets, int n_targets, ms_var *const *frozen, int n_frozen) {
    ms_program *p = t->b->program;
    t->n_ops = p->n_ops;
    t->nodes = MS_NEW(&t->pool, node, p->n_values);
    bool *listed = MS_NEW(&t->pool, bool, p->n_vars);
    if (!t->nodes || !listed)
        return ms_builder_fail(t->b, MS_ENOMEM, "out of memory");
    for (int i = 0; i < n_frozen; i++)
        listed[frozen[i]->id] = true;
    for (int i = 0; i < p->n_values; i++) {
        const ms_var *var = p->values[i]->var;
        t->nodes[i].frozen = !ms_is_float(p->values[i]->desc.dtype) ||
                             (var && (listed[var->id] || (var->stop_gradient && !var->stop_inferred)));
    }
    for (int i = 0; i < n_targets; i++)
        if (target_value(targets[i])) {
            node *n = &t->nodes[target_value(targets[i])->id];
            n->target = i + 1;
            n->needed = !n->frozen || (t->caller && !listed[targets[i]->id]);
        }
    spread_need(t, 0);
    return true;
}

static void add_to(tape *t, ms_value **sum, ms_value *part) {
    *sum = *sum ? ms_emit(t->b, "add", MS_IN(*sum, part), NULL) : part;
}

static bool may_split_the_model(const tape *t) {
    if (!t->lowering)
        return t->caller != NULL;
    const ms_mesh *mesh = t->lowering->mesh;
    for (int axis = 0; axis < mesh->count; axis++)
        if (mesh->axes[axis].kind == MS_AXIS_MODEL && mesh->axes[axis].size > 1)
            return true;
    return false;
}

static void add_part(tape *t, const ms_value *value, ms_value *part, bool is_product) {
    node *n = &t->nodes[value->id];
    if (!ms_same_shape(&part->desc, &value->desc)) {
        ms_builder_fail(t->b, MS_ESHAPE, "it has shape %s for an input of shape %s", ms_shape_str(&part->desc).text,
                        ms_shape_str(&value->desc).text);
        return;
    }
    if (!part->like)
        part->like = value;
    if (t->lowering && n->target) {
        ms_value *sum = ms_emit(t->b, "accumulate", MS_IN(part), NULL);
        if (sum) {
            sum->desc.dtype = MS_F32;
            sum->like = value;
            ms_add_port(t->lowering, MS_PORT_GRADIENT, n->target - 1, value->var, sum);
        }
        return;
    }
    part = ms_emit_cast(t->b, part, value->desc.dtype);
    /* Each rank may have only its share of a product. Those are added up first, so that one collective sums them all
     * even where a residual's gradient, which is split by sequence, arrived before them. */
    bool apart = is_product && may_split_the_model(t);
    add_to(t, apart ? &n->products : &n->gradient, part);
}

/* The whole gradient of `value`, or NULL. In a logical program it is brought once to the value's placement. */
static ms_value *whole_gradient(tape *t, const ms_value *value) {
    ms_value *gradient = t->nodes[value->id].gradient;
    if (t->nodes[value->id].products)
        add_to(t, &gradient, t->nodes[value->id].products);
    if (!gradient || !is_logical(t) || (value->producer && (value->producer->def->flags & MS_OP_REPEATS)))
        return gradient;
    gradient = ms_emit(t->b, "place", MS_IN(gradient), NULL);
    if (gradient) {
        gradient->like = value;
        gradient->settles = true;
    }
    return gradient;
}

static void differentiate_op(tape *t, const ms_op *op) {
    ms_builder *b = t->b;
    ms_value **dout = MS_NEW(&t->pool, ms_value *, op->n_out), **din = MS_NEW(&t->pool, ms_value *, op->n_in);
    bool *wanted = MS_NEW(&t->pool, bool, op->n_in), flows = false, any_wanted = false;
    if (!dout || !din || !wanted) {
        ms_builder_fail(b, MS_ENOMEM, "out of memory");
        return;
    }
    for (int i = 0; i < op->n_in; i++) {
        wanted[i] = is_needed(t, op->in[i]) && !(op->def->flags & MS_OP_CONSTANT);
        any_wanted |= wanted[i];
    }
    for (int i = 0; i < op->n_out; i++) {
        dout[i] = whole_gradient(t, op->out[i]);
        flows |= dout[i] != NULL;
    }
    if (!(flows && any_wanted) && !crosses_ranks(op))
        return;
    if (!op->def->grad) {
        const char *lack =
            op->def->flags & MS_OP_INTERNAL ? "no second derivative; write it with simpler ops, or" : "no gradient;";
        ms_builder_fail(b, MS_EINVAL, "it has %s stop the gradient with ms.detach or stop_gradient", lack);
        return;
    }
    op->def->grad(&(ms_grad){b, op, op->in, op->out, dout, wanted, din});
    for (int i = 0; i < op->n_in && b->status == MS_OK; i++)
        if (wanted[i] && din[i])
            add_part(t, op->in[i], din[i], op->def->flags & MS_OP_CONTRACTS);
}

void ms_grad_as_composed(ms_grad *g, ms_composer compose) {
    const ms_op *op = g->op;
    const ms_program *p = g->b->program;
    int first = p->n_ops;
    ms_value *out[MS_MAX_SLOTS] = {0};
    compose(g->b, op, g->in, out);
    tape t = {.b = g->b, .n_ops = p->n_ops};
    t.nodes = MS_NEW(&t.pool, node, p->n_values);
    if (!t.nodes)
        ms_builder_fail(g->b, MS_ENOMEM, "out of memory");
    if (t.nodes && g->b->status == MS_OK) {
        for (int i = 0; i < op->n_in; i++)
            if (g->wanted[i])
                t.nodes[g->in[i]->id].needed = true;
        spread_need(&t, first);
        for (int i = 0; i < op->n_out; i++)
            if (g->dout[i] && is_needed(&t, out[i]))
                add_part(&t, out[i], g->dout[i], false);
        for (int at = t.n_ops - 1; at >= first && g->b->status == MS_OK; at--)
            differentiate_op(&t, p->ops[at]);
        for (int i = 0; i < op->n_in; i++)
            if (g->wanted[i]) { /* a value in two slots gets it all through the first */
                g->din[i] = t.nodes[g->in[i]->id].gradient;
                t.nodes[g->in[i]->id].gradient = NULL;
            }
    }
    ms_pool_free(&t.pool);
}

/* Of the gradient of `op`, which may be NULL. A model's own gradients keep only its line and scope. */
static ms_source source_of(const tape *t, const ms_op *op, unsigned role) {
    ms_source source = op ? op->source : (ms_source){0};
    source.role = t->caller ? MS_FORWARD : role;
    if (t->caller) {
        source.layer = t->caller->layer;
        source.in_layer = t->caller->in_layer;
    }
    return source;
}

static void differentiate(tape *t, ms_value *loss, ms_value *seed) {
    ms_builder *b = t->b;
    if (ms_numel(&loss->desc) != 1 || !ms_is_float(loss->desc.dtype)) {
        ms_builder_fail(b, MS_ESHAPE, "the loss must be one float, not %s; take its mean or sum",
                        ms_desc_str(&loss->desc).text);
        return;
    }
    b->source = source_of(t, loss->producer, MS_BACKWARD | MS_LOSS);
    if (is_needed(t, loss)) {
        ms_value *one = ms_emit_fill(b, &loss->desc, 1);
        one = seed ? ms_emit(b, "mul", MS_IN(one, seed), NULL) : one;
        if (one)
            add_part(t, loss, one, false);
    }
    for (int at = t->n_ops - 1; at >= 0 && b->status == MS_OK; at--) {
        const ms_op *op = b->program->ops[at];
        b->source = source_of(t, op, MS_BACKWARD);
        differentiate_op(t, op);
        if (b->status != MS_OK && op->def->grad)
            ms_wrap(b->err, "its gradient");
        if (b->status != MS_OK)
            ms_blame(op, b->err);
    }
}

void ms_pass_backward(ms_lowering *l, ms_value *loss, ms_value *seed, ms_var *const *trainable, int count) {
    tape t = {.b = &l->b, .lowering = l};
    if (open_tape(&t, trainable, count, NULL, 0))
        differentiate(&t, loss, seed);
    ms_pool_free(&t.pool);
}

/* Calls the gradient of `value` "<var>@GRAD", or "<var>@GRAD@1" and so on where an earlier loss's has that name. */
static ms_status name_gradient(tape *t, const ms_var *var, const ms_value *value, ms_var **out) {
    ms_program *p = t->b->program;
    ms_value *gradient = value ? whole_gradient(t, value) : NULL;
    *out = NULL;
    if (!gradient)
        return t->b->status;
    size_t size = strlen(var->name) + sizeof "@GRAD@2147483647";
    char *name = ms_pool_alloc(&t->pool, size);
    if (!name)
        return ms_no_memory(t->b->err);
    snprintf(name, size, "%s@GRAD", var->name);
    const ms_var *existing = ms_find_var(p, name);
    for (int n = 1; existing && existing->current && existing->current->producer && existing->current != gradient;
         n++) {
        snprintf(name, size, "%s@GRAD@%d", var->name, n);
        existing = ms_find_var(p, name);
    }
    MS_TRY(ms_create_var(p, name, &gradient->desc, existing && existing->persistable, var->origin, out, t->b->err));
    (*out)->current = gradient;
    if (!gradient->var)
        gradient->var = *out;
    return MS_OK;
}

static ms_status name_gradients(tape *t, ms_var *const *wrt, int n_wrt, ms_var **gradients) {
    ms_program *p = t->b->program;
    int n_vars = p->n_vars;
    ms_value **values = MS_NEW(&t->pool, ms_value *, n_vars); /* before naming changes any variable */
    if (!values)
        return ms_no_memory(t->b->err);
    for (int i = 0; i < n_vars; i++)
        values[i] = target_value(p->vars[i]);
    for (int i = 0; i < n_wrt; i++)
        MS_TRY(name_gradient(t, wrt[i], values[wrt[i]->id], &gradients[i]));
    for (int i = 0; i < n_vars && !t->caller; i++) {
        ms_var *unused = NULL;
        MS_TRY(name_gradient(t, p->vars[i], values[i], &unused));
    }
    return MS_OK;
}

ms_status ms_append_gradients(ms_program *p, ms_var *y, ms_var *const *wrt, int n_wrt, ms_var *const *frozen,
                              int n_frozen, const ms_source *caller, ms_var **gradients, ms_error *err) {
    ms_value *value = NULL;
    MS_TRY(ms_read_var(p, y, &value, err));
    ms_builder b = {.program = p, .err = err};
    tape t = {.b = &b, .caller = caller, .n_ops = p->n_ops};
    if (open_tape(&t, wrt, n_wrt, frozen, n_frozen))
        differentiate(&t, value, NULL);
    if (b.status != MS_OK)
        p->n_ops = t.n_ops;
    else
        b.status = name_gradients(&t, wrt, n_wrt, gradients);
    if (b.status == MS_OK && value->producer && !caller)
        value->producer->source.role |= MS_LOSS;
    p->revision++;
    ms_pool_free(&t.pool);
    return b.status;
}

ms_status ms_reaches_loss(ms_program *p, ms_var *loss, ms_var *const *wrt, int n_wrt, bool *reaches, ms_error *err) {
    ms_value *value = NULL;
    MS_TRY(ms_read_var(p, loss, &value, err));
    ms_builder b = {.program = p, .err = err};
    tape t = {.b = &b};
    if (open_tape(&t, wrt, n_wrt, NULL, 0)) {
        /* A value stands in for its own gradient. */
        t.nodes[value->id].gradient = is_needed(&t, value) ? value : NULL;
        for (int at = p->n_ops - 1; at >= 0; at--) {
            const ms_op *op = p->ops[at];
            bool flows = false;
            for (int i = 0; i < op->n_out; i++)
                flows |= t.nodes[op->out[i]->id].gradient != NULL;
            for (int i = 0; flows && i < op->n_in; i++)
                if (is_needed(&t, op->in[i]))
                    t.nodes[op->in[i]->id].gradient = op->in[i];
        }
        for (int i = 0; i < n_wrt; i++)
            reaches[i] = target_value(wrt[i]) && t.nodes[target_value(wrt[i])->id].gradient;
    }
    ms_pool_free(&t.pool);
    return b.status;
}
