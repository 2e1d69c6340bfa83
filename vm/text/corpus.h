/* A file of tokens or numbers, mapped into memory. Only the pages that are read take any. */
#ifndef MS_CORPUS_H
#define MS_CORPUS_H

#include "vm/text/indexed.h"

typedef enum ms_corpus_format { MS_CORPUS_BYTES, MS_CORPUS_NPY, MS_CORPUS_LLMC, MS_CORPUS_INDEXED } ms_corpus_format;

typedef struct ms_corpus ms_corpus;

/* For MS_CORPUS_INDEXED, `path` is without ".bin" and ".idx". The caller owns *out. Errors name the file. */
ms_status ms_corpus_open(const char *path, ms_corpus_format format, ms_corpus **out, ms_error *err);
void ms_corpus_free(ms_corpus *corpus); /* accepts NULL */

const ms_array *ms_corpus_array(const ms_corpus *corpus);
const ms_index *ms_corpus_index(const ms_corpus *corpus); /* NULL if it has none */

/* Touching a page that its file no longer has ends the process, so call this before each run of reads. */
ms_status ms_corpus_check(const ms_corpus *corpus, ms_error *err);

/* As ms_array_read, but fetches those pages together. */
void ms_corpus_read(const ms_corpus *corpus, int64_t first, int64_t count, uint8_t *out);

#endif
