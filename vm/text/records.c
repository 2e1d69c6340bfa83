#include "vm/text/records.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Where the first value ends, or NULL. Jansson judges what lies before that place. */
static const char *value_end(const char *at, const char *end) {
    int64_t depth = 0;
    for (bool quoted = false; at < end; at++) {
        if (quoted && *at == '\\' && at + 1 < end)
            at++;
        else if (quoted || *at == '"')
            quoted = quoted != (*at == '"');
        else if (*at == '{' || *at == '[')
            depth++;
        else if (depth == 0 && (*at == ',' || *at == '\n'))
            return at;
        else if ((*at == '}' || *at == ']') && --depth <= 0)
            return at + 1;
    }
    return NULL;
}

static const char *record_end(const ms_records *records, const char *text, size_t length) {
    if (records->container == MS_TABLE)
        return ms_csv_row_end(text, length, records->dialect);
    return records->container == MS_JSON_VALUES ? value_end(text, text + length) : memchr(text, '\n', length);
}

static ms_status measure(const ms_records *records, ms_text_input *input, size_t *length, ms_error *err) {
    const char *end;
    while (!(end = record_end(records, input->text, input->length)) && input->length <= MS_MOST_RECORD_BYTES &&
           !input->ended) {
        size_t twice = 2 * input->length + 1;
        MS_TRY(ms_text_input_fill(input, twice < MS_MOST_RECORD_BYTES ? twice : MS_MOST_RECORD_BYTES + 1, err));
    }
    *length = end ? (size_t)(end - input->text) : input->length;
    if (*length > MS_MOST_RECORD_BYTES)
        return ms_fail(err, MS_EDATA,
                       "%s:%" PRId64 ": the record is longer than the limit of %d MiB; look for a quote that is not "
                       "closed, or split a longer text",
                       input->path, input->line, MS_MOST_RECORD_BYTES >> 20);
    if (!end && *length > 0 && records->container == MS_JSON_VALUES) /* it may have swallowed any number of others */
        return ms_fail(err, MS_EDATA,
                       "%s:%" PRId64
                       ": the record does not end: the file is cut short, or a quote or a bracket is not closed",
                       input->path, input->line);
    return MS_OK;
}

static ms_status find_json(ms_records *records, ms_text_input *input, size_t *length, ms_error *err) {
    for (;; ms_text_input_take(input, 1)) {
        MS_TRY(ms_text_input_fill(input, 4, err));
        ms_text_input_drop_mark(input); /* files may have been joined */
        if (input->length == 0 && records->in_array)
            return ms_fail(err, MS_EDATA, "%s:%" PRId64 ": the file ends inside its array, so it is cut short",
                           input->path, input->line);
        if (input->length == 0)
            break;
        bool spans_lines = records->container == MS_JSON_VALUES;
        if (spans_lines && *input->text == (records->in_array ? ']' : '['))
            records->in_array = !records->in_array;
        else if (!ms_is_blank(*input->text) && !(spans_lines && *input->text == ','))
            break;
    }
    return measure(records, input, length, err);
}

static bool is_empty_row(const char *row, size_t length, char separator) {
    for (size_t i = 0; i < length; i++)
        if (row[i] != separator && !ms_is_blank(row[i]))
            return false;
    return true;
}

static ms_status find_row(const ms_records *records, ms_text_input *input, size_t *length, ms_error *err) {
    for (;; ms_text_input_take(input, *length + (*length < input->length))) {
        MS_TRY(measure(records, input, length, err));
        if (input->length == 0 || !is_empty_row(input->text, *length, records->dialect.separator))
            return MS_OK;
    }
}

static char lower(char c) {
    return c >= 'A' && c <= 'Z' ? (char)(c - 'A' + 'a') : c;
}

static bool same_key(const char *a, const char *b) {
    a += strspn(a, " ");
    b += strspn(b, " ");
    while (*a && lower(*a) == lower(*b))
        a++, b++;
    return !a[strspn(a, " ")] && !b[strspn(b, " ")];
}

static ms_status check_columns(const json_t *columns, ms_error *err) {
    json_t *seen = json_object();
    ms_status status = MS_OK;
    for (size_t i = 0; status == MS_OK && i < json_array_size(columns); i++) {
        const char *name = json_string_value(json_array_get(columns, i));
        if (*name && json_object_get(seen, name))
            status = ms_fail(err, MS_EDATA,
                             "two columns are named '%.60s'; the header row needs a different name for each", name);
        else if (json_object_set_nocheck(seen, name, json_null()) != 0)
            status = ms_no_memory(err);
    }
    json_decref(seen);
    return status;
}

static ms_status read_columns(ms_records *records, ms_text_input *input, ms_error *err) {
    size_t length = 0;
    for (; input->line <= records->title_lines; ms_text_input_take(input, 1)) {
        MS_TRY(ms_text_input_fill(input, 1, err));
        if (input->length == 0)
            break;
    }
    MS_TRY(find_row(records, input, &length, err));
    MS_TRY(ms_check_utf8(input->text, length, input->path, input->line, err));
    if (!(records->columns = json_array()))
        return ms_no_memory(err);
    if (ms_csv_split(input->text, length, records->dialect, records->columns, err) != MS_OK ||
        check_columns(records->columns, err) != MS_OK)
        return ms_wrap(err, "%s:%" PRId64, input->path, input->line);
    ms_text_input_take(input, length);
    return MS_OK;
}

ms_status ms_records_find(ms_records *records, ms_text_input *input, size_t *length, ms_error *err) {
    if (records->container != MS_TABLE)
        return find_json(records, input, length, err);
    if (!records->columns)
        MS_TRY(read_columns(records, input, err));
    return find_row(records, input, length, err);
}

void ms_records_release(ms_records *records) {
    json_decref(records->columns);
    records->columns = NULL;
}

static const char *kind_of(const json_t *value) {
    return json_is_object(value)    ? "an object"
           : json_is_array(value)   ? "a list"
           : json_is_string(value)  ? "a string"
           : json_is_number(value)  ? "a number"
           : json_is_boolean(value) ? "a boolean"
                                    : "null";
}

static ms_status parse_json(const char *text, size_t length, json_t **out, ms_error *err) {
    json_error_t fault; /* as reals, the ids under other keys may have any number of digits */
    json_t *record = json_loadb(text, length, JSON_ALLOW_NUL | JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, &fault);
    if (!record && json_error_code(&fault) == json_error_stack_overflow)
        return ms_fail(err, MS_EDATA, "the record is nested more than 2048 deep, which is the limit");
    if (!record)
        return ms_fail(err, MS_EDATA, "the record is not valid JSON: %s; each record must be one complete JSON object",
                       fault.text);
    if (!json_is_object(record)) {
        ms_error_set(err, MS_EDATA, "the record is %s; each record must be a JSON object", kind_of(record));
        json_decref(record);
        return MS_EDATA;
    }
    *out = record;
    return MS_OK;
}

static ms_status name_cells(const json_t *columns, const json_t *cells, json_t *record, ms_error *err) {
    if (json_array_size(cells) != json_array_size(columns))
        return ms_fail(err, MS_EDATA,
                       "the row has %zu cell%s, but the header row has %zu; put quotes around any cell that contains a "
                       "separator or a newline",
                       json_array_size(cells), json_array_size(cells) == 1 ? "" : "s", json_array_size(columns));
    for (size_t i = 0; i < json_array_size(cells); i++)
        if (json_object_set_nocheck(record, json_string_value(json_array_get(columns, i)), json_array_get(cells, i)))
            return ms_no_memory(err);
    return MS_OK;
}

static ms_status parse_row(const ms_records *records, const char *text, size_t length, json_t **out, ms_error *err) {
    json_t *cells = json_array(), *record = json_object();
    ms_status status = ms_csv_split(text, length, records->dialect, cells, err);
    if (status == MS_EDATA && ms_count_newlines(text, length - 1) > 0) /* it may have swallowed other rows */
        status = err->code = MS_EINVAL;
    if (status == MS_OK)
        status = name_cells(records->columns, cells, record, err);
    if (status == MS_OK)
        *out = json_incref(record);
    json_decref(cells);
    json_decref(record);
    return status;
}

ms_status ms_records_parse(const ms_records *records, const char *text, size_t length, json_t **out, ms_error *err) {
    ms_status status = records->container == MS_TABLE ? parse_row(records, text, length, out, err)
                                                      : parse_json(text, length, out, err);
    int64_t lines = status == MS_OK ? 1 : ms_count_newlines(text, length - 1) + 1;
    return lines > 1 ? ms_wrap(err, "in the %" PRId64 " lines that start here", lines) : status;
}

static ms_text list_keys(json_t *record) {
    ms_text list = {"none"};
    size_t used = 0;
    for (void *at = json_object_iter(record); at && used < sizeof list.text; at = json_object_iter_next(record, at))
        used += (size_t)snprintf(list.text + used, sizeof list.text - used, "%s'%s'", used ? ", " : "",
                                 json_object_iter_key(at));
    return list;
}

static const json_t *look_up(json_t *record, const char *key) {
    const json_t *value = json_object_get(record, key);
    for (void *at = json_object_iter(record); at && !value; at = json_object_iter_next(record, at))
        if (same_key(json_object_iter_key(at), key))
            value = json_object_iter_value(at);
    return value;
}

ms_status ms_record_text(json_t *record, ms_field field, const char **text, size_t *length, ms_error *err) {
    const json_t *value = look_up(record, field.key);
    *text = json_is_string(value) ? json_string_value(value) : "";
    *length = json_string_length(value);
    bool absent = !value || json_is_null(value) || (json_is_array(value) && json_array_size(value) == 0);
    if (json_is_string(value) || (field.optional && absent))
        return MS_OK;
    if (!value)
        return ms_fail(
            err, MS_EDATA,
            "there is no key '%s' (the record has %s); fix the record, or choose keys with --json-keys or --pair-keys",
            field.key, list_keys(record).text);
    if (field.optional)
        return ms_fail(err, MS_EDATA,
                       "'%s' belongs to the prompt, but is %s; make it a string, or leave it out with --ignore-keys",
                       field.key, kind_of(value));
    if (json_object_get(json_array_get(value, 0), "role"))
        return ms_fail(err, MS_EDATA, "'%s' is a list of chat messages, but a string is expected here", field.key);
    return ms_fail(err, MS_EDATA, "'%s' is %s; it must be a string", field.key, kind_of(value));
}
