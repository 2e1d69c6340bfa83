/* An index that is accepted must have documents that tile its tokens. */
#include "tests/fuzz/fuzz.h"
#include "vm/text/indexed.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ms_index index;
    ms_error err;
    if (ms_index_parse(data, size, &index, &err) != MS_OK || ms_index_verify(&index, 0, INT64_MAX, &err) != MS_OK)
        return 0;
    int64_t end = 0;
    for (int64_t i = 0; i < index.documents; i++) {
        ms_bounds bounds = ms_index_document(&index, i);
        if (bounds.start != end || bounds.last < bounds.start || bounds.end < bounds.last)
            abort();
        end = bounds.end;
    }
    if (end != index.tokens.dims[0])
        abort();
    return 0;
}
