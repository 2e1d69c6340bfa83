/* What ranks compare before a run. For a logical program that is its hash; for per-rank programs, which may differ, it
 * is the sequence of collectives that each pair of ranks shares. */
#include "vm/base/hash.h"
#include "vm/ranks/network.h"
#include "vm/run/executor.h"
#include "vm/run/optimizer.h"

#include <inttypes.h>
#include <stdio.h>

static int ring_of(const ms_op *op) {
    return (int)ms_op_attr(op, "ring_id")->i;
}

static const ms_value *payload(const ms_op *op) {
    return op->n_in ? op->in[0] : op->n_out ? op->out[0] : NULL;
}

/* Of what must be equal on all members. */
static uint64_t signature(const ms_op *op) {
    static const char *const uneven[][2] = {{"axis", "sizes"}, {"concat_axis", "concat_sizes"}};
    ms_desc desc = payload(op) ? payload(op)->desc : (ms_desc){0};
    for (int i = 0; i < MS_COUNT(uneven); i++) {
        const ms_attr *axis = ms_op_attr(op, uneven[i][0]), *sizes = ms_op_attr(op, uneven[i][1]);
        if (axis && sizes && sizes->given)
            desc.dims[ms_axis_of(axis->i, &desc)] = 0;
    }
    uint64_t hash = ms_hash_desc(ms_hash_int(0, ring_of(op)), &desc);
    if (ms_op_attr(op, "peer"))
        return hash;
    for (int i = 0, count = ms_attr_count(op->def); i < count; i++) {
        ms_attr attr = op->attrs[i];
        if (op->def->attrs[i].type == MS_ATTR_AXIS)
            attr.i = ms_axis_of(attr.i, &desc);
        hash = ms_hash_attr(hash, &attr);
    }
    return ms_hash_string(hash, op->def->name);
}

void ms_hash_collective(const ms_op *op, const ms_group *group, ms_peer *peers) {
    const ms_attr *peer = ms_op_attr(op, "peer");
    uint64_t hash = signature(op);
    if (peer) /* both ends name the sender */
        hash = ms_hash_int(hash, op->n_in ? group->rank : peer->i);
    for (int r = 0; r < group->size; r++)
        if (r != group->rank && (!peer || r == peer->i)) {
            ms_peer *with = &peers[group->ranks[r]];
            *with = (ms_peer){.rank = group->ranks[r], .hash = ms_hash_int(with->hash, (int64_t)hash)};
        }
}

int ms_pack_peers(ms_peer *peers, int count) {
    int packed = 0;
    for (int r = 0; r < count; r++)
        if (peers[r].rank >= 0)
            peers[packed++] = peers[r];
    return packed;
}

ms_text ms_describe_collective(const ms_op *op) {
    const ms_attr *reduction = ms_op_attr(op, "reduce_type");
    ms_text out;
    snprintf(out.text, sizeof out.text, "%s%s%s%s%.60s%s%.80s", op->def->name, reduction ? " " : "",
             reduction ? op->def->attrs[reduction - op->attrs].choices[reduction->i] : "", payload(op) ? " of " : "",
             payload(op) ? ms_desc_str(&payload(op)->desc).text : "", op->source.origin ? " at " : "",
             op->source.origin ? op->source.origin : "");
    return out;
}

void ms_prepare_meeting(ms_job *job, const ms_program *p, const ms_request *request) {
    const ms_layout *layout = request->layout;
    if (!layout) {
        int count = 0;
        for (int at = 0; at < p->n_ops; at++) {
            size_t used = strlen(job->summary);
            if ((p->ops[at]->def->flags & MS_OP_COMMUNICATES) && used + 1 < sizeof job->summary &&
                snprintf(job->summary + used, sizeof job->summary - used, "%s%s", count++ ? ", " : "",
                         ms_describe_collective(p->ops[at]).text) >= (int)(sizeof job->summary - used))
                memcpy(job->summary + sizeof job->summary - sizeof "...", "...", sizeof "...");
        }
        return;
    }
    const ms_pipeline *pipeline = layout->pipeline;
    job->together = pipeline != NULL;
    job->ring = layout->ring_id;
    job->hash = ms_hash_int(ms_program_hash(p), layout->micro_batch_size);
    for (const ms_axis *axis = layout->mesh.axes; axis < layout->mesh.axes + layout->mesh.count; axis++) {
        job->together |= axis->size > 1;
        job->hash = ms_hash_int(ms_hash_string(job->hash, axis->name), axis->size);
    }
    const int options[] = {request->recompute, request->recompute_layers, request->gather_again, request->reduce_dtype,
                           layout->reproducible};
    job->hash = ms_hash_bytes(ms_hash_int(job->hash, request->logit_bytes), options, sizeof options);
    if (request->fp8) {
        const ms_fp8_request *f = request->fp8;
        const int settings[] = {job->lowered.fp8.count, f->gradient_dtype, f->margin, f->history, f->measures};
        job->hash = ms_hash_bytes(job->hash, settings, sizeof settings);
    }
    if (pipeline) {
        job->hash =
            ms_hash_bytes(job->hash ^ pipeline->hash, pipeline->stage_rank, (size_t)pipeline->n_stages * sizeof(int));
        job->hash = ms_hash_bytes(job->hash, pipeline->layer_stage, (size_t)pipeline->n_layers * sizeof(int));
    }
    if (layout->first_row)
        job->hash =
            ms_hash_bytes(job->hash, layout->first_row, ((size_t)ms_batch_ranks(&layout->mesh) + 1) * sizeof(int64_t));
    for (int i = 0; i < request->n_fetches; i++)
        job->hash = ms_hash_int(job->hash, request->fetches[i]->id);
    for (int i = 0; i < request->fetch_blocks.count; i++) {
        const ms_block_split *split = &request->fetch_blocks.at[i];
        job->hash = ms_hash_int(ms_hash_int(ms_hash_string(job->hash, split->axis), split->dim), split->unit);
    }
    for (int i = 0; i < request->n_trainable; i++)
        job->hash = ms_hash_string(job->hash, request->trainable[i]->name);
}

static const char *origin_of(const ms_run *run) {
    return run->origin ? run->origin : "an unknown line";
}

/* All ranks learn of a difference within any one group. */
static ms_status compare_rows(ms_context *ctx, ms_group *group, ms_group *all, uint64_t checksum, const char *what,
                              ms_error *err) {
    ms_status status = ms_handshake_group(ctx, group, checksum, what,
                                          "ranks that differ only in tp, cp or pp must be given the same rows", err);
    return status == MS_ECOMM ? status : ms_agree_group(ctx, all, status, err);
}

static bool is_in_blocks(const ms_job *job, const ms_value *feed, int ring_id) {
    const ms_mesh *mesh = &job->lowered.program->mesh;
    for (int axis = 0; axis < mesh->count; axis++)
        if (mesh->axes[axis].ring_id == ring_id && feed->placement[axis].kind == MS_SPLIT)
            return true;
    return false;
}

static ms_status compare_feeds(ms_job *job, const ms_run *run, ms_group *all, ms_error *err) {
    ms_group *replica = NULL, *cp = NULL, *pp = NULL;
    MS_TRY(ms_find_group(job->ctx, MS_RING_PP, &pp, err));
    MS_TRY(ms_find_group(job->ctx, MS_RING_CP, &cp, err));
    MS_TRY(ms_find_group(job->ctx, job->lowered.pipeline ? MS_RING_MODEL : MS_RING_TP, &replica, err));
    for (int i = 0; i < job->lowered.n_ports; i++) {
        const ms_port *port = &job->lowered.ports[i];
        if (port->kind != MS_PORT_FEED)
            continue;
        ms_tensor *feed = NULL;
        MS_TRY(ms_tensor_on_host(run->feeds[port->index], job->ctx->host, &feed, err));
        bool own_rows = run->own_rows && run->own_rows[port->index];
        uint64_t checksum = ms_hash_bytes(0, feed->data, ms_desc_bytes(&feed->desc));
        char what[256];
        snprintf(what, sizeof what, "feeding '%s' with data of checksum %08" PRIx32 " at %s", port->var->name,
                 (uint32_t)checksum, origin_of(run));
        if (own_rows) {
            ms_group *alike = is_in_blocks(job, port->value, MS_RING_TP) ? pp : replica;
            MS_TRY(compare_rows(job->ctx, alike, all, checksum, what, err));
            if (cp->size > 1 && !is_in_blocks(job, port->value, MS_RING_CP))
                MS_TRY(compare_rows(job->ctx, cp, all, checksum, what, err));
        } else {
            MS_TRY(ms_handshake_group(
                job->ctx, all, checksum, what,
                "a feed is the global batch, equal on all ranks; use ms.from_rows for each rank's own rows", err));
        }
    }
    job->feeds_checked = ms_script_number(job->ctx);
    return MS_OK;
}

static ms_status meet_logical(ms_job *job, const ms_run *run, ms_ballot *ballot, ms_error *err) {
    ms_group *group = NULL;
    MS_TRY(ms_find_group(job->ctx, job->ring, &group, err));
    const ms_hyper *hyper = job->n_trainable ? run->hyper : NULL;
    uint64_t hash = ms_hash_int(ms_hash_int(job->hash, (int64_t)run->step), (int64_t)job->ctx->seed);
    char what[256], rate[48] = "";
    if (hyper) {
        const double settings[] = {hyper->lr, hyper->weight_decay, hyper->update};
        hash = ms_hash_bytes(hash, settings, sizeof settings);
        snprintf(rate, sizeof rate, " with lr %g", hyper->lr);
    }
    snprintf(what, sizeof what, "%s graph %08" PRIx32 "%s at %s", hyper ? "training" : "running", (uint32_t)job->hash,
             rate, origin_of(run));
    MS_TRY(ms_handshake_ballot(job->ctx, group, hash, what,
                               "every rank must build the same model and take the same steps; let nothing that the "
                               "model reads depend on the rank",
                               ballot, err));
    return job->feeds_checked == ms_script_number(job->ctx) ? MS_OK : compare_feeds(job, run, group, err);
}

/* The world rank at the other end of a send or a receive; else -1. */
static int other_end(const ms_job *job, const ms_op *op) {
    const ms_attr *peer = op->def->flags & MS_OP_COMMUNICATES ? ms_op_attr(op, "peer") : NULL;
    ms_group *group = NULL;
    if (!peer || ms_find_group(job->ctx, ring_of(op), &group, &(ms_error){0}) != MS_OK)
        return -1;
    return peer->i >= 0 && peer->i < group->size && peer->i != group->rank ? group->ranks[peer->i] : -1;
}

/* Every pair may agree while three or more wait in a circle. A handshake in place of each transfer finds that. */
static ms_status rehearse(ms_job *job, ms_error *err) {
    const ms_program *p = job->lowered.program;
    for (int at = 0; at < p->n_ops; at++) {
        ms_peer peer = {.rank = other_end(job, p->ops[at]), .rehearses = true};
        if (peer.rank < 0 || !ms_rehearses(job->ctx, peer.rank))
            continue;
        char what[sizeof(ms_text) + 16];
        snprintf(what, sizeof what, "about to run %s", ms_describe_collective(p->ops[at]).text);
        if (ms_handshake(job->ctx, &peer, 1, what, NULL, err) != MS_OK) {
            job->ctx->network->broken = true; /* peers outside the circle have started */
            return err->code;
        }
    }
    job->rehearsed = true;
    return MS_OK;
}

static ms_status meet_per_rank(ms_job *job, const ms_run *run, ms_error *err) {
    const ms_program *p = job->lowered.program;
    bool may_make_rings = false;
    for (int r = 0; r < job->ctx->size; r++)
        job->peers[r] = (ms_peer){.rank = -1};
    for (int at = 0; at < p->n_ops; at++) {
        const ms_op *op = p->ops[at];
        ms_group *group = NULL;
        if (!(op->def->flags & MS_OP_COMMUNICATES))
            may_make_rings |= ms_has_effect(op);
        else if (ms_find_group(job->ctx, ring_of(op), &group, err) == MS_OK)
            ms_hash_collective(op, group, job->peers);
        else if (!may_make_rings)
            return ms_blame(op, err);
    }
    job->n_peers = ms_pack_peers(job->peers, job->ctx->size);
    if (job->n_peers == 0)
        return MS_OK;
    char what[256];
    snprintf(what, sizeof what, "running a program at %s (%s)", origin_of(run), job->summary);
    bool rehearses = !job->rehearsed && job->n_peers > 1;
    for (int i = 0; i < job->n_peers; i++)
        job->peers[i].rehearses = rehearses;
    MS_TRY(ms_handshake(job->ctx, job->peers, job->n_peers, what,
                        "the members of a ring must run the same collectives in the same order, and a send waits for "
                        "its recv",
                        err));
    return rehearses ? rehearse(job, err) : MS_OK;
}

ms_status ms_meet(ms_job *job, const ms_run *run, ms_ballot *ballot, ms_error *err) {
    if (!job->logical)
        return meet_per_rank(job, run, err);
    return job->together ? meet_logical(job, run, ballot, err) : MS_OK;
}

ms_status ms_confer(ms_job *job, ms_status mine, ms_ballot *ballot, ms_error *err) {
    if (!job->together)
        return mine;
    ms_group *group = NULL;
    MS_TRY(ms_find_group(job->ctx, job->ring, &group, err));
    return ms_agree_ballot(job->ctx, group, mine, ballot, err);
}

ms_status ms_leave(ms_job *job, ms_status mine, ms_error *err) {
    if (job->n_peers)
        return ms_agree(job->ctx, job->peers, job->n_peers, mine, err);
    return ms_confer(job, mine, &(ms_ballot){0}, err);
}
