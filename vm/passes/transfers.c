/* Adds the transfers to a schedule, and gives each pass its boxes and its frame.
 *
 * All the actions of a pipeline get one order, and each rank keeps its own in that order, so they cannot deadlock.
 * Passes are in the order in which they end, and a transfer follows its source. A send thus starts as soon as its box
 * is full, and its recv before the pass that the receiver is in at that moment. */
#include "vm/passes/schedule.h"

#include <stdlib.h>

enum { OUTBOXES = 2 }; /* take turns, so that a pass can fill one while the other is sent */

/* In forward passes. If transfers were free, neighbours would end their passes together, and a recv would start only
 * after the pass that could have hidden it. */
static const double LATENCY = 1.0 / 16;

static bool sends(const ms_timed_action *pass) {
    return pass->reader && pass->reader->rank != pass->rank;
}

/* ---- The order ---- */

static int by_finish(const void *left, const void *right) {
    const ms_timed_action *a = *(ms_timed_action *const *)left, *b = *(ms_timed_action *const *)right;
    if (a->finish != b->finish)
        return a->finish < b->finish ? -1 : 1;
    return a->rank - b->rank;
}

/* Empties the ranks' lists into one, in the order in which the passes end. NULL when out of memory. */
static ms_timed_action **take_passes(ms_schedule *s, double latency, int *count) {
    for (int rank = 0; rank < s->n_ranks; rank++) {
        const ms_action_list *list = &s->lists[rank];
        for (int i = 0; i < list->count; i++)
            list->at[i]->duration = list->at[i]->action.kind == MS_RUN_BACKWARD ? 2 : 1;
        *count += list->count;
    }
    ms_play(s, NULL, latency);
    ms_timed_action **passes = MS_NEW(&s->pool, ms_timed_action *, *count);
    if (!passes)
        return NULL;
    for (int rank = 0, taken = 0; rank < s->n_ranks; rank++) {
        for (int i = 0; i < s->lists[rank].count; i++)
            passes[taken++] = s->lists[rank].at[i];
        s->lists[rank] = (ms_action_list){0};
    }
    qsort((void *)passes, (size_t)*count, sizeof(ms_timed_action *), by_finish);
    return passes;
}

static ms_status append(ms_schedule *s, ms_timed_action *a, ms_error *err) {
    ms_action_list *list = &s->lists[a->rank];
    return MS_PUSH(&s->pool, list->at, list->count, a) ? MS_OK : ms_no_memory(err);
}

static ms_status append_transfer(ms_schedule *s, ms_timed_action *source, ms_error *err) {
    ms_timed_action *reader = source->reader, *send = MS_NEW(&s->pool, ms_timed_action, 2);
    if (!send)
        return ms_no_memory(err);
    ms_timed_action *recv = send + 1;
    bool forward = source->action.kind == MS_RUN_FORWARD;
    *send = (ms_timed_action){.action = source->action, .rank = source->rank, .source = source, .partner = recv};
    *recv = (ms_timed_action){.action = reader->action, .rank = reader->rank, .reader = reader, .partner = send};
    send->action.kind = forward ? MS_SEND_FORWARD : MS_SEND_BACKWARD;
    recv->action.kind = forward ? MS_RECV_FORWARD : MS_RECV_BACKWARD;
    reader->source = recv;
    MS_TRY(append(s, send, err));
    return append(s, recv, err);
}

static int cut_after(const ms_timed_action *pass) {
    return pass->action.kind == MS_RUN_FORWARD ? pass->action.stage : pass->action.stage - 1;
}

/* Passes that end together, then their transfers. Even cuts go first, so that those pair off rather than ripple down
 * the pipeline. */
static ms_status append_moment(ms_schedule *s, ms_timed_action *const *passes, int count, ms_error *err) {
    for (int i = 0; i < count; i++)
        MS_TRY(append(s, passes[i], err));
    for (int parity = 0; parity < 2; parity++)
        for (int i = 0; i < count; i++)
            if (sends(passes[i]) && cut_after(passes[i]) % 2 == parity)
                MS_TRY(append_transfer(s, passes[i], err));
    return MS_OK;
}

/* ---- Boxes and frames ---- */

/* Small numbers that are used again as soon as they are given back. */
typedef struct slots {
    int *free;
    int n_free, n_made;
} slots;

static int take(slots *s) {
    return s->n_free ? s->free[--s->n_free] : s->n_made++;
}

static void give_back(slots *s, int slot) {
    s->free[s->n_free++] = slot;
}

/* A box that has been sent stays an outbox, so a recv never has to wait for a send. */
static void assign_boxes(const ms_action_list *list, slots *boxes) {
    ms_timed_action *sent[OUTBOXES] = {NULL};
    for (int i = 0, turn = 0; i < list->count; i++) {
        ms_timed_action *a = list->at[i];
        if (ms_is_send(a->action.kind)) {
            a->action.outbox = a->source->action.outbox;
            sent[turn] = a;
            turn = (turn + 1) % OUTBOXES;
            continue;
        }
        if (ms_is_recv(a->action.kind)) {
            a->action.inbox = a->reader->action.inbox = take(boxes);
            continue;
        }
        if (sends(a)) {
            a->departure = sent[turn];
            a->action.outbox = a->departure ? a->departure->action.outbox : take(boxes);
        } else if (a->reader) {
            a->action.outbox = a->reader->action.inbox = take(boxes);
        }
        if (a->source)
            give_back(boxes, a->action.inbox);
    }
}

/* `frames` is by stage. */
static void assign_frames(const ms_schedule *s, const ms_action_list *list, slots *frames, bool forward_only) {
    for (int i = 0; i < list->count; i++) {
        ms_action *a = &list->at[i]->action;
        if (list->at[i]->partner)
            continue;
        if (a->kind == MS_RUN_FORWARD)
            a->frame = take(&frames[a->stage]);
        else
            a->frame = s->forwards[a->stage * s->microbatches + a->microbatch]->action.frame;
        if (forward_only || a->kind == MS_RUN_BACKWARD || a->kind == MS_RUN_BACKWARD_WEIGHT)
            give_back(&frames[a->stage], a->frame);
    }
}

static ms_status assign_memory(ms_schedule *s, bool forward_only, ms_error *err) {
    slots *frames = MS_NEW(&s->pool, slots, s->n_stages);
    if (!frames)
        return ms_no_memory(err);
    for (int stage = 0; stage < s->n_stages; stage++) {
        frames[stage].free = MS_NEW(&s->pool, int, s->microbatches);
        if (!frames[stage].free)
            return ms_no_memory(err);
    }
    for (int rank = 0; rank < s->n_ranks; rank++) {
        slots boxes = {.free = MS_NEW(&s->pool, int, s->lists[rank].count)};
        if (!boxes.free)
            return ms_no_memory(err);
        assign_boxes(&s->lists[rank], &boxes);
        assign_frames(s, &s->lists[rank], frames, forward_only);
    }
    return MS_OK;
}

ms_status ms_add_transfers(ms_schedule *s, bool forward_only, bool in_series, ms_error *err) {
    int count = 0;
    s->hash += in_series; /* ranks must agree on the order */
    ms_timed_action **passes = take_passes(s, in_series ? 0 : LATENCY, &count);
    if (!passes)
        return ms_no_memory(err);
    for (int begin = 0, end = 0; begin < count; begin = end) {
        while (end < count && passes[end]->finish == passes[begin]->finish)
            end++;
        MS_TRY(append_moment(s, passes + begin, end - begin, err));
    }
    MS_TRY(assign_memory(s, forward_only, err));
    int stuck = ms_play(s, NULL, 0);
    if (stuck >= 0)
        return ms_fail(err, MS_EINVAL, "the schedule's transfers deadlock: rank %d waits for rank %d", stuck,
                       ms_awaited(s, stuck)->rank);
    return MS_OK;
}
