/* Reading and writing an optimizer's tensors between steps, as whole logical ones. */
#include "vm/base/hash.h"
#include "vm/ranks/lockstep.h"
#include "vm/run/optimizer_private.h"
#include "vm/run/shard.h"

#include <stdio.h>
#include <stdlib.h>

static const char *const quantity_names[] = {"value", "gradient", "first moment", "second moment"};

int ms_optimizer_count(const ms_optimizer *o) {
    return o->layout.n_tensors;
}

int ms_optimizer_find(const ms_optimizer *o, const char *name) {
    for (int i = 0; i < o->layout.n_tensors; i++)
        if (strcmp(o->parameters[i].entry->name, name) == 0)
            return i;
    return -1;
}

const ms_entry *ms_optimizer_entry(const ms_optimizer *o, int i) {
    return o->parameters[i].entry;
}

int64_t ms_optimizer_owned(const ms_optimizer *o, int i) {
    return ms_owned_segment(o, i)->count;
}

const ms_flat_layout *ms_optimizer_layout(const ms_optimizer *o) {
    return &o->layout;
}

static ms_status download(ms_optimizer *o, float *host, const float *device, int64_t count, ms_error *err) {
    MS_TRY(o->device->ops->download(o->device, host, device, (size_t)count * sizeof(float), err));
    return o->device->ops->sync(o->device, err);
}

static ms_status gather_shards(ms_optimizer *o, int i, float *slice, ms_error *err) {
    const ms_group *shard = ms_team_of(o, i)->shard;
    int64_t *counts = malloc((size_t)shard->size * sizeof *counts);
    if (!counts)
        return ms_no_memory(err);
    for (int r = 0; r < shard->size; r++)
        counts[r] = ms_first_owned(&o->layout, i, r + 1) - ms_first_owned(&o->layout, i, r);
    ms_collective call = {MS_ALL_GATHER, MS_F32, .in = slice + o->parameters[i].first, .out = slice,
                          .out_counts = counts};
    ms_status status = ms_comm_run(shard->host, &call, err);
    free(counts);
    return status;
}

static ms_status read_slice(ms_optimizer *o, int i, ms_quantity what, float *slice, ms_error *err) {
    const ms_segment *s = ms_owned_segment(o, i);
    const float *owned[] = {s->weight, s->gradient, s->m, s->v};
    MS_TRY(download(o, slice + o->parameters[i].first, owned[what], s->count, err));
    if (ms_team_of(o, i)->shard)
        MS_TRY(gather_shards(o, i, slice, err));
    if (what != MS_GRADIENT)
        return MS_OK;
    const ms_strided all = {slice, MS_F32, {1}};
    const ms_map_args unscale = {.fn = MS_FN_AFFINE,
                                 .ndim = 1,
                                 .dims = {o->layout.tensors[i].count},
                                 .out = all,
                                 .in = {all},
                                 .a = 1 / (o->latest->used_scale * o->rule.divisor)};
    return o->context->host->kernels->map(o->context->host, &unscale, err);
}

static bool is_spread(const ms_optimizer *o, int i) {
    return o->layout.tensors[i].split || ms_is_split_beyond_tp(&o->parameters[i].entry->splits);
}

static ms_status read_whole(ms_optimizer *o, int i, ms_quantity what, ms_tensor **out, ms_error *err) {
    const ms_entry *entry = o->parameters[i].entry;
    ms_desc desc = o->parameters[i].slice;
    desc.dtype = MS_F32;
    ms_tensor *slice;
    MS_TRY(ms_tensor_new(o->context->host, &desc, &slice, err));
    ms_status status = read_slice(o, i, what, slice->data, err);
    if (status == MS_OK && is_spread(o, i))
        status = ms_shard_gather(o->context, slice, &entry->whole, &entry->splits, out, err);
    else if (status == MS_OK)
        *out = ms_tensor_retain(slice);
    ms_tensor_release(slice);
    return status;
}

static ms_status meet_to_read(ms_optimizer *o, int i, ms_quantity what, const char *origin, ms_error *err) {
    const char *name = o->parameters[i].entry->name;
    char doing[512];
    snprintf(doing, sizeof doing, "reading the %s of '%s'%s%s", quantity_names[what], name, origin ? " at " : "",
             origin ? origin : "");
    const ms_group *shard = ms_team_of(o, i)->shard;
    const ms_group *group = !o->layout.tensors[i].split ? shard : shard ? o->all : o->tensor;
    if (o->layout.tensors[i].holders || ms_is_split_beyond_tp(&o->parameters[i].entry->splits))
        group = o->all;
    if (!group)
        return MS_OK;
    return ms_handshake_group(o->context, group, ms_hash_string(what, name), doing,
                              "it is spread over the ranks, so all of them must ask for it", err);
}

ms_status ms_optimizer_read(ms_optimizer *o, int i, ms_quantity what, const char *origin, ms_tensor **out,
                            ms_error *err) {
    const ms_entry *entry = o->parameters[i].entry;
    MS_TRY(ms_optimizer_check_mesh(o, err));
    if (what == MS_GRADIENT && !o->has_gradients)
        return ms_fail(err, MS_EINVAL, "'%s' has no gradient yet; take a step first", entry->name);
    if ((int)what - MS_MOMENT1 >= o->layout.moments)
        return ms_fail(err, MS_EINVAL, "this optimizer keeps no %s", quantity_names[what]);
    if (what == MS_WEIGHT)
        MS_TRY(ms_follow_parameters(o, err));
    MS_TRY(meet_to_read(o, i, what, origin, err));

    ms_desc desc = entry->whole;
    desc.dtype = MS_F32;
    ms_tensor *whole = NULL;
    if (o->parameters[i].here)
        MS_TRY(read_whole(o, i, what, &whole, err));
    if (ms_shard_spread(o->context, entry->holders, &desc, &whole, err) != MS_OK) {
        ms_tensor_release(whole);
        return err->code;
    }
    *out = whole;
    return MS_OK;
}

static ms_status write_master(ms_optimizer *o, int i, ms_tensor *slice, const ms_tensor *whole, ms_error *err) {
    const ms_segment *s = ms_owned_segment(o, i);
    MS_TRY(ms_shard_fill(o->context, slice, whole, &o->parameters[i].entry->splits, err));
    const float *owned = (const float *)slice->data + o->parameters[i].first;
    MS_TRY(o->device->ops->upload(o->device, s->weight, owned, (size_t)s->count * sizeof(float), err));
    return o->device->ops->sync(o->device, err);
}

ms_status ms_optimizer_write(ms_optimizer *o, int i, const ms_tensor *whole, ms_error *err) {
    ms_held_parameter *p = &o->parameters[i];
    const ms_desc *shape = is_spread(o, i) || !p->here ? &p->entry->whole : &p->slice;
    if (!ms_same_shape(&whole->desc, shape))
        return ms_fail(err, MS_ESHAPE, "parameter '%s' has the shape %s, not %s", p->entry->name,
                       ms_shape_str(shape).text, ms_shape_str(&whole->desc).text);
    MS_TRY(ms_optimizer_check_mesh(o, err));
    p->entry->sets++;
    if (!p->here)
        return MS_OK;
    MS_TRY(ms_follow_parameters(o, err));
    MS_TRY(ms_shard_fill(o->context, p->entry->tensor, whole, &p->entry->splits, err));
    p->version = ++p->entry->version;
    if (p->slice.dtype == MS_F32)
        return MS_OK;

    ms_desc desc = p->slice;
    desc.dtype = MS_F32;
    ms_tensor *slice;
    MS_TRY(ms_tensor_new(o->context->host, &desc, &slice, err));
    ms_status status = write_master(o, i, slice, whole, err);
    ms_tensor_release(slice);
    return status;
}

ms_status ms_optimizer_shard(ms_optimizer *o, const char *name, ms_quantity what, ms_local_shard *out, ms_error *err) {
    int i = ms_optimizer_find(o, name);
    MS_TRY(ms_optimizer_check_mesh(o, err));
    if (i < 0 || (int)what - MS_MOMENT1 >= o->layout.moments)
        return ms_fail(err, MS_EINVAL, "this optimizer keeps no %s of '%s'", quantity_names[what], name);
    const ms_held_parameter *p = &o->parameters[i];
    if (what == MS_WEIGHT && p->version != p->entry->version)
        MS_TRY(ms_follow_parameters(o, err));
    MS_TRY(ms_entry_shard(o->context, p->entry, out, err));
    const ms_segment *s = ms_owned_segment(o, i);
    out->data = (float *[]){s->weight, s->gradient, s->m, s->v}[what];
    out->whole.dtype = out->region.slice.dtype = MS_F32;
    out->region.first = p->first;
    out->region.count = s->count;
    const ms_team *team = ms_team_of(o, i);
    int shards = o->layout.shards[o->layout.tensors[i].team];
    out->copy = team->data->rank / shards;
    out->copies = team->data->size / shards;
    out->apart_over = team->shard ? team->shard->id : out->apart_over;
    return MS_OK;
}

static ms_status view_at(ms_optimizer *o, const void *data, const ms_desc *desc, ms_tensor **out, ms_error *err) {
    for (int i = 0; i < o->n_blocks; i++) {
        size_t offset = (uintptr_t)data - (uintptr_t)o->blocks[i]->data;
        if (offset < ms_desc_bytes(&o->blocks[i]->desc))
            return ms_tensor_view(o->blocks[i], offset, desc, out, err);
    }
    return ms_fail(err, MS_EINVAL, "this optimizer keeps no such tensor");
}

ms_status ms_optimizer_view(ms_optimizer *o, int i, ms_quantity what, ms_tensor **out, ms_error *err) {
    const ms_segment *s = ms_owned_segment(o, i);
    ms_desc desc = o->parameters[i].slice;
    desc.dtype = MS_F32;
    if (ms_numel(&desc) == 0)
        return ms_tensor_new(o->device, &desc, out, err);
    return view_at(o, (const float *[]){s->weight, s->gradient, s->m, s->v}[what], &desc, out, err);
}

ms_status ms_optimizer_multiplier(ms_optimizer *o, ms_tensor **out, ms_error *err) {
    return view_at(o, &o->state->multiplier, &(ms_desc){.dtype = MS_F32}, out, err);
}

const ms_update_state *ms_optimizer_latest(const ms_optimizer *o) {
    return o->latest;
}

ms_status ms_optimizer_set_state(ms_optimizer *o, const ms_update_state *state, ms_error *err) {
    *o->latest = *state;
    o->has_gradients = false;
    MS_TRY(o->device->ops->upload(o->device, o->state, o->latest, sizeof *o->latest, err));
    return o->device->ops->sync(o->device, err);
}

ms_status ms_optimizer_trust_ratios(ms_optimizer *o, float *out, ms_error *err) {
    return download(o, out, o->ratios, o->layout.n_segments, err);
}
