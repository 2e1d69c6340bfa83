/* After the magic, the version and its own length, the header is a Python literal:
 *     {'descr': '<f4', 'fortran_order': False, 'shape': (3, 7), } */
#include "vm/text/npy.h"

#define MAGIC "\x93NUMPY"
enum { MAGIC_BYTES = sizeof MAGIC - 1, LENGTH_AT = MAGIC_BYTES + 2 };

typedef struct cursor {
    const char *at, *end;
} cursor;

static void skip_spaces(cursor *c) {
    while (c->at < c->end && (*c->at == ' ' || *c->at == '\n'))
        c->at++;
}

static bool take(cursor *c, const char *word) {
    skip_spaces(c);
    size_t length = strlen(word);
    if ((size_t)(c->end - c->at) < length || memcmp(c->at, word, length) != 0)
        return false;
    c->at += length;
    return true;
}

/* Only a short one of visible ASCII, so that it is fit for a message. */
static bool take_string(cursor *c, ms_text *out) {
    if (!take(c, "'") && !take(c, "\""))
        return false;
    char quote = c->at[-1];
    size_t length = 0;
    while (c->at<c->end && * c->at != quote && * c->at> ' ' && *c->at <= '~' && length + 1 < sizeof out->text)
        out->text[length++] = *c->at++;
    out->text[length] = '\0';
    return c->at < c->end && *c->at++ == quote;
}

static ms_status malformed(ms_error *err) {
    return ms_fail(err, MS_EDATA, "its header is damaged; save the array again with numpy.save");
}

static ms_status take_type(cursor *c, ms_array *array, ms_error *err) {
    static const struct {
        const char *code, *stored;
    } types[] = {{"b1", "bool"},    {"u1", "uint8"},   {"i1", "int8"},   {"u2", "uint16"},
                 {"i2", "int16"},   {"u4", "uint32"},  {"i4", "int32"},  {"i8", "int64"},
                 {"f2", "float16"}, {"f4", "float32"}, {"f8", "float64"}};
    ms_text descr;
    if (take(c, "["))
        return ms_fail(err, MS_EDATA, "it holds records with named fields; save each field as an array of its own");
    if (!take_string(c, &descr) || !descr.text[0] || !strchr("<>|=", descr.text[0]))
        return malformed(err);
    for (int i = 0; i < MS_COUNT(types); i++) {
        if (strcmp(descr.text + 1, types[i].code) == 0) {
            array->stored = types[i].stored;
            array->item_bytes = (size_t)(types[i].code[1] - '0');
            array->big_endian = descr.text[0] == '>';
            return MS_OK;
        }
    }
    return ms_fail(err, MS_EDATA, "its elements have the type '%s'; convert them with astype to float32 or int64",
                   descr.text);
}

static ms_status take_shape(cursor *c, ms_array *array, ms_error *err) {
    if (!take(c, "("))
        return malformed(err);
    array->ndim = 0;
    while (!take(c, ")")) {
        if (array->ndim == MS_MAX_DIMS)
            return ms_fail(err, MS_EDATA, "it has more than %d dimensions, which is the limit", MS_MAX_DIMS);
        const char *digits = c->at;
        int64_t extent = 0;
        while (c->at < c->end && *c->at >= '0' && *c->at <= '9' && extent <= MS_MAX_ELEMENTS)
            extent = 10 * extent + (*c->at++ - '0');
        if (c->at == digits || extent > MS_MAX_ELEMENTS)
            return malformed(err);
        array->dims[array->ndim++] = extent;
        take(c, "L"); /* Python 2's long integers */
        take(c, ",");
    }
    if (array->ndim == 0)
        array->dims[array->ndim++] = 1;
    return MS_OK;
}

static ms_status take_header(cursor *c, ms_array *array, ms_error *err) {
    if (!take(c, "{"))
        return malformed(err);
    while (!take(c, "}")) {
        ms_text key;
        if (!take_string(c, &key) || !take(c, ":"))
            return malformed(err);
        if (strcmp(key.text, "descr") == 0) {
            MS_TRY(take_type(c, array, err));
        } else if (strcmp(key.text, "shape") == 0) {
            MS_TRY(take_shape(c, array, err));
        } else {
            array->column_major = take(c, "True");
            if (strcmp(key.text, "fortran_order") != 0 || !(array->column_major || take(c, "False")))
                return malformed(err);
        }
        take(c, ",");
    }
    return array->stored && array->ndim > 0 ? MS_OK : malformed(err);
}

ms_status ms_npy_parse(const uint8_t *file, size_t size, ms_array *out, ms_error *err) {
    if (size >= 2 && memcmp(file, "PK", 2) == 0)
        return ms_fail(err, MS_EDATA, "it is an .npz archive; unzip it, and give the .npy files inside");
    if (size < LENGTH_AT + 4 || memcmp(file, MAGIC, MAGIC_BYTES) != 0)
        return ms_fail(err, MS_EDATA, "it is not an .npy file; write it with numpy.save");
    int version = file[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return ms_fail(err, MS_EDATA, "it has the .npy version %d, but only 1 to 3 are supported", version);
    size_t start = LENGTH_AT + (version == 1 ? 2 : 4);
    size_t length = (uint32_t)ms_int32_at(file + LENGTH_AT, 0) & (version == 1 ? UINT16_MAX : UINT32_MAX);
    if (length > size - start)
        return ms_fail(err, MS_EDATA, "it ends inside its header; copy it again");

    ms_array array = {.data = file + start + length};
    MS_TRY(take_header(&(cursor){(const char *)file + start, (const char *)array.data}, &array, err));
    size_t bytes = array.item_bytes, held = size - start - length;
    for (int d = array.ndim - 1; d >= 0; d--) /* from the last, so that a row's size fits even with no rows */
        if (__builtin_mul_overflow(bytes, (size_t)array.dims[d], &bytes) || bytes > (size_t)MS_MAX_ELEMENTS)
            return malformed(err);
    if (bytes != held)
        return ms_fail(err, MS_EDATA, "its shape takes %zu bytes, but %zu follow the header; %s", bytes, held,
                       bytes > held ? "copy it again" : "save one array to each file");
    *out = array;
    return MS_OK;
}
