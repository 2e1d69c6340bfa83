#include "vm/ranks/network.h"
#include "vm/run/executor.h"
#include "vm/run/optimizer.h"
#include "vm/run/proofs.h"
#include "vm/run/replay.h"
#include "vm/run/shard.h"
#include "vm/run/stacking.h"
#include "vm/run/staging.h"
#include "vm/run/transfer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double LAST_SECONDS = 2; /* of a GPU's deadline, once the ranks are out of step */

static bool make_counts(ms_pool *pool, const ms_tally *tally, ms_counts *out) {
    out->table = MS_NEW(pool, int64_t, (size_t)tally->ranks * (size_t)(tally->experts + 1));
    out->offsets = MS_NEW(pool, int64_t, tally->experts + 1);
    out->sent = MS_NEW(pool, int64_t, tally->ranks);
    out->received = MS_NEW(pool, int64_t, tally->ranks);
    return out->table && out->offsets && out->sent && out->received;
}

/* A tally has counts of its own for each microbatch that is under way. */
static ms_status prepare_counts(ms_job *job, ms_error *err) {
    ms_program *p = job->lowered.program;
    const ms_pipeline *pipeline = job->lowered.pipeline;
    int tallies = 0;
    for (int i = 0; i < p->n_values; i++)
        if (p->values[i]->tally && p->values[i]->tally->id >= tallies)
            tallies = p->values[i]->tally->id + 1;
    job->n_frames = 1;
    for (int stage = 0; pipeline && stage < pipeline->n_stages; stage++)
        if (ms_frame_count(pipeline, stage) > job->n_frames)
            job->n_frames = ms_frame_count(pipeline, stage);
    if (tallies == 0)
        return MS_OK;
    job->counts = MS_NEW(&p->pool, ms_counts, (size_t)tallies * (size_t)job->n_frames);
    bool made = job->counts != NULL;
    for (int at = 0; made && at < p->n_ops; at++) {
        const ms_tally *tally = p->ops[at]->n_out && p->ops[at]->out[0] ? p->ops[at]->out[0]->tally : NULL;
        for (int frame = 0; made && tally && frame < job->n_frames; frame++) {
            ms_counts *counts = &job->counts[tally->id * job->n_frames + frame];
            made = counts->table || make_counts(&p->pool, tally, counts);
        }
    }
    return made ? MS_OK : ms_no_memory(err);
}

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
    job->staged_attrs = MS_NEW(&p->pool, const ms_attr *, p->n_ops);
    if (!job->staged_attrs || !job->args || !job->segments || !job->begun || !job->parts || !job->parts_done ||
        !job->unreached_bytes || !job->entries || !job->created || !job->peers || !job->started)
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
        job->unreached_bytes[i] =
            unreached ? ms_numel(&slice) * (int64_t)ms_dtype_size(layout->reproducible ? MS_BINS : MS_F32) : -1;
    }
    MS_TRY(prepare_counts(job, err));
    MS_TRY(ms_prepare_replays(job, err));
    return job->lowered.pipeline ? ms_prepare_transfers(job, err) : MS_OK;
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
    ms_prepare_meeting(job, p, request);
    *out = job;
    return MS_OK;
}

void ms_job_free(ms_job *job) {
    if (!job)
        return;
    ms_free_replays(job);
    ms_free_staging(job);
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
    if (arena->staging)
        arena->memory->device->ops->free_staging(arena->memory->device, arena->staging);
    ms_tensor_release(arena->memory);
    *arena = (ms_arena){0};
}

static ms_status check_feed(const ms_port *port, const ms_run *run, ms_error *err) {
    const ms_tensor *feed = run->feeds[port->index];
    ms_desc wanted = run->own_rows && run->own_rows[port->index] ? port->value->desc : ms_whole_desc(port->value);
    if (!feed)
        return ms_fail(err, MS_EINVAL, "the feed '%s' is missing", port->var->name);
    if (!ms_same_desc(&feed->desc, &wanted))
        return ms_fail(err, feed->desc.dtype == wanted.dtype ? MS_ESHAPE : MS_EDTYPE,
                       "the feed '%s' is %s, but its variable is %s", port->var->name, ms_desc_str(&feed->desc).text,
                       ms_desc_str(&wanted).text);
    return MS_OK;
}

bool ms_job_holds(const ms_job *job, const ms_entry *entry, const ms_value *value) {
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
    if (!ms_job_holds(job, entry, port->value))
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
        if (port->kind == MS_PORT_STORE && !ms_job_holds(job, entry, port->value))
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
                   "this run needs %s on each rank, mostly for %s, but %s has %s free for %d rank%s; %s",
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
        if (!ms_job_holds(job, *entry, port->value)) {
            ms_tensor *tensor = NULL;
            MS_TRY(ms_tensor_new(job->device, &port->value->desc, &tensor, err));
            ms_entry_bind(*entry, tensor);
            ms_tensor_release(tensor);
            (*entry)->whole = ms_whole_desc(port->value);
            (*entry)->splits = ms_splits_on(&job->lowered.program->mesh, &port->var->splits);
            job->created[port->var->id] = true;
            if (port->var->batched)
                MS_TRY(job->device->ops->zero(job->device, tensor->data, ms_desc_bytes(&tensor->desc), err));
        }
        (*entry)->version++;
    }
    return MS_OK;
}

ms_status ms_job_reserve(const ms_job *job, ms_arena *arena, double variable_bytes, ms_error *err) {
    ms_tensor **memory = &arena->memory;
    if (*memory && ((*memory)->device != job->device || ms_desc_bytes(&(*memory)->desc) < job->memory.bytes))
        ms_arena_free(arena);
    MS_TRY(check_room(job, *memory ? 0 : (double)job->memory.bytes, variable_bytes, err));
    return *memory ? MS_OK : ms_tensor_new(job->device, &MS_DESC(MS_BOOL, (int64_t)job->memory.bytes), memory, err);
}

static ms_status prepare(ms_job *job, const ms_run *run, ms_error *err) {
    ms_device *d = job->device;
    double variable_bytes = 0;
    MS_TRY(check_ports(job, run, &variable_bytes, err));
    MS_TRY(ms_prove_paths(job, err));
    MS_TRY(ms_stack_variables(job, err));
    MS_TRY(ms_job_reserve(job, run->arena, variable_bytes, err));
    MS_TRY(ms_prepare_staging(job, run, err));
    for (int i = 0; i < job->lowered.n_ports; i++)
        if (job->lowered.ports[i].kind == MS_PORT_FETCH)
            MS_TRY(ms_tensor_new(job->ctx->host, &job->lowered.ports[i].value->desc,
                                 &run->fetched[job->lowered.ports[i].index], err));
    return ms_check_cap(d, (size_t)variable_bytes, err); /* before the handshake, after which a failure ends the job */
}

static ms_status queue_and_wait(ms_job *job, const ms_run *run, ms_ballot ballot, bool interruptible, ms_error *err) {
    ms_device *d = job->device;
    job->arena = run->arena->memory->data;
    MS_TRY(ms_record_event(job, run, MS_EVENT_MEET, err));
    MS_TRY(create_variables(job, run, err));
    MS_TRY(ms_queue_inputs(job, run, err));
    MS_TRY(ms_execute_or_replay(job, run, ballot, interruptible, err));
    if (job->n_trainable)
        ms_optimizer_count_update(run->optimizer, run->hyper);
    if (run->meanwhile && !d->is_host)
        run->meanwhile(run->user);
    MS_TRY(d->ops->sync(d, err));
    return ms_collect_fetches(job, run, err);
}

/* All that follows the handshake. */
static ms_status carry_out(ms_job *job, const ms_run *run, ms_ballot ballot, bool interruptible, ms_error *err) {
    ms_device *d = job->device;
    if (queue_and_wait(job, run, ballot, interruptible, err) == MS_OK)
        return MS_OK;
    if (job->in_flight) { /* the transport lets go of the arena once it finds the network broken */
        job->ctx->network->broken = true;
        ms_comm_progress(job->busy, &(ms_error){0});
        job->in_flight = 0;
    }
    if (job->together || job->n_peers) /* the others are left inside a collective */
        err->code = MS_ECOMM;
    if (err->code == MS_ECOMM && !d->is_host) /* what is queued may never end, and freeing memory waits for it */
        d->deadline = fmin(d->deadline, LAST_SECONDS);
    d->ops->sync(d, &(ms_error){0}); /* queued copies still read feeds that the caller is about to free */
    return err->code;
}

/* The update has been counted on every rank, so an interrupt waits for the next run. */
static ms_status apply_rule(ms_job *job, const ms_run *run, ms_error *err) {
    ms_ballot ballot;
    ms_status status = ms_vote_on_replay(run->rule, run->rule_run, &ballot, err);
    MS_TRY(job->device->replay ? ms_confer(run->rule, status, &ballot, err) : status);
    MS_TRY(carry_out(run->rule, run->rule_run, ballot, false, err));
    MS_TRY(ms_own_outcome(run->rule, err));
    return ms_record_event(job, run, MS_EVENT_UPDATE, err);
}

static ms_status perform(ms_job *job, const ms_run *run, ms_error *err) {
    MS_TRY(ms_record_event(job, run, MS_EVENT_START, err));
    if (run->rule)
        MS_TRY(prepare(run->rule, run->rule_run, err));
    MS_TRY(prepare(job, run, err));
    if (run->rule) /* the arena may have been replaced by a larger one */
        MS_TRY(ms_prepare_staging(run->rule, run->rule_run, err));
    ms_ballot ballot;
    MS_TRY(ms_vote_on_replay(job, run, &ballot, err));
    MS_TRY(ms_meet(job, run, &ballot, err));
    ms_tell_failed_paths(job->ctx);
    MS_TRY(carry_out(job, run, ballot, true, err));
    if (job->n_trainable) {
        ms_optimizer_result(run->optimizer, run->result);
        if (!run->result->faulted) /* the flags travelled with the gradient norm */
            return run->rule && run->hyper->update && !run->result->skipped ? apply_rule(job, run, err) : MS_OK;
    }
    return ms_leave(job, ms_own_outcome(job, err), err);
}

ms_status ms_job_run(ms_job *job, const ms_run *run, ms_error *err) {
    for (int i = 0; i < job->n_fetches; i++)
        run->fetched[i] = NULL;
    if (job->device != job->ctx->device || (job->logical && job->mesh_epoch != job->ctx->mesh_epoch))
        return ms_fail(err, MS_ELAYOUT, "this was built before the latest ms.init; build it again");
    int n_vars = job->lowered.program->n_vars;
    memset(job->created, 0, (size_t)n_vars * sizeof *job->created);
    job->device->reproducible = job->lowered.bin_width != 0;
    ms_status status = perform(job, run, err);
    job->device->reproducible = false;
    if (status == MS_OK)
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
