#include "vm/text/tokenizer/text.h"

#include <stdlib.h>

/* `data` is a T **. */
static ms_status grow(void *data, size_t *capacity, size_t wanted, size_t item_bytes, ms_error *err) {
    if (wanted <= *capacity)
        return MS_OK;
    size_t larger = wanted > 2 * *capacity ? wanted + 64 : 2 * *capacity;
    void *memory;
    memcpy(&memory, data, sizeof memory);
    memory = realloc(memory, larger * item_bytes);
    if (!memory)
        return ms_no_memory(err);
    memcpy(data, &memory, sizeof memory);
    *capacity = larger;
    return MS_OK;
}

ms_status ms_scratch_fit(ms_scratch *scratch, size_t bytes, ms_error *err) {
    return grow(&scratch->data, &scratch->bytes, bytes, 1, err);
}

ms_status ms_chars_reserve(ms_chars *chars, size_t more, ms_error *err) {
    if (chars->count + more >= INT32_MAX)
        return ms_fail(err, MS_EDATA, "the text grows past 2 GiB inside the tokenizer; give it in parts");
    return grow(&chars->data, &chars->capacity, chars->count + more, 1, err);
}

ms_status ms_chars_add(ms_chars *chars, ms_slice text, ms_error *err) {
    if (text.length == 0)
        return MS_OK;
    MS_TRY(ms_chars_reserve(chars, text.length, err));
    memcpy(chars->data + chars->count, text.data, text.length);
    chars->count += text.length;
    return MS_OK;
}

ms_status ms_chars_put(ms_chars *chars, int32_t character, ms_error *err) {
    MS_TRY(ms_chars_reserve(chars, 4, err));
    chars->count += (size_t)utf8proc_encode_char(character, (uint8_t *)chars->data + chars->count);
    return MS_OK;
}

ms_status ms_ids_add(ms_ids *ids, const int32_t *values, size_t count, ms_error *err) {
    MS_TRY(grow(&ids->data, &ids->capacity, ids->count + count, sizeof *ids->data, err));
    for (size_t i = 0; i < count; i++)
        ids->data[ids->count++] = values[i];
    return MS_OK;
}

int32_t ms_char_before(ms_slice text, size_t at) {
    while (ms_is_continuation(text.data[--at])) {
    }
    return ms_next_char(text, &at);
}

size_t ms_valid_length(ms_slice text) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    size_t at = 0;
    while (at < text.length) {
        int32_t c;
        utf8proc_ssize_t n = bytes[at] < 0x80 ? 1 : utf8proc_iterate(bytes + at, text.length - at, &c);
        if (n < 0)
            break;
        at += (size_t)n;
    }
    return at;
}

bool ms_is_space(int32_t c) {
    if (c <= 0x85)
        return c == ' ' || (c >= '\t' && c <= '\r') || c == 0x85;
    utf8proc_category_t category = utf8proc_category(c);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

bool ms_is_mark(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME;
}

size_t ms_skip_spaces(ms_slice text, size_t at) {
    for (size_t next = at; next < text.length && ms_is_space(ms_next_char(text, &next));)
        at = next;
    return at;
}

size_t ms_skip_spaces_back(ms_slice text, size_t at) {
    while (at > 0 && ms_is_space(ms_char_before(text, at)))
        while (ms_is_continuation(text.data[--at])) {
        }
    return at;
}
