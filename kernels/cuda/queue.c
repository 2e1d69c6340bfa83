/* Waiting for a GPU without ever missing the deadline.
 *
 * A stream holds about a thousand launches, and the next one blocks inside the driver, where nothing can be polled. So
 * while work may be waiting for other ranks, the host stays only a little ahead of the GPU, and waits here instead. */
#include "kernels/cuda/queue.h"

#include <sched.h>
#include <stdlib.h>
#include <time.h>

enum { ENTRIES_PER_MARK = 32 }; /* an entry is a few launches at most */

static const char unfinished[] = "has not finished its work";

ms_status ms_cuda_open_queue(ms_cuda *d, ms_error *err) {
    ms_cuda_queue *q = d->queue = calloc(1, sizeof *q);
    if (!q)
        return ms_no_memory(err);
    MS_TRY(ms_cuda_select(d, err));
    q->stream = d->options.stream;
    if (!q->stream)
        MS_CUDA_TRY(cudaStreamCreateWithFlags(&q->stream, cudaStreamNonBlocking), err);
    d->base.queue = d->stream = q->stream;
    for (int i = 0; i < MS_CUDA_MARKS; i++)
        MS_CUDA_TRY(cudaEventCreateWithFlags(&q->marks[i], cudaEventDisableTiming), err);
    return MS_OK;
}

void ms_cuda_close_queue(ms_cuda *d) {
    ms_cuda_queue *q = d->queue;
    if (!q)
        return;
    for (int i = 0; i < MS_CUDA_MARKS && q->marks[i]; i++)
        cudaEventDestroy(q->marks[i]);
    if (q->stream && !d->options.stream)
        cudaStreamDestroy(q->stream);
    free(q);
}

static ms_status check_not_lost(const ms_cuda_queue *q, ms_error *err) {
    return q->lost.code == MS_OK ? MS_OK : (*err = q->lost).code;
}

ms_status ms_cuda_select(ms_cuda *d, ms_error *err) {
    MS_CUDA_TRY(cudaSetDevice(d->base.ordinal), err);
    return MS_OK;
}

ms_status ms_cuda_enter(ms_cuda *d, ms_error *err) {
    ms_cuda_queue *q = d->queue;
    MS_TRY(check_not_lost(q, err));
    MS_TRY(ms_cuda_select(d, err));
    if (!q->watchers || q->capturing || ++q->entries % ENTRIES_PER_MARK != 0)
        return MS_OK;
    cudaEvent_t oldest = q->marks[q->entries / ENTRIES_PER_MARK % MS_CUDA_MARKS];
    MS_TRY(ms_cuda_wait_for_event(d, oldest, err));
    MS_CUDA_TRY(cudaEventRecord(oldest, q->stream), err);
    return MS_OK;
}

ms_status ms_cuda_stall(ms_cuda *d, const char *what, ms_error *err) {
    d->queue->stalls++;
    return d->queue->capturing ? ms_fail(err, MS_EDEVICE, "%s cannot be captured in a CUDA graph", what) : MS_OK;
}

double ms_cuda_now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

static ms_status keep_asking(ms_cuda *d, ms_cuda_question *ask, void *about, const char *unmet, ms_error *err) {
    for (double start = ms_cuda_now();; sched_yield()) {
        cudaError_t state = ask(about);
        if (state != cudaSuccess && state != cudaErrorNotReady)
            return ms_cuda_fail(state, "work queued earlier", err);
        for (ms_cuda_watcher *w = d->queue->watchers; w; w = w->next)
            MS_TRY(w->poll(w, err));
        if (state == cudaSuccess)
            return MS_OK;
        if (d->base.deadline > 0 && ms_cuda_now() - start > d->base.deadline)
            return ms_fail(err, MS_ECOMM, "GPU %d %s after %g s; another rank may be stuck", d->base.ordinal, unmet,
                           d->base.deadline);
    }
}

ms_status ms_cuda_poll(ms_cuda *d, ms_cuda_question *ask, void *about, const char *unmet, ms_error *err) {
    MS_TRY(check_not_lost(d->queue, err));
    MS_TRY(ms_cuda_select(d, err));
    ms_status status = keep_asking(d, ask, about, unmet, err);
    if (status == MS_ECOMM)
        d->queue->lost = *err;
    return status;
}

static cudaError_t ask_stream(void *stream) {
    return cudaStreamQuery(stream);
}

static cudaError_t ask_event(void *event) {
    return cudaEventQuery(event);
}

ms_status ms_cuda_wait(ms_cuda *d, cudaStream_t stream, ms_error *err) {
    MS_TRY(ms_cuda_stall(d, "a wait for the GPU", err));
    return ms_cuda_poll(d, ask_stream, stream, unfinished, err);
}

ms_status ms_cuda_wait_for_event(ms_cuda *d, cudaEvent_t event, ms_error *err) {
    return ms_cuda_poll(d, ask_event, event, unfinished, err);
}

ms_status ms_cuda_drain(ms_cuda *d, ms_error *err) {
    MS_TRY(ms_cuda_wait(d, d->queue->stream, err));
    for (ms_cuda_watcher *w = d->queue->watchers; w; w = w->next)
        MS_TRY(w->drain(w, err));
    return MS_OK;
}

bool ms_cuda_settle(ms_cuda *d) {
    ms_cuda_queue *q = d->queue;
    ms_error ignored;
    if (ms_cuda_drain(d, &ignored) != MS_ECOMM)
        return !q->capturing;
    ms_cuda_select(d, &ignored);
    for (ms_cuda_watcher *w = q->watchers; w; w = w->next)
        w->abort(w);
    return q->aborted;
}
