#include "kernels/host_memory.h"

#include "vm/base/error.h"

#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The number after `label` on the first line that starts with it, or `otherwise`. */
static size_t read_number(const char *folder, const char *name, const char *label, size_t otherwise) {
    char path[PATH_MAX + 64], line[256];
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return otherwise;
    size_t number = otherwise;
    while (fgets(line, sizeof line, file))
        if (strncmp(line, label, strlen(label)) == 0) {
            char *digits = line + strlen(label), *end;
            size_t value = strtoull(digits, &end, 10);
            number = end == digits ? otherwise : value;
            break;
        }
    (void)fclose(file);
    return number;
}

typedef struct cgroup_version {
    const char *controller, *root, *limit, *usage, *inactive_cache, *active_cache;
} cgroup_version;

static const cgroup_version cgroup_versions[] = {
    {"::", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file ", "active_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file ",
     "total_active_file "},
};

/* `room`, or less where the group or one above it has a limit. Cached files give way, so they count as free. */
static size_t room_in_cgroup(const cgroup_version *v, const char *group, size_t room) {
    char folder[PATH_MAX];
    (void)snprintf(folder, sizeof folder, "%s%.*s", v->root, (int)strcspn(group, "\n"), group);
    for (; strlen(folder) >= strlen(v->root); *strrchr(folder, '/') = '\0') {
        size_t limit = read_number(folder, v->limit, "", SIZE_MAX);
        if (limit == SIZE_MAX)
            continue;
        size_t used = read_number(folder, v->usage, "", 0);
        size_t cached = read_number(folder, "memory.stat", v->inactive_cache, 0) +
                        read_number(folder, "memory.stat", v->active_cache, 0);
        used = used > cached ? used - cached : 0;
        size_t left = limit > used ? limit - used : 0;
        room = left < room ? left : room;
    }
    return room;
}

size_t ms_free_host_memory(void) {
    size_t room = read_number("/proc", "meminfo", "MemAvailable:", SIZE_MAX / 1024) * 1024;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return room;
    char line[PATH_MAX / 2];
    while (fgets(line, sizeof line, groups))
        for (int i = 0; i < MS_COUNT(cgroup_versions); i++) {
            const cgroup_version *v = &cgroup_versions[i];
            const char *found = strstr(line, v->controller);
            if (found && found == strchr(line, ':'))
                room = room_in_cgroup(v, found + strlen(v->controller), room);
        }
    (void)fclose(groups);
    return room;
}
