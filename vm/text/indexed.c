#include "vm/text/indexed.h"

#include <inttypes.h>

enum { VERSION_AT = 9, TYPE_AT = 17, COUNTS_AT = 18 };

static ms_status parse_type(int code, ms_array *tokens, ms_error *err) {
    static const ms_array types[] = {
        [1] = {.stored = "uint8", .item_bytes = 1}, [2] = {.stored = "int8", .item_bytes = 1},
        [3] = {.stored = "int16", .item_bytes = 2}, [MS_INDEX_INT32] = {.stored = "int32", .item_bytes = 4},
        [5] = {.stored = "int64", .item_bytes = 8}, [MS_INDEX_UINT16] = {.stored = "uint16", .item_bytes = 2},
    };
    if (code >= MS_COUNT(types) || !types[code].stored)
        return ms_fail(err, MS_EDATA, "its dtype code %d is not an integer type, so it does not hold tokens", code);
    *tokens = types[code];
    return MS_OK;
}

/* Where a sequence ends, in bytes; -1 if its entry is impossible. */
static int64_t sequence_end(const ms_index *index, int64_t sequence) {
    int64_t offset = ms_int64_at(index->offsets, sequence), length = ms_int32_at(index->lengths, sequence);
    return offset < 0 || offset > MS_MAX_ELEMENTS || length < 0 ? -1
                                                                : offset + length * (int64_t)index->tokens.item_bytes;
}

ms_status ms_index_parse(const uint8_t *file, size_t size, ms_index *out, ms_error *err) {
    if (size >= 6 && memcmp(file, "TNTIDX", 6) == 0)
        return ms_fail(err, MS_EDATA, "it is Megatron's older 'lazy' index; tokenize again, with --dataset-impl mmap");
    if (size < MS_INDEX_HEADER || memcmp(file, MS_INDEX_MAGIC, sizeof MS_INDEX_MAGIC) != 0)
        return ms_fail(err, MS_EDATA, "it is not a Megatron .idx file");
    int64_t version = ms_int64_at(file + VERSION_AT, 0);
    if (version != MS_INDEX_VERSION)
        return ms_fail(err, MS_EDATA, "it has version %" PRId64 ", but only %d is supported", version,
                       MS_INDEX_VERSION);

    ms_index index = {0};
    MS_TRY(parse_type(file[TYPE_AT], &index.tokens, err));
    uint64_t sequences = (uint64_t)ms_int64_at(file + COUNTS_AT, 0), edges = (uint64_t)ms_int64_at(file + COUNTS_AT, 1);
    uint64_t needed = MS_INDEX_HEADER + 12 * sequences + 8 * edges;
    /* A multimodal index ends with one more byte for each sequence. */
    if (sequences > size || edges > size || edges == 0 || (size != needed && size != needed + sequences))
        return ms_fail(err, MS_EDATA,
                       "its %zu bytes do not match the %" PRIu64 " sequences and %" PRIu64
                       " document boundaries that it lists; copy it again",
                       size, sequences, edges);
    index.sequences = (int64_t)sequences;
    index.documents = (int64_t)edges - 1;
    index.lengths = file + MS_INDEX_HEADER;
    index.offsets = index.lengths + 4 * sequences;
    index.firsts = index.offsets + 8 * sequences;

    int64_t bytes = sequences > 0 ? sequence_end(&index, index.sequences - 1) : 0;
    if (bytes < 0)
        return ms_fail(err, MS_EDATA, "the entry of its last sequence is damaged");
    if (ms_int64_at(index.firsts, 0) != 0 || ms_int64_at(index.firsts, index.documents) != index.sequences)
        return ms_fail(err, MS_EDATA, "its documents do not cover its %" PRIu64 " sequences", sequences);
    index.tokens.ndim = 1;
    index.tokens.dims[0] = bytes / (int64_t)index.tokens.item_bytes;
    *out = index;
    return MS_OK;
}

ms_status ms_index_verify(const ms_index *index, int64_t from, int64_t to, ms_error *err) {
    for (int64_t i = from; i < to && i < index->sequences; i++)
        if (sequence_end(index, i) < 0 || ms_int64_at(index->offsets, i) != (i ? sequence_end(index, i - 1) : 0))
            return ms_fail(err, MS_EDATA,
                           "sequence %" PRId64 " does not start where the one before it ends; it is damaged, or picks "
                           "out parts of the .bin file, which is not supported",
                           i);
    for (int64_t i = from; i < to && i < index->documents; i++)
        if (ms_int64_at(index->firsts, i) > ms_int64_at(index->firsts, i + 1))
            return ms_fail(err, MS_EDATA, "document %" PRId64 " ends before it starts", i);
    return MS_OK;
}

static int64_t sequence_start(const ms_index *index, int64_t sequence) {
    if (sequence < 0 || sequence >= index->sequences)
        return index->tokens.dims[0];
    return ms_int64_at(index->offsets, sequence) / (int64_t)index->tokens.item_bytes;
}

ms_bounds ms_index_document(const ms_index *index, int64_t document) {
    int64_t first = ms_int64_at(index->firsts, document), next = ms_int64_at(index->firsts, document + 1);
    return (ms_bounds){sequence_start(index, first), sequence_start(index, next > first ? next - 1 : first),
                       sequence_start(index, next)};
}
