/* One call in NCCL's terms, with the uneven pieces, the rounding and the NaNs that transport.h promises. */
#include "kernels/cuda/comm.h"

#if __has_include(<nccl.h>)
#include "kernels/cuda/comm_nccl.h"
#include "vm/base/placement.h"
#include "vm/device/update_kernels.h"

/* A failure ends the wait too, and the poll that follows reports it. */
static cudaError_t ask_nccl(void *about) {
    const nccl_line *line = about;
    ncclResult_t state = ncclSuccess;
    line->gpu->CommGetAsyncError(line->handle, &state);
    return state == ncclInProgress ? cudaErrorNotReady : cudaSuccess;
}

ms_status ms_nccl_check(nccl_line *line, ncclResult_t result, const char *what, ms_error *err) {
    if (result == ncclSuccess)
        return MS_OK;
    if (result == ncclInProgress)
        return ms_cuda_poll(line->gpu->device, ask_nccl, line, "is still waiting for NCCL to connect", err);
    line->failed = true;
    const char *detail = line->gpu->GetLastError(NULL);
    return ms_fail(err, MS_ECOMM, "NCCL: %s, in %s%s%s", line->gpu->GetErrorString(result), what, detail[0] ? ": " : "",
                   detail);
}

/* A collective in NCCL's terms. */
typedef struct nccl_call {
    const ms_collective *call;
    ncclDataType_t type;
    ncclRedOp_t op;
    size_t element_bytes;
} nccl_call;

static nccl_call translate(const ms_collective *call) {
    static const ncclDataType_t types[] = {
        [MS_F32] = ncclFloat32, [MS_BF16] = ncclBfloat16, [MS_F16] = ncclFloat16, [MS_I64] = ncclInt64,
        [MS_I32] = ncclInt32,   [MS_BOOL] = ncclUint8,    [MS_BINS] = ncclInt64};
    ms_reduction how = call->reduction;
    if (call->dtype == MS_BOOL && how == MS_SUM) /* a bool stays 0 or 1 */
        how = MS_MAX;
    ncclRedOp_t op = how == MS_MAX ? ncclMax : how == MS_MIN ? ncclMin : how == MS_PRODUCT ? ncclProd : ncclSum;
    return (nccl_call){call, types[call->dtype], op, ms_dtype_size(call->dtype)};
}

static bool even(const int64_t *counts, int size) {
    for (int member = 1; counts && member < size; member++)
        if (counts[member] != counts[0])
            return false;
    return true;
}

static bool is_accepted(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
}

/* NCCL has no uneven collectives: those are a group of one rooted call, or one send and receive, per member. */
static ncclResult_t issue_by_member(const nccl_line *line, const nccl_call *n) {
    const nccl_gpu *nccl = line->gpu;
    const ms_collective *call = n->call;
    const char *in = call->in;
    char *out = call->out;
    ncclResult_t result = nccl->GroupStart();
    if (result != ncclSuccess)
        return result;
    for (int member = 0; member < line->size && is_accepted(result); member++) {
        size_t to = call->kind == MS_ALL_GATHER ? 0 : (size_t)ms_piece_count(call, call->in_counts, member);
        size_t from = call->kind == MS_REDUCE_SCATTER ? 0 : (size_t)ms_piece_count(call, call->out_counts, member);
        if (to > 0) {
            result = call->kind == MS_REDUCE_SCATTER
                         ? nccl->Reduce(in, out, to, n->type, n->op, member, line->handle, line->stream)
                         : nccl->Send(in, to, n->type, member, line->handle, line->stream);
            in += to * n->element_bytes;
        }
        if (from > 0 && is_accepted(result)) {
            result = call->kind == MS_ALL_GATHER ? nccl->Broadcast(member == line->rank ? in : out, out, from, n->type,
                                                                   member, line->handle, line->stream)
                                                 : nccl->Recv(out, from, n->type, member, line->handle, line->stream);
            out += from * n->element_bytes;
        }
    }
    ncclResult_t ended = nccl->GroupEnd();
    return is_accepted(result) ? ended : result;
}

static ncclResult_t issue(const nccl_line *line, const ms_collective *call) {
    const nccl_gpu *nccl = line->gpu;
    ncclComm_t comm = line->handle;
    cudaStream_t stream = line->stream;
    nccl_call n = translate(call);
    if (call->kind == MS_BARRIER)
        return nccl->AllReduce(line->token, line->token, 1, ncclInt32, ncclMax, comm, stream);

    const int64_t *counts = call->kind == MS_REDUCE_SCATTER ? call->in_counts
                            : call->kind == MS_ALL_GATHER   ? call->out_counts
                                                            : NULL;
    if (call->kind == MS_ALL_TO_ALL || !even(counts, line->size))
        return issue_by_member(line, &n);
    size_t count = (size_t)ms_piece_count(call, counts, 0);
    if (count == 0)
        return ncclSuccess;
    switch (call->kind) {
    case MS_ALL_REDUCE: return nccl->AllReduce(call->in, call->out, count, n.type, n.op, comm, stream);
    case MS_REDUCE_SCATTER: return nccl->ReduceScatter(call->in, call->out, count, n.type, n.op, comm, stream);
    case MS_ALL_GATHER: return nccl->AllGather(call->in, call->out, count, n.type, comm, stream);
    case MS_BROADCAST:
        return nccl->Broadcast(line->rank == call->peer ? call->in : call->out, call->out, count, n.type, call->peer,
                               comm, stream);
    case MS_SEND: return nccl->Send(call->in, count, n.type, 1, comm, stream);
    default: return nccl->Recv(call->out, count, n.type, 0, comm, stream);
    }
}

static ms_status add_bins(ms_device *d, const ms_reduce_args *args, ms_error *err) {
    for (int64_t part = 0; part < args->count; part++) {
        const ms_bins_args next = {.count = args->inner,
                                   .x = (const int64_t *)args->x + part * args->inner,
                                   .dtype = MS_BINS,
                                   .out = {args->out.data, part ? args->out.data : NULL, MS_BINS}};
        MS_TRY(d->kernels->update->bins(d, &next, err));
    }
    return MS_OK;
}

/* The kernel gets a view of the device whose queue and scratch memory are the line's. */
static ms_status reduce_on_line(nccl_line *line, const ms_reduce_args *args, ms_error *err) {
    ms_cuda view = *line->gpu->device;
    view.stream = line->stream;
    view.scratch = line->scratch;
    view.scratch_bytes = line->scratch_bytes;
    ms_status status = (args->dtype == MS_BINS ? add_bins : view.base.kernels->reduce)(&view.base, args, err);
    line->scratch = view.scratch;
    line->scratch_bytes = view.scratch_bytes;
    return status;
}

/* Gathers every member's values, for our own kernel to reduce. */
static ms_status reduce_here(nccl_line *line, const ms_collective *call, ms_error *err) {
    ms_device *d = &line->gpu->device->base;
    bool scatters = call->kind == MS_REDUCE_SCATTER;
    ms_collective gather = {.kind = scatters ? MS_ALL_TO_ALL : MS_ALL_GATHER, .dtype = call->dtype, .in = call->in};
    gather.in_counts = scatters ? call->in_counts : NULL;
    gather.count = ms_piece_count(call, gather.in_counts, line->rank);
    size_t bytes = (size_t)gather.count * (size_t)line->size * ms_dtype_size(call->dtype);
    if (bytes > line->parts_bytes) {
        void *larger;
        MS_TRY(d->ops->alloc(d, bytes, &larger, err));
        ms_cuda_drop_graphs(line->gpu->device);
        d->ops->free(d, line->parts);
        line->parts = larger;
        line->parts_bytes = bytes;
    }
    gather.out = line->parts;
    MS_TRY(ms_nccl_check(line, issue(line, &gather), "a collective", err));
    ms_reduce_args fold = {.how = call->reduction,
                           .outer = 1,
                           .count = line->size,
                           .inner = gather.count,
                           .x = line->parts,
                           .dtype = call->dtype,
                           .scale = 1,
                           .out = {.data = call->out, .dtype = call->dtype}};
    return reduce_on_line(line, &fold, err);
}

/* Each member sums one piece, and they exchange the results: the bytes of a ring's all-reduce. */
static ms_status all_reduce_by_pieces(nccl_line *line, const ms_collective *call, ms_error *err) {
    int size = line->size;
    for (int member = 0; member < size; member++)
        line->pieces[member] = ms_first_unit(call->count, size, member + 1) - ms_first_unit(call->count, size, member);
    char *own = (char *)call->out + (size_t)ms_first_unit(call->count, size, line->rank) * ms_dtype_size(call->dtype);
    const ms_collective scatter = {MS_REDUCE_SCATTER, call->dtype, MS_SUM, call->in, own, .in_counts = line->pieces};
    const ms_collective gather = {MS_ALL_GATHER, call->dtype, .in = own, .out = call->out, .out_counts = line->pieces};
    MS_TRY(reduce_here(line, &scatter, err));
    return ms_nccl_check(line, issue(line, &gather), "a collective", err);
}

static bool reduces_floats(const ms_collective *call) {
    return (call->kind == MS_ALL_REDUCE || call->kind == MS_REDUCE_SCATTER) &&
           (ms_is_float(call->dtype) || call->dtype == MS_BINS);
}

/* NCCL's maximum and minimum drop a NaN, which must win. Its ring rounds a 16-bit sum after each member, which is once
 * only if there are two. Its order of adding follows the topology, and it cannot add bins. */
ms_status ms_nccl_launch(nccl_line *line, const ms_collective *call, ms_error *err) {
    if (reduces_floats(call) && (call->reduction == MS_MAX || call->reduction == MS_MIN))
        return reduce_here(line, call, err);
    bool minds_order = line->size > 2 && (ms_is_16_bit(call->dtype) || line->gpu->device->base.reproducible);
    if (reduces_floats(call) && call->reduction == MS_SUM && (minds_order || call->dtype == MS_BINS))
        return (call->kind == MS_ALL_REDUCE ? all_reduce_by_pieces : reduce_here)(line, call, err);
    return ms_nccl_check(line, issue(line, call), "a collective", err);
}

#endif
