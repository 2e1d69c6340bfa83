/* What the files of the native module, "moonshard.core", share. Anything here may raise unless it says otherwise, so
 * make the userdata first and the resource second. */
#ifndef MS_LUA_BINDING_H
#define MS_LUA_BINDING_H

#include "vm/ranks/context.h"
#include "vm/run/scope.h"

#include <lauxlib.h>

/* The chunk names of the standard library start with this. Errors skip its lines. */
#define MS_LUA_CHUNK_PREFIX "@stdlib/"

ms_context *ms_lua_context(lua_State *L);

/* "train.lua:14": the innermost line outside the standard library, or "" if there is none. Never raises. */
ms_text ms_lua_origin(lua_State *L);

bool ms_lua_in_script(lua_State *L, lua_Debug *frame); /* rather than in C or in the stdlib */

/* These put that line before the message, unless it starts with a line already. */
_Noreturn void ms_lua_raise(lua_State *L, const ms_error *err);
_Noreturn void ms_lua_error(lua_State *L, const char *format, ...) MS_PRINTF(2, 3);

static inline void ms_lua_try(lua_State *L, ms_status status, const ms_error *err) {
    if (status != MS_OK)
        ms_lua_raise(L, err);
}

/* Every function that opens, lists or changes a file calls this first. It raises in a restricted interpreter. */
void ms_lua_need_files(lua_State *L, const char *what);

/* Registers a metatable. `methods` (may be NULL) become its __index; `release` serves as __gc and __close. */
void ms_lua_define(lua_State *L, const char *type, const luaL_Reg *methods, lua_CFunction release);

/* Adds metamethods to such a type, and stores its metatable in the module's table for the stdlib to extend. */
void ms_lua_export_type(lua_State *L, const char *type, const char *field, const luaL_Reg *metamethods);

/* Pushes a zeroed userdata of such a type, with one user value. */
void *ms_lua_new(lua_State *L, const char *type, size_t bytes);

/* For a userdata that is one pointer, which closing clears: that pointer. `what` is for "this ... is closed". */
void *ms_lua_check_open(lua_State *L, int index, const char *type, const char *what);

/* Zeroed memory that lives while the userdata that this pushes does. */
void *ms_lua_scratch(lua_State *L, size_t count, size_t item_bytes);

/* Tells the collector of native memory that a userdata has just come to hold. */
void ms_lua_count_bytes(lua_State *L, size_t bytes);

/* Checked values. `what` names the thing in the message, as in "the shape of 'x'". */
ms_text ms_lua_describe(lua_State *L, int index); /* "the string 'abc'", "a table" */
_Noreturn void ms_lua_wrong_value(lua_State *L, int index, const char *what, const char *wanted);
bool ms_lua_test_integer(lua_State *L, int index, int64_t *out);
int64_t ms_lua_check_integer(lua_State *L, int index, const char *what);
int ms_lua_check_int(lua_State *L, int index, const char *what);
double ms_lua_check_number(lua_State *L, int index, const char *what);
const char *ms_lua_check_string(lua_State *L, int index, const char *what);
ms_dtype ms_lua_check_dtype(lua_State *L, int index, const char *what);
ms_desc ms_lua_check_shape(lua_State *L, int index, ms_dtype dtype, const char *what);
int *ms_lua_check_ints(lua_State *L, int index, const char *each, int *count); /* pushes the scratch memory */
void ms_lua_push_shape(lua_State *L, const ms_desc *desc);
void ms_lua_push_integers(lua_State *L, const int64_t *values, int count);

void ms_lua_append(lua_State *L); /* pops a value onto the end of the list below it */

/* Fields of the table on top of the stack. */
void ms_lua_set_integer(lua_State *L, const char *key, int64_t value);
void ms_lua_set_integers(lua_State *L, const char *key, const int64_t *values, int count);
void ms_lua_set_strings(lua_State *L, const char *key, const char *const *values, int count);
void ms_lua_set_number(lua_State *L, const char *key, double value);
void ms_lua_set_boolean(lua_State *L, const char *key, bool value);
void ms_lua_set_string(lua_State *L, const char *key, const char *value); /* NULL is nil */
void ms_lua_set_desc(lua_State *L, const ms_desc *desc);                  /* `dtype` and `shape` */

bool ms_lua_get_boolean(lua_State *L, int table, const char *key);
int64_t ms_lua_get_integer(lua_State *L, int table, const char *key, int64_t fallback);
double ms_lua_get_number(lua_State *L, int table, const char *key, double fallback);
ms_dtype ms_lua_get_dtype(lua_State *L, int table, const char *key);
int ms_lua_get_choice(lua_State *L, int table, const char *key, const char *const choices[]); /* nil is the first */

/* Tensors. A userdata owns one reference. These give tensors on the host, except where they say otherwise. */
ms_tensor *ms_lua_peek_tensor(lua_State *L, int index);            /* ms_lua_test_tensor, but it may be on a GPU */
ms_tensor *ms_lua_test_tensor(lua_State *L, int index);            /* NULL if it is something else */
ms_tensor *ms_lua_check_tensor(lua_State *L, int index);           /* borrowed while the value is on the stack */
ms_tensor **ms_lua_new_tensor(lua_State *L);                       /* pushes an empty one, for a call to fill */
void ms_lua_count_tensor(lua_State *L, const ms_tensor *filled);   /* tells the collector how much it now holds */
ms_tensor *ms_lua_alloc_tensor(lua_State *L, const ms_desc *desc); /* those three steps, on the host; uninitialised */

/* A list of tensors, in which false is NULL. Pushes the scratch memory that holds the array. */
ms_tensor **ms_lua_check_tensors(lua_State *L, int index, int *count);
ms_tensor **ms_lua_check_feeds(lua_State *L, int index, int *count); /* these may be on the context's device */

/* For a call with several results. The first pushes an array for it to fill, then a list of empty tensors; the second,
 * with that list on top, moves the results into it. */
ms_tensor **ms_lua_new_tensors(lua_State *L, int count);
void ms_lua_fill_tensors(lua_State *L, ms_tensor *const *results, int count);

/* Scopes. Borrowed: retain it to keep it. Raises if it is closed. */
ms_scope *ms_lua_check_scope(lua_State *L, int index);

/* ms_handshake_group, with the script's line after `what`. */
void ms_lua_handshake(lua_State *L, int ring_id, uint64_t hash, const char *what, const char *hint);

/* Each of these adds its functions to the module's table, which is on top of the stack. */
void ms_lua_open_errors(lua_State *L);
void ms_lua_open_tensor(lua_State *L);
void ms_lua_open_elements(lua_State *L);
void ms_lua_open_scope(lua_State *L);
void ms_lua_open_program(lua_State *L);
void ms_lua_open_variable(lua_State *L);
void ms_lua_open_ops(lua_State *L);
void ms_lua_open_job(lua_State *L);
void ms_lua_open_pipeline(lua_State *L);
void ms_lua_open_mesh(lua_State *L);
void ms_lua_open_device(lua_State *L);
void ms_lua_open_files(lua_State *L);
void ms_lua_open_torch(lua_State *L);
void ms_lua_open_tokenizer(lua_State *L);
void ms_lua_open_dataset(lua_State *L);
void ms_lua_open_stop(lua_State *L);
void ms_lua_open_host(lua_State *L);
void ms_lua_open_random(lua_State *L);
void ms_lua_open_system(lua_State *L);

#endif
