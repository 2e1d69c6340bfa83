/* One step: reduce the gradients bucket by bucket, update this rank's part, and share it. A steady step queues the
 * same work whatever its outcome, allocates nothing and never waits for the device. */
#include "vm/run/optimizer_private.h"

ms_status ms_optimizer_check_mesh(const ms_optimizer *o, ms_error *err) {
    if (o->mesh_epoch == o->context->mesh_epoch)
        return MS_OK;
    return ms_fail(err, MS_ELAYOUT, "this optimizer was made for an earlier mesh; make a new one after ms.init");
}

ms_status ms_convert_floats(ms_device *d, void *out, ms_dtype out_dtype, const void *in, ms_dtype in_dtype,
                            int64_t count, double factor, ms_error *err) {
    ms_map_args args = {
        .fn = factor == 1 ? MS_FN_COPY : MS_FN_AFFINE,
        .ndim = 1,
        .dims = {count},
        .out = {out, out_dtype, {1}},
        .in = {{(void *)in, in_dtype, {1}}},
        .a = factor,
    };
    return d->kernels->map(d, &args, err);
}

float *ms_optimizer_gradient(ms_optimizer *o, int i) {
    const ms_flat_tensor *t = &o->layout.tensors[i];
    return o->gradients + o->layout.buckets[t->bucket].gradient_offset + t->offset;
}

const float *ms_optimizer_loss_scale(ms_optimizer *o) {
    return &o->state->loss_scale;
}

const ms_update_state *ms_optimizer_state(const ms_optimizer *o) {
    return o->state;
}

/* ---- The tables of addresses, which change only when memory has moved ---- */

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

static ms_status check_entry(const ms_optimizer *o, const ms_held_parameter *p, ms_error *err) {
    const ms_tensor *now = p->entry->tensor;
    if (now && now->device == o->device && ms_same_desc(&now->desc, &p->slice))
        return MS_OK;
    return ms_fail(err, MS_ESHAPE, "the optimizer needs parameter '%s' as %s on the %s, but it is now %s on the %s",
                   p->entry->name, ms_desc_str(&p->slice).text, o->device->name,
                   now ? ms_desc_str(&now->desc).text : "missing", now ? now->device->name : o->device->name);
}

ms_status ms_follow_parameters(ms_optimizer *o, ms_error *err) {
    for (int i = 0; i < o->layout.n_tensors; i++)
        MS_TRY(check_entry(o, &o->parameters[i], err));
    bool moved = false, written = false;
    for (int i = 0; i < o->layout.n_tensors; i++) {
        ms_held_parameter *p = &o->parameters[i];
        ms_segment *s = ms_owned_segment(o, i);
        const ms_tensor *storage = p->home ? p->home : p->entry->tensor;
        if (storage != p->entry->tensor)
            MS_TRY(ms_tensor_copy(p->home, p->entry->tensor, err));
        void *data = (char *)storage->data + (size_t)p->first * ms_dtype_size(s->dtype);
        if (data != (s->dtype == MS_F32 ? (void *)s->weight : s->rounded)) {
            MS_TRY(before_change(o, &moved, err));
            if (s->dtype == MS_F32)
                s->weight = data;
            else
                s->rounded = data;
        }
        written |= s->dtype != MS_F32 && p->version != p->entry->version;
        p->version = p->entry->version;
    }
    if (moved)
        MS_TRY(ms_upload_table(o, &o->owned, err));
    return written || moved ? o->kernels->reconcile(o->device, &o->owned.device, err) : MS_OK;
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

/* ---- Reduction ---- */

static ms_status sum_floats(const ms_group *group, float *data, int64_t count, ms_error *err) {
    if (!group || group->size == 1 || count == 0)
        return MS_OK;
    ms_collective call = {.kind = MS_ALL_REDUCE, .dtype = MS_F32, .in = data, .out = data, .count = count};
    return ms_comm_run(group->device, &call, err);
}

/* With blocks and no ring across them, every rank gets the whole sum and keeps its piece. */
static bool scatters(const ms_optimizer *o) {
    return o->shard && (o->across || o->shard->size == o->data->size);
}

static ms_comm *reducer(const ms_optimizer *o) {
    return scatters(o) ? o->shard->device : o->data->device;
}

static int64_t piece_offset(const ms_optimizer *o, const ms_bucket *b) {
    return b->gradient_offset + (o->shard ? o->shard->rank * b->piece : 0);
}

static void *on_wire(const ms_optimizer *o, int64_t offset) {
    return o->wire ? (void *)(o->wire + offset) : (void *)(o->gradients + offset);
}

static ms_status reduce_bucket(ms_optimizer *o, int index, bool overlap, ms_error *err) {
    const ms_bucket *b = &o->layout.buckets[index];
    o->progress[index].reduced = true;
    if (b->count == 0) /* it is on other stages */
        return MS_OK;
    void *data = on_wire(o, b->gradient_offset);
    if (o->wire)
        MS_TRY(ms_convert_floats(o->device, data, o->reduce_dtype, o->gradients + b->gradient_offset, MS_F32, b->count,
                                 1, err));
    ms_collective call = {.kind = MS_ALL_REDUCE, .dtype = o->reduce_dtype, .in = data, .out = data, .count = b->count};
    if (scatters(o)) {
        call.kind = MS_REDUCE_SCATTER;
        call.out = on_wire(o, piece_offset(o, b));
        call.count = b->piece;
    }
    ms_comm *comm = reducer(o);
    return overlap ? ms_comm_start(comm, &call, &o->started, err) : ms_comm_run(comm, &call, err);
}

static ms_status finish_started(ms_optimizer *o, ms_error *err) {
    ms_ticket latest = o->started;
    o->started = 0;
    return ms_comm_wait(reducer(o), latest, err);
}

static ms_status finish_reduction(ms_optimizer *o, ms_error *err) {
    if (o->data->size == 1)
        return MS_OK;
    MS_TRY(finish_started(o, err));
    for (int index = 0; index < o->layout.n_buckets; index++) {
        const ms_bucket *b = &o->layout.buckets[index];
        if (!o->progress[index].reduced)
            MS_TRY(reduce_bucket(o, index, false, err));
        int64_t offset = piece_offset(o, b);
        void *piece = on_wire(o, offset);
        ms_collective call = {MS_ALL_REDUCE, o->reduce_dtype, .in = piece, .out = piece, .count = b->piece};
        if (o->across && b->count > 0)
            MS_TRY(ms_comm_run(o->across->device, &call, err));
        if (o->wire)
            MS_TRY(ms_convert_floats(o->device, o->gradients + offset, MS_F32, piece, call.dtype, b->piece, 1, err));
    }
    return MS_OK;
}

static bool clips_each_rank(const ms_optimizer *o) {
    return o->rule.clip_each_rank && o->rule.clip > 0;
}

ms_status ms_optimizer_begin(ms_optimizer *o, bool sum_over_tp, ms_error *err) {
    MS_TRY(ms_optimizer_check_mesh(o, err));
    MS_TRY(finish_started(o, err)); /* of a step that failed */
    for (int index = 0; index < o->layout.n_buckets; index++)
        o->progress[index] = (ms_bucket_progress){.missing = o->layout.buckets[index].members};
    o->missing = 0;
    for (int i = 0; i < o->layout.n_tensors; i++)
        o->missing += o->parameters[i].here;
    o->sum_over_tp = sum_over_tp;
    o->has_gradients = false;
    return MS_OK;
}

ms_status ms_optimizer_ready(ms_optimizer *o, int i, ms_error *err) {
    int index = o->layout.tensors[i].bucket;
    const ms_bucket *b = &o->layout.buckets[index];
    o->missing--;
    if (--o->progress[index].missing > 0)
        return MS_OK;
    if (o->sum_over_tp && !b->split)
        MS_TRY(sum_floats(o->tensor, o->gradients + b->gradient_offset, b->count, err));
    /* The last bucket has nothing left to overlap with, and a blocking collective is the faster kind. */
    if (o->data->size == 1 || o->missing == 0 || clips_each_rank(o) || o->tied[index])
        return MS_OK;
    return reduce_bucket(o, index, true, err);
}

ms_status ms_optimizer_progress(ms_optimizer *o, ms_error *err) {
    return o->started ? ms_comm_progress(reducer(o), err) : MS_OK;
}

/* ---- The update ---- */

/* Only now, since the holders finish these gradients at opposite ends of the schedule. */
static ms_status sum_tied(ms_optimizer *o, ms_error *err) {
    for (int index = 0; index < o->layout.n_buckets; index++) {
        const ms_bucket *b = &o->layout.buckets[index];
        MS_TRY(sum_floats(o->tied[index], o->gradients + b->gradient_offset, b->count, err));
    }
    return MS_OK;
}

static ms_status clip_this_rank(ms_optimizer *o, ms_update_args args, ms_error *err) {
    args.table = o->whole.device;
    MS_TRY(o->kernels->measure(o->device, &args, err));
    ms_group *replica = o->tensor;
    if (o->layout.n_tensors && o->layout.tensors[0].holders)
        MS_TRY(ms_find_group(o->context, MS_RING_MODEL, &replica, err));
    MS_TRY(sum_floats(replica, o->squares, o->layout.n_tensors, err));
    return o->kernels->clip(o->device, &args, err);
}

static ms_status publish_parameters(ms_optimizer *o, ms_error *err) {
    for (int index = 0; o->shard && index < o->layout.n_buckets; index++) {
        const ms_bucket *b = &o->layout.buckets[index];
        char *data = (char *)o->flat->data + b->parameter_byte;
        const char *piece = data + (size_t)(o->shard->rank * b->piece) * ms_dtype_size(b->dtype);
        ms_collective call = {MS_ALL_GATHER, b->dtype, .in = piece, .out = data, .count = b->piece};
        if (b->count > 0)
            MS_TRY(ms_comm_run(o->shard->device, &call, err));
    }
    for (ms_held_parameter *p = o->parameters; p < o->parameters + o->layout.n_tensors; p++) {
        if (p->home && p->home != p->entry->tensor)
            MS_TRY(ms_tensor_copy(p->entry->tensor, p->home, err));
        p->version = ++p->entry->version;
    }
    return MS_OK;
}

static ms_status move_weights(ms_optimizer *o, const ms_update_args *args, ms_error *err) {
    MS_TRY(ms_follow_parameters(o, err));
    if (o->rule.method == MS_CUSTOM)
        return MS_OK;
    MS_TRY(o->kernels->advance(o->device, args, err));
    if (o->rule.method == MS_LAMB) {
        MS_TRY(sum_floats(o->all, o->norms, 2 * (int64_t)o->layout.n_tensors, err));
        MS_TRY(o->kernels->adapt(o->device, args, err));
    }
    return publish_parameters(o, err);
}

ms_status ms_optimizer_update(ms_optimizer *o, const ms_hyper *hyper, const ms_fault *fault, const float *scored,
                              ms_error *err) {
    ms_update_args args = {
        .table = o->owned.device,
        .rule = o->rule,
        .scaler = o->scaler,
        .lr = (float)hyper->lr,
        .weight_decay = (float)hyper->weight_decay,
        .update = hyper->update,
        .device_lr = hyper->device_lr,
        .fault = fault,
        .scored = scored,
        .loss_scale = hyper->loss_scale ? hyper->loss_scale : &o->state->loss_scale,
        .state = o->state,
        .squares = o->squares,
        .norms = o->norms,
        .ratios = o->ratios,
    };
    MS_TRY(sum_tied(o, err));
    if (clips_each_rank(o) && hyper->update)
        MS_TRY(clip_this_rank(o, args, err));
    MS_TRY(finish_reduction(o, err));
    MS_TRY(o->kernels->measure(o->device, &args, err));
    MS_TRY(sum_floats(o->all, o->squares, o->layout.n_tensors + 1, err));
    MS_TRY(o->kernels->decide(o->device, &args, err));
    if (hyper->update)
        MS_TRY(move_weights(o, &args, err));
    o->has_gradients = true;
    return o->device->ops->download(o->device, o->latest, o->state, sizeof *o->latest, err);
}

void ms_optimizer_result(ms_optimizer *o, ms_update_result *out) {
    const ms_update_state *s = o->latest;
    *out = (ms_update_result){
        .grad_norm = s->grad_norm,
        .skipped = s->verdict != MS_VERDICT_UPDATE && s->verdict != MS_VERDICT_MEASURE,
        .faulted = s->verdict == MS_VERDICT_FAULT,
        .empty = s->verdict == MS_VERDICT_EMPTY,
        .found_inf = s->found_inf,
        .culprit = s->found_inf ? o->parameters[s->culprit].entry->name : NULL,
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
                   o->parameters[s->culprit].entry->name, s->futile, (double)s->used_scale,
                   s->used_scale > 1 ? "lower the scale, " : "");
}
