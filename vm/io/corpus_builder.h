/* Tokenizes text files and JSON Lines into an indexed dataset, a batch at a time. Memory depends on the threads and on
 * the longest line, and the result on neither. */
#ifndef MS_CORPUS_BUILDER_H
#define MS_CORPUS_BUILDER_H

#include "vm/io/tokenizer/tokenizer.h"

enum { MS_MOST_WORKERS = 1024 };

typedef struct ms_corpus_input {
    const char *path;
    bool is_json; /* each line is a document; otherwise the file is one */
} ms_corpus_input;

/* The builder borrows all that this points to. */
typedef struct ms_corpus_recipe {
    const ms_tokenizer *tokenizer;
    const ms_corpus_input *inputs;
    int input_count;
    const char *keys[2]; /* the text's; or the prompt's and the completion's, which become two sequences */
    bool add_special;    /* the tokenizer's template goes around each document */
    int32_t eod;         /* ends each document, unless it is -1 or the template has just done so */
    int workers;
} ms_corpus_recipe;

typedef struct ms_corpus_progress {
    int64_t bytes, documents, tokens;
    int64_t empty; /* documents that were left out for having no tokens */
    bool done;
} ms_corpus_progress;

typedef struct ms_corpus_builder ms_corpus_builder;

/* The caller owns *out. After an error in any call, all that is left to do is to free it. */
ms_status ms_corpus_builder_new(const ms_corpus_recipe *recipe, const char *prefix, ms_corpus_builder **out,
                                ms_error *err);
ms_status ms_corpus_builder_step(ms_corpus_builder *builder, ms_corpus_progress *progress, ms_error *err);
ms_status ms_corpus_builder_commit(ms_corpus_builder *builder, ms_error *err); /* makes PREFIX.bin and PREFIX.idx */
void ms_corpus_builder_free(ms_corpus_builder *builder);                       /* accepts NULL */

#endif
