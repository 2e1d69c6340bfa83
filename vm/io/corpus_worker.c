#include "vm/io/corpus_worker.h"

#include "vm/io/jsonl.h"
#include "vm/io/text_input.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { MOST_TRIED_CUTS = 64 };

static ms_status encode(const ms_worker *w, const char *text, size_t length, ms_ids *out, ms_error *err) {
    return length == 0 ? MS_OK : ms_encode(w->encoder, text, length, (ms_encode_options){0}, out, err);
}

/* Appends the ids that `text` has beyond those of its first `context` bytes. If a token lies across that place, it
 * appends nothing and *joined is false. */
static ms_status encode_beyond(ms_worker *w, const char *text, size_t context, size_t length, bool *joined,
                               ms_error *err) {
    size_t mark = w->ids.count;
    w->spare.count = 0;
    MS_TRY(encode(w, text, context, &w->spare, err));
    MS_TRY(encode(w, text, length, &w->ids, err));
    size_t known = w->spare.count, count = w->ids.count - mark, id_bytes = sizeof *w->ids.data;
    *joined = known == 0 || (known <= count && memcmp(w->ids.data + mark, w->spare.data, known * id_bytes) == 0);
    if (*joined && known > 0)
        memmove(w->ids.data + mark, w->ids.data + mark + known, (count - known) * id_bytes);
    w->ids.count = *joined ? w->ids.count - known : mark;
    return MS_OK;
}

/* Encoded by itself, the rest would get the space that some tokenizers put before a text. */
static ms_status encode_rest(ms_worker *w, const char *text, size_t context, size_t length, ms_error *err) {
    bool joined;
    MS_TRY(encode_beyond(w, text, context, length, &joined, err));
    return joined ? MS_OK : encode(w, text + context, length - context, &w->ids, err);
}

size_t ms_character_start(const char *text, size_t at) {
    for (int back = 0; back < 3 && (text[at] & 0xC0) == 0x80; back++)
        at--;
    return at;
}

/* Tokenizers differ in what they do with white space, so each edge of some is tried rather than reasoned about. */
size_t ms_worker_find_cut(ms_worker *w, const char *text, size_t limit) {
    int tried = 0;
    for (size_t at = MS_PIECE; at < limit; at++) {
        if (ms_is_blank(text[at - 1]) == ms_is_blank(text[at]))
            continue;
        size_t from = ms_character_start(text, at - MS_CONTEXT), to = ms_character_start(text, at + MS_CONTEXT);
        bool joined;
        ms_error later; /* the piece itself will report it, with its line */
        w->ids.count = 0;
        if (encode_beyond(w, text + from, at - from, to - from, &joined, &later) != MS_OK || joined ||
            ++tried == MOST_TRIED_CUTS)
            return at;
    }
    return 0;
}

static ms_status encode_record(ms_worker *w, ms_passage *passage, json_t *record, ms_error *err) {
    const char *text, *completion;
    size_t length, added;
    MS_TRY(ms_jsonl_text(record, passage->keys[0], &text, &length, err));
    MS_TRY(encode(w, text, length, &w->ids, err));
    if (!passage->keys[1])
        return MS_OK;
    passage->middle = w->ids.count;
    MS_TRY(ms_jsonl_text(record, passage->keys[1], &completion, &added, err));
    char *pair = malloc(length + added + 1);
    if (!pair)
        return ms_no_memory(err);
    memcpy(pair, text, length);
    memcpy(pair + length, completion, added);
    bool joined;
    ms_status status = encode_beyond(w, pair, length, length + added, &joined, err);
    if (status == MS_OK && !joined) { /* the prompt keeps its own ids, and the completion starts as a line would */
        pair[length - 1] = '\n';
        status = encode_rest(w, pair + length - 1, 1, added + 1, err);
    }
    free(pair);
    return status;
}

static ms_status encode_line(ms_worker *w, ms_passage *passage, const char *line, ms_error *err) {
    json_t *record;
    MS_TRY(ms_jsonl_parse(line, passage->length, &record, err));
    ms_status status = encode_record(w, passage, record, err);
    json_decref(record);
    return status;
}

/* The first byte from `at` on that is not part of a character, or `length`. A NUL counts, for it is all that tells
 * UTF-16 or a file of small numbers from ASCII. */
static size_t find_broken(const char *text, size_t at, size_t length) {
    for (utf8proc_ssize_t step; at < length; at += (size_t)step) {
        const utf8proc_uint8_t *next = (const utf8proc_uint8_t *)text + at;
        step = *next < 0x80 ? 1 : utf8proc_iterate(next, (utf8proc_ssize_t)(length - at), &(utf8proc_int32_t){0});
        if (step < 0 || *next == 0)
            break;
    }
    return at;
}

ms_status ms_worker_encode(ms_worker *w, ms_passage *passage, const char *batch, ms_error *err) {
    const char *text = batch + passage->offset;
    size_t context = passage->context, broken = find_broken(text, context, passage->length);
    if (broken < passage->length)
        return ms_fail(
            err, MS_EDATA,
            "%s:%" PRId64 ": the text is not UTF-8 (it has the byte 0x%02X); convert the file, as with iconv",
            passage->path, passage->line + ms_count_newlines(text + context, broken - context), (uint8_t)text[broken]);
    passage->worker = w;
    passage->first = passage->middle = w->ids.count;
    if (passage->keys[0] ? encode_line(w, passage, text, err) : encode_rest(w, text, context, passage->length, err))
        return ms_wrap(err, "%s:%" PRId64, passage->path, passage->line);
    passage->end = w->ids.count;
    return MS_OK;
}

void ms_worker_release(ms_worker *w) {
    ms_encoder_free(w->encoder);
    free(w->ids.data);
    free(w->spare.data);
}
