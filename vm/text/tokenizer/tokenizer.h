/* Text to ids and back, as Hugging Face's `tokenizers` does it. A tokenizer never changes once it is loaded, so threads
 * share it; each thread encodes with an ms_encoder of its own. */
#ifndef MS_TOKENIZER_H
#define MS_TOKENIZER_H

#include "vm/base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct json_t;

typedef struct ms_tokenizer ms_tokenizer;
typedef struct ms_encoder ms_encoder; /* scratch memory and a bounded cache of words; borrows its tokenizer */

/* The longest text that one call encodes. */
#define MS_MAX_TEXT ((size_t)1 << 30)

/* From a parsed tokenizer.json, which this may change and errors call `name`. With "split_special_tokens",
 * special_as_text always holds. The caller owns *out, which is untouched on failure. */
ms_status ms_tokenizer_load(struct json_t *root, const char *name, ms_tokenizer **out, ms_error *err);
/* The bytes of SentencePiece's .model file as a tree for ms_tokenizer_load, which the caller owns. Its model,
 * normalizer and decoder have the type "SentencePiece", which is ours alone. */
ms_status ms_sentencepiece_parse(const char *bytes, size_t length, const char *name, struct json_t **out,
                                 ms_error *err);
ms_status ms_tokenizer_bytes(ms_tokenizer **out, ms_error *err); /* an id is a byte, and any bytes are text */
void ms_tokenizer_free(ms_tokenizer *tokenizer);                 /* accepts NULL */

int32_t ms_tokenizer_size(const ms_tokenizer *tokenizer);                                  /* the largest id, plus 1 */
int32_t ms_tokenizer_id(const ms_tokenizer *tokenizer, const char *token, size_t length);  /* -1 if it has none */
const char *ms_tokenizer_token(const ms_tokenizer *tokenizer, int64_t id, size_t *length); /* borrowed; NULL if none */

/* Of the model, the added tokens and the template: all that decides the ids, but the normalizer and pre-tokenizer.
 * Saves record it, so it is equal in every release. */
uint64_t ms_tokenizer_hash(const ms_tokenizer *tokenizer);

/* Zeroed, these are empty. Calls append to them; set `count` to 0 to reuse one. The caller frees `data`, even after a
 * failure. */
typedef struct ms_ids {
    int32_t *data;
    size_t count, capacity;
} ms_ids;

typedef struct ms_chars {
    char *data;
    size_t count, capacity;
} ms_chars;

const ms_ids *ms_tokenizer_before(const ms_tokenizer *tokenizer); /* the start of its template; borrowed */

typedef struct ms_encode_options {
    bool add_special; /* add what the tokenizer's template puts around a text, such as [CLS] and [SEP] */
    bool
        special_as_text; /* "<|endoftext|>" inside the text is spelled out like any text, instead of being its one id */
    /* Both may be NULL, and concern the special tokens that are matched before normalizing. Bytes count from 0. */
    const ms_ids *spelled; /* ascending: those that start at these bytes are spelled out */
    ms_ids *found;         /* gets three numbers for each of the others: its start, its end and its index in `out` */
} ms_encode_options;

ms_status ms_encoder_new(const ms_tokenizer *tokenizer, ms_encoder **out, ms_error *err);
void ms_encoder_free(ms_encoder *encoder); /* accepts NULL */

/* Appends the ids of `text`, which may hold NULs. Text that is not UTF-8 is MS_EDATA, with the byte's number. On
 * failure out->count is as it was. Scratch memory is proportional to the longest text so far. */
ms_status ms_encode(ms_encoder *encoder, const char *text, size_t length, ms_encode_options options, ms_ids *out,
                    ms_error *err);

/* Appends the text of `ids`. An id with no token is MS_EDATA. Bytes that are not UTF-8 become U+FFFD, except under
 * ms_tokenizer_bytes. */
ms_status ms_decode(const ms_tokenizer *tokenizer, const int32_t *ids, size_t count, bool skip_special, ms_chars *out,
                    ms_error *err);

#endif
