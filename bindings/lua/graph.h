/* Programs, variables and ops, for the files of the binding that build or compile graphs. */
#ifndef MS_LUA_GRAPH_H
#define MS_LUA_GRAPH_H

#include "bindings/lua/binding.h"
#include "vm/passes/pipeline.h"

/* A program's user value is a table: `owner` is its Lua object, and [id] the one userdata of each variable. */
ms_program *ms_lua_check_program(lua_State *L, int index);

/* `program` is the stack index of the program that the variable must belong to. NULL stands for false or nil. */
void ms_lua_push_variable(lua_State *L, int program, ms_var *var);
ms_var *ms_lua_check_variable(lua_State *L, int program, int index);

/* A list of variables (nil is an empty one). Pushes the scratch memory that holds the array. */
ms_var **ms_lua_check_variables(lua_State *L, int program, int index, int *count);

const ms_op_def *ms_lua_check_op(lua_State *L, int index);

/* Attributes from a table, or nil. Pushes one value, which with that table keeps the result alive. */
const ms_attr *ms_lua_check_attrs(lua_State *L, int index, const ms_op_def *def, const char *title);
void ms_lua_push_attr(lua_State *L, const ms_attr_def *def, const ms_attr *attr);

/* From an ms.PipelineRequest. Pushes the scratch memory that the result points to. */
void ms_lua_read_pipeline(lua_State *L, int table, ms_pipeline *out);

/* { type, attrs, inputs, outputs, phase, role, ... } */
void ms_lua_push_op(lua_State *L, const ms_op *op);
void ms_lua_push_listing(lua_State *L, const ms_program *program);

#endif
