/* The inside of an interpreter. */
#ifndef MS_INTERP_H
#define MS_INTERP_H

#include "bindings/embed/moonshard.h"
#include "vm/runtime/context.h"

#include <lua.h>

struct ms_interp {
    lua_State *L;
    ms_context *ctx;
    ms_options options;
    bool interrupted; /* the error in flight came from ms_interrupt */
};

/* Takes over `network` (NULL for one rank), also on failure. `cores` is the default thread count, or 0. */
ms_status ms_interp_open(ms_network *network, int cores, const ms_options *options, ms_interp **out, ms_error *err);

static inline ms_interp **ms_interp_slot(lua_State *L) {
    return lua_getextraspace(L);
}

/* Calls `body` with `data` as a light userdata, and turns whatever it raises into *err. */
ms_status ms_interp_protect(ms_interp *interp, lua_CFunction body, void *data, ms_error *err);

/* Pushes "train.lua:14" for the innermost call outside the stdlib, or "" if there is none. */
const char *ms_interp_push_line(lua_State *L);

#endif
