/* One row of a table, quoted as RFC 4180 says and with any separator. Errors name neither the file nor the line. */
#ifndef MS_CSV_H
#define MS_CSV_H

#include "vm/base/error.h"

#include <jansson.h>
#include <stdbool.h>

typedef struct ms_csv_dialect {
    char separator;
    bool spaced; /* a space after the separator belongs to it */
} ms_csv_dialect;

/* Where the newline that ends the first row is, or NULL. */
const char *ms_csv_row_end(const char *text, size_t length, ms_csv_dialect dialect);

/* Appends the row's cells to a list, as strings. The row is UTF-8. */
ms_status ms_csv_split(const char *row, size_t length, ms_csv_dialect dialect, json_t *cells, ms_error *err);

#endif
