/* Custom ops for the tests. ops.c is also the Lua module `test_ops`, which registers them all. */
#ifndef EMBED_OPS_H
#define EMBED_OPS_H

#include <moonshard_lua.h>

/* out = tanh(scale * x * gain), with x [..., width] and gain [width]. It fails on an element beyond `limit`. */
extern const ms_custom_op gate_op;

int luaopen_test_ops(lua_State *L);

#endif
