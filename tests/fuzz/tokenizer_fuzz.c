/* The input is a tokenizer.json. If it loads, it encodes some texts and the end of the input, and decodes them. */
#include "tests/fuzz/fuzz.h"
#include "vm/text/tokenizer/tokenizer.h"

#include <string.h>

static void round_trip(const ms_tokenizer *tokenizer, ms_encoder *encoder, const char *text, size_t length) {
    ms_error err;
    ms_ids ids = {0};
    ms_chars decoded = {0};
    if (ms_encode(encoder, text, length, (ms_encode_options){.add_special = true}, &ids, &err) == MS_OK) {
        for (size_t i = 0; i < ids.count; i++)
            if (ids.data[i] < 0 || ids.data[i] >= ms_tokenizer_size(tokenizer))
                abort();
        ms_decode(tokenizer, ids.data, ids.count, length % 2, &decoded, &err);
    }
    free(ids.data);
    free(decoded.data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const TEXTS[] = {"", " <s> It's  12 e\u0301ﬁ\t\r\n",
                                        "日本語😀 ｶﾞ<unk>[CLS] newword <tool> <mask>"};
    ms_error err;
    ms_tokenizer *tokenizer = NULL;
    ms_encoder *encoder = NULL;
    if (ms_tokenizer_parse((const char *)data, size, "the input", &tokenizer, &err) == MS_OK &&
        ms_encoder_new(tokenizer, &encoder, &err) == MS_OK) {
        for (int i = 0; i < MS_COUNT(TEXTS); i++)
            round_trip(tokenizer, encoder, TEXTS[i], strlen(TEXTS[i]));
        size_t tail = size < 200 ? size : 200;
        round_trip(tokenizer, encoder, (const char *)data + size - tail, tail);
    }
    ms_encoder_free(encoder);
    ms_tokenizer_free(tokenizer);
    return 0;
}
