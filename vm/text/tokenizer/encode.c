/* Text to ids. Each piece goes through all later steps before the next is cut, so no list of pieces is ever made. */
#include "vm/base/hash.h"
#include "vm/text/tokenizer/private.h"

#include <stdlib.h>

enum { CACHE_SLOTS = 1 << 16 };

/* The ids that a short piece came to, from one step of the pre-tokenizer on. It fills a cache line. */
typedef struct cached {
    uint8_t step, length, count;
    char text[25];
    int32_t ids[9];
} cached;

struct ms_encoder {
    const ms_tokenizer *tokenizer;
    ms_matcher matcher;
    ms_scratch scratch;
    ms_chars normalized[2], rewritten[MS_MAX_STEPS];
    cached *cache;
    ms_encode_options options; /* these two are the present call's */
    ms_ids *out;
};

ms_status ms_encoder_new(const ms_tokenizer *tokenizer, ms_encoder **out, ms_error *err) {
    ms_encoder *e = calloc(1, sizeof *e);
    if (!e)
        return ms_no_memory(err);
    e->tokenizer = tokenizer;
    e->cache = calloc(CACHE_SLOTS, sizeof *e->cache);
    ms_status status = e->cache ? ms_matcher_init(&e->matcher, err) : ms_no_memory(err);
    if (status == MS_OK)
        *out = e;
    else
        ms_encoder_free(e);
    return status;
}

void ms_encoder_free(ms_encoder *encoder) {
    if (!encoder)
        return;
    for (int i = 0; i < MS_MAX_STEPS; i++)
        free(encoder->rewritten[i].data);
    free(encoder->normalized[0].data);
    free(encoder->normalized[1].data);
    free(encoder->scratch.data);
    free(encoder->cache);
    ms_matcher_free(&encoder->matcher);
    free(encoder);
}

bool ms_has_bytes(const ms_tokenizer *t, ms_slice text) {
    bool has = t->byte_fallback;
    for (size_t i = 0; has && i < text.length; i++)
        has = t->byte_ids[(uint8_t)text.data[i]] >= 0;
    return has;
}

ms_status ms_put_bytes(const ms_tokenizer *t, ms_slice text, ms_ids *out, ms_error *err) {
    for (size_t i = 0; i < text.length; i++)
        MS_TRY(ms_ids_put(out, t->byte_ids[(uint8_t)text.data[i]], err));
    return MS_OK;
}

/* Points *text at the result, in `buffer`. */
static ms_status rewrite(ms_encoder *e, const ms_step *step, ms_slice *text, bool *first, ms_chars *buffer,
                         ms_error *err) {
    buffer->count = 0;
    ms_rewriting r = {
        .step = step, .text = *text, .first = first, .matcher = &e->matcher, .scratch = &e->scratch, .out = buffer};
    MS_TRY(step->rewrite(&r, err));
    *text = ms_chars_text(buffer);
    return MS_OK;
}

ms_status ms_normalize(ms_encoder *e, ms_slice *text, bool *first, ms_error *err) {
    const ms_steps *steps = &e->tokenizer->normalizer;
    for (int i = 0; i < steps->count && text->length > 0; i++)
        MS_TRY(rewrite(e, &steps->list[i], text, first, &e->normalized[i % 2], err));
    return MS_OK;
}

static ms_status split(ms_encoder *e, int index, ms_slice text, bool first, ms_error *err);

/* The pre-tokenizer from one step on, and then the model. `first`: the piece starts the whole text. */
static ms_status pre_tokenize(ms_encoder *e, int index, ms_slice text, bool first, ms_error *err) {
    const ms_tokenizer *t = e->tokenizer;
    for (; index < t->pre_tokenizer.count && text.length > 0; index++) {
        const ms_step *step = &t->pre_tokenizer.list[index];
        if (!step->rewrite)
            return split(e, index, text, first, err);
        if (ms_step_applies(step, first, false))
            MS_TRY(rewrite(e, step, &text, &first, &e->rewritten[index], err));
    }
    return text.length > 0 ? t->model(t, text, &e->scratch, e->out, err) : MS_OK;
}

static ms_status pre_tokenize_cached(ms_encoder *e, int index, ms_slice text, bool first, ms_error *err) {
    if (first || text.length == 0 || text.length > sizeof e->cache->text)
        return pre_tokenize(e, index, text, first, err);
    cached *slot = &e->cache[ms_hash_bytes((uint64_t)index, text.data, text.length) % CACHE_SLOTS];
    if (slot->step == index && slot->length == text.length && memcmp(slot->text, text.data, text.length) == 0)
        return ms_ids_add(e->out, slot->ids, slot->count, err);
    size_t start = e->out->count;
    MS_TRY(pre_tokenize(e, index, text, false, err));
    size_t count = e->out->count - start;
    if (count > 0 && count <= MS_COUNT(slot->ids)) {
        slot->step = (uint8_t)index, slot->length = (uint8_t)text.length, slot->count = (uint8_t)count;
        memcpy(slot->text, text.data, text.length);
        memcpy(slot->ids, e->out->data + start, count * sizeof *slot->ids);
    }
    return MS_OK;
}

/* Whether a stretch of text belongs to the same piece as the one before it. */
static bool joins(ms_behavior behavior, bool after_delimiter, bool delimiter) {
    return behavior == MS_CONTIGUOUS      ? after_delimiter == delimiter
           : behavior == MS_WITH_PREVIOUS ? !after_delimiter && delimiter
           : behavior == MS_WITH_NEXT     ? after_delimiter && !delimiter
                                          : false;
}

static ms_status split(ms_encoder *e, int index, ms_slice text, bool first, ms_error *err) {
    const ms_step *step = &e->tokenizer->pre_tokenizer.list[index];
    ms_search search = {.pattern = step->pattern, .text = text};
    size_t start = 0, end = 0; /* the piece so far */
    bool after_delimiter = false;
    do {
        MS_TRY(ms_search_next(&search, &e->matcher, err));
        for (int matched = search.gap == search.start; matched <= search.found; matched++) {
            size_t from = matched ? search.start : search.gap, to = matched ? search.end : search.start;
            bool delimiter = matched != step->invert;
            if (!joins(step->behavior, after_delimiter, delimiter)) {
                MS_TRY(pre_tokenize_cached(e, index + 1, ms_between(text, start, end), first && start == 0, err));
                start = delimiter && step->behavior == MS_REMOVED ? to : from;
            }
            end = to, after_delimiter = delimiter;
        }
    } while (search.found);
    return pre_tokenize_cached(e, index + 1, ms_between(text, start, end), first && start == 0, err);
}

static bool is_word(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
           c == 0x200C || c == 0x200D;
}

static bool stands_alone(ms_slice text, size_t start, size_t end) {
    return !(start > 0 && is_word(ms_char_before(text, start))) &&
           !(end < text.length && is_word(ms_next_char(text, &end)));
}

static int compare_places(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static bool is_spelled(const ms_encoder *e, bool as_written, size_t at) {
    const ms_ids *list = as_written ? e->options.spelled : NULL;
    return e->options.special_as_text ||
           (list && list->count > 0 &&
            bsearch(&(int32_t){(int32_t)at}, list->data, list->count, sizeof *list->data, compare_places));
}

typedef ms_status encode_plain(ms_encoder *e, ms_slice text, bool first, ms_error *err);

/* Takes the leftmost, longest added tokens of a trie out of the text, and hands what lies between them to `plain`. */
static ms_status find_added(ms_encoder *e, const ms_table *trie, ms_slice text, bool first, encode_plain *plain,
                            ms_error *err) {
    size_t done = 0;
    bool as_written = trie == &e->tokenizer->as_written;
    for (size_t at = 0, end; trie->count > 0 && at < text.length; at = end) {
        int32_t id = -1;
        end = at + 1;
        if (!ms_table_get(trie, 0, (uint8_t)text.data[at]))
            continue;
        size_t length = ms_trie_longest(trie, MS_ROOT, text.data + at, text.length - at, &id);
        if (length == 0)
            continue;
        end = at + length;
        const ms_token *token = &e->tokenizer->tokens[id];
        if ((token->special && is_spelled(e, as_written, at)) || (token->single_word && !stands_alone(text, at, end)))
            continue;
        ms_slice before = ms_between(text, done, at);
        if (token->lstrip)
            before.length = ms_skip_spaces_back(before, before.length);
        MS_TRY(plain(e, before, first && done == 0, err));
        if (token->special && as_written && e->options.found)
            MS_TRY(
                ms_ids_add(e->options.found, (int32_t[]){(int32_t)at, (int32_t)end, (int32_t)e->out->count}, 3, err));
        MS_TRY(ms_ids_put(e->out, id, err));
        done = end = token->rstrip ? ms_skip_spaces(text, end) : end;
    }
    return plain(e, ms_between(text, done, text.length), first && done == 0, err);
}

static ms_status encode_normalized(ms_encoder *e, ms_slice text, bool first, ms_error *err) {
    return pre_tokenize(e, 0, text, first, err);
}

static ms_status encode_as_written(ms_encoder *e, ms_slice text, bool first, ms_error *err) {
    MS_TRY(ms_normalize(e, &text, &first, err));
    return find_added(e, &e->tokenizer->normalized, text, first, encode_normalized, err);
}

static ms_status encode(ms_encoder *e, ms_slice text, ms_error *err) {
    const ms_tokenizer *t = e->tokenizer;
    if (text.length > MS_MAX_TEXT)
        return ms_fail(err, MS_EDATA, "the text is %s, above the limit of %s; give it in parts",
                       ms_bytes_str((double)text.length).text, ms_bytes_str(MS_MAX_TEXT).text);
    if (!t->model)
        return ms_put_bytes(t, text, e->out, err);
    size_t valid = ms_valid_length(text);
    if (valid < text.length)
        return ms_fail(err, MS_EDATA, "the text is not UTF-8: byte %zu is 0x%02X", valid + 1,
                       (uint8_t)text.data[valid]);
    bool wrap = e->options.add_special;
    MS_TRY(ms_ids_add(e->out, t->before.data, wrap ? t->before.count : 0, err));
    MS_TRY(find_added(e, &t->as_written, text, true, encode_as_written, err));
    return ms_ids_add(e->out, t->after.data, wrap ? t->after.count : 0, err);
}

ms_status ms_encode(ms_encoder *encoder, const char *text, size_t length, ms_encode_options options, ms_ids *out,
                    ms_error *err) {
    size_t count = out->count;
    options.special_as_text |= encoder->tokenizer->split_special;
    encoder->options = options, encoder->out = out;
    ms_status status = encode(encoder, (ms_slice){length ? text : "", length}, err);
    if (status != MS_OK)
        out->count = count;
    return status;
}
