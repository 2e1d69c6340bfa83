/* One line of JSON Lines, which is an object with texts under its keys. Errors name neither the file nor the line. */
#ifndef MS_JSONL_H
#define MS_JSONL_H

#include "vm/base/error.h"

#include <jansson.h>

/* The caller releases *out with json_decref. */
ms_status ms_jsonl_parse(const char *line, size_t length, json_t **out, ms_error *err);

/* *text, which may hold NULs, is borrowed from the record. */
ms_status ms_jsonl_text(json_t *record, const char *key, const char **text, size_t *length, ms_error *err);

#endif
