/* Tokenizing files into an indexed dataset. */
#include "vm/io/corpus_builder.h"

#include "bindings/lua/dataset.h"
#include "bindings/lua/files.h"
#include "bindings/lua/tokenizer.h"
#include "kernels/cpu/launch.h"
#include "vm/base/hash.h"
#include "vm/io/file.h"
#include "vm/io/text_input.h"

#include <sys/stat.h>

#define BUILDER "ms.CorpusBuilder"
#define INPUT "ms.TextInput"

static int l_close(lua_State *L) {
    ms_corpus_builder **slot = (ms_corpus_builder **)luaL_checkudata(L, 1, BUILDER);
    ms_corpus_builder_free(*slot);
    *slot = NULL;
    return 0;
}

static ms_corpus_builder *check_builder(lua_State *L) {
    ms_corpus_builder *builder = *(ms_corpus_builder **)luaL_checkudata(L, 1, BUILDER);
    if (!builder)
        ms_lua_error(L, "this corpus builder has been closed");
    return builder;
}

/* Pops a string that its table keeps alive. */
static const char *pop_string(lua_State *L) {
    const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : NULL;
    lua_pop(L, 1);
    return text;
}

/* build_corpus(prefix, tokenizer.native, { { path, is_json }... }, { keys, add_special, eod, workers }). The tables
 * must stay as they are until it is closed. */
static int l_build_corpus(lua_State *L) {
    enum { PREFIX = 1, TOKENIZER, INPUTS, OPTIONS, RECORDS };
    const char *prefix = ms_lua_check_path(L, PREFIX, "tokenizing");
    luaL_checktype(L, INPUTS, LUA_TTABLE);
    luaL_checktype(L, OPTIONS, LUA_TTABLE);
    lua_settop(L, OPTIONS);
    int count = (int)lua_rawlen(L, INPUTS), threads = ms_cpu_parts(ms_lua_context(L)->host, MS_MOST_WORKERS, INT32_MAX);
    ms_corpus_input *inputs = ms_lua_scratch(L, (size_t)count, sizeof *inputs);
    ms_corpus_recipe recipe = {.tokenizer = ms_lua_check_tokenizer(L, TOKENIZER),
                               .inputs = inputs,
                               .input_count = count,
                               .add_special = ms_lua_get_boolean(L, OPTIONS, "add_special"),
                               .eod = (int32_t)ms_lua_get_integer(L, OPTIONS, "eod", -1),
                               .workers = (int)ms_lua_get_integer(L, OPTIONS, "workers", threads)};
    for (int i = 0; i < count; i++) {
        lua_geti(L, INPUTS, i + 1);
        lua_getfield(L, -1, "path");
        luaL_argcheck(L, (inputs[i].path = pop_string(L)), INPUTS, "paths expected");
        inputs[i].is_json = ms_lua_get_boolean(L, lua_gettop(L), "is_json");
        lua_pop(L, 1);
    }
    lua_getfield(L, OPTIONS, "keys");
    for (int i = 0; i < MS_COUNT(recipe.keys); i++) {
        lua_geti(L, -1, i + 1);
        recipe.keys[i] = pop_string(L);
    }

    ms_corpus_builder **slot = (ms_corpus_builder **)ms_lua_new(L, BUILDER, sizeof *slot);
    lua_createtable(L, RECORDS, 0); /* pins all that the recipe points to */
    for (int i = PREFIX; i <= RECORDS; i++) {
        lua_pushvalue(L, i);
        lua_rawseti(L, -2, i);
    }
    lua_setiuservalue(L, -2, 1);
    ms_error err;
    ms_lua_try(L, ms_corpus_builder_new(&recipe, prefix, slot, &err), &err);
    return 1;
}

/* builder:step(): see ms_corpus_progress. */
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
    ms_lua_set_boolean(L, "done", progress.done);
    return 1;
}

/* builder:commit() closes it too. */
static int l_commit(lua_State *L) {
    ms_error err;
    ms_status status = ms_corpus_builder_commit(check_builder(L), &err);
    l_close(L);
    ms_lua_try(L, status, &err);
    return 0;
}

static int l_close_input(lua_State *L) {
    ms_text_input_close(luaL_checkudata(L, 1, INPUT));
    return 0;
}

/* first_line(path): the first that is not blank, or "". */
static int l_first_line(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "reading data");
    ms_text_input *input = ms_lua_new(L, INPUT, sizeof *input);
    lua_toclose(L, -1);
    size_t length;
    ms_error err;
    ms_lua_try(L, ms_text_input_open(path, input, &err), &err);
    ms_lua_try(L, ms_text_input_find_line(input, &length, &err), &err);
    lua_pushlstring(L, input->text, length);
    return 1;
}

/* file_stamp(path): an integer that changes when the file does. */
static int l_file_stamp(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "reading data");
    struct stat about;
    ms_error err;
    if (stat(path, &about) != 0)
        ms_lua_try(L, ms_file_error(&err, "read", path), &err);
    int64_t facts[] = {about.st_size, about.st_mtim.tv_sec, about.st_mtim.tv_nsec, about.st_ctim.tv_sec,
                       about.st_ctim.tv_nsec};
    lua_pushinteger(L, (lua_Integer)ms_hash_bytes(0, facts, sizeof facts));
    return 1;
}

void ms_lua_open_corpus_builder(lua_State *L) {
    static const luaL_Reg methods[] = {{"step", l_step}, {"commit", l_commit}, {"close", l_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"build_corpus", l_build_corpus}, {"first_line", l_first_line}, {"file_stamp", l_file_stamp}, {NULL, NULL}};
    ms_lua_define(L, BUILDER, methods, l_close);
    ms_lua_define(L, INPUT, NULL, l_close_input);
    luaL_setfuncs(L, functions, 0);
}
