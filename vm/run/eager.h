/* Runs one op at once, on host tensors, through the same definition that programs use. */
#ifndef MS_EAGER_H
#define MS_EAGER_H

#include "vm/graph/program.h"
#include "vm/ranks/context.h"

/* `out` gets a new reference for each of the op's n_out outputs. `step` advances unseeded random streams, so pass a
 * count of such calls. A collective shakes hands first, and `source` says who is calling. Messages are as
 * ms_append_op's. */
ms_status ms_run_op(ms_context *ctx, const ms_op_def *def, ms_tensor *const *in, int n_in, const ms_attr *attrs,
                    uint64_t step, const ms_source *source, ms_tensor **out, int n_out, ms_error *err);

#endif
