#include "vm/runtime/tensor.h"

#include <stdlib.h>

ms_status ms_tensor_new(ms_device *device, const ms_desc *desc, ms_tensor **out, ms_error *err) {
    MS_TRY(ms_desc_check(desc, err));
    ms_tensor *t = malloc(sizeof *t);
    if (!t)
        return ms_no_memory(err);
    *t = (ms_tensor){.desc = *desc, .device = device, .references = 1};
    ms_status status = device->ops->alloc(device, ms_desc_bytes(desc), &t->data, err);
    if (status != MS_OK) {
        free(t);
        return status;
    }
    *out = t;
    return MS_OK;
}

ms_status ms_tensor_view(ms_tensor *base, size_t byte_offset, const ms_desc *desc, ms_tensor **out, ms_error *err) {
    MS_TRY(ms_desc_check(desc, err));
    size_t size = ms_desc_bytes(&base->desc);
    if (byte_offset > size || ms_desc_bytes(desc) > size - byte_offset)
        return ms_fail(err, MS_ESHAPE, "%s at byte %zu does not lie inside %s", ms_desc_str(desc).text, byte_offset,
                       ms_desc_str(&base->desc).text);
    ms_tensor *t = malloc(sizeof *t);
    if (!t)
        return ms_no_memory(err);
    *t = (ms_tensor){*desc, base->device, (char *)base->data + byte_offset,
                     ms_tensor_retain(base->base ? base->base : base), 1};
    *out = t;
    return MS_OK;
}

ms_status ms_tensor_clone(const ms_tensor *t, ms_device *device, ms_tensor **out, ms_error *err) {
    ms_tensor *copy = NULL;
    MS_TRY(ms_tensor_new(device, &t->desc, &copy, err));
    if (ms_tensor_copy(copy, t, err) != MS_OK) {
        ms_tensor_release(copy);
        return err->code;
    }
    *out = copy;
    return MS_OK;
}

ms_tensor *ms_tensor_retain(ms_tensor *t) {
    t->references++;
    return t;
}

void ms_tensor_release(ms_tensor *t) {
    while (t && --t->references == 0) {
        ms_tensor *base = t->base;
        if (!base)
            t->device->ops->free(t->device, t->data);
        free(t);
        t = base;
    }
}

ms_status ms_tensor_copy(ms_tensor *to, const ms_tensor *from, ms_error *err) {
    size_t bytes = ms_desc_bytes(&from->desc);
    if (ms_desc_bytes(&to->desc) != bytes)
        return ms_fail(err, MS_ESHAPE, "cannot copy %s into %s", ms_desc_str(&from->desc).text,
                       ms_desc_str(&to->desc).text);
    if (to->device == from->device)
        return to->device->ops->copy(to->device, to->data, from->data, bytes, err);
    if (!to->device->is_host && !from->device->is_host)
        return ms_fail(err, MS_EDEVICE, "this tensor is on a device that an earlier ms.init chose");
    ms_device *d = from->device->is_host ? to->device : from->device;
    MS_TRY((from->device->is_host ? d->ops->upload : d->ops->download)(d, to->data, from->data, bytes, err));
    return d->ops->sync(d, err);
}
