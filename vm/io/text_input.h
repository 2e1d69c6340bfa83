/* Reads a text file or a pipe from front to back, through a window. A byte-order mark is dropped, and CRLF is LF. */
#ifndef MS_TEXT_INPUT_H
#define MS_TEXT_INPUT_H

#include "vm/base/desc.h"

#include <stdio.h>

enum { MS_MOST_LINE_BYTES = 64 << 20 };

/* Zeroed, it is closed. */
typedef struct ms_text_input {
    const char *path; /* borrowed */
    FILE *file;
    char *buffer;
    size_t capacity;
    char *text; /* the window: `length` bytes that are read and not yet taken */
    size_t length;
    int64_t line;  /* where the window starts, from 1 */
    int64_t bytes; /* read from the file so far */
} ms_text_input;

ms_status ms_text_input_open(const char *path, ms_text_input *out, ms_error *err);
void ms_text_input_close(ms_text_input *input);

/* Makes the window at least this long, unless the file ends first. It may move. */
ms_status ms_text_input_fill(ms_text_input *input, size_t length, ms_error *err);

/* Takes blank lines. The window then starts with a whole line of *length bytes, or that is 0 and the file is over. */
ms_status ms_text_input_find_line(ms_text_input *input, size_t *length, ms_error *err);

void ms_text_input_take(ms_text_input *input, size_t length);

int64_t ms_count_newlines(const char *text, size_t length);

static inline bool ms_is_blank(char c) {
    return c == ' ' || c == '\n' || c == '\t' || c == '\r';
}

#endif
