/* An index has three tables, whose lengths are known only at the end. The first grows in place, and the other two in
 * drafts that the commit appends to it. */
#include "vm/files/file.h"
#include "vm/text/indexed.h"

#include <stdlib.h>
#include <unistd.h>

enum { BUFFER_BYTES = 1 << 18, LEAST_WIDE_VOCABULARY = 65500 };
enum { TOKENS, INDEX, OFFSETS, FIRSTS, STREAMS };

typedef struct stream {
    ms_file file;
    int64_t written;
    size_t held;
    uint8_t buffer[BUFFER_BYTES];
} stream;

struct ms_index_writer {
    stream streams[STREAMS];
    size_t item_bytes;
    int64_t sequences, documents;
    int64_t offset; /* of the open sequence, in bytes */
    int32_t length; /* its tokens so far */
};

static ms_status flush(stream *s, ms_error *err) {
    MS_TRY(ms_file_write(&s->file, s->written, s->buffer, s->held, err));
    s->written += (int64_t)s->held;
    s->held = 0;
    return MS_OK;
}

static ms_status put(stream *s, const void *value, size_t bytes, ms_error *err) {
    if (s->held + bytes > BUFFER_BYTES)
        MS_TRY(flush(s, err));
    memcpy(s->buffer + s->held, value, bytes);
    s->held += bytes;
    return MS_OK;
}

static ms_status start(ms_index_writer *w, const char *prefix, ms_error *err) {
    static const char *const suffixes[STREAMS] = {"bin", "idx", "offsets", "documents"};
    for (int i = 0; i < STREAMS; i++) {
        ms_path path;
        MS_TRY(ms_path_format(&path, err, "%s.%s", prefix, suffixes[i]));
        MS_TRY(ms_file_create(path.text, &w->streams[i].file, err));
    }
    w->streams[INDEX].written = MS_INDEX_HEADER;
    return put(&w->streams[FIRSTS], &w->sequences, sizeof w->sequences, err);
}

ms_status ms_index_writer_new(const char *prefix, int32_t vocabulary, ms_index_writer **out, ms_error *err) {
    ms_index_writer *w = calloc(1, sizeof *w);
    if (!w)
        return ms_no_memory(err);
    w->item_bytes = vocabulary < LEAST_WIDE_VOCABULARY ? 2 : 4;
    ms_status status = start(w, prefix, err);
    if (status == MS_OK)
        *out = w;
    else
        ms_index_writer_free(w);
    return status;
}

ms_status ms_index_writer_add(ms_index_writer *w, const int32_t *ids, size_t count, ms_error *err) {
    stream *tokens = &w->streams[TOKENS];
    for (size_t i = 0; i < count; i++) {
        if (w->length == INT32_MAX) /* the document goes on in another sequence */
            MS_TRY(ms_index_writer_end_sequence(w, err));
        MS_TRY(w->item_bytes == 2 ? put(tokens, &(uint16_t){(uint16_t)ids[i]}, 2, err) : put(tokens, &ids[i], 4, err));
        w->length++;
    }
    return MS_OK;
}

ms_status ms_index_writer_end_sequence(ms_index_writer *w, ms_error *err) {
    MS_TRY(put(&w->streams[INDEX], &w->length, sizeof w->length, err));
    MS_TRY(put(&w->streams[OFFSETS], &w->offset, sizeof w->offset, err));
    w->offset += w->length * (int64_t)w->item_bytes;
    w->length = 0;
    w->sequences++;
    return MS_OK;
}

ms_status ms_index_writer_end_document(ms_index_writer *w, ms_error *err) {
    MS_TRY(ms_index_writer_end_sequence(w, err));
    w->documents++;
    return put(&w->streams[FIRSTS], &w->sequences, sizeof w->sequences, err);
}

static ms_status append(stream *to, const stream *from, ms_error *err) {
    ms_file draft;
    MS_TRY(ms_file_open(from->file.draft, &draft, err));
    ms_status status = MS_OK;
    for (int64_t at = 0; at < from->written && status == MS_OK; at += BUFFER_BYTES) {
        to->held = from->written - at < BUFFER_BYTES ? (size_t)(from->written - at) : BUFFER_BYTES;
        if ((status = ms_file_read(&draft, at, to->buffer, to->held, err)) == MS_OK)
            status = flush(to, err);
    }
    ms_file_close(&draft);
    return status;
}

ms_status ms_index_writer_commit(ms_index_writer *w, ms_error *err) {
    stream *index = &w->streams[INDEX];
    for (int i = 0; i < STREAMS; i++)
        MS_TRY(flush(&w->streams[i], err));
    MS_TRY(append(index, &w->streams[OFFSETS], err));
    MS_TRY(append(index, &w->streams[FIRSTS], err));

    index->written = 0;
    MS_TRY(put(index, MS_INDEX_MAGIC, sizeof MS_INDEX_MAGIC, err));
    MS_TRY(put(index, &(int64_t){MS_INDEX_VERSION}, 8, err));
    MS_TRY(put(index, &(uint8_t){w->item_bytes == 2 ? MS_INDEX_UINT16 : MS_INDEX_INT32}, 1, err));
    MS_TRY(put(index, (int64_t[]){w->sequences, w->documents + 1}, 16, err));
    MS_TRY(flush(index, err));

    /* Both are on the disk before either is renamed, and readers look for the index, so that comes last. */
    if (fsync(index->file.descriptor) != 0)
        return ms_file_error(err, "write", index->file.path);
    MS_TRY(ms_file_commit(&w->streams[TOKENS].file, err));
    return ms_file_commit(&index->file, err);
}

void ms_index_writer_free(ms_index_writer *w) {
    for (int i = 0; w && i < STREAMS; i++)
        ms_file_close(&w->streams[i].file);
    free(w);
}
