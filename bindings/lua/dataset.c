#include "bindings/lua/binding.h"

void ms_lua_open_dataset(lua_State *L) {
    (void)L;
}
