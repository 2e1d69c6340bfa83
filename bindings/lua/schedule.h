#ifndef MS_LUA_SCHEDULE_H
#define MS_LUA_SCHEDULE_H

#include "bindings/lua/binding.h"
#include "vm/passes/schedule.h"

ms_schedule *ms_lua_check_schedule(lua_State *L, int index); /* borrowed while the value is on the stack */
void ms_lua_open_schedule(lua_State *L);

#endif
