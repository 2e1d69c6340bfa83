/* Gradient accumulators, their reduction over the ranks, and the fused update. */
#ifndef MS_OPTIMIZER_H
#define MS_OPTIMIZER_H

#include "vm/runtime/context.h"
#include "vm/runtime/scope.h"

typedef struct ms_optimizer ms_optimizer;

/* What may change from step to step. */
typedef struct ms_hyper {
    double lr, weight_decay;
    bool update; /* false: reduce and measure the gradients, and change nothing */
} ms_hyper;

typedef struct ms_update_result {
    double grad_norm;
    bool skipped;
    bool faulted; /* some rank's fault was raised, so the update was skipped */
} ms_update_result;

/* A training step calls these, in this order. */

/* Parameter i's accumulator: fp32, dense, with the shape of its slice. The step overwrites it with this rank's share of
 * the gradient; the shares are summed over dp and, for parameters that tp replicates, over tp too if `sum_over_tp`. */
float *ms_optimizer_gradient(ms_optimizer *o, int i);
const float *ms_optimizer_loss_scale(ms_optimizer *o); /* device memory */

ms_status ms_optimizer_begin(ms_optimizer *o, bool sum_over_tp, ms_error *err);

/* Parameter i's accumulator is final. Called once for each, in the same order on all ranks, roughly last to first. */
ms_status ms_optimizer_ready(ms_optimizer *o, int i, ms_error *err);
ms_status ms_optimizer_progress(ms_optimizer *o,
                                ms_error *err); /* between the launches that follow the first `ready` */

/* Queues the rest of the reduction, the update, and the download of its result. There is no update, on any rank, if
 * `fault` is raised on one, or if *scored (may be NULL; equal on all ranks) is 0. Both are device memory. */
ms_status ms_optimizer_update(ms_optimizer *o, const ms_hyper *hyper, const ms_fault *fault, const float *scored,
                              ms_error *err);
void ms_optimizer_result(ms_optimizer *o, ms_update_result *out); /* after the device's sync */

#endif
