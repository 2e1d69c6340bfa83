/* How much memory Linux will still give this process. */
#ifndef MS_HOST_MEMORY_H
#define MS_HOST_MEMORY_H

#include <stddef.h>

/* In bytes: the lesser of MemAvailable and the room under any cgroup limit. */
size_t ms_free_host_memory(void);

#endif
