/* A dense array on a device, counted by references. */
#ifndef MS_TENSOR_H
#define MS_TENSOR_H

#include "vm/device/device.h"

/* Whose the memory is. */
typedef enum ms_tenure {
    MS_OWNED,   /* the device's */
    MS_ADOPTED, /* another library's, for as long as the tensor lives */
    MS_LENT,    /* the host program's, which may change it or take it back; so copy what must last */
    MS_TAKEN_BACK
} ms_tenure;

typedef struct ms_tensor {
    ms_desc desc;
    ms_device *device;
    void *data;
    struct ms_tensor *base;       /* owns the memory of a view; else NULL */
    int references;               /* atomic */
    ms_tenure tenure;             /* of a tensor that is not a view */
    struct ms_tensor *mirror;     /* see ms_tensor_on_host */
    void (*dispose)(void *owner); /* frees memory that is not the device's own; may be NULL */
    void *owner;

    /* Of a loan that the host cannot read in place; else NULL. It brings a host copy up to date, or makes `mirror`. */
    ms_status (*update)(struct ms_tensor *t, ms_error *err);
} ms_tensor;

/* Each of these gives the caller one reference. */
ms_status ms_tensor_new(ms_device *device, const ms_desc *desc, ms_tensor **out, ms_error *err); /* uninitialised */
ms_status ms_tensor_view(ms_tensor *base, size_t byte_offset, const ms_desc *desc, ms_tensor **out, ms_error *err);
ms_status ms_tensor_clone(const ms_tensor *t, ms_device *device, ms_tensor **out, ms_error *err);
ms_status ms_tensor_wrap(ms_device *device, const ms_desc *desc, void *data, ms_tenure tenure, ms_tensor **out,
                         ms_error *err);
ms_tensor *ms_tensor_retain(ms_tensor *t);

void ms_tensor_release(ms_tensor *t); /* accepts NULL */

static inline ms_tenure ms_tenure_of(const ms_tensor *t) {
    return (t->base ? t->base : t)->tenure;
}

void ms_tensor_take_back(ms_tensor *t);                            /* does nothing unless it is lent */
ms_status ms_tensor_check_loan(const ms_tensor *t, ms_error *err); /* fails once it has been taken back */

/* `t` itself, or a copy on `host` that `t` keeps, with a loan's present values. For Lua's tensors, of which only a host
 * program's own can be on a GPU. */
ms_status ms_tensor_on_host(ms_tensor *t, ms_device *host, ms_tensor **out, ms_error *err);

/* Counts bytes against the device's limit, or refuses them. */
bool ms_ledger_charge(ms_ledger *ledger, size_t bytes);
void ms_ledger_refund(ms_ledger *ledger, size_t bytes);
void ms_ledger_hold_back(ms_ledger *ledger, size_t most); /* or half of what is free, until the next such call */

ms_status ms_check_cap(ms_device *device, size_t bytes, ms_error *err); /* whether that many more would fit */
void ms_device_release(ms_device *device);                              /* closes it, now or with its last tensor */

/* A new reference to `t` itself, or to a copy on its device. */
ms_status ms_tensor_cast(ms_tensor *t, ms_dtype dtype, ms_tensor **out, ms_error *err);
ms_status ms_cast_elements(ms_device *d, void *to, ms_dtype dtype, const void *from, const ms_desc *desc,
                           ms_error *err);

/* Copies the elements between tensors of equal size in bytes. Waits if it crosses between host and device. */
ms_status ms_tensor_copy(ms_tensor *to, const ms_tensor *from, ms_error *err);

#endif
