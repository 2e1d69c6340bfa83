/* The native half of ms.optim. Each of these may raise a Lua error. */
#ifndef MS_LUA_OPTIMIZER_H
#define MS_LUA_OPTIMIZER_H

#include "vm/runtime/optimizer.h"

#include <lua.h>

/* An open optimizer, borrowed while the value at `index` lives. */
ms_optimizer *ms_lua_check_optimizer(lua_State *L, int index);

/* From { lr =, weight_decay =, update = }. */
void ms_lua_read_hyper(lua_State *L, int index, ms_hyper *out);

/* As { grad_norm =, lr =, loss_scale =, skipped =, found_inf =, empty =, updates = }. */
void ms_lua_push_update_result(lua_State *L, const ms_update_result *result);

/* Adds `new_optimizer` to the table of natives on top of the stack. */
void ms_lua_open_optimizer(lua_State *L);

#endif
