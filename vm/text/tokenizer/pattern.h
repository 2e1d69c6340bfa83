/* The patterns of a tokenizer.json, which are written for Oniguruma, on PCRE2. */
#ifndef MS_TOKENIZER_PATTERN_H
#define MS_TOKENIZER_PATTERN_H

#include "vm/text/tokenizer/text.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* The caller frees *out with pcre2_code_free. */
ms_status ms_pattern_compile(ms_slice source, bool literal, pcre2_code **out, ms_error *err);

/* One thread's state, for any pattern. */
typedef struct ms_matcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
} ms_matcher;

ms_status ms_matcher_init(ms_matcher *matcher, ms_error *err); /* free it even after a failure */
void ms_matcher_free(ms_matcher *matcher);

/* A walk over the matches in a text. Set `pattern` and `text`, and zero the rest. */
typedef struct ms_search {
    const pcre2_code *pattern;
    ms_slice text;
    bool found;
    size_t gap, start, end; /* the text since the match before is [gap, start), and this match is [start, end) */
} ms_search;

/* When there is no further match, `found` is false, and start and end are the end of the text. */
ms_status ms_search_next(ms_search *search, ms_matcher *matcher, ms_error *err);

#endif
