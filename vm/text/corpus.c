#include "vm/text/corpus.h"

#include "vm/files/file.h"
#include "vm/text/npy.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { VERIFIED_AT_ONCE = 1 << 16 };

/* It holds no descriptor, since a blend may have thousands of files. */
typedef struct mapping {
    char *path;
    uint8_t *data; /* NULL if the file is empty */
    size_t size;
    ino_t inode;
} mapping;

struct ms_corpus {
    mapping data, table;
    ms_array array;
    ms_index index;
};

static ms_status map_open(const ms_file *opened, mapping *file, ms_error *err) {
    struct stat about;
    if (!(file->path = strdup(opened->path)))
        return ms_no_memory(err);
    file->size = (size_t)opened->size;
    void *data = file->size > 0 ? mmap(NULL, file->size, PROT_READ, MAP_SHARED, opened->descriptor, 0) : NULL;
    file->data = data == MAP_FAILED ? NULL : data;
    if (data == MAP_FAILED || fstat(opened->descriptor, &about) != 0)
        return ms_file_error(err, "map", file->path);
    file->inode = about.st_ino;
    return MS_OK;
}

static ms_status map(const char *path, const char *suffix, mapping *file, ms_error *err) {
    ms_path whole;
    ms_file opened;
    MS_TRY(ms_path_format(&whole, err, "%s%s", path, suffix));
    MS_TRY(ms_file_open(whole.text, &opened, err));
    ms_status status = map_open(&opened, file, err);
    ms_file_close(&opened);
    return status;
}

static void unmap(mapping *file) {
    if (file->data)
        munmap(file->data, file->size);
    free(file->path);
}

/* llm.c: 256 int32, which are a magic number, a version, the count and zeros; then the tokens. */
static ms_status parse_llmc(const uint8_t *file, size_t size, ms_array *out, ms_error *err) {
    enum { HEADER = 1024, GPT2 = 20240520, GPT2_VERSION = 1, LLAMA3 = 20240801, LLAMA3_VERSION = 7 };
    int32_t magic = file && size >= HEADER ? ms_int32_at(file, 0) : 0;
    if (magic != GPT2 && magic != LLAMA3)
        return ms_fail(err, MS_EDATA, "it does not have a complete llm.c header for GPT-2's or Llama 3's tokens");
    bool wide = magic == LLAMA3;
    int32_t version = ms_int32_at(file, 1), known = wide ? LLAMA3_VERSION : GPT2_VERSION;
    if (version != known)
        return ms_fail(err, MS_EDATA, "it has llm.c's version %d, but only %d is supported", version, known);
    size_t count = (uint32_t)ms_int32_at(file, 2), item = wide ? 4 : 2;
    if (count * item != size - HEADER)
        return ms_fail(err, MS_EDATA, "its %zu tokens take %zu bytes, but %zu follow the header; copy it again", count,
                       count * item, size - HEADER);
    *out = (ms_array){file + HEADER, wide ? "uint32" : "uint16", item, .ndim = 1, .dims = {(int64_t)count}};
    return MS_OK;
}

static ms_status read_index(const mapping *table, ms_index *index, ms_error *err) {
    MS_TRY(ms_index_parse(table->data, table->size, index, err));
    for (int64_t from = 0; from < index->sequences || from < index->documents; from += VERIFIED_AT_ONCE) {
        MS_TRY(ms_index_verify(index, from, from + VERIFIED_AT_ONCE, err));
        madvise(table->data, table->size, MADV_DONTNEED);
    }
    return MS_OK;
}

static ms_status open_indexed(ms_corpus *corpus, const char *prefix, ms_error *err) {
    MS_TRY(map(prefix, ".idx", &corpus->table, err));
    if (read_index(&corpus->table, &corpus->index, err) != MS_OK)
        return ms_wrap(err, "'%s'", corpus->table.path);
    MS_TRY(map(prefix, ".bin", &corpus->data, err));
    corpus->array = corpus->index.tokens;
    corpus->array.data = corpus->data.data;
    size_t bytes = (size_t)corpus->array.dims[0] * corpus->array.item_bytes;
    if (bytes != corpus->data.size)
        return ms_fail(err, MS_EDATA, "'%s' has %zu bytes, but its .idx file lists %zu; copy or make both again",
                       corpus->data.path, corpus->data.size, bytes);
    return MS_OK;
}

static ms_status open_single(ms_corpus *corpus, const char *path, ms_corpus_format format, ms_error *err) {
    MS_TRY(map(path, "", &corpus->data, err));
    const mapping *file = &corpus->data;
    if (format == MS_CORPUS_BYTES)
        corpus->array = (ms_array){file->data, "uint8", 1, .ndim = 1, .dims = {(int64_t)file->size}};
    else if ((format == MS_CORPUS_NPY ? ms_npy_parse : parse_llmc)(file->data, file->size, &corpus->array, err))
        return ms_wrap(err, "'%s'", path);
    return MS_OK;
}

ms_status ms_corpus_open(const char *path, ms_corpus_format format, ms_corpus **out, ms_error *err) {
    ms_corpus *corpus = calloc(1, sizeof *corpus);
    if (!corpus)
        return ms_no_memory(err);
    ms_status status =
        format == MS_CORPUS_INDEXED ? open_indexed(corpus, path, err) : open_single(corpus, path, format, err);
    if (status != MS_OK) {
        ms_corpus_free(corpus);
        return status;
    }
    if (corpus->data.data) /* samples are scattered, so reading around them is wasted */
        madvise(corpus->data.data, corpus->data.size, MADV_RANDOM);
    *out = corpus;
    return MS_OK;
}

void ms_corpus_free(ms_corpus *corpus) {
    if (!corpus)
        return;
    unmap(&corpus->data);
    unmap(&corpus->table);
    free(corpus);
}

const ms_array *ms_corpus_array(const ms_corpus *corpus) {
    return &corpus->array;
}

const ms_index *ms_corpus_index(const ms_corpus *corpus) {
    return corpus->table.path ? &corpus->index : NULL;
}

/* A file that was removed or replaced lives on in the mapping. */
static ms_status check_size(const mapping *file, ms_error *err) {
    struct stat now;
    if (file->path && stat(file->path, &now) == 0 && now.st_ino == file->inode && (size_t)now.st_size < file->size)
        return ms_fail(err, MS_EIO, "'%s' is now shorter than the %zu bytes it had; leave it unchanged while training",
                       file->path, file->size);
    return MS_OK;
}

ms_status ms_corpus_check(const ms_corpus *corpus, ms_error *err) {
    MS_TRY(check_size(&corpus->data, err));
    return check_size(&corpus->table, err);
}

void ms_corpus_read(const ms_corpus *corpus, int64_t first, int64_t count, uint8_t *out) {
    const ms_array *array = &corpus->array;
    size_t page = (size_t)sysconf(_SC_PAGESIZE), row = ms_array_row_bytes(array), bytes = (size_t)count * row;
    if (bytes > page && !array->column_major) {
        size_t start = (size_t)(array->data - corpus->data.data) + (size_t)first * row;
        madvise(corpus->data.data + start - start % page, bytes + start % page, MADV_WILLNEED);
    }
    ms_array_read(array, first, count, out);
}
