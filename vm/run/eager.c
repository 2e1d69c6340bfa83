#include "vm/run/eager.h"

#include "vm/run/executor.h"

#include <stdio.h>

typedef struct eager {
    ms_context *ctx;
    ms_program *p; /* holds the op, and lends its pool */
    ms_op *op;
    ms_tensor *workspace;
    ms_peer *peers;
    int n_peers;
} eager;

static ms_status make_op(eager *e, const ms_op_def *def, ms_tensor *const *in, int n_in, const ms_attr *attrs,
                         const ms_source *source, int n_out, ms_error *err) {
    ms_value **values = MS_NEW(&e->p->pool, ms_value *, n_in);
    if (!values)
        return ms_no_memory(err);
    for (int i = 0; i < n_in; i++) {
        if (in[i] && !in[i]->device->is_host)
            return ms_fail(err, MS_EDEVICE, "%s: its inputs must be on the host", def->name);
        values[i] = in[i] ? ms_new_value(e->p, &in[i]->desc) : NULL;
        if (in[i] && !values[i])
            return ms_no_memory(err);
    }
    MS_TRY(ms_make_op(e->p, def, values, n_in, NULL, n_out, attrs, source, &e->op, err));
    if (e->op->n_out != n_out)
        return ms_fail(err, MS_EINVAL, "%s: it has %d outputs, not %d", def->name, e->op->n_out, n_out);
    if (ms_is_barrier(e->op))
        return ms_fail(err, MS_EINVAL, "%s: it keeps state in a scope, so it runs only in a program", def->name);
    return MS_OK;
}

static ms_status meet(eager *e, ms_error *err) {
    ms_context *ctx = e->ctx;
    ms_group *group = NULL;
    if (ms_find_group(ctx, (int)ms_op_attr(e->op, "ring_id")->i, &group, err) != MS_OK)
        return ms_wrap(err, "%s", ms_title_of(e->op));
    e->peers = MS_NEW(&e->p->pool, ms_peer, ctx->size);
    if (!e->peers)
        return ms_no_memory(err);
    for (int r = 0; r < ctx->size; r++)
        e->peers[r].rank = -1;
    ms_hash_collective(e->op, group, e->peers);
    e->n_peers = ms_pack_peers(e->peers, ctx->size);
    if (e->n_peers == 0)
        return MS_OK;
    char what[256];
    snprintf(what, sizeof what, "calling %s", ms_describe_collective(e->op).text);
    const char *hint = ms_op_attr(e->op, "peer") ? "a send waits for its peer's recv of the same shape and dtype"
                                                 : "the members of a group must make the same calls";
    return ms_handshake(ctx, e->peers, e->n_peers, what, hint, err);
}

static ms_status run(eager *e, ms_tensor *const *in, int n_in, uint64_t step, ms_tensor **out, ms_error *err) {
    const ms_op *op = e->op;
    ms_device *host = e->ctx->host;
    if (op->def->flags & MS_OP_VIEW)
        return ms_tensor_view(in[0], 0, &op->out[0]->desc, &out[0], err);
    ms_arg *args = MS_NEW(&e->p->pool, ms_arg, op->n_in + op->n_out);
    if (!args)
        return ms_no_memory(err);
    for (int i = 0; i < n_in; i++)
        if (in[i])
            args[i] = ms_arg_of(op->in[i], in[i]->data);
    for (int i = 0; i < op->n_out; i++) {
        MS_TRY(ms_tensor_new(host, &op->out[i]->desc, &out[i], err));
        args[op->n_in + i] = ms_arg_of(op->out[i], out[i]->data);
    }
    if (op->def->workspace)
        MS_TRY(ms_tensor_new(host, &MS_DESC(MS_BOOL, (int64_t)op->def->workspace(op)), &e->workspace, err));
    if (op->def->flags & MS_OP_COMMUNICATES)
        MS_TRY(meet(e, err));
    ms_fault fault = {0};
    const ms_launch call = {.in = args,
                            .out = args + op->n_in,
                            .n_in = op->n_in,
                            .n_out = op->n_out,
                            .attrs = op->attrs,
                            .device = host,
                            .kernels = host->kernels,
                            .workspace = e->workspace ? e->workspace->data : NULL,
                            .guard = {&fault, 0},
                            .seed = ~e->ctx->seed, /* apart from programs' streams */
                            .step = step,
                            .first_microbatch = true,
                            .context = e->ctx,
                            .op = op};
    ms_status status = ms_needs_launch(&call) ? op->def->launch(&call, err) : MS_OK;
    if (status == MS_OK && fault.raised != 0)
        status = ms_explain_fault(op, &fault, err);
    return status == MS_OK ? MS_OK : ms_wrap(err, "%s", ms_title_of(op));
}

ms_status ms_run_op(ms_context *ctx, const ms_op_def *def, ms_tensor *const *in, int n_in, const ms_attr *attrs,
                    uint64_t step, const ms_source *source, ms_tensor **out, int n_out, ms_error *err) {
    eager e = {.ctx = ctx};
    for (int i = 0; i < n_out; i++)
        out[i] = NULL;
    MS_TRY(ms_program_new(ctx->ops, ctx, &e.p, err));
    ms_status status = make_op(&e, def, in, n_in, attrs, source, n_out, err);
    if (status == MS_OK)
        status = run(&e, in, n_in, step, out, err);
    for (int i = 0; i < n_out && status != MS_OK; i++) {
        ms_tensor_release(out[i]);
        out[i] = NULL;
    }
    ms_tensor_release(e.workspace);
    ms_program_free(e.p);
    return status;
}
