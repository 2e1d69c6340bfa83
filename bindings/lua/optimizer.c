/* The native optimizer. stdlib/optim checks the user's options; this only carries them over. */
#include "bindings/lua/optimizer.h"

#include "bindings/lua/binding.h"
#include "vm/runtime/optimizer_layout.h"

#define OPTIMIZER "ms.Optimizer"

typedef struct handle {
    ms_optimizer *optimizer;
    ms_scope *scope;
} handle;

ms_optimizer *ms_lua_check_optimizer(lua_State *L, int index) {
    const handle *h = luaL_checkudata(L, index, OPTIMIZER);
    if (!h->optimizer)
        ms_lua_error(L, "this optimizer has been closed");
    return h->optimizer;
}

static double number_field(lua_State *L, int table, const char *name, double fallback) {
    double value = lua_getfield(L, table, name) == LUA_TNIL ? fallback : ms_lua_check_number(L, -1, name);
    lua_pop(L, 1);
    return value;
}

static int64_t integer_field(lua_State *L, int table, const char *name, int64_t fallback) {
    int64_t value = lua_getfield(L, table, name) == LUA_TNIL ? fallback : ms_lua_check_integer(L, -1, name);
    lua_pop(L, 1);
    return value;
}

static bool boolean_field(lua_State *L, int table, const char *name, bool fallback) {
    bool value = lua_getfield(L, table, name) == LUA_TNIL ? fallback : lua_toboolean(L, -1);
    lua_pop(L, 1);
    return value;
}

static void set_number(lua_State *L, const char *name, double value) {
    lua_pushnumber(L, value);
    lua_setfield(L, -2, name);
}

static void set_integer(lua_State *L, const char *name, int64_t value) {
    lua_pushinteger(L, value);
    lua_setfield(L, -2, name);
}

static void set_boolean(lua_State *L, const char *name, bool value) {
    lua_pushboolean(L, value);
    lua_setfield(L, -2, name);
}

void ms_lua_read_hyper(lua_State *L, int index, ms_hyper *out) {
    luaL_checktype(L, index, LUA_TTABLE);
    *out = (ms_hyper){
        .lr = number_field(L, index, "lr", 0),
        .weight_decay = number_field(L, index, "weight_decay", 0),
        .update = boolean_field(L, index, "update", true),
    };
}

void ms_lua_push_update_result(lua_State *L, const ms_update_result *result) {
    lua_createtable(L, 0, 12);
    set_number(L, "grad_norm", result->grad_norm);
    set_number(L, "lr", result->lr);
    set_number(L, "loss_scale", result->loss_scale);
    set_integer(L, "updates", result->updates);
    set_boolean(L, "skipped", result->skipped);
    set_boolean(L, "found_inf", result->found_inf);
    set_boolean(L, "empty", result->empty);
    lua_pushstring(L, result->culprit);
    lua_setfield(L, -2, "culprit");
}

/* The array stays on the stack, and its names belong to the table. */
static void read_parameters(lua_State *L, int table, ms_optimizer_config *config) {
    luaL_checktype(L, table, LUA_TTABLE);
    config->count = (int)luaL_len(L, table);
    ms_parameter *parameters = ms_lua_scratch(L, (size_t)config->count + 1, sizeof *parameters);
    for (int i = 0; i < config->count; i++) {
        luaL_argexpected(L, lua_rawgeti(L, table, i + 1) == LUA_TTABLE, table, "a list of parameters");
        parameters[i].lr_mult = number_field(L, -1, "lr_mult", 1);
        parameters[i].decay_mult = number_field(L, -1, "decay_mult", 1);
        lua_getfield(L, -1, "name");
        parameters[i].name = ms_lua_check_string(L, -1, "a parameter's name");
        lua_pop(L, 2);
    }
    config->parameters = parameters;
}

static void read_settings(lua_State *L, int table, ms_optimizer_config *config) {
    static const char *const methods[] = {[MS_LAMB] = "lamb", [MS_ADAMW] = "adamw", [MS_SGD] = "sgd", NULL};
    luaL_checktype(L, table, LUA_TTABLE);
    lua_getfield(L, table, "method");
    config->rule = (ms_update_rule){
        .method = (ms_method)luaL_checkoption(L, -1, NULL, methods),
        .beta1 = number_field(L, table, "beta1", 0),
        .beta2 = number_field(L, table, "beta2", 0),
        .epsilon = number_field(L, table, "epsilon", 0),
        .clip = number_field(L, table, "clip", 0),
        .divisor = 1,
        .rank_weight = number_field(L, table, "rank_weight", 1),
        .clip_each_rank = boolean_field(L, table, "clip_each_rank", false),
        .always_adapt = boolean_field(L, table, "always_adapt", false),
        .rounded_norm = boolean_field(L, table, "rounded_norm", false),
        .nesterov = boolean_field(L, table, "nesterov", false),
    };
    config->rings = (ms_optimizer_rings){
        .data = MS_RING_DP,
        .shard = (int)integer_field(L, table, "shard_ring", MS_RING_NONE),
        .across = (int)integer_field(L, table, "across_ring", MS_RING_NONE),
        .tensor = MS_RING_TP,
        .all = MS_RING_WORLD,
    };
    config->alignment = integer_field(L, table, "alignment", MS_ALIGNMENT);
    config->bucket_size = integer_field(L, table, "bucket_size", 0);
    lua_getfield(L, table, "reduce_dtype");
    config->reduce_dtype = ms_lua_check_dtype(L, -1, "reduce_dtype");
    lua_pop(L, 2);
}

static void read_scaler(lua_State *L, int table, ms_optimizer_config *config) {
    luaL_checktype(L, table, LUA_TTABLE);
    config->loss_scale = number_field(L, table, "initial", 1);
    config->scaler = (ms_scaler){
        .growth = (float)number_field(L, table, "growth", 1),
        .backoff = (float)number_field(L, table, "backoff", 1),
        .minimum = (float)number_field(L, table, "minimum", 1),
        .interval = (int32_t)integer_field(L, table, "interval", 0),
        .hysteresis = (int32_t)integer_field(L, table, "hysteresis", 1),
    };
}

/* new_optimizer(scope, parameters, settings, scaler) */
static int l_new(lua_State *L) {
    ms_optimizer_config config = {0};
    read_parameters(L, 2, &config);
    read_settings(L, 3, &config);
    read_scaler(L, 4, &config);
    handle *h = ms_lua_new(L, OPTIMIZER, sizeof *h);
    h->scope = ms_scope_retain(ms_lua_check_scope(L, 1));
    ms_error err;
    ms_lua_try(L, ms_optimizer_new(ms_lua_context(L), h->scope, &config, &h->optimizer, &err), &err);
    return 1;
}

static int l_close(lua_State *L) {
    handle *h = luaL_checkudata(L, 1, OPTIMIZER);
    ms_optimizer_free(h->optimizer);
    ms_scope_release(h->scope);
    *h = (handle){0};
    return 0;
}

static int check_parameter(lua_State *L, const ms_optimizer *o, int index) {
    const char *name = ms_lua_check_string(L, index, "the parameter's name");
    int i = ms_optimizer_find(o, name);
    if (i < 0)
        ms_lua_error(L, "this optimizer does not train '%s'", name);
    return i;
}

static int l_read(lua_State *L) {
    static const char *const quantities[] = {"weight", "gradient", "moment1", "moment2", NULL};
    ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    int i = check_parameter(L, o, 2);
    ms_quantity what = (ms_quantity)luaL_checkoption(L, 3, NULL, quantities);
    ms_tensor **slot = ms_lua_new_tensor(L);
    ms_error err;
    ms_lua_try(L, ms_optimizer_read(o, i, what, ms_lua_origin(L).text, slot, &err), &err);
    ms_lua_count_tensor(L, *slot);
    return 1;
}

static int l_write(lua_State *L) {
    ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    ms_error err;
    ms_lua_try(L, ms_optimizer_write(o, check_parameter(L, o, 2), ms_lua_check_tensor(L, 3), &err), &err);
    return 0;
}

static int l_trust_ratios(lua_State *L) {
    ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    int count = ms_optimizer_count(o);
    float *ratios = ms_lua_scratch(L, (size_t)count + 1, sizeof *ratios);
    ms_error err;
    ms_lua_try(L, ms_optimizer_trust_ratios(o, ratios, &err), &err);
    lua_createtable(L, 0, count);
    for (int i = 0; i < count; i++)
        set_number(L, ms_optimizer_entry(o, i)->name, ratios[i]);
    return 1;
}

static int l_check_skips(lua_State *L) {
    ms_error err;
    ms_lua_try(L, ms_optimizer_check_skips(ms_lua_check_optimizer(L, 1), luaL_checkinteger(L, 2), &err), &err);
    return 0;
}

static int l_layout(lua_State *L) {
    const ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    const ms_flat_layout *l = ms_optimizer_layout(o);
    lua_newtable(L);
    set_integer(L, "shards", l->shards);
    set_integer(L, "buckets", l->n_buckets);
    set_integer(L, "gradient_bytes", l->gradient_count * (int64_t)sizeof(float));
    set_integer(L, "state_bytes", ms_state_bytes(l));
    lua_createtable(L, 0, l->n_tensors);
    for (int i = 0; i < l->n_tensors; i++) {
        lua_createtable(L, 0, 3);
        set_integer(L, "bucket", l->tensors[i].bucket + 1);
        set_integer(L, "offset", l->tensors[i].offset);
        set_integer(L, "owned", ms_optimizer_owned(o, i));
        lua_setfield(L, -2, ms_optimizer_entry(o, i)->name);
    }
    lua_setfield(L, -2, "params");
    return 1;
}

/* parameter_dtype(scope, name): nil if it has no value. */
static int l_parameter_dtype(lua_State *L) {
    const ms_entry *entry = ms_scope_find(ms_lua_check_scope(L, 1), ms_lua_check_string(L, 2, "the name"));
    lua_pushstring(L, entry && entry->tensor ? ms_dtype_name(entry->tensor->desc.dtype) : NULL);
    return 1;
}

void ms_lua_open_optimizer(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"read", l_read},
        {"write", l_write},
        {"trust_ratios", l_trust_ratios},
        {"check_skips", l_check_skips},
        {"layout", l_layout},
        {"close", l_close},
        {NULL, NULL},
    };
    static const luaL_Reg functions[] = {
        {"new_optimizer", l_new},
        {"parameter_dtype", l_parameter_dtype},
        {NULL, NULL},
    };
    ms_lua_define(L, OPTIMIZER, methods, l_close);
    luaL_setfuncs(L, functions, 0);
}
