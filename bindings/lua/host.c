/* What the host allows a script. */
#include "bindings/lua/binding.h"

void ms_lua_need_files(lua_State *L, const char *what) {
    if (ms_lua_context(L)->restricted)
        ms_lua_error(L, "%s needs file access, which the host does not allow this script", what);
}

/* need_files(what), for the standard library to call before it uses `io` or `os`. */
static int l_need_files(lua_State *L) {
    ms_lua_need_files(L, luaL_checkstring(L, 1));
    return 0;
}

/* is_capped(): whether the host limits this interpreter's memory. */
static int l_is_capped(lua_State *L) {
    lua_pushboolean(L, ms_lua_context(L)->device->ledger.limit > 0);
    return 1;
}

void ms_lua_open_host(lua_State *L) {
    static const luaL_Reg functions[] = {{"need_files", l_need_files}, {"is_capped", l_is_capped}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
