/* Compiled programs, and the arenas that they run in. */
#include "bindings/lua/job.h"

#include "bindings/lua/graph.h"
#include "bindings/lua/optimizer.h"

#include <string.h>

#define JOB "ms.Job"
#define SHARED "ms.SharedPasses"
#define ARENA "ms.Arena"

enum { BYTES_PER_LAUNCH = 4096 }; /* roughly, for the collector */

static const char profiler_key = 0; /* its address names, in the registry, the function that gets each run's profile */

typedef struct job_handle {
    ms_job *job;
    int n_feeds, n_fetches;
    bool trains;
} job_handle;

static job_handle *check_job(lua_State *L, int index) {
    job_handle *handle = luaL_checkudata(L, index, JOB);
    if (!handle->job)
        ms_lua_error(L, "this job has been freed");
    return handle;
}

ms_job *ms_lua_check_job(lua_State *L, int index) {
    return check_job(L, index)->job;
}

static int l_close_job(lua_State *L) {
    job_handle *handle = luaL_checkudata(L, 1, JOB);
    ms_job_free(handle->job);
    handle->job = NULL;
    return 0;
}

static void read_name(lua_State *L, int table, const char *key, char name[MS_AXIS_NAME]) {
    size_t length;
    lua_getfield(L, table, key);
    const char *text = luaL_checklstring(L, -1, &length);
    if (length >= MS_AXIS_NAME)
        ms_lua_error(L, "the name of the axis '%s' is longer than %d bytes", text, MS_AXIS_NAME - 1);
    memcpy(name, text, length + 1);
    lua_pop(L, 1);
}

void ms_lua_read_mesh(lua_State *L, int list, ms_mesh *out) {
    luaL_checktype(L, list, LUA_TTABLE);
    *out = (ms_mesh){.count = (int)lua_rawlen(L, list)};
    if (out->count > MS_MAX_AXES)
        ms_lua_error(L, "a mesh has at most %d axes", MS_MAX_AXES);
    for (int i = 0; i < out->count; i++) {
        ms_axis *axis = &out->axes[i];
        lua_rawgeti(L, list, i + 1);
        int table = lua_gettop(L);
        read_name(L, table, "name", axis->name);
        read_name(L, table, "factor_of", axis->factor_of);
        axis->kind = (ms_axis_kind)ms_lua_get_choice(L, table, "kind",
                                                     (const char *const[]){"model", "batch", "time", "storage", NULL});
        axis->gradient = (ms_gradient_form)ms_lua_get_choice(L, table, "gradient",
                                                             (const char *const[]){"whole", "partial", "either", NULL});
        axis->size = (int)ms_lua_get_integer(L, table, "size", 1);
        axis->rank = (int)ms_lua_get_integer(L, table, "rank", 0);
        axis->ring_id = (int)ms_lua_get_integer(L, table, "ring_id", 0);
        lua_pop(L, 1);
    }
}

/* From { axes, ring_id, micro_batch_size, first_row }. Leaves scratch memory on the stack. */
static void read_layout(lua_State *L, int table, ms_layout *out) {
    lua_getfield(L, table, "axes");
    ms_lua_read_mesh(L, lua_gettop(L), &out->mesh);
    out->ring_id = (int)ms_lua_get_integer(L, table, "ring_id", MS_RING_WORLD);
    out->micro_batch_size = ms_lua_get_integer(L, table, "micro_batch_size", 0);
    out->reproducible = ms_lua_get_boolean(L, table, "reproducible");
    if (lua_getfield(L, table, "first_row") != LUA_TTABLE)
        return;
    int ranks = ms_batch_ranks(&out->mesh);
    int64_t *first_row = ms_lua_scratch(L, (size_t)ranks + 1, sizeof *first_row);
    for (int d = 0; d <= ranks; d++) {
        lua_rawgeti(L, -2, d + 1);
        first_row[d] = ms_lua_check_integer(L, -1, "a rank's first row");
        lua_pop(L, 1);
    }
    out->first_row = first_row;
}

static const bool *read_booleans(lua_State *L, int index, int count) {
    if (!lua_istable(L, index))
        return NULL;
    bool *flags = ms_lua_scratch(L, (size_t)count, sizeof *flags);
    for (int i = 0; i < count; i++) {
        lua_rawgeti(L, index, i + 1);
        flags[i] = lua_toboolean(L, -1);
        lua_pop(L, 1);
    }
    return flags;
}

static ms_var **request_list(lua_State *L, const char *key, int *count) {
    lua_getfield(L, 2, key);
    return ms_lua_check_variables(L, 1, -1, count);
}

static ms_var *request_variable(lua_State *L, const char *key) {
    lua_getfield(L, 2, key);
    return ms_lua_check_variable(L, 1, -1);
}

/* From the request's field `fp8`, if it has one. Leaves scratch memory on the stack. */
static const ms_fp8_request *read_fp8(lua_State *L, ms_fp8_request *out) {
    if (lua_getfield(L, 2, "fp8") != LUA_TTABLE)
        return NULL;
    int table = lua_gettop(L);
    bool is_hybrid = ms_lua_get_choice(L, table, "format", (const char *const[]){"hybrid", "e4m3", NULL}) == 0;
    *out = (ms_fp8_request){.gradient_dtype = is_hybrid ? MS_E5M2 : MS_E4M3,
                            .margin = (int)ms_lua_get_integer(L, table, "margin", 0),
                            .history = (int)ms_lua_get_integer(L, table, "history", 1),
                            .measures = ms_lua_get_boolean(L, table, "measures")};
    out->dtype = ms_lua_get_dtype(L, table, "dtype");
    lua_getfield(L, table, "weights");
    out->weights = ms_lua_check_variables(L, 1, -1, &out->n_weights);
    return out;
}

/* From the request's field `fetch_blocks`, a list of ms.BlockSplit, if it has one. */
static void read_fetch_blocks(lua_State *L, ms_fetched_blocks *out) {
    out->count = lua_getfield(L, 2, "fetch_blocks") == LUA_TTABLE ? (int)lua_rawlen(L, -1) : 0;
    luaL_argcheck(L, out->count <= MS_MAX_AXES, 2, "too many splits");
    for (int i = 0; i < out->count; i++) {
        lua_rawgeti(L, -1, i + 1);
        int table = lua_gettop(L);
        int64_t axis = ms_lua_get_integer(L, table, "axis", 0), unit = ms_lua_get_integer(L, table, "unit", 1);
        luaL_argcheck(L, axis > 0 && unit > 0, 2, "no such split");
        out->at[i] = (ms_block_split){.dim = axis > MS_MAX_DIMS ? MS_MAX_DIMS : (int)axis - 1,
                                      .unit = unit,
                                      .outermost = ms_lua_get_boolean(L, table, "outermost")};
        read_name(L, table, "over", out->at[i].axis);
        lua_pop(L, 1);
    }
    lua_pop(L, 1);
}

/* compile(program, request), where the request is ms_request as a table. */
static int l_compile(lua_State *L) {
    ms_program *program = ms_lua_check_program(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    luaL_checkstack(L, 3 * LUA_MINSTACK, "compiling a program");
    ms_layout layout = {0};
    ms_request request = {.fetch_own_rows = ms_lua_get_boolean(L, 2, "fetch_own_rows"),
                          .scale_loss = ms_lua_get_boolean(L, 2, "scale_loss")};
    request.feeds = request_list(L, "feeds", &request.n_feeds);
    request.fetches = request_list(L, "fetches", &request.n_fetches);
    request.trainable = request_list(L, "trainable", &request.n_trainable);
    read_fetch_blocks(L, &request.fetch_blocks);
    request.loss = request_variable(L, "loss");
    request.scored = request_variable(L, "scored");
    lua_getfield(L, 2, "held");
    request.held = read_booleans(L, lua_gettop(L), request.n_trainable);
    request.recompute =
        (ms_recompute)ms_lua_get_choice(L, 2, "recompute", (const char *const[]){"none", "selective", "full", NULL});
    request.recompute_layers = (int)ms_lua_get_integer(L, 2, "recompute_layers", 1);
    request.logit_bytes = ms_lua_get_integer(L, 2, "logit_bytes", 0);
    request.gather_again = ms_lua_get_boolean(L, 2, "gather_again");
    if (lua_getfield(L, 2, "reduce_dtype") != LUA_TNIL)
        request.reduce_dtype = ms_lua_check_dtype(L, -1, "reduce_dtype");
    ms_fp8_request fp8;
    request.fp8 = read_fp8(L, &fp8);
    ms_pipeline pipeline;
    if (lua_getfield(L, 2, "pipeline") == LUA_TTABLE) {
        ms_lua_read_pipeline(L, lua_gettop(L), &pipeline);
        layout.pipeline = &pipeline;
    }
    if (lua_getfield(L, 2, "layout") == LUA_TTABLE) {
        read_layout(L, lua_gettop(L), &layout);
        request.layout = &layout;
    }
    ms_error err;
    if (lua_getfield(L, 2, "shared") != LUA_TNIL) {
        ms_lowered *begun = luaL_checkudata(L, -1, SHARED);
        if (!begun->program)
            ms_lua_try(L, ms_begin_lowering(program, &request, begun, &err), &err);
        request.begun = begun;
    }
    job_handle *handle = ms_lua_new(L, JOB, sizeof *handle);
    *handle = (job_handle){.n_feeds = request.n_feeds, .n_fetches = request.n_fetches, .trains = request.loss != NULL};
    ms_lua_try(L, ms_job_new(ms_lua_context(L), program, &request, &handle->job, &err), &err);
    ms_lua_count_bytes(L, (size_t)ms_job_lowered(handle->job)->program->n_ops * BYTES_PER_LAUNCH);
    return 1;
}

/* new_shared_passes(): for the field `shared` of requests that differ only in their pipeline's rank. Close it after
 * their jobs. */
static int l_new_shared(lua_State *L) {
    ms_lua_new(L, SHARED, sizeof(ms_lowered));
    return 1;
}

static int l_close_shared(lua_State *L) {
    ms_lowered *begun = luaL_checkudata(L, 1, SHARED);
    ms_program_free(begun->program);
    *begun = (ms_lowered){0};
    return 0;
}

static size_t arena_bytes(const ms_arena *arena) {
    return arena->memory ? ms_desc_bytes(&arena->memory->desc) : 0;
}

/* From the hyper's fields rule, rule_scope and rule_feeds, if it has them. Leaves scratch memory on the stack. */
static void read_rule(lua_State *L, int hyper, ms_run *run, ms_run *rule_run) {
    if (lua_getfield(L, hyper, "rule") == LUA_TNIL)
        return;
    run->rule = ms_lua_check_job(L, -1);
    lua_getfield(L, hyper, "rule_scope");
    *rule_run = (ms_run){.scope = ms_lua_check_scope(L, -1), .arena = run->arena, .step = run->step};
    lua_getfield(L, hyper, "rule_feeds");
    int n_feeds;
    rule_run->feeds = ms_lua_check_feeds(L, lua_gettop(L), &n_feeds);
    run->rule_run = rule_run;
}

enum { MEANWHILE = 9 }; /* among l_run's arguments */

/* An error cannot be raised in the middle of a run, so the function must keep its own. */
static void call_meanwhile(void *user) {
    lua_State *L = user;
    lua_pushvalue(L, MEANWHILE);
    if (lua_pcall(L, 0, 0, 0) != LUA_OK)
        lua_pop(L, 1);
}

/* job:run(scope, arena, feeds, own_rows, step, optimizer, hyper, meanwhile): the fetched tensors, and a training step's
 * result. */
static int l_run(lua_State *L) {
    lua_settop(L, MEANWHILE);
    const job_handle *handle = check_job(L, 1);
    ms_text origin = ms_lua_origin(L);
    ms_hyper hyper;
    ms_run rule_run;
    ms_update_result result = {0};
    ms_run run = {.scope = ms_lua_check_scope(L, 2),
                  .arena = luaL_checkudata(L, 3, ARENA),
                  .step = (uint64_t)luaL_checkinteger(L, 6),
                  .origin = origin.text};
    int n_feeds;
    run.feeds = ms_lua_check_feeds(L, 4, &n_feeds);
    luaL_argcheck(L, n_feeds == handle->n_feeds, 4, "not one for each feed");
    run.own_rows = read_booleans(L, 5, n_feeds);
    if (handle->trains) {
        run.optimizer = ms_lua_check_optimizer(L, 7);
        ms_lua_read_hyper(L, 8, &hyper);
        read_rule(L, 8, &run, &rule_run);
        run.hyper = &hyper;
        run.result = &result;
    }
    size_t n_events = 0;
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &profiler_key) == LUA_TFUNCTION) {
        run.events = ms_lua_scratch(L, ms_job_most_events(handle->job), sizeof *run.events);
        run.n_events = &n_events;
    }
    run.fetched = ms_lua_new_tensors(L, handle->n_fetches);
    if (lua_isfunction(L, MEANWHILE) && !run.events && lua_checkstack(L, 1)) {
        run.meanwhile = call_meanwhile;
        run.user = L;
    }
    size_t held = arena_bytes(run.arena);
    ms_error err;
    ms_lua_try(L, ms_job_run(handle->job, &run, &err), &err);
    ms_lua_fill_tensors(L, run.fetched, handle->n_fetches);
    if (arena_bytes(run.arena) > held)
        ms_lua_count_bytes(L, arena_bytes(run.arena) - held);
    if (run.events) {
        lua_rawgetp(L, LUA_REGISTRYINDEX, &profiler_key);
        lua_pushvalue(L, 1);
        lua_pushlstring(L, (const char *)run.events, n_events * sizeof *run.events);
        lua_call(L, 2, 0);
    }
    if (!handle->trains)
        return 1;
    ms_lua_push_update_result(L, &result);
    return 2;
}

/* set_profiler(f): after each run, f gets the job and its ms_profile_events as a string. nil ends that. */
static int l_set_profiler(lua_State *L) {
    lua_settop(L, 1);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &profiler_key);
    return 0;
}

/* job:reserve(arena) */
static int l_reserve(lua_State *L) {
    ms_arena *arena = luaL_checkudata(L, 2, ARENA);
    size_t held = arena_bytes(arena);
    ms_error err;
    ms_lua_try(L, ms_job_reserve(check_job(L, 1)->job, arena, 0, &err), &err);
    if (arena_bytes(arena) > held)
        ms_lua_count_bytes(L, arena_bytes(arena) - held);
    return 0;
}

static int l_new_arena(lua_State *L) {
    ms_lua_new(L, ARENA, sizeof(ms_arena));
    return 1;
}

static int l_close_arena(lua_State *L) {
    ms_arena *arena = luaL_checkudata(L, 1, ARENA);
    ms_arena_free(arena);
    return 0;
}

void ms_lua_open_job(lua_State *L) {
    static const luaL_Reg job[] = {{"run", l_run},
                                   {"reserve", l_reserve},
                                   {"summary", ms_lua_job_summary},
                                   {"program", ms_lua_job_program},
                                   {"costs", ms_lua_job_costs},
                                   {"close", l_close_job},
                                   {NULL, NULL}};
    static const luaL_Reg arena[] = {{"close", l_close_arena}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"compile", l_compile},
                                         {"new_arena", l_new_arena},
                                         {"new_shared_passes", l_new_shared},
                                         {"set_profiler", l_set_profiler},
                                         {NULL, NULL}};
    ms_lua_define(L, JOB, job, l_close_job);
    ms_lua_define(L, ARENA, arena, l_close_arena);
    ms_lua_define(L, SHARED, NULL, l_close_shared);
    luaL_setfuncs(L, functions, 0);
}
