#include "vm/run/executor.h"
#include "vm/run/optimizer.h"
#include "vm/run/shard.h"
#include "vm/run/transfer.h"

#include <stdlib.h>
#include <string.h>

/* The fault record and each small fetch come back through a slot of staging memory, so that a run waits only once. */
enum { SLOT_BYTES = 64 };

static ms_status index_job(ms_job *job, const ms_request *request, ms_error *err) {
    ms_program *p = job->lowered.program;
    int most_args = 0;
    for (int at = 0; at < p->n_ops; at++)
        if (p->ops[at]->n_in + p->ops[at]->n_out > most_args)
            most_args = p->ops[at]->n_in + p->ops[at]->n_out;
    job->args = MS_NEW(&p->pool, ms_arg, most_args);
    job->n_segments = job->lowered.pipeline ? ms_segment_of(job->lowered.pipeline->n_stages, MS_PART_FORWARD) : 1;
    job->segments = MS_NEW(&p->pool, ms_range, job->n_segments);
    job->begun = MS_NEW(&p->pool, bool, job->n_segments);
    job->parts = MS_NEW(&p->pool, int, job->n_trainable);
    job->parts_done = MS_NEW(&p->pool, int, job->n_trainable);
    job->unreached_bytes = MS_NEW(&p->pool, int64_t, job->n_trainable);
    job->entries = MS_NEW(&p->pool, ms_entry *, p->n_vars);
    job->created = MS_NEW(&p->pool, bool, p->n_vars);
    job->started = MS_NEW(&p->pool, ms_started, p->n_values);
    job->peers = MS_NEW(&p->pool, ms_peer, job->ctx->size);
    if (!job->args || !job->segments || !job->begun || !job->parts || !job->parts_done || !job->unreached_bytes ||
        !job->entries || !job->created || !job->peers || !job->started)
        return ms_no_memory(err);
    for (int at = p->n_ops - 1; at >= 0; at--) {
        const ms_op *op = p->ops[at];
        ms_range *range = op->phase == MS_BEFORE  ? &job->before
                          : op->phase == MS_AFTER ? &job->after
                                                  : &job->segments[op->segment];
        *range = (ms_range){at, range->end ? range->end : at + 1};
    }
    for (int i = 0; i < job->lowered.n_ports; i++)
        if (job->lowered.ports[i].kind == MS_PORT_GRADIENT)
            job->parts[job->lowered.ports[i].index]++;
    const ms_layout *layout = request->layout;
    for (int i = 0; layout && i < job->n_trainable; i++) {
        const ms_var *var = request->trainable[i];
        ms_desc slice = ms_slice_on(&layout->mesh, &var->desc, &var->splits);
        bool unreached = !job->parts[i] && (!request->held || request->held[i]);
        job->unreached_bytes[i] = unreached ? ms_numel(&slice) * (int64_t)sizeof(float) : -1;
    }
    return job->lowered.pipeline ? ms_plan_transfers(job, err) : MS_OK;
}

ms_status ms_job_new(ms_context *ctx, ms_program *p, const ms_request *request, ms_job **out, ms_error *err) {
    const ms_layout *layout = request->layout;
    ms_job *job = malloc(sizeof *job);
    if (!job)
        return ms_no_memory(err);
    *job = (ms_job){.ctx = ctx,
                    .device = ctx->device,
                    .mesh_epoch = ctx->mesh_epoch,
                    .logical = layout != NULL,
                    .n_fetches = request->n_fetches,
                    .n_trainable = layout && request->loss ? request->n_trainable : 0};
    if (ms_lower(p, request, &job->lowered, err) != MS_OK || ms_map_memory(&job->lowered, &job->memory, err) != MS_OK ||
        index_job(job, request, err) != MS_OK) {
        ms_job_free(job);
        return err->code;
    }
    ms_plan_meeting(job, p, request);
    *out = job;
    return MS_OK;
}

void ms_job_free(ms_job *job) {
    if (!job)
        return;
    if (job->staging)
        job->device->ops->free_staging(job->device, job->staging);
    ms_program_free(job->lowered.program);
    free(job);
}

const ms_lowered *ms_job_lowered(const ms_job *job) {
    return &job->lowered;
}

const ms_memory_map *ms_job_memory(const ms_job *job) {
    return &job->memory;
}

void ms_arena_free(ms_arena *arena) {
    ms_tensor_release(arena->memory);
    arena->memory = NULL;
}

static ms_desc whole_desc(const ms_value *value) {
    ms_desc whole = value->desc;
    memcpy(whole.dims, value->whole, sizeof whole.dims);
    return whole;
}

static ms_status check_feed(const ms_port *port, const ms_run *run, ms_error *err) {
    const ms_tensor *feed = run->feeds[port->index];
    ms_desc wanted = run->own_rows && run->own_rows[port->index] ? port->value->desc : whole_desc(port->value);
    if (!feed)
        return ms_fail(err, MS_EINVAL, "the feed '%s' is missing", port->var->name);
    if (!ms_same_desc(&feed->desc, &wanted))
        return ms_fail(err, feed->desc.dtype == wanted.dtype ? MS_ESHAPE : MS_EDTYPE,
                       "the feed '%s' is %s, but its variable is %s", port->var->name, ms_desc_str(&feed->desc).text,
                       ms_desc_str(&wanted).text);
    return MS_OK;
}

static bool holds(const ms_job *job, const ms_entry *entry, const ms_value *value) {
    return entry && entry->tensor && entry->tensor->device == job->device &&
           ms_same_desc(&entry->tensor->desc, &value->desc);
}

static ms_status check_load(const ms_job *job, const ms_port *port, const ms_entry *entry, ms_error *err) {
    const char *name = port->var->name;
    if (!entry || !entry->tensor)
        return ms_fail(err, MS_EINVAL, "'%s' has no value in this scope; run the startup program first", name);
    if (entry->tensor->device != job->device)
        return ms_fail(err, MS_EDEVICE, "'%s' was made on %s, but programs now run on %s; make it again after ms.init",
                       name, entry->tensor->device->name, job->device->name);
    if (!holds(job, entry, port->value))
        return ms_fail(err, MS_ESHAPE, "'%s' is %s in this scope, but the program reads it as %s", name,
                       ms_desc_str(&entry->tensor->desc).text, ms_desc_str(&port->value->desc).text);
    return MS_OK;
}

/* Checks the inputs, and counts the bytes of variables that the run will create. */
static ms_status check_ports(ms_job *job, const ms_run *run, double *new_bytes, ms_error *err) {
    for (int i = 0; i < job->lowered.n_ports; i++) {
        const ms_port *port = &job->lowered.ports[i];
        if (port->kind == MS_PORT_FEED)
            MS_TRY(check_feed(port, run, err));
        if (port->kind != MS_PORT_LOAD && !(port->kind == MS_PORT_STORE && port->last))
            continue;
        ms_entry *entry = job->entries[port->var->id] = ms_scope_find(run->scope, port->var->name);
        bool starts_as_zeros = port->var->batched && !(entry && entry->tensor);
        if (port->kind == MS_PORT_LOAD && !starts_as_zeros)
            MS_TRY(check_load(job, port, entry, err));
        if (port->kind == MS_PORT_STORE && !holds(job, entry, port->value))
            *new_bytes += (double)ms_desc_bytes(&port->value->desc);
    }
    return MS_OK;
}

/* Refuses before touching anything: on a CPU, memory that is not there is only missed when the kernel kills the job. */
static ms_status check_room(const ms_job *job, double arena_bytes, double variable_bytes, ms_error *err) {
    enum { ALWAYS_FITS = 1 << 20 };
    if (arena_bytes + variable_bytes < ALWAYS_FITS)
        return MS_OK;
    ms_device *d = job->device;
    double room = (double)d->ops->free_bytes(d);
    int sharers = d->is_host && job->together ? job->ctx->local_size : 1;
    if ((arena_bytes + variable_bytes) * sharers <= room)
        return MS_OK;
    bool activations = arena_bytes > variable_bytes;
    return ms_fail(err, MS_ENOMEM,
                   "the plan needs %s on each rank, mostly for %s, but %s has %s free for %d rank%s; %s",
                   ms_bytes_str(arena_bytes + variable_bytes).text, activations ? "activations" : "parameters", d->name,
                   ms_bytes_str(room).text, sharers, sharers > 1 ? "s" : "",
                   activations ? "lower the micro batch size or the sequence length, or raise tp"
                               : "make the model smaller, or raise tp over more machines");
}

static ms_status create_variables(ms_job *job, const ms_run *run, ms_error *err) {
    for (int i = 0; i < job->lowered.n_ports; i++) {
        const ms_port *port = &job->lowered.ports[i];
        if (port->kind != MS_PORT_STORE || !port->last)
            continue;
        ms_entry **entry = &job->entries[port->var->id];
        if (!*entry)
            MS_TRY(ms_scope_entry(run->scope, port->var->name, entry, err));
        if (!holds(job, *entry, port->value)) {
            ms_tensor *tensor = NULL;
            MS_TRY(ms_tensor_new(job->device, &port->value->desc, &tensor, err));
            ms_entry_bind(*entry, tensor);
            ms_tensor_release(tensor);
            (*entry)->whole = whole_desc(port->value);
            (*entry)->splits = ms_splits_on(&job->lowered.program->mesh, &port->var->splits);
            job->created[port->var->id] = true;
            if (port->var->batched)
                MS_TRY(job->device->ops->zero(job->device, tensor->data, ms_desc_bytes(&tensor->desc), err));
        }
        (*entry)->version++;
    }
    return MS_OK;
}

static ms_status prepare(ms_job *job, const ms_run *run, ms_error *err) {
    ms_device *d = job->device;
    ms_tensor **arena = &run->arena->memory;
    double variable_bytes = 0;
    MS_TRY(check_ports(job, run, &variable_bytes, err));
    if (*arena && ((*arena)->device != d || ms_desc_bytes(&(*arena)->desc) < job->memory.bytes))
        ms_arena_free(run->arena);
    MS_TRY(check_room(job, *arena ? 0 : (double)job->memory.bytes, variable_bytes, err));
    if (!*arena)
        MS_TRY(ms_tensor_new(d, &MS_DESC(MS_BOOL, (int64_t)job->memory.bytes), arena, err));
    if (!job->staging)
        MS_TRY(d->ops->alloc_staging(d, (size_t)(job->n_fetches + 1) * SLOT_BYTES, (void **)&job->staging, err));
    for (int i = 0; i < job->lowered.n_ports; i++)
        if (job->lowered.ports[i].kind == MS_PORT_FETCH)
            MS_TRY(ms_tensor_new(job->ctx->host, &job->lowered.ports[i].value->desc,
                                 &run->fetched[job->lowered.ports[i].index], err));
    return ms_check_cap(d, (size_t)variable_bytes, err); /* before the handshake, after which a failure ends the job */
}

static ms_status queue_inputs(ms_job *job, const ms_run *run, ms_error *err) {
    ms_device *d = job->device;
    job->arena = run->arena->memory->data;
    MS_TRY(d->ops->zero(d, job->arena, sizeof(ms_fault), err));
    for (int i = 0; i < job->lowered.n_ports; i++) {
        const ms_port *port = &job->lowered.ports[i];
        if (port->kind != MS_PORT_FEED)
            continue;
        const ms_desc *desc = &port->value->desc;
        int64_t first_row = run->own_rows && run->own_rows[port->index] ? 0 : port->value->offset[0];
        const char *rows = (const char *)run->feeds[port->index]->data +
                           (size_t)(first_row * ms_span(desc, 1, desc->ndim)) * ms_dtype_size(desc->dtype);
        bool is_there = run->feeds[port->index]->device == d; /* a host program may lend a GPU's memory */
        MS_TRY((is_there ? d->ops->copy : d->ops->upload)(d, ms_job_address(job, run, port->value), rows,
                                                          ms_desc_bytes(desc), err));
    }
    if (job->n_trainable)
        MS_TRY(ms_optimizer_begin(run->optimizer, job->lowered.left_partial != 0, err));
    for (int i = 0; i < job->n_trainable; i++)
        if (job->unreached_bytes[i] >= 0) {
            MS_TRY(d->ops->zero(d, ms_optimizer_gradient(run->optimizer, i), (size_t)job->unreached_bytes[i], err));
            MS_TRY(ms_optimizer_ready(run->optimizer, i, err));
        }
    return ms_record_event(job, run, MS_EVENT_FEED, err);
}

static char *slot_of(const ms_job *job, const ms_port *fetch) {
    return ms_desc_bytes(&fetch->value->desc) <= SLOT_BYTES ? job->staging + (size_t)(fetch->index + 1) * SLOT_BYTES
                                                            : NULL;
}

static ms_status queue_results(ms_job *job, const ms_run *run, bool interruptible, ms_error *err) {
    static const ms_fault interrupted = {.raised = 1, .op = -1};
    ms_device *d = job->device;
    const float *scored = NULL;
    for (int i = 0; i < job->lowered.n_ports; i++) {
        const ms_port *port = &job->lowered.ports[i];
        if (port->kind != MS_PORT_SCORED && port->kind != MS_PORT_FETCH && port->kind != MS_PORT_STORE)
            continue;
        void *data = ms_job_address(job, run, port->value);
        size_t bytes = ms_desc_bytes(&port->value->desc);
        if (port->kind == MS_PORT_SCORED)
            scored = data;
        if (port->kind == MS_PORT_FETCH && slot_of(job, port))
            MS_TRY(d->ops->download(d, slot_of(job, port), data, bytes, err));
        if (port->kind == MS_PORT_STORE && port->last && data != job->entries[port->var->id]->tensor->data)
            MS_TRY(d->ops->copy(d, job->entries[port->var->id]->tensor->data, data, bytes, err));
    }
    if (interruptible && atomic_exchange(&job->ctx->interrupt, false))
        MS_TRY(d->ops->upload(d, job->arena, &interrupted, sizeof interrupted, err));
    MS_TRY(d->ops->download(d, job->staging, job->arena, sizeof(ms_fault), err));
    if (!job->n_trainable)
        return MS_OK;
    MS_TRY(ms_optimizer_update(run->optimizer, run->hyper, (const ms_fault *)(void *)job->arena, scored, err));
    return ms_record_event(job, run, MS_EVENT_UPDATE, err);
}

static ms_status collect_fetches(ms_job *job, const ms_run *run, ms_error *err) {
    for (int i = 0; i < job->lowered.n_ports; i++) {
        const ms_port *port = &job->lowered.ports[i];
        if (port->kind != MS_PORT_FETCH)
            continue;
        ms_tensor *fetched = run->fetched[port->index];
        const ms_tensor source = {
            .desc = fetched->desc, .device = job->device, .data = ms_job_address(job, run, port->value)};
        if (slot_of(job, port))
            memcpy(fetched->data, slot_of(job, port), ms_desc_bytes(&fetched->desc));
        else
            MS_TRY(ms_tensor_copy(fetched, &source, err));
    }
    return ms_record_event(job, run, MS_EVENT_FETCH, err);
}

static ms_status own_outcome(const ms_job *job, ms_error *err) {
    ms_fault fault;
    memcpy(&fault, job->staging, sizeof fault);
    if (fault.raised == 0)
        return MS_OK;
    if (fault.op < 0)
        return ms_fail(err, MS_EINTERRUPT, "interrupted");
    const ms_op *op = job->lowered.program->ops[fault.op];
    ms_explain_fault(op, &fault, err);
    return ms_blame(op, err);
}

/* All that follows the handshake. */
static ms_status carry_out(ms_job *job, const ms_run *run, bool interruptible, ms_error *err) {
    if (ms_record_event(job, run, MS_EVENT_MEET, err) == MS_OK && create_variables(job, run, err) == MS_OK &&
        queue_inputs(job, run, err) == MS_OK && ms_execute(job, run, err) == MS_OK &&
        queue_results(job, run, interruptible, err) == MS_OK && job->device->ops->sync(job->device, err) == MS_OK &&
        collect_fetches(job, run, err) == MS_OK)
        return MS_OK;
    if (job->together || job->n_peers) /* the others are left inside a collective */
        err->code = MS_ECOMM;
    if (err->code != MS_ECOMM) /* queued uploads still read the feeds, which the caller is about to free */
        job->device->ops->sync(job->device, &(ms_error){0});
    return err->code;
}

/* The update has been counted on every rank, so an interrupt waits for the next run. */
static ms_status apply_rule(ms_job *job, const ms_run *run, ms_error *err) {
    MS_TRY(carry_out(run->rule, run->rule_run, false, err));
    MS_TRY(own_outcome(run->rule, err));
    return ms_record_event(job, run, MS_EVENT_UPDATE, err);
}

static ms_status perform(ms_job *job, const ms_run *run, ms_error *err) {
    MS_TRY(ms_record_event(job, run, MS_EVENT_START, err));
    if (run->rule)
        MS_TRY(prepare(run->rule, run->rule_run, err));
    MS_TRY(prepare(job, run, err));
    MS_TRY(ms_meet(job, run, err));
    MS_TRY(carry_out(job, run, true, err));
    if (job->n_trainable) {
        ms_optimizer_result(run->optimizer, run->result);
        if (!run->result->faulted) /* the flags travelled with the gradient norm */
            return run->rule && run->hyper->update && !run->result->skipped ? apply_rule(job, run, err) : MS_OK;
    }
    return ms_leave(job, own_outcome(job, err), err);
}

ms_status ms_job_run(ms_job *job, const ms_run *run, ms_error *err) {
    for (int i = 0; i < job->n_fetches; i++)
        run->fetched[i] = NULL;
    if (job->device != job->ctx->device || (job->logical && job->mesh_epoch != job->ctx->mesh_epoch))
        return ms_fail(err, MS_ELAYOUT, "this was built before the latest ms.init; build it again");
    int n_vars = job->lowered.program->n_vars;
    memset(job->created, 0, (size_t)n_vars * sizeof *job->created);
    if (perform(job, run, err) == MS_OK)
        return MS_OK;
    for (int i = 0; i < job->n_fetches; i++) {
        ms_tensor_release(run->fetched[i]);
        run->fetched[i] = NULL;
    }
    for (int i = 0; i < n_vars; i++) /* half-made variables must not pass for initialised ones */
        if (job->created[i])
            ms_entry_bind(job->entries[i], NULL);
    return err->code;
}
