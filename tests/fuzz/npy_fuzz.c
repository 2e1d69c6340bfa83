/* Every row of an array that is accepted must lie within its file. */
#include "tests/fuzz/fuzz.h"
#include "vm/text/npy.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ms_array array;
    ms_error err;
    if (ms_npy_parse(data, size, &array, &err) != MS_OK)
        return 0;
    uint8_t *rows = malloc((size_t)(data + size - array.data) + 1);
    if (!rows)
        return 0;
    int64_t half = array.dims[0] / 2;
    ms_array_read(&array, 0, array.dims[0], rows);
    ms_array_read(&array, half, array.dims[0] - half, rows);
    free(rows);
    return 0;
}
