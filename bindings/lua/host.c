#include "bindings/lua/binding.h"

void ms_lua_need_files(lua_State *L, const char *what) {
    if (ms_lua_context(L)->restricted)
        ms_lua_error(L, "%s touches files, which the host does not allow this script", what);
}

void ms_lua_open_host(lua_State *L) {
    (void)L;
}
