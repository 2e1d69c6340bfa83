/* Installs the native module and the searcher that finds the standard library. */
#include "bindings/lua/module.h"

#include "bindings/lua/binding.h"
#include "bindings/lua/optimizer.h"
#include "bindings/lua/sources.h"

#include <lualib.h>

static const char context_key = 0, globals_key = 0; /* their addresses are keys in the registry */

ms_context *ms_lua_context(lua_State *L) {
    lua_rawgetp(L, LUA_REGISTRYINDEX, &context_key);
    ms_context *ctx = lua_touserdata(L, -1);
    lua_pop(L, 1);
    if (!ctx)
        luaL_error(L, "Moonshard has been closed");
    return ctx;
}

void ms_lua_push_module(lua_State *L, const char *name) {
    ms_lua_load_source(L, ms_find_source(ms_modules, name));
    lua_rawgetp(L, LUA_REGISTRYINDEX, &globals_key);
    lua_setupvalue(L, -2, 1);
}

/* The stdlib's only globals are Lua's own as they are now, since a script may well define an `error` or a `type`. */
static void keep_globals(lua_State *L) {
    static const char *const names[] = {
        "_G",       "assert",   "collectgarbage", "coroutine", "debug",   "error",   "getmetatable", "io",
        "ipairs",   "load",     "math",           "next",      "os",      "package", "pairs",        "pcall",
        "rawequal", "rawget",   "rawlen",         "rawset",    "require", "select",  "setmetatable", "string",
        "table",    "tonumber", "tostring",       "type",      "utf8",    "xpcall"};
    lua_pushglobaltable(L);
    lua_createtable(L, 0, MS_COUNT(names));
    for (int i = 0; i < MS_COUNT(names); i++) {
        lua_pushstring(L, names[i]);
        lua_rawget(L, -3);
        lua_setfield(L, -2, names[i]);
    }
    lua_rawsetp(L, LUA_REGISTRYINDEX, &globals_key);
    lua_pop(L, 1);
}

static int search(lua_State *L) {
    const char *name = luaL_checkstring(L, 1);
    const ms_lua_source *source = ms_find_source(ms_modules, name);
    if (!source) {
        lua_pushfstring(L, "no module '%s' in Moonshard's standard library", name);
        return 1;
    }
    ms_lua_push_module(L, name);
    lua_pushstring(L, source->path);
    return 2;
}

static int l_sources(lua_State *L) {
    lua_newtable(L);
    for (const ms_lua_source *source = ms_modules + 1 /* after argparse */; source->name; source++) {
        ms_lua_push_source(L, source);
        lua_setfield(L, -2, source->path);
    }
    return 1;
}

/* write(text) */
static int l_write(lua_State *L) {
    size_t length;
    const char *text = luaL_checklstring(L, 1, &length);
    const ms_context *ctx = ms_lua_context(L);
    if (ctx->write)
        ctx->write(ctx->write_user, MS_OUTPUT, text, length);
    return 0;
}

static int l_notice(lua_State *L) {
    ms_notice(ms_lua_context(L), "%s", ms_lua_check_string(L, 1, "notice: the text"));
    return 0;
}

static int l_count_bytes(lua_State *L) {
    ms_lua_count_bytes(L, (size_t)luaL_checkinteger(L, 1));
    return 0;
}

static int l_bytes_text(lua_State *L) {
    lua_pushstring(L, ms_bytes_str(luaL_checknumber(L, 1)).text);
    return 1;
}

/* set_alone(on): while it is on, all calls act on a job of one rank. The upvalue is the real context. */
static int l_set_alone(lua_State *L) {
    ms_context *ctx = lua_touserdata(L, lua_upvalueindex(1));
    ms_error err;
    if (lua_toboolean(L, 1))
        ms_lua_try(L, ms_context_alone(ctx, &ctx, &err), &err);
    lua_pushlightuserdata(L, ctx);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &context_key);
    return 0;
}

static void open_core(lua_State *L) {
    static const luaL_Reg functions[] = {{"sources", l_sources},       {"write", l_write},
                                         {"notice", l_notice},         {"count_bytes", l_count_bytes},
                                         {"bytes_text", l_bytes_text}, {NULL, NULL}};
    lua_newtable(L);
    luaL_setfuncs(L, functions, 0);
    lua_pushlightuserdata(L, ms_lua_context(L));
    lua_pushcclosure(L, l_set_alone, 1);
    lua_setfield(L, -2, "set_alone");
    ms_lua_open_errors(L);
    ms_lua_open_tensor(L);
    ms_lua_open_elements(L);
    ms_lua_open_scope(L);
    ms_lua_open_program(L);
    ms_lua_open_variable(L);
    ms_lua_open_ops(L);
    ms_lua_open_job(L);
    ms_lua_open_pipeline(L);
    ms_lua_open_mesh(L);
    ms_lua_open_device(L);
    ms_lua_open_optimizer(L);
    ms_lua_open_files(L);
    ms_lua_open_torch(L);
    ms_lua_open_tokenizer(L);
    ms_lua_open_dataset(L);
    ms_lua_open_stop(L);
    ms_lua_open_host(L);
    ms_lua_open_random(L);
    ms_lua_open_system(L);
}

/* Second, after package.preload, so that a file on the path cannot stand in for a part of the library. */
static void add_searcher(lua_State *L, int loaded) {
    if (lua_getfield(L, loaded, LUA_LOADLIBNAME) != LUA_TTABLE || lua_getfield(L, -1, "searchers") != LUA_TTABLE)
        luaL_error(L, "Moonshard needs Lua's package library; call luaL_openlibs first");
    lua_Integer count = luaL_len(L, -1), place = count > 0 ? 2 : 1;
    for (lua_Integer i = count; i >= place; i--) {
        lua_rawgeti(L, -1, i);
        lua_rawseti(L, -2, i + 1);
    }
    lua_pushcfunction(L, search);
    lua_rawseti(L, -2, place);
    lua_pop(L, 2);
}

void ms_lua_install(lua_State *L, ms_context *ctx) {
    lua_pushlightuserdata(L, ctx);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &context_key);
    keep_globals(L);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    open_core(L);
    lua_setfield(L, -2, "moonshard.core");
    add_searcher(L, lua_gettop(L));
    lua_pop(L, 1);
}

void ms_lua_uninstall(lua_State *L) {
    lua_pushnil(L);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &context_key);
}
