/* Unicode's normal forms, and the steps that map one character at a time. */
#include "vm/text/tokenizer/steps.h"

enum { LONGEST_DECOMPOSITION = 18, CLASSES = 256 };

static int combining_class(int32_t c) {
    return utf8proc_get_property(c)->combining_class;
}

/* A stable counting sort by class. utf8proc's own sort takes quadratic time on a long run of marks. */
static void sort_marks(int32_t *marks, size_t count, int32_t *spare) {
    size_t next[CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++)
        next[combining_class(marks[i]) + 1]++;
    for (int k = 1; k < CLASSES; k++)
        next[k] += next[k - 1];
    for (size_t i = 0; i < count; i++)
        spare[next[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, spare, count * sizeof *marks);
}

static ms_status normalize_run(const ms_rewriting *r, ms_slice run, ms_error *err) {
    int form = r->step->form;
    size_t count = 0, at = 0;
    int32_t *chars;
    do {
        MS_TRY(ms_scratch_fit(r->scratch, 2 * (count + LONGEST_DECOMPOSITION) * sizeof *chars, err));
        chars = r->scratch->data;
        count += (size_t)utf8proc_decompose_char(ms_next_char(run, &at), chars + count, LONGEST_DECOMPOSITION,
                                                 UTF8PROC_DECOMPOSE | (form & UTF8PROC_COMPAT), NULL);
    } while (at < run.length);
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(chars[end]))
            end++;
        if (end - start > 1)
            sort_marks(chars + start, end - start, chars + count);
    }
    if (form & UTF8PROC_COMPOSE)
        count = (size_t)utf8proc_normalize_utf32(chars, (utf8proc_ssize_t)count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (size_t i = 0; i < count; i++)
        MS_TRY(ms_chars_put(r->out, chars[i], err));
    return MS_OK;
}

/* ASCII is in every form already, though its last character before other text may take a mark from it. */
ms_status ms_unicode_form(const ms_rewriting *r, ms_error *err) {
    const uint8_t *bytes = (const uint8_t *)r->text.data;
    for (size_t at = 0, start, end; at < r->text.length; at = end) {
        for (start = at; start < r->text.length && bytes[start] < 0x80;)
            start++;
        for (end = start; end < r->text.length && bytes[end] >= 0x80;)
            end++;
        start -= start > at && end > start;
        MS_TRY(ms_chars_add(r->out, ms_between(r->text, at, start), err));
        if (end > start)
            MS_TRY(normalize_run(r, ms_between(r->text, start, end), err));
    }
    return MS_OK;
}

ms_status ms_map_chars(const ms_rewriting *r, ms_error *err) {
    size_t kept = 0; /* the text from here on is unchanged so far */
    for (size_t at = 0; at < r->text.length;) {
        size_t start = at;
        int32_t c = ms_next_char(r->text, &at), mapped[3];
        int count = r->step->map(c, mapped);
        if (count == 1 && mapped[0] == c)
            continue;
        *r->first &= start > 0 || count > 0;
        MS_TRY(ms_chars_add(r->out, ms_between(r->text, kept, start), err));
        for (int i = 0; i < count; i++)
            MS_TRY(ms_chars_put(r->out, mapped[i], err));
        kept = at;
    }
    return ms_chars_add(r->out, ms_between(r->text, kept, r->text.length), err);
}

int ms_lowercase(int32_t c, int32_t out[3]) {
    out[0] = c >= 0x80 ? utf8proc_tolower(c) : c >= 'A' && c <= 'Z' ? c + 32 : c;
    out[1] = 0x307; /* the dot of U+0130, the one capital that becomes two characters */
    return c == 0x130 ? 2 : 1;
}

int ms_drop_marks(int32_t c, int32_t out[3]) {
    out[0] = c;
    return c < 0x80 || !ms_is_mark(c);
}

int ms_bert_drop_accents(int32_t c, int32_t out[3]) {
    out[0] = c;
    return c < 0x80 || utf8proc_category(c) != UTF8PROC_CATEGORY_MN;
}

int ms_bert_clean(int32_t c, int32_t out[3]) {
    out[0] = ms_is_space(c) ? ' ' : c;
    if (c < 0x7F)
        return c >= ' ' || c == '\t' || c == '\n' || c == '\r';
    return c != 0xFFFD && utf8proc_category(c) < UTF8PROC_CATEGORY_CC;
}

int ms_bert_pad_chinese(int32_t c, int32_t out[3]) {
    static const int32_t RANGES[][2] = {{0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},  {0x20000, 0x2A6DF},
                                        {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F}};
    for (int i = 0; i < MS_COUNT(RANGES) && c >= RANGES[i][0]; i++) {
        if (c <= RANGES[i][1]) {
            out[0] = out[2] = ' ', out[1] = c;
            return 3;
        }
    }
    out[0] = c;
    return 1;
}

int ms_nmt_clean(int32_t c, int32_t out[3]) {
    bool blank = c == '\t' || c == '\n' || c == '\f' || c == '\r' || c == 0x1680 || (c >= 0x200B && c <= 0x200F) ||
                 c == 0x2028 || c == 0x2029 || c == 0x2581 || c == 0xFEFF || c == 0xFFFD;
    out[0] = blank ? ' ' : c;
    return blank || !((c >= 1 && c < ' ') || c == 0x7F || c == 0x8F || c == 0x9F);
}
