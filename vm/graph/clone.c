/* A copy of a program, whose variables and values have the same ids. */
#include "vm/graph/edit.h"

static ms_value *counterpart(const ms_program *copy, const ms_value *value) {
    return value ? copy->values[value->id] : NULL;
}

static ms_status copy_op(ms_program *copy, const ms_op *op, bool for_test, ms_error *err) {
    int n_attrs = ms_attr_count(op->def);
    ms_op *twin = ms_pool_copy(&copy->pool, op, sizeof *op);
    ms_value **slots = MS_NEW(&copy->pool, ms_value *, op->n_in + op->n_out);
    ms_attr *attrs = ms_pool_copy(&copy->pool, op->attrs, (size_t)n_attrs * sizeof *attrs);
    if (!twin || !slots || !attrs || !ms_own_source(copy, &twin->source) ||
        !MS_PUSH(&copy->pool, copy->ops, copy->n_ops, twin))
        return ms_no_memory(err);
    twin->in = slots;
    twin->out = slots + op->n_in;
    twin->attrs = attrs;
    for (int i = 0; i < n_attrs; i++)
        MS_TRY(ms_own_attr(copy, &attrs[i], err));
    ms_attr *is_test = (ms_attr *)ms_op_attr(twin, "is_test");
    if (for_test && is_test)
        is_test->i = is_test->given = true;
    for (int i = 0; i < op->n_in; i++) {
        twin->in[i] = counterpart(copy, op->in[i]);
        /* What a dropped op wrote is now whatever its variable holds at this point. */
        if (op->in[i] && op->in[i]->producer && !twin->in[i]->producer) {
            if (!twin->in[i]->var)
                return ms_fail(err, MS_EINVAL, "clone: %s reads the result of a backward op", ms_title_of(op));
            MS_TRY(ms_read_var(copy, twin->in[i]->var, &twin->in[i], err));
        }
    }
    for (int i = 0; i < op->n_out; i++) {
        ms_value *out = twin->out[i] = copy->values[op->out[i]->id];
        out->producer = twin;
        if (out->var)
            out->var->current = out;
    }
    return MS_OK;
}

static ms_status copy_all(ms_program *copy, const ms_program *p, bool for_test, ms_error *err) {
    for (int i = 0; i < p->n_values; i++)
        if (!ms_new_value(copy, &p->values[i]->desc))
            return ms_no_memory(err);
    for (int i = 0; i < p->n_vars; i++) {
        ms_var *var = ms_pool_copy(&copy->pool, p->vars[i], sizeof *var);
        if (!var || !ms_own_string(copy, &var->name) || !ms_own_string(copy, &var->origin) ||
            !MS_PUSH(&copy->pool, copy->vars, copy->n_vars, var) ||
            !ms_names_add(&copy->names, &copy->pool, var->name, var))
            return ms_no_memory(err);
        var->initial = var->current = counterpart(copy, var->initial);
    }
    for (int i = 0; i < p->n_values; i++) {
        const ms_value *value = p->values[i];
        copy->values[i]->var = value->var ? copy->vars[value->var->id] : NULL;
        copy->values[i]->like = counterpart(copy, value->like);
        copy->values[i]->settles = value->settles;
    }
    for (int i = 0; i < p->n_ops; i++)
        if (!for_test || !(p->ops[i]->source.role & (MS_BACKWARD | MS_OPTIMIZE | MS_LR_SCHEDULE)))
            MS_TRY(copy_op(copy, p->ops[i], for_test, err));
    /* Two gradients may be one value, which names only one of them. */
    for (int i = 0; i < p->n_vars; i++) {
        ms_value *current = counterpart(copy, p->vars[i]->current);
        if (current && current->producer)
            copy->vars[i]->current = current;
    }
    return MS_OK;
}

ms_status ms_program_clone(const ms_program *p, bool for_test, ms_program **out, ms_error *err) {
    ms_program *copy = NULL;
    MS_TRY(ms_program_new(p->registry, p->context, &copy, err));
    if (copy_all(copy, p, for_test, err) != MS_OK) {
        ms_program_free(copy);
        return err->code;
    }
    *out = copy;
    return MS_OK;
}
