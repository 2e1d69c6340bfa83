/* How ranks exchange tensors: MPI for host memory, NCCL for a GPU's. */
#ifndef MS_TRANSPORT_H
#define MS_TRANSPORT_H

#include "vm/device/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* With n members. Pieces are packed in rank order. */
typedef enum ms_collective_kind {
    MS_ALL_REDUCE,     /* in, out: [count]; may be the same */
    MS_REDUCE_SCATTER, /* in: n pieces (in_counts); out: this rank's, which may be that piece of in */
    MS_ALL_GATHER,     /* out: n pieces (out_counts); in: this rank's, which may be that piece of out */
    MS_BROADCAST,      /* the root's in [count] to every out; may be the same */
    MS_ALL_TO_ALL,     /* in: a piece for each member (in_counts); out: one from each (out_counts) */
    MS_SEND,           /* in: [count]. May wait for the receiver */
    MS_RECV,           /* out: [count] */
    MS_BARRIER
} ms_collective_kind;

/* Every member gets the same bits from an all-reduce, on every run. Counts may be 0, or above 2^31. NaN wins a maximum
 * or minimum, and a sum of bools is their `or`. 16-bit floats are added in fp32, and rounded once. */
typedef struct ms_collective {
    ms_collective_kind kind;
    ms_dtype dtype;
    ms_reduction reduction; /* sum, max, min or product */
    const void *in;
    void *out;
    int64_t count;                         /* also the size of each piece whose list below is NULL */
    const int64_t *in_counts, *out_counts; /* host memory, read during the call */
    int peer;                              /* the root, receiver or sender, as a rank of this communicator */
} ms_collective;

typedef int64_t ms_ticket; /* names a started call to its communicator; 0 is a call that needs no wait */

/* Calls keep their order within a line, and lines do not wait for each other. A communicator has one for its
 * collectives, and one for each direction to each member. */
static inline int ms_line_of(const ms_collective *call) {
    if (call->kind != MS_SEND && call->kind != MS_RECV)
        return 0;
    return 1 + 2 * call->peer + (call->kind == MS_RECV);
}

typedef struct ms_comm_ops {
    /* Takes its turn in the device's queue, like a kernel. Every wait has the deadline, and then gives MS_ECOMM. */
    ms_status (*run)(ms_comm *c, const ms_collective *call, ms_error *err);

    /* A started call follows what is queued so far and runs beside what is queued next, with the same result as `run`.
     * Its input may only be read, and its output is out of bounds, until `wait` puts it and the earlier calls of its
     * line back in the queue's order. Waits may come in any order, and more than once.
     *
     * A transport may complete a call in `start`, as one does that leaves these three NULL. So the ranks' starts, over
     * all communicators, must be in an order that would not deadlock if each were a `run`. */
    ms_status (*start)(ms_comm *c, const ms_collective *call, ms_ticket *ticket, ms_error *err);
    ms_status (*wait)(ms_comm *c, ms_ticket ticket, ms_error *err);
    ms_status (*progress)(ms_comm *c, ms_error *err); /* moves every communicator's calls on; cheap */

    void (*free)(ms_comm *c); /* never waits for another rank */
} ms_comm_ops;

/* A call that was started. Zeroed, or once waited for, it is done. */
typedef struct ms_started {
    ms_comm *comm;
    ms_ticket ticket;
} ms_started;

/* A transport puts this first in its own struct. */
struct ms_comm {
    const ms_comm_ops *ops;
    int rank, size;
    bool in_series;       /* a started call holds up those after it, on other lines and communicators too */
    int64_t calls, bytes; /* so far. A call counts its whole tensor: what is reduced, gathered, exchanged or sent */
    int64_t starts;       /* those of the calls that were started, to be waited for later */
};

/* The size of a member's piece, given one of the call's lists. */
static inline int64_t ms_piece(const ms_collective *call, const int64_t *counts, int member) {
    return counts ? counts[member] : call->count;
}

static inline void ms_comm_count(ms_comm *c, const ms_collective *call) {
    bool in_pieces = call->kind == MS_REDUCE_SCATTER || call->kind == MS_ALL_GATHER || call->kind == MS_ALL_TO_ALL;
    for (int member = 0; member < (in_pieces ? c->size : 1); member++)
        c->bytes += ms_piece(call, call->kind == MS_ALL_GATHER ? call->out_counts : call->in_counts, member) *
                    (int64_t)ms_dtype_size(call->dtype);
    c->calls++;
}

static inline ms_status ms_comm_run(ms_comm *c, const ms_collective *call, ms_error *err) {
    ms_comm_count(c, call);
    return c->ops->run(c, call, err);
}

static inline ms_status ms_comm_start(ms_comm *c, const ms_collective *call, ms_ticket *ticket, ms_error *err) {
    ms_comm_count(c, call);
    c->starts++;
    *ticket = 0;
    return c->ops->start ? c->ops->start(c, call, ticket, err) : c->ops->run(c, call, err);
}

static inline ms_status ms_comm_wait(ms_comm *c, ms_ticket ticket, ms_error *err) {
    return ticket ? c->ops->wait(c, ticket, err) : MS_OK;
}

static inline ms_status ms_comm_progress(ms_comm *c, ms_error *err) {
    return c->ops->progress ? c->ops->progress(c, err) : MS_OK;
}

#ifdef __cplusplus
}
#endif
#endif
