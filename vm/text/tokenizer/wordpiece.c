/* WordPiece: the longest token that fits, again and again. A word that cannot be finished is unknown as a whole. */
#include "vm/text/tokenizer/private.h"

static ms_status encode(const ms_tokenizer *t, ms_slice word, ms_scratch *scratch, ms_ids *out, ms_error *err) {
    (void)scratch;
    int64_t characters = 0;
    for (size_t i = 0; i < word.length; i++)
        characters += !ms_is_continuation(word.data[i]);
    if (characters > t->longest_word)
        return ms_ids_put(out, t->unknown, err);
    size_t start = out->count;
    for (size_t at = 0; at < word.length;) {
        int32_t id;
        const ms_edge *from = at > 0 ? ms_walk(t, MS_ROOT, t->prefix) : MS_ROOT;
        size_t length = ms_trie_longest(&t->vocabulary, from, word.data + at, word.length - at, &id);
        if (length == 0) {
            out->count = start;
            return ms_ids_put(out, t->unknown, err);
        }
        MS_TRY(ms_ids_put(out, id, err));
        at += length;
    }
    return MS_OK;
}

ms_status ms_load_wordpiece(ms_tokenizer *t, json_t *json, ms_steps *steps, ms_error *err) {
    (void)steps;
    json_t *vocab;
    const char *unknown, *prefix;
    MS_TRY(ms_unpack(json, err, "{so ss ss si}", "vocab", &vocab, "unk_token", &unknown, "continuing_subword_prefix",
                     &prefix, "max_input_chars_per_word", &t->longest_word));
    t->model = encode;
    MS_TRY(ms_keep(t, ms_slice_of(prefix), &t->prefix, err));
    return ms_load_vocabulary(t, vocab, unknown, err);
}
