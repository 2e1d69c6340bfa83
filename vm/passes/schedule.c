/* Holds a pipeline's actions, and plays them. */
#include "vm/passes/schedule.h"

#include "vm/base/hash.h"

#include <math.h>

ms_status ms_schedule_init(ms_schedule *s, int n_ranks, int n_stages, int microbatches, ms_error *err) {
    *s = (ms_schedule){.n_ranks = n_ranks, .n_stages = n_stages, .microbatches = microbatches};
    s->lists = MS_NEW(&s->pool, ms_action_list, n_ranks);
    s->forwards = MS_NEW(&s->pool, ms_timed_action *, n_stages * microbatches);
    s->backwards = MS_NEW(&s->pool, ms_timed_action *, n_stages * microbatches);
    return s->lists && s->forwards && s->backwards ? MS_OK : ms_no_memory(err);
}

/* The pass of the same direction and microbatch on another stage, if that has been added. */
static ms_timed_action *counterpart(const ms_schedule *s, const ms_action *pass, int stage) {
    if (stage < 0 || stage >= s->n_stages)
        return NULL;
    return (pass->kind == MS_RUN_FORWARD ? s->forwards : s->backwards)[stage * s->microbatches + pass->microbatch];
}

static void join_neighbours(ms_schedule *s, ms_timed_action *pass) {
    const ms_action *a = &pass->action;
    int onward = a->kind == MS_RUN_FORWARD ? 1 : -1;
    (a->kind == MS_RUN_FORWARD ? s->forwards : s->backwards)[a->stage * s->microbatches + a->microbatch] = pass;
    pass->source = counterpart(s, a, a->stage - onward);
    pass->reader = counterpart(s, a, a->stage + onward);
    if (pass->source)
        pass->source->reader = pass;
    if (pass->reader)
        pass->reader->source = pass;
}

ms_status ms_add_pass(ms_schedule *s, int rank, ms_action_kind kind, int stage, int microbatch, ms_error *err) {
    ms_timed_action *pass = MS_NEW(&s->pool, ms_timed_action, 1);
    if (!pass || !MS_PUSH(&s->pool, s->lists[rank].at, s->lists[rank].count, pass))
        return ms_no_memory(err);
    pass->action = (ms_action){.kind = kind, .stage = stage, .microbatch = microbatch, .inbox = -1, .outbox = -1};
    pass->rank = rank;
    if (kind != MS_RUN_BACKWARD_WEIGHT)
        join_neighbours(s, pass);
    const int words[] = {rank, (int)kind, stage, microbatch};
    s->hash = ms_hash_bytes(s->hash, words, sizeof words);
    return MS_OK;
}

/* NULL once the rank has none left. */
static ms_timed_action *next_of(const ms_schedule *s, int rank) {
    const ms_action_list *list = &s->lists[rank];
    return list->next < list->count ? list->at[list->next] : NULL;
}

const ms_timed_action *ms_awaited(const ms_schedule *s, int rank) {
    const ms_timed_action *a = next_of(s, rank);
    if (a->source && !a->source->played)
        return a->source;
    if (a->partner && next_of(s, a->partner->rank) != a->partner)
        return a->partner;
    return NULL;
}

static void set_times(ms_schedule *s, ms_timed_action *a, double start, double duration) {
    a->start = start;
    a->finish = start + duration;
    a->played = true;
    s->lists[a->rank].next++;
}

static void play_pass(ms_schedule *s, ms_timed_action *pass, double latency) {
    ms_action_list *list = &s->lists[pass->rank];
    double start = list->clock;
    if (pass->source)
        start = fmax(start, pass->source->finish + (pass->source->rank == pass->rank ? 0 : latency));
    if (pass->departure)
        start = fmax(start, pass->departure->finish);
    set_times(s, pass, start, pass->duration);
    list->clock = pass->finish;
}

static void play_transfer(ms_schedule *s, ms_timed_action *send) {
    ms_action_list *from = &s->lists[send->rank], *to = &s->lists[send->partner->rank];
    double start = fmax(fmax(from->clock, from->sent), fmax(to->clock, to->received));
    set_times(s, send, start, send->duration);
    set_times(s, send->partner, start, send->duration);
    from->sent = to->received = send->finish;
}

/* Plays a rank's actions until it has to wait. False if there were none. A recv is played along with its send. */
static bool advance(ms_schedule *s, int rank, double latency) {
    int before = s->lists[rank].next;
    for (ms_timed_action *a; (a = next_of(s, rank)) && !ms_awaited(s, rank) && !ms_is_recv(a->action.kind);) {
        if (a->partner)
            play_transfer(s, a);
        else
            play_pass(s, a, latency);
    }
    return s->lists[rank].next > before;
}

/* Each rank with actions left waits for another, so enough steps from any of them end in a circle. */
static int find_circle(const ms_schedule *s) {
    int rank = 0;
    while (rank < s->n_ranks && !next_of(s, rank))
        rank++;
    if (rank == s->n_ranks)
        return -1;
    for (int step = 0; step < s->n_ranks; step++)
        rank = ms_awaited(s, rank)->rank;
    return rank;
}

int ms_play(ms_schedule *s, const double *starts, double latency) {
    for (int rank = 0; rank < s->n_ranks; rank++) {
        ms_action_list *list = &s->lists[rank];
        list->next = 0;
        list->clock = list->sent = list->received = starts ? starts[rank] : 0;
        for (int i = 0; i < list->count; i++)
            list->at[i]->played = false;
    }
    for (bool moved = true; moved;) {
        moved = false;
        for (int rank = 0; rank < s->n_ranks; rank++)
            moved |= advance(s, rank, latency);
    }
    return find_circle(s);
}
