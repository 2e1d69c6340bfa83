/* The steps that edit text without looking into Unicode's tables. */
#include "vm/text/tokenizer/steps.h"

ms_status ms_replace(const ms_rewriting *r, ms_error *err) {
    ms_search search = {.pattern = r->step->pattern, .text = r->text};
    for (;;) {
        MS_TRY(ms_search_next(&search, r->matcher, err));
        MS_TRY(ms_chars_add(r->out, ms_between(r->text, search.gap, search.start), err));
        if (!search.found)
            return MS_OK;
        *r->first &= search.start > 0 || search.end == 0 || r->step->content.length > 0;
        MS_TRY(ms_chars_add(r->out, r->step->content, err));
    }
}

ms_status ms_prepend(const ms_rewriting *r, ms_error *err) {
    MS_TRY(ms_chars_add(r->out, r->step->content, err));
    return ms_chars_add(r->out, r->text, err);
}

ms_status ms_ensure_prefix(const ms_rewriting *r, ms_error *err) {
    return ms_starts_with(r->text, r->step->content) ? ms_chars_add(r->out, r->text, err) : ms_prepend(r, err);
}

ms_status ms_join_word(const ms_rewriting *r, ms_error *err) {
    if (ms_starts_with(r->text, r->step->content))
        return ms_chars_add(r->out, ms_between(r->text, r->step->content.length, r->text.length), err);
    MS_TRY(ms_chars_put(r->out, ' ', err));
    return ms_chars_add(r->out, r->text, err);
}

ms_status ms_strip_spaces(const ms_rewriting *r, ms_error *err) {
    size_t from = r->step->left ? ms_skip_spaces(r->text, 0) : 0, to = r->text.length;
    *r->first &= from == 0;
    if (r->step->right && from < to)
        to = ms_skip_spaces_back(r->text, to);
    return ms_chars_add(r->out, ms_between(r->text, from, to), err);
}

ms_status ms_strip_content(const ms_rewriting *r, ms_error *err) {
    ms_slice text = r->text, content = r->step->content;
    for (int i = 0; i < r->step->left && ms_starts_with(text, content); i++)
        text = ms_between(text, content.length, text.length);
    for (int i = 0; i < r->step->right && text.length >= content.length; i++) {
        if (!ms_starts_with(ms_between(text, text.length - content.length, text.length), content))
            break;
        text.length -= content.length;
    }
    return ms_chars_add(r->out, text, err);
}

/* A byte that prints as Latin-1 stands for itself. The other 68 are numbered from U+0100. */
static int32_t char_of_byte(int byte) {
    return byte <= 32 ? 256 + byte : byte >= 127 && byte <= 160 ? 289 + byte - 127 : byte == 173 ? 323 : byte;
}

int ms_byte_of_char(int32_t c) {
    int byte = c < 256 ? c : c < 289 ? c - 256 : c < 323 ? c - 289 + 127 : 173;
    return char_of_byte(byte) == c ? byte : -1;
}

ms_status ms_show_bytes(const ms_rewriting *r, ms_error *err) {
    MS_TRY(ms_chars_reserve(r->out, 2 * r->text.length, err));
    char *to = r->out->data + r->out->count;
    for (size_t i = 0; i < r->text.length; i++) {
        int32_t c = char_of_byte((uint8_t)r->text.data[i]);
        if (c >= 0x80)
            *to++ = (char)(0xC0 | c >> 6);
        *to++ = (char)(c >= 0x80 ? 0x80 | (c & 0x3F) : c);
    }
    r->out->count = (size_t)(to - r->out->data);
    return MS_OK;
}
