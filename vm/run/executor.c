/* Makes a job's launches. It allocates nothing, and waits for the device only in a profile or for a tally. */
#include "vm/run/executor.h"

#include "vm/ranks/wait.h"
#include "vm/run/optimizer.h"
#include "vm/run/staging.h"
#include "vm/run/transfer.h"

#include <inttypes.h>
#include <string.h>

char *ms_job_slot(const ms_job *job, ms_slots slots, int index) {
    return job->arena + slots.start + (size_t)index * slots.bytes;
}

void *ms_job_address(const ms_job *job, const ms_run *run, const ms_value *value) {
    const ms_location *at = &job->memory.values[value->id];
    switch (at->home) {
    case MS_IN_FRAME: return ms_job_slot(job, job->memory.frames[at->index], job->action.frame) + at->offset;
    case MS_IN_INBOX: return ms_job_slot(job, job->memory.boxes, job->action.inbox) + at->offset;
    case MS_IN_OUTBOX: return ms_job_slot(job, job->memory.boxes, job->action.outbox) + at->offset;
    case MS_IN_SCOPE: return job->entries[at->index]->tensor->data;
    case MS_IN_GRADIENT: return ms_optimizer_accumulator(run->optimizer, at->index);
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

static ms_arg arg_for(const ms_job *job, const ms_run *run, const ms_value *value) {
    if (!value)
        return (ms_arg){0};
    ms_arg arg = ms_arg_of(value, ms_job_address(job, run, value));
    if (value->tally)
        arg.counts = &job->counts[value->tally->id * job->n_frames + job->action.frame];
    if (value->batch_dim >= 0 && arg.counts) {
        arg.desc.dims[value->batch_dim] = arg.counts->live;
    } else if (value->batch_dim >= 0) {
        int64_t full = job->lowered.micro_rows, all = job->lowered.rows, first = job->action.microbatch * full;
        first = first < all ? first : all;
        arg.desc.dims[value->batch_dim] = (all - first < full ? all - first : full) * value->batch_unit;
        arg.offset[value->batch_dim] += first * value->batch_unit;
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
    if (op->def->explain)
        return op->def->explain(op, err);
    const char *text = op->def->fault ? op->def->fault : "index", *way_out = strchr(text, '|');
    return ms_fail(err, MS_EDATA, "%.*s %" PRId64 " is outside 0 to %" PRId64 "%s%s", (int)strcspn(text, "|"), text,
                   fault->value, fault->limit - 1, way_out ? "; " : "", way_out ? way_out + 1 : "");
}

/* The parameter whose gradient this is a part of, or -1. */
static int gradient_index(const ms_job *job, const ms_value *value) {
    const ms_location *at = value ? &job->memory.values[value->id] : NULL;
    return at && at->home == MS_IN_GRADIENT ? at->index : -1;
}

/* A sum's first term replaces what the last run left there. */
static bool continues_sum(const ms_job *job, const ms_op *op, const ms_value *value) {
    int parameter = gradient_index(job, value);
    return parameter >= 0 ? job->parts_done[parameter] > 0
                          : value && value->carry == MS_CARRY_SUM && job->begun[op->segment];
}

size_t ms_job_most_events(const ms_job *job) {
    const ms_lowered *l = &job->lowered;
    size_t each = 3 * (size_t)l->program->n_ops; /* an op, and the progress and the reduction that follow it */
    return each * (size_t)l->microbatches + (size_t)(l->pipeline ? l->pipeline->n_actions : 0) - MS_EVENT_FETCH;
}

ms_status ms_record_event(const ms_job *job, const ms_run *run, int what, ms_error *err) {
    if (!run->events)
        return MS_OK;
    MS_TRY(job->device->ops->sync(job->device, err));
    run->events[(*run->n_events)++] = (ms_profile_event){ms_now(), what, job->action.microbatch};
    return MS_OK;
}

static void note_start(ms_job *job, const ms_started *started) {
    if (started->ticket) {
        job->in_flight++;
        job->busy = started->comm;
    }
}

ms_status ms_job_start(ms_job *job, ms_comm *comm, const ms_collective *call, ms_started *out, ms_error *err) {
    *out = (ms_started){.comm = comm};
    MS_TRY(ms_comm_start(comm, call, &out->ticket, err));
    note_start(job, out);
    return MS_OK;
}

ms_status ms_job_wait(ms_job *job, ms_started *started, ms_error *err) {
    ms_ticket ticket = started->ticket;
    started->ticket = 0;
    job->in_flight -= ticket != 0;
    return ms_comm_wait(started->comm, ticket, err);
}

/* The arguments are good until the next call. */
static ms_launch launch_of(ms_job *job, const ms_run *run, const ms_op *op, int at) {
    ms_context *ctx = job->ctx;
    ms_arg *in = job->args, *out = job->args + op->n_in;
    for (int i = 0; i < op->n_in; i++)
        in[i] = arg_for(job, run, op->in[i]);
    for (int i = 0; i < op->n_out; i++) {
        out[i] = arg_for(job, run, op->out[i]);
        if (op->addend && op->addend[i])
            out[i].addend = ms_job_address(job, run, op->addend[i]);
        else if (continues_sum(job, op, op->out[i]))
            out[i].addend = out[i].data;
    }
    return (ms_launch){.in = in,
                       .out = out,
                       .n_in = op->n_in,
                       .n_out = op->n_out,
                       .attrs = job->staged_attrs[at] ? job->staged_attrs[at] : op->attrs,
                       .device = ctx->device,
                       .kernels = ctx->device->kernels,
                       .workspace = job->arena + job->memory.workspaces[at],
                       .guard = {&ms_head_of(job)->fault, at},
                       .seed = ctx->seed,
                       .device_step = &ms_head_of(job)->step,
                       .first_microbatch = job->action.microbatch == 0,
                       .context = ctx,
                       .scope = run->scope,
                       .optimizer = run->optimizer,
                       .started = op->wait ? &job->started[op->out[0]->id] : NULL,
                       .op = op};
}

static ms_status launch(ms_job *job, const ms_run *run, const ms_op *op, int at, ms_error *err) {
    const ms_launch call = launch_of(job, run, op, at);
    if (!ms_needs_launch(&call))
        return MS_OK;
    if (op->def->launch(&call, err) != MS_OK)
        return ms_blame(op, err);
    if (call.started)
        note_start(job, call.started);
    return ms_record_event(job, run, at, err);
}

static ms_status wait_for(ms_job *job, const ms_run *run, const ms_op *start, int at, ms_error *err) {
    const ms_launch call = launch_of(job, run, start, at);
    if (ms_job_wait(job, &job->started[start->out[0]->id], err) != MS_OK || start->def->finish(&call, err) != MS_OK)
        return ms_blame(start, err);
    return ms_record_event(job, run, at, err);
}

static ms_status make_progress(ms_job *job, const ms_run *run, ms_error *err) {
    if (!job->in_flight || !job->busy->ops->progress)
        return MS_OK;
    MS_TRY(ms_comm_progress(job->busy, err));
    return ms_record_event(job, run, MS_EVENT_PROGRESS, err);
}

/* Gradients are handed over as they are finished, so that their reduction overlaps the rest of backward. */
static ms_status hand_over(ms_job *job, const ms_run *run, const ms_op *op, ms_error *err) {
    for (int i = 0; i < op->n_out; i++) {
        int parameter = gradient_index(job, op->out[i]);
        if (parameter >= 0 && ++job->parts_done[parameter] == job->parts[parameter] * job->lowered.microbatches) {
            MS_TRY(ms_optimizer_ready(run->optimizer, parameter, err));
            job->reducing = true;
        }
    }
    if (!job->reducing)
        return MS_OK;
    MS_TRY(ms_optimizer_progress(run->optimizer, err));
    return job->together ? ms_record_event(job, run, MS_EVENT_REDUCE, err) : MS_OK;
}

static ms_status run_range(ms_job *job, const ms_run *run, ms_range range, ms_error *err) {
    for (int at = range.begin; at < range.end; at++) {
        const ms_op *op = job->lowered.program->ops[at];
        MS_TRY(op->start ? wait_for(job, run, op->start, at, err) : launch(job, run, op, at, err));
        MS_TRY(make_progress(job, run, err));
        MS_TRY(hand_over(job, run, op, err));
    }
    return MS_OK;
}

static ms_status run_part(ms_job *job, const ms_run *run, ms_part part, ms_error *err) {
    int segment = ms_segment_of(job->action.stage, part);
    if (job->lowered.pipeline)
        MS_TRY(ms_await_boxes(job, run, err));
    MS_TRY(run_range(job, run, job->segments[segment], err));
    job->begun[segment] = true;
    return MS_OK;
}

static ms_status act(ms_job *job, const ms_run *run, ms_error *err) {
    switch (job->action.kind) {
    case MS_RUN_FORWARD: return run_part(job, run, MS_PART_FORWARD, err);
    case MS_RUN_BACKWARD_INPUT: return run_part(job, run, MS_PART_INPUT, err);
    case MS_RUN_BACKWARD_WEIGHT: return run_part(job, run, MS_PART_WEIGHT, err);
    case MS_RUN_BACKWARD:
        MS_TRY(run_part(job, run, MS_PART_INPUT, err));
        return run_part(job, run, MS_PART_WEIGHT, err);
    default: return ms_transfer(job, run, err);
    }
}

static ms_status run_phases(ms_job *job, const ms_run *run, ms_error *err) {
    const ms_pipeline *pipeline = job->lowered.pipeline;
    memset(job->parts_done, 0, (size_t)job->n_trainable * sizeof *job->parts_done);
    memset(job->begun, 0, (size_t)job->n_segments * sizeof *job->begun);
    job->reducing = false;
    job->action = (ms_action){0};
    MS_TRY(run_range(job, run, job->before, err));
    if (pipeline)
        MS_TRY(ms_begin_transfers(job, err));
    /* Without a pipeline the whole loop, backward too, is one segment. */
    for (int i = 0; i < (pipeline ? pipeline->n_actions : job->lowered.microbatches); i++) {
        job->action = pipeline ? pipeline->actions[i] : (ms_action){.kind = MS_RUN_FORWARD, .microbatch = i};
        MS_TRY(act(job, run, err));
    }
    if (pipeline)
        MS_TRY(ms_end_transfers(job, run, err));
    return run_range(job, run, job->after, err);
}

static ms_status begin_gradients(ms_job *job, const ms_run *run, ms_error *err) {
    ms_device *d = job->device;
    MS_TRY(ms_optimizer_expect_bins(run->optimizer, job->lowered.bin_width, err));
    MS_TRY(ms_optimizer_begin(run->optimizer, job->lowered.left_partial != 0, err));
    for (int i = 0; i < job->n_trainable; i++)
        if (job->unreached_bytes[i] >= 0) {
            MS_TRY(d->ops->zero(d, ms_optimizer_accumulator(run->optimizer, i), (size_t)job->unreached_bytes[i], err));
            MS_TRY(ms_optimizer_ready(run->optimizer, i, err));
        }
    return MS_OK;
}

static ms_status store_variables(ms_job *job, const ms_run *run, ms_error *err) {
    for (const ms_port *port = job->lowered.ports; port < job->lowered.ports + job->lowered.n_ports; port++) {
        if (port->kind != MS_PORT_STORE || !port->last)
            continue;
        void *data = ms_job_address(job, run, port->value), *stored = job->entries[port->var->id]->tensor->data;
        if (data != stored)
            MS_TRY(job->device->ops->copy(job->device, stored, data, ms_desc_bytes(&port->value->desc), err));
    }
    return MS_OK;
}

static ms_status update(ms_job *job, const ms_run *run, ms_error *err) {
    const ms_run_head *head = ms_head_of(job);
    const float *scored = NULL;
    for (const ms_port *port = job->lowered.ports; port < job->lowered.ports + job->lowered.n_ports; port++)
        if (port->kind == MS_PORT_SCORED)
            scored = ms_job_address(job, run, port->value);
    const ms_hyper hyper = {.update = run->hyper->update,
                            .loss_scale = run->hyper->loss_scale,
                            .device_lr = &head->lr,
                            .device_decay = &head->weight_decay};
    MS_TRY(ms_optimizer_queue_update(run->optimizer, &hyper, &head->fault, scored, err));
    return ms_record_event(job, run, MS_EVENT_UPDATE, err);
}

ms_status ms_execute(ms_job *job, const ms_run *run, bool interruptible, ms_error *err) {
    job->in_flight = 0;
    if (job->n_trainable)
        MS_TRY(begin_gradients(job, run, err));
    MS_TRY(ms_record_event(job, run, MS_EVENT_FEED, err));
    MS_TRY(run_phases(job, run, err));
    if (interruptible)
        MS_TRY(ms_queue_interrupt(job, err));
    MS_TRY(ms_queue_results(job, run, err));
    MS_TRY(store_variables(job, run, err));
    return job->n_trainable ? update(job, run, err) : MS_OK;
}
