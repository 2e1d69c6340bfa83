/* The two containers of torch.save. Each holds a pickle, and the raw storages that its tensors are views of. */
#include "vm/files/file.h"
#include "vm/files/torch_private.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static const ms_torch_type TYPES[] = {
    {"float32", "torch.FloatStorage", 4},
    {"float16", "torch.HalfStorage", 2},
    {"bfloat16", "torch.BFloat16Storage", 2},
    {"float64", "torch.DoubleStorage", 8},
    {"int64", "torch.LongStorage", 8},
    {"int32", "torch.IntStorage", 4},
    {"int16", "torch.ShortStorage", 2},
    {"int8", "torch.CharStorage", 1},
    {"uint8", "torch.ByteStorage", 1},
    {"uint8", "torch.storage.UntypedStorage", 1},
    {"bool", "torch.BoolStorage", 1},
    {"complex64", "torch.ComplexFloatStorage", 8},
    {"complex128", "torch.ComplexDoubleStorage", 16},
    {"uint16", "", 2},
    {"uint32", "", 4},
    {"uint64", "", 8},
    {"float8_e4m3fn", "", 1},
    {"float8_e5m2", "", 1},
};

const ms_torch_type *ms_torch_find_type(const char *name) {
    for (int i = 0; i < MS_COUNT(TYPES) && strncmp(name, "torch.", 6) == 0; i++)
        if (strcmp(name, TYPES[i].storage_class) == 0 || strcmp(name + 6, TYPES[i].dtype) == 0)
            return &TYPES[i];
    return NULL;
}

#define cut_short(err) ms_fail(err, MS_EIO, "the file ends too early; it may be a partial copy")

/* The next bytes of the open member, or of the older container. */
static ms_status read_next(void *source, void *to, size_t bytes, ms_error *err) {
    ms_torch *file = source;
    int64_t got = file->zip ? zip_fread(file->member, to, bytes) : (int64_t)fread_unlocked(to, 1, bytes, file->stream);
    if (got < 0 || (file->stream && ferror_unlocked(file->stream)))
        return ms_fail(err, MS_EIO, "%s", file->zip ? zip_file_strerror(file->member) : strerror(errno));
    return (size_t)got == bytes ? MS_OK : cut_short(err);
}

static ms_status open_member(ms_torch *file, int64_t index, ms_error *err) {
    if (file->member)
        zip_fclose(file->member);
    file->member = zip_fopen_index(file->zip, (zip_uint64_t)index, 0);
    return file->member ? MS_OK : ms_fail(err, MS_EIO, "%s", zip_strerror(file->zip));
}

ms_status ms_torch_select(ms_torch *file, int storage, ms_error *err) {
    return file->zip ? open_member(file, file->storages[storage].place, err) : MS_OK;
}

ms_status ms_torch_read_bytes(ms_torch *file, int storage, int64_t at, void *to, size_t bytes, ms_error *err) {
    if (file->zip ? zip_fseek(file->member, at, SEEK_SET)
                  : fseeko(file->stream, file->storages[storage].place + at, SEEK_SET))
        return ms_fail(err, MS_EIO, "%s", file->zip ? zip_file_strerror(file->member) : strerror(errno));
    return read_next(file, to, bytes, err);
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const ms_torch_storage *)a)->key, ((const ms_torch_storage *)b)->key);
}

static ms_torch_storage *find_key(const ms_torch *file, const char *key) {
    return bsearch(&(ms_torch_storage){.key = key}, file->storages, (size_t)file->storage_count, sizeof *file->storages,
                   compare_keys);
}

enum { ID_CLASS = 1, ID_KEY, ID_DEVICE, ID_ELEMENTS, ID_WINDOW };

int ms_torch_find_storage(const ms_torch *file, const ms_pickle_value *persistent) {
    return (int)(find_key(file, persistent->arguments->items[ID_KEY]->text) - file->storages);
}

static ms_status describe_storage(const ms_pickle_value *id, ms_torch_storage *out, ms_error *err) {
    const ms_pickle_value *class = ms_torch_item(id, ID_CLASS, MS_PICKLE_GLOBAL);
    const ms_pickle_value *key = ms_torch_item(id, ID_KEY, MS_PICKLE_TEXT);
    const ms_pickle_value *elements = ms_torch_item(id, ID_ELEMENTS, MS_PICKLE_INTEGER);
    if (!class || !key || !elements || elements->integer < 0 || elements->integer > MS_MAX_ELEMENTS ||
        strnlen(key->text, MS_TORCH_MAX_NAME) == MS_TORCH_MAX_NAME || ms_torch_item(id, ID_WINDOW, MS_PICKLE_LIST))
        return ms_fail(err, MS_EIO, "the pickle refers to something other than a storage; save a state_dict()");
    const ms_torch_type *type = ms_torch_find_type(class->text);
    if (!type)
        return ms_fail(err, MS_EIO, "storages of the class %s cannot be read", class->text);
    *out = (ms_torch_storage){key->text, type, elements->integer * type->bytes, -1};
    return MS_OK;
}

/* Reads the saved object, and lists the storages that it names. */
static ms_status read_object(ms_torch *file, ms_error *err) {
    MS_TRY(ms_unpickle(read_next, file, &file->pool, &file->pickle, err));
    int count = file->pickle.persistent_count;
    if (count > MS_TORCH_MAX_NAMES)
        return ms_fail(err, MS_EIO, "it has more than %d tensors, which is the limit", MS_TORCH_MAX_NAMES);
    ms_torch_storage *all = file->storages = MS_NEW(&file->pool, ms_torch_storage, count);
    if (!all)
        return ms_no_memory(err);
    for (int i = 0; i < count; i++)
        MS_TRY(describe_storage(file->pickle.persistent[i]->arguments, &all[i], err));
    qsort(all, (size_t)count, sizeof *all, compare_keys);
    for (int i = 0; i < count; i++) {
        const ms_torch_storage *last = file->storage_count ? &all[file->storage_count - 1] : NULL;
        if (!last || compare_keys(last, &all[i]) != 0)
            all[file->storage_count++] = all[i];
        else if (last->type != all[i].type || last->bytes != all[i].bytes)
            return ms_fail(err, MS_EIO, "storage '%s' is described in two ways", last->key);
    }
    return MS_OK;
}

#define big_endian(err) ms_fail(err, MS_EIO, "it was saved on a big-endian machine, and cannot be read here")

/* Members lie under one folder, which is named after the file as it was saved. */
static int64_t find_member(const ms_torch *file, const char *name, const char *key) {
    const char *first = zip_get_name(file->zip, 0, ZIP_FL_ENC_RAW);
    char path[3 * MS_TORCH_MAX_NAME];
    if (!first)
        return -1;
    snprintf(path, sizeof path, "%.*s/%s%s", (int)strcspn(first, "/"), first, name, key);
    return zip_name_locate(file->zip, path, ZIP_FL_ENC_RAW);
}

static ms_status check_member(const ms_torch *file, int64_t index, int64_t bytes, ms_error *err) {
    zip_stat_t about;
    if (zip_stat_index(file->zip, (zip_uint64_t)index, 0, &about) != 0)
        return ms_fail(err, MS_EIO, "%s", zip_strerror(file->zip));
    if (about.comp_method != ZIP_CM_STORE)
        return ms_fail(err, MS_EIO, "%s is compressed, which torch.save never does; repack with zip -0", about.name);
    if (about.size < (uint64_t)bytes || about.comp_size != about.size)
        return ms_fail(err, MS_EIO, "%s should hold %" PRId64 " bytes, but has %" PRIu64, about.name, bytes,
                       (uint64_t)about.comp_size);
    return MS_OK;
}

static ms_status read_zip(ms_torch *file, ms_error *err) {
    int64_t object = find_member(file, "data.pkl", ""), order = find_member(file, "byteorder", "");
    if (object < 0)
        return ms_fail(err, MS_EIO, "this zip file has no data.pkl, so torch.save did not write it; unpack it first");
    if (order >= 0) {
        char initial;
        MS_TRY(open_member(file, order, err));
        MS_TRY(read_next(file, &initial, 1, err));
        if (initial != 'l')
            return big_endian(err);
    }
    MS_TRY(check_member(file, object, 0, err));
    MS_TRY(open_member(file, object, err));
    MS_TRY(read_object(file, err));
    for (int i = 0; i < file->storage_count; i++) {
        ms_torch_storage *storage = &file->storages[i];
        storage->place = find_member(file, "data/", storage->key);
        if (storage->place >= 0)
            MS_TRY(check_member(file, storage->place, storage->bytes, err));
    }
    return MS_OK;
}

#ifndef ZIP_ER_TRUNCATED_ZIP /* before libzip 1.11 */
#define ZIP_ER_TRUNCATED_ZIP 35
#endif

static ms_status open_zip(ms_torch *file, ms_error *err) {
    zip_error_t why;
    zip_error_init(&why);
    (void)fclose(file->stream);
    file->stream = NULL;
    zip_source_t *source =
        zip_source_file_create(file->path, (zip_uint64_t)file->start, file->bytes ? file->bytes : -1, &why);
    file->zip = source ? zip_open_from_source(source, ZIP_RDONLY, &why) : NULL;
    if (file->zip)
        return read_zip(file, err);
    zip_source_free(source);
    int code = zip_error_code_zip(&why);
    if (code == ZIP_ER_NOZIP || code == ZIP_ER_TRUNCATED_ZIP) /* it starts as one, so its directory is cut off */
        return cut_short(err);
    ms_error_set(err, MS_EIO, "%s", zip_error_strerror(&why));
    zip_error_fini(&why);
    return MS_EIO;
}

static ms_status check_system(const ms_pickle_value *system, ms_error *err) {
    for (int i = 0; system->kind == MS_PICKLE_DICT && i < system->count; i += 2) {
        const ms_pickle_value *key = system->items[i], *value = system->items[i + 1];
        if (key->kind == MS_PICKLE_TEXT && strcmp(key->text, "little_endian") == 0 && !value->integer)
            return big_endian(err);
    }
    return MS_OK;
}

/* Five pickles: a magic number, a version, the system, the object and the storages' keys. Then each storage, after a
 * count of its elements. */
static ms_status read_legacy(ms_torch *file, int64_t size, ms_error *err) {
    ms_pickle other;
    rewind(file->stream);
    for (int i = 0; i < 3; i++)
        MS_TRY(ms_unpickle(read_next, file, &file->pool, &other, err));
    MS_TRY(check_system(other.root, err));
    MS_TRY(read_object(file, err));
    MS_TRY(ms_unpickle(read_next, file, &file->pool, &other, err));
    for (int i = 0; i < other.root->count; i++) {
        const ms_pickle_value *key = ms_torch_item(other.root, i, MS_PICKLE_TEXT);
        ms_torch_storage *storage = key ? find_key(file, key->text) : NULL;
        int64_t elements;
        MS_TRY(read_next(file, &elements, sizeof elements, err));
        if (!storage || elements != storage->bytes / storage->type->bytes)
            return ms_fail(err, MS_EIO, "its storages are not those that its pickle describes");
        storage->place = ftello(file->stream);
        if (storage->bytes > size - storage->place || fseeko(file->stream, storage->bytes, SEEK_CUR) != 0)
            return cut_short(err);
    }
    return MS_OK;
}

ms_status ms_torch_open_container(ms_torch *file, ms_error *err) {
    static const char MAGIC[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    char start[64] = {0};
    struct stat about;
    if (stat(file->path, &about) == 0 && !S_ISREG(about.st_mode))
        return ms_fail(err, MS_EIO, "it is not a regular file");
    file->stream = fopen(file->path, "rbe");
    if (!file->stream || fstat(fileno(file->stream), &about) != 0)
        return ms_fail(err, MS_EIO, "%s", strerror(errno));
    if (file->start < 0 || file->bytes < 0 || file->bytes > about.st_size - file->start ||
        fseeko(file->stream, file->start, SEEK_SET) != 0)
        return cut_short(err);
    size_t got = fread(start, 1, sizeof start, file->stream);
    MS_TRY(ms_refuse_lfs_pointer(basename(file->path), start, got, err));
    if (memcmp(start, "PK\3\4", 4) == 0)
        MS_TRY(open_zip(file, err));
    else if (file->bytes)
        return ms_fail(err, MS_EIO, "the chunk at byte %" PRId64 " is damaged, or is from another save", file->start);
    else if (memmem(start, got, MAGIC, sizeof MAGIC - 1))
        MS_TRY(read_legacy(file, about.st_size, err));
    else
        return ms_fail(err, MS_EIO, "torch.save did not write this file");
    for (int i = 0; i < file->storage_count; i++)
        if (file->storages[i].place < 0)
            return ms_fail(err, MS_EIO, "storage '%s' is missing", file->storages[i].key);
    return MS_OK;
}

/* libzip compares the checksum when it reaches a member's end. */
static ms_status verify_member(ms_torch *file, int64_t index, bool *checked, ms_error *err) {
    zip_stat_t about;
    MS_TRY(check_member(file, index, 0, err));
    if (zip_stat_index(file->zip, (zip_uint64_t)index, 0, &about) != 0 || about.crc == 0)
        return MS_OK; /* PyTorch can be told to write none */
    *checked = true;
    MS_TRY(open_member(file, index, err));
    char buffer[1 << 16];
    int64_t got;
    do
        got = zip_fread(file->member, buffer, sizeof buffer);
    while (got > 0);
    return got == 0 ? MS_OK : ms_fail(err, MS_EIO, "%s is damaged: %s", about.name, zip_file_strerror(file->member));
}

ms_status ms_torch_verify(ms_torch *file, bool *checked, atomic_bool *interrupt, ms_error *err) {
    *checked = false;
    for (int64_t i = 0; file->zip && i < zip_get_num_entries(file->zip, 0); i++) {
        MS_TRY(ms_check_interrupt(interrupt, err));
        if (verify_member(file, i, checked, err) != MS_OK)
            return ms_wrap(err, "%s", file->path);
    }
    return MS_OK;
}
