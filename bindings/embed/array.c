/* A host's arrays, to and from tensors. */
#include "bindings/embed/interp.h"

#include <inttypes.h>
#include <stdlib.h>

_Static_assert((int)MS_ARRAY_DIMS == (int)MS_MAX_DIMS, "an array can describe any tensor");

static const ms_dtype dtypes[] = {
    [MS_FLOAT32] = MS_F32, [MS_FLOAT64] = MS_F32, [MS_BFLOAT16] = MS_BF16, [MS_FLOAT16] = MS_F16,
    [MS_INT64] = MS_I64,   [MS_INT32] = MS_I32,   [MS_BOOL8] = MS_BOOL};

static size_t element_bytes(ms_type type) {
    return type == MS_FLOAT64 ? sizeof(double) : ms_dtype_size(dtypes[type]);
}

ms_array ms_array_of(const ms_desc *desc, void *data, bool on_gpu) {
    ms_array array = {.data = data, .ndim = desc->ndim, .on_gpu = on_gpu};
    while (dtypes[array.type] != desc->dtype)
        array.type++;
    memcpy(array.shape, desc->dims, (size_t)desc->ndim * sizeof *desc->dims);
    return array;
}

ms_status ms_desc_of(const ms_array *array, ms_desc *out, ms_error *err) {
    if ((unsigned)array->type >= MS_COUNT(dtypes))
        return ms_fail(err, MS_EDTYPE, "an array's type is %d, which is not an ms_type", (int)array->type);
    if (array->ndim < 0 || array->ndim > MS_ARRAY_DIMS)
        return ms_fail(err, MS_ESHAPE, "an array has 0 to %d dimensions, not %d", MS_ARRAY_DIMS, array->ndim);
    *out = (ms_desc){.dtype = dtypes[array->type], .ndim = array->ndim};
    memcpy(out->dims, array->shape, (size_t)array->ndim * sizeof *array->shape);
    return ms_desc_check(out, err);
}

/* A checked array. */
typedef struct layout {
    ms_desc desc;
    ms_type type;
    ms_device *device;
    char *data;
    int64_t strides[MS_MAX_DIMS]; /* in bytes */
    int64_t lowest, bytes;        /* the memory that it spans, from `data` */
    bool dense;
} layout;

static ms_status lay_out(const ms_interp *interp, const ms_array *array, layout *out, ms_error *err) {
    const ms_context *ctx = interp->ctx;
    *out = (layout){
        .type = array->type, .device = array->on_gpu ? ctx->device : ctx->host, .data = array->data, .dense = true};
    MS_TRY(ms_desc_of(array, &out->desc, err));
    if (array->on_gpu && ctx->device->is_host)
        return ms_fail(err, MS_EDEVICE,
                       "this array is on a GPU, but the interpreter has none; call ms.init { device = 'cuda' } first");
    if (ms_numel(&out->desc) == 0)
        return MS_OK;
    if (!array->data)
        return ms_fail(err, MS_EINVAL, "an array of shape %s has no data", ms_shape_str(&out->desc).text);
    int64_t dense[MS_MAX_DIMS], size = (int64_t)element_bytes(array->type);
    ms_dense_strides(&out->desc, dense);
    out->bytes = size;
    for (int d = 0; d < array->ndim; d++) {
        int64_t stride = array->strides && array->shape[d] > 1 ? array->strides[d] : dense[d], reach;
        if (__builtin_mul_overflow(stride, array->shape[d] - 1, &reach) || reach > MS_MAX_ELEMENTS ||
            reach < -MS_MAX_ELEMENTS)
            return ms_fail(err, MS_EINVAL, "an array's stride of %" PRId64 " is too large", stride);
        out->dense &= stride == dense[d];
        out->strides[d] = stride * size;
        out->lowest += reach < 0 ? reach * size : 0;
        out->bytes += (reach < 0 ? -reach : reach) * size;
    }
    return MS_OK;
}

/* Moves `count` elements, given the bytes from one to the next on each side. Either side may be unaligned. */
typedef void mover(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count);

#define MOVER(name, to_type, from_type)                                                                                \
    static void name(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count) {                  \
        for (int64_t i = 0; i < count; i++) {                                                                          \
            from_type value;                                                                                           \
            memcpy(&value, from + i * from_step, sizeof value);                                                        \
            memcpy(to + i * to_step, &(to_type){(to_type)value}, sizeof(to_type));                                     \
        }                                                                                                              \
    }
MOVER(move_1, uint8_t, uint8_t)
MOVER(move_2, uint16_t, uint16_t)
MOVER(move_4, uint32_t, uint32_t)
MOVER(move_8, uint64_t, uint64_t)
MOVER(narrow, float, double)
MOVER(widen, double, float)
MOVER(widen_integer, double, int64_t)

static mover *mover_for(ms_type type, ms_dtype dtype, bool outward) {
    size_t bytes = ms_dtype_size(dtype);
    if (type == MS_FLOAT64)
        return !outward ? narrow : dtype == MS_F32 ? widen : widen_integer;
    return bytes == 1 ? move_1 : bytes == 2 ? move_2 : bytes == 4 ? move_4 : move_8;
}

/* Between a host tensor and the array, whose first element is at `theirs` in host memory. */
static void move_elements(const layout *array, char *theirs, const ms_tensor *tensor, bool outward) {
    const ms_desc *desc = &array->desc;
    mover *move = mover_for(array->type, tensor->desc.dtype, outward);
    int outer = array->dense ? 0 : desc->ndim - 1;
    int64_t count = ms_span(desc, outer, desc->ndim), size = (int64_t)ms_dtype_size(tensor->desc.dtype);
    int64_t step = array->dense ? (int64_t)element_bytes(array->type) : array->strides[outer];
    int64_t index[MS_MAX_DIMS] = {0};
    for (int64_t row = 0, rows = ms_span(desc, 0, outer); row < rows; row++) {
        char *ours = (char *)tensor->data + row * count * size;
        if (outward)
            move(theirs, step, ours, size, count);
        else
            move(ours, size, theirs, step, count);
        int d = outer - 1;
        for (; d >= 0 && ++index[d] == desc->dims[d]; index[d--] = 0)
            theirs -= (desc->dims[d] - 1) * array->strides[d];
        theirs += d >= 0 ? array->strides[d] : 0;
    }
}

/* A GPU has no kernel for float64, so all that such an array spans passes through the host. */
static ms_status transfer(ms_device *host, const layout *array, const ms_tensor *tensor, bool outward, ms_error *err) {
    if (array->bytes == 0)
        return MS_OK;
    if (array->device->is_host) {
        move_elements(array, array->data, tensor, outward);
        return MS_OK;
    }
    ms_tensor span = {
        .desc = MS_DESC(MS_BOOL, array->bytes), .device = array->device, .data = array->data + array->lowest};
    ms_tensor *copy = NULL;
    MS_TRY(outward && array->dense ? ms_tensor_new(host, &span.desc, &copy, err)
                                   : ms_tensor_clone(&span, host, &copy, err));
    move_elements(array, (char *)copy->data - array->lowest, tensor, outward);
    ms_status status = outward ? ms_tensor_copy(&span, copy, err) : MS_OK;
    ms_tensor_release(copy);
    return status;
}

static ms_status convert(ms_interp *interp, const layout *array, ms_tensor **out, ms_error *err) {
    ms_tensor *tensor = NULL;
    ms_visit visit;
    ms_interp_enter(interp, &visit);
    ms_status status = ms_tensor_new(interp->ctx->host, &array->desc, &tensor, err);
    if (status == MS_OK)
        status = transfer(tensor->device, array, tensor, false, err);
    ms_interp_leave(interp, &visit);
    if (status == MS_OK)
        *out = tensor;
    else
        ms_tensor_release(tensor);
    return status;
}

ms_status ms_copy_in(ms_interp *interp, const ms_array *array, ms_tensor **out, ms_error *err) {
    layout checked;
    MS_TRY(lay_out(interp, array, &checked, err));
    return convert(interp, &checked, out, err);
}

static bool is_shareable(const layout *a) {
    return a->dense && a->bytes > 0 && a->type != MS_FLOAT64 && (uintptr_t)a->data % element_bytes(a->type) == 0;
}

ms_status ms_adopt_array(ms_interp *interp, const ms_array *array, ms_tensor **out, ms_error *err) {
    layout a;
    MS_TRY(lay_out(interp, array, &a, err));
    return is_shareable(&a) ? ms_tensor_wrap(a.device, &a.desc, a.data, MS_ADOPTED, out, err)
                            : convert(interp, &a, out, err);
}

/* The owner of a lent tensor that is converted, or is on a GPU. */
typedef struct loan {
    layout array;
    ms_tensor *copy; /* on the host; NULL if the tensor is the array itself */
    uint64_t turn;   /* in which the copy was filled */
} loan;

static void end_loan(void *owner) {
    ms_tensor_release(((loan *)owner)->copy);
    free(owner);
}

static ms_status make_loan(ms_interp *interp, const layout *array, bool converts, ms_tensor **out, ms_error *err);

/* Once in each turn, so that a script means the same for every layout of the host's. */
static ms_status update_loan(ms_tensor *t, ms_error *err) {
    loan *l = t->owner;
    ms_interp *interp = t->device->ledger.user;
    if (!interp)
        return ms_fail(err, MS_EINVAL, "this loan ended when its interpreter was closed");
    if (!l->copy)
        return make_loan(interp, &l->array, true, &t->mirror, err);
    if (interp->host && l->turn == interp->turn)
        return MS_OK;
    ms_thread_env host;
    ms_thread_env_reset(&host);
    ms_status status = transfer(t->device, &l->array, l->copy, false, err);
    ms_thread_env_restore(&host);
    if (status == MS_OK)
        l->turn = interp->turn;
    return status;
}

static ms_status make_loan(ms_interp *interp, const layout *array, bool converts, ms_tensor **out, ms_error *err) {
    loan *l = malloc(sizeof *l);
    if (!l)
        return ms_no_memory(err);
    *l = (loan){.array = *array};
    ms_status status = converts ? ms_tensor_new(interp->ctx->host, &array->desc, &l->copy, err) : MS_OK;
    if (status == MS_OK)
        status = ms_tensor_wrap(l->copy ? l->copy->device : array->device, &array->desc,
                                l->copy ? l->copy->data : array->data, MS_LENT, out, err);
    if (status != MS_OK) {
        end_loan(l);
        return status;
    }
    (*out)->owner = l;
    (*out)->dispose = end_loan;
    (*out)->update = update_loan;
    return MS_OK;
}

ms_status ms_lend(ms_interp *interp, const ms_array *array, ms_tensor **out, ms_error *err) {
    layout a;
    MS_TRY(lay_out(interp, array, &a, err));
    if (is_shareable(&a) && a.device->is_host)
        return ms_tensor_wrap(a.device, &a.desc, a.data, MS_LENT, out, err);
    ms_visit visit; /* making room may run finalizers */
    ms_interp_enter(interp, &visit);
    ms_status status = make_loan(interp, &a, !is_shareable(&a), out, err);
    ms_interp_leave(interp, &visit);
    return status;
}

void ms_take_back(ms_tensor *lent) {
    if (lent)
        ms_tensor_take_back(lent);
    ms_tensor_release(lent);
}

ms_status ms_interp_check_tensor(const ms_interp *interp, const ms_tensor *tensor, ms_error *err) {
    if (!tensor)
        return ms_fail(err, MS_EINVAL, "the host gave NULL for a tensor");
    if (tensor->device->ledger.user != interp)
        return ms_fail(err, MS_EINVAL, "this %s belongs to another interpreter; copy it with ms_view and ms_copy_in",
                       ms_desc_str(&tensor->desc).text);
    return ms_tensor_check_loan(tensor, err);
}

static ms_status copy_out(ms_interp *interp, ms_tensor *tensor, const ms_array *to, ms_error *err) {
    ms_device *host = interp->ctx->host;
    layout array;
    MS_TRY(ms_interp_check_tensor(interp, tensor, err));
    MS_TRY(lay_out(interp, to, &array, err));
    if (!ms_same_shape(&tensor->desc, &array.desc))
        return ms_fail(err, MS_ESHAPE, "the tensor is %s, but the array to copy it to is %s",
                       ms_shape_str(&tensor->desc).text, ms_shape_str(&array.desc).text);
    MS_TRY(ms_tensor_on_host(tensor, host, &tensor, err));
    bool keeps_digits = array.type == MS_FLOAT64 && !ms_is_float(tensor->desc.dtype);
    ms_tensor *cast = NULL;
    MS_TRY(ms_tensor_cast(tensor, keeps_digits ? MS_I64 : array.desc.dtype, &cast, err));
    ms_status status = transfer(host, &array, cast, true, err);
    ms_tensor_release(cast);
    return status;
}

ms_status ms_copy_out(ms_interp *interp, ms_tensor *tensor, const ms_array *to, ms_error *err) {
    ms_visit visit;
    ms_interp_enter(interp, &visit);
    ms_status status = copy_out(interp, tensor, to, err);
    ms_interp_leave(interp, &visit);
    return status;
}

ms_status ms_view(ms_tensor *tensor, ms_array *out, ms_error *err) {
    ms_interp *interp = tensor->device->ledger.user;
    MS_TRY(ms_tensor_check_loan(tensor, err));
    if (interp && ms_tenure_of(tensor) == MS_LENT) /* a registered function may just have changed the buffer */
        interp->turn++;
    if (tensor->device->is_host)
        MS_TRY(ms_tensor_on_host(tensor, tensor->device, &tensor, err));
    *out = ms_array_of(&tensor->desc, tensor->data, !tensor->device->is_host);
    return MS_OK;
}

ms_tensor *ms_retain(ms_tensor *tensor) {
    return ms_tensor_retain(tensor);
}

void ms_release(ms_tensor *tensor) {
    ms_tensor_release(tensor);
}
