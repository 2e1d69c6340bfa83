/* The bytes that malloc has handed out, to any library. It is exact with GLIBC_TUNABLES=glibc.malloc.tcache_count=0,
 * and constant under AddressSanitizer, which looks for leaks itself. */
#ifndef EMBED_HEAP_H
#define EMBED_HEAP_H

#include <malloc.h>

static inline size_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

#endif
