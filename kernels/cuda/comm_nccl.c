/* Communicators over NCCL, which is loaded on demand so that one GPU works without it. Each line has a stream, and
 * events hand buffers from the device's queue to it and back.
 *
 * Communicators that share a GPU can deadlock unless their kernels are launched in one order on all ranks. They are:
 *
 * 1. The ranks' starts would not deadlock if each blocked (transport.h). So the calls of the whole job have an order,
 *    that in which they would then end, and each rank starts its own in that order. For a logical program this holds
 *    because the ranks of a stage replay one list of ops (vm/passes/overlap.c), and a schedule's transfers have been
 *    played through as blocking ones. The handshake compares both before a run.
 * 2. One thread makes a rank's calls, and `start` gives each to NCCL before it returns.
 * 3. The GPU keeps that order. From 2.26 NCCL sees to it, by holding a kernel back until the one before has begun.
 *    Before that, an event holds it back until the one before has ended.
 *
 * So take the first call that has not ended. On each of its members it waits only for earlier calls, which have ended,
 * and for arithmetic that waits only for those. It therefore runs on all of them, and ends. The same shows that a rank
 * may wait at any time for all that it has started, as opening a line or freeing memory does.
 *
 * The communicators are non-blocking: NCCL starts up, connects and launches on a thread of its own, which ours awaits
 * with the deadline before it goes on. */
#include "kernels/cuda/comm.h"

#if __has_include(<nccl.h>)
#include "kernels/cuda/comm_nccl.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* The first that aborts several communicators in one group. */
enum { OLDEST_VERSION = NCCL_VERSION(2, 22, 0) };

static const double FLUSH_SECONDS = 1;

typedef struct nccl_comm {
    ms_comm base;
    ms_comm *host;
    nccl_gpu *gpu;
    nccl_line *lines[]; /* by ms_line_of. That of a send or receive is opened by its first call */
} nccl_comm;

static int line_count(const ms_comm *c) {
    return 1 + 2 * c->size;
}

/* ---- What a device's communicators share ---- */

/* A collective that has failed may simply never end. */
static ms_status poll_lines(ms_cuda_watcher *watcher, ms_error *err) {
    nccl_gpu *gpu = (nccl_gpu *)watcher;
    for (nccl_line *line = gpu->lines; line; line = line->next) {
        ncclResult_t state = ncclSuccess;
        if (line->handle)
            MS_TRY(ms_nccl_check(line, gpu->CommGetAsyncError(line->handle, &state), "ncclCommGetAsyncError", err));
        MS_TRY(ms_nccl_check(line, state == ncclInProgress ? ncclSuccess : state,
                             line->calls ? "a collective queued earlier" : "its start-up", err));
    }
    return MS_OK;
}

static ms_status drain_lines(ms_cuda_watcher *watcher, ms_error *err) {
    nccl_gpu *gpu = (nccl_gpu *)watcher;
    for (nccl_line *line = gpu->lines; line; line = line->next)
        if (line->handle)
            MS_TRY(ms_cuda_wait(gpu->device, line->stream, err));
    return MS_OK;
}

static void forget_events(ms_cuda_watcher *watcher) {
    nccl_gpu *gpu = (nccl_gpu *)watcher;
    gpu->has_latest = false;
    for (nccl_line *line = gpu->lines; line; line = line->next)
        line->forgotten = line->calls;
}

/* Ending a communicator waits for the whole GPU, whichever of them is stuck, so all are aborted in one group. Each call
 * stops its kernels at once. The group's end then waits until no graph holds one of them. */
static void abort_lines(ms_cuda_watcher *watcher) {
    nccl_gpu *gpu = (nccl_gpu *)watcher;
    gpu->device->queue->aborted = true;
    const nccl_line *open = gpu->lines;
    while (open && !open->handle)
        open = open->next;
    if (!open)
        return;
    gpu->GroupStart();
    for (nccl_line *line = gpu->lines; line; line = line->next) {
        if (line->handle)
            gpu->CommAbort(line->handle);
        line->handle = NULL;
    }
    ms_cuda_drop_graphs(gpu->device);
    gpu->GroupEnd();
}

static ms_status load_nccl(nccl_gpu *gpu, int *version, ms_error *err) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL); /* never closed: its threads outlive us */
    if (!library)
        return ms_fail(err, MS_EDEVICE, "%s; put NCCL's folder on LD_LIBRARY_PATH", dlerror());
    __typeof__(ncclGetVersion) *get_version = NULL;
    *(void **)&get_version = dlsym(library, "ncclGetVersion");
    if (!get_version || get_version(version) != ncclSuccess || *version < OLDEST_VERSION) {
        int unit = *version < 10000 ? 1000 : 10000; /* the code had a digit less before 2.9 */
        return ms_fail(
            err, MS_EDEVICE,
            "this NCCL is %d.%d, but 2.22 or later is needed; put a newer one's folder first on LD_LIBRARY_PATH",
            *version / unit, *version % unit / 100);
    }
#define X(name) {"nccl" #name, (void **)&gpu->name},
    const struct {
        const char *name;
        void **address;
    } functions[] = {NCCL_FUNCTIONS(X)};
#undef X
    for (int i = 0; i < MS_COUNT(functions); i++) {
        *functions[i].address = dlsym(library, functions[i].name);
        if (!*functions[i].address)
            return ms_fail(err, MS_EDEVICE, "this libnccl.so.2 lacks %s; install NVIDIA's build of it",
                           functions[i].name);
    }
    return MS_OK;
}

/* The environment is the only way to ask. A user's own setting stands. */
static bool ask_for(const char *name, const char *value) {
    const char *setting = getenv(name);
    return setting ? strcmp(setting, value) == 0 : setenv(name, value, 0) == 0;
}

static ms_status join_gpu(nccl_comm *c, ms_cuda *d, ms_error *err) {
    MS_TRY(ms_cuda_enter(d, err));
    ms_cuda_watcher *watcher = d->queue->watchers;
    while (watcher && watcher->poll != poll_lines)
        watcher = watcher->next;
    nccl_gpu *gpu = c->gpu = watcher ? (nccl_gpu *)watcher : calloc(1, sizeof *gpu);
    if (!gpu)
        return ms_no_memory(err);
    if (gpu->comms++ > 0)
        return MS_OK;
    gpu->device = d;
    gpu->watcher = (ms_cuda_watcher){poll_lines, drain_lines, forget_events, abort_lines, d->queue->watchers};
    d->queue->watchers = &gpu->watcher;
    int version = 0;
    MS_TRY(load_nccl(gpu, &version, err));
    gpu->keeps_order = version >= NCCL_VERSION(2, 26, 0) && ask_for("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
    /* Registering a graph's buffers takes the peers' help during a capture, and may change the order of a sum. */
    if (d->base.replay)
        ask_for("NCCL_GRAPH_REGISTER", "0");
    MS_CUDA_TRY(cudaEventCreateWithFlags(&gpu->inputs_ready, cudaEventDisableTiming), err);
    MS_CUDA_TRY(cudaEventCreateWithFlags(&gpu->latest_ended, cudaEventDisableTiming), err);
    return MS_OK;
}

static void leave_gpu(nccl_gpu *gpu) {
    if (--gpu->comms > 0)
        return;
    ms_cuda_watcher **link = &gpu->device->queue->watchers;
    while (*link != &gpu->watcher)
        link = &(*link)->next;
    *link = gpu->watcher.next;
    if (gpu->inputs_ready)
        cudaEventDestroy(gpu->inputs_ready);
    if (gpu->latest_ended)
        cudaEventDestroy(gpu->latest_ended);
    free(gpu);
}

/* ---- Opening and closing lines ---- */

/* All but its NCCL communicator, whose id the first member makes. The line is in the device's list even on failure. */
static ms_status prepare_line(nccl_comm *c, int index, int rank, int size, ncclUniqueId *id, ms_error *err) {
    nccl_gpu *gpu = c->gpu;
    MS_TRY(ms_cuda_drain(gpu->device, err)); /* allocating may wait for the GPU, with no deadline */
    gpu->hurried = false;
    nccl_line *line = c->lines[index] = calloc(1, sizeof *line + sizeof *line->pieces * (size_t)size);
    if (!line)
        return ms_no_memory(err);
    *line = (nccl_line){.gpu = gpu, .owner = &c->base, .rank = rank, .size = size};
    nccl_line **end = &gpu->lines;
    while (*end)
        end = &(*end)->next;
    *end = line;

    /* At the highest priority a collective's few blocks start as soon as any of a long kernel's have ended. */
    int lowest, highest;
    MS_CUDA_TRY(cudaDeviceGetStreamPriorityRange(&lowest, &highest), err);
    MS_CUDA_TRY(cudaStreamCreateWithPriority(&line->stream, cudaStreamNonBlocking, highest), err);
    for (int i = 0; i < NCCL_LINE_EVENTS; i++)
        MS_CUDA_TRY(cudaEventCreateWithFlags(&line->done[i], cudaEventDisableTiming), err);
    MS_CUDA_TRY(cudaMalloc(&line->token, sizeof(int32_t)), err);
    MS_CUDA_TRY(cudaMemsetAsync(line->token, 0, sizeof(int32_t), line->stream), err);
    return rank == 0 ? ms_nccl_check(line, gpu->GetUniqueId(id), "ncclGetUniqueId", err) : MS_OK;
}

static ms_status init_line(nccl_line *line, ncclUniqueId id, ms_error *err) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result = line->gpu->CommInitRankConfig(&line->handle, line->size, id, line->rank, &config);
    return ms_nccl_check(line, result, "ncclCommInitRankConfig", err);
}

static ms_status open_group_line(nccl_comm *c, ms_cuda *d, ms_error *err) {
    ms_comm *host = c->host;
    ncclUniqueId id __attribute__((aligned(sizeof(int32_t)))) = {{0}};
    ms_error own;
    bool prepared = join_gpu(c, d, &own) == MS_OK && prepare_line(c, 0, host->rank, host->size, &id, &own) == MS_OK;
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
    return init_line(c->lines[0], id, err);
}

/* What the two ends of a new line tell each other. */
typedef struct offer {
    int32_t sends, prepared;
    ncclUniqueId id;
} offer;

static ms_status swap_offers(ms_comm *host, int peer, const offer *mine, offer *theirs, ms_error *err) {
    const int64_t count = sizeof *mine / sizeof(int32_t);
    const ms_collective calls[] = {{MS_SEND, MS_I32, .in = mine, .count = count, .peer = peer},
                                   {MS_RECV, MS_I32, .out = theirs, .count = count, .peer = peer}};
    int first = host->rank > peer;
    MS_TRY(ms_comm_run(host, &calls[first], err));
    return ms_comm_run(host, &calls[!first], err);
}

static ms_status open_pair_line(nccl_comm *c, const ms_collective *call, ms_error *err) {
    int index = ms_line_of(call), me = c->base.rank;
    offer mine = {.sends = call->kind == MS_SEND}, theirs;
    ms_error own;
    mine.prepared = prepare_line(c, index, !mine.sends, 2, &mine.id, &own) == MS_OK;
    if (!mine.prepared && own.code == MS_ECOMM) /* it has waited out the deadline already */
        return (*err = own).code;
    MS_TRY(swap_offers(c->host, call->peer, &mine, &theirs, err));
    if (!mine.prepared)
        return (*err = own).code;
    if (!theirs.prepared)
        return ms_fail(err, MS_ECOMM, "member %d could not open NCCL for a transfer with member %d", call->peer, me);
    if (theirs.sends == mine.sends)
        return ms_fail(err, MS_ECOMM,
                       "members %d and %d both %s first, so each would wait for the other; swap one's calls", me,
                       call->peer, mine.sends ? "send" : "receive");
    return init_line(c->lines[index], mine.sends ? mine.id : theirs.id, err);
}

static bool is_stuck(const nccl_gpu *gpu) {
    bool stuck = gpu->device->queue->lost.code != MS_OK;
    for (const nccl_line *line = gpu->lines; line && !stuck; line = line->next)
        stuck = line->handle && (line->failed || cudaStreamQuery(line->stream) != cudaSuccess);
    return stuck;
}

/* A kernel may end before the network has taken what it sent. Finalizing sees that off, and may wait for the peers. */
static void flush_line(nccl_line *line) {
    nccl_gpu *gpu = line->gpu;
    ncclResult_t state = gpu->CommFinalize(line->handle);
    for (double start = ms_cuda_now(); state == ncclInProgress && ms_cuda_now() - start < FLUSH_SECONDS; sched_yield())
        gpu->CommGetAsyncError(line->handle, &state);
    gpu->hurried = state != ncclSuccess;
}

/* ncclCommDestroy would wait for the other members, for ever if one is stuck. */
static void close_line(nccl_line *line) {
    if (line->handle && !line->gpu->hurried)
        flush_line(line);
    if (line->handle)
        line->gpu->CommAbort(line->handle);
    cudaFree(line->parts);
    cudaFree(line->scratch);
    cudaFree(line->token);
    for (int i = 0; i < NCCL_LINE_EVENTS && line->done[i]; i++)
        cudaEventDestroy(line->done[i]);
    if (line->stream)
        cudaStreamDestroy(line->stream);
    free(line);
}

/* Lines close in the order in which they were opened, which all their members share. */
static void free_comm(ms_comm *comm) {
    nccl_gpu *gpu = ((nccl_comm *)comm)->gpu;
    if (gpu) {
        ms_cuda_select(gpu->device, &(ms_error){0});
        if (is_stuck(gpu))
            abort_lines(&gpu->watcher);
        ms_cuda_drop_graphs(gpu->device); /* a communicator does not end while a graph holds it */
        for (nccl_line **link = &gpu->lines, *line; (line = *link);)
            if (line->owner == comm) {
                *link = line->next;
                close_line(line);
            } else {
                link = &line->next;
            }
        leave_gpu(gpu);
    }
    free(comm);
}

/* ---- Taking turns with the device's queue ---- */

static ms_status find_line(nccl_comm *c, const ms_collective *call, nccl_line **out, ms_error *err) {
    bool pairwise = call->kind == MS_SEND || call->kind == MS_RECV;
    if (pairwise && (call->peer < 0 || call->peer >= c->base.size || call->peer == c->base.rank))
        return ms_fail(err, MS_EINVAL, "member %d of a group of %d cannot have member %d as its peer", c->base.rank,
                       c->base.size, call->peer);
    nccl_line **line = &c->lines[ms_line_of(call)];
    if (pairwise && !*line && c->lines[0]->handle)
        MS_TRY(open_pair_line(c, call, err));
    if (!*line || !(*line)->handle)
        return ms_fail(err, MS_ECOMM, "NCCL was aborted after a call that did not finish");
    *out = *line;
    return MS_OK;
}

/* Gives a ticket, which holds the call's number on its line and that line's index. */
static ms_status hand_over(nccl_comm *c, const ms_collective *call, ms_ticket *out, ms_error *err) {
    nccl_gpu *gpu = c->gpu;
    nccl_line *line = NULL;
    MS_TRY(ms_cuda_enter(gpu->device, err));
    MS_TRY(find_line(c, call, &line, err));
    cudaEvent_t done = line->done[(line->calls + 1) % NCCL_LINE_EVENTS];
    if (!gpu->device->queue->capturing && line->calls - line->forgotten >= NCCL_LINE_EVENTS)
        MS_TRY(ms_cuda_wait_for_event(gpu->device, done, err)); /* the line's queue must not fill either */
    MS_CUDA_TRY(cudaEventRecord(gpu->inputs_ready, gpu->device->stream), err);
    MS_CUDA_TRY(cudaStreamWaitEvent(line->stream, gpu->inputs_ready, 0), err);
    if (gpu->has_latest)
        MS_CUDA_TRY(cudaStreamWaitEvent(line->stream, gpu->latest_ended, 0), err);
    MS_TRY(ms_nccl_launch(line, call, err));
    if (!gpu->keeps_order)
        MS_CUDA_TRY(cudaEventRecord(gpu->latest_ended, line->stream), err);
    gpu->has_latest = !gpu->keeps_order;
    MS_CUDA_TRY(cudaEventRecord(done, line->stream), err);
    *out = ++line->calls * line_count(&c->base) + ms_line_of(call);
    return MS_OK;
}

static ms_status start(ms_comm *comm, const ms_collective *call, ms_ticket *ticket, ms_error *err) {
    return hand_over((nccl_comm *)comm, call, ticket, err);
}

/* The GPU needs no help meanwhile, and failures show when the host next waits for it. */
static ms_status wait_for(ms_comm *comm, ms_ticket ticket, ms_error *err) {
    nccl_comm *c = (nccl_comm *)comm;
    const nccl_line *line = c->lines[ticket % line_count(comm)];
    int64_t call = ticket / line_count(comm);
    MS_TRY(ms_cuda_enter(c->gpu->device, err));
    if (call <= line->forgotten)
        return MS_OK;
    MS_CUDA_TRY(cudaStreamWaitEvent(c->gpu->device->stream, line->done[call % NCCL_LINE_EVENTS], 0), err);
    return MS_OK;
}

static ms_status run(ms_comm *comm, const ms_collective *call, ms_error *err) {
    ms_ticket ticket = 0;
    MS_TRY(hand_over((nccl_comm *)comm, call, &ticket, err));
    return wait_for(comm, ticket, err);
}

ms_status ms_nccl_connect(ms_cuda *d, ms_comm *host, ms_comm **out, ms_error *err) {
    static const ms_comm_ops ops = {.run = run, .start = start, .wait = wait_for, .free = free_comm};
    nccl_comm *c = calloc(1, sizeof *c + sizeof(nccl_line *) * (size_t)line_count(host));
    if (!c)
        return ms_no_memory(err);
    c->base = (ms_comm){.ops = &ops, .rank = host->rank, .size = host->size};
    c->host = host;
    if (open_group_line(c, d, err) != MS_OK) {
        free_comm(&c->base);
        return err->code;
    }
    c->base.in_series = !c->gpu->keeps_order;
    *out = &c->base;
    return MS_OK;
}

#else

ms_status ms_nccl_connect(ms_cuda *d, ms_comm *host, ms_comm **out, ms_error *err) {
    (void)d, (void)host, (void)out;
    return ms_fail(err, MS_EDEVICE, "this build did not find nccl.h; install NCCL's headers and rebuild");
}

#endif
