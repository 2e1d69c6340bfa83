/* A dense array on a device, counted by references. */
#ifndef MS_TENSOR_H
#define MS_TENSOR_H

#include "vm/runtime/device.h"

typedef struct ms_tensor {
    ms_desc desc;
    ms_device *device;
    void *data;
    struct ms_tensor *base; /* owns the memory of a view; else NULL */
    int references;
} ms_tensor;

/* Each of these gives the caller one reference. */
ms_status ms_tensor_new(ms_device *device, const ms_desc *desc, ms_tensor **out, ms_error *err); /* uninitialised */
ms_status ms_tensor_view(ms_tensor *base, size_t byte_offset, const ms_desc *desc, ms_tensor **out, ms_error *err);
ms_status ms_tensor_clone(const ms_tensor *t, ms_device *device, ms_tensor **out, ms_error *err);
ms_tensor *ms_tensor_retain(ms_tensor *t);

void ms_tensor_release(ms_tensor *t); /* accepts NULL */

/* Copies the elements between tensors of equal size in bytes. Waits if it crosses between host and device. */
ms_status ms_tensor_copy(ms_tensor *to, const ms_tensor *from, ms_error *err);

#endif
