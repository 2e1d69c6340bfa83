/* Calls the functions of a host's op. A kernel's operands are widened to float32 unless it takes 16 bits, and brought
 * to the host unless it runs on the GPU. */
#include "bindings/embed/op.h"

#include "ops/common.h"

enum { MOST_ARGS = 4 * MS_OP_OPERANDS };

static ms_dtype seen_dtype(const ms_host_op *op, ms_dtype dtype) {
    return ms_is_float(dtype) && !(op->given.flags & MS_TAKES_16_BITS) ? MS_F32 : dtype;
}

static ms_desc seen_desc(const ms_host_op *op, ms_desc desc) {
    desc.dtype = seen_dtype(op, desc.dtype);
    return desc;
}

static ms_status invoke(const ms_host_op *op, ms_op_function *function, ms_op_call call, const ms_attr *attrs,
                        ms_error *err) {
    ms_any values[MS_OP_OPERANDS];
    for (int i = 0; i < op->n_attrs; i++) {
        ms_attr_type type = op->attrs[i].type;
        values[i] = type == MS_ATTR_BOOL    ? ms_any_boolean(attrs[i].i)
                    : type == MS_ATTR_INT   ? ms_any_integer(attrs[i].i)
                    : type == MS_ATTR_FLOAT ? ms_any_number(attrs[i].f)
                                            : ms_any_text(attrs[i].s);
    }
    call.user = op->given.user;
    call.attributes = values;
    strcpy(err->message, "it failed");
    return err->code = function(&call, err);
}

static ms_status check_alike(const ms_host_op *op, const ms_desc *const *in, ms_error *err) {
    for (int i = 0; i < op->n_in; i++) {
        MS_TRY(ms_need_float(op->given.inputs[i], in[i], err));
        if (!ms_same_shape(in[i], in[0]) || seen_dtype(op, in[i]->dtype) != seen_dtype(op, in[0]->dtype))
            return ms_fail(err, MS_ESHAPE, "%s is %s, but must match %s, which is %s", op->given.inputs[i],
                           ms_desc_str(in[i]).text, op->given.inputs[0], ms_desc_str(in[0]).text);
    }
    return MS_OK;
}

static ms_status infer_forward(const ms_host_op *op, ms_infer *c, ms_error *err) {
    ms_array in[MS_OP_OPERANDS], out[MS_OP_OPERANDS];
    ms_dtype stored = MS_F32; /* the first float input's */
    for (int i = op->n_in - 1; i >= 0; i--) {
        ms_desc seen = seen_desc(op, *c->in[i]);
        in[i] = ms_array_of(&seen, NULL, false);
        stored = ms_is_float(seen.dtype) ? c->in[i]->dtype : stored;
    }
    for (int i = 0; i < op->n_out; i++)
        out[i] = in[0];
    MS_TRY(op->given.shapes ? invoke(op, op->given.shapes, (ms_op_call){.inputs = in, .outputs = out}, c->attrs, err)
                            : check_alike(op, c->in, err));
    for (int i = 0; i < op->n_out; i++) {
        if (ms_desc_of(&out[i], &c->out[i], err) != MS_OK)
            return ms_wrap(err, "%s", op->given.outputs[i]);
        if (out[i].type == MS_FLOAT64 || seen_dtype(op, c->out[i].dtype) != c->out[i].dtype)
            return ms_fail(err, MS_EDTYPE,
                           "its shape rule gave %s a float type that its kernel cannot write; use MS_FLOAT32",
                           op->given.outputs[i]);
        if (c->out[i].dtype == seen_dtype(op, stored))
            c->out[i].dtype = stored;
    }
    return op->given.placement ? ms_check_rule(op, c->in, c->out, err) : MS_OK;
}

/* A script can name the gradient op too, so what follows the inputs is checked against the outputs that they give. */
ms_status ms_infer_host_op(const ms_op_def *def, ms_infer *c, ms_error *err) {
    const ms_host_op *op = ms_host_op_of(def);
    if (!ms_is_backward(def))
        return infer_forward(op, c, err);
    ms_desc out[MS_OP_OPERANDS];
    ms_infer forward = *c;
    forward.out = out;
    MS_TRY(infer_forward(op, &forward, err));
    for (int i = op->n_in; i < c->n_in; i++)
        MS_TRY(ms_need_desc(def->inputs[i].name, c->in[i], &out[(i - op->n_in) % op->n_out], err));
    for (int i = 0; i < op->n_in; i++)
        c->out[i] = *c->in[i];
    return MS_OK;
}

size_t ms_host_op_workspace(const ms_op *call) {
    size_t bytes = 0;
    for (int i = 0; i < call->n_in + call->n_out; i++) {
        const ms_value *value = i < call->n_in ? call->in[i] : call->out[i - call->n_in];
        if (value && seen_dtype(ms_host_op_of(call->def), value->desc.dtype) != value->desc.dtype)
            bytes += ms_aligned((size_t)ms_numel(&value->desc) * sizeof(float));
    }
    return bytes;
}

/* An operand on its way to the kernel and back. Where a step is not needed, its addresses are the same. */
typedef struct operand {
    ms_desc stored, seen;
    void *data, *wide, *near; /* as stored; with the type that the kernel sees; and in the memory that it runs on */
} operand;

typedef struct launch {
    const ms_launch *c;
    const ms_host_op *op;
    operand all[MOST_ARGS]; /* the inputs, then the outputs */
    int count;
    bool staged;
} launch;

static ms_status place_operands(launch *l, ms_error *err) {
    const ms_launch *c = l->c;
    size_t widened = 0, staged = 0;
    for (int i = 0; i < l->count; i++) {
        const ms_arg *arg = i < c->n_in ? &c->in[i] : &c->out[i - c->n_in];
        operand *x = &l->all[i];
        *x = (operand){arg->desc, seen_desc(l->op, arg->desc), arg->data, arg->data, arg->data};
        size_t bytes = arg->data ? ms_aligned(ms_desc_bytes(&x->seen)) : 0;
        staged += bytes;
        if (arg->data && x->seen.dtype != arg->desc.dtype) {
            x->wide = x->near = (char *)c->workspace + widened;
            widened += bytes;
        }
    }
    if (!l->staged)
        return MS_OK;
    ms_tensor **staging = &l->op->home->staging;
    if (!*staging || ms_desc_bytes(&(*staging)->desc) < staged) {
        ms_tensor_release(*staging);
        *staging = NULL;
        MS_TRY(ms_tensor_new(c->context->host, &MS_DESC(MS_BOOL, (int64_t)staged), staging, err));
    }
    char *next = (*staging)->data;
    for (operand *x = l->all; x < l->all + l->count; x++)
        if (x->data) {
            x->near = next;
            next += ms_aligned(ms_desc_bytes(&x->seen));
        }
    return MS_OK;
}

static ms_status bring_inputs(const launch *l, ms_error *err) {
    ms_device *d = l->c->device;
    for (const operand *x = l->all; x < l->all + l->c->n_in; x++) {
        if (x->wide != x->data)
            MS_TRY(ms_cast_elements(d, x->wide, x->seen.dtype, x->data, &x->stored, err));
        if (l->staged)
            MS_TRY(d->ops->download(d, x->near, x->wide, ms_desc_bytes(&x->seen), err));
    }
    return l->staged ? d->ops->sync(d, err) : MS_OK;
}

static ms_status send_outputs(const launch *l, ms_error *err) {
    ms_device *d = l->c->device;
    for (const operand *x = l->all + l->c->n_in; x < l->all + l->count; x++) {
        if (l->staged && x->data)
            MS_TRY(d->ops->upload(d, x->wide, x->near, ms_desc_bytes(&x->seen), err));
        if (x->wide != x->data)
            MS_TRY(ms_cast_elements(d, x->data, x->stored.dtype, x->wide, &x->seen, err));
    }
    return l->staged ? d->ops->sync(d, err) : MS_OK; /* the next such op reuses the memory */
}

static ms_status run_kernel(const launch *l, ms_op_function *kernel, ms_error *err) {
    const ms_host_op *op = l->op;
    bool on_gpu = !l->c->device->is_host && !l->staged;
    ms_array arrays[MOST_ARGS], outputs[MS_OP_OPERANDS];
    for (int i = 0; i < l->count; i++)
        arrays[i] = ms_array_of(&l->all[i].seen, l->all[i].near, on_gpu);
    ms_op_call call = {
        .inputs = arrays, .outputs = arrays + op->n_in, .cuda_stream = on_gpu ? l->c->device->queue : NULL};
    if (ms_is_backward(l->c->op->def)) {
        ms_array *gradients = arrays + l->c->n_in;
        for (int i = 0; i < op->n_in; i++) /* an absent one has its shape too */
            gradients[i] = ms_array_of(&l->all[i].seen, l->all[l->c->n_in + i].near, on_gpu);
        for (int i = 0; i < op->n_out; i++) {
            outputs[i] = arrays[op->n_in + i];
            outputs[i].data =
                op->given.flags & MS_GRADIENT_READS_OUTPUTS ? arrays[op->n_in + op->n_out + i].data : NULL;
        }
        call.output_gradients = arrays + op->n_in;
        call.outputs = outputs;
        call.input_gradients = gradients;
    }
    return invoke(op, kernel, call, l->c->attrs, err);
}

/* A run that has begun must end on all ranks, so it goes on with zeros, and fails at its end as for a bad id. */
static ms_status raise_fault(const launch *l, ms_error *err) {
    const ms_launch *c = l->c;
    ms_device *d = c->device;
    ms_error cause = *err;
    ms_fault fault;
    for (int i = 0; i < c->n_out; i++)
        if (c->out[i].data)
            MS_TRY(d->ops->zero(d, c->out[i].data, ms_desc_bytes(&c->out[i].desc), err));
    MS_TRY(d->ops->download(d, &fault, c->guard.fault, sizeof fault, err));
    MS_TRY(d->ops->sync(d, err));
    if (fault.raised != 0)
        return MS_OK;
    l->op->home->fault = cause;
    fault = (ms_fault){.raised = 1, .op = c->guard.op};
    MS_TRY(d->ops->upload(d, c->guard.fault, &fault, sizeof fault, err));
    return d->ops->sync(d, err);
}

ms_status ms_explain_host_op(const ms_op *op, ms_error *err) {
    *err = ms_host_op_of(op->def)->home->fault;
    return err->code;
}

ms_status ms_launch_host_op(const ms_launch *c, ms_error *err) {
    const ms_host_op *op = ms_host_op_of(c->op->def);
    bool backward = ms_is_backward(c->op->def);
    ms_op_function *on_host = backward ? op->given.gradient : op->given.kernel;
    ms_op_function *on_gpu = backward ? op->given.cuda_gradient : op->given.cuda_kernel;
    launch l = {.c = c, .op = op, .count = c->n_in + c->n_out, .staged = !c->device->is_host && !on_gpu};
    MS_TRY(place_operands(&l, err));
    MS_TRY(bring_inputs(&l, err));
    if (run_kernel(&l, c->device->is_host || l.staged ? on_host : on_gpu, err) != MS_OK)
        return raise_fault(&l, err);
    return send_outputs(&l, err);
}
