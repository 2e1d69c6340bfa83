/* Moves activations and their gradients between a pipeline's ranks. */
#include "vm/run/transfer.h"

ms_status ms_plan_transfers(ms_job *job, ms_error *err) {
    (void)job, (void)err;
    return MS_OK;
}

ms_status ms_begin_transfers(ms_job *job, const ms_run *run, ms_error *err) {
    (void)job, (void)run, (void)err;
    return MS_OK;
}

ms_status ms_await_boxes(ms_job *job, const ms_run *run, ms_error *err) {
    (void)job, (void)run, (void)err;
    return MS_OK;
}

ms_status ms_transfer(ms_job *job, const ms_run *run, ms_error *err) {
    const ms_action *a = &job->action;
    bool sends = a->kind == MS_SEND_FORWARD || a->kind == MS_SEND_BACKWARD;
    bool back = a->kind == MS_SEND_BACKWARD || a->kind == MS_RECV_BACKWARD;
    int other = sends == back ? a->stage - 1 : a->stage + 1;
    size_t bytes = job->lowered.box_bytes[ms_crossing(other < a->stage ? other : a->stage, back)];
    char *box = ms_job_slot(job, job->memory.boxes, sends ? a->outbox : a->inbox);
    const ms_collective call = {.kind = sends ? MS_SEND : MS_RECV,
                                .dtype = MS_I32,
                                .in = sends ? box : NULL,
                                .out = sends ? NULL : box,
                                .count = (int64_t)(bytes / sizeof(int32_t)),
                                .peer = job->lowered.pipeline->stage_rank[other]};
    ms_group *pp = NULL;
    MS_TRY(ms_find_group(job->ctx, MS_RING_PP, &pp, err));
    if (bytes && ms_comm_run(pp->device, &call, err) != MS_OK)
        return ms_wrap(err, "stage %d, %s the %s of microbatch %d", a->stage, sends ? "sending" : "waiting for",
                       back ? "gradients" : "activations", a->microbatch + 1);
    return ms_end_lap(job, run, sends ? MS_LAP_SEND : MS_LAP_RECV, err);
}

ms_status ms_end_transfers(ms_job *job, const ms_run *run, ms_error *err) {
    (void)job, (void)run, (void)err;
    return MS_OK;
}
