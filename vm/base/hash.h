/* Hashes that are equal on every rank and in every release: random streams are keyed by them. */
#ifndef MS_HASH_H
#define MS_HASH_H

#include <stdint.h>
#include <string.h>
#include <xxhash.h>

static inline uint64_t ms_hash_bytes(uint64_t hash, const void *data, size_t bytes) {
    return XXH64(data, bytes, hash);
}

static inline uint64_t ms_hash_int(uint64_t hash, int64_t value) {
    return ms_hash_bytes(hash, &value, sizeof value);
}

static inline uint64_t ms_hash_string(uint64_t hash, const char *text) {
    return ms_hash_bytes(hash, text, strlen(text));
}

#endif
