/* Tokenizing files into an indexed dataset. */
#include "vm/text/corpus_builder.h"

#include "bindings/lua/corpus_input.h"
#include "bindings/lua/dataset.h"
#include "bindings/lua/files.h"
#include "bindings/lua/tokenizer.h"
#include "kernels/cpu/launch.h"

#define BUILDER "ms.CorpusBuilder"

static int l_close(lua_State *L) {
    ms_corpus_builder **slot = (ms_corpus_builder **)luaL_checkudata(L, 1, BUILDER);
    ms_corpus_builder_free(*slot);
    *slot = NULL;
    return 0;
}

static ms_corpus_builder *check_builder(lua_State *L) {
    return ms_lua_check_open(L, 1, BUILDER, "corpus builder");
}

static void get_fields(lua_State *L, int options, ms_corpus_recipe *recipe) {
    lua_getfield(L, options, "fields");
    if (lua_rawlen(L, -1) > MS_MOST_FIELDS)
        ms_lua_error(L, "at most %d keys can be read from each record; name fewer", MS_MOST_FIELDS);
    recipe->field_count = (int)lua_rawlen(L, -1);
    for (int i = 0; i < recipe->field_count; i++) {
        lua_geti(L, -1, i + 1);
        recipe->fields[i].optional = ms_lua_get_boolean(L, lua_gettop(L), "optional");
        luaL_argcheck(L, lua_getfield(L, -1, "key") == LUA_TSTRING, options, "keys expected");
        recipe->fields[i].key = lua_tostring(L, -1);
        lua_pop(L, 2);
    }
    lua_pop(L, 1);
}

/* Pushes the memory of recipe->ends, or nil. */
static void get_ends(lua_State *L, int options, ms_corpus_recipe *recipe) {
    if (lua_getfield(L, options, "ends") == LUA_TNIL)
        return;
    recipe->ends = ms_lua_check_ints(L, -1, "an end token", &recipe->end_count);
    lua_remove(L, -2);
}

/* build_corpus(prefix, tokenizer.native, inputs, { fields = { { key, optional }... }, apart, add_special, eod, ends,
 * workers }). An input is as ms_lua_get_input takes it. The tables must stay as they are until it is closed. */
static int l_build_corpus(lua_State *L) {
    enum { PREFIX = 1, TOKENIZER, INPUTS, OPTIONS, INPUT_MEMORY, END_MEMORY };
    const char *prefix = ms_lua_check_path(L, PREFIX, "tokenizing");
    luaL_checktype(L, INPUTS, LUA_TTABLE);
    luaL_checktype(L, OPTIONS, LUA_TTABLE);
    lua_settop(L, OPTIONS);
    int count = (int)lua_rawlen(L, INPUTS), threads = ms_cpu_parts(ms_lua_context(L)->host, MS_MOST_WORKERS, INT32_MAX);
    ms_corpus_input *inputs = ms_lua_new_inputs(L, count);
    ms_corpus_recipe recipe = {.tokenizer = ms_lua_check_tokenizer(L, TOKENIZER),
                               .inputs = inputs,
                               .input_count = count,
                               .apart = ms_lua_get_boolean(L, OPTIONS, "apart"),
                               .add_special = ms_lua_get_boolean(L, OPTIONS, "add_special"),
                               .eod = (int32_t)ms_lua_get_integer(L, OPTIONS, "eod", -1),
                               .workers = (int)ms_lua_get_integer(L, OPTIONS, "workers", threads)};
    get_fields(L, OPTIONS, &recipe);
    get_ends(L, OPTIONS, &recipe);
    for (int i = 0; i < count; i++) {
        lua_geti(L, INPUTS, i + 1);
        ms_lua_get_input(L, lua_gettop(L), &inputs[i]);
        lua_pop(L, 1);
    }

    ms_corpus_builder **slot = (ms_corpus_builder **)ms_lua_new(L, BUILDER, sizeof *slot);
    lua_createtable(L, END_MEMORY, 0); /* pins all that the recipe points to */
    for (int i = PREFIX; i <= END_MEMORY; i++) {
        lua_pushvalue(L, i);
        lua_rawseti(L, -2, i);
    }
    lua_setiuservalue(L, -2, 1);
    ms_error err;
    ms_lua_try(L, ms_corpus_builder_new(&recipe, prefix, slot, &err), &err);
    return 1;
}

/* builder:step(): see ms_corpus_progress. Then a list of the faults of the bad records that it left out. */
static int l_step(lua_State *L) {
    ms_corpus_progress progress;
    ms_error err;
    ms_status status = ms_corpus_builder_step(check_builder(L), &progress, &err);
    if (atomic_exchange(&ms_lua_context(L)->interrupt, false)) /* which may also be why a read has failed */
        status = ms_fail(&err, MS_EINTERRUPT, "interrupted");
    if (status != MS_OK) {
        l_close(L);
        ms_lua_raise(L, &err);
    }
    lua_newtable(L);
    ms_lua_set_integer(L, "bytes", progress.bytes);
    ms_lua_set_integer(L, "documents", progress.documents);
    ms_lua_set_integer(L, "tokens", progress.tokens);
    ms_lua_set_integer(L, "empty", progress.empty);
    ms_lua_set_integer(L, "used", progress.used);
    ms_lua_set_boolean(L, "done", progress.done);
    lua_newtable(L);
    size_t cursor = 0;
    for (const char *fault; (fault = ms_corpus_builder_fault(check_builder(L), &cursor));) {
        lua_pushstring(L, fault);
        ms_lua_append(L);
    }
    return 2;
}

/* builder:commit() closes it too. */
static int l_commit(lua_State *L) {
    ms_error err;
    ms_status status = ms_corpus_builder_commit(check_builder(L), &err);
    l_close(L);
    ms_lua_try(L, status, &err);
    return 0;
}

void ms_lua_open_corpus_builder(lua_State *L) {
    static const luaL_Reg methods[] = {{"step", l_step}, {"commit", l_commit}, {"close", l_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"build_corpus", l_build_corpus}, {NULL, NULL}};
    ms_lua_define(L, BUILDER, methods, l_close);
    luaL_setfuncs(L, functions, 0);
    ms_lua_open_corpus_input(L);
}
