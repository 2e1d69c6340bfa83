/* Tensors to and from other libraries, by DLPack. */
#include "bindings/embed/interp.h"

#include <dlpack/dlpack.h>
#include <stdlib.h>

enum { DL_BOOL = 6 }; /* kDLBool, which the header has from version 0.8 on */

static const DLDataType types[] = {
    [MS_FLOAT32] = {kDLFloat, 32, 1}, [MS_FLOAT64] = {kDLFloat, 64, 1}, [MS_BFLOAT16] = {kDLBfloat, 16, 1},
    [MS_FLOAT16] = {kDLFloat, 16, 1}, [MS_INT64] = {kDLInt, 64, 1},     [MS_INT32] = {kDLInt, 32, 1},
    [MS_BOOL8] = {DL_BOOL, 8, 1}};

static ms_status read_array(const ms_device *device, const DLTensor *t, ms_array *out, ms_error *err) {
    int type = 0;
    while (type < MS_COUNT(types) && (types[type].code != t->dtype.code || types[type].bits != t->dtype.bits))
        type++;
    if (type == MS_COUNT(types) || t->dtype.lanes != 1)
        return ms_fail(err, MS_EDTYPE,
                       "a DLPack tensor has the type code %d, with %d bits and %d lanes; cast it to a float type, "
                       "int64, int32 or bool",
                       t->dtype.code, t->dtype.bits, t->dtype.lanes);
    DLDeviceType place = t->device.device_type;
    bool on_gpu = place == kDLCUDA || place == kDLCUDAManaged;
    if (!on_gpu && place != kDLCPU && place != kDLCUDAHost)
        return ms_fail(err, MS_EDEVICE, "a DLPack tensor is on device type %d; move it to the CPU or a CUDA GPU",
                       (int)place);
    if (place == kDLCUDA && !device->is_host && t->device.device_id != device->ordinal)
        return ms_fail(err, MS_EDEVICE, "a DLPack tensor is on GPU %d, but this rank uses GPU %d", t->device.device_id,
                       device->ordinal);
    *out = (ms_array){.data = t->data ? (char *)t->data + t->byte_offset : NULL,
                      .type = (ms_type)type,
                      .ndim = t->ndim,
                      .strides = t->strides,
                      .on_gpu = on_gpu};
    for (int d = 0; d < t->ndim && d < MS_ARRAY_DIMS; d++)
        out->shape[d] = t->shape[d];
    return MS_OK;
}

static void delete_theirs(void *owner) {
    DLManagedTensor *from = owner;
    if (from->deleter)
        from->deleter(from);
}

ms_status ms_from_dlpack(ms_interp *interp, DLManagedTensor *from, ms_tensor **out, ms_error *err) {
    ms_array array;
    MS_TRY(read_array(interp->ctx->device, &from->dl_tensor, &array, err));
    MS_TRY(ms_adopt_array(interp, &array, out, err));
    if ((*out)->tenure == MS_OWNED) {
        delete_theirs(from);
    } else {
        (*out)->dispose = delete_theirs;
        (*out)->owner = from;
    }
    return MS_OK;
}

typedef struct exported {
    DLManagedTensor managed; /* its context is a reference to the tensor */
    int64_t shape[MS_MAX_DIMS], strides[MS_MAX_DIMS];
} exported;

static void delete_ours(DLManagedTensor *managed) {
    ms_tensor_release(managed->manager_ctx);
    free(managed);
}

ms_status ms_to_dlpack(ms_interp *interp, ms_tensor *tensor, DLManagedTensor **out, ms_error *err) {
    MS_TRY(ms_interp_check_tensor(interp, tensor, err));
    ms_array array;
    MS_TRY(ms_view(tensor, &array, err));
    if (ms_tenure_of(tensor) == MS_LENT)
        MS_TRY(ms_copy_in(interp, &array, &tensor, err));
    else
        ms_tensor_retain(tensor);
    exported *e = malloc(sizeof *e);
    if (!e) {
        ms_tensor_release(tensor);
        return ms_no_memory(err);
    }
    memcpy(e->shape, array.shape, sizeof e->shape);
    ms_dense_strides(&tensor->desc, e->strides);
    e->managed =
        (DLManagedTensor){.dl_tensor = {.data = tensor->data,
                                        .device = {tensor->device->is_host ? kDLCPU : kDLCUDA, tensor->device->ordinal},
                                        .ndim = array.ndim,
                                        .dtype = types[array.type],
                                        .shape = e->shape,
                                        .strides = e->strides},
                          .manager_ctx = tensor,
                          .deleter = delete_ours};
    *out = &e->managed;
    return MS_OK;
}
