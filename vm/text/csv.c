#include "vm/text/csv.h"

#include <stdlib.h>
#include <string.h>

/* The quote that closes a cell whose text starts at `at`, or NULL. */
static const char *closing_quote(const char *at, const char *end) {
    while ((at = memchr(at, '"', (size_t)(end - at))) && at + 1 < end && at[1] == '"')
        at += 2;
    return at;
}

static const char *next_cell(const char *separator, const char *end, ms_csv_dialect dialect) {
    return separator + (dialect.spaced && separator + 1 < end && separator[1] == ' ' ? 2 : 1);
}

const char *ms_csv_row_end(const char *text, size_t length, ms_csv_dialect dialect) {
    for (const char *at = text, *end = text + length; at < end; at = next_cell(at, end, dialect)) {
        if (*at == '"' && !(at = closing_quote(at + 1, end)))
            break;
        while (at < end && *at != dialect.separator && *at != '\n')
            at++;
        if (at == end || *at == '\n')
            return at < end ? at : NULL;
    }
    return NULL;
}

static ms_status split(const char *at, const char *end, ms_csv_dialect dialect, char *cell, json_t *cells,
                       ms_error *err) {
    for (;; at = next_cell(at, end, dialect)) {
        size_t length = 0;
        if (at < end && *at == '"') {
            const char *closing = closing_quote(at + 1, end);
            if (!closing || (closing + 1 < end && closing[1] != dialect.separator))
                return ms_fail(err, MS_EDATA,
                               "cell %zu starts with a quote but does not end with one; put the whole cell in quotes, "
                               "and double any quotes inside it",
                               json_array_size(cells) + 1);
            for (at++; at < closing; at += *at == '"' ? 2 : 1)
                cell[length++] = *at;
            at++;
        }
        while (at < end && *at != dialect.separator)
            cell[length++] = *at++;
        if (json_array_append_new(cells, json_stringn_nocheck(cell, length)) != 0)
            return ms_no_memory(err);
        if (at == end)
            return MS_OK;
    }
}

ms_status ms_csv_split(const char *row, size_t length, ms_csv_dialect dialect, json_t *cells, ms_error *err) {
    char *cell = malloc(length + 1);
    ms_status status = cell ? split(row, row + length, dialect, cell, cells, err) : ms_no_memory(err);
    free(cell);
    return status;
}
