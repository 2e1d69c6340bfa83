#include "vm/text/decompressor.h"

#define ZLIB_CONST
#include <lzma.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

enum { MOST_WINDOW_BITS = 31 }; /* as `zstd --long=31` writes. Only as much is touched as the text is long */
enum { GZIP_ONLY = 16 };        /* added to zlib's window bits */

typedef struct codec {
    const char *name;
    bool (*open)(ms_decompressor *d);
    ms_status (*step)(ms_decompressor *d, ms_flow *flow, ms_error *err);
    void (*close)(ms_decompressor *d);
} codec;

struct ms_decompressor {
    const codec *codec;
    bool whole;  /* the file may end here */
    bool padded; /* zeros have followed gzip's last member */
    union {
        lzma_stream xz;
        z_stream gzip;
        ZSTD_DCtx *zstd;
    };
};

static ms_status damaged(const ms_decompressor *d, const char *how, ms_error *err) {
    return ms_fail(err, MS_EDATA, "the %s file is damaged (%s); download or create it again", d->codec->name, how);
}

static ms_status too_large(const ms_decompressor *d, ms_error *err) {
    return ms_fail(err, MS_EDATA, "the %s file needs more than the limit of 2 GiB to unpack, or is damaged",
                   d->codec->name);
}

static void advance(ms_flow *flow, size_t in_left, size_t out_left) {
    flow->in += flow->in_left - in_left;
    flow->out += flow->out_left - out_left;
    flow->in_left = in_left;
    flow->out_left = out_left;
}

static bool gzip_open(ms_decompressor *d) {
    return inflateInit2(&d->gzip, MAX_WBITS + GZIP_ONLY) == Z_OK;
}

static ms_status gzip_step(ms_decompressor *d, ms_flow *flow, ms_error *err) {
    for (; d->whole && flow->in_left > 0 && *flow->in == 0; d->padded = true)
        advance(flow, flow->in_left - 1, flow->out_left);
    if (d->whole && flow->in_left == 0)
        return MS_OK;
    if (d->padded)
        return damaged(d, "it has a gap of zeros", err);
    z_stream *stream = &d->gzip;
    if (d->whole)
        inflateReset(stream);
    stream->next_in = flow->in;
    stream->avail_in = (uInt)flow->in_left;
    stream->next_out = flow->out;
    stream->avail_out = (uInt)flow->out_left;
    int code = inflate(stream, Z_NO_FLUSH);
    advance(flow, stream->avail_in, stream->avail_out);
    d->whole = code == Z_STREAM_END;
    if (code == Z_OK || code == Z_STREAM_END || code == Z_BUF_ERROR)
        return MS_OK;
    return code == Z_MEM_ERROR ? ms_no_memory(err) : damaged(d, stream->msg ? stream->msg : zError(code), err);
}

static void gzip_close(ms_decompressor *d) {
    inflateEnd(&d->gzip);
}

static bool zstd_open(ms_decompressor *d) {
    d->zstd = ZSTD_createDCtx();
    return d->zstd && !ZSTD_isError(ZSTD_DCtx_setParameter(d->zstd, ZSTD_d_windowLogMax, MOST_WINDOW_BITS));
}

static ms_status zstd_step(ms_decompressor *d, ms_flow *flow, ms_error *err) {
    if (d->whole && flow->in_left == 0)
        return MS_OK;
    ZSTD_inBuffer in = {flow->in, flow->in_left, 0};
    ZSTD_outBuffer out = {flow->out, flow->out_left, 0};
    size_t result = ZSTD_decompressStream(d->zstd, &out, &in);
    advance(flow, in.size - in.pos, out.size - out.pos);
    d->whole = result == 0;
    switch (ZSTD_getErrorCode(result)) {
    case ZSTD_error_no_error: return MS_OK;
    case ZSTD_error_memory_allocation: return ms_no_memory(err);
    case ZSTD_error_frameParameter_windowTooLarge: return too_large(d, err);
    case ZSTD_error_dictionary_wrong:
        return ms_fail(err, MS_EDATA, "the zstd file needs a dictionary, or is damaged; unpack it with zstd -D");
    default: return damaged(d, ZSTD_getErrorName(result), err);
    }
}

static void zstd_close(ms_decompressor *d) {
    ZSTD_freeDCtx(d->zstd);
}

static bool xz_open(ms_decompressor *d) {
    return lzma_stream_decoder(&d->xz, UINT64_C(1) << MOST_WINDOW_BITS, LZMA_CONCATENATED) == LZMA_OK;
}

static ms_status xz_step(ms_decompressor *d, ms_flow *flow, ms_error *err) {
    lzma_stream *stream = &d->xz;
    stream->next_in = flow->in;
    stream->avail_in = flow->in_left;
    stream->next_out = flow->out;
    stream->avail_out = flow->out_left;
    lzma_ret code = lzma_code(stream, flow->is_last ? LZMA_FINISH : LZMA_RUN);
    advance(flow, stream->avail_in, stream->avail_out);
    d->whole = code == LZMA_STREAM_END;
    switch (code) {
    case LZMA_OK:
    case LZMA_STREAM_END:
    case LZMA_BUF_ERROR: return MS_OK;
    case LZMA_MEM_ERROR: return ms_no_memory(err);
    case LZMA_MEMLIMIT_ERROR: return too_large(d, err);
    case LZMA_OPTIONS_ERROR: return damaged(d, "it has options that liblzma does not know", err);
    default: return damaged(d, "its checksums do not match", err);
    }
}

static void xz_close(ms_decompressor *d) {
    lzma_end(&d->xz);
}

static const codec *codec_of(const uint8_t *start, size_t length) {
    static const codec gzip = {"gzip", gzip_open, gzip_step, gzip_close};
    static const codec zstd = {"zstd", zstd_open, zstd_step, zstd_close};
    static const codec xz = {"xz", xz_open, xz_step, xz_close};
    if (length >= 2 && memcmp(start, "\x1F\x8B", 2) == 0)
        return &gzip;
    if (length >= 4 && memcmp(start, "\x28\xB5\x2F\xFD", 4) == 0)
        return &zstd;
    if (length >= 4 && start[0] >> 4 == 5 && memcmp(start + 1, "\x2A\x4D\x18", 3) == 0) /* pzstd's skippable frame */
        return &zstd;
    return length >= 5 && memcmp(start, "\3757zXZ", 5) == 0 ? &xz : NULL;
}

ms_status ms_decompressor_new(const uint8_t *start, size_t length, ms_decompressor **out, ms_error *err) {
    const codec *found = codec_of(start, length);
    *out = NULL;
    if (!found)
        return MS_OK;
    ms_decompressor *d = calloc(1, sizeof *d);
    if (!d)
        return ms_no_memory(err);
    d->codec = found;
    if (!found->open(d)) {
        ms_decompressor_free(d);
        return ms_no_memory(err);
    }
    *out = d;
    return MS_OK;
}

void ms_decompressor_free(ms_decompressor *d) {
    if (d)
        d->codec->close(d);
    free(d);
}

const char *ms_decompressor_name(const ms_decompressor *d) {
    return d->codec->name;
}

ms_status ms_decompressor_step(ms_decompressor *d, ms_flow *flow, bool *over, ms_error *err) {
    size_t before = flow->in_left + flow->out_left;
    MS_TRY(d->codec->step(d, flow, err));
    *over = d->whole && flow->is_last && flow->in_left == 0;
    if (!*over && flow->in_left + flow->out_left == before)
        return damaged(d, "it is cut short", err);
    return MS_OK;
}
