/* A table from strings to pointers, in a pool. Zeroed, it is empty. */
#ifndef MS_NAMES_H
#define MS_NAMES_H

#include "vm/base/pool.h"

typedef struct ms_names {
    struct ms_name *slots;
    size_t count, capacity;
} ms_names;

void *ms_names_get(const ms_names *table, const char *name); /* NULL if absent */

/* Adds a name that is absent. It is not copied. False when out of memory. */
bool ms_names_add(ms_names *table, ms_pool *pool, const char *name, void *item);

#endif
