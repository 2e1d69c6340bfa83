/* The native optimizer. stdlib/optim checks the user's options; this only carries them over. */
#include "bindings/lua/optimizer.h"

#include "bindings/lua/binding.h"
#include "ops/paddle/fused_lamb.h"
#include "vm/run/update_ops.h"

#define OPTIMIZER "ms.Optimizer"

/* Owns an optimizer, or stands for the one that an op keeps in the scope under the name in its user value. */
typedef struct handle {
    ms_optimizer *optimizer;
    ms_scope *scope;
} handle;

ms_optimizer *ms_lua_check_optimizer(lua_State *L, int index) {
    const handle *h = luaL_checkudata(L, index, OPTIMIZER);
    if (!h->scope)
        ms_lua_error(L, "this optimizer has been closed");
    ms_optimizer *o = h->optimizer;
    if (!o) {
        ms_error err;
        lua_getiuservalue(L, index, 1);
        ms_lua_try(L, ms_find_fused_lamb(h->scope, luaL_checkstring(L, -1), &o, &err), &err);
        lua_pop(L, 1);
    }
    return o;
}

ms_quantity ms_lua_check_quantity(lua_State *L, int index) {
    static const char *const quantities[] = {"weight", "gradient", "moment1", "moment2", NULL};
    return (ms_quantity)luaL_checkoption(L, index, NULL, quantities);
}

void ms_lua_read_hyper(lua_State *L, int index, ms_hyper *out) {
    luaL_checktype(L, index, LUA_TTABLE);
    *out = (ms_hyper){
        .lr = ms_lua_get_number(L, index, "lr", 0),
        .weight_decay = ms_lua_get_number(L, index, "weight_decay", 0),
        .update = ms_lua_get_boolean(L, index, "update"),
    };
}

void ms_lua_push_update_result(lua_State *L, const ms_update_result *result) {
    lua_createtable(L, 0, 12);
    ms_lua_set_number(L, "grad_norm", result->grad_norm);
    ms_lua_set_number(L, "lr", result->lr);
    ms_lua_set_number(L, "loss_scale", result->loss_scale);
    ms_lua_set_integer(L, "updates", result->updates);
    ms_lua_set_boolean(L, "skipped", result->skipped);
    ms_lua_set_boolean(L, "found_inf", result->found_inf);
    ms_lua_set_boolean(L, "empty", result->empty);
    ms_lua_set_string(L, "culprit", result->culprit);
}

/* The array stays on the stack, and its names belong to the table. */
static void read_parameters(lua_State *L, int table, ms_optimizer_config *config) {
    luaL_checktype(L, table, LUA_TTABLE);
    config->count = (int)luaL_len(L, table);
    ms_parameter *parameters = ms_lua_scratch(L, (size_t)config->count + 1, sizeof *parameters);
    for (int i = 0; i < config->count; i++) {
        luaL_argexpected(L, lua_rawgeti(L, table, i + 1) == LUA_TTABLE, table, "a list of parameters");
        parameters[i].lr_mult = ms_lua_get_number(L, -1, "lr_mult", 1);
        parameters[i].decay_mult = ms_lua_get_number(L, -1, "decay_mult", 1);
        parameters[i].team = (int)ms_lua_get_integer(L, lua_gettop(L), "team", 1) - 1;
        parameters[i].experts = (int)ms_lua_get_integer(L, lua_gettop(L), "experts", 0);
        lua_getfield(L, -1, "name");
        parameters[i].name = ms_lua_check_string(L, -1, "a parameter's name");
        lua_pop(L, 2);
    }
    config->parameters = parameters;
}

static const char *const RINGS[] = {"data", "shard", "across", "tensor", "all", "model", "tied"};

/* Of the group that the table on top has under this ring's name. */
static int group_field(lua_State *L, ms_update_ring ring, const char *field, int fallback) {
    bool is_given = lua_getfield(L, -1, RINGS[ring]) == LUA_TTABLE;
    int value = is_given ? (int)ms_lua_get_integer(L, lua_gettop(L), field, fallback) : fallback;
    lua_pop(L, 1);
    return value;
}

/* Pushes settings.teams[team + 1], whose groups are named as in RINGS. */
static void push_team(lua_State *L, int settings, int team) {
    lua_getfield(L, settings, "teams");
    luaL_argexpected(L, lua_geti(L, -1, team + 1) == LUA_TTABLE, settings, "a list of teams");
    lua_remove(L, -2);
}

static void read_teams(lua_State *L, int settings, ms_optimizer_rings *out) {
    *out = (ms_optimizer_rings){.tensor = MS_RING_TP, .all = MS_RING_WORLD};
    lua_getfield(L, settings, "teams");
    out->n_teams = (int)lua_rawlen(L, -1);
    lua_pop(L, 1);
    luaL_argcheck(L, out->n_teams >= 1 && out->n_teams <= MS_MOST_TEAMS, settings, "too few or too many teams");
    for (int team = 0; team < out->n_teams; team++) {
        push_team(L, settings, team);
        out->teams[team] = (ms_team_rings){.data = group_field(L, MS_OVER_DATA, "ring_id", MS_RING_NONE),
                                           .shard = group_field(L, MS_OVER_SHARD, "ring_id", MS_RING_NONE),
                                           .across = group_field(L, MS_OVER_ACROSS, "ring_id", MS_RING_NONE)};
        lua_pop(L, 1);
    }
}

static void read_settings(lua_State *L, int table, ms_optimizer_config *config) {
    static const char *const methods[] = {
        [MS_LAMB] = "lamb", [MS_ADAMW] = "adamw", [MS_SGD] = "sgd", [MS_CUSTOM] = "custom", NULL};
    luaL_checktype(L, table, LUA_TTABLE);
    config->rule = (ms_update_rule){
        .method = (ms_method)ms_lua_get_choice(L, table, "method", methods),
        .beta1 = ms_lua_get_number(L, table, "beta1", 0),
        .beta2 = ms_lua_get_number(L, table, "beta2", 0),
        .epsilon = ms_lua_get_number(L, table, "epsilon", 0),
        .clip = ms_lua_get_number(L, table, "clip", 0),
        .divisor = 1,
        .rank_weight = ms_lua_get_number(L, table, "rank_weight", 1),
        .clip_each_rank = ms_lua_get_boolean(L, table, "clip_each_rank"),
        .always_adapt = ms_lua_get_boolean(L, table, "always_adapt"),
        .rounded_norm = ms_lua_get_boolean(L, table, "rounded_norm"),
        .nesterov = ms_lua_get_boolean(L, table, "nesterov"),
        .moments = (int32_t)ms_lua_get_integer(L, table, "moments", 0),
    };
    read_teams(L, table, &config->rings);
    config->alignment = ms_lua_get_integer(L, table, "alignment", MS_ALIGNMENT);
    config->bucket_size = ms_lua_get_integer(L, table, "bucket_size", 0);
    config->reduce_dtype = ms_lua_get_dtype(L, table, "reduce_dtype");
    if (ms_lua_get_boolean(L, table, "reproducible"))
        config->reduce_dtype = MS_BINS;
}

static void read_scaler(lua_State *L, int table, ms_optimizer_config *config) {
    luaL_checktype(L, table, LUA_TTABLE);
    config->loss_scale = ms_lua_get_number(L, table, "initial", 1);
    config->scaler = (ms_scaler){
        .growth = (float)ms_lua_get_number(L, table, "growth", 1),
        .backoff = (float)ms_lua_get_number(L, table, "backoff", 1),
        .minimum = (float)ms_lua_get_number(L, table, "minimum", 1),
        .interval = (int32_t)ms_lua_get_integer(L, table, "interval", 0),
        .hysteresis = (int32_t)ms_lua_get_integer(L, table, "hysteresis", 1),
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

static void push_op(lua_State *L, const ms_flat_layout *l, const ms_update_op *op) {
    static const char *const kinds[] = {
        NULL,      "narrow", "widen",     "measure_own",     "clip_own",      "measure",   "decide",
        "advance", "adapt",  "from_bins", "measure_exactly", "weigh_exactly", "round_sums"};
    static const char *const collectives[] = {
        [MS_ALL_REDUCE] = "all_reduce", [MS_REDUCE_SCATTER] = "reduce_scatter", [MS_ALL_GATHER] = "all_gather"};
    static const char *const buffers[] = {"gradients", "wire", "squares", "norms", "parameters", "exact"};
    static const char *const times[] = {"ready", "early", "late", "updating"};
    lua_createtable(L, 0, 8);
    ms_lua_set_string(L, "type", kinds[op->kind] ? kinds[op->kind] : collectives[op->collective]);
    ms_lua_set_string(L, "when", times[op->when]);
    ms_lua_set_integer(L, "bytes", op->bytes);
    if (op->bucket >= 0) {
        ms_lua_set_integer(L, "bucket", op->bucket + 1);
        ms_lua_set_integer(L, "team", l->buckets[op->bucket].team + 1);
        ms_lua_set_integer(L, "holders", (int64_t)l->buckets[op->bucket].holders);
    }
    if (op->kind == MS_DO_COLLECTIVE) {
        ms_lua_set_string(L, "over", RINGS[op->ring]);
        ms_lua_set_string(L, "buffer", buffers[op->buffer]);
        ms_lua_set_string(L, "dtype", ms_dtype_name(op->dtype));
    }
}

/* Sets the field `ops` of the table on top. */
static void set_ops(lua_State *L, const ms_update_spec *spec) {
    ms_update_op *ops = ms_lua_scratch(L, (size_t)ms_most_update_ops(spec->layout), sizeof *ops);
    int count = ms_list_update(spec, ops);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        push_op(L, spec->layout, &ops[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -3, "ops");
    lua_pop(L, 1);
}

/* outline_optimizer(tensors, settings, sizes, sums_copies): how a rank would lay out such ms_flat_tensors, and its ops.
 * The sizes are those of the RINGS that belong to no team. */
static int l_outline(lua_State *L) {
    ms_optimizer_config config = {0};
    read_settings(L, 2, &config);
    ms_update_spec spec = {NULL, &config.rule, config.reduce_dtype, .sums_copies = lua_toboolean(L, 4)};
    ms_flat_layout l = {.n_tensors = (int)luaL_len(L, 1),
                        .moments = ms_moment_count(&config.rule),
                        .alignment = config.alignment,
                        .bucket_size = config.bucket_size};
    bool reduces = false;
    for (int team = 0; team < config.rings.n_teams; team++) {
        push_team(L, 2, team);
        for (int ring = 0; ring < MS_OVER_TIED; ring++)
            spec.sizes[team][ring] =
                group_field(L, (ms_update_ring)ring, "size", (int)ms_lua_get_integer(L, 3, RINGS[ring], 1));
        lua_pop(L, 1);
        l.shards[team] = spec.sizes[team][MS_OVER_SHARD];
        reduces |= spec.sizes[team][MS_OVER_DATA] > 1;
    }
    l.tensors = ms_lua_scratch(L, (size_t)l.n_tensors + 1, sizeof *l.tensors);
    for (int i = 0; i < l.n_tensors; i++) {
        lua_geti(L, 1, i + 1);
        int table = lua_gettop(L);
        l.tensors[i] = (ms_flat_tensor){.count = ms_lua_get_integer(L, table, "count", 0),
                                        .mean_count = ms_lua_get_integer(L, table, "mean_count", 0),
                                        .dtype = ms_lua_get_dtype(L, table, "dtype"),
                                        .split = ms_lua_get_boolean(L, table, "split"),
                                        .decayed = ms_lua_get_boolean(L, table, "decayed"),
                                        .holders = (uint64_t)ms_lua_get_integer(L, table, "holders", 0),
                                        .team = (int)ms_lua_get_integer(L, table, "team", 1) - 1,
                                        .experts = (int)ms_lua_get_integer(L, table, "experts", 0)};
        lua_pop(L, 1);
    }
    l.buckets = ms_lua_scratch(L, (size_t)l.n_tensors + 1, sizeof *l.buckets);
    ms_lay_out(&l);
    lua_newtable(L);
    ms_lua_set_integer(L, "moments", l.moments);
    bool is_binned = config.reduce_dtype == MS_BINS;
    ms_lua_set_integer(L, "gradient_bytes", ms_gradient_bytes(&l, reduces || is_binned ? config.reduce_dtype : MS_F32));
    ms_lua_set_integer(L, "state_bytes", ms_state_bytes(&l));
    ms_lua_set_integer(L, "flat_bytes", l.parameter_bytes);
    int64_t chunk = ms_lua_context(L)->host->kernels->update->chunk;
    int64_t exact_bytes = is_binned ? ms_exact_count(&l) * (int64_t)sizeof(ms_exact_sum) : 0;
    ms_lua_set_integer(L, "table_bytes", ms_table_bytes(&l, chunk, config.rule.clip_each_rank) + exact_bytes);
    spec.layout = &l;
    set_ops(L, &spec);
    return 1;
}

/* fused_lamb(scope, state) */
static int l_fused_lamb(lua_State *L) {
    luaL_checkstring(L, 2);
    handle *h = ms_lua_new(L, OPTIMIZER, sizeof *h);
    h->scope = ms_scope_retain(ms_lua_check_scope(L, 1));
    lua_pushvalue(L, 2);
    lua_setiuservalue(L, -2, 1);
    return 1;
}

/* fused_lamb_accumulated(scope, state) */
static int l_fused_lamb_accumulated(lua_State *L) {
    lua_pushinteger(L, ms_fused_lamb_accumulated(ms_lua_check_scope(L, 1), luaL_checkstring(L, 2)));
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
    ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    int i = check_parameter(L, o, 2);
    ms_quantity what = ms_lua_check_quantity(L, 3);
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
    const ms_flat_layout *l = ms_optimizer_layout(o);
    float *ratios = ms_lua_scratch(L, (size_t)l->n_segments + 1, sizeof *ratios);
    ms_error err;
    ms_lua_try(L, ms_optimizer_trust_ratios(o, ratios, &err), &err);
    lua_createtable(L, 0, l->n_tensors);
    for (int i = 0; i < l->n_tensors; i++) {
        const ms_flat_tensor *t = &l->tensors[i];
        if (t->experts)
            lua_createtable(L, t->experts, 0);
        else
            lua_pushnumber(L, ratios[t->first_segment]);
        for (int k = 0; k < t->experts; k++) {
            lua_pushnumber(L, ratios[t->first_segment + k]);
            lua_rawseti(L, -2, k + 1);
        }
        lua_setfield(L, -2, ms_optimizer_entry(o, i)->name);
    }
    return 1;
}

/* counters(): what it carries from step to step, besides tensors. */
static int l_counters(lua_State *L) {
    const ms_update_state *state = ms_optimizer_latest(ms_lua_check_optimizer(L, 1));
    lua_newtable(L);
    ms_lua_set_integer(L, "updates", state->updates);
    ms_lua_set_number(L, "beta1_power", state->power1);
    ms_lua_set_number(L, "beta2_power", state->power2);
    ms_lua_set_number(L, "loss_scale", state->loss_scale);
    ms_lua_set_integer(L, "clean_steps", state->clean_steps);
    ms_lua_set_integer(L, "overflows", state->overflows);
    return 1;
}

static int l_set_lr_mults(lua_State *L) {
    ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    int count = ms_optimizer_count(o);
    float *lr_mults = ms_lua_scratch(L, (size_t)count + 1, sizeof *lr_mults);
    for (int i = 0; i < count; i++) {
        luaL_argexpected(L, lua_rawgeti(L, 2, i + 1) == LUA_TNUMBER, 2, "a number for each parameter");
        lr_mults[i] = (float)lua_tonumber(L, -1);
        lua_pop(L, 1);
    }
    ms_error err;
    ms_lua_try(L, ms_optimizer_set_lr_mults(o, lr_mults, &err), &err);
    return 0;
}

/* set_counters(counters): those that are absent stay as they are. */
static int l_set_counters(lua_State *L) {
    ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    const ms_update_state *old = ms_optimizer_latest(o);
    ms_update_state state = {
        .updates = ms_lua_get_integer(L, 2, "updates", old->updates),
        .power1 = ms_lua_get_number(L, 2, "beta1_power", old->power1),
        .power2 = ms_lua_get_number(L, 2, "beta2_power", old->power2),
        .loss_scale = (float)ms_lua_get_number(L, 2, "loss_scale", old->loss_scale),
        .clean_steps = (int32_t)ms_lua_get_integer(L, 2, "clean_steps", old->clean_steps),
        .overflows = (int32_t)ms_lua_get_integer(L, 2, "overflows", old->overflows),
        .culprit = -1,
    };
    ms_error err;
    ms_lua_try(L, ms_optimizer_set_state(o, &state, &err), &err);
    return 0;
}

static int l_check_skips(lua_State *L) {
    ms_error err;
    ms_lua_try(L, ms_optimizer_check_skips(ms_lua_check_optimizer(L, 1), luaL_checkinteger(L, 2), &err), &err);
    return 0;
}

/* optimizer:lend(scope, as, quantity, name): makes `as` a view of that quantity of a parameter or, without those two,
 * of the multiplier. */
static int l_lend(lua_State *L) {
    ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    ms_entry *entry;
    ms_tensor *view;
    ms_error err;
    ms_lua_try(L, ms_scope_entry(ms_lua_check_scope(L, 2), luaL_checkstring(L, 3), &entry, &err), &err);
    if (lua_isnoneornil(L, 4)) {
        ms_lua_try(L, ms_optimizer_multiplier(o, &view, &err), &err);
    } else {
        int i = check_parameter(L, o, 5);
        ms_lua_try(L, ms_optimizer_view(o, i, ms_lua_check_quantity(L, 4), &view, &err), &err);
    }
    ms_entry_bind(entry, view);
    entry->whole = view->desc;
    ms_tensor_release(view);
    return 0;
}

static int l_layout(lua_State *L) {
    const ms_optimizer *o = ms_lua_check_optimizer(L, 1);
    const ms_flat_layout *l = ms_optimizer_layout(o);
    lua_newtable(L);
    ms_lua_set_integer(L, "shards", l->shards[0]);
    ms_lua_set_integer(L, "moments", l->moments);
    ms_lua_set_integer(L, "buckets", l->n_buckets);
    ms_lua_set_integer(L, "gradient_bytes", l->gradient_count * (int64_t)sizeof(float));
    ms_lua_set_integer(L, "state_bytes", ms_state_bytes(l));
    lua_createtable(L, 0, l->n_tensors);
    for (int i = 0; i < l->n_tensors; i++) {
        lua_createtable(L, 0, 3);
        ms_lua_set_integer(L, "bucket", l->tensors[i].bucket + 1);
        ms_lua_set_integer(L, "offset", l->tensors[i].offset);
        ms_lua_set_integer(L, "owned", ms_optimizer_owned(o, i));
        lua_setfield(L, -2, ms_optimizer_entry(o, i)->name);
    }
    lua_setfield(L, -2, "params");
    return 1;
}

void ms_lua_open_optimizer(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"read", l_read},
        {"write", l_write},
        {"trust_ratios", l_trust_ratios},
        {"counters", l_counters},
        {"set_counters", l_set_counters},
        {"set_lr_mults", l_set_lr_mults},
        {"check_skips", l_check_skips},
        {"lend", l_lend},
        {"layout", l_layout},
        {"close", l_close},
        {NULL, NULL},
    };
    static const luaL_Reg functions[] = {
        {"new_optimizer", l_new},
        {"outline_optimizer", l_outline},
        {"fused_lamb", l_fused_lamb},
        {"fused_lamb_accumulated", l_fused_lamb_accumulated},
        {NULL, NULL},
    };
    ms_lua_define(L, OPTIMIZER, methods, l_close);
    luaL_setfuncs(L, functions, 0);
    ms_lua_open_timing(L);
}
