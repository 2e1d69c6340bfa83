/* Capturing the queue as a CUDA graph, and launching it. */
#include "kernels/cuda/queue.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

struct ms_device_graph {
    cudaGraphExec_t executable; /* NULL once dropped */
    ms_device_graph *next;
};

/* ---- Launching ---- */

/* The launch of a graph that does not fit the stream's queue blocks until the GPU has made room. Where that may take
 * another rank, a thread makes the call, and the caller watches the deadline. */
typedef struct ms_cuda_launcher {
    pthread_t thread;
    int ordinal;
    cudaGraphExec_t executable;
    cudaStream_t stream;
    cudaError_t result;
    atomic_bool returned;
} launcher;

static void *call_launch(void *user) {
    launcher *l = user;
    l->result = cudaSetDevice(l->ordinal);
    if (l->result == cudaSuccess)
        l->result = cudaGraphLaunch(l->executable, l->stream);
    l->returned = true;
    return NULL;
}

static cudaError_t ask_launcher(void *user) {
    return ((launcher *)user)->returned ? cudaSuccess : cudaErrorNotReady;
}

static ms_status start_launcher(ms_cuda *d, cudaGraphExec_t executable, ms_error *err) {
    launcher *l = malloc(sizeof *l);
    if (!l)
        return ms_no_memory(err);
    *l = (launcher){.ordinal = d->base.ordinal, .executable = executable, .stream = d->stream};
    sigset_t all, before; /* the host's signals stay with its own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&l->thread, NULL, call_launch, l);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        free(l);
        return ms_fail(err, MS_ENOMEM, "cannot start a thread to launch a CUDA graph; raise `ulimit -u`");
    }
    d->queue->launcher = l;
    return MS_OK;
}

static cudaError_t join_launcher(ms_cuda_queue *q) {
    pthread_join(q->launcher->thread, NULL);
    cudaError_t result = q->launcher->result;
    free(q->launcher);
    q->launcher = NULL;
    return result;
}

static ms_status launch(ms_device *device, ms_device_graph *graph, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    MS_TRY(ms_cuda_enter(d, err));
    if (!graph->executable)
        return ms_fail(err, MS_EDEVICE, "a CUDA graph was launched after the memory that it uses had been freed");
    cudaError_t result;
    if (d->queue->watchers) {
        MS_TRY(start_launcher(d, graph->executable, err));
        MS_TRY(ms_cuda_poll(d, ask_launcher, d->queue->launcher, "has not finished its work", err));
        result = join_launcher(d->queue);
    } else {
        result = cudaGraphLaunch(graph->executable, d->stream);
    }
    return result == cudaSuccess ? MS_OK : ms_cuda_fail(result, "cudaGraphLaunch", err);
}

/* ---- Lifetimes ---- */

static void drop(ms_device_graph **link) {
    ms_device_graph *graph = *link;
    *link = graph->next;
    cudaGraphExecDestroy(graph->executable);
    graph->executable = NULL;
}

void ms_cuda_drop_graphs(ms_cuda *d) {
    ms_cuda_queue *q = d->queue;
    if (q->launcher) /* it passed the deadline, and what held it up has been aborted since */
        join_launcher(q);
    while (q->graphs)
        drop(&q->graphs);
    q->generation++;
}

static void free_graph(ms_device *device, ms_device_graph *graph) {
    ms_cuda *d = ms_cuda_of(device);
    if (!graph)
        return;
    ms_cuda_settle(d); /* which may drop it */
    ms_device_graph **link = &d->queue->graphs;
    while (*link && *link != graph)
        link = &(*link)->next;
    if (*link)
        drop(link);
    free(graph);
}

/* ---- Capturing ---- */

static void set_capturing(ms_cuda_queue *q, bool capturing) {
    q->capturing = capturing;
    for (ms_cuda_watcher *w = q->watchers; w; w = w->next)
        w->forget(w);
}

/* In the thread-local mode, a host's other threads may go on allocating. *out is set even on some failures. */
static ms_status record(ms_cuda *d, ms_queuer *queue, void *user, cudaGraph_t *out, ms_error *err) {
    MS_TRY(ms_cuda_drain(d, err));
    MS_CUDA_TRY(cudaStreamBeginCapture(d->stream, cudaStreamCaptureModeThreadLocal), err);
    set_capturing(d->queue, true);
    ms_status status = queue(user, err);
    cudaError_t ending = cudaStreamEndCapture(d->stream, out);
    set_capturing(d->queue, false);
    if (ending == cudaSuccess)
        return status;
    *out = NULL;
    ms_error consequence;
    ms_cuda_fail(ending, "cudaStreamEndCapture", status == MS_OK ? err : &consequence);
    return err->code;
}

/* Without the flag, collectives would lose their streams' priority. */
static ms_status instantiate(cudaGraph_t recorded, cudaGraphExec_t *out, ms_error *err) {
    cudaError_t code = cudaGraphInstantiateWithFlags(out, recorded, cudaGraphInstantiateFlagUseNodePriority);
    return code == cudaSuccess ? MS_OK : ms_cuda_fail(code, "cudaGraphInstantiate", err);
}

static ms_status capture(ms_device *device, ms_queuer *queue, void *user, ms_device_graph **out, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    ms_device_graph *graph = malloc(sizeof *graph);
    if (!graph)
        return ms_no_memory(err);
    cudaGraph_t recorded = NULL;
    ms_status status = record(d, queue, user, &recorded, err);
    if (status == MS_OK)
        status = instantiate(recorded, &graph->executable, err);
    if (recorded)
        cudaGraphDestroy(recorded);
    if (status != MS_OK) {
        free(graph);
        return status;
    }
    graph->next = d->queue->graphs;
    *out = d->queue->graphs = graph;
    return MS_OK;
}

static uint64_t stalls(ms_device *d) {
    return ms_cuda_of(d)->queue->stalls;
}

static uint64_t generation(ms_device *d) {
    return ms_cuda_of(d)->queue->generation;
}

const ms_replay_ops ms_cuda_replay_ops = {ms_cuda_prove_graphs, stalls, generation, capture, launch, free_graph};
