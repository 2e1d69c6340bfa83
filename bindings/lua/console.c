#include "bindings/lua/binding.h"

void ms_lua_open_console(lua_State *L) {
    (void)L;
}
