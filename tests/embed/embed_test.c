#include "tests/embed/support.h"

#include <lualib.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

Test(embed, opens_runs_and_closes_with_default_options) {
    ms_interp *interp;
    cr_assert_eq(ms_open(NULL, &interp, &err), MS_OK);
    cr_assert_eq(ms_run_string(interp, "ms = require 'moonshard'", &err), MS_OK, "%s", err.message);
    cr_assert(ms_rank(interp) == 0 && ms_world_size(interp) == 1);
    ms_close(interp);
    ms_close(NULL);
}

Test(embed, sends_output_and_notices_to_the_callback) {
    host h;
    open_host(&h);
    cr_assert_eq(ms_run_string(h.interp, "ms.print((ms.ones({ 3 }) * 2):sum():item()) ms.notice('mind')", &err), MS_OK);
    RUN(h, "print('a', nil, 2) warn('unseen') warn('@on') warn('the ', 'gap')");
    cr_assert_str_eq(h.output, "6.0\na\tnil\t2\n");
    cr_assert_str_eq(h.notices, "mind\nthe gap\n");
    ms_close(h.interp);
}

Test(embed, returns_errors_with_their_status_and_goes_on) {
    host h;
    open_host(&h);
    cr_assert_eq(ms_run_string(h.interp, "kept = 1\nerror('no good')", &err), MS_ELUA);
    cr_assert_str_eq(err.message, "string:2: no good");
    cr_assert_eq(ms_run_string(h.interp, "x = ms.ones({ 3 }) + ms.ones({ 2 })", &err), MS_ESHAPE);
    cr_assert_eq(ms_run_string(h.interp, "ms.init { tp = 2 }", &err), MS_ELAYOUT);
    cr_assert_eq(ms_run_string(h.interp, "os.exit(3)", &err), MS_ELUA);
    cr_assert_not_null(strstr(err.message, "string:1: os.exit(3) cannot end"));
    cr_assert_eq(ms_run_string(h.interp, "local function f() return f() + 1 end f()", &err), MS_ELUA);
    cr_assert_not_null(strstr(err.message, "stack overflow"));
    cr_assert_eq(ms_run_script(h.interp, "no/such/script.lua", 0, NULL, &err), MS_EIO);
    cr_assert_eq(ms_run_string(h.interp, "assert(kept == 1)", &err), MS_OK);
    ms_close(h.interp);
}

Test(embed, an_interrupt_stops_only_the_call_in_progress) {
    host h;
    open_host(&h);
    cr_assert_eq(ms_run_string(h.interp, "ms.print('interrupt me')\nwhile true do end", &err), MS_EINTERRUPT);
    cr_assert_str_eq(err.message, "string:2: interrupted");
    ms_interrupt(h.interp);
    cr_assert_eq(ms_run_string(h.interp, "for _ = 1, 100 do end", &err), MS_OK);
    ms_close(h.interp);
}

Test(embed, takes_options_of_older_and_newer_headers) {
    struct {
        ms_options known;
        int newer;
    } options = {{.size = sizeof options}, 1};
    ms_interp *interp = NULL;
    cr_assert_eq(ms_open(&options.known, &interp, &err), MS_EINVAL);
    cr_assert_eq(ms_open(&(ms_options){.threads = 1}, &interp, &err), MS_EINVAL);
    cr_assert_eq(ms_open(&(ms_options){.size = sizeof(ms_options), .threads = -1}, &interp, &err), MS_EINVAL);
    cr_assert_eq(ms_open(&(ms_options){.size = sizeof(ms_options), .deadline = -1}, &interp, &err), MS_EINVAL);
    cr_assert_null(interp);

    ms_options older = {.size = offsetof(ms_options, deadline), .deadline = -1};
    cr_assert_eq(ms_open(&older, &interp, &err), MS_OK);
    ms_close(interp);
    memset(&options, 0, sizeof options);
    options.known.size = sizeof options;
    cr_assert_eq(ms_open(&options.known, &interp, &err), MS_OK);
    ms_close(interp);
}

Test(embed, the_next_step_works_after_each_kind_of_failure) {
    host h;
    open_host(&h);
    RUN(h, LINE_FITTING);
    RUN(h, "x = ms.tensor { 1, 2 } local loss = math.huge\n"
           "function good() local now = step(x, 2 * x) assert(now < loss) loss = now end good()");
    RUN_FAILS(h, "step(ms.ones { 2, 3 }, ms.ones { 2, 4 })", MS_EINVAL, "[2, 4]");
    RUN(h, "good()");
    RUN_FAILS(h, "ms.zeros { 1 << 50 }", MS_ENOMEM, "asked for 4.0 PiB");
    RUN(h, "good()");
    RUN_FAILS(h, "ms.Trainer { model = function() return ms.param('w', { 1 << 45 }):sum() end }:evaluate {}", MS_ENOMEM,
              "TiB");
    RUN(h, "good()");
    RUN_FAILS(h, "os.exit(0)", MS_ELUA, "cannot end");
    RUN(h, "good() assert(trainer.steps == 5)");
    ms_close(h.interp);
}

typedef struct watcher {
    ms_interp *interp;
    atomic_bool begun;
} watcher;

static ms_status begin(ms_interp *interp, void *user, const ms_any *args, int n_args, ms_error *error) {
    (void)interp, (void)args, (void)n_args, (void)error;
    ((watcher *)user)->begun = true;
    return MS_OK;
}

static void *interrupt_when_begun(void *user) {
    watcher *w = user;
    while (!w->begun)
        sched_yield();
    ms_interrupt(w->interp);
    return NULL;
}

static void interrupt_from_a_thread(host *h, const char *code) {
    watcher w = {.interp = h->interp};
    pthread_t thread;
    OK(ms_register(h->interp, "begin", begin, &w, &err));
    cr_assert_eq(pthread_create(&thread, NULL, interrupt_when_begun, &w), 0);
    RUN_FAILS(*h, code, MS_EINTERRUPT, "interrupted");
    pthread_join(thread, NULL);
}

Test(embed, another_thread_interrupts_a_loop_a_coroutine_and_training) {
    host h;
    open_host(&h);
    RUN(h, LINE_FITTING);
    interrupt_from_a_thread(&h, "begin() while true do end");
    interrupt_from_a_thread(&h, "coroutine.wrap(function() begin() while true do end end)()");
    interrupt_from_a_thread(&h, "x = ms.tensor { 1, 2 } while true do step(x, 2 * x) begin() end");
    RUN(h, "for _ = 1, 40 do step(x, 2 * x) end assert(math.abs(trainer:param('w'):item() - 2) < 1e-4)");
    ms_close(h.interp);
}

Test(embed, a_restricted_script_cannot_catch_an_interrupt) {
    host h;
    open_with(&h, (ms_options){.restricted = true});
    interrupt_from_a_thread(&h, "while true do pcall(function() begin() while true do end end) end");
    interrupt_from_a_thread(
        &h, "while true do coroutine.resume(coroutine.create(function() begin() while true do end end)) end");
    RUN(h, "for _ = 1, 100 do end");
    ms_close(h.interp);
}

static void *train(void *user) {
    static const char code[] =
        "ms.init { seed = seed } local x = ms.randn { 64, 48 }\n"
        "local trainer = ms.Trainer { optimizer = ms.optim.adamw { lr = 0.01 }, model = function(batch)\n"
        "  return ms.mse_loss(ms.nn.mlp('mlp', ms.dropout(batch.x, 0.1), 96), batch.x) end }\n"
        "for i = 1, 40 do local loss = trainer:step({ x = x }).loss if i % 10 == 0 then print(('%a'):format(loss)) end "
        "end";
    host *h = user;
    ms_error own;
    if (ms_run_string(h->interp, code, &own) != MS_OK)
        snprintf(h->notices, sizeof h->notices, "%.200s", own.message);
    ms_close(h->interp);
    return NULL;
}

Test(embed, two_interpreters_train_at_once_as_each_does_alone) {
    host together[2], alone[2];
    pthread_t threads[2];
    for (int i = 0; i < 4; i++) {
        host *h = i < 2 ? &together[i] : &alone[i - 2];
        open_with(h, (ms_options){.threads = 1 + i % 2});
        RUN(*h, i % 2 ? "assert(not seed) seed = 2" : "assert(not seed) seed = 1");
    }
    for (int i = 0; i < 2; i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, train, &together[i]), 0);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < 2; i++) {
        train(&alone[i]);
        cr_assert_str_eq(together[i].notices, "");
        cr_assert_str_eq(together[i].output, alone[i].output);
    }
    cr_assert_str_neq(alone[0].output, alone[1].output);
}

Test(embed, a_memory_cap_refuses_tensors_and_lua_values_but_not_garbage) {
    host h;
    open_with(&h, (ms_options){.memory = 16 << 20});
    RUN_FAILS(h, "ms.zeros { 4 << 20 }", MS_ENOMEM, "of the 16.0 MiB that the host allows");
    RUN_FAILS(h, "local all = {} for i = 1, 20 do all[i] = ms.zeros { 1 << 18 } end", MS_ENOMEM, "the host allows");
    RUN_FAILS(h, "local all = {} for i = 1, 20 do all[i] = ('x'):rep(1 << 20) end", MS_ENOMEM, "not enough memory");
    RUN(h, "for _ = 1, 10 do ms.zeros { 3 << 20 } end");
    RUN(h, "function fit(size) local trainer <close> = ms.Trainer { optimizer = ms.optim.adamw {}, model = function()\n"
           "  return ms.param('w', { size }, { init = 1 }):sum() end } trainer:step {} end");
    RUN_FAILS(h, "fit(1 << 20)", MS_ENOMEM, "the host allows"); /* 4 MiB, and three times that in the optimizer */
    RUN(h, "fit(1 << 18)");
    ms_close(h.interp);
}

Test(embed, a_script_that_fills_the_cap_leaves_room_to_free_it) {
    host h;
    open_with(&h, (ms_options){.memory = 2 << 20});
    for (int round = 0; round < 3; round++) {
        RUN_FAILS(h, "while true do chain = { chain } end", MS_ENOMEM, "not enough memory");
        RUN(h, "chain = nil");
    }
    RUN(h, "assert(ms.ones({ 1 << 18 }):sum():item() == 1 << 18)");
    ms_close(h.interp);
}

Test(embed, a_script_may_use_the_names_of_luas_own_globals) {
    host h;
    open_host(&h);
    RUN(h, "function error(a, b) return a - b end pairs, type, table, require, debug = 1, 2, 3, 4, 5");
    RUN(h, LINE_FITTING);
    RUN(h, "assert(step(ms.tensor { 1, 2 }, ms.tensor { 1, 2 }) == 2.5 and ms.json.encode { 1 } == '[1]')");
    RUN_FAILS(h, "ms.ones 'x'", MS_EINVAL, "string:1: ones");
    ms_close(h.interp);
}

Test(embed, any_memory_cap_gives_a_result_or_an_error) {
    int opened = 0, ran = 0, tried = 0;
    for (size_t cap = 1; cap < 3 << 20; cap += cap / 8 + 997, tried++) {
        ms_interp *interp = NULL;
        ms_status status =
            ms_open(&(ms_options){.size = sizeof(ms_options), .threads = 1, .memory = cap}, &interp, &err);
        opened += status == MS_OK;
        const char *const steps[] = {"ms = require 'moonshard'", LINE_FITTING, "step(ms.ones { 2 }, ms.ones { 2 })"};
        for (int i = 0; i < 3 && status == MS_OK; i++)
            status = ms_run_string(interp, steps[i], &err);
        cr_assert(status == MS_OK || status == MS_ENOMEM, "with %zu bytes: %s", cap, err.message);
        ran += status == MS_OK;
        ms_close(interp);
    }
    cr_assert(0 < ran && ran < opened && opened < tried);
}

static lua_State *own_state(void) {
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    return L;
}

#define DO(L, code) cr_assert(luaL_dostring(L, code) == LUA_OK, "%s", lua_tostring(L, -1))

Test(embed, a_hosts_own_state_requires_it_and_closes_it) {
    lua_State *L = own_state();
    DO(L, "late = setmetatable({}, { __gc = function() ms.ones { 2 } end })");
    luaL_requiref(L, "moonshard", luaopen_moonshard, false);
    lua_setglobal(L, "ms");
    DO(L, LINE_FITTING);
    DO(L, "assert(require 'moonshard' == ms) return step(ms.tensor { 1, 2 }, ms.tensor { 3, 1 })");
    cr_assert_eq(lua_tonumber(L, -1), 5);
    ms_interp *interp;
    FAILS(ms_open(&(ms_options){.size = sizeof(ms_options), .lua = L}, &interp, &err), MS_EINVAL, "already");
    lua_close(L);
}

Test(embed, an_interpreter_opens_on_a_hosts_own_state) {
    lua_State *L = own_state();
    DO(L, "mine = { print, os.exit }");
    lua_pushinteger(L, 7);
    host h;
    FAILS(ms_open(&(ms_options){.size = sizeof(ms_options), .lua = L, .restricted = true}, &h.interp, &err), MS_EINVAL,
          "`lua`");
    open_with(&h, (ms_options){.lua = L});
    cr_assert_eq(ms_lua_state(h.interp), L);
    RUN(h, "assert(mine[1] == print and mine[2] == os.exit) ms.print(1)");
    RUN_FAILS(h, "ms.ones { -1 }", MS_EINVAL, "string:1:");
    cr_assert(lua_gettop(L) == 1 && lua_tointeger(L, 1) == 7);
    ms_close(h.interp);
    DO(L, "ms.print(2)");
    cr_assert_str_eq(h.output, "1\n2\n");
    lua_close(L);
}
