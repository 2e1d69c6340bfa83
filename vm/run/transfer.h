/* A pipeline's sends and receives. Only jobs with a pipeline come here. */
#ifndef MS_TRANSFER_H
#define MS_TRANSFER_H

#include "vm/run/executor.h"

ms_status ms_prepare_transfers(ms_job *job, ms_error *err); /* once: makes job->transfers, in the program's pool */

ms_status ms_begin_transfers(ms_job *job, ms_error *err);                  /* before a run's first action */
ms_status ms_await_boxes(ms_job *job, const ms_run *run, ms_error *err);   /* before an action that computes */
ms_status ms_transfer(ms_job *job, const ms_run *run, ms_error *err);      /* an action that sends or receives */
ms_status ms_end_transfers(ms_job *job, const ms_run *run, ms_error *err); /* after the last action */

#endif
