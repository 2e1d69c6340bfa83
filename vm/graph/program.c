#include "vm/graph/edit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

ms_status ms_program_new(const ms_registry *registry, ms_context *context, ms_program **out, ms_error *err) {
    ms_program *p = calloc(1, sizeof *p);
    if (!p)
        return ms_no_memory(err);
    p->registry = registry;
    p->context = context;
    *out = p;
    return MS_OK;
}

void ms_program_free(ms_program *p) {
    if (!p)
        return;
    for (int i = 0; i < p->n_constants; i++)
        ms_tensor_release(p->constants[i]);
    ms_pool_free(&p->pool);
    free(p);
}

bool ms_own_string(ms_program *p, const char **text) {
    if (!*text)
        return true;
    *text = ms_pool_string(&p->pool, *text);
    return *text != NULL;
}

bool ms_own_source(ms_program *p, ms_source *source) {
    return ms_own_string(p, &source->origin) && ms_own_string(p, &source->function) && ms_own_string(p, &source->scope);
}

ms_var *ms_find_var(const ms_program *p, const char *name) {
    return ms_names_get(&p->names, name);
}

/* Checks what a variable is about to hold against what it was declared with. */
static ms_status check_declared(const ms_var *var, const ms_desc *desc, ms_error *err) {
    if (var->declared_dtype && var->desc.dtype != desc->dtype)
        return ms_fail(err, MS_EDTYPE, "variable '%s' was created as %s, not %s; use another variable", var->name,
                       ms_dtype_name(var->desc.dtype), ms_dtype_name(desc->dtype));
    if (var->declared_shape && desc->ndim >= 0 && !ms_same_shape(&var->desc, desc))
        return ms_fail(err, MS_ESHAPE, "variable '%s' was created with shape %s, not %s; use another variable",
                       var->name, ms_shape_str(&var->desc).text, ms_shape_str(desc).text);
    return MS_OK;
}

static ms_status declare(ms_var *var, const ms_desc *desc, ms_error *err) {
    ms_var written = *var;
    written.declared_dtype = var->has_dtype;
    written.declared_shape = var->desc.ndim >= 0;
    MS_TRY(check_declared(&written, desc, err));
    var->desc.dtype = desc->dtype;
    var->has_dtype = var->declared_dtype = true;
    if (desc->ndim >= 0) {
        var->desc = *desc;
        var->declared_shape = true;
    }
    return MS_OK;
}

ms_status ms_create_var(ms_program *p, const char *name, const ms_desc *desc, bool persistable, const char *origin,
                        ms_var **out, ms_error *err) {
    if (desc && ms_desc_check(desc, err) != MS_OK)
        return ms_wrap(err, "variable '%s'", name);
    ms_var *var = ms_find_var(p, name);
    if (var && var->persistable != persistable)
        return ms_fail(err, MS_EINVAL, "variable '%s' exists and is %spersistable; use another name", name,
                       var->persistable ? "" : "not ");
    if (!var) {
        var = MS_NEW(&p->pool, ms_var, 1);
        if (!var || !ms_own_string(p, &name) || !ms_own_string(p, &origin))
            return ms_no_memory(err);
        *var = (ms_var){.name = name, .desc.ndim = -1, .persistable = persistable, .origin = origin, .id = p->n_vars};
        if (!MS_PUSH(&p->pool, p->vars, p->n_vars, var) || !ms_names_add(&p->names, &p->pool, name, var))
            return ms_no_memory(err);
    }
    if (desc)
        MS_TRY(declare(var, desc, err));
    p->revision++;
    *out = var;
    return MS_OK;
}

ms_value *ms_new_value(ms_program *p, const ms_desc *desc) {
    ms_value *value = MS_NEW(&p->pool, ms_value, 1);
    if (!value)
        return NULL;
    *value = (ms_value){.id = p->n_values, .desc = *desc, .batch_dim = -1};
    memcpy(value->whole, desc->dims, sizeof value->whole);
    return MS_PUSH(&p->pool, p->values, p->n_values, value) ? value : NULL;
}

ms_status ms_read_var(ms_program *p, ms_var *var, ms_value **out, ms_error *err) {
    if (!var->current) {
        if (var->desc.ndim < 0)
            return ms_fail(err, MS_ESHAPE, "variable '%s' is read before any op writes it, so it needs a shape",
                           var->name);
        var->initial = var->current = ms_new_value(p, &var->desc);
        if (!var->current)
            return ms_no_memory(err);
        var->current->var = var;
    }
    *out = var->current;
    return MS_OK;
}

/* How many places an op's array has when `given` were passed, or an error. */
static ms_status count_places(const ms_op_def *def, bool output, int given, int *places, ms_error *err) {
    const ms_slot *slots = output ? def->outputs : def->inputs;
    int count = ms_slot_count(slots), plain = 0;
    while (plain < count && !slots[plain].list)
        plain++;
    if (given > plain && plain == count)
        return ms_fail(err, MS_EINVAL, "%s: it has %d %s, not %d", def->name, count, output ? "outputs" : "inputs",
                       given);
    *places = given > plain ? given : plain;
    return MS_OK;
}

static ms_status missing(const ms_op_def *def, const char *kind, const ms_slot *slot, ms_error *err) {
    return ms_fail(err, MS_EINVAL, "%s: the %s '%s' is missing", def->name, kind, slot->name);
}

/* An unnamed random op is keyed by its scope and its ordinal there. */
static bool name_stream(ms_program *p, ms_op *op) {
    ms_attr *name = (ms_attr *)ms_op_attr(op, "name");
    if (!(op->def->flags & MS_OP_RANDOM) || !name || name->given)
        return true;
    const char *scope = op->source.scope ? op->source.scope : "";
    int *ordinal = ms_names_get(&p->ordinals, scope);
    if (!ordinal) {
        ordinal = MS_NEW(&p->pool, int, 1);
        if (!ordinal || !ms_names_add(&p->ordinals, &p->pool, scope, ordinal))
            return false;
    }
    size_t size = strlen(scope) + 16;
    char *text = ms_pool_alloc(&p->pool, size);
    if (!text)
        return false;
    snprintf(text, size, "%s#%d", scope, ++*ordinal);
    name->s = text;
    name->given = true;
    return true;
}

/* Runs the shape rule and makes the outputs. `scratch` is freed by the caller. */
static ms_status infer(ms_program *p, ms_op *op, const ms_desc *const *declared, int n_declared, ms_pool *scratch,
                       ms_error *err) {
    const ms_desc **in = MS_NEW(scratch, const ms_desc *, op->n_in);
    const ms_desc **hints = MS_NEW(scratch, const ms_desc *, op->n_out);
    ms_desc *out = MS_NEW(scratch, ms_desc, op->n_out);
    if (!in || !hints || !out)
        return ms_no_memory(err);
    for (int i = 0; i < op->n_in; i++)
        in[i] = op->in[i] ? &op->in[i]->desc : NULL;
    for (int i = 0; declared && i < n_declared; i++)
        hints[i] = declared[i];
    ms_infer call = {in, op->n_in, op->n_out, op->attrs, hints, out, p->context};
    MS_TRY(op->def->infer(op->def, &call, err));
    for (int i = 0; i < op->n_out; i++) {
        MS_TRY(ms_desc_check(&out[i], err));
        op->out[i] = ms_new_value(p, &out[i]);
        if (!op->out[i])
            return ms_no_memory(err);
        op->out[i]->producer = op;
    }
    return MS_OK;
}

ms_status ms_make_op(ms_program *p, const ms_op_def *def, ms_value *const *in, int n_in, const ms_desc *const *declared,
                     int n_out, const ms_attr *attrs, const ms_source *source, ms_op **out, ms_error *err) {
    ms_op *op = MS_NEW(&p->pool, ms_op, 1);
    if (!op)
        return ms_no_memory(err);
    *op = (ms_op){.def = def, .source = *source};
    MS_TRY(count_places(def, false, n_in, &op->n_in, err));
    MS_TRY(count_places(def, true, n_out, &op->n_out, err));
    op->in = MS_NEW(&p->pool, ms_value *, op->n_in);
    op->out = MS_NEW(&p->pool, ms_value *, op->n_out);
    if (!op->in || !op->out)
        return ms_no_memory(err);
    for (int i = 0; i < n_in; i++)
        op->in[i] = in[i];
    for (int i = 0, count = ms_slot_count(def->inputs); i < count; i++)
        if (!def->inputs[i].optional && (i >= n_in || !in[i]))
            return missing(def, "input", &def->inputs[i], err);
    MS_TRY(ms_resolve_attrs(p, def, attrs, &op->attrs, err));

    ms_pool scratch = {0};
    ms_status status = infer(p, op, declared, n_out, &scratch, err);
    ms_pool_free(&scratch);
    if (status != MS_OK)
        return ms_wrap(err, "%s", ms_title_of(op));
    if (!name_stream(p, op))
        return ms_no_memory(err);
    *out = op;
    return MS_OK;
}

static void write_var(ms_var *var, ms_value *value, bool differentiable) {
    value->var = var;
    var->current = value;
    var->desc = value->desc;
    var->has_dtype = true;
    if (!var->parameter && (!var->stop_gradient || var->stop_inferred))
        var->stop_gradient = var->stop_inferred = !differentiable;
}

ms_status ms_append_op(ms_program *p, const ms_op_def *def, ms_var *const *in, int n_in, ms_var *const *out, int n_out,
                       const ms_attr *attrs, const ms_source *source, ms_error *err) {
    for (int i = 0, count = ms_slot_count(def->outputs); i < count; i++)
        if (!def->outputs[i].optional && (i >= n_out || !out[i]))
            return missing(def, "output", &def->outputs[i], err);
    ms_source own = *source;
    ms_value **values = MS_NEW(&p->pool, ms_value *, n_in);
    const ms_desc **declared = MS_NEW(&p->pool, const ms_desc *, n_out);
    ms_desc *descs = MS_NEW(&p->pool, ms_desc, n_out);
    if (!values || !declared || !descs || !ms_own_source(p, &own))
        return ms_no_memory(err);

    bool differentiable = false;
    for (int i = 0; i < n_in; i++) {
        if (in[i] && ms_read_var(p, in[i], &values[i], err) != MS_OK)
            return ms_wrap(err, "%s", source->function);
        differentiable |= in[i] && !in[i]->stop_gradient;
    }
    for (int i = 0; i < n_out; i++)
        if (out[i] && out[i]->declared_dtype) {
            descs[i] = out[i]->declared_shape ? out[i]->desc : (ms_desc){.dtype = out[i]->desc.dtype, .ndim = -1};
            declared[i] = &descs[i];
        }

    ms_op *made = NULL;
    MS_TRY(ms_make_op(p, def, values, n_in, declared, n_out, attrs, &own, &made, err));
    for (int i = 0; i < n_out; i++)
        if (out[i] && check_declared(out[i], &made->out[i]->desc, err) != MS_OK)
            return ms_wrap(err, "%s", source->function);
    if (!MS_PUSH(&p->pool, p->ops, p->n_ops, made))
        return ms_no_memory(err);
    for (int i = 0; i < n_out; i++)
        if (out[i])
            write_var(out[i], made->out[i], differentiable);
    p->revision++;
    return MS_OK;
}

ms_op_list ms_take_ops(ms_program *p) {
    ms_op_list list = {p->ops, p->n_ops};
    p->ops = NULL;
    p->n_ops = 0;
    return list;
}
