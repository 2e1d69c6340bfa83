/* Between a whole logical tensor and a rank's slice of it, on the tp axis and over the pipeline. */
#ifndef MS_SHARD_H
#define MS_SHARD_H

#include "vm/base/placement.h"
#include "vm/device/tensor.h"
#include "vm/ranks/context.h"

/* The shape of rank `rank`'s slice; *offset (may be NULL) is where it starts along the split dimension. */
ms_desc ms_shard_desc(const ms_desc *whole, ms_placement tp, int size, int rank, int64_t *offset);

/* A new host tensor with the shape of `whole` and the dtype of `slice`. Collective over tp if it is split. */
ms_status ms_shard_gather(ms_context *ctx, const ms_tensor *slice, const ms_desc *whole, ms_placement tp,
                          ms_tensor **out, ms_error *err);

/* Fills `slice`, on any device and in its own dtype, from the host tensor `whole`. */
ms_status ms_shard_fill(ms_context *ctx, ms_tensor *slice, const ms_tensor *whole, ms_placement tp, ms_error *err);

/* Whether this rank is among an entry's holders. */
bool ms_holds(ms_context *ctx, uint64_t holders);

/* Gives the pp ranks that are not `holders` the first holder's *whole, a host tensor like `desc`. Collective over pp.
 */
ms_status ms_shard_spread(ms_context *ctx, uint64_t holders, const ms_desc *desc, ms_tensor **whole, ms_error *err);

#endif
