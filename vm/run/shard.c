#include "vm/run/shard.h"

#include <stdlib.h>
#include <string.h>

static const ms_axis *find_axis(const ms_mesh *mesh, const ms_split *split) {
    int axis = ms_find_axis(mesh, split->axis);
    return axis < 0 ? NULL : &mesh->axes[axis];
}

ms_splits ms_splits_on(const ms_mesh *mesh, const ms_splits *splits) {
    ms_splits found = {0};
    for (const ms_split *split = splits->at; split < splits->at + splits->count; split++) {
        const ms_axis *axis = find_axis(mesh, split);
        if (axis) {
            found.at[found.count] = *split;
            found.at[found.count++].ring_id = axis->ring_id;
        }
    }
    return found;
}

/* A box inside a tensor. */
typedef struct window {
    ms_desc desc;
    int64_t offset[MS_MAX_DIMS];
} window;

static window share_of(window outer, const ms_desc *whole, const ms_split *split, int size, int rank) {
    int d = split->dim;
    ms_extent own =
        ms_share((ms_extent){outer.offset[d], outer.desc.dims[d]}, whole->dims[d] / split->parts, size, rank);
    outer.offset[d] = own.first;
    outer.desc.dims[d] = own.count;
    return outer;
}

ms_desc ms_slice_on(const ms_mesh *mesh, const ms_desc *whole, const ms_splits *splits) {
    window own = {.desc = *whole};
    for (const ms_split *split = splits->at; split < splits->at + splits->count; split++) {
        const ms_axis *axis = find_axis(mesh, split);
        if (axis)
            own = share_of(own, whole, split, axis->size, axis->rank);
    }
    return own.desc;
}

/* What the first `count` splits leave this rank. */
static ms_status find_window(ms_context *ctx, const ms_desc *whole, const ms_splits *splits, int count, window *out,
                             ms_error *err) {
    *out = (window){.desc = *whole};
    for (const ms_split *split = splits->at; split < splits->at + count; split++) {
        ms_group *group = NULL;
        MS_TRY(ms_find_group(ctx, split->ring_id, &group, err));
        *out = share_of(*out, whole, split, group->size, group->rank);
    }
    return MS_OK;
}

ms_status ms_shard_desc(ms_context *ctx, const ms_desc *whole, const ms_splits *splits, ms_desc *out,
                        int64_t offset[MS_MAX_DIMS], ms_error *err) {
    window own;
    MS_TRY(find_window(ctx, whole, splits, splits->count, &own, err));
    *out = own.desc;
    if (offset)
        memcpy(offset, own.offset, sizeof own.offset);
    return MS_OK;
}

bool ms_is_split_over(const ms_splits *splits, int ring_id) {
    for (int i = 0; i < splits->count; i++)
        if (splits->at[i].ring_id == ring_id)
            return true;
    return false;
}

bool ms_is_split_beyond_tp(const ms_splits *splits) {
    return splits->count > ms_is_split_over(splits, MS_RING_TP);
}

/* Copies between a dense slice and its place in a larger host tensor, converting the dtype. */
static ms_status exchange(const ms_tensor *larger, const window *slice, void *data, bool into_larger, ms_error *err) {
    ms_strided dense = {.data = data, .dtype = slice->desc.dtype}, part = {.dtype = larger->desc.dtype};
    ms_dense_strides(&slice->desc, dense.strides);
    ms_dense_strides(&larger->desc, part.strides);
    ms_map_args copy = {.fn = MS_FN_COPY, .ndim = slice->desc.ndim};
    int64_t skip = 0;
    for (int d = 0; d < copy.ndim; d++) {
        copy.dims[d] = slice->desc.dims[d];
        skip += slice->offset[d] * part.strides[d];
    }
    if (ms_numel(&slice->desc) == 0)
        return MS_OK;
    part.data = (char *)larger->data + (size_t)skip * ms_dtype_size(part.dtype);
    copy.out = into_larger ? part : dense;
    copy.in[0] = into_larger ? dense : part;
    return larger->device->kernels->map(larger->device, &copy, err);
}

/* `pieces` and `joined` have the shape of what the group's ranks hold together. */
static ms_status join(const ms_group *group, const ms_tensor *slice, const ms_desc *whole, const ms_split *split,
                      ms_tensor *pieces, int64_t *counts, ms_tensor *joined, ms_error *err) {
    const window all = {.desc = joined->desc};
    size_t size = ms_dtype_size(all.desc.dtype);
    ms_tensor own = {.desc = slice->desc, .device = pieces->device, .data = pieces->data};
    for (int r = 0; r < group->size; r++) {
        window piece = share_of(all, whole, split, group->size, r);
        counts[r] = ms_numel(&piece.desc);
        own.data = (char *)own.data + (r < group->rank ? (size_t)counts[r] * size : 0);
    }
    MS_TRY(ms_tensor_copy(&own, slice, err));
    const ms_collective call = {.kind = MS_ALL_GATHER,
                                .dtype = all.desc.dtype,
                                .in = own.data,
                                .out = pieces->data,
                                .count = counts[group->rank],
                                .out_counts = counts};
    MS_TRY(ms_comm_run(group->host, &call, err));
    char *at = pieces->data;
    for (int r = 0; r < group->size; at += (size_t)counts[r++] * size) {
        window piece = share_of(all, whole, split, group->size, r);
        MS_TRY(exchange(joined, &piece, at, true, err));
    }
    return MS_OK;
}

/* Replaces *held, which the first `count` splits leave this rank, by what one fewer does. */
static ms_status undo_split(ms_context *ctx, const ms_desc *whole, const ms_splits *splits, int count, ms_tensor **held,
                            ms_error *err) {
    const ms_split *split = &splits->at[count - 1];
    ms_group *group = NULL;
    window outer;
    MS_TRY(ms_find_group(ctx, split->ring_id, &group, err));
    MS_TRY(find_window(ctx, whole, splits, count - 1, &outer, err));
    if (group->size == 1)
        return MS_OK;
    outer.desc.dtype = (*held)->desc.dtype;
    ms_tensor *pieces = NULL, *joined = NULL;
    int64_t *counts = calloc((size_t)group->size, sizeof *counts);
    ms_status status = counts ? ms_tensor_new(ctx->host, &outer.desc, &pieces, err) : ms_no_memory(err);
    if (status == MS_OK)
        status = ms_tensor_new(ctx->host, &outer.desc, &joined, err);
    if (status == MS_OK)
        status = join(group, *held, whole, split, pieces, counts, joined, err);
    free(counts);
    ms_tensor_release(pieces);
    ms_tensor_release(*held);
    *held = joined;
    return status;
}

ms_status ms_shard_gather(ms_context *ctx, const ms_tensor *slice, const ms_desc *whole, const ms_splits *splits,
                          ms_tensor **out, ms_error *err) {
    ms_tensor *held = NULL;
    MS_TRY(ms_tensor_clone(slice, ctx->host, &held, err));
    for (int count = splits->count; count > 0; count--)
        if (undo_split(ctx, whole, splits, count, &held, err) != MS_OK) {
            ms_tensor_release(held);
            return err->code;
        }
    *out = held;
    return MS_OK;
}

ms_status ms_shard_fill(ms_context *ctx, ms_tensor *slice, const ms_tensor *whole, const ms_splits *splits,
                        ms_error *err) {
    window own;
    MS_TRY(find_window(ctx, &whole->desc, splits, splits->count, &own, err));
    if (!ms_same_shape(&own.desc, &slice->desc))
        return ms_fail(err, MS_ESHAPE, "a tensor of shape %s does not have a slice of shape %s on this rank",
                       ms_shape_str(&whole->desc).text, ms_shape_str(&slice->desc).text);
    own.desc = slice->desc;
    ms_tensor *staged = NULL;
    MS_TRY(ms_tensor_new(ctx->host, &slice->desc, &staged, err));
    ms_status status = exchange(whole, &own, staged->data, false, err);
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
