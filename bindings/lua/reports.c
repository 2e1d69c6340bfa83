#include "bindings/lua/binding.h"

void ms_lua_open_reports(lua_State *L) {
    (void)L;
}
