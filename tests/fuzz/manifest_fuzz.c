/* The input stands for the manifest of the format-1 fixture, and gets a good checksum so that it is parsed. */
#include "tests/fuzz/fuzz.h"
#include "vm/files/checkpoint.h"

#include <string.h>

#define FOLDER "tests/checkpoint/fixtures/format-1/save-0001-step-3"

enum { MOST_ELEMENTS = 1 << 16, HEAD_BYTES = 64 };

static void read_tensor(ms_checkpoint *c, const ms_logical_tensor *t) {
    ms_error err;
    atomic_bool interrupt = false;
    ms_checkpoint_verify(c, &t, 1, 0, 2, &interrupt, &err);
    for (int dim = -1; dim < t->desc.ndim && ms_numel(&t->desc) <= MOST_ELEMENTS; dim++) {
        ms_region region = ms_whole_region(&t->desc);
        if (dim >= 0) {
            region.offset[dim] = t->desc.dims[dim] / 3;
            region.slice.dims[dim] -= region.offset[dim];
            region.first = ms_numel(&region.slice) / 4;
            region.count = ms_numel(&region.slice) / 2;
        }
        void *data = malloc(ms_region_bytes(&region));
        ms_checkpoint_read(c, t, &region, data, &err);
        free(data);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *newline = memchr(data, '\n', size), *body = newline ? newline + 1 : data;
    size_t length = size - (size_t)(body - data);
    char digits[MS_CHECKSUM_DIGITS + 1], *text = malloc(HEAD_BYTES + length);
    ms_checksum(body, length, digits);
    size_t head = (size_t)snprintf(text, HEAD_BYTES, "{\"checksum\": \"%s\",\n", digits);
    memcpy(text + head, body, length);

    ms_checkpoint c;
    ms_error err;
    ms_manifest_parse((const char *)data, size, "input", &c.manifest, &err);
    ms_manifest_free(&c.manifest);
    if (ms_checkpoint_open(FOLDER, fuzz_file((uint8_t *)text, head + length), &c, &err) == MS_OK) {
        const char *key;
        json_t *entry;
        json_object_foreach(json_object_get(c.manifest.root, "tensors"), key, entry) {
            const ms_logical_tensor *t;
            if (ms_checkpoint_find(&c, key, &t, &err) != MS_OK)
                abort();
            read_tensor(&c, t);
        }
    }
    ms_checkpoint_close(&c);
    free(text);
    return 0;
}
