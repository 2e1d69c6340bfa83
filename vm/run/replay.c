/* A run's signature covers everything that its launches take by value and that may differ between runs: mostly
 * addresses. Once a run with some signature has made its launches without a stall, the next is captured, and later ones
 * replay that graph. Any change therefore leads to a plain run, and no graph is ever patched. */
#include "vm/run/replay.h"

#include "vm/base/hash.h"
#include "vm/device/fast_paths.h"
#include "vm/device/replay.h"
#include "vm/run/optimizer.h"
#include "vm/run/staging.h"

#include <stdlib.h>

enum {
    VARIANTS = 4, /* carried state takes two, and so do steps with and without an update */
    WARM_UP = 2,  /* a job's first runs are plain */
    PAYBACK = 8,  /* replays that are taken to be worth a capture */
    MOST_PATIENCE = 1024
};

/* A vote. One above these names the capture that this rank has a graph from. */
enum { RUN_PLAINLY, CAPTURE };

/* What a run adds to a communicator's counts. */
typedef struct traffic {
    ms_comm *comm;
    int64_t calls, bytes, starts;
} traffic;

typedef struct variant {
    uint64_t signature;
    int64_t latest_run, steady_runs, replays;
    ms_device_graph *graph;
    uint64_t capture;
    traffic *traffic; /* owned */
    int n_comms;
} variant;

typedef struct ms_replays {
    variant variants[VARIANTS];
    variant *current; /* of this run; NULL if it is not one to repeat */
    int64_t runs;
    int64_t patience; /* steady runs before a capture; it grows where graphs do not last */
    uint64_t latest_capture;
    bool failed;
} ms_replays;

/* A public op's effect may be on the host. A hand-built program's ranks meet only in pairs, and cannot decide alike. */
static bool can_be_replayed(const ms_job *job) {
    const ms_program *p = job->lowered.program;
    for (int at = 0; at < p->n_ops; at++) {
        unsigned flags = p->ops[at]->def->flags;
        bool uses_host = (flags & MS_OP_FOREIGN) || ((flags & MS_OP_EFFECT) && !(flags & MS_OP_INTERNAL));
        if (uses_host || ((flags & MS_OP_COMMUNICATES) && !job->logical))
            return false;
    }
    return !job->counts; /* which the host reads in mid-run */
}

ms_status ms_prepare_replays(ms_job *job, ms_error *err) {
    if (!job->device->replay || !can_be_replayed(job))
        return MS_OK;
    job->replays = MS_NEW(&job->lowered.program->pool, ms_replays, 1);
    if (!job->replays)
        return ms_no_memory(err);
    job->replays->patience = 1;
    job->replays->latest_capture = CAPTURE;
    return MS_OK;
}

static void forget_graph(ms_job *job, variant *v) {
    ms_replays *r = job->replays;
    if (v->graph && v->replays < PAYBACK && r->patience < MOST_PATIENCE)
        r->patience *= 2;
    job->device->replay->free(job->device, v->graph);
    free(v->traffic);
    *v = (variant){.signature = v->signature, .latest_run = v->latest_run};
}

void ms_free_replays(ms_job *job) {
    for (int i = 0; job->replays && i < VARIANTS; i++)
        forget_graph(job, &job->replays->variants[i]);
}

/* False if the run is to create a variable. */
static bool sign(const ms_job *job, const ms_run *run, uint64_t *out) {
    ms_device *d = job->device;
    const uint64_t facts[] = {(uintptr_t)run->arena->memory->data, job->ctx->seed, d->replay->generation(d),
                              ms_verdicts_of(d).off,
                              job->n_trainable ? ms_optimizer_signature(run->optimizer, run->hyper) : 0};
    *out = ms_hash_bytes(0, facts, sizeof facts);
    for (const ms_port *port = job->lowered.ports; port < job->lowered.ports + job->lowered.n_ports; port++) {
        if (port->kind != MS_PORT_LOAD && !(port->kind == MS_PORT_STORE && port->last))
            continue;
        const ms_entry *entry = job->entries[port->var->id];
        if (!ms_job_holds(job, entry, port->value))
            return false;
        *out = ms_hash_int(*out, (intptr_t)entry->tensor->data);
    }
    return true;
}

/* A new one takes the place of the one that has not run for longest. */
static variant *find_variant(ms_job *job, uint64_t signature) {
    variant *all = job->replays->variants, *oldest = all;
    for (variant *v = all; v < all + VARIANTS; v++) {
        if (v->latest_run && v->signature == signature)
            return v;
        oldest = v->latest_run < oldest->latest_run ? v : oldest;
    }
    forget_graph(job, oldest);
    oldest->signature = signature;
    return oldest;
}

ms_status ms_vote_on_replay(ms_job *job, const ms_run *run, ms_ballot *out, ms_error *err) {
    ms_replays *r = job->replays;
    *out = (ms_ballot){RUN_PLAINLY, RUN_PLAINLY};
    if (!r)
        return MS_OK;
    r->current = NULL;
    uint64_t signature;
    if (r->failed || run->events || !sign(job, run, &signature))
        return MS_OK;
    variant *v = r->current = find_variant(job, signature);
    v->latest_run = ++r->runs;
    bool sound = false;
    if (v->graph || (r->runs > WARM_UP && v->steady_runs >= r->patience))
        MS_TRY(job->device->replay->prove(job->device, &sound, err));
    if (sound)
        out->least = out->most = v->graph ? v->capture : CAPTURE;
    return MS_OK;
}

static ms_status run_plainly(ms_job *job, const ms_run *run, bool interruptible, ms_error *err) {
    ms_device *d = job->device;
    variant *v = job->replays ? job->replays->current : NULL;
    uint64_t stalls = v ? d->replay->stalls(d) : 0;
    MS_TRY(ms_execute(job, run, interruptible, err));
    if (v && d->replay->stalls(d) == stalls)
        v->steady_runs++;
    return MS_OK;
}

/* ---- Capturing ---- */

static ms_status note_counts(const ms_context *ctx, variant *v, ms_error *err) {
    size_t count = 1;
    for (const ms_group *group = ctx->groups; group; group = group->next)
        count++;
    v->traffic = calloc(count, sizeof *v->traffic);
    if (!v->traffic)
        return ms_no_memory(err);
    for (const ms_group *group = ctx->groups; group; group = group->next) {
        ms_comm *c = group->device;
        v->traffic[v->n_comms++] = (traffic){c, c->calls, c->bytes, c->starts};
    }
    return MS_OK;
}

static void add_traffic(const variant *v, int64_t times) {
    for (const traffic *t = v->traffic; t < v->traffic + v->n_comms; t++) {
        t->comm->calls += times * t->calls;
        t->comm->bytes += times * t->bytes;
        t->comm->starts += times * t->starts;
    }
}

/* Keeps what the capture has added since note_counts, and takes that back, for nothing has moved yet. */
static void take_back_counts(variant *v) {
    const traffic *end = v->traffic + v->n_comms;
    v->n_comms = 0;
    for (const traffic *t = v->traffic; t < end; t++) {
        ms_comm *c = t->comm;
        if (c->calls != t->calls)
            v->traffic[v->n_comms++] = (traffic){c, c->calls - t->calls, c->bytes - t->bytes, c->starts - t->starts};
    }
    add_traffic(v, -1);
}

typedef struct execution {
    ms_job *job;
    const ms_run *run;
} execution;

static ms_status execute(void *user, ms_error *err) {
    const execution *e = user;
    return ms_execute(e->job, e->run, false, err);
}

static ms_status capture_here(ms_job *job, const ms_run *run, variant *v, ms_error *err) {
    forget_graph(job, v);
    MS_TRY(note_counts(job->ctx, v, err));
    ms_status status = job->device->replay->capture(job->device, execute, &(execution){job, run}, &v->graph, err);
    take_back_counts(v);
    job->in_flight = 0;
    return status == MS_OK ? MS_OK : ms_wrap(err, "rank %d", job->ctx->rank);
}

/* If it fails on any rank, the job is left without graphs on all of them, which is no error. */
static ms_status capture(ms_job *job, const ms_run *run, variant *v, ms_error *err) {
    ms_replays *r = job->replays;
    ms_ballot name = {r->latest_capture + 1, r->latest_capture + 1};
    ms_status status = ms_confer(job, capture_here(job, run, v, err), &name, err);
    if (status == MS_OK)
        v->capture = r->latest_capture = name.most;
    if (status == MS_OK || status == MS_ECOMM)
        return status;
    ms_free_replays(job);
    r->failed = true;
    ms_context *teller = job->ctx->owner ? job->ctx->owner : job->ctx;
    if (!teller->told_of_capture)
        ms_notice(teller, "a step runs without a CUDA graph, which is slower, because its capture failed on %s",
                  err->message);
    teller->told_of_capture = true;
    return MS_OK;
}

ms_status ms_execute_or_replay(ms_job *job, const ms_run *run, ms_ballot ballot, bool interruptible, ms_error *err) {
    if (ballot.least == RUN_PLAINLY)
        return run_plainly(job, run, interruptible, err);
    variant *v = job->replays->current;
    if (ballot.least == CAPTURE || ballot.least != ballot.most)
        MS_TRY(capture(job, run, v, err));
    if (!v->graph)
        return run_plainly(job, run, interruptible, err);
    if (interruptible)
        MS_TRY(ms_queue_interrupt(job, err));
    MS_TRY(job->device->replay->launch(job->device, v->graph, err));
    add_traffic(v, 1);
    v->replays++;
    job->ctx->replays++;
    return MS_OK;
}
