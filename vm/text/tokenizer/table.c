#include "vm/text/tokenizer/table.h"

#include <stdlib.h>

enum { MAX_ENTRIES = 1 << 26 };

const ms_edge ms_trie_root = {.link = 0, .id = -1};

static ms_status grow(ms_table *table, ms_error *err) {
    if (table->count >= MAX_ENTRIES)
        return ms_fail(err, MS_EDATA, "there are more than %d merges, or bytes of tokens", MAX_ENTRIES);
    ms_table larger = {.count = table->count, .capacity = table->capacity ? 2 * table->capacity : 64};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return ms_no_memory(err);
    for (size_t i = 0; i < table->capacity; i++)
        if (table->slots[i].key)
            *ms_table_slot(&larger, table->slots[i].key) = table->slots[i];
    free(table->slots);
    *table = larger;
    return MS_OK;
}

ms_status ms_table_put(ms_table *table, int32_t a, int32_t b, ms_edge **out, ms_error *err) {
    if (2 * table->count >= table->capacity)
        MS_TRY(grow(table, err));
    uint64_t key = ms_table_key(a, b);
    *out = ms_table_slot(table, key);
    if (!(*out)->key)
        **out = (ms_edge){.key = key, .link = (int32_t)++table->count, .id = -1};
    return MS_OK;
}

size_t ms_trie_longest(const ms_table *trie, const ms_edge *from, const char *text, size_t length, int32_t *id) {
    size_t longest = 0;
    for (size_t i = 0; i < length && (from = ms_trie_walk(trie, from, text + i, 1)); i++)
        if (from->id >= 0)
            longest = i + 1, *id = from->id;
    return longest;
}

ms_status ms_trie_add(ms_table *trie, const char *text, size_t length, int32_t id, ms_error *err) {
    ms_edge *edge = NULL;
    for (size_t i = 0; i < length; i++)
        MS_TRY(ms_table_put(trie, edge ? edge->link : 0, (uint8_t)text[i], &edge, err));
    if (edge)
        edge->id = id;
    return MS_OK;
}
