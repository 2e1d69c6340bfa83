#include "vm/text/text_input.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { READ_BYTES = 1 << 16 };

ms_status ms_text_input_open(const char *path, bool raw, ms_text_input *out, ms_error *err) {
    *out = (ms_text_input){.path = path, .raw = raw, .line = 1};
    MS_TRY(ms_source_open(path, raw, &out->file, err));
    if (ms_source_is_parquet(out->file)) /* its first bytes cost a whole row group */
        return MS_OK;
    ms_status status = ms_text_input_fill(out, 3, err);
    if (status != MS_OK)
        ms_text_input_close(out);
    else if (!raw)
        ms_text_input_drop_mark(out);
    return status;
}

void ms_text_input_close(ms_text_input *input) {
    ms_source_close(input->file);
    free(input->buffer);
    *input = (ms_text_input){0};
}

/* Returns the new length. */
static size_t drop_returns(char *text, size_t length) {
    char *kept = memchr(text, '\r', length), *end = text + length;
    if (!kept)
        return length;
    for (const char *at = kept; at < end; at++)
        if (*at != '\r' || at + 1 == end || at[1] != '\n')
            *kept++ = *at;
    return (size_t)(kept - text);
}

/* Adds at most READ_BYTES to the window. */
static ms_status read_more(ms_text_input *input, ms_error *err) {
    char *added = input->text + input->length;
    size_t held = input->held_return, count;
    *added = '\r';
    MS_TRY(ms_source_read(input->file, added + held, READ_BYTES - held, &count, err));
    count += held;
    input->bytes = ms_source_bytes(input->file);
    input->ended = count < READ_BYTES;
    input->held_return = !input->raw && !input->ended && added[count - 1] == '\r';
    input->length += input->raw ? count : drop_returns(added, count - input->held_return);
    return MS_OK;
}

ms_status ms_text_input_fill(ms_text_input *input, size_t length, ms_error *err) {
    if (input->length >= length || input->ended)
        return MS_OK;
    if (input->length > 0)
        memmove(input->buffer, input->text, input->length);
    input->text = input->buffer;
    if (input->capacity < length + READ_BYTES) {
        char *larger = realloc(input->buffer, length + READ_BYTES);
        if (!larger)
            return ms_no_memory(err);
        input->text = input->buffer = larger;
        input->capacity = length + READ_BYTES;
    }
    while (input->length < length && !input->ended)
        MS_TRY(read_more(input, err));
    return MS_OK;
}

void ms_text_input_take(ms_text_input *input, size_t length) {
    input->line += ms_count_newlines(input->text, length);
    input->text += length;
    input->length -= length;
}

void ms_text_input_drop_mark(ms_text_input *input) {
    if (input->length >= 3 && memcmp(input->text, "\xEF\xBB\xBF", 3) == 0)
        ms_text_input_take(input, 3);
}

/* A NUL is refused too, for it is all that tells UTF-16 or a file of small numbers from ASCII. */
ms_status ms_check_utf8(const char *text, size_t length, const char *path, int64_t line, ms_error *err) {
    utf8proc_ssize_t step;
    for (size_t at = 0; at < length; at += (size_t)step) {
        const utf8proc_uint8_t *next = (const utf8proc_uint8_t *)text + at;
        step = *next < 0x80 ? 1 : utf8proc_iterate(next, (utf8proc_ssize_t)(length - at), &(utf8proc_int32_t){0});
        if (step < 0 || *next == 0)
            return ms_fail(err, MS_EDATA,
                           "%s:%" PRId64 ": the text is not UTF-8 (it has the byte 0x%02X); convert it to UTF-8, for "
                           "example with iconv",
                           path, line + ms_count_newlines(text, at), *next);
    }
    return MS_OK;
}

size_t ms_character_start(const char *text, size_t at) {
    for (int back = 0; back < 3 && (text[at] & 0xC0) == 0x80; back++)
        at--;
    return at;
}

int64_t ms_count_newlines(const char *text, size_t length) {
    int64_t count = 0;
    for (const char *end = text + length; (text = memchr(text, '\n', (size_t)(end - text))); text++)
        count++;
    return count;
}
