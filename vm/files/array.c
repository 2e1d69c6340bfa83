#include "vm/files/array.h"

size_t ms_array_row_bytes(const ms_array *array) {
    size_t bytes = array->item_bytes;
    for (int d = 1; d < array->ndim; d++)
        bytes *= (size_t)array->dims[d];
    return bytes;
}

/* Where the element with this row-major index lies when the first dimension varies fastest. */
static size_t column_major_index(const ms_array *array, size_t index) {
    size_t stored = 0;
    for (int d = array->ndim - 1; d >= 0; d--) {
        size_t extent = (size_t)array->dims[d];
        stored = stored * extent + index % extent;
        index /= extent;
    }
    return stored;
}

void ms_array_read(const ms_array *array, int64_t first, int64_t count, uint8_t *out) {
    size_t item = array->item_bytes, row = ms_array_row_bytes(array);
    size_t start = (size_t)first * row, bytes = (size_t)count * row;
    if (bytes > 0 && !array->big_endian && !array->column_major) {
        memcpy(out, array->data + start, bytes);
        return;
    }
    for (size_t at = 0; at < bytes; at += item) {
        size_t index = (start + at) / item;
        const uint8_t *element = array->data + item * (array->column_major ? column_major_index(array, index) : index);
        for (size_t b = 0; b < item; b++)
            out[at + b] = element[array->big_endian ? item - 1 - b : b];
    }
}
