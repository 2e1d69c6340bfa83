#include "bindings/lua/binding.h"

void ms_lua_open_files(lua_State *L) {
    (void)L;
}
