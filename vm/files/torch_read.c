/* Copies a strided view out of a storage, reading little besides its own elements. */
#include "vm/files/torch_private.h"

#include <stdlib.h>
#include <string.h>

enum { BUFFER_BYTES = 1 << 18 };

/* Steps are in bytes. */
typedef struct axis {
    int64_t size, from_step, to_step;
} axis;

typedef struct copy {
    ms_torch *file;
    int storage, count;
    axis axes[MS_MAX_DIMS + 1]; /* in the file's order, innermost first */
    int64_t element;
    char *buffer;
} copy;

static bool is_empty(const ms_torch_view *view) {
    for (int d = 0; d < view->ndim; d++)
        if (view->dims[d] == 0)
            return true;
    return false;
}

ms_status ms_torch_check_view(const ms_torch *file, const ms_torch_view *view, int64_t element_bytes, ms_error *err) {
    ms_desc shape = {.ndim = view->ndim};
    memcpy(shape.dims, view->dims, sizeof shape.dims);
    MS_TRY(ms_desc_check(&shape, err));
    bool inside = view->storage >= 0 && view->storage < file->storage_count && view->offset >= 0;
    if (inside && is_empty(view))
        return MS_OK;
    int64_t last = view->offset, reach;
    for (int d = 0; inside && d < view->ndim; d++)
        inside = view->strides[d] >= 0 && !__builtin_mul_overflow(view->dims[d] - 1, view->strides[d], &reach) &&
                 !__builtin_add_overflow(last, reach, &last);
    if (!inside || last >= file->storages[view->storage].bytes / element_bytes)
        return ms_fail(err, MS_EIO, "its shape %s reaches outside its storage", ms_shape_str(&shape).text);
    return MS_OK;
}

static int compare_steps(const void *a, const void *b) {
    int64_t left = ((const axis *)a)->from_step, right = ((const axis *)b)->from_step;
    return (left > right) - (left < right);
}

/* Sorts the axes and joins those that continue each other on both sides, so that a dense view is one read. */
static void describe_copy(copy *c, const ms_torch_view *view, const int64_t *to_strides) {
    axis axes[MS_MAX_DIMS];
    int count = 0;
    for (int d = 0; d < view->ndim; d++)
        if (view->dims[d] > 1)
            axes[count++] = (axis){view->dims[d], view->strides[d] * c->element, to_strides[d] * c->element};
    qsort(axes, (size_t)count, sizeof *axes, compare_steps);
    c->axes[0] = count ? axes[0] : (axis){1, c->element, c->element};
    c->count = 1;
    for (int i = 1; i < count; i++) {
        axis *inner = &c->axes[c->count - 1];
        if (axes[i].from_step == inner->size * inner->from_step && axes[i].to_step == inner->size * inner->to_step)
            inner->size *= axes[i].size;
        else
            c->axes[c->count++] = axes[i];
    }
}

static ms_status copy_run(const copy *c, int64_t from, char *to, ms_error *err) {
    axis a = c->axes[0];
    if (a.from_step == c->element && a.to_step == c->element)
        return ms_torch_read_bytes(c->file, c->storage, from, to, (size_t)(a.size * c->element), err);
    int64_t most = a.from_step ? (BUFFER_BYTES - c->element) / a.from_step + 1 : a.size;
    for (int64_t done = 0; done < a.size; done += most) {
        int64_t count = a.size - done < most ? a.size - done : most;
        MS_TRY(ms_torch_read_bytes(c->file, c->storage, from + done * a.from_step, c->buffer,
                                   (size_t)((count - 1) * a.from_step + c->element), err));
        for (int64_t i = 0; i < count; i++)
            memcpy(to + (done + i) * a.to_step, c->buffer + i * a.from_step, (size_t)c->element);
    }
    return MS_OK;
}

static ms_status copy_axis(const copy *c, int level, int64_t from, char *to, ms_error *err) {
    if (level == 0)
        return copy_run(c, from, to, err);
    axis a = c->axes[level];
    for (int64_t i = 0; i < a.size; i++)
        MS_TRY(copy_axis(c, level - 1, from + i * a.from_step, to + i * a.to_step, err));
    return MS_OK;
}

static ms_status read_view(copy *c, const ms_torch_view *view, void *to, const int64_t *to_strides, ms_error *err) {
    MS_TRY(ms_torch_check_view(c->file, view, c->element, err));
    if (is_empty(view))
        return MS_OK;
    describe_copy(c, view, to_strides);
    MS_TRY(ms_torch_select(c->file, c->storage, err));
    return copy_axis(c, c->count - 1, view->offset * c->element, to, err);
}

ms_status ms_torch_read(ms_torch *file, const ms_torch_view *view, size_t element_bytes, void *to,
                        const int64_t *to_strides, ms_error *err) {
    copy c = {.file = file, .storage = view->storage, .element = (int64_t)element_bytes};
    c.buffer = malloc(BUFFER_BYTES);
    ms_status status = c.buffer ? read_view(&c, view, to, to_strides, err) : ms_no_memory(err);
    free(c.buffer);
    return status == MS_OK ? MS_OK : ms_wrap(err, "%s", file->path);
}
