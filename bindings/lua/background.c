/* A background save's worker: staging memory, and the thread that writes it out. stdlib/checkpoint/background.lua
 * decides when. */
#include "vm/files/background.h"

#include "bindings/lua/files.h"
#include "bindings/lua/module.h"

#include <string.h>

#define WORKER "ms.SaveWorker"

enum { STAGING_ALIGNMENT = 64 }; /* bytes; of each copy */

typedef struct worker {
    ms_background background;
    char *staging;
    size_t capacity, used;
    ms_tensor *memory; /* owns the staging of a CPU */
    ms_device *gpu;    /* or this has pinned it; it stays open as long as the context */
} worker;

static void free_staging(worker *w) {
    if (w->gpu)
        w->gpu->ops->free_staging(w->gpu, w->staging);
    ms_tensor_release(w->memory);
    *w = (worker){0};
}

static int l_close(lua_State *L) {
    worker *w = luaL_checkudata(L, 1, WORKER);
    ms_background_reset(&w->background);
    free_staging(w);
    return 0;
}

static int l_new(lua_State *L) {
    ms_lua_new(L, WORKER, sizeof(worker));
    return 1;
}

static worker *check_idle(lua_State *L) {
    worker *w = luaL_checkudata(L, 1, WORKER);
    if (w->background.started || w->background.done)
        ms_lua_error(L, "the worker has not been reset since it was started");
    return w;
}

/* reset(): gives up any writing, and forgets the tasks. The staging stays. */
static int l_reset(lua_State *L) {
    worker *w = luaL_checkudata(L, 1, WORKER);
    ms_background_reset(&w->background);
    w->used = 0;
    return 0;
}

/* capacity(): the bytes of its staging, if that suits the device in use. */
static int l_capacity(lua_State *L) {
    const worker *w = luaL_checkudata(L, 1, WORKER);
    const ms_device *device = ms_lua_context(L)->device;
    lua_pushinteger(L, device->is_host || device == w->gpu ? (lua_Integer)w->capacity : 0);
    return 1;
}

static ms_status allocate(worker *w, const ms_context *ctx, size_t bytes, ms_error *err) {
    if (ctx->device->is_host) {
        MS_TRY(ms_tensor_new(ctx->host, &MS_DESC(MS_BOOL, (int64_t)bytes), &w->memory, err));
        w->staging = memset(w->memory->data, 0, bytes); /* until its pages are touched, the memory is only promised */
    } else {
        MS_TRY(ms_check_cap(ctx->host, bytes, err));
        MS_TRY(ctx->device->ops->alloc_staging(ctx->device, bytes, (void **)&w->staging, err));
        w->gpu = ctx->device;
    }
    w->capacity = bytes;
    return MS_OK;
}

/* reserve(bytes): replaces its staging. */
static int l_reserve(lua_State *L) {
    worker *w = check_idle(L);
    lua_Integer bytes = luaL_checkinteger(L, 2);
    luaL_argcheck(L, bytes > 0, 2, "must be positive");
    l_close(L);
    ms_error err;
    if (allocate(w, ms_lua_context(L), (size_t)bytes, &err) != MS_OK) {
        ms_wrap(&err, "background saves need a copy of the state; make room, or leave out --async-save (async = true)");
        ms_lua_raise(L, &err);
    }
    return 0;
}

/* stage(writer, key, part, weight): queues a copy of it, which must be finite if it has a weight's name. Gives the
 * first and last of its checksums' digits, from 1. */
static int l_stage(lua_State *L) {
    worker *w = check_idle(L);
    const char *weight = luaL_optstring(L, 5, NULL);
    ms_stored_tensor *t;
    ms_error err;
    ms_lua_try(L, ms_safetensors_find(ms_lua_check_safetensors_writer(L, 2), luaL_checkstring(L, 3), &t, &err), &err);
    ms_local_shard part = ms_lua_check_part(L, 4, false);
    size_t bytes = ms_region_bytes(&part.region);
    luaL_argcheck(L, bytes == (size_t)t->bytes && w->used + bytes <= w->capacity, 4, "does not fit");
    char *copy = w->staging + w->used;
    ms_lua_try(L, part.device->ops->download(part.device, copy, part.data, bytes, &err), &err);
    w->used += (bytes + STAGING_ALIGNMENT - 1) / STAGING_ALIGNMENT * STAGING_ALIGNMENT;
    lua_pushinteger(L, (lua_Integer)w->background.n_digits + 1);
    ms_lua_try(L, ms_background_add_tensor(&w->background, t, copy, weight, &err), &err);
    lua_pushinteger(L, (lua_Integer)w->background.n_digits);
    return 2;
}

/* remove(path): adds that task. */
static int l_remove(lua_State *L) {
    ms_error err;
    ms_lua_try(L,
               ms_background_add_removal(&check_idle(L)->background, ms_lua_check_path(L, 2, "removing a file"), &err),
               &err);
    return 0;
}

/* start(writer, receipt): both may be nil. It takes over the writer, once the copies have arrived. */
static int l_start(lua_State *L) {
    ms_background *b = &check_idle(L)->background;
    ms_error err;
    if (!lua_isnoneornil(L, 2)) {
        ms_safetensors *shard = ms_lua_check_safetensors_writer(L, 2);
        ms_device *device = ms_lua_context(L)->device;
        b->shard = *shard;
        *shard = (ms_safetensors){0};
        ms_lua_try(L, device->ops->sync(device, &err), &err);
    }
    if (!lua_isnoneornil(L, 3))
        ms_lua_try(L, ms_file_create(ms_lua_check_path(L, 3, "save"), &b->receipt, &err), &err);
    ms_lua_try(L, ms_background_start(b, &err), &err);
    return 0;
}

static int l_is_busy(lua_State *L) {
    const worker *w = luaL_checkudata(L, 1, WORKER);
    lua_pushboolean(L, w->background.started && !w->background.done);
    return 1;
}

/* wait(): the digits, or nil and the error. */
static int l_wait(lua_State *L) {
    ms_background *b = &((worker *)luaL_checkudata(L, 1, WORKER))->background;
    ms_background_wait(b);
    if (b->error.code == MS_OK) {
        lua_pushstring(L, b->digits ? b->digits : "");
        return 1;
    }
    lua_pushnil(L);
    lua_pushstring(L, b->error.message);
    return 2;
}

int ms_lua_settle_saves(lua_State *L) {
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    if (lua_getfield(L, -1, "moonshard.checkpoint.background") == LUA_TTABLE) {
        lua_getfield(L, -1, "settle");
        lua_call(L, 0, 0);
    }
    return 0;
}

void ms_lua_open_background(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"capacity", l_capacity}, {"reserve", l_reserve}, {"stage", l_stage}, {"remove", l_remove}, {"start", l_start},
        {"is_busy", l_is_busy},   {"wait", l_wait},       {"reset", l_reset}, {"close", l_close},   {NULL, NULL}};
    static const luaL_Reg functions[] = {{"new_save_worker", l_new}, {NULL, NULL}};
    ms_lua_define(L, WORKER, methods, l_close);
    luaL_setfuncs(L, functions, 0);
    ms_lua_set_integer(L, "STAGING_ALIGNMENT", STAGING_ALIGNMENT);
}
