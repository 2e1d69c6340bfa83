#include "vm/text/arrow_json.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdbool.h>
#include <string.h>

enum { MOST_DEPTH = 64 };
enum { VALIDITY, VALUES, BYTES }; /* the buffers of an array. The values of a string or a list are offsets */

typedef struct column {
    const ms_arrow_schema *schema;
    const ms_arrow_array *array;
    int depth;
} column;

static bool write_value(column c, int64_t index, FILE *out);

static column child(column c, int64_t number) {
    return (column){c.schema->children[number], c.array->children[number], c.depth + 1};
}

static bool bit(const uint8_t *bits, int64_t at) {
    return bits[at / 8] >> at % 8 & 1;
}

static bool is_null(column c, int64_t index) {
    const ms_arrow_array *a = c.array;
    return index < a->length &&
           (a->n_buffers == 0 || (a->buffers[VALIDITY] && !bit(a->buffers[VALIDITY], a->offset + index)));
}

static int64_t offset_at(const void *offsets, int64_t at, bool wide) {
    return wide ? ((const int64_t *)offsets)[at] : ((const int32_t *)offsets)[at];
}

static void write_string(const char *text, size_t length, FILE *out) {
    putc_unlocked('"', out);
    for (size_t at = 0, end; at < length; at = end + 1) {
        for (end = at; end < length && (unsigned char)text[end] >= ' ' && text[end] != '"' && text[end] != '\\';)
            end++;
        fwrite_unlocked(text + at, 1, end - at, out);
        if (end < length && text[end] == '\n')
            fputs_unlocked("\\n", out);
        else if (end < length && text[end] >= ' ')
            fputs_unlocked(text[end] == '"' ? "\\\"" : "\\\\", out);
        else if (end < length)
            fprintf(out, "\\u%04x", text[end]);
    }
    putc_unlocked('"', out);
}

/* Takes the value, which Jansson does not make of a NaN or of bytes that are no text. */
static void write_or_null(json_t *value, FILE *out) {
    json_dumpf(value ? value : json_null(), out, JSON_ENCODE_ANY);
    json_decref(value);
}

static void write_embedded(const char *text, size_t length, FILE *out) {
    json_t *value = json_loadb(text, length, JSON_ALLOW_NUL | JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL);
    if (!value)
        write_string(text, length, out);
    for (size_t i = 0; value && i < length; i++) /* the text itself keeps its integers */
        putc_unlocked(text[i] == '\n' ? ' ' : text[i], out);
    json_decref(value);
}

static void write_scalar(column c, int64_t at, FILE *out) {
    const ms_arrow_array *array = c.array;
    char format = c.schema->format[0];
    const void *values = array->buffers[VALUES];
    switch (format) {
    case 'b': fputs(bit(values, at) ? "true" : "false", out); break;
    case 'c': fprintf(out, "%d", ((const int8_t *)values)[at]); break;
    case 'C': fprintf(out, "%d", ((const uint8_t *)values)[at]); break;
    case 's': fprintf(out, "%d", ((const int16_t *)values)[at]); break;
    case 'S': fprintf(out, "%d", ((const uint16_t *)values)[at]); break;
    case 'i': fprintf(out, "%" PRId32, ((const int32_t *)values)[at]); break;
    case 'I': fprintf(out, "%" PRIu32, ((const uint32_t *)values)[at]); break;
    case 'l': fprintf(out, "%" PRId64, ((const int64_t *)values)[at]); break;
    case 'L': fprintf(out, "%" PRIu64, ((const uint64_t *)values)[at]); break;
    case 'f': write_or_null(json_real(((const float *)values)[at]), out); break;
    case 'g': write_or_null(json_real(((const double *)values)[at]), out); break;
    case 'u':
    case 'U':
    case 'z':
    case 'Z': {
        bool wide = format == 'U' || format == 'Z';
        int64_t start = offset_at(values, at, wide);
        const char *text = (const char *)array->buffers[BYTES] + start;
        size_t length = (size_t)(offset_at(values, at + 1, wide) - start);
        if (c.schema->flags & MS_ARROW_HOLDS_JSON)
            write_embedded(text, length, out);
        else if (format == 'u' || format == 'U')
            write_string(text, length, out);
        else
            write_or_null(json_stringn(text, length), out);
        break;
    }
    default: fputs("null", out);
    }
}

static bool write_struct(column c, int64_t at, FILE *out) {
    const char *gap = "";
    putc_unlocked('{', out);
    for (int64_t i = 0; i < c.schema->n_children; i++) {
        column member = child(c, i);
        if (c.depth > 0 && is_null(member, at))
            continue;
        fputs_unlocked(gap, out);
        write_string(member.schema->name, strlen(member.schema->name), out);
        putc_unlocked(':', out);
        if (!write_value(member, at, out))
            return false;
        gap = ",";
    }
    putc_unlocked('}', out);
    return true;
}

static bool write_entry(column entries, int64_t index, FILE *out) {
    int64_t at = entries.array->offset + index;
    return write_value(child(entries, 0), at, out) && putc_unlocked(':', out) &&
           write_value(child(entries, 1), at, out);
}

/* A map is an object if its keys are strings, and else a list of its entries. */
static bool write_list(column c, char kind, int64_t at, FILE *out) {
    column items = child(c, 0);
    bool keyed = kind == 'm' && strchr("uU", child(items, 0).schema->format[0]);
    const void *offsets = c.array->buffers[VALUES];
    int64_t first = offset_at(offsets, at, kind == 'L'), end = offset_at(offsets, at + 1, kind == 'L');
    putc_unlocked(keyed ? '{' : '[', out);
    for (int64_t i = first; i < end; i++) {
        fputs_unlocked(i > first ? "," : "", out);
        if (!(keyed ? write_entry : write_value)(items, i, out))
            return false;
    }
    putc_unlocked(keyed ? '}' : ']', out);
    return true;
}

static bool write_value(column c, int64_t index, FILE *out) {
    const char *format = c.schema->format;
    if (index >= c.array->length || c.depth > MOST_DEPTH || c.schema->n_children != c.array->n_children)
        return false;
    int64_t at = c.array->offset + index;
    if (is_null(c, index))
        fputs("null", out);
    else if (strcmp(format, "+s") == 0)
        return write_struct(c, at, out);
    else if (format[0] == '+' && strchr("lLm", format[1]))
        return write_list(c, format[1], at, out);
    else if (format[0] != '+')
        write_scalar(c, at, out);
    else
        return false;
    return true;
}

ms_status ms_arrow_write_row(const ms_arrow_schema *schema, const ms_arrow_array *table, int64_t row, FILE *out,
                             ms_error *err) {
    if (!write_value((column){schema, table, 0}, row, out))
        return ms_fail(err, MS_EDATA,
                       "its columns are inconsistent, or are nested more than %d deep, which is the limit", MOST_DEPTH);
    return MS_OK;
}
