/* The input is a tokenizer.json. If it loads, it encodes some texts and the end of the input, and decodes them. */
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/round_trip.h"
#include "vm/files/json.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ms_error err;
    ms_tokenizer *tokenizer = NULL;
    size_t tail = size < 200 ? size : 200;
    json_t *root = NULL;
    if (ms_json_parse((const char *)data, size, 0, "the input", &root, &err) == MS_OK &&
        ms_tokenizer_load(root, "the input", &tokenizer, &err) == MS_OK)
        round_trips(tokenizer, (const char *)data + size - tail, tail);
    ms_tokenizer_free(tokenizer);
    json_decref(root);
    return 0;
}
