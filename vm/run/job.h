/* A program compiled for this rank, ready to run any number of times. It keeps nothing of the program it came from. */
#ifndef MS_JOB_H
#define MS_JOB_H

#include "vm/passes/memory.h"
#include "vm/ranks/context.h"
#include "vm/run/scope.h"

typedef struct ms_job ms_job;
typedef struct ms_hyper ms_hyper;                 /* optimizer.h */
typedef struct ms_update_result ms_update_result; /* likewise */

/* Lowers `p` (which is left unchanged) and maps its memory. Allocates no tensor and does not communicate. Errors start
 * with the line of the op at fault, where there is one. The context outlives the job. */
ms_status ms_job_new(ms_context *ctx, ms_program *p, const ms_request *request, ms_job **out, ms_error *err);
void ms_job_free(ms_job *job); /* accepts NULL */

const ms_lowered *ms_job_lowered(const ms_job *job); /* to list the per-rank program, or count its collectives */
const ms_memory_map *ms_job_memory(const ms_job *job);

/* Jobs that never run at the same time can share one of these, so that a new batch size costs no more memory. Zeroed,
 * it is empty. It grows when a run needs more. */
typedef struct ms_arena {
    ms_tensor *memory;
    char *staging; /* of its device, if that is a GPU: the feeds pass through it */
    size_t staging_bytes;
} ms_arena;

void ms_arena_free(ms_arena *arena);

/* Grows the arena for a job, as its run would, unless that and `variable_bytes` more do not fit. */
ms_status ms_job_reserve(const ms_job *job, ms_arena *arena, double variable_bytes, ms_error *err);

/* What a run spends time on, other than an op, which is known by its index. */
enum {
    MS_EVENT_START = -1,
    MS_EVENT_MEET = -2,
    MS_EVENT_FEED = -3,
    MS_EVENT_REDUCE = -4,
    MS_EVENT_SEND = -5,
    MS_EVENT_RECV = -6,
    MS_EVENT_UPDATE = -7,
    MS_EVENT_PROGRESS = -8,
    MS_EVENT_FETCH = -9
};

/* Something that ended at `time`, having begun when the event before it ended. */
typedef struct ms_profile_event {
    double time;
    int32_t what, microbatch;
} ms_profile_event;

size_t ms_job_most_events(const ms_job *job); /* in one run */

typedef struct ms_run {
    ms_scope *scope; /* persistable variables are read here, and created here when first written */
    ms_arena *arena;
    /* Host tensors of the variables' dtypes, in the request's order. Unread ones may be NULL. */
    ms_tensor *const *feeds;
    const bool *own_rows; /* per feed: it holds only this dp rank's rows, not the global batch. May be NULL */
    ms_tensor **fetched;  /* gets a new host tensor for each fetch; on failure, none */
    uint64_t step;        /* keys random streams */
    const char *origin;   /* the script's line, for other ranks' messages */

    /* NULL, or room for a profile, with its count. The run then waits for the device after each event. */
    ms_profile_event *events;
    size_t *n_events;

    /* Called between the last launch and the wait, where a device works beside the host. It may use neither the device
     * nor other ranks. May be NULL. */
    void (*meanwhile)(void *user);
    void *user;

    /* For a request with trainable parameters: an optimizer over the same ones, in the same order. */
    ms_optimizer *optimizer;
    const ms_hyper *hyper;
    ms_update_result *result;

    /* For a custom optimizer: a job without fetches that follows each update, with no handshake between the two. */
    ms_job *rule;
    const struct ms_run *rule_run;
} ms_run;

/* Shakes hands if the job communicates, runs, and waits for the device once. A fault (MS_EDATA) or an interrupt on any
 * rank leaves the parameters as they were and is returned on all of them. A logical job's first run also checks that
 * ranks were given equal feeds. */
ms_status ms_job_run(ms_job *job, const ms_run *run, ms_error *err);

#endif
