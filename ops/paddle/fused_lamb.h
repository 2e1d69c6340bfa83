#ifndef MS_FUSED_LAMB_H
#define MS_FUSED_LAMB_H

#include "vm/run/optimizer.h"

/* The optimizer that distributed_fused_lamb_init left in `scope` under `state`, borrowed until that op runs again. */
ms_status ms_find_fused_lamb(const ms_scope *scope, const char *state, ms_optimizer **out, ms_error *err);

/* The runs whose gradients it has summed since its last update, or -1 if `state` is no such optimizer. */
int64_t ms_fused_lamb_accumulated(const ms_scope *scope, const char *state);

#endif
