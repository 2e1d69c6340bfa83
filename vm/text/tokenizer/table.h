/* A hash table keyed by two integers, and a trie of bytes made from it. Zeroed, each is empty. */
#ifndef MS_TOKENIZER_TABLE_H
#define MS_TOKENIZER_TABLE_H

#include "vm/base/error.h"

#include <stddef.h>
#include <stdint.h>

typedef struct ms_edge {
    uint64_t key; /* 0 in an empty slot */
    int32_t link; /* in a trie, the child node; among merges, the rank */
    int32_t id;   /* the token that this makes, or -1 */
} ms_edge;

typedef struct ms_table {
    ms_edge *slots; /* the owner frees it */
    size_t count, capacity;
} ms_table;

static inline uint64_t ms_table_key(int32_t a, int32_t b) {
    return (uint64_t)1 << 63 | (uint64_t)a << 32 | (uint32_t)b;
}

static inline ms_edge *ms_table_slot(const ms_table *table, uint64_t key) {
    size_t mask = table->capacity - 1, i = (size_t)((key ^ key >> 29) * 0x9e3779b97f4a7c15U >> 32) & mask;
    while (table->slots[i].key && table->slots[i].key != key)
        i = (i + 1) & mask;
    return &table->slots[i];
}

/* NULL if absent. */
static inline const ms_edge *ms_table_get(const ms_table *table, int32_t a, int32_t b) {
    const ms_edge *slot = table->count ? ms_table_slot(table, ms_table_key(a, b)) : NULL;
    return slot && slot->key ? slot : NULL;
}

/* Finds an entry, or adds one with a link that no other has and no id. *out lasts until the next call. */
ms_status ms_table_put(ms_table *table, int32_t a, int32_t b, ms_edge **out, ms_error *err);

/* A trie's entries are its edges, keyed by node and byte. A walk starts at MS_ROOT, and gives NULL once it has left
 * the trie. */
extern const ms_edge ms_trie_root;
#define MS_ROOT (&ms_trie_root)

static inline const ms_edge *ms_trie_walk(const ms_table *trie, const ms_edge *from, const char *text, size_t length) {
    for (size_t i = 0; from && i < length; i++)
        from = ms_table_get(trie, from->link, (uint8_t)text[i]);
    return from;
}

static inline int32_t ms_trie_id(const ms_edge *entry) {
    return entry ? entry->id : -1;
}

/* The length of the longest token that continues `from` with a prefix of the text, and its id; 0 if there is none. */
size_t ms_trie_longest(const ms_table *trie, const ms_edge *from, const char *text, size_t length, int32_t *id);

/* Replaces the id of a text that is there already. An empty text is left out. */
ms_status ms_trie_add(ms_table *trie, const char *text, size_t length, int32_t id, ms_error *err);

#endif
