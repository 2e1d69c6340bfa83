#include "vm/text/source.h"

#include "vm/files/file.h"
#include "vm/text/decompressor.h"
#include "vm/text/parquet.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct ms_source {
    char *path;
    FILE *file;
    int64_t bytes; /* read from it; all of a Parquet file's */
    ms_decompressor *decompressor;
    ms_parquet *parquet;
    ms_flow flow; /* its input lies in `chunk`, or in Parquet's row */
    bool over;
    uint8_t chunk[1 << 16];
};

static ms_status read_chunk(ms_source *s, ms_error *err) {
    s->flow.in = s->chunk;
    s->flow.in_left = fread(s->chunk, 1, sizeof s->chunk, s->file);
    s->flow.is_last = feof(s->file);
    s->bytes += (int64_t)s->flow.in_left;
    return ferror(s->file) ? ms_file_error(err, "read", s->path) : MS_OK;
}

static ms_status read_row(ms_source *s, ms_error *err) {
    const char *row;
    if (ms_parquet_next(s->parquet, &row, &s->flow.in_left, err) != MS_OK)
        return ms_wrap(err, "'%s'", s->path);
    s->flow.in = (const uint8_t *)row;
    s->flow.is_last = s->flow.in_left == 0;
    return MS_OK;
}

static ms_status open_parquet(ms_source *s, ms_error *err) {
    struct stat about;
    if (fstat(fileno(s->file), &about) != 0 || !S_ISREG(about.st_mode))
        return ms_fail(err, MS_EDATA, "'%s' is a pipe, but Parquet needs a regular file; give the file's path",
                       s->path);
    s->bytes = about.st_size;
    s->flow = (ms_flow){0};
    return ms_parquet_open(s->path, &s->parquet, err) == MS_OK ? MS_OK : ms_wrap(err, "'%s'", s->path);
}

static ms_status start(ms_source *s, const char *path, bool raw, ms_error *err) {
    if (!(s->path = strdup(path)))
        return ms_no_memory(err);
    if (!(s->file = fopen(path, "rbe")))
        return ms_file_error(err, "read", path);
    MS_TRY(read_chunk(s, err));
    if (s->flow.is_last)
        MS_TRY(ms_refuse_lfs_pointer(path, s->chunk, s->flow.in_left, err));
    if (raw)
        return MS_OK;
    if (s->flow.in_left >= 5 && memcmp(s->chunk, "PAR1\x15", 5) == 0) /* a page and a footer both start so */
        return open_parquet(s, err);
    return ms_decompressor_new(s->chunk, s->flow.in_left, &s->decompressor, err);
}

ms_status ms_source_open(const char *path, bool raw, ms_source **out, ms_error *err) {
    ms_source *s = calloc(1, sizeof *s);
    ms_status status = s ? start(s, path, raw, err) : ms_no_memory(err);
    if (status == MS_OK)
        *out = s;
    else
        ms_source_close(s);
    return status;
}

void ms_source_close(ms_source *s) {
    if (!s)
        return;
    if (s->file)
        fclose(s->file);
    ms_decompressor_free(s->decompressor);
    ms_parquet_close(s->parquet);
    free(s->path);
    free(s);
}

static void copy(ms_source *s) {
    ms_flow *flow = &s->flow;
    size_t count = flow->in_left < flow->out_left ? flow->in_left : flow->out_left;
    flow->out = mempcpy(flow->out, flow->in, count);
    flow->out_left -= count;
    flow->in += count;
    flow->in_left -= count;
    s->over = flow->is_last && flow->in_left == 0;
}

ms_status ms_source_read(ms_source *s, char *to, size_t room, size_t *count, ms_error *err) {
    s->flow.out = (uint8_t *)to;
    s->flow.out_left = room;
    while (s->flow.out_left > 0 && !s->over) {
        if (s->flow.in_left == 0 && !s->flow.is_last)
            MS_TRY(s->parquet ? read_row(s, err) : read_chunk(s, err));
        if (!s->decompressor)
            copy(s);
        else if (ms_decompressor_step(s->decompressor, &s->flow, &s->over, err) != MS_OK)
            return ms_wrap(err, "'%s'", s->path);
    }
    *count = room - s->flow.out_left;
    return MS_OK;
}

const char *ms_source_compression(const ms_source *s) {
    return s->decompressor ? ms_decompressor_name(s->decompressor) : NULL;
}

bool ms_source_is_parquet(const ms_source *s) {
    return s->parquet != NULL;
}

int64_t ms_source_bytes(const ms_source *s) {
    return s->parquet ? (int64_t)(ms_parquet_share(s->parquet) * (double)s->bytes) : s->bytes;
}
