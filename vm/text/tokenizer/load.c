/* Reads a tokenizer.json. Its truncation and padding are settings of one user's batches, and are left alone. */
#include "vm/text/tokenizer/private.h"

#include <stdio.h>
#include <stdlib.h>

ms_status ms_unpack(json_t *object, ms_error *err, const char *format, ...) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(object, next, key, value) {
        if (json_is_null(value))
            json_object_del(object, key);
    }
    json_error_t why;
    va_list args;
    va_start(args, format);
    int failed = json_vunpack_ex(object, &why, 0, format, args);
    va_end(args);
    const char *missing = failed && json_error_code(&why) == json_error_item_not_found ? strstr(why.text, ": ") : NULL;
    if (missing)
        return ms_fail(err, MS_EDATA, "\"%s\" is missing", missing + 2);
    return failed ? ms_fail(err, MS_EDATA, "%s", why.text) : MS_OK;
}

ms_slice ms_json_text(const json_t *string) {
    return (ms_slice){json_string_value(string), json_string_length(string)};
}

ms_status ms_keep(ms_tokenizer *t, ms_slice text, ms_slice *out, ms_error *err) {
    char *copy = ms_pool_alloc(&t->pool, text.length + 1);
    if (!copy)
        return ms_no_memory(err);
    *out = (ms_slice){memcpy(copy, text.data, text.length), text.length};
    return MS_OK;
}

ms_status ms_add_token(ms_tokenizer *t, ms_table *trie, ms_slice text, json_int_t id, ms_error *err) {
    if (id < 0 || id >= MS_MAX_TOKENS)
        return ms_fail(err, MS_EDATA, "the id of '%.100s' must be an integer from 0 to %d", text.data,
                       MS_MAX_TOKENS - 1);
    MS_TRY(ms_scratch_fit(&t->token_memory, ((size_t)id + 1) * sizeof *t->tokens, err));
    t->tokens = t->token_memory.data;
    while (t->size <= id)
        t->tokens[t->size++] = (ms_token){0};
    MS_TRY(ms_keep(t, text, &t->tokens[id].text, err));
    return ms_trie_add(trie, text.data, text.length, (int32_t)id, err);
}

ms_status ms_load_vocabulary(ms_tokenizer *t, json_t *vocab, const char *unknown, ms_error *err) {
    if (json_object_size(vocab) == 0)
        return ms_fail(err, MS_EDATA, "vocab must be an object from tokens to their ids");
    const char *token;
    json_t *id;
    json_object_foreach(vocab, token, id) {
        MS_TRY(ms_add_token(t, &t->vocabulary, ms_slice_of(token), json_is_integer(id) ? json_integer_value(id) : -1,
                            err));
    }
    t->unknown = unknown ? ms_trie_id(ms_walk(t, MS_ROOT, ms_slice_of(unknown))) : -1;
    if (unknown && t->unknown < 0)
        return ms_fail(err, MS_EDATA, "the unknown token, '%.100s', is not in the vocabulary", unknown);
    return MS_OK;
}

static ms_status load_model(ms_tokenizer *t, json_t *model, ms_error *err) {
    static const ms_component MODELS[] = {{"BPE", ms_load_bpe},
                                          {"WordPiece", ms_load_wordpiece},
                                          {"Unigram", ms_load_unigram},
                                          {"SentencePiece", ms_load_pieces},
                                          {0}};
    MS_TRY(ms_load_component(t, MODELS, model, NULL, err));
    for (int byte = 0; byte < 256; byte++) {
        char name[8];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        t->byte_ids[byte] = ms_trie_id(ms_walk(t, MS_ROOT, ms_slice_of(name)));
    }
    return MS_OK;
}

static ms_status load_added_token(ms_tokenizer *t, ms_encoder *encoder, json_t *json, ms_error *err) {
    ms_slice text;
    json_int_t id;
    int special = 0, single_word = 0, lstrip = 0, rstrip = 0, normalized = 0;
    MS_TRY(ms_unpack(json, err, "{ss% sI s?b s?b s?b s?b s?b}", "content", &text.data, &text.length, "id", &id,
                     "special", &special, "single_word", &single_word, "lstrip", &lstrip, "rstrip", &rstrip,
                     "normalized", &normalized));
    int32_t known = ms_tokenizer_id(t, text.data, text.length);
    if (known < 0 && ms_token_of(t, id))
        return ms_fail(err, MS_EDATA, "'%.100s' has the id %lld, which already belongs to '%.100s'", text.data, id,
                       t->tokens[id].text.data);
    id = known < 0 ? id : known;
    MS_TRY(ms_add_token(t, &t->added, text, id, err));
    ms_token *token = &t->tokens[id];
    token->special = special, token->single_word = single_word, token->lstrip = lstrip, token->rstrip = rstrip;
    token->added = true, token->normalized = normalized;
    if (normalized)
        MS_TRY(ms_normalize(encoder, &text, &(bool){false}, err));
    return ms_trie_add(normalized ? &t->normalized : &t->as_written, text.data, text.length, (int32_t)id, err);
}

static ms_status load_added_tokens(ms_tokenizer *t, json_t *list, ms_error *err) {
    if (list && !json_is_array(list))
        return ms_fail(err, MS_EDATA, "added_tokens must be a list");
    ms_encoder *encoder = NULL;
    ms_status status = ms_encoder_new(t, &encoder, err);
    for (size_t i = 0; status == MS_OK && i < json_array_size(list); i++)
        if (load_added_token(t, encoder, json_array_get(list, i), err) != MS_OK)
            status = ms_wrap(err, "added token %zu", i + 1);
    ms_encoder_free(encoder);
    return status;
}

static ms_status load_part(ms_tokenizer *t, json_t *root, const char *key, const ms_component *kinds, ms_steps *steps,
                           ms_error *err) {
    json_t *json = json_object_get(root, key);
    return json && ms_load_component(t, kinds, json, steps, err) != MS_OK ? ms_wrap(err, "%s", key) : MS_OK;
}

static ms_status load(ms_tokenizer *t, json_t *root, ms_error *err) {
    json_t *model;
    if (ms_unpack(root, err, "{so}", "model", &model) != MS_OK)
        return ms_fail(err, MS_EDATA, "it has no \"model\", so it is not a tokenizer.json");
    t->split_special = json_is_true(json_object_get(root, "split_special_tokens"));
    if (load_model(t, model, err) != MS_OK)
        return ms_wrap(err, "model");
    MS_TRY(load_part(t, root, "normalizer", ms_normalizers, &t->normalizer, err));
    MS_TRY(load_added_tokens(t, json_object_get(root, "added_tokens"), err));
    MS_TRY(load_part(t, root, "pre_tokenizer", ms_pre_tokenizers, &t->pre_tokenizer, err));
    MS_TRY(load_part(t, root, "post_processor", ms_post_processors, NULL, err));
    if (!json_object_get(root, "decoder"))
        t->decoder.list[t->decoder.count++] =
            (ms_step){.rewrite = ms_prepend, .content = ms_slice_of(" "), .when = MS_UNLESS_FIRST};
    return load_part(t, root, "decoder", ms_decoders, &t->decoder, err);
}

static ms_status hand_over(ms_tokenizer *t, ms_status status, ms_tokenizer **out) {
    if (status == MS_OK)
        *out = t;
    else
        ms_tokenizer_free(t);
    return status;
}

ms_status ms_tokenizer_load(json_t *root, const char *name, ms_tokenizer **out, ms_error *err) {
    ms_tokenizer *t = calloc(1, sizeof *t);
    ms_status status = t ? load(t, root, err) : ms_no_memory(err);
    return hand_over(t, status == MS_OK ? MS_OK : ms_wrap(err, "%s", name), out);
}

ms_status ms_tokenizer_bytes(ms_tokenizer **out, ms_error *err) {
    ms_tokenizer *t = calloc(1, sizeof *t);
    ms_status status = t ? MS_OK : ms_no_memory(err);
    for (int id = 0; status == MS_OK && id < 256; id++) {
        t->byte_ids[id] = id;
        status = ms_add_token(t, &t->vocabulary, (ms_slice){(const char[]){(char)id, 0}, 1}, id, err);
    }
    return hand_over(t, status, out);
}

void ms_tokenizer_free(ms_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    ms_tokenizer *t = tokenizer;
    for (int i = 0; i < MS_MAX_STEPS; i++) {
        pcre2_code_free(t->normalizer.list[i].pattern);
        pcre2_code_free(t->pre_tokenizer.list[i].pattern);
        pcre2_code_free(t->decoder.list[i].pattern);
    }
    void *arrays[] = {t->tokens,       t->vocabulary.slots, t->added.slots, t->as_written.slots,  t->normalized.slots,
                      t->merges.slots, t->before.data,      t->after.data,  t->user_defined.slots};
    for (int i = 0; i < MS_COUNT(arrays); i++)
        free(arrays[i]);
    ms_pool_free(&t->pool);
    free(t);
}

int32_t ms_tokenizer_size(const ms_tokenizer *tokenizer) {
    return tokenizer->size;
}

int32_t ms_tokenizer_id(const ms_tokenizer *tokenizer, const char *token, size_t length) {
    int32_t id = ms_trie_id(ms_trie_walk(&tokenizer->added, MS_ROOT, token, length));
    return id >= 0 ? id : ms_trie_id(ms_trie_walk(&tokenizer->vocabulary, MS_ROOT, token, length));
}

const char *ms_tokenizer_token(const ms_tokenizer *tokenizer, int64_t id, size_t *length) {
    const ms_token *token = ms_token_of(tokenizer, id);
    *length = token ? token->text.length : 0;
    return token ? token->text.data : NULL;
}

const ms_ids *ms_tokenizer_before(const ms_tokenizer *tokenizer) {
    return &tokenizer->before;
}
