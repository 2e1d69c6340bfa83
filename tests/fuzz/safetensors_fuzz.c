#include "tests/fuzz/fuzz.h"
#include "vm/files/safetensors.h"

/* Into memory of exactly the size that the header promises. */
static void read_slice(const ms_safetensors *s, const ms_stored_tensor *t, int dim) {
    ms_desc slice = t->desc;
    int64_t first = 0, count = 0;
    if (dim >= 0) {
        first = slice.dims[dim] / 2;
        count = slice.dims[dim] -= first;
    }
    void *data = malloc(ms_desc_bytes(&slice));
    ms_error err;
    if (ms_safetensors_read(s, t, dim, first, count, data, &err) != MS_OK)
        abort(); /* a file that opened is whole */
    free(data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ms_safetensors s;
    ms_error err;
    if (ms_safetensors_open(fuzz_file(data, size), &s, &err) == MS_OK)
        for (int i = 0; i < s.count; i++) {
            ms_stored_tensor *t;
            if (ms_safetensors_find(&s, s.tensors[i].name, &t, &err) == MS_OK)
                for (int dim = -1; dim < t->desc.ndim; dim++)
                    read_slice(&s, t, dim);
        }
    ms_safetensors_close(&s);
    return 0;
}
