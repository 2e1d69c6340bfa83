#include "vm/run/local_shard.h"

#include "vm/run/shard.h"

#include <stdlib.h>

enum { STAGED_ELEMENTS = 1 << 18 };

static int place_in(const ms_group *group, int rank) {
    int place = 0;
    while (place < group->size - 1 && group->ranks[place] != rank)
        place++;
    return place;
}

/* A rank's number among the members of `all` that agree with it on each of the `rings`. Every ring's members are evenly
 * spaced among those that agree on the rings before it, so it is one digit of that number. */
static int place_without(const ms_group *all, ms_group *const *rings, int count, int rank) {
    if (count == 0)
        return place_in(all, rank);
    const ms_group *last = rings[count - 1];
    int place = place_without(all, rings, count - 1, rank);
    int stride =
        place_without(all, rings, count - 1, last->ranks[1]) - place_without(all, rings, count - 1, last->ranks[0]);
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): members ascend, so the stride is positive */
    return place / (stride * last->size) * stride + place % stride;
}

static ms_status count_copies(ms_context *ctx, const ms_splits *splits, ms_local_shard *out, ms_error *err) {
    ms_group *cp = NULL, *all = NULL, *rings[MS_MAX_AXES] = {0};
    MS_TRY(ms_find_group(ctx, MS_RING_CP, &cp, err));
    MS_TRY(ms_find_group(ctx, cp->size > 1 ? MS_RING_DP_CP : MS_RING_DP, &all, err));
    int count = 0;
    out->copies = all->size;
    for (const ms_split *split = splits->at; split < splits->at + splits->count; split++) {
        MS_TRY(ms_find_group(ctx, split->ring_id, &rings[count], err));
        if (split->ring_id != MS_RING_TP && rings[count]->size > 1) {
            out->copies /= rings[count++]->size;
            out->apart_over = split->ring_id;
        }
    }
    out->copy = place_without(all, rings, count, ctx->rank);
    return MS_OK;
}

ms_status ms_entry_shard(ms_context *ctx, const ms_entry *entry, ms_local_shard *out, ms_error *err) {
    ms_group *tp = NULL, *pp = NULL;
    MS_TRY(ms_find_group(ctx, MS_RING_TP, &tp, err));
    MS_TRY(ms_find_group(ctx, MS_RING_PP, &pp, err));
    if (!entry->tensor)
        return ms_fail(err, MS_EINVAL, "'%s' holds no tensor", entry->name);
    *out = (ms_local_shard){
        .whole = entry->whole,
        .device = entry->tensor->device,
        .data = entry->tensor->data,
        .leads = (ms_is_split_over(&entry->splits, MS_RING_TP) || tp->rank == 0) &&
                 pp->rank == (entry->holders ? __builtin_ctzll(entry->holders) : 0),
    };
    MS_TRY(count_copies(ctx, &entry->splits, out, err));
    ms_region *r = &out->region;
    MS_TRY(ms_shard_desc(ctx, &entry->whole, &entry->splits, &r->slice, r->offset, err));
    if (!ms_holds(ctx, entry->holders))
        return MS_OK;
    if (!ms_same_desc(&r->slice, &entry->tensor->desc))
        return ms_fail(err, MS_ELAYOUT, "'%s' was split over the mesh of an earlier ms.init, which is gone",
                       entry->name);
    r->count = ms_numel(&r->slice);
    return MS_OK;
}

static ms_status upload(const ms_local_shard *part, int64_t at, const void *data, int64_t count, ms_error *err) {
    size_t size = ms_dtype_size(part->whole.dtype);
    MS_TRY(part->device->ops->upload(part->device, (char *)part->data + (size_t)at * size, data, (size_t)count * size,
                                     err));
    return part->device->ops->sync(part->device, err);
}

static ms_status convert(ms_device *host, const ms_local_shard *part, const char *data, ms_dtype dtype, void *staged,
                         ms_error *err) {
    for (int64_t at = 0; at < part->region.count; at += STAGED_ELEMENTS) {
        int64_t count = part->region.count - at < STAGED_ELEMENTS ? part->region.count - at : STAGED_ELEMENTS;
        const char *from = data + (size_t)at * ms_dtype_size(dtype);
        MS_TRY(ms_cast_elements(host, staged, part->whole.dtype, from, &MS_DESC(dtype, count), err));
        MS_TRY(upload(part, at, staged, count, err));
    }
    return MS_OK;
}

ms_status ms_fill_local_shard(ms_context *ctx, const ms_local_shard *part, const void *data, ms_dtype dtype,
                              ms_error *err) {
    if (part->region.count == 0)
        return MS_OK;
    if (!data) {
        MS_TRY(part->device->ops->zero(part->device, part->data, ms_region_bytes(&part->region), err));
        return part->device->ops->sync(part->device, err);
    }
    if (dtype == part->whole.dtype)
        return upload(part, 0, data, part->region.count, err);
    void *staged = malloc(STAGED_ELEMENTS * ms_dtype_size(part->whole.dtype));
    ms_status status = staged ? convert(ctx->host, part, data, dtype, staged, err) : ms_no_memory(err);
    free(staged);
    return status;
}
