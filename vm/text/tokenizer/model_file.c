/* SentencePiece's .model file, which is one protobuf message, as the tree of a tokenizer.json. */
#include "vm/text/tokenizer/private.h"

#include <math.h>
#include <stdlib.h>

enum { VARINT = 0, FIXED64 = 1, BYTES = 2, FIXED32 = 5 };
enum { UNIGRAM = 1, BPE, WORD, CHAR };

/* The fields that we read, by their numbers in each message. */
enum { PIECE = 1, TRAINER = 2, NORMALIZER = 3, DENORMALIZER = 5 };
enum { TEXT = 1, SCORE, KIND };
enum { MODEL_TYPE = 3, AS_SUFFIX = 24, FALLBACK = 35, SURFACE = 44, BOS = 46, EOS, PAD, FIELDS };
enum { CHARSMAP = 2, DUMMY_PREFIX, REMOVE_EXTRA, ESCAPE };

typedef struct field {
    uint64_t number, value;
    ms_slice bytes; /* data is NULL unless it is text or a message */
} field;

static bool take_varint(ms_slice *rest, uint64_t *value) {
    *value = 0;
    for (size_t i = 0; i < rest->length && i < 10; i++) {
        *value |= (uint64_t)(rest->data[i] & 0x7F) << 7 * i;
        if (!(rest->data[i] & 0x80)) {
            *rest = ms_between(*rest, i + 1, rest->length);
            return true;
        }
    }
    return false;
}

static bool take_field(ms_slice *rest, field *f) {
    uint64_t tag;
    if (!take_varint(rest, &tag) || tag < 8)
        return false;
    *f = (field){.number = tag >> 3};
    uint64_t wire = tag & 7, length = wire == FIXED64 ? 8 : 4;
    if (wire == VARINT)
        return take_varint(rest, &f->value);
    if ((wire == BYTES ? !take_varint(rest, &length) : wire != FIXED32 && wire != FIXED64) || length > rest->length)
        return false;
    if (wire == BYTES)
        f->bytes = ms_between(*rest, 0, length);
    else
        memcpy(&f->value, rest->data, length);
    *rest = ms_between(*rest, length, rest->length);
    return true;
}

/* Over the defaults in `fields`. Those with higher numbers are skipped. */
static bool read_fields(ms_slice message, field *fields, size_t count) {
    for (field f; message.length > 0;) {
        if (!take_field(&message, &f))
            return false;
        if (f.number < count)
            fields[f.number] = f;
    }
    return true;
}

static bool is_text(ms_slice text) {
    return text.data && ms_valid_length(text) == text.length && !memchr(text.data, 0, text.length);
}

typedef struct model {
    field trainer[FIELDS], normalizer[ESCAPE + 1], denormalizer[ESCAPE + 1];
    ms_chars pieces; /* the message of each, as an ms_slice */
    ms_chars kinds;  /* a digit for each */
    json_t *vocab, *named;
} model;

static ms_status read_messages(ms_slice file, model *m, ms_error *err) {
    for (ms_slice rest = file; rest.length > 0;) {
        size_t at = file.length - rest.length;
        field f;
        bool whole = take_field(&rest, &f) && (f.bytes.data || f.number > DENORMALIZER);
        if (whole && f.number == PIECE)
            MS_TRY(ms_chars_add(&m->pieces, (ms_slice){(const char *)&f.bytes, sizeof f.bytes}, err));
        else if (whole && f.number == TRAINER)
            whole = read_fields(f.bytes, m->trainer, FIELDS), m->trainer[0].value = true;
        else if (whole && f.number == NORMALIZER)
            whole = read_fields(f.bytes, m->normalizer, ESCAPE + 1), m->normalizer[0].value = true;
        else if (whole && f.number == DENORMALIZER)
            whole = read_fields(f.bytes, m->denormalizer, ESCAPE + 1);
        if (!whole)
            return ms_fail(err, MS_EDATA, "it is cut short or damaged at byte %zu, or is not a SentencePiece model",
                           at);
    }
    /* They come last, so a file that was cut between two pieces lacks them. No field has the number 0. */
    if (!m->pieces.count || !m->trainer[0].value || !m->normalizer[0].value)
        return ms_fail(err, MS_EDATA, "it has no %s, so it is cut short, or is not a SentencePiece model",
                       m->pieces.count ? "settings" : "pieces");
    return MS_OK;
}

static ms_status read_piece(model *m, ms_slice message, ms_error *err) {
    static const ms_piece_kind KINDS[] = {MS_NORMAL, MS_UNKNOWN, MS_CONTROL, MS_USER_DEFINED, MS_UNUSED, MS_BYTE};
    static const char *const ROLES[] = {"bos_token", "eos_token", "pad_token"};
    field piece[KIND + 1] = {[KIND].value = 1};
    if (!read_fields(message, piece, KIND + 1) || piece[KIND].value - 1 >= MS_COUNT(KINDS))
        return ms_fail(err, MS_EDATA, "it is damaged");
    ms_slice text = piece[TEXT].bytes;
    ms_piece_kind kind = KINDS[piece[KIND].value - 1];
    float score;
    memcpy(&score, &piece[SCORE].value, sizeof score);
    if (!is_text(text) || !isfinite(score))
        return ms_fail(err, MS_EDATA, "it must be UTF-8 without NULs, and have a finite score");
    if (kind == MS_USER_DEFINED && m->trainer[MODEL_TYPE].value == UNIGRAM) /* so that it beats any other cut */
        score = (float)(0.1 * ((double)text.length - 1));
    for (int i = 0; kind == MS_CONTROL && i < MS_COUNT(ROLES); i++) {
        ms_slice name = m->trainer[BOS + i].bytes;
        if (name.length == text.length && ms_starts_with(text, name) &&
            json_object_set_new(m->named, ROLES[i], json_stringn(text.data, text.length)) != 0)
            return ms_no_memory(err);
    }
    if (json_array_append_new(m->vocab, json_pack("[s%f]", text.data, text.length, (double)score)) != 0)
        return ms_no_memory(err);
    return ms_chars_put(&m->kinds, '0' + (int)kind, err);
}

/* NULL for want of memory. */
static json_t *normalizer_json(const field *spec, bool as_suffix) {
    char *charsmap = ms_charsmap_encode(spec[CHARSMAP].bytes);
    json_t *json =
        json_pack("{ss ss sb sb sb sb}", "type", "SentencePiece", "precompiled_charsmap", charsmap, "add_dummy_prefix",
                  spec[DUMMY_PREFIX].value != 0, "remove_extra_whitespaces", spec[REMOVE_EXTRA].value != 0,
                  "escape_whitespaces", spec[ESCAPE].value != 0, "treat_whitespace_as_suffix", as_suffix);
    free(charsmap);
    return json;
}

/* Llama 3's tokenizer.model is lines of base64 with a rank. */
static bool is_tiktoken(ms_slice file) {
    return ms_starts_with(file, ms_slice_of("IQ== 0"));
}

static ms_status convert(ms_slice file, model *m, json_t **out, ms_error *err) {
    if (file.length > MS_MAX_MODEL_FILE)
        return ms_fail(err, MS_EDATA, "it is %s, above the limit of %s for a SentencePiece model",
                       ms_bytes_str((double)file.length).text, ms_bytes_str(MS_MAX_MODEL_FILE).text);
    if (is_tiktoken(file))
        return ms_fail(err, MS_EINVAL,
                       "it is a tiktoken file, not a SentencePiece model; use the model's tokenizer.json");
    MS_TRY(read_messages(file, m, err));
    uint64_t type = m->trainer[MODEL_TYPE].value;
    if (type != UNIGRAM && type != BPE)
        return ms_fail(err, MS_EINVAL, "its SentencePiece model type is %s, but only bpe and unigram are supported",
                       type == WORD   ? "word"
                       : type == CHAR ? "char"
                                      : "unknown");
    ms_slice surface = m->trainer[SURFACE].bytes;
    if (!is_text(surface))
        return ms_fail(err, MS_EDATA, "its unk_surface is not UTF-8");
    if (m->pieces.count / sizeof(ms_slice) > MS_MAX_PIECES)
        return ms_fail(err, MS_EDATA, "it has more than %d pieces", MS_MAX_PIECES);
    for (size_t id = 0; id < m->pieces.count / sizeof(ms_slice); id++) {
        ms_slice message;
        memcpy(&message, m->pieces.data + id * sizeof message, sizeof message);
        if (read_piece(m, message, err) != MS_OK)
            return ms_wrap(err, "the piece with id %zu", id);
    }
    bool strips = m->normalizer[DUMMY_PREFIX].value, strips_all = m->normalizer[REMOVE_EXTRA].value;
    *out = json_pack("{s{ss ss sO ss% sb sO} so s{ss ss% sb sb so}}", "model", "type", "SentencePiece", "algorithm",
                     type == BPE ? "BPE" : "Unigram", "vocab", m->vocab, "kinds", m->kinds.data, m->kinds.count,
                     "byte_fallback", m->trainer[FALLBACK].value != 0, "named", m->named, "normalizer",
                     normalizer_json(m->normalizer, m->trainer[AS_SUFFIX].value), "decoder", "type", "SentencePiece",
                     "unk_surface", surface.data, surface.length, "add_dummy_prefix", strips,
                     "remove_extra_whitespaces", strips_all, "denormalizer",
                     m->denormalizer[CHARSMAP].bytes.length ? normalizer_json(m->denormalizer, false) : json_null());
    return *out ? MS_OK : ms_no_memory(err);
}

ms_status ms_sentencepiece_parse(const char *bytes, size_t length, const char *name, json_t **out, ms_error *err) {
    model m = {.trainer = {[MODEL_TYPE].value = UNIGRAM,
                           [SURFACE].bytes = ms_slice_of(" \u2047 "),
                           [BOS].bytes = ms_slice_of("<s>"),
                           [EOS].bytes = ms_slice_of("</s>"),
                           [PAD].bytes = ms_slice_of("<pad>")},
               .vocab = json_array(),
               .named = json_object()};
    for (int i = DUMMY_PREFIX; i <= ESCAPE; i++)
        m.normalizer[i].value = m.denormalizer[i].value = true;
    ms_status status = m.vocab && m.named ? convert((ms_slice){bytes, length}, &m, out, err) : ms_no_memory(err);
    json_decref(m.vocab);
    json_decref(m.named);
    free(m.pieces.data);
    free(m.kinds.data);
    return status == MS_OK ? MS_OK : ms_wrap(err, "%s", name);
}
