/* Moves activations and their gradients between a pipeline's ranks. An action starts each transfer, and the next pass
 * that uses its box waits for it. */
#include "vm/run/transfer.h"

#include "vm/passes/schedule.h"

typedef struct box {
    ms_started started;
    const char *doing; /* for a message, with the next two */
    int stage, microbatch;
    int event;
} box;

typedef struct ms_transfers {
    ms_comm *comm;
    box *boxes;
    int n_boxes;
} ms_transfers;

ms_status ms_prepare_transfers(ms_job *job, ms_error *err) {
    const ms_pipeline *pipeline = job->lowered.pipeline;
    ms_pool *pool = &job->lowered.program->pool;
    ms_transfers *t = job->transfers = MS_NEW(pool, ms_transfers, 1);
    if (!t)
        return ms_no_memory(err);
    t->n_boxes = ms_box_count(pipeline);
    t->boxes = MS_NEW(pool, box, t->n_boxes);
    return t->boxes ? MS_OK : ms_no_memory(err);
}

ms_status ms_begin_transfers(ms_job *job, ms_error *err) {
    ms_transfers *t = job->transfers;
    ms_group *pp = NULL;
    MS_TRY(ms_find_group(job->ctx, MS_RING_PP, &pp, err));
    t->comm = pp->device;
    for (int i = 0; i < t->n_boxes; i++) /* a run that failed may have left some */
        t->boxes[i] = (box){0};
    return MS_OK;
}

static ms_status blame(const box *b, ms_error *err) {
    return ms_wrap(err, "stage %d, %s of microbatch %d", b->stage, b->doing, b->microbatch + 1);
}

ms_status ms_transfer(ms_job *job, const ms_run *run, ms_error *err) {
    static const char *const doing[] = {[MS_SEND_FORWARD] = "sending the activations",
                                        [MS_RECV_FORWARD] = "waiting for the activations",
                                        [MS_SEND_BACKWARD] = "sending the gradients",
                                        [MS_RECV_BACKWARD] = "waiting for the gradients"};
    const ms_action *a = &job->action;
    bool sends = ms_is_send(a->kind);
    bool back = a->kind == MS_SEND_BACKWARD || a->kind == MS_RECV_BACKWARD;
    int other = sends == back ? a->stage - 1 : a->stage + 1, index = sends ? a->outbox : a->inbox;
    size_t bytes = job->lowered.box_bytes[ms_crossing(other < a->stage ? other : a->stage, back)];
    if (bytes == 0)
        return MS_OK;
    char *data = ms_job_slot(job, job->memory.boxes, index);
    const ms_collective call = {.kind = sends ? MS_SEND : MS_RECV,
                                .dtype = MS_I32,
                                .in = sends ? data : NULL,
                                .out = sends ? NULL : data,
                                .count = (int64_t)(bytes / sizeof(int32_t)),
                                .peer = job->lowered.pipeline->stage_rank[other]};
    box *b = &job->transfers->boxes[index];
    *b = (box){.doing = doing[a->kind],
               .stage = a->stage,
               .microbatch = a->microbatch,
               .event = sends ? MS_EVENT_SEND : MS_EVENT_RECV};
    if (ms_job_start(job, job->transfers->comm, &call, &b->started, err) != MS_OK)
        return blame(b, err);
    return b->started.ticket ? MS_OK : ms_record_event(job, run, b->event, err); /* a profile gets one event for each */
}

static ms_status await(ms_job *job, const ms_run *run, int index, ms_error *err) {
    box *b = index >= 0 ? &job->transfers->boxes[index] : NULL;
    if (!b || !b->started.ticket)
        return MS_OK;
    if (ms_job_wait(job, &b->started, err) != MS_OK)
        return blame(b, err);
    return ms_record_event(job, run, b->event, err);
}

ms_status ms_await_boxes(ms_job *job, const ms_run *run, ms_error *err) {
    MS_TRY(await(job, run, job->action.inbox, err));
    return await(job, run, job->action.outbox, err);
}

ms_status ms_end_transfers(ms_job *job, const ms_run *run, ms_error *err) {
    for (int i = 0; i < job->transfers->n_boxes; i++)
        MS_TRY(await(job, run, i, err));
    return MS_OK;
}
