/* Collectives over NCCL, which is loaded on demand so that one GPU works without it.
 *
 * Communicators that share a GPU deadlock unless their calls run in one order on every rank. So all of a device's NCCL
 * calls go to one stream, and events hand buffers from the device's queue to it and back. */
#include "kernels/cuda/comm.h"

#if __has_include(<nccl.h>)
#include "vm/base/placement.h"

#include <dlfcn.h>
#include <nccl.h>
#include <stdlib.h>

/* clang-format off */
#define NCCL_FUNCTIONS(X)                                                                                              \
    X(GetUniqueId) X(CommInitRank) X(CommDestroy) X(CommAbort) X(CommGetAsyncError) X(GetErrorString) X(GetLastError)  \
    X(GroupStart) X(GroupEnd) X(AllReduce) X(Reduce) X(ReduceScatter) X(AllGather) X(Broadcast) X(Send) X(Recv)
/* clang-format on */

enum { EVENTS = 16 };

typedef struct nccl_comm nccl_comm;

/* What the communicators of one device share. It lives in the device's list of watchers until the last one is freed. */
typedef struct nccl_lane {
    ms_cuda_watcher watcher;
    ms_cuda *device;
    cudaStream_t stream;
    ms_cuda beside; /* the device, with this stream for its queue and scratch memory of its own */
    cudaEvent_t inputs_ready;
    void *token; /* an int32 for barriers to reduce */
    void *parts; /* every member's values, for a reduction that NCCL cannot be left to do */
    size_t parts_bytes;
    nccl_comm *comms;
#define X(name) __typeof__(nccl##name) *(name);
    NCCL_FUNCTIONS(X)
#undef X
} nccl_lane;

struct nccl_comm {
    ms_comm base;
    nccl_lane *lane;
    ncclComm_t handle;
    cudaEvent_t done[EVENTS]; /* by ticket, in a ring */
    ms_ticket tickets;
    bool failed;
    nccl_comm *next;
    int64_t pieces[]; /* by member */
};

static ms_status check(nccl_comm *c, ncclResult_t result, const char *what, ms_error *err) {
    if (result == ncclSuccess)
        return MS_OK;
    c->failed = true;
    const char *detail = c->lane->GetLastError(NULL);
    return ms_fail(err, MS_ECOMM, "NCCL: %s, in %s%s%s", c->lane->GetErrorString(result), what, detail[0] ? ": " : "",
                   detail);
}

/* ---- One collective ---- */

/* A collective in NCCL's terms. */
typedef struct nccl_call {
    const ms_collective *call;
    ncclDataType_t type;
    ncclRedOp_t op;
    size_t element_bytes;
} nccl_call;

static nccl_call translate(const ms_collective *call) {
    static const ncclDataType_t types[MS_DTYPE_COUNT] = {
        [MS_F32] = ncclFloat32, [MS_BF16] = ncclBfloat16, [MS_F16] = ncclFloat16,
        [MS_I64] = ncclInt64,   [MS_I32] = ncclInt32,     [MS_BOOL] = ncclUint8};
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

/* NCCL has no uneven collectives: those are a group of one rooted call, or one send and receive, per member. */
static ncclResult_t issue_by_member(const nccl_comm *c, const nccl_call *n) {
    const nccl_lane *nccl = c->lane;
    const ms_collective *call = n->call;
    const char *in = call->in;
    char *out = call->out;
    ncclResult_t result = nccl->GroupStart();
    if (result != ncclSuccess)
        return result;
    for (int member = 0; member < c->base.size && result == ncclSuccess; member++) {
        size_t to = call->kind == MS_ALL_GATHER ? 0 : (size_t)ms_piece_count(call, call->in_counts, member);
        size_t from = call->kind == MS_REDUCE_SCATTER ? 0 : (size_t)ms_piece_count(call, call->out_counts, member);
        if (to > 0) {
            result = call->kind == MS_REDUCE_SCATTER
                         ? nccl->Reduce(in, out, to, n->type, n->op, member, c->handle, nccl->stream)
                         : nccl->Send(in, to, n->type, member, c->handle, nccl->stream);
            in += to * n->element_bytes;
        }
        if (from > 0 && result == ncclSuccess) {
            result = call->kind == MS_ALL_GATHER ? nccl->Broadcast(member == c->base.rank ? in : out, out, from,
                                                                   n->type, member, c->handle, nccl->stream)
                                                 : nccl->Recv(out, from, n->type, member, c->handle, nccl->stream);
            out += from * n->element_bytes;
        }
    }
    ncclResult_t ended = nccl->GroupEnd();
    return result != ncclSuccess ? result : ended;
}

static ncclResult_t issue(const nccl_comm *c, const ms_collective *call) {
    const nccl_lane *nccl = c->lane;
    ncclComm_t comm = c->handle;
    cudaStream_t stream = nccl->stream;
    nccl_call n = translate(call);
    if (call->kind == MS_BARRIER)
        return nccl->AllReduce(nccl->token, nccl->token, 1, ncclInt32, ncclMax, comm, stream);

    const int64_t *counts = call->kind == MS_REDUCE_SCATTER ? call->in_counts
                            : call->kind == MS_ALL_GATHER   ? call->out_counts
                                                            : NULL;
    if (call->kind == MS_ALL_TO_ALL || !even(counts, c->base.size))
        return issue_by_member(c, &n);
    size_t count = (size_t)ms_piece_count(call, counts, 0);
    if (count == 0)
        return ncclSuccess;
    switch (call->kind) {
    case MS_ALL_REDUCE: return nccl->AllReduce(call->in, call->out, count, n.type, n.op, comm, stream);
    case MS_REDUCE_SCATTER: return nccl->ReduceScatter(call->in, call->out, count, n.type, n.op, comm, stream);
    case MS_ALL_GATHER: return nccl->AllGather(call->in, call->out, count, n.type, comm, stream);
    case MS_BROADCAST:
        return nccl->Broadcast(c->base.rank == call->peer ? call->in : call->out, call->out, count, n.type, call->peer,
                               comm, stream);
    case MS_SEND: return nccl->Send(call->in, count, n.type, call->peer, comm, stream);
    default: return nccl->Recv(call->out, count, n.type, call->peer, comm, stream);
    }
}

/* ---- Taking turns with the device's queue ---- */

/* Gathers every member's values, for our own kernel to reduce. */
static ms_status reduce_here(nccl_comm *c, const ms_collective *call, ms_error *err) {
    nccl_lane *lane = c->lane;
    ms_device *d = &lane->device->base;
    bool scatters = call->kind == MS_REDUCE_SCATTER;
    ms_collective gather = {.kind = scatters ? MS_ALL_TO_ALL : MS_ALL_GATHER, .dtype = call->dtype, .in = call->in};
    gather.in_counts = scatters ? call->in_counts : NULL;
    gather.count = ms_piece_count(call, gather.in_counts, c->base.rank);
    size_t bytes = (size_t)gather.count * (size_t)c->base.size * ms_dtype_size(call->dtype);
    if (bytes > lane->parts_bytes) {
        void *larger;
        MS_TRY(d->ops->alloc(d, bytes, &larger, err));
        d->ops->free(d, lane->parts);
        lane->parts = larger;
        lane->parts_bytes = bytes;
    }
    gather.out = lane->parts;
    MS_TRY(check(c, issue(c, &gather), "a collective", err));
    ms_reduce_args fold = {.how = call->reduction,
                           .outer = 1,
                           .count = c->base.size,
                           .inner = gather.count,
                           .x = lane->parts,
                           .dtype = call->dtype,
                           .scale = 1,
                           .out = {.data = call->out, .dtype = call->dtype}};
    return d->kernels->reduce(&lane->beside.base, &fold, err);
}

/* Each member sums one piece, and they exchange the results: the bytes of a ring's all-reduce. */
static ms_status all_reduce_by_pieces(nccl_comm *c, const ms_collective *call, ms_error *err) {
    int size = c->base.size;
    for (int member = 0; member < size; member++)
        c->pieces[member] = ms_first_unit(call->count, size, member + 1) - ms_first_unit(call->count, size, member);
    char *own = (char *)call->out + (size_t)ms_first_unit(call->count, size, c->base.rank) * ms_dtype_size(call->dtype);
    const ms_collective scatter = {MS_REDUCE_SCATTER, call->dtype, MS_SUM, call->in, own, .in_counts = c->pieces};
    const ms_collective gather = {MS_ALL_GATHER, call->dtype, .in = own, .out = call->out, .out_counts = c->pieces};
    MS_TRY(reduce_here(c, &scatter, err));
    return check(c, issue(c, &gather), "a collective", err);
}

static bool reduces_floats(const ms_collective *call) {
    return (call->kind == MS_ALL_REDUCE || call->kind == MS_REDUCE_SCATTER) && ms_is_float(call->dtype);
}

/* NCCL's maximum and minimum drop a NaN, which must win. Its ring rounds a 16-bit sum after each member, which is once
 * only if there are two. */
static ms_status launch(nccl_comm *c, const ms_collective *call, ms_error *err) {
    if (reduces_floats(call) && (call->reduction == MS_MAX || call->reduction == MS_MIN))
        return reduce_here(c, call, err);
    if (reduces_floats(call) && call->reduction == MS_SUM && ms_is_16_bit(call->dtype) && c->base.size > 2)
        return (call->kind == MS_ALL_REDUCE ? all_reduce_by_pieces : reduce_here)(c, call, err);
    return check(c, issue(c, call), "a collective", err);
}

static ms_status start(ms_comm *comm, const ms_collective *call, ms_ticket *ticket, ms_error *err) {
    nccl_comm *c = (nccl_comm *)comm;
    nccl_lane *lane = c->lane;
    if (!c->handle)
        return ms_fail(err, MS_ECOMM, "NCCL was aborted after a collective that did not finish");
    MS_TRY(ms_cuda_enter(lane->device, err));
    MS_CUDA_TRY(cudaEventRecord(lane->inputs_ready, lane->device->stream), err);
    MS_CUDA_TRY(cudaStreamWaitEvent(lane->stream, lane->inputs_ready, 0), err);
    MS_TRY(launch(c, call, err));
    *ticket = ++c->tickets;
    MS_CUDA_TRY(cudaEventRecord(c->done[*ticket % EVENTS], lane->stream), err);
    return MS_OK;
}

static ms_status wait_for(ms_comm *comm, ms_ticket ticket, ms_error *err) {
    nccl_comm *c = (nccl_comm *)comm;
    MS_TRY(ms_cuda_enter(c->lane->device, err));
    MS_CUDA_TRY(cudaStreamWaitEvent(c->lane->device->stream, c->done[ticket % EVENTS], 0), err);
    return MS_OK;
}

static ms_status run(ms_comm *comm, const ms_collective *call, ms_error *err) {
    ms_ticket ticket = 0;
    MS_TRY(start(comm, call, &ticket, err));
    return wait_for(comm, ticket, err);
}

/* A collective that has failed may simply never end. */
static ms_status poll_lane(ms_cuda_watcher *watcher, ms_error *err) {
    nccl_lane *lane = (nccl_lane *)watcher;
    for (nccl_comm *c = lane->comms; c; c = c->next) {
        ncclResult_t state = ncclSuccess;
        if (c->handle)
            MS_TRY(check(c, lane->CommGetAsyncError(c->handle, &state), "ncclCommGetAsyncError", err));
        MS_TRY(check(c, state == ncclInProgress ? ncclSuccess : state, "a collective queued earlier", err));
    }
    return MS_OK;
}

/* ---- Opening and closing ---- */

static ms_status open_lane(nccl_lane *lane, ms_error *err) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL); /* never closed: its threads outlive us */
    if (!library)
        return ms_fail(err, MS_EDEVICE, "%s; put NCCL's folder on LD_LIBRARY_PATH", dlerror());
#define X(name) {"nccl" #name, (void **)&lane->name},
    const struct {
        const char *name;
        void **address;
    } functions[] = {NCCL_FUNCTIONS(X)};
#undef X
    for (int i = 0; i < MS_COUNT(functions); i++) {
        *functions[i].address = dlsym(library, functions[i].name);
        if (!*functions[i].address)
            return ms_fail(err, MS_EDEVICE, "this NCCL lacks %s; version 2.13 or later is needed", functions[i].name);
    }

    /* At the highest priority a collective's few blocks start as soon as any of a long kernel's have ended. */
    int lowest, highest;
    MS_CUDA_TRY(cudaDeviceGetStreamPriorityRange(&lowest, &highest), err);
    MS_CUDA_TRY(cudaStreamCreateWithPriority(&lane->stream, cudaStreamNonBlocking, highest), err);
    lane->beside = *lane->device;
    lane->beside.stream = lane->stream;
    lane->beside.scratch = NULL;
    MS_CUDA_TRY(cudaEventCreateWithFlags(&lane->inputs_ready, cudaEventDisableTiming), err);
    MS_CUDA_TRY(cudaMalloc(&lane->token, sizeof(int32_t)), err);
    MS_CUDA_TRY(cudaMemsetAsync(lane->token, 0, sizeof(int32_t), lane->stream), err);
    return MS_OK;
}

static void close_lane(nccl_lane *lane) {
    ms_cuda_watcher **link = &lane->device->watchers;
    while (*link != &lane->watcher)
        link = &(*link)->next;
    *link = lane->watcher.next;
    cudaFree(lane->parts);
    cudaFree(lane->beside.scratch);
    cudaFree(lane->token);
    if (lane->inputs_ready)
        cudaEventDestroy(lane->inputs_ready);
    if (lane->stream)
        cudaStreamDestroy(lane->stream);
    free(lane);
}

static ms_status join_lane(nccl_comm *c, ms_cuda *d, ms_error *err) {
    ms_cuda_watcher *watcher = d->watchers;
    while (watcher && watcher->poll != poll_lane)
        watcher = watcher->next;
    c->lane = watcher ? (nccl_lane *)watcher : calloc(1, sizeof *c->lane);
    if (!c->lane)
        return ms_no_memory(err);
    c->next = c->lane->comms;
    c->lane->comms = c;
    if (watcher)
        return MS_OK;
    c->lane->device = d;
    c->lane->watcher = (ms_cuda_watcher){.poll = poll_lane, .next = d->watchers};
    d->watchers = &c->lane->watcher;
    return open_lane(c->lane, err);
}

/* Ending a communicator waits for the whole GPU, whichever of them is stuck. So all are aborted, in one group. */
static void abort_lane(nccl_lane *lane) {
    lane->GroupStart();
    for (nccl_comm *c = lane->comms; c; c = c->next) {
        if (c->handle)
            lane->CommAbort(c->handle);
        c->handle = NULL;
    }
    lane->GroupEnd();
}

static void leave_lane(nccl_comm *c) {
    nccl_lane *lane = c->lane;
    ms_error ignored;
    ms_cuda_enter(lane->device, &ignored);
    nccl_comm **link = &lane->comms;
    while (*link != c)
        link = &(*link)->next;
    if (c->handle && (c->failed || cudaStreamQuery(lane->stream) != cudaSuccess))
        abort_lane(lane);
    if (c->handle)
        lane->CommDestroy(c->handle);
    *link = c->next;
    for (int i = 0; i < EVENTS && c->done[i]; i++)
        cudaEventDestroy(c->done[i]);
    if (!lane->comms)
        close_lane(lane);
}

static void free_comm(ms_comm *comm) {
    nccl_comm *c = (nccl_comm *)comm;
    if (c->lane)
        leave_lane(c);
    free(c);
}

static ms_status prepare(nccl_comm *c, ms_cuda *d, ncclUniqueId *id, ms_error *err) {
    MS_TRY(ms_cuda_enter(d, err));
    MS_TRY(join_lane(c, d, err));
    for (int i = 0; i < EVENTS; i++)
        MS_CUDA_TRY(cudaEventCreateWithFlags(&c->done[i], cudaEventDisableTiming), err);
    MS_TRY(ms_cuda_wait(d, c->lane->stream, err)); /* starting a communicator may wait for the GPU, with no deadline */
    return c->base.rank == 0 ? check(c, c->lane->GetUniqueId(id), "ncclGetUniqueId", err) : MS_OK;
}

/* ncclCommInitRank has no deadline, so the members first learn on the host that all of them will call it. */
static ms_status connect(nccl_comm *c, ms_cuda *d, ms_comm *host, ms_error *err) {
    ncclUniqueId id __attribute__((aligned(sizeof(int32_t)))) = {{0}};
    ms_error own;
    bool prepared = prepare(c, d, &id, &own) == MS_OK;
    int32_t failed = prepared ? -1 : host->rank;
    ms_collective vote = {
        .kind = MS_ALL_REDUCE, .dtype = MS_I32, .reduction = MS_MAX, .in = &failed, .out = &failed, .count = 1};
    MS_TRY(ms_comm_run(host, &vote, err));
    if (!prepared)
        return (*err = own).code;
    if (failed >= 0)
        return ms_fail(err, MS_EDEVICE, "it failed on member %d of the group", failed);
    ms_collective share = {
        .kind = MS_BROADCAST, .dtype = MS_I32, .in = &id, .out = &id, .count = sizeof id / sizeof(int32_t)};
    MS_TRY(ms_comm_run(host, &share, err));
    ncclComm_t handle = NULL;
    MS_TRY(check(c, c->lane->CommInitRank(&handle, host->size, id, host->rank), "ncclCommInitRank", err));
    c->handle = handle;
    return MS_OK;
}

ms_status ms_nccl_connect(ms_cuda *d, ms_comm *host, ms_comm **out, ms_error *err) {
    static const ms_comm_ops ops = {.run = run, .start = start, .wait = wait_for, .free = free_comm};
    nccl_comm *c = calloc(1, sizeof *c + sizeof *c->pieces * (size_t)host->size);
    if (!c)
        return ms_no_memory(err);
    c->base = (ms_comm){.ops = &ops, .rank = host->rank, .size = host->size};
    if (connect(c, d, host, err) != MS_OK) {
        free_comm(&c->base);
        return err->code;
    }
    *out = &c->base;
    return MS_OK;
}

#else

ms_status ms_nccl_connect(ms_cuda *d, ms_comm *host, ms_comm **out, ms_error *err) {
    (void)d, (void)host, (void)out;
    return ms_fail(err, MS_EDEVICE, "this build did not find nccl.h; install NCCL's headers and rebuild");
}

#endif
