/* SentencePiece's two models. Its BPE has no list of merges: any two neighbours that spell a piece may join, the best
 * score first. */
#include "vm/text/tokenizer/private.h"

#include <math.h>
#include <stdlib.h>

/* While merging, a character that is no piece has this id, plus its code point. It may yet be part of one. */
enum { LONE_CHARACTER = MS_MAX_TOKENS };

/* -1 for more than one character that make no piece. */
static int32_t symbol_of(const ms_tokenizer *t, ms_slice text) {
    int32_t id = ms_trie_id(ms_walk(t, MS_ROOT, text));
    bool is_letter = text.length == ms_char_length(text.data[0]);
    if (id >= 0 && (ms_spells_text(&t->tokens[id]) || (t->tokens[id].kind == MS_UNUSED && !is_letter)))
        return id;
    return is_letter ? LONE_CHARACTER + ms_next_char(text, &(size_t){0}) : -1;
}

/* Appends the symbols of a text, merged until there are `fewest` or no two can join. */
static ms_status put_symbols(const ms_tokenizer *t, ms_slice text, size_t fewest, ms_scratch *scratch, ms_ids *out,
                             ms_error *err) {
    size_t start = out->count;
    for (size_t at = 0, length; at < text.length; at += length) {
        int32_t id = -1;
        length = ms_trie_longest(&t->user_defined, MS_ROOT, text.data + at, text.length - at, &id);
        if (length == 0) {
            length = ms_char_length(text.data[at]);
            id = symbol_of(t, ms_between(text, at, at + length));
        }
        MS_TRY(ms_ids_put(out, id, err));
    }
    return ms_merge(t, out, start, fewest, scratch, err);
}

/* Appends the ids of a symbol. Those of the word begin at `start`. */
static ms_status put_ids(const ms_tokenizer *t, int32_t symbol, size_t start, ms_scratch *scratch, ms_ids *out,
                         ms_error *err) {
    if (symbol >= LONE_CHARACTER) {
        char bytes[4];
        ms_slice letter = {bytes, (size_t)utf8proc_encode_char(symbol - LONE_CHARACTER, (uint8_t *)bytes)};
        if (ms_has_bytes(t, letter))
            return ms_put_bytes(t, letter, out, err);
        return out->count > start && out->data[out->count - 1] == t->unknown ? MS_OK : ms_ids_put(out, t->unknown, err);
    }
    if (t->tokens[symbol].kind != MS_UNUSED)
        return ms_ids_put(out, symbol, err);
    size_t end = out->count; /* an unused piece falls into the two that it was made of */
    MS_TRY(put_symbols(t, t->tokens[symbol].text, 2, scratch, out, err));
    bool is_pair = out->count == end + 2;
    out->count = end;
    if (!is_pair)
        return ms_ids_put(out, symbol, err);
    int32_t left = out->data[end], right = out->data[end + 1];
    MS_TRY(put_ids(t, left, start, scratch, out, err));
    return put_ids(t, right, start, scratch, out, err);
}

static ms_status encode(const ms_tokenizer *t, ms_slice text, ms_scratch *scratch, ms_ids *out, ms_error *err) {
    size_t start = out->count;
    MS_TRY(put_symbols(t, text, 1, scratch, out, err));
    size_t end = out->count;
    for (size_t i = start; i < end; i++)
        MS_TRY(put_ids(t, out->data[i], end, scratch, out, err));
    memmove(out->data + start, out->data + end, (out->count - end) * sizeof *out->data);
    out->count -= end - start;
    return MS_OK;
}

static int by_falling_score(const void *a, const void *b) {
    double x = (*(const ms_token *const *)a)->score, y = (*(const ms_token *const *)b)->score;
    return (x < y) - (x > y);
}

static bool may_join(const ms_tokenizer *t, int32_t symbol) {
    return symbol >= LONE_CHARACTER || (symbol >= 0 && t->tokens[symbol].kind != MS_USER_DEFINED);
}

static ms_status add_merges_of(ms_tokenizer *t, const ms_token *piece, int32_t rank, ms_error *err) {
    ms_slice text = piece->text;
    for (size_t cut = ms_char_length(text.data[0]); cut < text.length; cut += ms_char_length(text.data[cut])) {
        int32_t left = symbol_of(t, ms_between(text, 0, cut));
        int32_t right = may_join(t, left) ? symbol_of(t, ms_between(text, cut, text.length)) : -1;
        ms_edge *merge;
        if (may_join(t, right)) {
            MS_TRY(ms_table_put(&t->merges, left, right, &merge, err));
            merge->link = rank, merge->id = (int32_t)(piece - t->tokens);
        }
    }
    return MS_OK;
}

/* Equal scores have one rank, so that the leftmost pair goes first. */
static ms_status add_merges(ms_tokenizer *t, ms_error *err) {
    const ms_token **order = (const ms_token **)calloc((size_t)t->size, sizeof *order);
    if (!order)
        return ms_no_memory(err);
    for (int32_t id = 0; id < t->size; id++)
        order[id] = &t->tokens[id];
    qsort((void *)order, (size_t)t->size, sizeof *order, by_falling_score);
    ms_status status = MS_OK;
    for (int32_t i = 0, rank = 0; status == MS_OK && i < t->size; i++) {
        rank += i > 0 && order[i]->score != order[i - 1]->score;
        if (order[i]->kind == MS_NORMAL || order[i]->kind == MS_UNUSED)
            status = add_merges_of(t, order[i], rank, err);
    }
    free((void *)order);
    return status;
}

static ms_status add_piece(ms_tokenizer *t, json_t *entry, int kind, ms_error *err) {
    ms_slice text;
    double score;
    int32_t id = t->size;
    MS_TRY(ms_unpack(entry, err, "[s%F!]", &text.data, &text.length, &score));
    if (text.length == 0 || text.length > MS_LONGEST_PIECE)
        return ms_fail(err, MS_EDATA, "it has %zu bytes, and must have 1 to %d", text.length, MS_LONGEST_PIECE);
    if (kind < MS_NORMAL || kind > MS_BYTE || (kind == MS_BYTE && (!t->byte_fallback || ms_named_byte(text) < 0)))
        return ms_fail(err, MS_EDATA, "'%.100s' has an invalid piece type", text.data);
    if (ms_trie_id(ms_walk(t, MS_ROOT, text)) >= 0 || (kind == MS_UNKNOWN && t->unknown >= 0))
        return ms_fail(err, MS_EDATA, "'%.100s' is there twice", text.data);
    MS_TRY(ms_add_token(t, &t->vocabulary, text, id, err));
    t->tokens[id].score = score, t->tokens[id].kind = (ms_piece_kind)kind;
    if (kind == MS_UNKNOWN)
        t->unknown = id;
    return kind == MS_USER_DEFINED ? ms_trie_add(&t->user_defined, text.data, text.length, id, err) : MS_OK;
}

ms_status ms_load_pieces(ms_tokenizer *t, json_t *json, ms_steps *steps, ms_error *err) {
    (void)steps;
    json_t *vocab;
    const char *algorithm, *kinds;
    int fallback;
    MS_TRY(ms_unpack(json, err, "{so ss ss sb}", "vocab", &vocab, "algorithm", &algorithm, "kinds", &kinds,
                     "byte_fallback", &fallback));
    t->unknown = -1, t->byte_fallback = fallback;
    for (size_t id = 0; kinds[id]; id++)
        if (add_piece(t, json_array_get(vocab, id), kinds[id] - '0', err) != MS_OK)
            return ms_wrap(err, "the piece with id %zu", id);
    if (t->unknown < 0)
        return ms_fail(err, MS_EDATA, "it has no unknown piece, such as <unk>");
    if (strcmp(algorithm, "BPE") == 0) {
        t->model = encode;
        return add_merges(t, err);
    }
    t->single_precision = true;
    ms_use_unigram(t);
    return MS_OK;
}
