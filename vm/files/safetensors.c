#include "vm/files/safetensors.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define METADATA "__metadata__"

enum { LENGTH_BYTES = 8 };

static const char *const dtype_words[MS_DTYPE_COUNT] = {
    [MS_F32] = "F32", [MS_BF16] = "BF16", [MS_F16] = "F16", [MS_I64] = "I64", [MS_I32] = "I32", [MS_BOOL] = "BOOL"};

static ms_status read_header(ms_safetensors *s, int64_t *data_start, ms_error *err) {
    uint64_t length;
    MS_TRY(ms_file_read(&s->file, 0, &length, LENGTH_BYTES, err));
    length = le64toh(length);
    if (length > MS_SAFETENSORS_MOST_HEADER || (int64_t)length > s->file.size - LENGTH_BYTES)
        return ms_fail(err, MS_EDATA,
                       "'%s' is truncated or is not a safetensors file: it has %" PRId64
                       " bytes, but starts with a header length of %" PRIu64 " (the limit is %d)",
                       s->file.path, s->file.size, length, MS_SAFETENSORS_MOST_HEADER);
    ms_path name;
    MS_TRY(ms_path_format(&name, err, "the header of '%s'", s->file.path));
    char *text = malloc(length + 1);
    ms_status status = text ? ms_file_read(&s->file, LENGTH_BYTES, text, length, err) : ms_no_memory(err);
    if (status == MS_OK)
        status = ms_json_parse(text, length, JSON_REJECT_DUPLICATES, name.text, &s->header, err);
    free(text);
    if (status == MS_OK && !json_is_object(s->header))
        return ms_fail(err, MS_EDATA, "%s is not a JSON object", name.text);
    *data_start = LENGTH_BYTES + (int64_t)length;
    return status;
}

static ms_status parse_tensor(const json_t *entry, int64_t data_start, ms_stored_tensor *t, ms_error *err) {
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t begin, end;
    t->foreign = ms_json_string(json_object_get(entry, "dtype"));
    if (!t->foreign || !ms_json_shape(json_object_get(entry, "shape"), &t->desc) || json_array_size(offsets) != 2 ||
        !ms_json_count(json_array_get(offsets, 1), INT64_MAX / 2, &end) ||
        !ms_json_count(json_array_get(offsets, 0), end, &begin))
        return ms_fail(err, MS_EDATA, "it needs a dtype, a shape of at most %d sizes, and two data_offsets in order",
                       MS_MAX_DIMS);
    MS_TRY(ms_desc_check(&t->desc, err));
    t->offset = data_start + begin;
    t->bytes = end - begin;
    for (ms_dtype dtype = 0; t->foreign && dtype < MS_DTYPE_COUNT; dtype++)
        if (strcmp(t->foreign, dtype_words[dtype]) == 0) {
            t->desc.dtype = dtype;
            t->foreign = NULL;
        }
    if (!t->foreign && (size_t)t->bytes != ms_desc_bytes(&t->desc))
        return ms_fail(err, MS_EDATA, "%s takes %zu bytes, but its data_offsets give %" PRId64,
                       ms_desc_str(&t->desc).text, ms_desc_bytes(&t->desc), t->bytes);
    return MS_OK;
}

static int by_offset(const void *a, const void *b) {
    const ms_stored_tensor *x = a, *y = b;
    if (x->offset != y->offset)
        return x->offset < y->offset ? -1 : 1;
    return x->bytes != y->bytes ? (x->bytes < y->bytes ? -1 : 1) : strcmp(x->name, y->name);
}

static ms_status index_names(ms_safetensors *s, ms_error *err) {
    for (ms_stored_tensor *t = s->tensors; t < s->tensors + s->count; t++)
        if (!ms_names_add(&s->by_name, &s->pool, t->name, t))
            return ms_no_memory(err);
    return MS_OK;
}

static ms_status check_tiling(const ms_safetensors *s, int64_t at, ms_error *err) {
    for (const ms_stored_tensor *t = s->tensors; t < s->tensors + s->count; at += t++->bytes)
        if (t->offset != at)
            return ms_fail(err, MS_EDATA, "'%s' is damaged: tensor '%s' %s", s->file.path, t->name,
                           t->offset < at ? "overlaps another" : "follows a gap");
    if (at != s->file.size)
        return ms_fail(err, MS_EDATA, "'%s' is %s: it has %" PRId64 " bytes, but its header describes %" PRId64,
                       s->file.path, at > s->file.size ? "cut short" : "damaged", s->file.size, at);
    return MS_OK;
}

ms_status ms_safetensors_open(const char *path, ms_safetensors *out, ms_error *err) {
    *out = (ms_safetensors){0};
    int64_t data_start = 0;
    MS_TRY(ms_file_open(path, &out->file, err));
    MS_TRY(read_header(out, &data_start, err));
    if (!(out->tensors = MS_NEW(&out->pool, ms_stored_tensor, json_object_size(out->header) + 1)))
        return ms_no_memory(err);
    const char *name;
    json_t *entry;
    json_object_foreach(out->header, name, entry) {
        if (strcmp(name, METADATA) == 0)
            continue;
        ms_stored_tensor *t = &out->tensors[out->count++];
        t->name = name;
        if (parse_tensor(entry, data_start, t, err) != MS_OK)
            return ms_wrap(err, "'%s' is damaged: tensor '%.200s'", path, name);
    }
    qsort(out->tensors, (size_t)out->count, sizeof *out->tensors, by_offset);
    MS_TRY(check_tiling(out, data_start, err));
    return index_names(out, err);
}

void ms_safetensors_close(ms_safetensors *s) {
    ms_file_close(&s->file);
    json_decref(s->header);
    ms_pool_free(&s->pool);
    *s = (ms_safetensors){0};
}

const char *ms_safetensors_metadata(const ms_safetensors *s, const char *key) {
    return ms_json_string(json_object_get(json_object_get(s->header, METADATA), key));
}

ms_status ms_safetensors_find(const ms_safetensors *s, const char *name, ms_stored_tensor **out, ms_error *err) {
    if (!(*out = ms_names_get(&s->by_name, name)))
        return ms_fail(err, MS_EDATA, "'%s' has no tensor '%s'", s->file.path, name);
    if ((*out)->foreign)
        return ms_fail(err, MS_EDTYPE, "'%s' stores '%s' as %.40s; Moonshard reads F32, BF16, F16, I64, I32 and BOOL",
                       s->file.path, name, (*out)->foreign);
    return MS_OK;
}

ms_status ms_safetensors_read(const ms_safetensors *s, const ms_stored_tensor *t, int dim, int64_t first, int64_t count,
                              void *data, ms_error *err) {
    int64_t runs = 1, run = t->bytes, stride = 0, start = t->offset;
    if (t->bytes > 0 && dim >= 0 && count < t->desc.dims[dim]) {
        runs = count > 0 ? ms_span(&t->desc, 0, dim) : 0;
        stride = t->bytes / ms_span(&t->desc, 0, dim);
        run = stride / t->desc.dims[dim] * count;
        start += stride / t->desc.dims[dim] * first;
    }
    uint8_t *bytes = data;
    for (int64_t i = 0; i < runs; i++)
        MS_TRY(ms_file_read(&s->file, start + i * stride, bytes + i * run, (size_t)run, err));
    for (int64_t i = 0; t->desc.dtype == MS_BOOL && i < runs * run; i++)
        bytes[i] = bytes[i] != 0;
    return MS_OK;
}

static ms_status add_tensor(ms_safetensors *s, const ms_stored_tensor *given, int64_t *at, ms_error *err) {
    if (json_object_get(s->header, given->name) || strcmp(given->name, METADATA) == 0)
        return ms_fail(err, MS_EINVAL, "the tensor name '%s' is repeated or reserved", given->name);
    ms_stored_tensor *t = &s->tensors[s->count++];
    *t = (ms_stored_tensor){ms_pool_string(&s->pool, given->name), given->desc, .offset = *at,
                            .bytes = (int64_t)ms_desc_bytes(&given->desc)};
    if (!t->name || __builtin_add_overflow(*at, t->bytes, at))
        return ms_no_memory(err);
    json_t *shape = json_array();
    for (int d = 0; d < t->desc.ndim; d++)
        if (json_array_append_new(shape, json_integer(t->desc.dims[d])) != 0) {
            json_decref(shape);
            return ms_no_memory(err);
        }
    json_t *entry = json_pack("{ss so s[II]}", "dtype", dtype_words[t->desc.dtype], "shape", shape, "data_offsets",
                              (json_int_t)t->offset, (json_int_t)*at);
    if (json_object_set_new(s->header, t->name, entry) != 0)
        return ms_fail(err, MS_EINVAL, "the name '%s' is not UTF-8", t->name);
    return MS_OK;
}

/* Spaces pad it to a multiple of 8 bytes. */
static ms_status write_header(ms_safetensors *s, ms_error *err) {
    size_t length = json_dumpb(s->header, NULL, 0, JSON_COMPACT), padded = (length + 7) / 8 * 8;
    if (padded > MS_SAFETENSORS_MOST_HEADER)
        return ms_fail(err, MS_EINVAL, "%d tensors are too many for '%s'", s->count, s->file.path);
    char *text = MS_NEW(&s->pool, char, LENGTH_BYTES + padded);
    if (!text || length == 0)
        return ms_no_memory(err);
    memcpy(text, &(uint64_t){htole64(padded)}, LENGTH_BYTES);
    memset(text + LENGTH_BYTES, ' ', padded);
    json_dumpb(s->header, text + LENGTH_BYTES, length, JSON_COMPACT);
    for (int i = 0; i < s->count; i++)
        s->tensors[i].offset += LENGTH_BYTES + (int64_t)padded;
    return ms_file_write(&s->file, 0, text, LENGTH_BYTES + padded, err);
}

/* A copy whose keys are in one order, so that equal contents make equal files. NULL when out of memory. */
static json_t *sorted(const json_t *object) {
    char *text = json_dumps(object, JSON_SORT_KEYS);
    json_t *copy = text ? json_loads(text, JSON_ALLOW_NUL, NULL) : NULL;
    free(text);
    return copy;
}

ms_status ms_safetensors_create(const char *path, const ms_stored_tensor *tensors, int count, json_t *metadata,
                                ms_safetensors *out, ms_error *err) {
    *out = (ms_safetensors){.header = json_object()};
    out->tensors = MS_NEW(&out->pool, ms_stored_tensor, count + 1);
    if (!out->header || !out->tensors ||
        (metadata && json_object_set_new(out->header, METADATA, sorted(metadata)) != 0))
        return ms_no_memory(err);
    int64_t at = 0;
    for (size_t width = 8; width > 0; width /= 2) /* wider dtypes first, so that every tensor is aligned */
        for (int i = 0; i < count; i++)
            if (ms_dtype_size(tensors[i].desc.dtype) == width && add_tensor(out, &tensors[i], &at, err) != MS_OK)
                return ms_wrap(err, "cannot write '%s'", path);
    MS_TRY(index_names(out, err));
    MS_TRY(ms_file_create(path, &out->file, err));
    return write_header(out, err);
}

ms_status ms_safetensors_append(ms_safetensors *s, ms_stored_tensor *t, const void *data, size_t bytes, ms_error *err) {
    if (bytes > (size_t)(t->bytes - t->written))
        return ms_fail(err, MS_ESHAPE, "cannot write '%s': '%s' was given more elements than %s has", s->file.path,
                       t->name, ms_shape_str(&t->desc).text);
    MS_TRY(ms_file_write(&s->file, t->offset + t->written, data, bytes, err));
    t->written += (int64_t)bytes;
    return MS_OK;
}

ms_status ms_safetensors_commit(ms_safetensors *s, ms_error *err) {
    for (const ms_stored_tensor *t = s->tensors; t < s->tensors + s->count; t++)
        if (t->written < t->bytes)
            return ms_fail(err, MS_EINVAL, "cannot finish '%s': '%s' has %" PRId64 " of its %" PRId64 " bytes",
                           s->file.path, t->name, t->written, t->bytes);
    return ms_file_commit(&s->file, err);
}
