/* The state of Lua's math.random, which Lua itself can only seed. */
#include "bindings/lua/binding.h"

#include <lualib.h>
#include <string.h>

/* random_state(state): the generator's bytes; `state` replaces them. The upvalue is its userdata, or nil. */
static int l_random_state(lua_State *L) {
    size_t length = 0;
    const char *given = luaL_optlstring(L, 1, NULL, &length);
    void *state = lua_touserdata(L, lua_upvalueindex(1));
    size_t size = state ? lua_rawlen(L, lua_upvalueindex(1)) : 0;
    if (state && given && length == size)
        memcpy(state, given, size);
    lua_pushlstring(L, state, size);
    return 1;
}

void ms_lua_open_random(lua_State *L) {
    int core = lua_gettop(L);
    bool found = lua_getglobal(L, LUA_MATHLIBNAME) == LUA_TTABLE && lua_getfield(L, -1, "random") == LUA_TFUNCTION &&
                 lua_iscfunction(L, -1) && lua_getupvalue(L, -1, 1);
    if (!found) /* a host's own state may lack it */
        lua_pushnil(L);
    lua_pushcclosure(L, l_random_state, 1);
    lua_setfield(L, core, "random_state");
    lua_settop(L, core);
}
