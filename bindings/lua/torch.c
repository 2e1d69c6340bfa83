#include "bindings/lua/binding.h"

void ms_lua_open_torch(lua_State *L) {
    (void)L;
}
