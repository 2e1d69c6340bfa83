#include "vm/io/jsonl.h"

#include <stdio.h>
#include <string.h>

static const char *kind_of(const json_t *value) {
    return json_is_object(value)    ? "an object"
           : json_is_array(value)   ? "a list"
           : json_is_string(value)  ? "a string"
           : json_is_number(value)  ? "a number"
           : json_is_boolean(value) ? "a boolean"
                                    : "null";
}

ms_status ms_jsonl_parse(const char *line, size_t length, json_t **out, ms_error *err) {
    if (length >= 3 && memcmp(line, "\xEF\xBB\xBF", 3) == 0) { /* where files with a byte-order mark were joined */
        line += 3;
        length -= 3;
    }
    json_error_t fault; /* as reals, the ids under other keys may have any number of digits */
    json_t *record = json_loadb(line, length, JSON_ALLOW_NUL | JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, &fault);
    if (!record && json_error_code(&fault) == json_error_stack_overflow)
        return ms_fail(err, MS_EDATA, "the line is nested more than 2048 deep, which is the limit");
    if (!record)
        return ms_fail(err, MS_EDATA, "the line is not JSON: %s; each line must be one whole object", fault.text);
    if (!json_is_object(record)) {
        ms_error_set(err, MS_EDATA, "the line is %s; each line must be one whole object", kind_of(record));
        json_decref(record);
        return MS_EDATA;
    }
    *out = record;
    return MS_OK;
}

static ms_text list_keys(json_t *record) {
    ms_text list = {"none"};
    size_t used = 0;
    for (void *at = json_object_iter(record); at && used < sizeof list.text; at = json_object_iter_next(record, at))
        used += (size_t)snprintf(list.text + used, sizeof list.text - used, "%s'%s'", used ? ", " : "",
                                 json_object_iter_key(at));
    return list;
}

ms_status ms_jsonl_text(json_t *record, const char *key, const char **text, size_t *length, ms_error *err) {
    const json_t *value = json_object_get(record, key);
    if (!value)
        return ms_fail(err, MS_EDATA, "there is no key '%s' (the line has %s); mend it, or name other keys", key,
                       list_keys(record).text);
    if (!json_is_string(value))
        return ms_fail(err, MS_EDATA, "'%s' is %s; it must be a string, and may be empty", key, kind_of(value));
    *text = json_string_value(value);
    *length = json_string_length(value);
    return MS_OK;
}
