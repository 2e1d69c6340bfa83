/* The native half of ms.optim. Each of these may raise a Lua error. */
#ifndef MS_LUA_OPTIMIZER_H
#define MS_LUA_OPTIMIZER_H

#include "vm/run/optimizer.h"

#include <lua.h>

/* An open optimizer, borrowed while the value at `index` lives. */
ms_optimizer *ms_lua_check_optimizer(lua_State *L, int index);

/* "weight", "gradient", "moment1" or "moment2". */
ms_quantity ms_lua_check_quantity(lua_State *L, int index);

/* From { lr =, weight_decay =, update = }. */
void ms_lua_read_hyper(lua_State *L, int index, ms_hyper *out);

/* As { grad_norm =, lr =, loss_scale =, skipped =, found_inf =, empty =, updates =, culprit = }. */
void ms_lua_push_update_result(lua_State *L, const ms_update_result *result);

/* These add their functions to the module's table, on top of the stack. The first calls the second. */
void ms_lua_open_optimizer(lua_State *L);
void ms_lua_open_timing(lua_State *L);

#endif
