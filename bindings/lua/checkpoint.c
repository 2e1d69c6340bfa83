/* Moves a rank's parts of tensors to and from checkpoints. stdlib/checkpoint decides what, where and when.
 *
 * A part is a table that says where it lies, and is looked up afresh by each call: { scope, name } for a parameter,
 * with { optimizer, quantity } for its master or a moment, or with { first_row, rows } if the entry is this dp rank's
 * rows of so many; or { tensor } for a whole one on the host. */
#include "vm/files/checkpoint.h"

#include "bindings/lua/files.h"
#include "bindings/lua/optimizer.h"

#include <string.h>

#define CHECKPOINT "ms.Checkpoint"

enum { STRETCHES = 8, LEAST_STRETCH = 1 << 12 /* elements */ };

ms_local_shard ms_lua_check_part(lua_State *L, int index, bool writing) {
    luaL_checktype(L, index, LUA_TTABLE);
    int top = lua_gettop(L);
    ms_local_shard part;
    ms_error err;
    if (!writing && lua_getfield(L, index, "tensor") != LUA_TNIL) {
        const ms_tensor *t = ms_lua_check_tensor(L, -1);
        lua_settop(L, top);
        return (ms_local_shard){
            t->desc, ms_whole_region(&t->desc), t->device, t->data, .copies = 1, .leads = ms_lua_context(L)->rank == 0};
    }
    lua_getfield(L, index, "scope");
    lua_getfield(L, index, "name");
    const char *name = ms_lua_check_string(L, -1, "a parameter's name");
    ms_entry *entry = ms_scope_find(ms_lua_check_scope(L, -2), name);
    if (!entry)
        ms_lua_error(L, "the scope has no variable '%s'", name);
    if (lua_getfield(L, index, "optimizer") == LUA_TNIL) {
        ms_lua_try(L, ms_entry_shard(ms_lua_context(L), entry, &part, &err), &err);
    } else {
        ms_optimizer *o = ms_lua_check_optimizer(L, lua_gettop(L));
        lua_getfield(L, index, "quantity");
        ms_quantity what = ms_lua_check_quantity(L, -1);
        ms_lua_try(L, ms_optimizer_shard(o, name, what, &part, &err), &err);
    }
    if (lua_getfield(L, index, "rows") != LUA_TNIL) {
        part.whole.dims[0] = ms_lua_get_integer(L, index, "rows", 0);
        part.region.offset[0] = ms_lua_get_integer(L, index, "first_row", 0);
        ms_group *cp = NULL; /* each dp rank has other rows */
        ms_lua_try(L, ms_find_group(ms_lua_context(L), MS_RING_CP, &cp, &err), &err);
        part.copy = cp->rank;
        part.copies = cp->size;
        part.apart_over = MS_RING_DP;
    }
    entry->version += writing; /* so that every optimizer compares its master with the parameter */
    lua_settop(L, top);
    return part;
}

/* describe_part(part): its dtype and `whole` shape, its region as the manifest has it, and its copies. */
static int l_describe_part(lua_State *L) {
    ms_local_shard part = ms_lua_check_part(L, 1, false);
    lua_newtable(L);
    ms_lua_set_desc(L, &part.region.slice);
    ms_lua_set_integers(L, "whole", part.whole.dims, part.whole.ndim);
    ms_lua_set_integers(L, "offset", part.region.offset, part.whole.ndim);
    ms_lua_set_integer(L, "first", part.region.first);
    ms_lua_set_integer(L, "count", part.region.count);
    ms_lua_set_integer(L, "copy", part.copy);
    ms_lua_set_integer(L, "copies", part.copies);
    ms_lua_set_integer(L, "apart_over", part.apart_over);
    ms_lua_set_boolean(L, "leads", part.leads);
    return 1;
}

/* fill_part(part, slice): from a tensor that is the part's whole slice, or with zeros. */
static int l_fill_part(lua_State *L) {
    const ms_tensor *slice = lua_isnoneornil(L, 2) ? NULL : ms_lua_check_tensor(L, 2);
    ms_local_shard part = ms_lua_check_part(L, 1, true);
    if (slice && !ms_same_shape(&slice->desc, &part.region.slice))
        ms_lua_error(L, "load: read a tensor of shape %s, but this rank needs one of shape %s",
                     ms_shape_str(&slice->desc).text, ms_shape_str(&part.region.slice).text);
    ms_dtype dtype = slice ? slice->desc.dtype : part.whole.dtype;
    const char *data = slice ? (char *)slice->data + (size_t)part.region.first * ms_dtype_size(dtype) : NULL;
    ms_error err;
    ms_lua_try(L, ms_fill_local_shard(ms_lua_context(L), &part, data, dtype, &err), &err);
    return 0;
}

/* Room for a block of a part that is not on the host. */
static char *staging_for(lua_State *L, const ms_local_shard *part) {
    size_t bytes = ms_region_bytes(&part->region);
    return part->device->is_host ? NULL : ms_lua_scratch(L, bytes < MS_BLOCK_BYTES ? bytes : MS_BLOCK_BYTES, 1);
}

typedef struct host_block {
    const char *data;
    size_t bytes;
} host_block;

static host_block fetch_block(lua_State *L, const ms_local_shard *part, size_t at, char *staged) {
    size_t left = ms_region_bytes(&part->region) - at;
    host_block block = {(const char *)part->data + at, left < MS_BLOCK_BYTES ? left : MS_BLOCK_BYTES};
    if (staged) {
        ms_error err;
        ms_lua_try(L, part->device->ops->download(part->device, staged, block.data, block.bytes, &err), &err);
        ms_lua_try(L, part->device->ops->sync(part->device, &err), &err);
        block.data = staged;
    }
    return block;
}

/* part_is_finite(part) */
static int l_part_is_finite(lua_State *L) {
    ms_local_shard part = ms_lua_check_part(L, 1, false);
    char *staged = staging_for(L, &part);
    bool finite = true;
    for (size_t at = 0; finite && at < ms_region_bytes(&part.region); at += MS_BLOCK_BYTES) {
        host_block block = fetch_block(L, &part, at, staged);
        finite = ms_weights_are_finite(block.data, block.bytes, part.whole.dtype);
    }
    lua_pushboolean(L, finite);
    return 1;
}

/* write_part(writer, key, part): gives the checksums of its blocks. */
static int l_write_part(lua_State *L) {
    ms_safetensors *s = ms_lua_check_safetensors_writer(L, 1);
    ms_stored_tensor *t;
    ms_error err;
    ms_lua_try(L, ms_safetensors_find(s, luaL_checkstring(L, 2), &t, &err), &err);
    ms_local_shard part = ms_lua_check_part(L, 3, false);
    size_t bytes = ms_region_bytes(&part.region), blocks = (bytes + MS_BLOCK_BYTES - 1) / MS_BLOCK_BYTES;
    char *digits = ms_lua_scratch(L, blocks + 1, MS_CHECKSUM_DIGITS);
    char *staged = staging_for(L, &part);
    for (size_t i = 0; i < blocks; i++) {
        host_block block = fetch_block(L, &part, i * MS_BLOCK_BYTES, staged);
        ms_checksum(block.data, block.bytes, digits + i * MS_CHECKSUM_DIGITS);
        ms_lua_try(L, ms_safetensors_append(s, t, block.data, block.bytes, &err), &err);
    }
    lua_pushstring(L, digits);
    return 1;
}

static int l_close(lua_State *L) {
    ms_checkpoint_close(luaL_checkudata(L, 1, CHECKPOINT));
    return 0;
}

/* Damage is a result (nil and the reason), since an older save may do instead. Any other failure is raised. */
static int push_damage(lua_State *L, const ms_error *err) {
    if (err->code != MS_EDATA && err->code != MS_EIO)
        ms_lua_raise(L, err);
    lua_pushnil(L);
    lua_pushstring(L, err->message);
    return 2;
}

/* open_checkpoint(folder, manifest): the checkpoint, and its manifest without the tensors. */
static int l_open(lua_State *L) {
    const char *folder = ms_lua_check_path(L, 1, "load"), *manifest = ms_lua_check_path(L, 2, "load");
    ms_checkpoint *c = ms_lua_new(L, CHECKPOINT, sizeof *c);
    ms_error err;
    if (ms_checkpoint_open(folder, manifest, c, &err) != MS_OK) {
        ms_checkpoint_close(c);
        return push_damage(L, &err);
    }
    lua_newtable(L);
    const char *key;
    json_t *value;
    json_object_foreach(c->manifest.root, key, value) {
        if (strcmp(key, "tensors") == 0)
            continue;
        ms_lua_push_json(L, value);
        lua_setfield(L, -2, key);
    }
    return 2;
}

static ms_checkpoint *check_open(lua_State *L) {
    ms_checkpoint *c = luaL_checkudata(L, 1, CHECKPOINT);
    if (!c->block)
        ms_lua_error(L, "this checkpoint is closed");
    return c;
}

static const ms_logical_tensor *check_key(lua_State *L, int index) {
    const ms_logical_tensor *t;
    ms_error err;
    ms_lua_try(L, ms_checkpoint_find(check_open(L), luaL_checkstring(L, index), &t, &err), &err);
    return t;
}

static int l_describe(lua_State *L) {
    const ms_logical_tensor *t = check_key(L, 2);
    lua_newtable(L);
    ms_lua_set_desc(L, &t->desc);
    return 1;
}

/* read(key, axis, first, last) */
static int l_read(lua_State *L) {
    const ms_logical_tensor *t = check_key(L, 2);
    ms_lua_slice slice = ms_lua_check_slice(L, 3, lua_tostring(L, 2), &t->desc);
    ms_region region = ms_whole_region(&slice.desc);
    if (slice.dim >= 0)
        region.offset[slice.dim] = slice.first;
    ms_error err;
    ms_lua_try(L, ms_checkpoint_read(check_open(L), t, &region, ms_lua_alloc_tensor(L, &slice.desc)->data, &err), &err);
    return 1;
}

/* By way of host memory, a stretch at a time. */
static ms_status load_staged(ms_context *ctx, ms_checkpoint *c, const ms_logical_tensor *t, ms_local_shard part,
                             const ms_tensor *staged, ms_error *err) {
    ms_region *r = &part.region;
    for (int64_t end = r->first + r->count; r->first < end; r->first += r->count) {
        r->count = end - r->first < staged->desc.dims[0] ? end - r->first : staged->desc.dims[0];
        MS_TRY(ms_checkpoint_read(c, t, r, staged->data, err));
        MS_TRY(ms_fill_local_shard(ctx, &part, staged->data, t->desc.dtype, err));
        part.data = (char *)part.data + ms_region_bytes(r);
    }
    return MS_OK;
}

static ms_status load(ms_context *ctx, ms_checkpoint *c, const ms_logical_tensor *t, const ms_local_shard *part,
                      ms_error *err) {
    if (!ms_same_shape(&t->desc, &part->whole))
        return ms_fail(err, MS_ESHAPE, "a tensor in '%s' has shape %s, but is being loaded into one of shape %s",
                       c->folder, ms_shape_str(&t->desc).text, ms_shape_str(&part->whole).text);
    if (part->device->is_host && t->desc.dtype == part->whole.dtype)
        return ms_checkpoint_read(c, t, &part->region, part->data, err);
    ms_tensor *staged = NULL;
    ms_desc stretch = MS_DESC(t->desc.dtype, part->region.count / STRETCHES + LEAST_STRETCH);
    MS_TRY(ms_tensor_new(ctx->host, &stretch, &staged, err));
    ms_status status = load_staged(ctx, c, t, *part, staged, err);
    ms_tensor_release(staged);
    return status;
}

/* load(key, part) */
static int l_load(lua_State *L) {
    ms_local_shard part = ms_lua_check_part(L, 3, true);
    ms_error err;
    ms_lua_try(L, load(ms_lua_context(L), check_open(L), check_key(L, 2), &part, &err), &err);
    return 0;
}

/* holds(key, part): whether the tensor is there, undamaged, and has this part's bytes. */
static int l_holds(lua_State *L) {
    ms_checkpoint *c = check_open(L);
    const ms_logical_tensor *t = ms_names_get(&c->manifest.tensors, luaL_checkstring(L, 2));
    ms_local_shard part = ms_lua_check_part(L, 3, false);
    size_t bytes = ms_region_bytes(&part.region), size = ms_dtype_size(part.whole.dtype);
    char *staged = staging_for(L, &part),
         *stored = ms_lua_scratch(L, bytes < MS_BLOCK_BYTES ? bytes : MS_BLOCK_BYTES, 1);
    bool same = t && t->desc.dtype == part.whole.dtype && ms_same_shape(&t->desc, &part.whole);
    for (size_t at = 0; same && at < bytes; at += MS_BLOCK_BYTES) {
        host_block block = fetch_block(L, &part, at, staged);
        ms_region region = part.region;
        region.first += (int64_t)(at / size);
        region.count = (int64_t)(block.bytes / size);
        ms_error err;
        same = ms_checkpoint_read(c, t, &region, stored, &err) == MS_OK && memcmp(stored, block.data, block.bytes) == 0;
    }
    lua_pushboolean(L, same);
    return 1;
}

/* verify(keys, share, shares) */
static int l_verify(lua_State *L) {
    luaL_checktype(L, 2, LUA_TTABLE);
    int count = (int)lua_rawlen(L, 2), share = ms_lua_check_int(L, 3, "share"),
        shares = ms_lua_check_int(L, 4, "shares");
    luaL_argcheck(L, shares > 0, 4, "must be positive");
    const ms_logical_tensor **tensors = (const ms_logical_tensor **)ms_lua_scratch(L, (size_t)count, sizeof *tensors);
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, 2, i + 1);
        tensors[i] = check_key(L, -1);
        lua_pop(L, 1);
    }
    ms_error err;
    if (ms_checkpoint_verify(check_open(L), tensors, count, share, shares, &ms_lua_context(L)->interrupt, &err) !=
        MS_OK)
        return push_damage(L, &err);
    lua_pushboolean(L, true);
    return 1;
}

void ms_lua_open_checkpoint(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"describe", l_describe}, {"read", l_read},   {"load", l_load}, {"holds", l_holds},
        {"verify", l_verify},     {"close", l_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"open_checkpoint", l_open},          {"describe_part", l_describe_part}, {"fill_part", l_fill_part},
        {"part_is_finite", l_part_is_finite}, {"write_part", l_write_part},       {NULL, NULL},
    };
    ms_lua_define(L, CHECKPOINT, methods, l_close);
    luaL_setfuncs(L, functions, 0);
    ms_lua_set_integer(L, "BLOCK_BYTES", MS_BLOCK_BYTES);
}
