/* Every rank's actions in a pipeline. schedule.c holds them and plays them against a clock: for the deadlock check, for
 * the order of the transfers, and for a plan. transfers.c adds the communication. */
#ifndef MS_SCHEDULE_H
#define MS_SCHEDULE_H

#include "vm/passes/pipeline.h"

/* An action in its rank's list, with those that it depends on. Each link is NULL if there is no such action. */
typedef struct ms_timed_action {
    ms_action action;
    int rank;
    struct ms_timed_action *source;    /* what it reads: a pass, or the recv that stands for one on another rank */
    struct ms_timed_action *reader;    /* the pass that reads a pass's result, or what a recv brings */
    struct ms_timed_action *partner;   /* a transfer's other end */
    struct ms_timed_action *departure; /* the send that has to empty a pass's outbox first */
    double duration;                   /* the caller of ms_play sets it. A transfer takes that of its send */
    double start, finish;
    bool played;
} ms_timed_action;

typedef struct ms_action_list {
    ms_timed_action **at;
    int count;

    /* While it is played. */
    int next;              /* the first that has not been */
    double clock;          /* when its last pass ends */
    double sent, received; /* when its last send and recv do */
} ms_action_list;

typedef struct ms_schedule {
    ms_pool pool; /* holds the rest; the owner frees it, also after a failure */
    int n_ranks, n_stages, microbatches;
    ms_action_list *lists;                   /* by rank */
    ms_timed_action **forwards, **backwards; /* by stage, then microbatch: the pass that makes what crosses a cut */
    uint64_t hash;                           /* of the passes */
} ms_schedule;

static inline bool ms_is_send(ms_action_kind kind) {
    return kind == MS_SEND_FORWARD || kind == MS_SEND_BACKWARD;
}

static inline bool ms_is_recv(ms_action_kind kind) {
    return kind == MS_RECV_FORWARD || kind == MS_RECV_BACKWARD;
}

ms_status ms_schedule_init(ms_schedule *s, int n_ranks, int n_stages, int microbatches, ms_error *err);

/* Appends a pass to a rank's list. The caller has checked that each happens once, and in a possible order. */
ms_status ms_add_pass(ms_schedule *s, int rank, ms_action_kind kind, int stage, int microbatch, ms_error *err);

/* Sets the actions' times. `starts` (by rank; NULL is 0) says when each rank begins. `latency` is what a result takes
 * to reach another rank as long as there are no transfers. Gives -1, or a rank in a circle of ranks that wait.
 *
 * No rank gets past a transfer until its other end has come to it, so what plays to the end cannot deadlock even where
 * a start blocks. The clocks do not stop for that, though: beside its passes, a rank has one send and one recv under
 * way. */
int ms_play(ms_schedule *s, const double *starts, double latency);

/* After a deadlock: the action that a rank's next one waits for. */
const ms_timed_action *ms_awaited(const ms_schedule *s, int rank);

/* Adds sends and recvs to passes that play to the end, and numbers the boxes and frames. Call it once.
 * `in_series` is for a transport on which an early recv would hold up the pass after it. */
ms_status ms_add_transfers(ms_schedule *s, bool forward_only, bool in_series, ms_error *err);

#endif
