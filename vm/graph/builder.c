#include "vm/graph/edit.h"

#include <stdarg.h>
#include <stdio.h>

ms_value *ms_builder_fail(ms_builder *b, ms_status code, const char *format, ...) {
    if (b->status != MS_OK)
        return NULL;
    va_list args;
    va_start(args, format);
    vsnprintf(b->err->message, sizeof b->err->message, format, args);
    va_end(args);
    b->status = b->err->code = code;
    return NULL;
}

void *ms_builder_alloc(ms_builder *b, size_t bytes) {
    void *memory = b->status == MS_OK ? ms_pool_alloc(&b->program->pool, bytes) : NULL;
    if (!memory)
        ms_builder_fail(b, MS_ENOMEM, "out of memory");
    return memory;
}

void ms_push_op(ms_builder *b, ms_op *op) {
    ms_program *p = b->program;
    if (b->status == MS_OK && !MS_PUSH(&p->pool, p->ops, p->n_ops, op))
        ms_builder_fail(b, MS_ENOMEM, "out of memory");
}

static const ms_op_def *find(ms_builder *b, const char *type) {
    const ms_op_def *def = NULL;
    if (b->status == MS_OK)
        b->status = ms_find_op(b->program->registry, type, &def, b->err);
    return def;
}

static ms_value *push(ms_builder *b, ms_op *op) {
    if (b->status != MS_OK)
        return NULL;
    op->phase = b->phase;
    op->segment = b->segment;
    ms_push_op(b, op);
    return b->status == MS_OK && op->n_out ? op->out[0] : NULL;
}

ms_value *ms_emit(ms_builder *b, const char *type, ms_value *const *in, int n_in, const ms_attr *attrs) {
    const ms_op_def *def = find(b, type);
    if (!def)
        return NULL;
    ms_op *op = NULL;
    b->status = ms_make_op(b->program, def, in, n_in, NULL, 0, attrs, &b->source, &op, b->err);
    return push(b, op);
}

/* Lists the attributes that `like` was given, and that `def` has too. `attrs` is zeroed. */
static const ms_attr *shared_attrs(const ms_op_def *def, const ms_op *like, ms_attr *attrs) {
    for (int i = 0, n = 0, count = ms_attr_count(def); i < count; i++) {
        const ms_attr *attr = ms_op_attr(like, def->attrs[i].name);
        if (attr && attr->given)
            attrs[n++] = *attr;
    }
    return attrs;
}

ms_value *ms_emit_like(ms_builder *b, const char *type, ms_value *const *in, int n_in, const ms_op *like) {
    const ms_op_def *def = find(b, type);
    ms_attr attrs[MS_MAX_ATTRS + 1] = {{0}};
    return def ? ms_emit(b, type, in, n_in, shared_attrs(def, like, attrs)) : NULL;
}

/* The shapes that an op's rule relates. With a stencil those are the logical ones, since blocks have halos. */
static ms_desc desc_for(const ms_op_def *def, const ms_value *value) {
    return def->stencil ? ms_whole_desc(value) : value->desc;
}

ms_op *ms_substitute(ms_builder *b, const ms_op_def *def, ms_value *const *in, int n_in, ms_value *const *out,
                     const ms_op *like) {
    ms_attr attrs[MS_MAX_ATTRS + 1] = {{0}};
    ms_op *op = NULL;
    ms_error refusal;
    ms_value logical[MS_MAX_SLOTS], *seen[MS_MAX_SLOTS] = {0};
    for (int i = 0; def->stencil && i < n_in; i++)
        if (in[i]) {
            logical[i] = (ms_value){.desc = desc_for(def, in[i])};
            seen[i] = &logical[i];
        }
    ms_status status = ms_make_op(b->program, def, def->stencil ? seen : in, n_in, NULL, 0,
                                  shared_attrs(def, like, attrs), &like->source, &op, &refusal);
    if (status == MS_ENOMEM)
        ms_builder_fail(b, MS_ENOMEM, "out of memory");
    if (status != MS_OK)
        return NULL;
    for (int i = 0; i < n_in; i++)
        op->in[i] = in[i];
    for (int i = 0; i < op->n_out; i++) {
        ms_desc wanted = desc_for(def, out[i]);
        if (!ms_same_desc(&op->out[i]->desc, &wanted))
            return NULL;
    }
    for (int i = 0; i < op->n_out; i++)
        ms_set_output(op, i, out[i]);
    op->phase = like->phase;
    op->segment = like->segment;
    return op;
}

/* A new output of `op` that is otherwise a copy of `like`. */
static ms_value *twin(ms_builder *b, const ms_value *like, ms_op *op) {
    ms_value *value = ms_new_value(b->program, &like->desc);
    if (!value)
        return ms_builder_fail(b, MS_ENOMEM, "out of memory");
    int id = value->id;
    *value = *like;
    value->id = id;
    value->producer = op;
    value->var = NULL;
    value->carry = MS_CARRY_NONE;
    return value;
}

static ms_op *new_op(ms_builder *b, const ms_op *model, ms_value *const *in) {
    ms_op *op = MS_BUILD_NEW(b, ms_op, 1);
    ms_value **slots = MS_BUILD_NEW(b, ms_value *, model->n_in + model->n_out);
    if (!op || !slots)
        return NULL;
    *op = *model;
    op->in = slots;
    op->out = slots + model->n_in;
    for (int i = 0; i < op->n_in; i++)
        op->in[i] = in[i];
    return op;
}

ms_op *ms_duplicate_op(ms_builder *b, const ms_op *op) {
    ms_op *copy = new_op(b, op, op->in);
    for (int i = 0; copy && i < op->n_out; i++)
        copy->out[i] = twin(b, op->out[i], copy);
    return b->status == MS_OK ? copy : NULL;
}

ms_value *ms_emit_as(ms_builder *b, const char *type, ms_value *const *in, int n_in, const ms_attr *attrs,
                     const ms_value *like) {
    const ms_op_def *def = find(b, type);
    ms_op *op = def ? new_op(b, &(ms_op){.def = def, .n_in = n_in, .n_out = 1, .source = b->source}, in) : NULL;
    if (!op)
        return NULL;
    b->status = ms_resolve_attrs(b->program, def, attrs, &op->attrs, b->err);
    op->out[0] = twin(b, like, op);
    return push(b, op);
}

void ms_change_op(ms_builder *b, ms_op *op, const char *type, const ms_attr *attrs) {
    const ms_op_def *def = find(b, type);
    if (!def)
        return;
    op->def = def;
    b->status = ms_resolve_attrs(b->program, def, attrs, &op->attrs, b->err);
}

ms_value *ms_output(const ms_value *first, int index) {
    return first ? first->producer->out[index] : NULL;
}

ms_value *ms_emit_fill(ms_builder *b, const ms_desc *desc, double value) {
    return ms_emit(
        b, "fill_constant", MS_NO_INPUTS,
        MS_ATTRS(MS_INTS("shape", desc->dims, desc->ndim), MS_INT("dtype", desc->dtype), MS_FLOAT("value", value)));
}

ms_value *ms_emit_cast(ms_builder *b, ms_value *x, ms_dtype dtype) {
    if (!x || x->desc.dtype == dtype)
        return x;
    return ms_emit(b, "cast", MS_IN(x), MS_ATTRS(MS_INT("dtype", dtype)));
}
