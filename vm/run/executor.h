/* The inside of a job: job.c prepares and ends a run, executor.c replays its launches, and meeting.c checks that the
 * other ranks are about to do the same. */
#ifndef MS_EXECUTOR_H
#define MS_EXECUTOR_H

#include "vm/graph/edit.h"
#include "vm/passes/memory.h"
#include "vm/ranks/lockstep.h"
#include "vm/run/job.h"

typedef struct ms_range {
    int begin, end;
} ms_range;

struct ms_job {
    ms_context *ctx;
    ms_device *device;
    uint64_t mesh_epoch;
    ms_lowered lowered; /* its program's pool holds the arrays below */
    ms_memory_map memory;
    bool logical;
    int n_fetches, n_trainable, n_segments;
    int *parts;                        /* by parameter: how many ops add to its gradient */
    ms_range before, *segments, after; /* of the ops */
    int64_t *unreached_bytes;          /* by parameter: of its gradient, if the loss does not depend on it; else -1 */
    ms_arg *args;                      /* room for any one launch's */
    char *staging;                     /* from the device: the fault record, then a slot per fetch */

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

char *ms_job_slot(const ms_job *job, ms_slots slots, int index);
void *ms_job_address(const ms_job *job, const ms_run *run, const ms_value *value);

/* The transport's start and wait. In between, the executor lets the call make progress after each launch. */
ms_status ms_job_start(ms_job *job, ms_comm *comm, const ms_collective *call, ms_started *out, ms_error *err);
ms_status ms_job_wait(ms_job *job, ms_started *started, ms_error *err);

/* In a profile: notes that `what`, an op or an MS_EVENT_ constant, has just ended. */
ms_status ms_record_event(const ms_job *job, const ms_run *run, int what, ms_error *err);

/* Queues every launch. */
ms_status ms_execute(ms_job *job, const ms_run *run, ms_error *err);

void ms_plan_meeting(ms_job *job, const ms_program *p, const ms_request *request);
ms_status ms_meet(ms_job *job, const ms_run *run, ms_error *err);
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
