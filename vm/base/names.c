#include "vm/base/names.h"

#include "vm/base/hash.h"

struct ms_name {
    const char *name;
    void *item;
};

/* The slot that has the name, or the empty one where it would go. */
static struct ms_name *probe(const ms_names *table, const char *name) {
    size_t mask = table->capacity - 1, at = ms_hash_string(0, name) & mask; /* the capacity is a power of two */
    while (table->slots[at].name && strcmp(table->slots[at].name, name) != 0)
        at = (at + 1) & mask;
    return &table->slots[at];
}

void *ms_names_get(const ms_names *table, const char *name) {
    return table->capacity ? probe(table, name)->item : NULL;
}

bool ms_names_add(ms_names *table, ms_pool *pool, const char *name, void *item) {
    if (2 * table->count >= table->capacity) {
        ms_names larger = {.count = table->count, .capacity = table->capacity ? 2 * table->capacity : 16};
        larger.slots = MS_NEW(pool, struct ms_name, larger.capacity);
        if (!larger.slots)
            return false;
        for (size_t i = 0; i < table->capacity; i++)
            if (table->slots[i].name)
                *probe(&larger, table->slots[i].name) = table->slots[i];
        *table = larger;
    }
    *probe(table, name) = (struct ms_name){name, item};
    table->count++;
    return true;
}
