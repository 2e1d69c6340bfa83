/* The components of a tokenizer.json, each as the steps that it comes to. */
#include "vm/text/tokenizer/private.h"

#include <stdio.h>

/* Many components have no settings, and those that are no list of steps ignore `steps`. */
#define LOADER(name)                                                                                                   \
    static ms_status name(__attribute__((unused)) ms_tokenizer *t, __attribute__((unused)) json_t *json,               \
                          __attribute__((unused)) ms_steps *steps, __attribute__((unused)) ms_error *err)

static const char GPT2_WORDS[] = "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
static const char PUNCTUATION[] = "[\\p{P}!-/:-@\\[-`{-~]";

static ms_status load_sequence(ms_tokenizer *t, const ms_component *kinds, json_t *json, ms_steps *steps,
                               ms_error *err) {
    const char *key = kinds == ms_normalizers      ? "normalizers"
                      : kinds == ms_pre_tokenizers ? "pretokenizers"
                      : kinds == ms_decoders       ? "decoders"
                                                   : "processors";
    json_t *list = json_object_get(json, key);
    if (!json_is_array(list))
        return ms_fail(err, MS_EDATA, "%s must be a list", key);
    for (size_t i = 0; i < json_array_size(list); i++)
        MS_TRY(ms_load_component(t, kinds, json_array_get(list, i), steps, err));
    return MS_OK;
}

ms_status ms_load_component(ms_tokenizer *t, const ms_component *kinds, json_t *json, ms_steps *steps, ms_error *err) {
    const char *type;
    MS_TRY(ms_unpack(json, err, "{ss}", "type", &type));
    char known[400] = "";
    for (const ms_component *kind = kinds; kind->type; kind++) {
        if (strcmp(kind->type, type) != 0) {
            size_t used = strlen(known);
            snprintf(known + used, sizeof known - used, "%s%s", used ? ", " : "", kind->type);
        } else if (!kind->load) {
            return load_sequence(t, kinds, json, steps, err);
        } else {
            return kind->load(t, json, steps, err) == MS_OK ? MS_OK : ms_wrap(err, "%s", type);
        }
    }
    return ms_fail(err, MS_EINVAL, "'%.100s' is not supported; the supported types are %s", type, known);
}

/* Copies the step's content. */
static ms_status add(ms_tokenizer *t, ms_steps *steps, ms_step step, ms_error *err) {
    if (steps->count == MS_MAX_STEPS)
        return ms_fail(err, MS_EDATA, "the sequence has more than %d steps", MS_MAX_STEPS);
    if (step.content.data)
        MS_TRY(ms_keep(t, step.content, &step.content, err));
    steps->list[steps->count++] = step;
    return MS_OK;
}

static ms_status add_search(ms_tokenizer *t, ms_steps *steps, ms_step step, ms_slice pattern, bool literal,
                            ms_error *err) {
    MS_TRY(add(t, steps, step, err));
    return ms_pattern_compile(pattern, literal, &steps->list[steps->count - 1].pattern, err);
}

static ms_status add_split(ms_tokenizer *t, ms_steps *steps, const char *regex, ms_behavior behavior, ms_error *err) {
    return add_search(t, steps, (ms_step){.behavior = behavior}, ms_slice_of(regex), false, err);
}

static ms_status add_replace(ms_tokenizer *t, ms_steps *steps, const char *from, const char *to, int when,
                             ms_error *err) {
    ms_step step = {.rewrite = ms_replace, .content = ms_slice_of(to), .when = when};
    return add_search(t, steps, step, ms_slice_of(from), true, err);
}

static ms_status add_map(ms_tokenizer *t, ms_steps *steps, int (*map)(int32_t, int32_t *), ms_error *err) {
    return add(t, steps, (ms_step){.rewrite = ms_map_chars, .map = map}, err);
}

/* With the component's "pattern", which is { "String": ... } or { "Regex": ... }. */
static ms_status add_with_pattern(ms_tokenizer *t, json_t *json, ms_steps *steps, ms_step step, ms_error *err) {
    json_t *pattern = json_object_get(json, "pattern"), *literal = json_object_get(pattern, "String");
    ms_slice source = ms_json_text(literal ? literal : json_object_get(pattern, "Regex"));
    if (!source.data)
        return ms_fail(err, MS_EDATA, "pattern must be a String or a Regex");
    return add_search(t, steps, step, source, literal, err);
}

static ms_status choose(const char *key, const char *word, const char *const *names, int count, int *out,
                        ms_error *err) {
    for (*out = 0; *out < count; ++*out)
        if (strcmp(word, names[*out]) == 0)
            return MS_OK;
    return ms_fail(err, MS_EINVAL, "the %s '%.100s' is not supported%s", key, word,
                   ms_suggest(word, names, count).text);
}

static ms_status read_behavior(json_t *json, ms_behavior *out, ms_error *err) {
    static const char *const NAMES[] = {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
    const char *word = "Isolated";
    int index;
    MS_TRY(ms_unpack(json, err, "{s?s}", "behavior", &word));
    MS_TRY(choose("behavior", word, NAMES, MS_COUNT(NAMES), &index, err));
    *out = (ms_behavior)index;
    return MS_OK;
}

enum { ALWAYS, FIRST, NEVER };

static ms_status read_metaspace(json_t *json, const char **mark, int *scheme, ms_error *err) {
    static const char *const NAMES[] = {[ALWAYS] = "always", [FIRST] = "first", [NEVER] = "never"};
    const char *word = "always";
    int prefix = 1; /* the older spelling */
    MS_TRY(ms_unpack(json, err, "{ss s?s s?b}", "replacement", mark, "prepend_scheme", &word, "add_prefix_space",
                     &prefix));
    return choose("prepend_scheme", prefix ? word : "never", NAMES, MS_COUNT(NAMES), scheme, err);
}

/* Normalizers */

LOADER(unicode_form) {
    const char *type = json_string_value(json_object_get(json, "type"));
    int form = (strchr(type, 'K') ? UTF8PROC_COMPAT : 0) | (strchr(type, 'C') ? UTF8PROC_COMPOSE : 0);
    return add(t, steps, (ms_step){.rewrite = ms_unicode_form, .form = form}, err);
}

LOADER(lowercase) {
    return add_map(t, steps, ms_lowercase, err);
}

LOADER(strip_accents) {
    return add_map(t, steps, ms_drop_marks, err);
}

LOADER(nmt) {
    return add_map(t, steps, ms_nmt_clean, err);
}

LOADER(show_bytes) {
    return add(t, steps, (ms_step){.rewrite = ms_show_bytes}, err);
}

LOADER(bert_normalizer) {
    int clean = 1, chinese = 1, lower = 1, strip = -1;
    MS_TRY(ms_unpack(json, err, "{s?b s?b s?b s?b}", "clean_text", &clean, "handle_chinese_chars", &chinese,
                     "lowercase", &lower, "strip_accents", &strip));
    if (clean)
        MS_TRY(add_map(t, steps, ms_bert_clean, err));
    if (chinese)
        MS_TRY(add_map(t, steps, ms_bert_pad_chinese, err));
    if (strip < 0 ? lower : strip) {
        MS_TRY(add(t, steps, (ms_step){.rewrite = ms_unicode_form}, err));
        MS_TRY(add_map(t, steps, ms_bert_drop_accents, err));
    }
    return lower ? add_map(t, steps, ms_lowercase, err) : MS_OK;
}

LOADER(replace) {
    ms_step step = {.rewrite = ms_replace};
    MS_TRY(ms_unpack(json, err, "{ss%}", "content", &step.content.data, &step.content.length));
    return add_with_pattern(t, json, steps, step, err);
}

LOADER(prepend) {
    ms_step step = {.rewrite = ms_prepend};
    MS_TRY(ms_unpack(json, err, "{ss%}", "prepend", &step.content.data, &step.content.length));
    return add(t, steps, step, err);
}

LOADER(strip_spaces) {
    ms_step step = {.rewrite = ms_strip_spaces};
    MS_TRY(ms_unpack(json, err, "{sb sb}", "strip_left", &step.left, "strip_right", &step.right));
    return add(t, steps, step, err);
}

LOADER(precompiled) {
    const char *base64;
    MS_TRY(ms_unpack(json, err, "{ss}", "precompiled_charsmap", &base64));
    MS_TRY(add(t, steps, (ms_step){.rewrite = ms_charsmap, .content = ms_slice_of(base64)}, err));
    ms_slice *content = &steps->list[steps->count - 1].content;
    return ms_charsmap_decode((char *)content->data, content, err);
}

static ms_status add_marking(ms_tokenizer *t, json_t *json, ms_steps *steps, const ms_tokenizer *owner, ms_error *err) {
    const char *base64;
    int dummy, as_suffix, squeeze, escape;
    MS_TRY(ms_unpack(json, err, "{ss sb sb sb sb}", "precompiled_charsmap", &base64, "add_dummy_prefix", &dummy,
                     "treat_whitespace_as_suffix", &as_suffix, "remove_extra_whitespaces", &squeeze,
                     "escape_whitespaces", &escape));
    ms_step step = {.rewrite = ms_mark_spaces,
                    .content = ms_slice_of(base64),
                    .owner = owner,
                    .spaces = {dummy, as_suffix, squeeze, escape}};
    MS_TRY(add(t, steps, step, err));
    ms_slice *content = &steps->list[steps->count - 1].content;
    return *base64 ? ms_charsmap_decode((char *)content->data, content, err) : MS_OK;
}

LOADER(mark_spaces) {
    return add_marking(t, json, steps, t, err);
}

const ms_component ms_normalizers[] = {
    {"BertNormalizer", bert_normalizer},
    {"ByteLevel", show_bytes},
    {"Lowercase", lowercase},
    {"NFC", unicode_form},
    {"NFD", unicode_form},
    {"NFKC", unicode_form},
    {"NFKD", unicode_form},
    {"Nmt", nmt},
    {"Precompiled", precompiled},
    {"Prepend", prepend},
    {"Replace", replace},
    {"SentencePiece", mark_spaces},
    {"Sequence", NULL},
    {"Strip", strip_spaces},
    {"StripAccents", strip_accents},
    {0},
};

/* Pre-tokenizers */

LOADER(byte_level) {
    int prefix = 1, regex = 1;
    MS_TRY(ms_unpack(json, err, "{s?b s?b}", "add_prefix_space", &prefix, "use_regex", &regex));
    if (prefix)
        MS_TRY(add(t, steps, (ms_step){.rewrite = ms_ensure_prefix, .content = ms_slice_of(" ")}, err));
    if (regex)
        MS_TRY(add_split(t, steps, GPT2_WORDS, MS_ISOLATED, err));
    return show_bytes(t, json, steps, err);
}

LOADER(metaspace) {
    const char *mark;
    int scheme, cut = 1;
    MS_TRY(read_metaspace(json, &mark, &scheme, err));
    MS_TRY(ms_unpack(json, err, "{s?b}", "split", &cut));
    MS_TRY(add_replace(t, steps, " ", mark, MS_ALWAYS, err));
    ms_step prefix = {
        .rewrite = ms_ensure_prefix, .content = ms_slice_of(mark), .when = scheme == FIRST ? MS_IF_FIRST : MS_ALWAYS};
    if (scheme != NEVER)
        MS_TRY(add(t, steps, prefix, err));
    return cut ? add_search(t, steps, (ms_step){.behavior = MS_WITH_NEXT}, ms_slice_of(mark), true, err) : MS_OK;
}

LOADER(split) {
    int invert = 0;
    ms_step step = {0};
    MS_TRY(ms_unpack(json, err, "{s?b}", "invert", &invert));
    MS_TRY(read_behavior(json, &step.behavior, err));
    step.invert = invert;
    return add_with_pattern(t, json, steps, step, err);
}

LOADER(punctuation) {
    ms_behavior behavior;
    MS_TRY(read_behavior(json, &behavior, err));
    return add_split(t, steps, PUNCTUATION, behavior, err);
}

LOADER(whitespace_split) {
    return add_split(t, steps, "\\s+", MS_REMOVED, err);
}

LOADER(whitespace) {
    ms_slice words = ms_slice_of("[\\w\\x{200C}\\x{200D}]+|[^\\w\\x{200C}\\x{200D}\\s]+");
    return add_search(t, steps, (ms_step){.behavior = MS_REMOVED, .invert = true}, words, false, err);
}

LOADER(bert_pre_tokenizer) {
    MS_TRY(whitespace_split(t, json, steps, err));
    return add_split(t, steps, PUNCTUATION, MS_ISOLATED, err);
}

LOADER(digits) {
    int each = 0;
    MS_TRY(ms_unpack(json, err, "{s?b}", "individual_digits", &each));
    return add_split(t, steps, each ? "\\p{N}" : "\\p{N}+", MS_ISOLATED, err);
}

LOADER(char_delimiter) {
    ms_slice delimiter;
    MS_TRY(ms_unpack(json, err, "{ss%}", "delimiter", &delimiter.data, &delimiter.length));
    return add_search(t, steps, (ms_step){.behavior = MS_REMOVED}, delimiter, true, err);
}

const ms_component ms_pre_tokenizers[] = {
    {"BertPreTokenizer", bert_pre_tokenizer},
    {"ByteLevel", byte_level},
    {"CharDelimiterSplit", char_delimiter},
    {"Digits", digits},
    {"Metaspace", metaspace},
    {"Punctuation", punctuation},
    {"Sequence", NULL},
    {"Split", split},
    {"Whitespace", whitespace},
    {"WhitespaceSplit", whitespace_split},
    {0},
};

/* Decoders */

LOADER(restore_bytes) {
    return add(t, steps, (ms_step){.rewrite = ms_restore_bytes, .all_tokens = true}, err);
}

LOADER(byte_fallback) {
    return add(t, steps, (ms_step){.rewrite = ms_restore_named, .all_tokens = true}, err);
}

LOADER(fuse) {
    return add(t, steps, (ms_step){.rewrite = ms_fuse_tokens, .all_tokens = true}, err);
}

LOADER(restore_spaces) {
    const char *mark;
    int scheme;
    MS_TRY(read_metaspace(json, &mark, &scheme, err));
    if (scheme != NEVER)
        MS_TRY(add_replace(t, steps, mark, "", MS_IF_FIRST, err));
    return add_replace(t, steps, mark, " ", MS_ALWAYS, err);
}

LOADER(end_words) {
    const char *suffix;
    MS_TRY(ms_unpack(json, err, "{ss}", "suffix", &suffix));
    MS_TRY(add_replace(t, steps, suffix, "", MS_IF_LAST, err));
    return add_replace(t, steps, suffix, " ", MS_ALWAYS, err);
}

LOADER(join_words) {
    static const char *const CLEANUP[][2] = {{" .", "."},   {" ?", "?"},     {" !", "!"},    {" ,", ","},
                                             {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},  {" do not", " don't"},
                                             {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};
    ms_step step = {.rewrite = ms_join_word, .when = MS_UNLESS_FIRST};
    int cleanup;
    MS_TRY(ms_unpack(json, err, "{ss% sb}", "prefix", &step.content.data, &step.content.length, "cleanup", &cleanup));
    MS_TRY(add(t, steps, step, err));
    for (int i = 0; cleanup && i < MS_COUNT(CLEANUP); i++)
        MS_TRY(add_replace(t, steps, CLEANUP[i][0], CLEANUP[i][1], MS_ALWAYS, err));
    return MS_OK;
}

LOADER(strip_content) {
    ms_step step = {.rewrite = ms_strip_content};
    MS_TRY(ms_unpack(json, err, "{ss% si si}", "content", &step.content.data, &step.content.length, "start", &step.left,
                     "stop", &step.right));
    return step.content.length > 0 ? add(t, steps, step, err) : MS_OK;
}

LOADER(join_pieces) {
    ms_step step = {.rewrite = ms_join_pieces, .all_tokens = true, .owner = t};
    json_t *denormalizer = NULL;
    int dummy, squeeze;
    MS_TRY(ms_unpack(json, err, "{ss% sb sb s?o}", "unk_surface", &step.content.data, &step.content.length,
                     "add_dummy_prefix", &dummy, "remove_extra_whitespaces", &squeeze, "denormalizer", &denormalizer));
    step.spaces.dummy = dummy, step.spaces.squeeze = squeeze;
    MS_TRY(add(t, steps, step, err));
    return denormalizer ? add_marking(t, denormalizer, steps, NULL, err) : MS_OK;
}

const ms_component ms_decoders[] = {
    {"BPEDecoder", end_words},
    {"ByteFallback", byte_fallback},
    {"ByteLevel", restore_bytes},
    {"Fuse", fuse},
    {"Metaspace", restore_spaces},
    {"Replace", replace},
    {"SentencePiece", join_pieces},
    {"Sequence", NULL},
    {"Strip", strip_content},
    {"WordPiece", join_words},
    {0},
};

/* Post-processors. Each wraps what those before it have made. */

static ms_status add_marker(ms_tokenizer *t, json_int_t id, bool after, size_t *inserted, ms_error *err) {
    if (!ms_token_of(t, id))
        return ms_fail(err, MS_EDATA, "there is no token with the id %lld", id);
    MS_TRY(ms_ids_put(after ? &t->after : &t->before, (int32_t)id, err));
    if (!after) {
        int32_t *place = t->before.data + (*inserted)++;
        memmove(place + 1, place, (t->before.count - *inserted) * sizeof *place);
        *place = (int32_t)id;
    }
    return MS_OK;
}

LOADER(cls_and_sep) {
    const char *name;
    json_int_t cls, sep;
    size_t inserted = 0;
    MS_TRY(ms_unpack(json, err, "{s[sI] s[sI]}", "cls", &name, &cls, "sep", &name, &sep));
    MS_TRY(add_marker(t, cls, false, &inserted, err));
    return add_marker(t, sep, true, &inserted, err);
}

LOADER(template) {
    json_t *single, *markers, *piece, *ids, *id;
    MS_TRY(ms_unpack(json, err, "{so so}", "single", &single, "special_tokens", &markers));
    size_t i, k, inserted = 0, texts = 0;
    json_array_foreach(single, i, piece) {
        const char *name;
        if (json_object_get(piece, "Sequence")) {
            texts++;
            continue;
        }
        MS_TRY(ms_unpack(piece, err, "{s{ss}}", "SpecialToken", "id", &name));
        MS_TRY(ms_unpack(markers, err, "{s{so}}", name, "ids", &ids));
        json_array_foreach(ids, k, id) {
            MS_TRY(add_marker(t, json_is_integer(id) ? json_integer_value(id) : -1, texts > 0, &inserted, err));
        }
    }
    return texts == 1 ? MS_OK : ms_fail(err, MS_EINVAL, "the template must hold the text once, not %zu times", texts);
}

LOADER(offsets_only) {
    return MS_OK;
}

const ms_component ms_post_processors[] = {
    {"BertProcessing", cls_and_sep},    {"ByteLevel", offsets_only},
    {"RobertaProcessing", cls_and_sep}, {"Sequence", NULL},
    {"TemplateProcessing", template},   {0},
};
