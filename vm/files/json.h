/* JSON, by way of Jansson. The caller releases *out with json_decref. */
#ifndef MS_JSON_H
#define MS_JSON_H

#include "vm/base/desc.h"

#include <jansson.h>

enum { MS_JSON_MOST_BYTES = 256 << 20 }; /* of a file. Jansson limits nesting to 2048 levels */

/* Skips a byte-order mark. `flags` are Jansson's, and `name` stands for the text in errors, as in "'config.json'". */
ms_status ms_json_parse(const char *text, size_t length, size_t flags, const char *name, json_t **out, ms_error *err);

/* A string with no zero byte in it, or NULL. */
const char *ms_json_string(const json_t *value);

/* Each is false unless `value` is what it reads: an integer from 0 to `most`, or a list of at most MS_MAX_DIMS sizes.
 */
bool ms_json_count(const json_t *value, int64_t most, int64_t *out);
bool ms_json_shape(const json_t *value, ms_desc *out); /* leaves the dtype alone */

#endif
