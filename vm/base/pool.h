/* Many small allocations that are freed together. A zeroed pool is empty. */
#ifndef MS_POOL_H
#define MS_POOL_H

#include <stdbool.h>
#include <stddef.h>

typedef struct ms_pool {
    struct ms_pool_block *blocks;
} ms_pool;

void *ms_pool_alloc(ms_pool *pool, size_t bytes); /* zeroed; NULL only when out of memory */
void *ms_pool_copy(ms_pool *pool, const void *data, size_t bytes);
char *ms_pool_string(ms_pool *pool, const char *text);
void ms_pool_free(ms_pool *pool);

#define MS_NEW(pool, type, count) ((type *)ms_pool_alloc(pool, sizeof(type) * (size_t)(count)))

/* Makes room for one more item in an array that has only ever grown through this call. `array` is a T **. */
bool ms_pool_grow(ms_pool *pool, void *array, int count, size_t item_bytes);

/* Appends to such an array; false when out of memory. */
#define MS_PUSH(pool, array, count, item)                                                                              \
    (ms_pool_grow(pool, &(array), count, sizeof(__typeof__(*(array)))) ? ((array)[(count)++] = (item), true) : false)

#endif
