/* Looking rows up in a table, and adding their gradients back. */
#include "kernels/cpu/table.h"
#include "kernels/cpu/vector.h"

enum { NONE = -1 };

static int64_t table_row(const ms_embedding_args *a, int64_t item) {
    int64_t id = a->ids[item];
    return id >= a->first && id < a->first + a->rows ? id - a->first : NONE;
}

/* From row `from` of `source`, or zeros when that is NULL. */
static void copy_row(void *target, int64_t to, const void *source, int64_t from, size_t bytes) {
    if (source)
        memcpy((char *)target + (size_t)to * bytes, (const char *)source + (size_t)from * bytes, bytes);
    else
        memset((char *)target + (size_t)to * bytes, 0, bytes);
}

static void look_up(const void *context, ms_cpu_part part) {
    const ms_embedding_args *a = context;
    for (int64_t item = part.begin; item < part.end; item++) {
        int64_t row = table_row(a, item);
        copy_row(a->y, item, row == NONE ? NULL : a->table, row, (size_t)a->width * ms_dtype_size(a->dtype));
    }
}

ms_status MS_CPU_KERNEL(embedding)(ms_device *d, const ms_embedding_args *a, ms_error *err) {
    (void)err;
    for (int64_t item = 0; item < a->count; item++)
        if (a->ids[item] < 0 || a->ids[item] >= a->vocabulary)
            ms_cpu_raise(a->guard, a->ids[item], a->vocabulary);
    if (a->width > 0)
        ms_cpu_for(d, a->count, a->width / 4 + 20, look_up, a);
    return MS_OK;
}

/* The items that read each row, in order, as lists. A row is then summed by one thread and rounded once. */
typedef struct readers {
    const ms_embedding_args *args;
    int64_t *first, *next; /* [rows], [count] */
} readers;

static void add_readers(const void *context, ms_cpu_part part) {
    const readers *r = context;
    const ms_embedding_args *a = r->args;
    int64_t width = a->width;
    float *sum = part.scratch, *buffer = sum + width;
    for (int64_t row = part.begin; row < part.end; row++) {
        if (r->first[row] != NONE) {
            ms_fill_row(0, width, sum);
            for (int64_t item = r->first[row]; item != NONE; item = r->next[item])
                ms_add_row(ms_cpu_read(a->dy, a->dtype, item * width, width, buffer), width, sum);
            ms_cpu_emit(&a->dtable, row * width, width, sum);
        } else if (a->dtable.addend != a->dtable.data) {
            copy_row(a->dtable.data, row, a->dtable.addend, row, (size_t)width * ms_dtype_size(a->dtable.dtype));
        }
    }
}

ms_status MS_CPU_KERNEL(embedding_grad)(ms_device *d, const ms_embedding_args *a, ms_error *err) {
    if (a->rows == 0 || a->width == 0)
        return MS_OK;
    MS_TRY(ms_cpu_reserve(d, (size_t)(a->rows + a->count) * sizeof(int64_t), 2 * a->width, err));
    int64_t *lists = ms_cpu_shared(d);
    readers r = {a, lists, lists + a->rows};
    for (int64_t row = 0; row < a->rows; row++)
        r.first[row] = NONE;
    for (int64_t item = a->count - 1; item >= 0; item--) {
        int64_t row = table_row(a, item);
        if (row != NONE) {
            r.next[item] = r.first[row];
            r.first[row] = item;
        }
    }
    ms_cpu_for(d, a->rows, (1 + a->count / a->rows) * a->width / 4 + 1, add_readers, &r);
    return MS_OK;
}
