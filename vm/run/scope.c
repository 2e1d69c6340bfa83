#include "vm/run/scope.h"

#include "vm/base/names.h"

#include <stdlib.h>

struct ms_scope {
    ms_scope *parent;
    int references;
    ms_pool pool;
    ms_names names;
    ms_entry **entries;
    int count;
};

ms_status ms_scope_new(ms_scope *parent, ms_scope **out, ms_error *err) {
    ms_scope *s = malloc(sizeof *s);
    if (!s)
        return ms_no_memory(err);
    *s = (ms_scope){.parent = parent ? ms_scope_retain(parent) : NULL, .references = 1};
    *out = s;
    return MS_OK;
}

ms_scope *ms_scope_retain(ms_scope *s) {
    s->references++;
    return s;
}

void ms_scope_release(ms_scope *s) {
    while (s && --s->references == 0) {
        for (int i = 0; i < s->count; i++) /* first, since state may refer to other entries */
            if (s->entries[i]->free_state)
                s->entries[i]->free_state(s->entries[i]->state);
        for (int i = 0; i < s->count; i++)
            ms_tensor_release(s->entries[i]->tensor);
        ms_scope *parent = s->parent;
        ms_pool_free(&s->pool);
        free(s);
        s = parent;
    }
}

ms_entry *ms_scope_find(const ms_scope *s, const char *name) {
    ms_entry *entry = NULL;
    for (; s && !entry; s = s->parent)
        entry = ms_names_get(&s->names, name);
    return entry;
}

ms_status ms_scope_entry(ms_scope *s, const char *name, ms_entry **out, ms_error *err) {
    ms_entry *entry = ms_names_get(&s->names, name);
    if (!entry) {
        entry = MS_NEW(&s->pool, ms_entry, 1);
        if (entry)
            entry->name = ms_pool_string(&s->pool, name);
        if (!entry || !entry->name || !MS_PUSH(&s->pool, s->entries, s->count, entry) ||
            !ms_names_add(&s->names, &s->pool, entry->name, entry))
            return ms_no_memory(err);
    }
    *out = entry;
    return MS_OK;
}

int ms_scope_count(const ms_scope *s) {
    return s->count;
}

ms_entry *ms_scope_at(const ms_scope *s, int index) {
    return s->entries[index];
}

void ms_entry_bind(ms_entry *entry, ms_tensor *tensor) {
    if (tensor)
        ms_tensor_retain(tensor);
    ms_tensor_release(entry->tensor);
    entry->tensor = tensor;
}
