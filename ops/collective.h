/* What the collective ops share. */
#ifndef MS_COLLECTIVE_H
#define MS_COLLECTIVE_H

#include "ops/common.h"
#include "vm/ranks/context.h"

enum { MS_RING_ATTR }; /* the first attribute of each */
#define MS_RING_ID                                                                                                     \
    { .name = "ring_id", .type = MS_ATTR_INT }

ms_status ms_ring_of(ms_context *ctx, const ms_attr *attrs, ms_group **out, ms_error *err);

/* Runs `call` on the launch's ring, in the memory of its device, and then the op's `finish`. If the launch is a start,
 * both are left to its wait. */
ms_status ms_run_collective(const ms_launch *c, const ms_collective *call, ms_error *err);

#endif
