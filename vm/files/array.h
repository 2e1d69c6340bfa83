/* A dense array as a file stores it. Its rows are the slices along the first dimension; a flat array's are elements. */
#ifndef MS_ARRAY_H
#define MS_ARRAY_H

#include "vm/base/desc.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "token files are read and written in place");

typedef struct ms_array {
    const uint8_t *data; /* borrowed, and perhaps unaligned */
    const char *stored;  /* the elements' type, such as "uint16" */
    size_t item_bytes;
    int ndim; /* at least 1 */
    int64_t dims[MS_MAX_DIMS];
    bool big_endian, column_major;
} ms_array;

size_t ms_array_row_bytes(const ms_array *array);

/* Copies rows [first, first + count), which must exist, to `out`: row-major and little-endian. */
void ms_array_read(const ms_array *array, int64_t first, int64_t count, uint8_t *out);

/* Element `i` of an unaligned table. */
static inline int32_t ms_int32_at(const uint8_t *table, int64_t i) {
    int32_t value;
    memcpy(&value, table + (size_t)i * sizeof value, sizeof value);
    return value;
}

static inline int64_t ms_int64_at(const uint8_t *table, int64_t i) {
    int64_t value;
    memcpy(&value, table + (size_t)i * sizeof value, sizeof value);
    return value;
}

#endif
