/* What one rank holds of a logical tensor, wherever that lies: what checkpoints read and write. */
#ifndef MS_HOLDING_H
#define MS_HOLDING_H

#include "vm/base/region.h"
#include "vm/ranks/context.h"
#include "vm/run/scope.h"

typedef struct ms_holding {
    ms_desc whole;
    ms_region region;
    ms_device *device;
    void *data;       /* the region's elements; borrowed until the next step */
    int copy, copies; /* which of its copies over dp this is */
    bool leads;       /* it is the first of its copies over tp and pp */
} ms_holding;

/* The region is empty on a pipeline rank that does not hold the entry. */
ms_status ms_entry_holding(ms_context *ctx, const ms_entry *entry, ms_holding *out, ms_error *err);

/* Sets a part's elements from host memory in any dtype, or to zero if `data` is NULL. Waits for the device. */
ms_status ms_holding_fill(ms_context *ctx, const ms_holding *part, const void *data, ms_dtype dtype, ms_error *err);

#endif
