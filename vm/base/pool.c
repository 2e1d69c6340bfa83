#include "vm/base/pool.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

struct ms_pool_block {
    struct ms_pool_block *next;
    size_t used, size;
    alignas(max_align_t) char data[];
};

#ifdef __SANITIZE_ADDRESS__
enum { FIRST_BYTES = 0, BLOCK_BYTES = 0 }; /* an allocation each, so that overruns are seen */
#else
enum { FIRST_BYTES = 512, BLOCK_BYTES = 32 * 1024 }; /* many pools last for one op, and a block has to be zeroed */
#endif

void *ms_pool_alloc(ms_pool *pool, size_t bytes) {
    bytes = (bytes + alignof(max_align_t) - 1) / alignof(max_align_t) * alignof(max_align_t);
    struct ms_pool_block *block = pool->blocks;
    if (!block || block->size - block->used < bytes) {
        size_t usual = block ? BLOCK_BYTES : FIRST_BYTES, size = bytes > usual ? bytes : usual;
        block = calloc(1, sizeof *block + size);
        if (!block)
            return NULL;
        block->next = pool->blocks;
        block->size = size;
        pool->blocks = block;
    }
    block->used += bytes;
    return block->data + block->used - bytes;
}

void *ms_pool_copy(ms_pool *pool, const void *data, size_t bytes) {
    void *copy = ms_pool_alloc(pool, bytes);
    return copy && bytes ? memcpy(copy, data, bytes) : copy;
}

char *ms_pool_string(ms_pool *pool, const char *text) {
    return ms_pool_copy(pool, text, strlen(text) + 1);
}

void ms_pool_free(ms_pool *pool) {
    while (pool->blocks) {
        struct ms_pool_block *next = pool->blocks->next;
        free(pool->blocks);
        pool->blocks = next;
    }
}

/* The capacity is the next power of two, so it need not be stored. */
bool ms_pool_grow(ms_pool *pool, void *array, int count, size_t item_bytes) {
    if (count & (count - 1))
        return true;
    void *old, *larger = ms_pool_alloc(pool, (count ? 2 * (size_t)count : 1) * item_bytes);
    if (!larger)
        return false;
    memcpy(&old, array, sizeof old);
    if (count)
        memcpy(larger, old, (size_t)count * item_bytes);
    memcpy(array, &larger, sizeof larger);
    return true;
}
