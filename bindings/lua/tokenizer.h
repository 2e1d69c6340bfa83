/* The native half of ms.tokenizer. */
#ifndef MS_LUA_TOKENIZER_H
#define MS_LUA_TOKENIZER_H

#include "vm/text/tokenizer/tokenizer.h"

#include <lua.h>

/* From a tokenizer's `native` field. Borrowed while the value at `index` lives. May raise. */
const ms_tokenizer *ms_lua_check_tokenizer(lua_State *L, int index);

#endif
