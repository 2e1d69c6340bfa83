/* Collectives built from point-to-point messages, so that every sum runs in member order on any MPI, and an all-reduce
 * has the same bits as a reduce-scatter followed by an all-gather.
 *
 * A call becomes a task, which says what goes to and comes from each member. A task runs in rounds: round r exchanges
 * segment r of every piece, and passes on the finished segment r - 1 where the call needs that. Segments keep counts
 * within an int and a reduction's inputs within the cache.
 *
 * A small all-gather or all-reduce of many members is relayed instead, as in Bruck's algorithm: each round doubles the
 * inputs that a member holds, with one message. Nothing is summed on the way, so the bits are the same. */
#include "kernels/comm/combine.h"
#include "kernels/comm/mpi_private.h"
#include "vm/device/solo.h"
#include "vm/ranks/wait.h"

#include <stdlib.h>
#include <string.h>

enum {
    COPY_SEGMENT = 4 << 20,
    REDUCE_SEGMENTS = 512 << 10, /* of all other members together */
    SHORTEST_SEGMENT = 32 << 10,
    TRANSFERS_PER_MEMBER = 4,    /* in one round */
    SMALL_ALL_REDUCE = 16 << 10, /* traffic up to which every member takes all inputs, which saves a round */
    FEWEST_RELAYING = 6,
    LONGEST_RELAYED = 4 << 10 /* of one member's input, which then costs about as much as a message */
};

typedef struct span {
    char *data;
    size_t bytes;
} span;

typedef struct exchange {
    span in, out; /* what a member gets from this one, and where its contribution goes */
} exchange;

typedef struct transfer {
    MPI_Request request;
    int member, bytes;
    bool incoming;
} transfer;

typedef struct task {
    struct task *next;
    ms_collective call; /* without its lists */
    ms_ticket ticket;
    bool reduces, gathers, relays;
    size_t segment;
    int64_t round, rounds;
    transfer *transfers; /* of this round; they lie after `with` */
    int posted, completed;
    char token; /* a barrier's data */
    exchange with[];
} task;

typedef struct mpi_comm {
    ms_comm base;
    ms_mpi_network *network;
    struct mpi_comm *next;
    int ring_id;
    const int *ranks;
    task *queue, *spare; /* in the order of their starts; the first of each line is running */
    ms_ticket tickets;   /* given so far */
    size_t reduce_segment;
    char *scratch; /* a segment for each member */
    const void **parts;
} mpi_comm;

static const char *const kind_names[] = {"an all-reduce", "a reduce-scatter", "an all-gather", "a broadcast",
                                         "an all-to-all", "a send",           "a receive",     "a barrier"};

static span cut(const void *base, int64_t first, int64_t count, ms_dtype dtype) {
    size_t size = ms_dtype_size(dtype);
    return count == 0 ? (span){0} : (span){(char *)base + (size_t)first * size, (size_t)count * size};
}

static span segment_of(span whole, const task *t, int64_t index) {
    size_t offset = (size_t)index * t->segment;
    if (index < 0 || offset >= whole.bytes)
        return (span){0};
    return (span){whole.data + offset, whole.bytes - offset < t->segment ? whole.bytes - offset : t->segment};
}

/* A broadcast goes down a binary tree, whose positions count from the root. */
static int tree_position(const mpi_comm *c, const task *t) {
    return (c->base.rank - t->call.peer + c->base.size) % c->base.size;
}

static int tree_member(const mpi_comm *c, const task *t, int position) {
    return (position + t->call.peer) % c->base.size;
}

static void describe_all_reduce(const mpi_comm *c, task *t) {
    const ms_collective *call = &t->call;
    int n = c->base.size;
    int64_t bytes = call->count * (int64_t)ms_dtype_size(call->dtype);
    t->relays = n >= FEWEST_RELAYING && bytes <= LONGEST_RELAYED;
    t->gathers = !t->relays && bytes > SMALL_ALL_REDUCE / (n - 1);
    for (int m = 0; m < n; m++) {
        int64_t first = t->gathers ? call->count / n * m : 0;
        int64_t count = t->gathers && m < n - 1 ? call->count / n : call->count - first;
        t->with[m] = (exchange){cut(call->in, first, count, call->dtype), cut(call->out, first, count, call->dtype)};
    }
}

static void describe_pieces(const mpi_comm *c, task *t) {
    const ms_collective *call = &t->call;
    int64_t in_first = 0, out_first = 0;
    for (int m = 0; m < c->base.size; m++) {
        int64_t in = ms_piece(call, call->in_counts, m), out = ms_piece(call, call->out_counts, m);
        if (call->kind == MS_ALL_GATHER)
            t->with[m].in = cut(call->in, 0, ms_piece(call, call->out_counts, c->base.rank), call->dtype);
        else
            t->with[m].in = cut(call->in, in_first, in, call->dtype);
        if (call->kind != MS_REDUCE_SCATTER)
            t->with[m].out = cut(call->out, out_first, out, call->dtype);
        else if (m == c->base.rank)
            t->with[m].out = cut(call->out, 0, in, call->dtype);
        in_first += in;
        out_first += out;
    }
}

static void describe(const mpi_comm *c, const ms_collective *call, task *t) {
    memset(t, 0, sizeof *t + sizeof *t->with * (size_t)c->base.size);
    t->call = *call;
    t->transfers = (transfer *)(void *)(t->with + c->base.size);
    t->reduces = call->kind == MS_ALL_REDUCE || call->kind == MS_REDUCE_SCATTER || call->kind == MS_BARRIER;
    t->segment = t->reduces ? c->reduce_segment : COPY_SEGMENT;
    span in = cut(call->in, 0, call->count, call->dtype), out = cut(call->out, 0, call->count, call->dtype);
    switch (call->kind) {
    case MS_BARRIER:
        t->call = (ms_collective){MS_BARRIER, MS_BOOL, MS_MAX, .in = &t->token, .out = &t->token, .count = 1};
        /* fall through */
    case MS_ALL_REDUCE: describe_all_reduce(c, t); break;
    case MS_SEND: t->with[call->peer].in = in; break;
    case MS_RECV: t->with[call->peer].out = out; break;
    case MS_BROADCAST:
        if (call->peer == c->base.rank)
            t->with[call->peer] = (exchange){in, out};
        else
            t->with[tree_member(c, t, (tree_position(c, t) - 1) / 2)].out = out;
        break;
    default: describe_pieces(c, t); break;
    }
    t->call.in_counts = t->call.out_counts = NULL;

    size_t longest = 0;
    for (int m = 0; m < c->base.size; m++) {
        longest = t->with[m].in.bytes > longest ? t->with[m].in.bytes : longest;
        longest = t->with[m].out.bytes > longest ? t->with[m].out.bytes : longest;
    }
    t->rounds = (int64_t)((longest + t->segment - 1) / t->segment) + (t->gathers || call->kind == MS_BROADCAST);
    t->relays |= call->kind == MS_ALL_GATHER && c->base.size >= FEWEST_RELAYING && longest <= LONGEST_RELAYED;
    while (t->relays && 1 << t->rounds < c->base.size)
        t->rounds++;
}

static ms_status post(mpi_comm *c, task *t, bool incoming, int member, span s, ms_error *err) {
    if (s.bytes == 0)
        return MS_OK;
    ms_mpi_network *n = c->network;
    /* Sends have their own tag, since the two ends may place one differently among the group's collectives. */
    bool pairwise = ms_line_of(&t->call) > 0;
    int tag = MS_LOCKSTEP_TAG + 1 + 2 * (c->ring_id - MS_FIRST_RING_ID) + pairwise, rank = c->ranks[member];
    transfer *x = &t->transfers[t->posted];
    *x = (transfer){.member = member, .bytes = (int)s.bytes, .incoming = incoming};
    int code = incoming        ? MPI_Irecv(s.data, x->bytes, MPI_BYTE, rank, tag, n->comm, &x->request)
               : n->unbuffered ? MPI_Issend(s.data, x->bytes, MPI_BYTE, rank, tag, n->comm, &x->request)
                               : MPI_Isend(s.data, x->bytes, MPI_BYTE, rank, tag, n->comm, &x->request);
    t->posted += code == MPI_SUCCESS;
    n->base.sends += !incoming;
    return ms_mpi_check(n, code, err);
}

static char *scratch_of(const mpi_comm *c, int member) {
    return c->scratch + c->reduce_segment * (size_t)member;
}

static ms_status post_round(mpi_comm *c, task *t, ms_error *err) {
    int me = c->base.rank, n = c->base.size;
    span own = t->with[me].out;
    for (int step = 1; step < n; step++) { /* each starts at its neighbour, so that no member gets everyone at once */
        int to = (me + step) % n, from = (me + n - step) % n;
        span landing = segment_of(t->reduces ? own : t->with[from].out, t, t->round);
        if (t->reduces)
            landing.data = scratch_of(c, from);
        MS_TRY(post(c, t, true, from, landing, err));
        MS_TRY(post(c, t, false, to, segment_of(t->with[to].in, t, t->round), err));
        if (t->gathers) {
            MS_TRY(post(c, t, true, from, segment_of(t->with[from].out, t, t->round - 1), err));
            MS_TRY(post(c, t, false, to, segment_of(own, t, t->round - 1), err));
        }
    }
    if (t->call.kind == MS_BROADCAST) {
        span done = segment_of(cut(t->call.out, 0, t->call.count, t->call.dtype), t, t->round - 1);
        for (int first = 2 * tree_position(c, t) + 1, child = first; child < first + 2 && child < n; child++)
            MS_TRY(post(c, t, false, tree_member(c, t, child), done, err));
    }
    return MS_OK;
}

static void finish_round(mpi_comm *c, const task *t) {
    int me = c->base.rank;
    span in = segment_of(t->with[me].in, t, t->round), out = segment_of(t->with[me].out, t, t->round);
    if (!in.data || !out.data)
        return;
    if (t->reduces) {
        for (int m = 0; m < c->base.size; m++)
            c->parts[m] = m == me ? in.data : scratch_of(c, m);
        ms_combine_parts(t->call.dtype, t->call.reduction, c->parts, c->base.size,
                         (int64_t)(in.bytes / ms_dtype_size(t->call.dtype)), out.data);
    } else if (in.data != out.data) {
        memcpy(out.data, in.data, in.bytes);
    }
}

/* A relay's scratch holds this member's input and then those of the next members. These are `count` of them. */
static span relayed(const mpi_comm *c, const task *t, int first, int count) {
    span s = {c->scratch, 0};
    for (int i = 0; i < first + count; i++) {
        size_t bytes = t->with[(c->base.rank + i) % c->base.size].out.bytes;
        if (i < first)
            s.data += bytes;
        else
            s.bytes += bytes;
    }
    return s;
}

static ms_status post_relay(mpi_comm *c, task *t, ms_error *err) {
    int me = c->base.rank, n = c->base.size, held = 1 << t->round, count = held < n - held ? held : n - held;
    if (t->round == 0 && t->with[me].in.data)
        memcpy(c->scratch, t->with[me].in.data, t->with[me].in.bytes);
    MS_TRY(post(c, t, true, (me + held) % n, relayed(c, t, held, count), err));
    return post(c, t, false, (me + n - held) % n, relayed(c, t, 0, count), err);
}

static void finish_relay(mpi_comm *c, const task *t) {
    const char *input = c->scratch;
    for (int i = 0; i < c->base.size; i++) {
        int m = (c->base.rank + i) % c->base.size;
        c->parts[m] = input;
        if (!t->reduces && t->with[m].out.data)
            memcpy(t->with[m].out.data, input, t->with[m].out.bytes);
        input += t->with[m].out.bytes;
    }
    if (t->reduces)
        ms_combine_parts(t->call.dtype, t->call.reduction, c->parts, c->base.size, t->call.count, t->call.out);
}

static ms_status test(mpi_comm *c, const task *t, transfer *x, int *done, ms_error *err) {
    MPI_Status status;
    int code = MPI_Test(&x->request, done, &status), kind, bytes = x->bytes;
    MPI_Error_class(code, &kind);
    if (code == MPI_SUCCESS && *done && x->incoming)
        MPI_Get_count(&status, MPI_BYTE, &bytes);
    if (kind != MPI_ERR_TRUNCATE && bytes == x->bytes)
        return ms_mpi_check(c->network, code, err);
    c->network->base.broken = true;
    return ms_fail(err, MS_ECOMM, "rank %d sent %s than rank %d expected in %s; members must agree on the sizes",
                   c->ranks[x->member], bytes < x->bytes ? "less" : "more", c->network->base.rank,
                   kind_names[t->call.kind]);
}

/* Does all that can be done without waiting. Sets *moved if any message went or came. */
static ms_status advance_task(mpi_comm *c, task *t, bool *moved, ms_error *err) {
    for (; t->round < t->rounds; t->round++) {
        if (t->posted == 0)
            MS_TRY(t->relays ? post_relay(c, t, err) : post_round(c, t, err));
        for (; t->completed < t->posted; t->completed++) {
            int done;
            MS_TRY(test(c, t, &t->transfers[t->completed], &done, err));
            if (!done)
                return MS_OK;
            *moved = true;
        }
        if (!t->relays)
            finish_round(c, t);
        else if (t->round == t->rounds - 1)
            finish_relay(c, t);
        t->posted = t->completed = 0;
    }
    return MS_OK;
}

static const task *first_in_line(const mpi_comm *c, const task *t) {
    const task *first = c->queue;
    while (ms_line_of(&first->call) != ms_line_of(&t->call))
        first = first->next;
    return first;
}

static ms_status advance(mpi_comm *c, bool *moved, ms_error *err) {
    for (task **link = &c->queue, *t; (t = *link);) {
        bool running = first_in_line(c, t) == t;
        if (running)
            MS_TRY(advance_task(c, t, moved, err));
        if (running && t->round == t->rounds) {
            *link = t->next;
            t->next = c->spare;
            c->spare = t;
        } else {
            link = &t->next;
        }
    }
    return MS_OK;
}

static void abandon(task *t) {
    for (int i = t->completed; i < t->posted; i++) {
        transfer *x = &t->transfers[i];
        if (x->request == MPI_REQUEST_NULL)
            continue;
        if (x->incoming)
            MPI_Cancel(&x->request);
        MPI_Request_free(&x->request);
    }
    t->posted = t->completed = 0;
}

/* The caller is about to free its buffers, so MPI must let go of them. */
static ms_status give_up(ms_mpi_network *n, ms_status status) {
    n->base.broken = true;
    for (mpi_comm *c = n->comms; c; c = c->next)
        for (task *t = c->queue; t; t = t->next)
            abandon(t);
    return status;
}

/* MPI does nothing in the background, and a peer may be waiting in any group, so all of them move together. */
static ms_status advance_all(ms_mpi_network *n, bool *moved, ms_error *err) {
    ms_status status = ms_network_check(&n->base, err);
    for (mpi_comm *c = n->comms; c && status == MS_OK; c = c->next)
        status = advance(c, moved, err);
    return status == MS_OK ? MS_OK : give_up(n, status);
}

static ms_status progress(ms_comm *comm, ms_error *err) {
    bool moved;
    return advance_all(((mpi_comm *)comm)->network, &moved, err);
}

static ms_status start(ms_comm *comm, const ms_collective *call, ms_ticket *ticket, ms_error *err) {
    mpi_comm *c = (mpi_comm *)comm;
    MS_TRY(ms_collective_check(comm, call, err));
    size_t each = sizeof(exchange) + TRANSFERS_PER_MEMBER * sizeof(transfer);
    task *t = c->spare ? c->spare : calloc(1, sizeof *t + each * (size_t)comm->size);
    if (!t)
        return ms_no_memory(err);
    c->spare = t->next;
    describe(c, call, t);
    *ticket = t->ticket = ++c->tickets;
    task **end = &c->queue;
    while (*end)
        end = &(*end)->next;
    *end = t;
    return progress(comm, err);
}

/* NULL once it is done. */
static const task *task_of(const mpi_comm *c, ms_ticket ticket) {
    const task *t = c->queue;
    while (t && t->ticket != ticket)
        t = t->next;
    return t;
}

static ms_status overdue(mpi_comm *c, const task *t, ms_error *err) {
    ms_network *n = &c->network->base;
    int awaited = c->ranks[t->transfers[t->completed].member];
    n->overdue = awaited + 1;
    ms_error_set(err, MS_ECOMM, MS_DEADLINE_FORMAT("rank %d in %s"), n->rank, *n->deadline, awaited,
                 kind_names[t->call.kind]);
    return give_up(c->network, MS_ECOMM);
}

static ms_status wait_for(ms_comm *comm, ms_ticket ticket, ms_error *err) {
    mpi_comm *c = (mpi_comm *)comm;
    double began = ms_now();
    for (ms_wait wait = {0}; task_of(c, ticket);) {
        bool moved = false;
        MS_TRY(advance_all(c->network, &moved, err));
        const task *t = task_of(c, ticket);
        if (moved)
            wait = (ms_wait){0};
        else if (t && ms_pause(&wait) > *c->network->base.deadline)
            return overdue(c, first_in_line(c, t), err);
    }
    c->network->base.waited += ms_now() - began;
    return MS_OK;
}

static ms_status run(ms_comm *comm, const ms_collective *call, ms_error *err) {
    ms_ticket ticket = 0;
    MS_TRY(start(comm, call, &ticket, err));
    return wait_for(comm, ticket, err);
}

static void free_tasks(task *t) {
    for (task *next; t; t = next) {
        next = t->next;
        free(t);
    }
}

static void release(ms_comm *comm) {
    mpi_comm *c = (mpi_comm *)comm;
    if (c->queue)
        give_up(c->network, MS_ECOMM);
    mpi_comm **link = &c->network->comms;
    while (*link != c)
        link = &(*link)->next;
    *link = c->next;
    free_tasks(c->queue);
    free_tasks(c->spare);
    free(c->scratch);
    free(c->parts);
    free(c);
}

ms_status ms_mpi_connect(ms_network *network, int ring_id, const int *ranks, int size, ms_comm **out, ms_error *err) {
    static const ms_comm_ops ops = {
        .run = run, .start = start, .wait = wait_for, .progress = progress, .free = release};
    ms_mpi_network *n = (ms_mpi_network *)network;
    if (size < 2)
        return ms_fail(err, MS_EINVAL, "a group of %d needs no network", size);
    mpi_comm *c = malloc(sizeof *c);
    if (!c)
        return ms_no_memory(err);
    size_t segment = (size_t)(REDUCE_SEGMENTS / (size - 1)) / MS_ALIGNMENT * MS_ALIGNMENT;
    segment = segment > SHORTEST_SEGMENT ? segment : SHORTEST_SEGMENT;
    *c = (mpi_comm){.base = {.ops = &ops, .size = size},
                    .network = n,
                    .next = n->comms,
                    .ring_id = ring_id,
                    .ranks = ranks,
                    .reduce_segment = segment,
                    .scratch = aligned_alloc(MS_ALIGNMENT, segment * (size_t)size),
                    .parts = calloc((size_t)size, sizeof(void *))};
    n->comms = c;
    if (!c->scratch || !c->parts) {
        release(&c->base);
        return ms_no_memory(err);
    }
    while (ranks[c->base.rank] != network->rank)
        c->base.rank++;
    *out = &c->base;
    return MS_OK;
}
