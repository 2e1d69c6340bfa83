#include "vm/device/tensor.h"

#include "vm/device/kernels.h"

#include <stdlib.h>

bool ms_ledger_charge(ms_ledger *ledger, size_t bytes) {
    if (!ledger->limit)
        return true;
    if (bytes > ledger->limit - ledger->spare - __atomic_load_n(&ledger->used, __ATOMIC_RELAXED))
        return false;
    __atomic_add_fetch(&ledger->used, bytes, __ATOMIC_RELAXED);
    return true;
}

void ms_ledger_refund(ms_ledger *ledger, size_t bytes) {
    if (ledger->limit)
        __atomic_sub_fetch(&ledger->used, bytes, __ATOMIC_RELAXED);
}

void ms_ledger_hold_back(ms_ledger *ledger, size_t most) {
    size_t half = (ledger->limit - __atomic_load_n(&ledger->used, __ATOMIC_RELAXED)) / 2;
    ledger->spare = half < most ? half : most;
}

/* Whoever opened the device counts as one more tensor. */
void ms_device_release(ms_device *device) {
    if (__atomic_sub_fetch(&device->ledger.tensors, 1, __ATOMIC_ACQ_REL) < 0)
        device->ops->close(device);
}

/* Garbage goes before the limit is reached, because Lua cannot free tensors when it runs out of room itself. */
ms_status ms_check_cap(ms_device *device, size_t bytes, ms_error *err) {
    ms_ledger *ledger = &device->ledger;
    size_t limit = ledger->limit - ledger->spare;
    if (!limit || __atomic_load_n(&ledger->used, __ATOMIC_RELAXED) + bytes <= limit - limit / 8)
        return MS_OK;
    if (ledger->reclaim && bytes > 0)
        ledger->reclaim(ledger->user);
    size_t used = __atomic_load_n(&ledger->used, __ATOMIC_RELAXED);
    if (bytes <= limit - used)
        return MS_OK;
    return ms_fail(err, MS_ENOMEM,
                   "out of memory on the %s: asked for %s, with %s in use of the %s that the host allows",
                   device->is_host ? "cpu" : "GPU", ms_bytes_str((double)bytes).text, ms_bytes_str((double)used).text,
                   ms_bytes_str((double)ledger->limit).text);
}

static ms_status allocate(ms_device *device, size_t bytes, void **out, ms_error *err) {
    MS_TRY(ms_check_cap(device, bytes, err));
    MS_TRY(device->ops->alloc(device, bytes, out, err));
    ms_ledger_charge(&device->ledger, bytes);
    __atomic_add_fetch(&device->ledger.tensor_bytes, bytes, __ATOMIC_RELAXED);
    return MS_OK;
}

ms_status ms_tensor_wrap(ms_device *device, const ms_desc *desc, void *data, ms_tenure tenure, ms_tensor **out,
                         ms_error *err) {
    MS_TRY(ms_desc_check(desc, err));
    ms_tensor *t = malloc(sizeof *t);
    if (!t)
        return ms_no_memory(err);
    *t = (ms_tensor){.desc = *desc, .device = device, .data = data, .references = 1, .tenure = tenure};
    __atomic_add_fetch(&device->ledger.tensors, 1, __ATOMIC_RELAXED);
    *out = t;
    return MS_OK;
}

ms_status ms_tensor_new(ms_device *device, const ms_desc *desc, ms_tensor **out, ms_error *err) {
    ms_tensor *t = NULL;
    MS_TRY(ms_tensor_wrap(device, desc, NULL, MS_ADOPTED, &t, err));
    ms_status status = allocate(device, ms_desc_bytes(desc), &t->data, err);
    if (status != MS_OK) {
        ms_tensor_release(t);
        return status;
    }
    t->tenure = MS_OWNED;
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
    *t = (ms_tensor){.desc = *desc,
                     .device = base->device,
                     .data = (char *)base->data + byte_offset,
                     .base = ms_tensor_retain(base->base ? base->base : base),
                     .references = 1};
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
    __atomic_add_fetch(&t->references, 1, __ATOMIC_RELAXED);
    return t;
}

static void drop_memory(ms_tensor *t) {
    ms_tensor_release(t->mirror);
    if (t->dispose)
        t->dispose(t->owner);
    t->mirror = NULL;
    t->dispose = NULL;
}

void ms_tensor_release(ms_tensor *t) {
    if (!t || __atomic_sub_fetch(&t->references, 1, __ATOMIC_ACQ_REL) > 0)
        return;
    drop_memory(t);
    if (!t->base && t->tenure == MS_OWNED) {
        t->device->ops->free(t->device, t->data);
        ms_ledger_refund(&t->device->ledger, ms_desc_bytes(&t->desc));
        __atomic_sub_fetch(&t->device->ledger.tensor_bytes, ms_desc_bytes(&t->desc), __ATOMIC_RELAXED);
    }
    if (t->base)
        ms_tensor_release(t->base);
    else
        ms_device_release(t->device);
    free(t);
}

void ms_tensor_take_back(ms_tensor *t) {
    t = t->base ? t->base : t;
    if (t->tenure != MS_LENT)
        return;
    if (t->mirror)
        ms_tensor_take_back(t->mirror);
    drop_memory(t);
    t->tenure = MS_TAKEN_BACK;
}

ms_status ms_tensor_check_loan(const ms_tensor *t, ms_error *err) {
    if (ms_tenure_of(t) != MS_TAKEN_BACK)
        return MS_OK;
    return ms_fail(
        err, MS_EINVAL,
        "the host has taken back the buffer behind this %s; to keep a lent tensor, copy it with ms.tensor(x)",
        ms_desc_str(&t->desc).text);
}

static ms_status make_mirror(ms_tensor *t, ms_device *host, ms_error *err) {
    if (!t->base) {
        MS_TRY(t->update ? t->update(t, err) : ms_tensor_clone(t, host, &t->mirror, err));
        return t->mirror ? MS_OK : ms_fail(err, MS_EDEVICE, "a lent buffer has no copy on the host");
    }
    if (!t->base->mirror)
        MS_TRY(make_mirror(t->base, host, err));
    return ms_tensor_view(t->base->mirror, (size_t)((char *)t->data - (char *)t->base->data), &t->desc, &t->mirror,
                          err);
}

ms_status ms_tensor_on_host(ms_tensor *t, ms_device *host, ms_tensor **out, ms_error *err) {
    if (!t->device->is_host && !t->mirror)
        MS_TRY(make_mirror(t, host, err));
    *out = t = t->device->is_host ? t : t->mirror;
    t = t->base ? t->base : t;
    return t->update ? t->update(t, err) : MS_OK;
}

ms_status ms_cast_elements(ms_device *d, void *to, ms_dtype dtype, const void *from, const ms_desc *desc,
                           ms_error *err) {
    const ms_map_args args = {.fn = MS_FN_COPY,
                              .ndim = 1,
                              .dims = {ms_numel(desc)},
                              .out = {to, dtype, {1}},
                              .in = {{(void *)from, desc->dtype, {1}}}};
    return d->kernels->map(d, &args, err);
}

ms_status ms_tensor_cast(ms_tensor *t, ms_dtype dtype, ms_tensor **out, ms_error *err) {
    if (t->desc.dtype == dtype) {
        *out = ms_tensor_retain(t);
        return MS_OK;
    }
    ms_desc desc = t->desc;
    desc.dtype = dtype;
    ms_tensor *copy = NULL;
    MS_TRY(ms_tensor_new(t->device, &desc, &copy, err));
    if (ms_cast_elements(t->device, copy->data, dtype, t->data, &t->desc, err) != MS_OK) {
        ms_tensor_release(copy);
        return err->code;
    }
    *out = copy;
    return MS_OK;
}

ms_status ms_tensor_copy(ms_tensor *to, const ms_tensor *from, ms_error *err) {
    size_t bytes = ms_desc_bytes(&from->desc);
    if (ms_desc_bytes(&to->desc) != bytes)
        return ms_fail(err, MS_ESHAPE, "cannot copy %s into %s", ms_desc_str(&from->desc).text,
                       ms_desc_str(&to->desc).text);
    if (to->device == from->device)
        return to->device->ops->copy(to->device, to->data, from->data, bytes, err);
    if (!to->device->is_host && !from->device->is_host)
        return ms_fail(err, MS_EDEVICE, "this tensor is on the GPU of an earlier ms.init; create it again");
    ms_device *d = from->device->is_host ? to->device : from->device;
    MS_TRY((from->device->is_host ? d->ops->upload : d->ops->download)(d, to->data, from->data, bytes, err));
    return d->ops->sync(d, err);
}
