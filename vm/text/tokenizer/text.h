/* Growing buffers, and the characters of UTF-8 text. Past ms_encode's first check, all text is valid. */
#ifndef MS_TOKENIZER_TEXT_H
#define MS_TOKENIZER_TEXT_H

#include "vm/text/tokenizer/tokenizer.h"

#include <string.h>
#include <utf8proc.h>

typedef struct ms_slice {
    const char *data;
    size_t length;
} ms_slice;

static inline ms_slice ms_slice_of(const char *text) {
    return (ms_slice){text, strlen(text)};
}

static inline ms_slice ms_between(ms_slice text, size_t from, size_t to) {
    return (ms_slice){text.data + from, to - from};
}

static inline ms_slice ms_chars_text(const ms_chars *chars) {
    return (ms_slice){chars->count ? chars->data : "", chars->count};
}

static inline bool ms_starts_with(ms_slice text, ms_slice prefix) {
    return text.length >= prefix.length && memcmp(text.data, prefix.data, prefix.length) == 0;
}

/* Makes room for `more` bytes. A buffer stays below 2 GiB, so that positions in it fit 32 bits. */
ms_status ms_chars_reserve(ms_chars *chars, size_t more, ms_error *err);
ms_status ms_chars_add(ms_chars *chars, ms_slice text, ms_error *err);
ms_status ms_chars_put(ms_chars *chars, int32_t character, ms_error *err);
ms_status ms_ids_add(ms_ids *ids, const int32_t *values, size_t count, ms_error *err);

static inline ms_status ms_ids_put(ms_ids *ids, int32_t id, ms_error *err) {
    if (ids->count == ids->capacity)
        return ms_ids_add(ids, &id, 1, err);
    ids->data[ids->count++] = id;
    return MS_OK;
}

/* Working memory that keeps its contents as it grows. Zeroed, it is empty. */
typedef struct ms_scratch {
    void *data;
    size_t bytes;
} ms_scratch;

ms_status ms_scratch_fit(ms_scratch *scratch, size_t bytes, ms_error *err);

static inline bool ms_is_continuation(char byte) {
    return ((uint8_t)byte & 0xC0) == 0x80;
}

static inline size_t ms_char_length(char lead) {
    uint8_t byte = (uint8_t)lead;
    return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

/* The character at *at, which moves past it. */
static inline int32_t ms_next_char(ms_slice text, size_t *at) {
    int32_t c = (uint8_t)text.data[*at];
    size_t length = ms_char_length(text.data[*at]);
    if (length > 1)
        utf8proc_iterate((const uint8_t *)text.data + *at, (utf8proc_ssize_t)length, &c);
    *at += length;
    return c;
}

int32_t ms_char_before(ms_slice text, size_t at);
size_t ms_valid_length(ms_slice text); /* of the longest prefix that is UTF-8 */

bool ms_is_space(int32_t c); /* Unicode's White_Space */
bool ms_is_mark(int32_t c);
size_t ms_skip_spaces(ms_slice text, size_t at);      /* the end of the white space that starts there */
size_t ms_skip_spaces_back(ms_slice text, size_t at); /* the start of that which ends there */

#endif
