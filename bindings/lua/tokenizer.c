#include "bindings/lua/binding.h"

void ms_lua_open_tokenizer(lua_State *L) {
    (void)L;
}
