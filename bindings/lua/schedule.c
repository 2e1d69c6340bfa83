/* A pipeline's actions, which stay in C because there may be millions. Microbatches count from 1 here. */
#include "bindings/lua/schedule.h"

#include <math.h>

#define SCHEDULE "ms.PipelineActions"

static const char *const kinds[] = {"forward",         "backward",      "backward_input",
                                    "backward_weight", "send_forward",  "recv_forward",
                                    "send_backward",   "recv_backward", NULL};
enum { KINDS = MS_COUNT(kinds) - 1 };

ms_schedule *ms_lua_check_schedule(lua_State *L, int index) {
    ms_schedule *s = luaL_checkudata(L, index, SCHEDULE);
    if (!s->lists)
        ms_lua_error(L, "this schedule has been freed");
    return s;
}

static int l_close(lua_State *L) {
    ms_schedule *s = luaL_checkudata(L, 1, SCHEDULE);
    ms_pool_free(&s->pool);
    *s = (ms_schedule){0};
    return 0;
}

static int check_within(lua_State *L, int index, int first, int last) {
    lua_Integer value = luaL_checkinteger(L, index);
    luaL_argcheck(L, first <= value && value <= last, index, "out of range");
    return (int)value;
}

/* new_schedule(ranks, stages, microbatches) */
static int l_new(lua_State *L) {
    enum { MOST = 1 << 24, ACTIONS_EACH = 6 };
    int ranks = check_within(L, 1, 1, MOST), stages = check_within(L, 2, 1, MOST);
    int microbatches = check_within(L, 3, 1, MOST / stages);
    ms_error err;
    ms_lua_try(L, ms_schedule_init(ms_lua_new(L, SCHEDULE, sizeof(ms_schedule)), ranks, stages, microbatches, &err),
               &err);
    ms_lua_count_bytes(L, (size_t)stages * (size_t)microbatches * ACTIONS_EACH * sizeof(ms_timed_action));
    return 1;
}

/* schedule:add_pass(rank, kind, stage, microbatch) */
static int l_add_pass(lua_State *L) {
    ms_schedule *s = ms_lua_check_schedule(L, 1);
    int rank = check_within(L, 2, 0, s->n_ranks - 1), kind = luaL_checkoption(L, 3, NULL, kinds);
    int stage = check_within(L, 4, 0, s->n_stages - 1), microbatch = check_within(L, 5, 1, s->microbatches) - 1;
    ms_error err;
    ms_lua_try(L, ms_add_pass(s, rank, (ms_action_kind)kind, stage, microbatch, &err), &err);
    return 0;
}

/* schedule:add_transfers(forward_only, in_series) */
static int l_add_transfers(lua_State *L) {
    ms_error err;
    ms_lua_try(L, ms_add_transfers(ms_lua_check_schedule(L, 1), lua_toboolean(L, 2), lua_toboolean(L, 3), &err), &err);
    return 0;
}

static void set_time(lua_State *L, const char *key, double value) {
    if (value == floor(value) && fabs(value) < INT32_MAX) /* as times with unit costs are */
        ms_lua_set_integer(L, key, (int64_t)value);
    else
        ms_lua_set_number(L, key, value);
}

/* An ms.Action. */
static void push_action(lua_State *L, const ms_timed_action *a) {
    lua_createtable(L, 0, 12);
    ms_lua_set_string(L, "kind", kinds[a->action.kind]);
    ms_lua_set_integer(L, "rank", a->rank);
    ms_lua_set_integer(L, "stage", a->action.stage);
    ms_lua_set_integer(L, "microbatch", a->action.microbatch + 1);
    ms_lua_set_integer(L, "frame", a->action.frame);
    ms_lua_set_integer(L, "inbox", a->action.inbox);
    ms_lua_set_integer(L, "outbox", a->action.outbox);
    set_time(L, "start", a->start);
    set_time(L, "finish", a->finish);
}

/* schedule:actions(rank): its list, with the times of the latest play. */
static int l_actions(lua_State *L) {
    const ms_schedule *s = ms_lua_check_schedule(L, 1);
    const ms_action_list *list = &s->lists[check_within(L, 2, 0, s->n_ranks - 1)];
    lua_createtable(L, list->count, 0);
    for (int i = 0; i < list->count; i++) {
        push_action(L, list->at[i]);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

/* Asks the function at index 2 once for each kind of action on each stage, and again for each microbatch after the
 * first `alike`. */
static void set_durations(lua_State *L, const ms_schedule *s, int alike) {
    const ms_timed_action **first = ms_lua_scratch(L, (size_t)s->n_stages * KINDS, sizeof(ms_timed_action *));
    for (int rank = 0; rank < s->n_ranks; rank++)
        for (int i = 0; i < s->lists[rank].count; i++) {
            ms_timed_action *a = s->lists[rank].at[i];
            const ms_timed_action **same = &first[a->action.stage * KINDS + (int)a->action.kind];
            bool is_alike = a->action.microbatch < alike;
            if (is_alike && *same) {
                a->duration = (*same)->duration;
                continue;
            }
            if (is_alike)
                *same = a;
            lua_pushvalue(L, 2);
            push_action(L, a);
            lua_pushinteger(L, is_alike ? alike : 1);
            lua_call(L, 2, 1);
            a->duration = ms_lua_check_number(L, -1, "an action's duration");
            lua_pop(L, 1);
        }
}

/* A list of { action, awaited }, from the lowest rank in the circle that `rank` is in. */
static void push_circle(lua_State *L, const ms_schedule *s, int rank) {
    int lowest = rank;
    for (int other = ms_awaited(s, rank)->rank; other != rank; other = ms_awaited(s, other)->rank)
        lowest = other < lowest ? other : lowest;
    lua_newtable(L);
    rank = lowest;
    do {
        lua_createtable(L, 0, 2);
        push_action(L, s->lists[rank].at[s->lists[rank].next]);
        lua_setfield(L, -2, "action");
        push_action(L, ms_awaited(s, rank));
        lua_setfield(L, -2, "awaited");
        ms_lua_append(L);
        rank = ms_awaited(s, rank)->rank;
    } while (rank != lowest);
}

/* schedule:play(duration, alike, starts): when each rank ends; or nil and the circle of a deadlock. */
static int l_play(lua_State *L) {
    ms_schedule *s = ms_lua_check_schedule(L, 1);
    int alike = check_within(L, 3, 0, s->microbatches);
    lua_settop(L, 4);
    double *starts = ms_lua_scratch(L, (size_t)s->n_ranks, sizeof *starts);
    for (int rank = 0; lua_istable(L, 4) && rank < s->n_ranks; rank++) {
        lua_geti(L, 4, rank + 1);
        starts[rank] = ms_lua_check_number(L, -1, "a rank's start");
        lua_pop(L, 1);
    }
    set_durations(L, s, alike);
    int stuck = ms_play(s, starts, 0);
    if (stuck >= 0) {
        lua_pushnil(L);
        push_circle(L, s, stuck);
        return 2;
    }
    lua_createtable(L, s->n_ranks, 0);
    for (int rank = 0; rank < s->n_ranks; rank++) {
        lua_pushnumber(L, fmax(s->lists[rank].clock, s->lists[rank].sent));
        lua_rawseti(L, -2, rank + 1);
    }
    return 1;
}

void ms_lua_open_schedule(lua_State *L) {
    static const luaL_Reg methods[] = {{"add_pass", l_add_pass},
                                       {"add_transfers", l_add_transfers},
                                       {"actions", l_actions},
                                       {"play", l_play},
                                       {NULL, NULL}};
    static const luaL_Reg functions[] = {{"new_schedule", l_new}, {NULL, NULL}};
    ms_lua_define(L, SCHEDULE, methods, l_close);
    luaL_setfuncs(L, functions, 0);
}
