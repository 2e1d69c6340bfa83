/* The pickle reader, both containers of torch.save, and the reading of strided tensors. */
#include "tests/fuzz/fuzz.h"
#include "vm/files/torch_private.h"

#include <string.h>

static void read_tensor(ms_torch *file, const ms_torch_entry *entry) {
    char name[64];
    snprintf(name, sizeof name, "torch.%s", entry->dtype);
    size_t element = (size_t)ms_torch_find_type(name)->bytes;
    ms_desc shape = {.ndim = entry->view.ndim};
    memcpy(shape.dims, entry->view.dims, sizeof shape.dims);
    if (ms_numel(&shape) > 4096) /* a stride of 0 lets a small file hold any shape */
        return;
    int64_t strides[MS_MAX_DIMS];
    ms_dense_strides(&shape, strides);
    void *elements = malloc((size_t)ms_numel(&shape) * element);
    ms_error err;
    (void)ms_torch_read(file, &entry->view, element, elements, strides, &err);
    free(elements);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ms_torch *file;
    ms_error err;
    const char *path = fuzz_file(data, size);
    /* What is no such file may hold one after its first byte, as a chunk. */
    if (ms_torch_open(path, 0, 0, &file, &err) != MS_OK &&
        ms_torch_open(path, 1, (int64_t)size - 2, &file, &err) != MS_OK)
        return 0;
    int count;
    const ms_torch_entry *entries = ms_torch_entries(file, &count);
    for (int i = 0; i < count && i < 256; i++)
        if (entries[i].dtype)
            read_tensor(file, &entries[i]);
    bool checked;
    atomic_bool interrupt = false;
    (void)ms_torch_verify(file, &checked, &interrupt, &err);
    ms_torch_close(file);
    return 0;
}
