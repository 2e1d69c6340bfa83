/* Moonshard for code that uses Lua's own API. */
#ifndef MOONSHARD_LUA_H
#define MOONSHARD_LUA_H

#include "moonshard_op.h"

#ifdef __cplusplus
extern "C" {
#endif

#include <lauxlib.h>
#include <lua.h>

lua_State *ms_lua_state(const ms_interp *interp); /* borrowed */

/* For a module's luaopen function: registers the op, and pushes its Lua function. It raises on failure. It calls only
 * Lua, so the module need not be linked with Moonshard. */
static inline void ms_lua_register_op(lua_State *L, const ms_custom_op *op) {
    if (lua_getfield(L, LUA_REGISTRYINDEX, "moonshard.register_op") != LUA_TFUNCTION)
        luaL_error(L, "this module adds an op to Moonshard; require 'moonshard' first");
    lua_pushlightuserdata(L, (void *)op);
    lua_call(L, 1, 1);
}

#ifdef __cplusplus
}
#endif
#endif
