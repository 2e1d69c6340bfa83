/* Runs the ops of update_ops.h. A steady step queues the same work whatever its outcome, allocates nothing and never
 * waits for the device. */
#include "vm/run/optimizer_private.h"

#include "vm/base/hash.h"

ms_status ms_optimizer_check_mesh(const ms_optimizer *o, ms_error *err) {
    if (o->mesh_epoch == o->context->mesh_epoch)
        return MS_OK;
    return ms_fail(err, MS_ELAYOUT, "this optimizer was made for an earlier mesh; make a new one after ms.init");
}

float *ms_optimizer_gradient(ms_optimizer *o, int i) {
    const ms_flat_tensor *t = &o->layout.tensors[i];
    return o->gradients + o->layout.buckets[t->bucket].gradient_offset + t->offset;
}

void *ms_optimizer_accumulator(ms_optimizer *o, int i) {
    float *gradient = ms_optimizer_gradient(o, i);
    return o->reduce_dtype == MS_BINS ? (void *)((int64_t *)o->wire + (gradient - o->gradients)) : gradient;
}

ms_status ms_optimizer_expect_bins(ms_optimizer *o, int width, ms_error *err) {
    if ((width != 0) != (o->reduce_dtype == MS_BINS))
        return ms_fail(err, MS_EINVAL, "a step and its optimizer must both be reproducible, or neither");
    o->bin_width = width;
    return MS_OK;
}

const float *ms_optimizer_loss_scale(ms_optimizer *o) {
    return &o->state->loss_scale;
}

const ms_update_state *ms_optimizer_state(const ms_optimizer *o) {
    return o->state;
}

/* ---- The tables of addresses, which change only when memory has moved ---- */

static int64_t clamped(int64_t n, int64_t most) {
    return n < 0 ? 0 : n > most ? most : n;
}

static float *past(float *start, int64_t elements) {
    return start ? start + elements : NULL;
}

void ms_cut_segments(ms_optimizer *o, int i) {
    const ms_flat_tensor *t = &o->layout.tensors[i];
    const ms_held_parameter *p = &o->parameters[i];
    int64_t each = t->experts && t->count > 0 ? t->count / p->slice.dims[0] : t->count;
    for (int k = 0; k < t->segments; k++) {
        int64_t start = (t->experts ? (k - p->first_expert) * each : 0) - p->first;
        int64_t first = clamped(start, p->owned.count);
        ms_segment *row = &o->owned.host[t->first_segment + k], s = p->owned;
        s.count = clamped(start + each, s.count) - first;
        s.gradient = past(s.gradient, first);
        s.m = past(s.m, first);
        s.v = past(s.v, first);
        s.weight = past(s.weight, first);
        s.rounded = s.rounded ? (uint16_t *)s.rounded + first : NULL;
        s.first_chunk = row->first_chunk;
        s.chunks = row->chunks;
        *row = s;
    }
}

ms_status ms_upload_table(ms_optimizer *o, const ms_segment_table *table, ms_error *err) {
    size_t bytes = (size_t)table->device.n_segments * sizeof(ms_segment);
    return o->device->ops->upload(o->device, (void *)table->device.segments, table->host, bytes, err);
}

/* An earlier upload may still be reading the table. */
static ms_status before_change(ms_optimizer *o, bool *changed, ms_error *err) {
    if (*changed)
        return MS_OK;
    *changed = true;
    return o->device->ops->sync(o->device, err);
}

ms_status ms_optimizer_set_lr_mults(ms_optimizer *o, const float *lr_mults, ms_error *err) {
    bool changed = false;
    for (int i = 0; i < o->layout.n_tensors; i++) {
        ms_segment *s = ms_owned_segment(o, i);
        if (s->lr_mult != lr_mults[i]) {
            MS_TRY(before_change(o, &changed, err));
            s->lr_mult = lr_mults[i];
            ms_cut_segments(o, i);
        }
    }
    return changed ? ms_upload_table(o, &o->owned, err) : MS_OK;
}

static ms_status check_entry(const ms_optimizer *o, const ms_held_parameter *p, ms_error *err) {
    const ms_tensor *now = p->entry->tensor;
    if (now && now->device == o->device && ms_same_desc(&now->desc, &p->slice))
        return MS_OK;
    return ms_fail(err, MS_ESHAPE, "the optimizer needs parameter '%s' as %s on the %s, but it is now %s on the %s",
                   p->entry->name, ms_desc_str(&p->slice).text, o->device->name,
                   now ? ms_desc_str(&now->desc).text : "missing", now ? now->device->name : o->device->name);
}

static void *owned_data(const ms_held_parameter *p, const ms_segment *s) {
    const ms_tensor *storage = p->home ? p->home : p->entry->tensor;
    return (char *)storage->data + (size_t)p->first * ms_dtype_size(s->dtype);
}

static bool has_moved(const ms_held_parameter *p, const ms_segment *s) {
    return owned_data(p, s) != (s->dtype == MS_F32 ? (void *)s->weight : s->rounded);
}

static bool has_stale_master(const ms_held_parameter *p, const ms_segment *s) {
    return s->dtype != MS_F32 && p->version != p->entry->version;
}

static ms_status queue_following(ms_optimizer *o, ms_error *err) {
    for (int i = 0; i < o->layout.n_tensors; i++)
        MS_TRY(check_entry(o, &o->parameters[i], err));
    bool moved = false, written = false;
    for (int i = 0; i < o->layout.n_tensors; i++) {
        const ms_held_parameter *p = &o->parameters[i];
        ms_segment *s = ms_owned_segment(o, i);
        if (p->home && p->home != p->entry->tensor)
            MS_TRY(ms_tensor_copy(p->home, p->entry->tensor, err));
        if (has_moved(p, s)) {
            MS_TRY(before_change(o, &moved, err));
            if (s->dtype == MS_F32)
                s->weight = owned_data(p, s);
            else
                s->rounded = owned_data(p, s);
            ms_cut_segments(o, i);
        }
        written |= has_stale_master(p, s);
    }
    if (moved)
        MS_TRY(ms_upload_table(o, &o->owned, err));
    return written || moved ? o->kernels->reconcile(o->device, &o->owned.device, err) : MS_OK;
}

ms_status ms_follow_parameters(ms_optimizer *o, ms_error *err) {
    MS_TRY(queue_following(o, err));
    for (ms_held_parameter *p = o->parameters; p < o->parameters + o->layout.n_tensors; p++)
        p->version = p->entry->version;
    return MS_OK;
}

uint64_t ms_optimizer_signature(const ms_optimizer *o, const ms_hyper *hyper) {
    uint64_t hash = ms_hash_bytes(ms_hash_bytes(o->serial, &o->rule, sizeof o->rule), &o->scaler, sizeof o->scaler);
    bool moved = false, written = false;
    for (int i = 0; i < o->layout.n_tensors && hyper->update; i++) {
        const ms_held_parameter *p = &o->parameters[i];
        const ms_tensor *now = p->entry->tensor;
        hash = ms_hash_int(hash, now ? (intptr_t)now->data : 0);
        moved |= !now || has_moved(p, ms_owned_segment(o, i));
        written |= has_stale_master(p, ms_owned_segment(o, i));
    }
    const int64_t facts[] = {hyper->update, (intptr_t)hyper->loss_scale, moved, written};
    return ms_hash_bytes(hash, facts, sizeof facts);
}

ms_status ms_optimizer_gather(ms_optimizer *o, const ms_gradient *gradients, bool add, bool round, ms_error *err) {
    bool moved = false;
    for (int i = 0; i < o->layout.n_tensors; i++) {
        ms_segment *s = &o->whole.host[i];
        if (s->source != gradients[i].data || s->source_dtype != gradients[i].dtype) {
            MS_TRY(before_change(o, &moved, err));
            s->source = gradients[i].data;
            s->source_dtype = gradients[i].dtype;
        }
    }
    if (moved)
        MS_TRY(ms_upload_table(o, &o->whole, err));
    o->has_gradients = false;
    return o->kernels->gather(o->device, &(ms_gather_args){o->whole.device, add, round}, err);
}

/* ---- Running the ops ---- */

static void *address(const ms_optimizer *o, ms_update_buffer buffer, ms_dtype dtype, int64_t element) {
    void *const starts[] = {
        [MS_GRADIENTS] = o->gradients,
        [MS_WIRE] = o->wire,
        [MS_SQUARES] = o->squares,
        [MS_NORMS] = o->norms,
        [MS_PARAMETERS] = o->flat ? o->flat->data : NULL,
        [MS_EXACT] = o->exact,
    };
    return (char *)starts[buffer] + (size_t)element * ms_dtype_size(dtype);
}

static ms_group *ring_of(const ms_optimizer *o, const ms_team *t, ms_update_ring ring) {
    ms_group *const rings[] = {[MS_OVER_DATA] = t->data,     [MS_OVER_SHARD] = t->shard, [MS_OVER_ACROSS] = t->across,
                               [MS_OVER_TENSOR] = o->tensor, [MS_OVER_ALL] = o->all,     [MS_OVER_MODEL] = o->model};
    return rings[ring];
}

static ms_status communicate(ms_optimizer *o, const ms_update_op *op, bool overlap, ms_error *err) {
    ms_team *team = &o->teams[op->bucket < 0 ? 0 : o->layout.buckets[op->bucket].team];
    ms_comm *comm = (op->ring == MS_OVER_TIED ? o->tied[op->bucket] : ring_of(o, team, op->ring))->device;
    ms_collective call = {op->collective, op->dtype, .in = address(o, op->buffer, op->dtype, op->in),
                          .out = address(o, op->buffer, op->dtype, op->out), .count = op->count};
    if (!overlap)
        return ms_comm_run(comm, &call, err);
    team->reducer = comm;
    return ms_comm_start(comm, &call, &team->started, err);
}

static ms_status finish_started(ms_optimizer *o, ms_error *err) {
    for (ms_team *team = o->teams; team < o->teams + o->n_teams; team++) {
        ms_ticket latest = team->started;
        team->started = 0;
        if (latest)
            MS_TRY(ms_comm_wait(team->reducer, latest, err));
    }
    return MS_OK;
}

/* What may come before the end of backward. */
static ms_status move(ms_optimizer *o, const ms_update_op *op, bool overlap, ms_error *err) {
    if (op->kind == MS_DO_COLLECTIVE)
        return communicate(o, op, overlap, err);
    void *wide = o->gradients + op->in, *narrow = address(o, MS_WIRE, op->dtype, op->in);
    if (op->kind == MS_DO_UNBIN)
        return o->kernels->bins(o->device,
                                &(ms_bins_args){op->count, o->bin_width, narrow, MS_BINS, {wide, NULL, MS_F32}}, err);
    if (op->kind == MS_DO_NARROW)
        return ms_cast_elements(o->device, narrow, op->dtype, wide, &MS_DESC(MS_F32, op->count), err);
    return ms_cast_elements(o->device, wide, MS_F32, narrow, &MS_DESC(op->dtype, op->count), err);
}

static ms_status run(ms_optimizer *o, const ms_update_op *op, ms_update_args args, ms_error *err) {
    if (op->kind == MS_DO_MEASURE_OWN || op->kind == MS_DO_CLIP_OWN)
        args.table = o->whole.device;
    switch (op->kind) {
    case MS_DO_MEASURE_OWN:
    case MS_DO_MEASURE: return o->kernels->measure(o->device, &args, err);
    case MS_DO_CLIP_OWN: return o->kernels->clip(o->device, &args, err);
    case MS_DO_DECIDE: return o->kernels->decide(o->device, &args, err);
    case MS_DO_ADVANCE: return o->kernels->advance(o->device, &args, err);
    case MS_DO_ADAPT: return o->kernels->adapt(o->device, &args, err);
    case MS_DO_MEASURE_EXACTLY: return o->kernels->measure_exactly(o->device, &args, err);
    case MS_DO_WEIGH_EXACTLY: return o->kernels->weigh_exactly(o->device, &args, err);
    case MS_DO_ROUND_SUMS:
        return o->kernels->round_sums(o->device, o->exact, op->count, address(o, op->buffer, MS_F32, 0), err);
    default: return move(o, op, false, err);
    }
}

/* In each step, since the rule may have been tuned, and programs differ in what they leave to sum. */
static void list_ops(ms_optimizer *o, bool sums_copies) {
    ms_update_spec spec = {&o->layout, &o->rule, o->reduce_dtype, .sums_copies = sums_copies};
    for (int team = 0; team < o->n_teams; team++) {
        spec.shard[team] = o->teams[team].shard ? o->teams[team].shard->rank : 0;
        for (int ring = 0; ring < MS_OVER_TIED; ring++) {
            const ms_group *group = ring_of(o, &o->teams[team], (ms_update_ring)ring);
            spec.sizes[team][ring] = group ? group->size : 1;
        }
    }
    o->n_ops = ms_list_update(&spec, o->ops);
}

ms_status ms_optimizer_begin(ms_optimizer *o, bool sums_copies, ms_error *err) {
    MS_TRY(ms_optimizer_check_mesh(o, err));
    MS_TRY(finish_started(o, err)); /* of a step that failed */
    list_ops(o, sums_copies);
    for (int index = 0; index < o->layout.n_buckets; index++)
        o->progress[index] = (ms_bucket_progress){.missing = o->layout.buckets[index].members, .next = o->n_ops};
    for (int at = o->n_ops - 1; at >= 0; at--)
        if (o->ops[at].bucket >= 0)
            o->progress[o->ops[at].bucket].next = at;
    o->missing = 0;
    for (int i = 0; i < o->layout.n_tensors; i++)
        o->missing += o->parameters[i].here;
    o->has_gradients = false;
    return MS_OK;
}

ms_status ms_optimizer_ready(ms_optimizer *o, int i, ms_error *err) {
    int bucket = o->layout.tensors[i].bucket;
    ms_bucket_progress *progress = &o->progress[bucket];
    o->missing--;
    if (--progress->missing > 0)
        return MS_OK;
    /* The last bucket has nothing left to overlap with, and a blocking collective is the faster kind. */
    ms_update_time latest = o->missing > 0 ? MS_WHEN_EARLY : MS_WHEN_READY;
    for (; progress->next < o->n_ops; progress->next++) {
        const ms_update_op *op = &o->ops[progress->next];
        if (op->bucket != bucket || op->when > latest)
            break;
        MS_TRY(move(o, op, op->when == MS_WHEN_EARLY, err));
    }
    return MS_OK;
}

ms_status ms_optimizer_progress(ms_optimizer *o, ms_error *err) {
    for (const ms_team *team = o->teams; team < o->teams + o->n_teams; team++)
        if (team->started)
            MS_TRY(ms_comm_progress(team->reducer, err));
    return MS_OK;
}

static ms_status run_the_rest(ms_optimizer *o, const ms_update_args *args, ms_error *err) {
    MS_TRY(finish_started(o, err));
    for (int at = 0; at < o->n_ops; at++) {
        const ms_update_op *op = &o->ops[at];
        bool has_run = op->bucket >= 0 && at < o->progress[op->bucket].next;
        if (!has_run && (args->update || op->when != MS_WHEN_UPDATING))
            MS_TRY(run(o, op, *args, err));
    }
    return MS_OK;
}

static ms_status publish_parameters(ms_optimizer *o, ms_error *err) {
    for (ms_held_parameter *p = o->parameters; p < o->parameters + o->layout.n_tensors; p++)
        if (p->home && p->home != p->entry->tensor)
            MS_TRY(ms_tensor_copy(p->entry->tensor, p->home, err));
    return MS_OK;
}

ms_status ms_optimizer_queue_update(ms_optimizer *o, const ms_hyper *hyper, const ms_fault *fault, const float *scored,
                                    ms_error *err) {
    ms_update_args args = {
        .table = o->owned.device,
        .rule = o->rule,
        .scaler = o->scaler,
        .lr = (float)hyper->lr,
        .weight_decay = (float)hyper->weight_decay,
        .update = hyper->update,
        .device_lr = hyper->device_lr,
        .device_decay = hyper->device_decay,
        .fault = fault,
        .scored = scored,
        .loss_scale = hyper->loss_scale ? hyper->loss_scale : &o->state->loss_scale,
        .state = o->state,
        .squares = o->squares,
        .norms = o->norms,
        .ratios = o->ratios,
        .exact = o->exact,
    };
    if (hyper->update)
        MS_TRY(queue_following(o, err));
    MS_TRY(run_the_rest(o, &args, err));
    if (hyper->update && o->rule.method != MS_CUSTOM)
        MS_TRY(publish_parameters(o, err));
    return o->device->ops->download(o->device, o->latest, o->state, sizeof *o->latest, err);
}

void ms_optimizer_count_update(ms_optimizer *o, const ms_hyper *hyper) {
    for (ms_held_parameter *p = o->parameters; hyper->update && p < o->parameters + o->layout.n_tensors; p++) {
        p->entry->version += o->rule.method != MS_CUSTOM;
        p->version = p->entry->version;
    }
    o->has_gradients = true;
}

ms_status ms_optimizer_update(ms_optimizer *o, const ms_hyper *hyper, const ms_fault *fault, const float *scored,
                              ms_error *err) {
    MS_TRY(ms_optimizer_queue_update(o, hyper, fault, scored, err));
    ms_optimizer_count_update(o, hyper);
    return MS_OK;
}

static const char *culprit(const ms_optimizer *o) {
    int i = o->layout.n_tensors - 1;
    while (o->layout.tensors[i].first_segment > o->latest->culprit)
        i--;
    return o->parameters[i].entry->name;
}

void ms_optimizer_result(ms_optimizer *o, ms_update_result *out) {
    const ms_update_state *s = o->latest;
    *out = (ms_update_result){
        .grad_norm = s->grad_norm,
        .skipped = s->verdict != MS_VERDICT_UPDATE && s->verdict != MS_VERDICT_MEASURE,
        .faulted = s->verdict == MS_VERDICT_FAULT,
        .empty = s->verdict == MS_VERDICT_EMPTY,
        .found_inf = s->found_inf,
        .culprit = s->found_inf ? culprit(o) : NULL,
        .lr = s->lr,
        .loss_scale = s->used_scale,
        .updates = s->updates,
    };
}

ms_status ms_optimizer_check_skips(ms_optimizer *o, int64_t limit, ms_error *err) {
    const ms_update_state *s = o->latest;
    if (limit == 0 || s->verdict != MS_VERDICT_OVERFLOW || s->futile == 0 || s->futile % limit != 0)
        return MS_OK;
    return ms_fail(err, MS_EDATA,
                   "the gradient of '%s' is not finite, and %d updates in a row were skipped at a loss scale of %g; "
                   "%scheck the data, lower the learning rate, or raise max_skips",
                   culprit(o), s->futile, (double)s->used_scale, s->used_scale > 1 ? "lower the scale, " : "");
}
