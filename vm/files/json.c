#include "vm/files/json.h"

#include <string.h>

ms_status ms_json_parse(const char *text, size_t length, size_t flags, const char *name, json_t **out, ms_error *err) {
    size_t mark = length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    json_error_t why;
    json_t *value = json_loadb(text + mark, length - mark, flags | JSON_DECODE_ANY | JSON_ALLOW_NUL, &why);
    if (!value)
        return ms_fail(err, MS_EDATA, "%s is not valid JSON: %s (line %d, column %d)", name, why.text, why.line,
                       why.column);
    *out = value;
    return MS_OK;
}

const char *ms_json_string(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}

bool ms_json_count(const json_t *value, int64_t most, int64_t *out) {
    *out = json_integer_value(value);
    return json_is_integer(value) && *out >= 0 && *out <= most;
}

bool ms_json_shape(const json_t *value, ms_desc *out) {
    if (!json_is_array(value) || json_array_size(value) > MS_MAX_DIMS)
        return false;
    *out = (ms_desc){.dtype = out->dtype, .ndim = (int)json_array_size(value)};
    for (int d = 0; d < out->ndim; d++)
        if (!ms_json_count(json_array_get(value, (size_t)d), MS_MAX_ELEMENTS, &out->dims[d]))
            return false;
    return true;
}
