/* Replays a job's launches. It allocates nothing, and never waits for the device. */
#include "vm/runtime/executor.h"

#include "vm/runtime/optimizer.h"

#include <inttypes.h>
#include <string.h>

typedef struct microbatch {
    int64_t first_row, rows; /* within this rank's rows */
    bool first, last;
} microbatch;

void *ms_job_address(const ms_job *job, const ms_run *run, const ms_value *value) {
    const ms_location *at = &job->memory.values[value->id];
    switch (at->home) {
    case MS_IN_SCOPE: return job->entries[at->index]->tensor->data;
    case MS_IN_GRADIENT: return ms_optimizer_gradient(run->optimizer, at->index);
    case MS_IN_LOSS_SCALE: return (void *)ms_optimizer_loss_scale(run->optimizer);
    default: return job->arena + at->offset;
    }
}

ms_arg ms_arg_of(const ms_value *value, void *data) {
    ms_arg arg = {.data = data, .desc = value->desc};
    memcpy(arg.offset, value->offset, sizeof arg.offset);
    memcpy(arg.whole, value->whole, sizeof arg.whole);
    arg.pitch = arg.desc.ndim ? arg.desc.dims[arg.desc.ndim - 1] : 1;
    return arg;
}

static ms_arg arg_for(const ms_job *job, const ms_run *run, const ms_value *value, const microbatch *m) {
    if (!value)
        return (ms_arg){0};
    ms_arg arg = ms_arg_of(value, ms_job_address(job, run, value));
    if (value->batch_dim >= 0) {
        arg.desc.dims[value->batch_dim] = m->rows * value->batch_unit;
        arg.offset[value->batch_dim] += m->first_row * value->batch_unit;
        arg.pitch = arg.desc.dims[arg.desc.ndim - 1];
    }
    if (job->memory.values[value->id].pitch)
        arg.pitch = job->memory.values[value->id].pitch;
    return arg;
}

bool ms_needs_launch(const ms_launch *call) {
    bool writes = ms_has_effect(call->op);
    for (int i = 0; i < call->n_out; i++)
        writes |= call->out[i].data && ms_numel(&call->out[i].desc) > 0;
    return writes && !(call->op->def->flags & MS_OP_VIEW);
}

ms_status ms_explain_fault(const ms_op *op, const ms_fault *fault, ms_error *err) {
    const char *text = op->def->fault ? op->def->fault : "index", *way_out = strchr(text, '|');
    return ms_fail(err, MS_EDATA, "%.*s %" PRId64 " is outside 0 to %" PRId64 "%s%s", (int)strcspn(text, "|"), text,
                   fault->value, fault->limit - 1, way_out ? "; " : "", way_out ? way_out + 1 : "");
}

static ms_status launch(ms_job *job, const ms_run *run, int at, const microbatch *m, ms_error *err) {
    const ms_op *op = job->lowered.program->ops[at];
    ms_context *ctx = job->ctx;
    ms_arg *in = job->args, *out = job->args + op->n_in;
    for (int i = 0; i < op->n_in; i++)
        in[i] = arg_for(job, run, op->in[i], m);
    for (int i = 0; i < op->n_out; i++) {
        out[i] = arg_for(job, run, op->out[i], m);
        ms_carry carry = op->out[i] ? op->out[i]->carry : MS_CARRY_NONE;
        if (op->addend && op->addend[i])
            out[i].addend = ms_job_address(job, run, op->addend[i]);
        else if (carry == MS_CARRY_SUM_MORE || (carry == MS_CARRY_SUM && !m->first))
            out[i].addend = out[i].data;
    }
    const ms_launch call = {.in = in,
                            .out = out,
                            .n_in = op->n_in,
                            .n_out = op->n_out,
                            .attrs = op->attrs,
                            .device = ctx->device,
                            .kernels = ctx->device->kernels,
                            .workspace = job->arena + job->memory.workspaces[at],
                            .guard = {(ms_fault *)(void *)job->arena, at},
                            .seed = ctx->seed,
                            .step = run->step,
                            .first_microbatch = m->first,
                            .last_microbatch = m->last,
                            .context = ctx,
                            .scope = run->scope,
                            .optimizer = run->optimizer,
                            .op = op};
    if (ms_needs_launch(&call) && op->def->launch(&call, err) != MS_OK)
        return ms_blame(op, err);
    return MS_OK;
}

/* Gradients are handed over as they are finished, so that their reduction overlaps the rest of backward. */
static ms_status hand_over(const ms_job *job, const ms_run *run, const ms_op *op, bool *reducing, ms_error *err) {
    for (int i = 0; i < op->n_out; i++)
        if (op->out[i] && job->finishes[op->out[i]->id]) {
            MS_TRY(ms_optimizer_ready(run->optimizer, job->finishes[op->out[i]->id] - 1, err));
            *reducing = true;
        }
    return *reducing ? ms_optimizer_progress(run->optimizer, err) : MS_OK;
}

ms_status ms_execute(ms_job *job, const ms_run *run, ms_error *err) {
    const ms_lowered *lowered = &job->lowered;
    const ms_program *p = lowered->program;
    bool reducing = false;
    for (int begin = 0, end = 0; begin < p->n_ops; begin = end) {
        ms_phase phase = p->ops[begin]->phase;
        while (end < p->n_ops && p->ops[end]->phase == phase)
            end++;
        int count = phase == MS_EACH_MICROBATCH ? lowered->microbatches : 1;
        for (int i = 0; i < count; i++) {
            microbatch m = {i * lowered->micro_rows, lowered->micro_rows, i == 0, i + 1 == count};
            if (m.rows > lowered->rows - m.first_row)
                m.rows = lowered->rows - m.first_row;
            for (int at = begin; at < end; at++) {
                MS_TRY(launch(job, run, at, &m, err));
                if (m.last && job->n_trainable)
                    MS_TRY(hand_over(job, run, p->ops[at], &reducing, err));
            }
        }
    }
    return MS_OK;
}
