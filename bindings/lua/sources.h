/* The Lua text that is compiled into the library. scripts/packaging/embed.sh writes these tables at build time. */
#ifndef MS_SOURCES_H
#define MS_SOURCES_H

#include <lua.h>
#include <stddef.h>
#include <string.h>

typedef struct ms_lua_source {
    const char *name;            /* "moonshard.nn.linear", or "pretrain_gpt" */
    const char *path;            /* in the repository: "stdlib/nn/linear.lua", or "scripts/pretrain_gpt.lua" */
    const unsigned char *packed; /* by gzip */
    size_t packed_length, length;
} ms_lua_source;

/* Each is sorted by path, and ends with an entry whose name is NULL. */
extern const ms_lua_source ms_modules[]; /* argparse, then stdlib/ */
extern const ms_lua_source ms_scripts[]; /* scripts/ */

static inline const ms_lua_source *ms_find_source(const ms_lua_source *table, const char *name) {
    for (; table->name; table++)
        if (strcmp(table->name, name) == 0)
            return table;
    return NULL;
}

/* These push its text, or the function that it compiles to. They raise on failure. */
void ms_lua_push_source(lua_State *L, const ms_lua_source *source);
void ms_lua_load_source(lua_State *L, const ms_lua_source *source);

#endif
