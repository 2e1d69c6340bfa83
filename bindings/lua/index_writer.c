/* Writing an indexed dataset from Lua, for records that Lua tokenizes. */
#include "bindings/lua/dataset.h"
#include "bindings/lua/files.h"
#include "vm/text/indexed.h"

#define WRITER "ms.IndexWriter"

static int l_close(lua_State *L) {
    ms_index_writer **slot = (ms_index_writer **)luaL_checkudata(L, 1, WRITER);
    ms_index_writer_free(*slot);
    *slot = NULL;
    return 0;
}

static ms_index_writer *check_writer(lua_State *L) {
    return ms_lua_check_open(L, 1, WRITER, "index writer");
}

/* new_index_writer(prefix, vocabulary) */
static int l_new_index_writer(lua_State *L) {
    const char *prefix = ms_lua_check_path(L, 1, "tokenizing");
    int vocabulary = ms_lua_check_int(L, 2, "the vocabulary");
    ms_index_writer **slot = (ms_index_writer **)ms_lua_new(L, WRITER, sizeof *slot);
    ms_error err;
    ms_lua_try(L, ms_index_writer_new(prefix, vocabulary, slot, &err), &err);
    return 1;
}

/* writer:add(sequences): one document, as a list of lists of ids. */
static int l_add(lua_State *L) {
    ms_index_writer *writer = check_writer(L);
    luaL_checktype(L, 2, LUA_TTABLE);
    lua_Integer sequences = (lua_Integer)lua_rawlen(L, 2);
    ms_error err;
    for (lua_Integer s = 1; s <= sequences; s++) {
        luaL_argcheck(L, lua_rawgeti(L, 2, s) == LUA_TTABLE, 2, "lists of ids expected");
        for (lua_Integer i = 1, count = (lua_Integer)lua_rawlen(L, -1); i <= count; i++) {
            lua_rawgeti(L, -1, i);
            int32_t id = ms_lua_check_int(L, -1, "an id");
            ms_lua_try(L, ms_index_writer_add(writer, &id, 1, &err), &err);
            lua_pop(L, 1);
        }
        lua_pop(L, 1);
        if (s < sequences)
            ms_lua_try(L, ms_index_writer_end_sequence(writer, &err), &err);
    }
    ms_lua_try(L, ms_index_writer_end_document(writer, &err), &err);
    return 0;
}

/* writer:commit() closes it too. */
static int l_commit(lua_State *L) {
    ms_error err;
    ms_status status = ms_index_writer_commit(check_writer(L), &err);
    l_close(L);
    ms_lua_try(L, status, &err);
    return 0;
}

void ms_lua_open_index_writer(lua_State *L) {
    static const luaL_Reg methods[] = {{"add", l_add}, {"commit", l_commit}, {"close", l_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"new_index_writer", l_new_index_writer}, {NULL, NULL}};
    ms_lua_define(L, WRITER, methods, l_close);
    luaL_setfuncs(L, functions, 0);
}
