/* Lua's standard libraries as a guest may have them: nothing ends the host or changes its locale, output goes to its
 * callback, and a restricted script finds no way to a file. */
#include "bindings/embed/interp.h"
#include "bindings/lua/binding.h"

#include <lualib.h>

static int l_print(lua_State *L) {
    int count = lua_gettop(L);
    luaL_Buffer line;
    luaL_buffinit(L, &line);
    for (int i = 1; i <= count; i++) {
        if (i > 1)
            luaL_addchar(&line, '\t');
        luaL_tolstring(L, i, NULL);
        luaL_addvalue(&line);
    }
    luaL_addchar(&line, '\n');
    const ms_context *ctx = ms_interp_of(L)->ctx;
    ctx->write(ctx->write_user, MS_OUTPUT, luaL_buffaddr(&line), luaL_bufflen(&line));
    return 0;
}

static void write_warning(void *user, const char *piece, int continues) {
    ms_interp *interp = user;
    const ms_context *ctx = interp->ctx;
    if (!continues && (strcmp(piece, "@on") == 0 || strcmp(piece, "@off") == 0)) {
        interp->warns = strcmp(piece, "@on") == 0;
    } else if (interp->warns) {
        ctx->write(ctx->write_user, MS_NOTICE, piece, strlen(piece));
        if (!continues)
            ctx->write(ctx->write_user, MS_NOTICE, "\n", 1);
    }
}

static int l_exit(lua_State *L) {
    int code = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : (int)luaL_optinteger(L, 1, 0);
    ms_interp *interp = ms_interp_of(L);
    if (interp->options.exit) {
        ms_text line = ms_lua_origin(L);
        ms_thread_env_swap(interp->host);
        interp->options.exit(interp->options.user, code, line.text);
        ms_thread_env_swap(interp->host);
    }
    return luaL_error(L, "os.exit(%d) cannot end the program that embeds Moonshard; return from the script instead",
                      code);
}

/* As on a system whose only locale is "C". */
static int l_setlocale(lua_State *L) {
    lua_pushstring(L, strcmp(luaL_optstring(L, 1, "C"), "C") == 0 ? "C" : NULL);
    return 1;
}

/* The upvalue is the real `load`. A chunk that passed for the stdlib's would never be interrupted. */
static int l_load_text(lua_State *L) {
    luaL_argcheck(L,
                  strncmp(luaL_optstring(L, 2, lua_type(L, 1) == LUA_TSTRING ? lua_tostring(L, 1) : ""),
                          MS_LUA_CHUNK_PREFIX, strlen(MS_LUA_CHUNK_PREFIX)) != 0,
                  2, "that chunk name is reserved for the standard library");
    lua_settop(L, lua_isnone(L, 4) ? 3 : 4);
    lua_pushliteral(L, "t");
    lua_replace(L, 3);
    lua_pushvalue(L, lua_upvalueindex(1));
    lua_insert(L, 1);
    lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
    return lua_gettop(L);
}

static int l_search_no_files(lua_State *L) {
    lua_pushliteral(L, "the host does not allow this script to load files");
    return 1;
}

/* From the table on top of the stack. `names` ends with NULL. */
static void remove_fields(lua_State *L, const char *const *names) {
    for (; *names; names++) {
        lua_pushnil(L);
        lua_setfield(L, -2, *names);
    }
}

#define REMOVE(L, ...) remove_fields(L, (const char *const[]){__VA_ARGS__, NULL})

static void restrict_libraries(lua_State *L) {
    lua_pushglobaltable(L);
    REMOVE(L, LUA_IOLIBNAME, LUA_OSLIBNAME, "dofile", "loadfile");
    lua_getfield(L, -1, "load");
    lua_pushcclosure(L, l_load_text, 1);
    lua_setfield(L, -2, "load");

    lua_getglobal(L, LUA_STRLIBNAME);
    REMOVE(L, "dump");

    lua_getglobal(L, LUA_LOADLIBNAME);
    REMOVE(L, "loadlib", "searchpath", "path", "cpath");
    lua_getfield(L, -1, "searchers"); /* preload's, then three that read files */
    for (int i = 4; i >= 2; i--) {
        if (i == 2)
            lua_pushcfunction(L, l_search_no_files);
        else
            lua_pushnil(L);
        lua_rawseti(L, -2, i);
    }

    lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    REMOVE(L, LUA_IOLIBNAME, LUA_OSLIBNAME);

    /* The rest of it reaches the registry, upvalues and the hook, and getinfo the real `load` on the stack. */
    lua_getglobal(L, LUA_DBLIBNAME);
    for (lua_pushnil(L); lua_next(L, -2);) {
        lua_pop(L, 1);
        const char *name = lua_tostring(L, -1);
        if (strcmp(name, "traceback") != 0) {
            lua_pushnil(L);
            lua_setfield(L, -3, name);
        }
    }
}

void ms_interp_open_libraries(lua_State *L) {
    static const luaL_Reg os[] = {{"exit", l_exit}, {"setlocale", l_setlocale}, {NULL, NULL}};
    ms_interp *interp = ms_interp_of(L);
    int top = lua_gettop(L);
    luaL_openlibs(L);
    lua_setwarnf(L, write_warning, interp);
    lua_register(L, "print", l_print);
    lua_getglobal(L, LUA_OSLIBNAME);
    luaL_setfuncs(L, os, 0);
    ms_interp_watch_coroutines(L);
    if (interp->options.restricted)
        restrict_libraries(L);
    lua_settop(L, top);
}
