#include "vm/io/text_input.h"

#include "vm/io/file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { READ_BYTES = 1 << 16 };

ms_status ms_text_input_open(const char *path, ms_text_input *out, ms_error *err) {
    *out = (ms_text_input){.path = path, .file = fopen(path, "rbe"), .line = 1};
    if (!out->file)
        return ms_file_error(err, "read", path);
    ms_status status = ms_text_input_fill(out, 3, err);
    if (status != MS_OK)
        ms_text_input_close(out);
    else if (out->length >= 3 && memcmp(out->text, "\xEF\xBB\xBF", 3) == 0)
        ms_text_input_take(out, 3);
    return status;
}

void ms_text_input_close(ms_text_input *input) {
    if (input->file)
        fclose(input->file);
    free(input->buffer);
    *input = (ms_text_input){0};
}

/* Returns the new length. A CR at the very end is judged by the file's next byte. */
static size_t drop_returns(char *text, size_t length, FILE *file) {
    char *kept = memchr(text, '\r', length), *end = text + length;
    if (!kept)
        return length;
    for (const char *at = kept; at < end; at++)
        if (*at != '\r' || (at + 1 < end ? at[1] : ungetc(getc(file), file)) != '\n')
            *kept++ = *at;
    return (size_t)(kept - text);
}

ms_status ms_text_input_fill(ms_text_input *input, size_t length, ms_error *err) {
    if (input->length >= length || feof(input->file))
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
    while (input->length < length && !feof(input->file)) {
        size_t count = fread(input->text + input->length, 1, READ_BYTES, input->file);
        input->bytes += (int64_t)count;
        input->length += drop_returns(input->text + input->length, count, input->file);
        if (ferror(input->file))
            return ms_file_error(err, "read", input->path);
    }
    return MS_OK;
}

ms_status ms_text_input_find_line(ms_text_input *input, size_t *length, ms_error *err) {
    for (;; ms_text_input_take(input, 1)) {
        MS_TRY(ms_text_input_fill(input, 1, err));
        if (input->length == 0 || !ms_is_blank(*input->text))
            break;
    }
    const char *end;
    while (!(end = memchr(input->text, '\n', input->length)) && input->length <= MS_MOST_LINE_BYTES &&
           !feof(input->file)) {
        size_t twice = 2 * input->length;
        MS_TRY(ms_text_input_fill(input, twice < MS_MOST_LINE_BYTES ? twice : MS_MOST_LINE_BYTES + 1, err));
    }
    *length = end ? (size_t)(end - input->text) : input->length;
    if (*length > MS_MOST_LINE_BYTES)
        return ms_fail(err, MS_EDATA,
                       "%s:%" PRId64 ": the line is longer than the limit of %d MiB; put each record on a line of its "
                       "own, and split a longer text",
                       input->path, input->line, MS_MOST_LINE_BYTES >> 20);
    return MS_OK;
}

void ms_text_input_take(ms_text_input *input, size_t length) {
    input->line += ms_count_newlines(input->text, length);
    input->text += length;
    input->length -= length;
}

int64_t ms_count_newlines(const char *text, size_t length) {
    int64_t count = 0;
    for (const char *end = text + length; (text = memchr(text, '\n', (size_t)(end - text))); text++)
        count++;
    return count;
}
