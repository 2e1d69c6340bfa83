/* The context as Lua sees it: ranks, groups, their traffic, and checks that ranks agree. */
#include "bindings/lua/binding.h"
#include "vm/base/hash.h"
#include "vm/ranks/lockstep.h"
#include "vm/ranks/network.h"

static ms_group *check_group(lua_State *L, int index) {
    ms_group *group;
    ms_error err;
    ms_lua_try(L, ms_find_group(ms_lua_context(L), ms_lua_check_int(L, index, "a ring's id"), &group, &err), &err);
    return group;
}

static void push_ranks(lua_State *L, const int *ranks, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushinteger(L, ranks[i]);
        lua_rawseti(L, -2, i + 1);
    }
}

static int push_group(lua_State *L, const ms_group *group) {
    lua_newtable(L);
    ms_lua_set_integer(L, "ring_id", group->id);
    ms_lua_set_integer(L, "rank", group->rank);
    ms_lua_set_integer(L, "size", group->size);
    ms_lua_set_integer(L, "source", group->ranks[0]);
    if (group->size > 1 && group->device && (group->device->in_series || !group->device->ops->start))
        ms_lua_set_boolean(L, "in_series", true);
    push_ranks(L, group->ranks, group->size);
    lua_setfield(L, -2, "ranks");
    return 1;
}

/* group(ring_id) */
static int l_group(lua_State *L) {
    return push_group(L, check_group(L, 1));
}

/* new_group(ring_id, ranks) */
static int l_new_group(lua_State *L) {
    int ring_id = ms_lua_check_int(L, 1, "new_group: the ring's id");
    if (!lua_istable(L, 2))
        ms_lua_wrong_value(L, 2, "new_group: the ranks", "a list");
    int size, *ranks = ms_lua_check_ints(L, 2, "new_group: each rank", &size);
    ms_group *group;
    ms_error err;
    ms_lua_try(L, ms_make_group(ms_lua_context(L), ring_id, ranks, size, &group, &err), &err);
    return push_group(L, group);
}

static int l_process(lua_State *L) {
    const ms_context *ctx = ms_lua_context(L);
    lua_newtable(L);
    ms_lua_set_integer(L, "rank", ctx->rank);
    ms_lua_set_integer(L, "size", ctx->size);
    ms_lua_set_integer(L, "local_rank", ctx->local_rank);
    ms_lua_set_integer(L, "local_size", ctx->local_size);
    ms_lua_set_integer(L, "seed", (int64_t)ctx->seed);
    ms_lua_set_number(L, "deadline", ctx->deadline);
    return 1;
}

static ms_mesh_sizes check_sizes(lua_State *L, int index) {
    luaL_checktype(L, index, LUA_TTABLE);
    return (ms_mesh_sizes){(int)ms_lua_get_integer(L, index, "tp", 1), (int)ms_lua_get_integer(L, index, "cp", 1),
                           (int)ms_lua_get_integer(L, index, "ep", 1), (int)ms_lua_get_integer(L, index, "pp", 1)};
}

/* mesh_rings(): the id of each of a mesh's rings, by name. */
static int l_mesh_rings(lua_State *L) {
    lua_newtable(L);
    for (int i = 0; i < MS_COUNT(ms_ring_names); i++)
        ms_lua_set_integer(L, ms_ring_names[i], -i);
    return 1;
}

/* ring_members(ring_id, { tp, cp, ep, pp }, ranks, rank): those of that rank's ring, in a job that need not exist. */
static int l_ring_members(lua_State *L) {
    int ring_id = ms_lua_check_int(L, 1, "a ring's id"), ranks = ms_lua_check_int(L, 3, "the number of ranks");
    int rank = ms_lua_check_int(L, 4, "a rank");
    ms_mesh_sizes s = check_sizes(L, 2);
    luaL_argcheck(L, ring_id <= MS_RING_WORLD && ring_id > MS_FIRST_TIE_RING, 1, "not a ring of the mesh");
    luaL_argcheck(L, ms_mesh_fits(s, ranks), 2, "not a mesh of that many ranks");
    int count = ms_ring_members(ring_id, s, ranks, rank, NULL);
    int *members = ms_lua_scratch(L, (size_t)count, sizeof *members);
    ms_ring_members(ring_id, s, ranks, rank, members);
    push_ranks(L, members, count);
    return 1;
}

/* init_mesh({ tp, cp, ep, pp }, seed, deadline) */
static int l_init_mesh(lua_State *L) {
    ms_context *ctx = ms_lua_context(L);
    ms_mesh_sizes sizes = check_sizes(L, 1);
    ctx->seed = (uint64_t)luaL_checkinteger(L, 2);
    ctx->deadline = luaL_checknumber(L, 3);
    ms_error err;
    ms_lua_try(L, ms_mesh_init(ctx, sizes, &err), &err);
    return 0;
}

/* usage(): the bytes of the device's tensors, a list of each ring's { ring_id, calls, bytes }, and the replays. */
static int l_usage(lua_State *L) {
    const ms_context *ctx = ms_lua_context(L);
    lua_pushinteger(L, (lua_Integer)__atomic_load_n(&ctx->device->ledger.tensor_bytes, __ATOMIC_RELAXED));
    lua_newtable(L);
    for (const ms_group *group = ctx->groups; group; group = group->next)
        if (group->size > 1) {
            lua_newtable(L);
            ms_lua_set_integer(L, "ring_id", group->id);
            ms_lua_set_integer(L, "calls", group->device->calls);
            ms_lua_set_integer(L, "starts", group->device->starts);
            ms_lua_set_integer(L, "bytes", group->device->bytes);
            ms_lua_append(L);
        }
    lua_pushinteger(L, ctx->replays);
    return 3;
}

/* waits(): the seconds that this rank has waited for others, and the messages of its meetings and its collectives. */
static int l_waits(lua_State *L) {
    const ms_network *n = ms_lua_context(L)->network;
    lua_pushnumber(L, n ? n->waited : 0);
    lua_pushinteger(L, n ? n->posts : 0);
    lua_pushinteger(L, n ? n->sends : 0);
    return 3;
}

/* hash(...), of strings and tensors. */
static int l_hash(lua_State *L) {
    uint64_t hash = 0;
    for (int i = 1; i <= lua_gettop(L); i++) {
        const ms_tensor *tensor = ms_lua_test_tensor(L, i);
        size_t bytes = tensor ? ms_desc_bytes(&tensor->desc) : 0;
        const void *data = tensor ? tensor->data : luaL_checklstring(L, i, &bytes);
        hash = ms_hash_bytes(hash, data, bytes);
    }
    lua_pushinteger(L, (lua_Integer)hash);
    return 1;
}

void ms_lua_handshake(lua_State *L, int ring_id, uint64_t hash, const char *what, const char *hint) {
    ms_context *ctx = ms_lua_context(L);
    const char *located = lua_pushfstring(L, "%s at %s", what, ms_lua_origin(L).text);
    ms_group *group;
    ms_error err;
    ms_lua_try(L, ms_find_group(ctx, ring_id, &group, &err), &err);
    ms_lua_try(L, ms_handshake_group(ctx, group, hash, located, hint, &err), &err);
    lua_pop(L, 1);
}

/* handshake(ring_id, hash, what, hint) */
static int l_handshake(lua_State *L) {
    ms_lua_handshake(L, ms_lua_check_int(L, 1, "a ring's id"), (uint64_t)luaL_checkinteger(L, 2),
                     luaL_checkstring(L, 3), luaL_optstring(L, 4, NULL));
    return 0;
}

/* gather_strings(text, what): every rank's text. `what` is what they all must be doing. */
static int l_gather_strings(lua_State *L) {
    size_t length;
    const char *text = luaL_checklstring(L, 1, &length), *what = luaL_checkstring(L, 2);
    ms_group *world;
    ms_error err;
    ms_lua_try(L, ms_find_group(ms_lua_context(L), MS_RING_WORLD, &world, &err), &err);
    int64_t own = (int64_t)length, total = 0, *lengths = ms_lua_scratch(L, (size_t)world->size, sizeof *lengths);
    ms_lua_handshake(L, MS_RING_WORLD, ms_hash_string(0, what), what,
                     "every rank must make this call, with the same path");
    ms_lua_try(
        L,
        ms_comm_run(world->host, &(ms_collective){MS_ALL_GATHER, MS_I64, .in = &own, .out = lengths, .count = 1}, &err),
        &err);
    for (int r = 0; r < world->size; r++)
        total += lengths[r];
    char *all = ms_lua_scratch(L, (size_t)total + 1, 1);
    ms_collective call = {MS_ALL_GATHER, MS_BOOL, .in = text, .out = all, .count = own, .out_counts = lengths};
    if (total > 0)
        ms_lua_try(L, ms_comm_run(world->host, &call, &err), &err);
    lua_createtable(L, world->size, 0);
    for (int r = 0; r < world->size; all += lengths[r++]) {
        lua_pushlstring(L, all, (size_t)lengths[r]);
        lua_rawseti(L, -2, r + 1);
    }
    return 1;
}

void ms_lua_open_mesh(lua_State *L) {
    static const luaL_Reg functions[] = {{"group", l_group},
                                         {"new_group", l_new_group},
                                         {"process", l_process},
                                         {"mesh_rings", l_mesh_rings},
                                         {"ring_members", l_ring_members},
                                         {"init_mesh", l_init_mesh},
                                         {"usage", l_usage},
                                         {"waits", l_waits},
                                         {"hash", l_hash},
                                         {"handshake", l_handshake},
                                         {"gather_strings", l_gather_strings},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
