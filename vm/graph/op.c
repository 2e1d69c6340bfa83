/* Looking things up in op definitions, and helpers for their launches. */
#include "vm/base/hash.h"
#include "vm/graph/edit.h"
#include "vm/graph/routing.h"

#include <ctype.h>
#include <stdio.h>

static ms_status unknown_op(const ms_registry *registry, const char *name, ms_error *err) {
    enum { MOST_SUGGESTED = 512 };
    const char *names[MOST_SUGGESTED];
    int count = 0;
    for (const ms_registry *r = registry; r; r = r->parent)
        for (int i = 0; i < r->count && count < MOST_SUGGESTED; i++)
            if (!(r->defs[i]->flags & MS_OP_INTERNAL))
                names[count++] = r->defs[i]->name;
    return ms_fail(err, MS_EINVAL, "unknown op '%s'%s", name, ms_suggest(name, names, count).text);
}

ms_status ms_find_op(const ms_registry *registry, const char *name, const ms_op_def **out, ms_error *err) {
    for (const ms_registry *r = registry; r; r = r->parent)
        for (int i = 0; i < r->count; i++)
            if (r->defs[i]->name[0] == name[0] && strcmp(r->defs[i]->name, name) == 0) {
                *out = r->defs[i];
                return MS_OK;
            }
    return unknown_op(registry, name, err);
}

int ms_slot_count(const ms_slot *slots) {
    int count = 0;
    while (count < MS_MAX_SLOTS && slots[count].name)
        count++;
    return count;
}

int ms_attr_count(const ms_op_def *def) {
    int count = 0;
    while (def->attrs && def->attrs[count].name)
        count++;
    return count;
}

static ms_status unknown(const ms_op_def *def, const char *kind, const char *name, const char *const *names, int count,
                         ms_error *err) {
    char known[1024] = "none";
    for (int i = 0, used = 0; i < count && used < (int)sizeof known; i++)
        used += snprintf(known + used, sizeof known - (size_t)used, "%s%s", i ? ", " : "", names[i]);
    return ms_fail(err, MS_EINVAL, "%s: unknown %s '%s' (it has %s)%s", def->name, kind, name, known,
                   ms_suggest(name, names, count).text);
}

static bool same_slot(const char *a, const char *b) {
    for (;; a++, b++) {
        a += strspn(a, "_");
        b += strspn(b, "_");
        if (tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return false;
        if (!*a)
            return true;
    }
}

ms_status ms_find_slot(const ms_op_def *def, bool output, const char *name, int *out, ms_error *err) {
    const ms_slot *slots = output ? def->outputs : def->inputs;
    const char *names[MS_MAX_SLOTS] = {0};
    int count = ms_slot_count(slots);
    for (int i = 0; i < count; i++) {
        names[i] = slots[i].name;
        if (same_slot(name, names[i])) {
            *out = i;
            return MS_OK;
        }
    }
    return unknown(def, output ? "output" : "input", name, names, count, err);
}

ms_status ms_find_attr(const ms_op_def *def, const char *name, int *out, ms_error *err) {
    const char *names[MS_MAX_ATTRS] = {0};
    int count = ms_attr_count(def);
    for (int i = 0; i < count; i++) {
        names[i] = def->attrs[i].name;
        if (strcmp(name, names[i]) == 0) {
            *out = i;
            return MS_OK;
        }
    }
    return unknown(def, "attribute", name, names, count, err);
}

const ms_attr *ms_op_attr(const ms_op *op, const char *name) {
    for (int i = 0, count = ms_attr_count(op->def); i < count; i++)
        if (strcmp(op->def->attrs[i].name, name) == 0)
            return &op->attrs[i];
    return NULL;
}

bool ms_can_accumulate(const ms_op *op, int output, ms_dtype dtype) {
    if (dtype == op->out[output]->desc.dtype)
        return ms_in_mask(op->def->accumulates, output);
    for (int i = 0; i < op->n_in; i++)
        if (op->in[i] && ms_in_mask(op->def->forbids_wide, i))
            return false;
    return dtype == MS_F32 && ms_in_mask(op->def->accumulates_wide, output);
}

bool ms_op_is(const ms_op *op, const char *type) {
    return op && strcmp(op->def->name, type) == 0;
}

ms_status ms_blame(const ms_op *op, ms_error *err) {
    if (op->source.origin)
        return ms_wrap(err, "%s: %s", op->source.origin, ms_title_of(op));
    return ms_wrap(err, "%s", ms_title_of(op));
}

ms_cost ms_op_cost(const ms_op *op) {
    ms_cost cost = {0};
    if (op->def->flags & MS_OP_VIEW)
        return cost;
    for (int i = 0; i < op->n_in; i++)
        cost.bytes += ms_expected_bytes(op->in[i]);
    for (int i = 0; i < op->n_out; i++)
        if (op->out[i]) {
            cost.bytes += ms_expected_bytes(op->out[i]);
            cost.flops += (double)ms_numel(&op->out[i]->desc) * ms_expected_share(op->out[i]);
        }
    if (op->def->flops)
        cost.flops = op->def->flops(op) * ms_expected_share(op->n_in ? op->in[0] : NULL);
    return cost;
}

ms_strided ms_strided_of(const ms_arg *x) {
    /* A map only ever copies or clears bins. */
    ms_strided view = {.data = x->data, .dtype = x->desc.dtype == MS_BINS ? MS_I64 : x->desc.dtype};
    ms_dense_strides(&x->desc, view.strides);
    return view;
}

ms_window ms_window_of(const ms_arg *x) {
    ms_window window = {.ndim = x->desc.ndim};
    memcpy(window.dims, x->desc.dims, sizeof window.dims);
    memcpy(window.offset, x->offset, sizeof window.offset);
    memcpy(window.whole, x->whole, sizeof window.whole);
    return window;
}

ms_random_key ms_random_key_of(const ms_launch *c) {
    const ms_attr *seed = ms_op_attr(c->op, "seed"), *name = ms_op_attr(c->op, "name");
    if (seed && seed->given)
        return (ms_random_key){ms_hash_int(0, seed->i), 0, NULL};
    return (ms_random_key){ms_hash_string(c->seed, name && name->s ? name->s : ""), c->step, c->device_step};
}
