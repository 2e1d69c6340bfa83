#include "vm/run/shard.h"

#include <stdlib.h>

ms_desc ms_shard_desc(const ms_desc *whole, ms_placement tp, int size, int rank, int64_t *offset) {
    ms_desc slice = *whole;
    int64_t start = 0;
    if (tp.kind == MS_SPLIT && tp.parts > 0) {
        int64_t unit = whole->dims[tp.dim] / tp.parts;
        start = unit * ms_first_unit(tp.parts, size, rank);
        slice.dims[tp.dim] = unit * ms_first_unit(tp.parts, size, rank + 1) - start;
    }
    if (offset)
        *offset = start;
    return slice;
}

/* Copies between a dense slice and its place in a whole host tensor, converting the dtype. */
static ms_status exchange(const ms_tensor *whole, ms_placement tp, int64_t offset, const ms_desc *slice, void *data,
                          bool into_whole, ms_error *err) {
    ms_strided dense = {.data = data, .dtype = slice->dtype}, part = {.dtype = whole->desc.dtype};
    ms_dense_strides(slice, dense.strides);
    ms_dense_strides(&whole->desc, part.strides);
    part.data = (char *)whole->data + (size_t)(offset * part.strides[tp.dim]) * ms_dtype_size(part.dtype);
    ms_map_args copy = {
        .fn = MS_FN_COPY, .ndim = slice->ndim, .out = into_whole ? part : dense, .in = {into_whole ? dense : part}};
    for (int d = 0; d < slice->ndim; d++)
        copy.dims[d] = slice->dims[d];
    return whole->device->kernels->map(whole->device, &copy, err);
}

static ms_status gather(const ms_group *group, const ms_tensor *slice, ms_placement tp, ms_tensor *pieces,
                        int64_t *counts, ms_tensor *whole, ms_error *err) {
    size_t size = ms_dtype_size(whole->desc.dtype);
    ms_tensor own = {.desc = slice->desc, .device = pieces->device, .data = pieces->data};
    for (int r = 0; r < group->size; r++) {
        ms_desc piece = ms_shard_desc(&whole->desc, tp, group->size, r, NULL);
        counts[r] = ms_numel(&piece);
        own.data = (char *)own.data + (r < group->rank ? (size_t)counts[r] * size : 0);
    }
    MS_TRY(ms_tensor_copy(&own, slice, err));
    const ms_collective call = {.kind = MS_ALL_GATHER,
                                .dtype = whole->desc.dtype,
                                .in = own.data,
                                .out = pieces->data,
                                .count = counts[group->rank],
                                .out_counts = counts};
    MS_TRY(ms_comm_run(group->host, &call, err));
    char *at = pieces->data;
    for (int r = 0; r < group->size; at += (size_t)counts[r++] * size) {
        int64_t offset = 0;
        ms_desc piece = ms_shard_desc(&whole->desc, tp, group->size, r, &offset);
        MS_TRY(exchange(whole, tp, offset, &piece, at, true, err));
    }
    return MS_OK;
}

ms_status ms_shard_gather(ms_context *ctx, const ms_tensor *slice, const ms_desc *whole, ms_placement tp,
                          ms_tensor **out, ms_error *err) {
    ms_group *group = NULL;
    MS_TRY(ms_find_group(ctx, MS_RING_TP, &group, err));
    if (tp.kind != MS_SPLIT || group->size == 1)
        return ms_tensor_clone(slice, ctx->host, out, err);
    ms_desc desc = *whole;
    desc.dtype = slice->desc.dtype;
    ms_tensor *pieces = NULL, *result = NULL;
    int64_t *counts = calloc((size_t)group->size, sizeof *counts);
    ms_status status = counts ? ms_tensor_new(ctx->host, &desc, &pieces, err) : ms_no_memory(err);
    if (status == MS_OK)
        status = ms_tensor_new(ctx->host, &desc, &result, err);
    if (status == MS_OK)
        status = gather(group, slice, tp, pieces, counts, result, err);
    free(counts);
    ms_tensor_release(pieces);
    if (status == MS_OK)
        *out = result;
    else
        ms_tensor_release(result);
    return status;
}

ms_status ms_shard_fill(ms_context *ctx, ms_tensor *slice, const ms_tensor *whole, ms_placement tp, ms_error *err) {
    ms_group *group = NULL;
    MS_TRY(ms_find_group(ctx, MS_RING_TP, &group, err));
    int64_t offset = 0;
    ms_desc expected = ms_shard_desc(&whole->desc, tp, group->size, group->rank, &offset);
    if (!ms_same_shape(&expected, &slice->desc))
        return ms_fail(err, MS_ESHAPE, "a tensor of shape %s does not have a slice of shape %s on this rank",
                       ms_shape_str(&whole->desc).text, ms_shape_str(&slice->desc).text);
    ms_tensor *staged = NULL;
    MS_TRY(ms_tensor_new(ctx->host, &slice->desc, &staged, err));
    ms_status status = exchange(whole, tp, offset, &staged->desc, staged->data, false, err);
    if (status == MS_OK)
        status = ms_tensor_copy(slice, staged, err);
    ms_tensor_release(staged);
    return status;
}

bool ms_holds(ms_context *ctx, uint64_t holders) {
    ms_group *pp = NULL;
    ms_error unused;
    return !holders ||
           (ms_find_group(ctx, MS_RING_PP, &pp, &unused) == MS_OK && pp->rank < 64 && holders >> pp->rank & 1);
}

ms_status ms_shard_spread(ms_context *ctx, uint64_t holders, const ms_desc *desc, ms_tensor **whole, ms_error *err) {
    if (!holders)
        return MS_OK;
    ms_group *pp = NULL;
    ms_tensor *copy = NULL;
    MS_TRY(ms_find_group(ctx, MS_RING_PP, &pp, err));
    MS_TRY(ms_tensor_new(ctx->host, desc, &copy, err));
    const ms_collective call = {.kind = MS_BROADCAST,
                                .dtype = desc->dtype,
                                .in = *whole ? (*whole)->data : copy->data,
                                .out = copy->data,
                                .count = ms_numel(desc),
                                .peer = __builtin_ctzll(holders)};
    ms_status status = ms_comm_run(pp->host, &call, err);
    if (status == MS_OK && !*whole)
        *whole = ms_tensor_retain(copy);
    ms_tensor_release(copy);
    return status;
}
