/* Makes an optimizer: its groups, buffers and tables. */
#include "vm/run/optimizer_private.h"
#include "vm/run/shard.h"

#include <stdlib.h>
#include <string.h>

static ms_status find_optional_group(ms_context *ctx, int ring_id, ms_group **out, ms_error *err) {
    if (ring_id != MS_RING_NONE)
        MS_TRY(ms_find_group(ctx, ring_id, out, err));
    return MS_OK;
}

/* Whether `part` is every `stride`-th member of `whole`, from its `first`. */
static bool is_run(const ms_group *part, const ms_group *whole, int first, int stride) {
    for (int r = 0; r < part->size; r++)
        if (first + r * stride >= whole->size || part->ranks[r] != whole->ranks[first + r * stride])
            return false;
    return true;
}

static ms_status find_team(ms_context *ctx, const ms_team_rings *rings, ms_team *t, ms_error *err) {
    MS_TRY(ms_find_group(ctx, rings->data, &t->data, err));
    MS_TRY(find_optional_group(ctx, rings->shard, &t->shard, err));
    MS_TRY(find_optional_group(ctx, rings->across, &t->across, err));
    int ranks = t->data->size, rank = t->data->rank, shards = t->shard ? t->shard->size : 1;
    if (t->shard && (ranks % shards != 0 || !is_run(t->shard, t->data, rank / shards * shards, 1)))
        return ms_fail(err, MS_ELAYOUT,
                       "ring %d (%d ranks) shards the state, so it must be one of the equal blocks of consecutive "
                       "members of ring %d (%d ranks)",
                       rings->shard, shards, rings->data, ranks);
    if (t->across && (t->across->size != ranks / shards || !is_run(t->across, t->data, rank % shards, shards)))
        return ms_fail(err, MS_ELAYOUT,
                       "ring %d (%d ranks) sums across blocks of %d, so it must hold the same place of each block of "
                       "ring %d (%d ranks), in order",
                       rings->across, t->across->size, shards, rings->data, ranks);
    if (shards == 1 || shards == ranks)
        t->across = NULL;
    if (shards == 1)
        t->shard = NULL;
    return MS_OK;
}

static ms_status find_groups(ms_optimizer *o, const ms_optimizer_rings *rings, ms_error *err) {
    bool reduces = false;
    for (o->n_teams = 0; o->n_teams < rings->n_teams; o->n_teams++) {
        MS_TRY(find_team(o->context, &rings->teams[o->n_teams], &o->teams[o->n_teams], err));
        reduces |= o->teams[o->n_teams].data->size > 1;
    }
    if (!reduces && o->reduce_dtype != MS_BINS)
        o->reduce_dtype = MS_F32;
    MS_TRY(ms_find_group(o->context, rings->all, &o->all, err));
    MS_TRY(find_optional_group(o->context, rings->tensor, &o->tensor, err));
    if (o->tensor && o->tensor->size == 1)
        o->tensor = NULL;
    return MS_OK;
}

static bool is_split_over(const ms_entry *entry, const ms_group *group) {
    return group && ms_is_split_over(&entry->splits, group->id);
}

static ms_status find_parameter(ms_optimizer *o, int i, const ms_parameter *given, ms_error *err) {
    ms_entry *entry = ms_scope_find(o->scope, given->name);
    if (!entry || !entry->tensor)
        return ms_fail(err, MS_EINVAL, "parameter '%s' has no value yet; run the startup program first", given->name);
    const ms_desc *slice = &entry->tensor->desc;
    if (!ms_is_float(slice->dtype))
        return ms_fail(err, MS_EDTYPE, "parameter '%s' is %s, and only floats can be trained", given->name,
                       ms_desc_str(slice).text);
    for (int earlier = 0; earlier < i; earlier++)
        if (o->parameters[earlier].entry == entry)
            return ms_fail(err, MS_EINVAL, "parameter '%s' is given twice", given->name);
    int64_t slices = 1, offset[MS_MAX_DIMS] = {0};
    for (const ms_split *split = entry->splits.at; split < entry->splits.at + entry->splits.count; split++) {
        ms_group *group = NULL;
        MS_TRY(ms_find_group(o->context, split->ring_id, &group, err));
        slices *= group->size;
    }
    MS_TRY(ms_shard_desc(o->context, &entry->whole, &entry->splits, &(ms_desc){0}, offset, err));
    o->parameters[i] = (ms_held_parameter){.entry = entry,
                                           .slice = *slice,
                                           .here = ms_holds(o->context, entry->holders),
                                           .version = entry->version - 1,
                                           .first_expert = offset[0]};
    o->layout.tensors[i] = (ms_flat_tensor){
        .count = ms_numel(slice),
        .mean_count = slices > 1 ? ms_numel(&entry->whole) / slices : ms_numel(slice),
        .dtype = slice->dtype,
        .split = is_split_over(entry, o->tensor),
        .holders = entry->holders,
        .team = given->team,
        .experts = given->experts,
        .decayed = given->decay_mult != 0,
    };
    return MS_OK;
}

static ms_status lay_out(ms_optimizer *o, const ms_optimizer_config *config, ms_error *err) {
    o->layout = (ms_flat_layout){
        .tensors = MS_NEW(&o->pool, ms_flat_tensor, config->count + 1),
        .n_tensors = config->count,
        .moments = ms_moment_count(&config->rule),
        .alignment = config->alignment,
        .bucket_size = config->bucket_size,
        .buckets = MS_NEW(&o->pool, ms_bucket, config->count + 1),
    };
    for (int team = 0; team < o->n_teams; team++)
        o->layout.shards[team] = o->teams[team].shard ? o->teams[team].shard->size : 1;
    o->parameters = MS_NEW(&o->pool, ms_held_parameter, config->count + 1);
    o->progress = MS_NEW(&o->pool, ms_bucket_progress, config->count + 1);
    if (!o->layout.tensors || !o->layout.buckets || !o->parameters || !o->progress)
        return ms_no_memory(err);
    for (int i = 0; i < config->count; i++)
        MS_TRY(find_parameter(o, i, &config->parameters[i], err));
    ms_lay_out(&o->layout);
    o->ops = MS_NEW(&o->pool, ms_update_op, ms_most_update_ops(&o->layout));
    return o->ops ? MS_OK : ms_no_memory(err);
}

/* Copies of a parameter on several pipeline ranks sum their gradients over a ring of their own. */
static ms_status tie_buckets(ms_optimizer *o, ms_error *err) {
    ms_group *pp = NULL;
    MS_TRY(ms_find_group(o->context, MS_RING_PP, &pp, err));
    o->stage_rank = pp->rank;
    o->model = o->tensor;
    if (o->layout.n_tensors && o->layout.tensors[0].holders)
        MS_TRY(ms_find_group(o->context, MS_RING_MODEL, &o->model, err));
    o->tied = MS_NEW(&o->pool, ms_group *, o->layout.n_buckets);
    if (!o->tied)
        return ms_no_memory(err);
    for (int index = 0; index < o->layout.n_buckets; index++)
        MS_TRY(ms_tie_group(o->context, o->layout.buckets[index].holders, &o->tied[index], err));
    return MS_OK;
}

static ms_status check_memory(const ms_optimizer *o, ms_error *err) {
    const ms_flat_layout *l = &o->layout;
    double gradients = (double)ms_gradient_bytes(l, o->reduce_dtype);
    int sharers = o->device->is_host && o->all->size == o->context->size ? o->context->local_size : 1;
    double state = (double)ms_state_bytes(l), available = (double)o->device->ops->free_bytes(o->device) / sharers;
    /* The parameters move to their flat buffer before the rest is allocated. */
    double needed = gradients + state > (double)l->parameter_bytes ? gradients + state : (double)l->parameter_bytes;
    if (needed <= available)
        return MS_OK;
    return ms_fail(err, MS_ENOMEM,
                   "the optimizer needs %s on the %s (%s of gradients, %s of moments and master weights), and %s is "
                   "free for this rank; use a smaller model, %s",
                   ms_bytes_str(needed).text, o->device->name, ms_bytes_str(gradients).text, ms_bytes_str(state).text,
                   ms_bytes_str(available).text,
                   o->teams[0].shard || o->teams[0].data->size == 1 ? "or more ranks"
                                                                    : "more tp ranks, or a sharded optimizer");
}

/* `pointer` is a T **. The memory is zeroed. */
static ms_status allocate(ms_optimizer *o, void *pointer, int64_t count, size_t item_bytes, ms_error *err) {
    size_t bytes = (size_t)count * item_bytes;
    MS_TRY(ms_tensor_new(o->device, &MS_DESC(MS_BOOL, (int64_t)bytes), &o->blocks[o->n_blocks], err));
    void *memory = o->blocks[o->n_blocks++]->data;
    memcpy(pointer, (const void *)&memory, sizeof memory);
    return o->device->ops->zero(o->device, memory, bytes, err);
}

static ms_status allocate_staging(ms_optimizer *o, void *pointer, size_t bytes, ms_error *err) {
    void *memory;
    MS_TRY(o->device->ops->alloc_staging(o->device, bytes, &memory, err));
    memset(memory, 0, bytes);
    memcpy(pointer, (const void *)&memory, sizeof memory);
    return MS_OK;
}

/* So that one all-gather brings a whole bucket up to date. */
static ms_status flatten_parameters(ms_optimizer *o, ms_error *err) {
    MS_TRY(ms_tensor_new(o->device, &MS_DESC(MS_BOOL, o->layout.parameter_bytes), &o->flat, err));
    MS_TRY(o->device->ops->zero(o->device, o->flat->data, (size_t)o->layout.parameter_bytes, err));
    for (int i = 0; i < o->layout.n_tensors; i++) {
        const ms_flat_tensor *t = &o->layout.tensors[i];
        ms_held_parameter *p = &o->parameters[i];
        if (!ms_team_of(o, i)->shard)
            continue;
        size_t byte = (size_t)o->layout.buckets[t->bucket].parameter_byte + (size_t)t->offset * ms_dtype_size(t->dtype);
        MS_TRY(ms_tensor_view(o->flat, byte, &p->slice, &p->home, err));
        MS_TRY(ms_tensor_copy(p->home, p->entry->tensor, err));
        ms_entry_bind(p->entry, p->home);
    }
    return MS_OK;
}

static ms_status allocate_buffers(ms_optimizer *o, ms_error *err) {
    const ms_flat_layout *l = &o->layout;
    MS_TRY(allocate(o, (void *)&o->gradients, l->gradient_count, sizeof(float), err));
    for (int k = 0; k < l->moments; k++)
        MS_TRY(allocate(o, (void *)&o->moments[k], l->moment_count, sizeof(float), err));
    MS_TRY(allocate(o, (void *)&o->masters, l->master_count, sizeof(float), err));
    if (o->reduce_dtype != MS_F32)
        MS_TRY(allocate(o, (void *)&o->wire, l->gradient_count, ms_dtype_size(o->reduce_dtype), err));
    if (o->reduce_dtype == MS_BINS)
        MS_TRY(allocate(o, (void *)&o->exact, ms_exact_count(l), sizeof *o->exact, err));
    int64_t n = l->n_segments;
    MS_TRY(allocate(o, (void *)&o->norms, 4 * n + 1, sizeof(float), err));
    o->ratios = o->norms + 2 * n;
    o->squares = o->ratios + n;
    MS_TRY(allocate(o, (void *)&o->state, 1, sizeof(ms_update_state), err));
    return allocate_staging(o, (void *)&o->latest, sizeof(ms_update_state), err);
}

/* Everything but the parameters' own addresses, which ms_follow_parameters keeps current. */
static void describe_segments(ms_optimizer *o, const ms_optimizer_config *config) {
    const ms_flat_layout *l = &o->layout;
    for (int i = 0; i < l->n_tensors; i++) {
        const ms_flat_tensor *t = &l->tensors[i];
        const ms_bucket *b = &l->buckets[t->bucket];
        const ms_team *team = ms_team_of(o, i);
        int shard = team->shard ? team->shard->rank : 0;
        bool first_copy = (t->split || !o->tensor || o->tensor->rank == 0) &&
                          (!t->holders || __builtin_ctzll(t->holders) == o->stage_rank);
        if (o->whole.host)
            o->whole.host[i] =
                (ms_segment){.count = t->count, .gradient = ms_optimizer_gradient(o, i), .share = first_copy};

        int64_t first = o->parameters[i].first = ms_first_owned(l, i, shard);
        int64_t count = ms_first_owned(l, i, shard + 1) - first;
        int64_t in_piece = count > 0 ? t->offset + first - shard * b->piece : 0;
        o->parameters[i].owned = (ms_segment){
            .count = count,
            .gradient = ms_optimizer_gradient(o, i) + first,
            .m = l->moments > 0 ? o->moments[0] + b->moment_offset + in_piece : NULL,
            .v = l->moments > 1 ? o->moments[1] + b->moment_offset + in_piece : NULL,
            .weight = t->dtype != MS_F32 ? o->masters + b->master_offset + in_piece : NULL,
            .dtype = t->dtype,
            .lr_mult = (float)config->parameters[i].lr_mult,
            .decay_mult = (float)config->parameters[i].decay_mult,
            .share = first_copy && team->data->rank < l->shards[t->team],
        };
        ms_cut_segments(o, i);
    }
}

static ms_status index_chunks(ms_optimizer *o, ms_segment_table *table, int n_segments, ms_error *err) {
    ms_segments *device = &table->device;
    device->n_segments = n_segments;
    for (ms_segment *s = table->host; s < table->host + device->n_segments; s++) {
        int64_t chunks = (s->count + o->kernels->chunk - 1) / o->kernels->chunk;
        if (chunks > INT32_MAX / 2 - device->n_chunks)
            return ms_fail(err, MS_ENOMEM, "one rank can update at most 2^30 chunks of %d elements", o->kernels->chunk);
        s->first_chunk = device->n_chunks;
        s->chunks = (int32_t)chunks;
        device->n_chunks += s->chunks;
    }
    int32_t *index = MS_NEW(&o->pool, int32_t, device->n_chunks + 1), *device_index;
    if (!index)
        return ms_no_memory(err);
    for (int i = 0; i < device->n_segments; i++)
        for (int32_t c = 0; c < table->host[i].chunks; c++)
            index[table->host[i].first_chunk + c] = i;
    MS_TRY(allocate(o, (void *)&device->segments, device->n_segments, sizeof(ms_segment), err));
    int64_t room = ms_most_chunks(&o->layout, o->kernels->chunk, table == &o->whole);
    MS_TRY(allocate(o, (void *)&device->partials, room, 2 * sizeof(float), err));
    MS_TRY(allocate(o, (void *)&device_index, room, sizeof(int32_t), err));
    device->chunk_segment = device_index;
    MS_TRY(o->device->ops->upload(o->device, device_index, index, (size_t)device->n_chunks * sizeof *index, err));
    return ms_upload_table(o, table, err);
}

static ms_status make_tables(ms_optimizer *o, const ms_optimizer_config *config, ms_error *err) {
    size_t bytes = (size_t)(o->layout.n_segments + 1) * sizeof(ms_segment);
    MS_TRY(allocate_staging(o, (void *)&o->owned.host, bytes, err));
    if (config->gathers || config->rule.clip_each_rank)
        MS_TRY(allocate_staging(o, (void *)&o->whole.host, bytes, err));
    describe_segments(o, config);
    MS_TRY(index_chunks(o, &o->owned, o->layout.n_segments, err));
    return o->whole.host ? index_chunks(o, &o->whole, o->layout.n_tensors, err) : MS_OK;
}

static ms_status build(ms_optimizer *o, const ms_optimizer_config *config, ms_error *err) {
    MS_TRY(find_groups(o, &config->rings, err));
    MS_TRY(lay_out(o, config, err));
    MS_TRY(tie_buckets(o, err));
    MS_TRY(check_memory(o, err));
    if (o->layout.parameter_bytes > 0)
        MS_TRY(flatten_parameters(o, err));
    MS_TRY(allocate_buffers(o, err));
    MS_TRY(make_tables(o, config, err));
    *o->latest = (ms_update_state){.power1 = 1, .power2 = 1, .loss_scale = (float)config->loss_scale, .culprit = -1};
    MS_TRY(o->device->ops->upload(o->device, o->state, o->latest, sizeof *o->latest, err));
    ms_map_args ones = {
        .fn = MS_FN_FILL, .ndim = 1, .dims = {o->layout.n_segments}, .out = {o->ratios, MS_F32, {1}}, .a = 1};
    MS_TRY(o->device->kernels->map(o->device, &ones, err));
    MS_TRY(ms_follow_parameters(o, err));
    return o->device->ops->sync(o->device, err);
}

ms_status ms_optimizer_new(ms_context *ctx, ms_scope *scope, const ms_optimizer_config *config, ms_optimizer **out,
                           ms_error *err) {
    ms_optimizer *o = malloc(sizeof *o);
    if (!o)
        return ms_no_memory(err);
    *o = (ms_optimizer){
        .context = ctx,
        .device = ctx->device,
        .kernels = ctx->device->kernels->update,
        .scope = scope,
        .mesh_epoch = ctx->mesh_epoch,
        .serial = ctx->optimizers++,
        .rule = config->rule,
        .scaler = config->scaler,
        .reduce_dtype = config->reduce_dtype,
        .bin_width = 1, /* until a job says: zeroed bins are 0 at any width */
    };
    ms_status status = build(o, config, err);
    if (status != MS_OK) {
        o->device->ops->sync(o->device, &(ms_error){0}); /* queued uploads read the tables */
        ms_optimizer_free(o);
        return status;
    }
    *out = o;
    return MS_OK;
}

void ms_optimizer_free(ms_optimizer *o) {
    if (!o)
        return;
    void *staging[] = {o->owned.host, o->whole.host, o->latest};
    for (int i = 0; i < MS_COUNT(staging); i++)
        if (staging[i])
            o->device->ops->free_staging(o->device, staging[i]);
    for (int i = 0; i < o->n_blocks; i++)
        ms_tensor_release(o->blocks[i]);
    for (int i = 0; o->parameters && i < o->layout.n_tensors; i++)
        ms_tensor_release(o->parameters[i].home);
    ms_tensor_release(o->flat);
    ms_pool_free(&o->pool);
    free(o);
}

void ms_optimizer_tune(ms_optimizer *o, const ms_update_rule *rule, const ms_scaler *scaler) {
    o->rule = *rule;
    o->scaler = *scaler;
}
