/* The inside of a job: job.c prepares and ends a run, staging.c moves its inputs and results, executor.c makes its
 * launches, replay.c has a GPU replay those, and meeting.c checks that the other ranks are about to do the same. */
#ifndef MS_EXECUTOR_H
#define MS_EXECUTOR_H

#include "vm/graph/edit.h"
#include "vm/graph/routing.h"
#include "vm/passes/memory.h"
#include "vm/ranks/lockstep.h"
#include "vm/run/job.h"

typedef struct ms_range {
    int begin, end;
} ms_range;

/* The start of the arena: what changes from run to run, besides the feeds. No launch takes any of it by value. */
typedef struct ms_run_head {
    ms_fault fault;
    uint64_t step;
    float lr, weight_decay;
} ms_run_head;

struct ms_job {
    ms_context *ctx;
    ms_device *device;
    uint64_t mesh_epoch;
    ms_lowered lowered; /* its program's pool holds the arrays below */
    ms_memory_map memory;
    bool logical;
    bool proved; /* the fast paths that it may take */
    int n_fetches, n_trainable, n_segments;
    int *parts;                        /* by parameter: how many ops add to its gradient */
    ms_range before, *segments, after; /* of the ops */
    int64_t *unreached_bytes;          /* by parameter: of its gradient, if the loss does not depend on it; else -1 */
    ms_counts *counts;                 /* by tally, then by frame; NULL if no rows are exchanged */
    int n_frames;
    ms_arg *args; /* room for any one launch's */

    struct ms_staging *staging;     /* staging.c's own; NULL before the first run */
    const ms_attr **staged_attrs;   /* by op: its attributes with their tensors in staging memory, or NULL */
    struct ms_replays *replays;     /* replay.c's own; NULL if the job is never replayed */
    struct ms_transfers *transfers; /* transfer.c's own */

    int ring; /* logical: the ranks that run it together, if `together` */
    bool together;
    uint64_t feeds_checked; /* in which ms_script_number; 0 before the first run */
    uint64_t hash;
    ms_peer *peers; /* per-rank: those that this run communicates with */
    int n_peers;
    bool rehearsed;    /* per-rank: its sends and receives have been tried for a circle */
    char summary[160]; /* per-rank: its first collectives */

    /* During a run. */
    char *arena;
    ms_action action;    /* the current one */
    int *parts_done;     /* by parameter */
    bool *begun;         /* by segment: it has run for some microbatch */
    bool reducing;       /* some gradient has been handed to the optimizer */
    ms_started *started; /* by the id of a started collective's output */
    int in_flight;       /* calls started and not yet waited for */
    ms_comm *busy;       /* the communicator of one of them */
    ms_entry **entries;  /* by variable id */
    bool *created;       /* likewise */
};

static inline ms_run_head *ms_head_of(const ms_job *job) {
    return (ms_run_head *)(void *)job->arena; /* device memory */
}

char *ms_job_slot(const ms_job *job, ms_slots slots, int index);
void *ms_job_address(const ms_job *job, const ms_run *run, const ms_value *value);
bool ms_job_holds(const ms_job *job, const ms_entry *entry, const ms_value *value); /* the entry may be NULL */

/* The transport's start and wait. In between, the executor lets the call make progress after each launch. */
ms_status ms_job_start(ms_job *job, ms_comm *comm, const ms_collective *call, ms_started *out, ms_error *err);
ms_status ms_job_wait(ms_job *job, ms_started *started, ms_error *err);

/* In a profile: notes that `what`, an op or an MS_EVENT_ constant, has just ended. */
ms_status ms_record_event(const ms_job *job, const ms_run *run, int what, ms_error *err);

/* Queues every launch, the update and the small results' downloads. It changes nothing on the host that a later run
 * reads, so it can be captured. With `interruptible`, an interrupt that comes before the update stops that. */
ms_status ms_execute(ms_job *job, const ms_run *run, bool interruptible, ms_error *err);

void ms_prepare_meeting(ms_job *job, const ms_program *p, const ms_request *request);
ms_status ms_meet(ms_job *job, const ms_run *run, ms_ballot *ballot, ms_error *err); /* only `together` is it counted */
ms_status ms_confer(ms_job *job, ms_status mine, ms_ballot *ballot, ms_error *err);  /* likewise, later in a run */
ms_status ms_leave(ms_job *job, ms_status mine, ms_error *err); /* the outcome that all who met share */

/* Shared with eager calls. */
ms_arg ms_arg_of(const ms_value *value, void *data);
bool ms_needs_launch(const ms_launch *call);
ms_status ms_explain_fault(const ms_op *op, const ms_fault *fault, ms_error *err);

/* Mixes a collective into the hashes of the ranks that it involves. `peers` has an entry for each rank of the world,
 * whose `rank` is -1 until then. */
void ms_hash_collective(const ms_op *op, const ms_group *group, ms_peer *peers);
int ms_pack_peers(ms_peer *peers, int count); /* moves those entries to the front, and counts them */
ms_text ms_describe_collective(const ms_op *op);

#endif
