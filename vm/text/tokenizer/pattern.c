#include "vm/text/tokenizer/pattern.h"

#include <stdlib.h>

enum { STACK_BYTES = 256 << 20 }; /* address space: pages are touched only by a group that repeats very often */

/* The two libraries disagree on these classes. Outside brackets, Oniguruma's \w has Latin-1's other numbers too. */
static const char SPACE[] = "\\t-\\r\\x{85}\\p{Z}";
static const char WORD[] = "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24B6}-\\x{24E9}\\x{1F130}-\\x{1F149}"
                           "\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}";
static const char HEX[] = "0-9a-fA-F";

static ms_status translate_escape(ms_slice escape, bool in_class, ms_chars *out, ms_error *err) {
    char letter = (char)(escape.data[1] | 0x20);
    bool negated = letter != escape.data[1];
    const char *members = letter == 's' ? SPACE : letter == 'w' ? WORD : letter == 'h' ? HEX : NULL;
    if (!members || (negated && in_class))
        return ms_chars_add(out, escape, err);
    MS_TRY(ms_chars_add(out, ms_slice_of(in_class ? "" : negated ? "[^" : "["), err));
    MS_TRY(ms_chars_add(out, ms_slice_of(members), err));
    return ms_chars_add(out, ms_slice_of(in_class ? "" : members == WORD ? "\\xB2\\xB3\\xB9\\xBC-\\xBE]" : "]"), err);
}

/* PCRE2 has no classes within classes, and would read their brackets as members, so unions are flattened. */
static ms_status translate(ms_slice source, ms_chars *out, ms_error *err) {
    size_t depth = 0;
    for (size_t i = 0; i < source.length; i++) {
        ms_slice rest = ms_between(source, i, source.length);
        if (rest.data[0] == '\\' && rest.length > 1) {
            MS_TRY(translate_escape(ms_between(rest, 0, 2), depth > 0, out, err));
            i++;
            continue;
        }
        if (depth > 0 && (ms_starts_with(rest, ms_slice_of("&&")) || ms_starts_with(rest, ms_slice_of("[^")) ||
                          ms_starts_with(rest, ms_slice_of("[:"))))
            return ms_fail(err, MS_EINVAL, "'%.2s' inside a character class is not supported", rest.data);
        bool inner = rest.data[0] == '[' ? depth++ > 0 : rest.data[0] == ']' && depth > 0 && --depth > 0;
        if (!inner)
            MS_TRY(ms_chars_add(out, ms_between(rest, 0, 1), err));
    }
    return MS_OK;
}

static ms_status compile(ms_slice source, uint32_t options, pcre2_code **out, ms_error *err) {
    int code;
    size_t offset;
    *out = pcre2_compile((PCRE2_SPTR)source.data, source.length, options | PCRE2_UTF, &code, &offset, NULL);
    if (!*out) {
        PCRE2_UCHAR why[200];
        pcre2_get_error_message(code, why, sizeof why);
        return ms_fail(err, MS_EDATA, "%s", (const char *)why);
    }
    pcre2_jit_compile(*out, PCRE2_JIT_COMPLETE); /* where there is none, PCRE2 interprets the pattern */
    return MS_OK;
}

ms_status ms_pattern_compile(ms_slice source, bool literal, pcre2_code **out, ms_error *err) {
    if (literal)
        return compile(source, PCRE2_LITERAL, out, err);
    ms_chars ours = {0};
    ms_status status = translate(source, &ours, err);
    if (status == MS_OK)
        status = compile(ms_chars_text(&ours), PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, out, err);
    free(ours.data);
    return status == MS_OK ? MS_OK : ms_wrap(err, "the pattern '%.300s'", source.data);
}

ms_status ms_matcher_init(ms_matcher *matcher, ms_error *err) {
    matcher->data = pcre2_match_data_create(1, NULL);
    matcher->context = pcre2_match_context_create(NULL);
    matcher->stack = pcre2_jit_stack_create(32 << 10, STACK_BYTES, NULL);
    if (!matcher->data || !matcher->context)
        return ms_no_memory(err);
    pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
    return MS_OK;
}

void ms_matcher_free(ms_matcher *matcher) {
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
    pcre2_jit_stack_free(matcher->stack);
}

ms_status ms_search_next(ms_search *search, ms_matcher *matcher, ms_error *err) {
    ms_slice text = search->text;
    uint32_t options = PCRE2_NO_UTF_CHECK | (search->found ? PCRE2_NOTEMPTY_ATSTART : 0);
    /* Going back over a long run is fine; only a pattern that does so again and again should meet the limit. */
    size_t limit = 10000000 + 8 * text.length;
    pcre2_set_match_limit(matcher->context, limit < UINT32_MAX ? (uint32_t)limit : UINT32_MAX);
    int code = pcre2_match(search->pattern, (PCRE2_SPTR)text.data, text.length, search->end, options, matcher->data,
                           matcher->context);
    search->gap = search->end;
    search->found = code >= 0;
    if (!search->found && code != PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR why[200];
        pcre2_get_error_message(code, why, sizeof why);
        return ms_fail(err, MS_EDATA, "a regular expression of the tokenizer failed on this text: %s",
                       (const char *)why);
    }
    const size_t *range = pcre2_get_ovector_pointer(matcher->data);
    search->start = search->found ? range[0] : text.length;
    search->end = search->found ? range[1] : text.length;
    return MS_OK;
}
