#include "vm/files/manifest.h"

#include "vm/base/hash.h"

#include <inttypes.h>
#include <stdio.h>

void ms_checksum(const void *data, size_t bytes, char digits[MS_CHECKSUM_DIGITS + 1]) {
    snprintf(digits, MS_CHECKSUM_DIGITS + 1, "%016" PRIx64, ms_hash_bytes(0, data, bytes));
}

/* In every version, the first line is {"checksum": "<that of all the lines after it>", */
static bool is_intact(const char *text, size_t length) {
    const char *newline = memchr(text, '\n', length);
    if (!newline)
        return false;
    size_t head = (size_t)(newline + 1 - text);
    char digits[MS_CHECKSUM_DIGITS + 1], line[64];
    ms_checksum(newline + 1, length - head, digits);
    return (size_t)snprintf(line, sizeof line, "{\"checksum\": \"%s\",\n", digits) == head &&
           memcmp(line, text, head) == 0;
}

static ms_status parse_files(ms_manifest *m, const json_t *files, ms_error *err) {
    m->n_files = (int)json_array_size(files);
    if (!(m->files = MS_NEW(&m->pool, const char *, m->n_files + 1)))
        return ms_no_memory(err);
    for (int i = 0; i < m->n_files; i++) {
        m->files[i] = ms_json_string(json_array_get(files, (size_t)i));
        if (!m->files[i] || strchr(m->files[i], '/'))
            return ms_fail(err, MS_EDATA, "each of its shards must be the name of a file beside it");
    }
    return MS_OK;
}

static bool parse_region(const json_t *entry, const ms_desc *whole, ms_region *r) {
    ms_desc offset = {0};
    r->slice.dtype = whole->dtype;
    if (!ms_json_shape(json_object_get(entry, "shape"), &r->slice) || r->slice.ndim != whole->ndim ||
        !ms_json_shape(json_object_get(entry, "offset"), &offset) || offset.ndim != whole->ndim)
        return false;
    for (int d = 0; d < whole->ndim; d++) {
        r->offset[d] = offset.dims[d];
        if (r->offset[d] + r->slice.dims[d] > whole->dims[d])
            return false;
    }
    return ms_json_count(json_object_get(entry, "first"), ms_numel(&r->slice), &r->first) &&
           ms_json_count(json_object_get(entry, "count"), ms_numel(&r->slice) - r->first, &r->count);
}

static ms_status parse_piece(const ms_manifest *m, const json_t *entry, const ms_desc *whole, ms_saved_piece *p,
                             ms_error *err) {
    int64_t file;
    if (!ms_json_count(json_object_get(entry, "shard"), m->n_files - 1, &file))
        return ms_fail(err, MS_EDATA, "a piece is in none of the %d shards", m->n_files);
    p->file = (int)file;
    if (!parse_region(entry, whole, &p->region))
        return ms_fail(err, MS_EDATA, "a piece does not lie within %s", ms_shape_str(whole).text);
    size_t blocks = (ms_region_bytes(&p->region) + (size_t)m->block_bytes - 1) / (size_t)m->block_bytes;
    p->checksums = ms_json_string(json_object_get(entry, "checksums"));
    if (!p->checksums || strlen(p->checksums) != blocks * MS_CHECKSUM_DIGITS)
        return ms_fail(err, MS_EDATA, "a piece lacks its %zu checksums", blocks);
    return MS_OK;
}

static ms_status parse_tensor(ms_manifest *m, const char *key, const json_t *entry, ms_error *err) {
    const json_t *pieces = json_object_get(entry, "pieces");
    const char *dtype = ms_json_string(json_object_get(entry, "dtype"));
    ms_logical_tensor *t = MS_NEW(&m->pool, ms_logical_tensor, 1);
    if (!t || !(t->pieces = MS_NEW(&m->pool, ms_saved_piece, json_array_size(pieces) + 1)) ||
        !ms_names_add(&m->tensors, &m->pool, key, t))
        return ms_no_memory(err);
    if (!dtype || ms_dtype_parse(dtype, &t->desc.dtype, err) != MS_OK ||
        !ms_json_shape(json_object_get(entry, "shape"), &t->desc) || ms_desc_check(&t->desc, err) != MS_OK)
        return ms_fail(err, MS_EDATA, "it needs a dtype, and a shape of at most %d sizes and 2^56 elements",
                       MS_MAX_DIMS);
    int64_t missing = ms_numel(&t->desc);
    for (; (size_t)t->count < json_array_size(pieces) && missing >= 0; t->count++) {
        ms_saved_piece *p = &t->pieces[t->count];
        p->key = key;
        MS_TRY(parse_piece(m, json_array_get(pieces, (size_t)t->count), &t->desc, p, err));
        missing -= p->region.count;
    }
    if (missing != 0)
        return ms_fail(err, MS_EDATA, "its pieces do not add up to %s", ms_shape_str(&t->desc).text);
    return MS_OK;
}

static ms_status parse_body(ms_manifest *m, ms_error *err) {
    json_t *tensors = json_object_get(m->root, "tensors"), *entry;
    if (!ms_json_count(json_object_get(m->root, "block_bytes"), MS_MOST_BLOCK_BYTES, &m->block_bytes) ||
        m->block_bytes == 0 || !json_is_object(tensors))
        return ms_fail(err, MS_EDATA, "it needs its tensors, and block_bytes from 1 to %d", MS_MOST_BLOCK_BYTES);
    MS_TRY(parse_files(m, json_object_get(m->root, "shards"), err));
    const char *key;
    json_object_foreach(tensors, key, entry) {
        if (parse_tensor(m, key, entry, err) != MS_OK)
            return ms_wrap(err, "tensor '%.200s'", key);
    }
    return MS_OK;
}

ms_status ms_manifest_parse(const char *text, size_t length, const char *path, ms_manifest *out, ms_error *err) {
    *out = (ms_manifest){0};
    if (!is_intact(text, length))
        return ms_fail(err, MS_EDATA,
                       "'%s' does not match its checksum: it is damaged, was edited, or is not Moonshard's", path);
    if (ms_json_parse(text, length, JSON_REJECT_DUPLICATES, "it", &out->root, err) != MS_OK)
        return ms_wrap(err, "'%s' is damaged", path);
    const char *format = ms_json_string(json_object_get(out->root, "format"));
    json_int_t version = json_integer_value(json_object_get(out->root, "version"));
    if (!format || strcmp(format, "moonshard") != 0)
        return ms_fail(err, MS_EDATA, "'%s' is not the manifest of a Moonshard checkpoint", path);
    if (version < 1 || version > MS_CHECKPOINT_VERSION)
        return ms_fail(err, MS_EINVAL,
                       "'%s' has format version %lld, but this Moonshard reads versions 1 to %d; upgrade Moonshard",
                       path, version, MS_CHECKPOINT_VERSION);
    return parse_body(out, err) == MS_OK ? MS_OK : ms_wrap(err, "'%s' is damaged", path);
}

void ms_manifest_free(ms_manifest *m) {
    json_decref(m->root);
    ms_pool_free(&m->pool);
    *m = (ms_manifest){0};
}
