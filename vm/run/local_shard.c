#include "vm/run/local_shard.h"

#include "vm/run/shard.h"

#include <stdlib.h>

enum { STAGED_ELEMENTS = 1 << 18 };

ms_status ms_entry_shard(ms_context *ctx, const ms_entry *entry, ms_local_shard *out, ms_error *err) {
    ms_group *tp = NULL, *dp = NULL, *pp = NULL;
    MS_TRY(ms_find_group(ctx, MS_RING_TP, &tp, err));
    MS_TRY(ms_find_group(ctx, MS_RING_DP, &dp, err));
    MS_TRY(ms_find_group(ctx, MS_RING_PP, &pp, err));
    if (!entry->tensor)
        return ms_fail(err, MS_EINVAL, "'%s' holds no tensor", entry->name);
    int shards = 1; /* a ring other than tp's is a block of consecutive dp ranks */
    for (const ms_split *split = entry->splits.at; split < entry->splits.at + entry->splits.count; split++) {
        ms_group *group = NULL;
        MS_TRY(ms_find_group(ctx, split->ring_id, &group, err));
        shards *= group == tp ? 1 : group->size;
    }
    *out = (ms_local_shard){
        .whole = entry->whole,
        .device = entry->tensor->device,
        .data = entry->tensor->data,
        .copy = dp->rank / shards,
        .copies = dp->size / shards,
        .leads = (ms_is_split_over(&entry->splits, MS_RING_TP) || tp->rank == 0) &&
                 pp->rank == (entry->holders ? __builtin_ctzll(entry->holders) : 0),
    };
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
        ms_map_args copy = {.fn = MS_FN_COPY,
                            .ndim = 1,
                            .dims = {count},
                            .out = {staged, part->whole.dtype, {1}},
                            .in = {{(void *)(data + (size_t)at * ms_dtype_size(dtype)), dtype, {1}}}};
        MS_TRY(host->kernels->map(host, &copy, err));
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
