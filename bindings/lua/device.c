/* Choosing the device, and asking about its memory. */
#include "bindings/lua/binding.h"
#include "kernels/cuda_loader.h"
#include "vm/ranks/lockstep.h"

#include <string.h>

/* A GPU on every rank, or else the CPU on every rank. */
static ms_status open_best(ms_context *ctx, const ms_group *world, const ms_device_options *options, ms_device **out,
                           ms_error *err) {
    ms_status status = ms_agree_group(ctx, world, ms_open_cuda(options, out, err), err);
    if (status != MS_EDEVICE)
        return status;
    ms_error reason = *err;
    bool any_gpu = *out != ctx->host;
    MS_TRY(ms_vote(ctx, "choosing device 'auto'", &any_gpu, err));
    if (any_gpu)
        return ms_fail(err, MS_EDEVICE, "only some ranks have a GPU; give each one, or use the device 'cpu': %s",
                       reason.message);
    if (ms_has_cuda_back_end())
        ms_notice(ctx, "device 'auto' is the CPU: %s", reason.message);
    return MS_OK;
}

static ms_status use_device(ms_context *ctx, const char *name, const ms_device_options *options, ms_error *err) {
    ms_group *world;
    MS_TRY(ms_find_group(ctx, MS_RING_WORLD, &world, err));
    ms_device *device = ctx->host;
    ms_status status = strcmp(name, "auto") == 0
                           ? open_best(ctx, world, options, &device, err)
                           : ms_agree_group(ctx, world, ms_open_device(name, ctx->host, options, &device, err), err);
    if (status == MS_OK)
        return ms_context_use_device(ctx, device, err);
    if (device != ctx->host)
        device->ops->close(device);
    return status;
}

/* use_device(name, tf32, attention, replay, deadline) */
static int l_use_device(lua_State *L) {
    static const char *const paths[] = {[MS_ATTENTION_AUTO] = "auto",
                                        [MS_ATTENTION_PLAIN] = "plain",
                                        [MS_ATTENTION_FUSED] = "fused",
                                        [MS_ATTENTION_TILED] = "tiled",
                                        NULL};
    ms_context *ctx = ms_lua_context(L);
    ms_device_options options = {.local_rank = ctx->local_rank,
                                 .tf32 = lua_toboolean(L, 2),
                                 .attention = (ms_attention_path)luaL_checkoption(L, 3, NULL, paths),
                                 .plain_launches = !lua_toboolean(L, 4),
                                 .stream = ctx->gpu_stream};
    ms_error err;
    ms_lua_try(L, ms_context_set_deadline(ctx, luaL_optnumber(L, 5, ctx->deadline), &err), &err);
    ms_lua_try(L, use_device(ctx, luaL_checkstring(L, 1), &options, &err), &err);
    return 0;
}

static int l_device(lua_State *L) {
    const ms_device *device = ms_lua_context(L)->device;
    lua_pushstring(L, device->name);
    lua_pushstring(L, device->description);
    return 2;
}

static int l_free_memory(lua_State *L) {
    ms_device *device = ms_lua_context(L)->device;
    size_t bytes = device->ops->free_bytes(device);
    lua_pushinteger(L, bytes > (size_t)LUA_MAXINTEGER ? LUA_MAXINTEGER : (lua_Integer)bytes);
    return 1;
}

/* host_room(): the bytes of this host's memory that are free. */
static int l_host_room(lua_State *L) {
    ms_device *host = ms_lua_context(L)->host;
    lua_pushnumber(L, (lua_Number)host->ops->free_bytes(host));
    return 1;
}

static int l_wait_for_device(lua_State *L) {
    ms_device *device = ms_lua_context(L)->device;
    ms_error err;
    ms_lua_try(L, device->ops->sync(device, &err), &err);
    return 0;
}

void ms_lua_open_device(lua_State *L) {
    static const luaL_Reg functions[] = {{"use_device", l_use_device},           {"device", l_device},
                                         {"free_memory", l_free_memory},         {"host_room", l_host_room},
                                         {"wait_for_device", l_wait_for_device}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
