/* Has a GPU replay a job's steady runs as graphs. */
#ifndef MS_RUN_REPLAY_H
#define MS_RUN_REPLAY_H

#include "vm/run/executor.h"

ms_status ms_prepare_replays(ms_job *job, ms_error *err);
void ms_free_replays(ms_job *job);

/* Before the handshake, once the arena and the entries are in place: what this rank could do in this run. */
ms_status ms_vote_on_replay(ms_job *job, const ms_run *run, ms_ballot *out, ms_error *err);

/* ms_execute, or a graph of it, as the counted ballot has it. The ranks that met capture and replay together. */
ms_status ms_execute_or_replay(ms_job *job, const ms_run *run, ms_ballot ballot, bool interruptible, ms_error *err);

#endif
