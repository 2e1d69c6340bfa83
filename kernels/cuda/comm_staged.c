/* Collectives on device memory by way of the host: download, exchange, upload. */
#include "kernels/cuda/comm.h"

#include <stdlib.h>

typedef struct staged_comm {
    ms_comm base;
    ms_device *device;
    ms_comm *host;
    char *buffer; /* what is sent, then what is received */
    size_t capacity;
} staged_comm;

static int64_t all_pieces(const ms_comm *c, const ms_collective *call, const int64_t *counts) {
    int64_t total = 0;
    for (int member = 0; member < c->size; member++)
        total += ms_piece_count(call, counts, member);
    return total;
}

static int64_t elements_in(const ms_comm *c, const ms_collective *call) {
    switch (call->kind) {
    case MS_ALL_REDUCE:
    case MS_SEND: return call->count;
    case MS_REDUCE_SCATTER:
    case MS_ALL_TO_ALL: return all_pieces(c, call, call->in_counts);
    case MS_ALL_GATHER: return ms_piece_count(call, call->out_counts, c->rank);
    case MS_BROADCAST: return c->rank == call->peer ? call->count : 0;
    default: return 0;
    }
}

static int64_t elements_out(const ms_comm *c, const ms_collective *call) {
    switch (call->kind) {
    case MS_ALL_REDUCE:
    case MS_BROADCAST:
    case MS_RECV: return call->count;
    case MS_REDUCE_SCATTER: return ms_piece_count(call, call->in_counts, c->rank);
    case MS_ALL_GATHER:
    case MS_ALL_TO_ALL: return all_pieces(c, call, call->out_counts);
    default: return 0;
    }
}

static ms_status reserve(staged_comm *s, size_t bytes, ms_error *err) {
    if (s->buffer && bytes <= s->capacity)
        return MS_OK;
    MS_TRY(s->device->ops->sync(s->device, err)); /* the last upload may still be reading it */
    s->device->ops->free_staging(s->device, s->buffer);
    s->buffer = NULL;
    void *buffer;
    MS_TRY(s->device->ops->alloc_staging(s->device, bytes, &buffer, err));
    s->buffer = buffer;
    s->capacity = bytes;
    return MS_OK;
}

static ms_status run(ms_comm *c, const ms_collective *call, ms_error *err) {
    staged_comm *s = (staged_comm *)c;
    ms_device *d = s->device;
    size_t in_bytes = (size_t)elements_in(c, call) * ms_dtype_size(call->dtype);
    size_t out_bytes = (size_t)elements_out(c, call) * ms_dtype_size(call->dtype);
    bool in_place = call->kind == MS_ALL_REDUCE || call->kind == MS_BROADCAST;
    size_t out_offset = in_place ? 0 : (in_bytes / MS_ALIGNMENT + 1) * MS_ALIGNMENT;
    MS_TRY(reserve(s, out_offset + out_bytes, err));

    ms_collective on_host = *call;
    on_host.in = s->buffer;
    on_host.out = s->buffer + out_offset;
    MS_TRY(d->ops->download(d, s->buffer, call->in, in_bytes, err));
    MS_TRY(d->ops->sync(d, err));
    MS_TRY(ms_comm_run(s->host, &on_host, err));
    return d->ops->upload(d, call->out, on_host.out, out_bytes, err);
}

static void free_comm(ms_comm *c) {
    staged_comm *s = (staged_comm *)c;
    s->device->ops->free_staging(s->device, s->buffer);
    free(s);
}

ms_status ms_staged_connect(ms_device *d, ms_comm *host, ms_comm **out, ms_error *err) {
    static const ms_comm_ops ops = {.run = run, .free = free_comm};
    staged_comm *s = malloc(sizeof *s);
    if (!s)
        return ms_no_memory(err);
    *s = (staged_comm){.base = {.ops = &ops, .rank = host->rank, .size = host->size}, .device = d, .host = host};
    *out = &s->base;
    return MS_OK;
}
