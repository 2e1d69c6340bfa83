/* Megatron's indexed datasets. The .bin file is bare tokens; the .idx file cuts them into sequences, and groups those
 * into documents. */
#ifndef MS_INDEXED_H
#define MS_INDEXED_H

#include "vm/files/array.h"

#define MS_INDEX_MAGIC "MMIDIDX\0" /* with the string's own NUL */
enum { MS_INDEX_HEADER = 34, MS_INDEX_VERSION = 1, MS_INDEX_INT32 = 4, MS_INDEX_UINT16 = 8 };

typedef struct ms_index {
    ms_array tokens; /* the .bin file that it describes, without `data` */
    int64_t sequences, documents;
    const uint8_t *lengths, *offsets, *firsts; /* borrowed: int32 tokens, int64 bytes, int64 sequences */
} ms_index;

/* Reads the header, and checks the file's size against it. *out borrows `file`. */
ms_status ms_index_parse(const uint8_t *file, size_t size, ms_index *out, ms_error *err);

/* Checks that sequences [from, to) follow each other in the .bin file, and that documents [from, to) do in the list of
 * sequences. The range may pass the end of either. */
ms_status ms_index_verify(const ms_index *index, int64_t from, int64_t to, ms_error *err);

/* In tokens: where a document starts, where its last sequence does, and where it ends. */
typedef struct ms_bounds {
    int64_t start, last, end;
} ms_bounds;

ms_bounds ms_index_document(const ms_index *index, int64_t document);

/* Writes PREFIX.bin and PREFIX.idx in constant memory. They appear, whole, at the commit. */
typedef struct ms_index_writer ms_index_writer;

/* Ids are below `vocabulary`, which picks their type as Megatron does. */
ms_status ms_index_writer_new(const char *prefix, int32_t vocabulary, ms_index_writer **out, ms_error *err);
ms_status ms_index_writer_add(ms_index_writer *writer, const int32_t *ids, size_t count, ms_error *err);
ms_status ms_index_writer_end_sequence(ms_index_writer *writer, ms_error *err);
ms_status ms_index_writer_end_document(ms_index_writer *writer, ms_error *err); /* ends its last sequence too */
ms_status ms_index_writer_commit(ms_index_writer *writer, ms_error *err);
void ms_index_writer_free(ms_index_writer *writer); /* removes what was not committed; accepts NULL */

#endif
