#include "tests/embed/support.h"

Test(call, carries_every_kind_of_value_both_ways) {
    host h;
    open_host(&h);
    RUN(h, "function echo(...) return ... end");
    ms_tensor *tensor;
    OK(ms_copy_in(h.interp, &(ms_array){.data = &(float){4}}, &tensor, &err));
    ms_any got[8], sent[] = {{0},
                             ms_any_boolean(true),
                             ms_any_integer(INT64_MAX),
                             ms_any_number(0.1),
                             {.kind = MS_TEXT, .text = "a\0b", .length = 3},
                             ms_any_tensor(tensor),
                             ms_any_integer(3)};
    got[7] = ms_any_integer(1);
    OK(ms_call(h.interp, "echo", sent, 7, got, 8, &err));
    for (int i = 0; i < 7; i++)
        cr_assert_eq(got[i].kind, sent[i].kind);
    cr_assert(got[1].boolean && got[2].integer == INT64_MAX && got[3].number == 0.1 && got[5].tensor == tensor);
    cr_assert(got[4].length == 3 && memcmp(got[4].text, "a\0b", 4) == 0);
    cr_assert(got[6].number == 3 && got[7].kind == MS_NIL);
    ms_release(tensor);
    ms_close(h.interp);
}

Test(call, results_last_through_a_collection_and_into_the_next_call) {
    host h;
    open_host(&h);
    RUN(h, "function make() return ('ab'):rep(40), ms.full({ 2 }, 3) end\n"
           "function use(text, x) collectgarbage() return #text + x:sum():item() end");
    ms_any values[2];
    OK(ms_call(h.interp, "make", NULL, 0, values, 2, &err));
    RUN(h, "collectgarbage()");
    OK(ms_call(h.interp, "use", values, 2, values, 1, &err));
    cr_assert_eq(values[0].number, 86);
    ms_close(h.interp);
}

Test(call, reaches_fields_and_methods_and_names_what_is_wrong) {
    host h;
    open_host(&h);
    RUN(h, "a = { b = { n = 5, get = function(self, k) return self.n * k, {} end } } x = ms.tensor(7)");
    ms_any two = ms_any_integer(2), results[2] = {{0}};
    FAILS(ms_call(h.interp, "a.b:get", &two, 1, results, 2, &err), MS_EINVAL, "a.b:get: result 2 is a table");
    cr_assert_eq(results[0].kind, MS_NIL);
    OK(ms_call(h.interp, "a.b:get", &two, 1, results, 1, &err));
    cr_assert_eq(results[0].integer, 10);
    OK(ms_call(h.interp, "x:item", NULL, 0, results, 1, &err));
    cr_assert_eq(results[0].number, 7);
    FAILS(ms_call(h.interp, "a.c.d", NULL, 0, NULL, 0, &err), MS_EINVAL, "a.c.d: 'c' is nil, not a table");
    FAILS(ms_call(h.interp, "a.b.n", NULL, 0, NULL, 0, &err), MS_EINVAL, "'a.b.n' is 5, not a function");
    FAILS(ms_call(h.interp, "a.b.get", NULL, 0, NULL, 0, &err), MS_ELUA, "string:1: attempt to index");
    FAILS(ms_call(h.interp, "print", &(ms_any){.kind = 99}, 1, NULL, 0, &err), MS_EINVAL, "kind 99");
    FAILS(ms_call(h.interp, "print", &(ms_any){.kind = MS_TENSOR}, 1, NULL, 0, &err), MS_EINVAL, "NULL");
    FAILS(ms_call(h.interp, "print", NULL, -1, NULL, 0, &err), MS_EINVAL, "not -1");
    ms_close(h.interp);
}

/* Gives the reverse of a vector, a label, and what Lua's `inner` makes of the label. */
static ms_status reverse(ms_interp *interp, void *user, const ms_any *args, int n_args, ms_error *error) {
    ++*(int *)user;
    if (n_args != 1 || args[0].kind != MS_TENSOR)
        return MS_FAIL(error, MS_EDTYPE, "it takes a tensor");
    ms_array x;
    ms_tensor *reversed = NULL;
    OK(ms_view(args[0].tensor, &x, &err));
    x.data = (float *)x.data + x.shape[0] - 1;
    x.strides = &(int64_t){-1};
    OK(ms_copy_in(interp, &x, &reversed, &err));
    OK(ms_return(interp, ms_any_tensor(reversed), &err));
    ms_release(reversed);
    char label[16];
    snprintf(label, sizeof label, "call %d", *(int *)user);
    ms_any value = ms_any_text(label);
    OK(ms_return(interp, value, &err));
    ms_status status = ms_call(interp, "inner", &value, 1, &value, 1, error);
    return status == MS_OK ? ms_return(interp, value, error) : status;
}

Test(call, a_c_function_returns_values_calls_back_and_fails_at_the_scripts_line) {
    host h;
    int calls = 0;
    open_host(&h);
    OK(ms_register(h.interp, "solver.tools.reverse", reverse, &calls, &err));
    RUN(h, "inner = string.upper function show() local x, a, b = solver.tools.reverse(ms.tensor { 1, 2, 3 })\n"
           "ms.print(x:totable(), a, b) end show() coroutine.wrap(show)()");
    cr_assert_str_eq(h.output, "{3.0, 2.0, 1.0}\tcall 1\tCALL 1\n{3.0, 2.0, 1.0}\tcall 2\tCALL 2\n");
    RUN_FAILS(h, "\nsolver.tools.reverse(1)", MS_EDTYPE, "string:2: solver.tools.reverse: it takes a tensor");
    RUN_FAILS(h, "solver.tools.reverse({})", MS_EINVAL, "argument 1 is a table");
    RUN_FAILS(h, "inner = error show()", MS_ELUA, "call 4");
    RUN_FAILS(h, "inner = show show()", MS_ELUA, "");
    FAILS(ms_return(h.interp, ms_any_integer(1), &err), MS_EINVAL, "while Lua is calling");
    FAILS(ms_register(h.interp, "a:b", reverse, NULL, &err), MS_EINVAL, "not 'a:b'");
    ms_close(h.interp);
}

/* The host's cost is (y - 6)^2 / 2 for y = 2 w, so each step at a rate of 1/8 halves what is left of w = 3. */
Test(call, trains_from_the_gradient_that_the_host_works_out) {
    host h;
    open_host(&h);
    RUN(h, "local trainer = ms.Trainer { optimizer = ms.optim.sgd { lr = 0.125 }, model = function(batch)\n"
           "  return nil, { y = ms.param('w', {}, { init = 0 }) * batch.x } end }\n"
           "local batch = { x = ms.tensor { 2 } }\n"
           "function predict() return trainer:predict(batch).y:item() end\n"
           "function learn(dy) trainer:step(batch, { gradients = { y = dy } }) end");
    float adjoint = 0;
    ms_tensor *lent;
    OK(ms_lend(h.interp, &(ms_array){.data = &adjoint, .type = MS_FLOAT32, .ndim = 1, .shape = {1}}, &lent, &err));
    for (int step = 0; step < 4; step++) {
        ms_any y;
        OK(ms_call(h.interp, "predict", NULL, 0, &y, 1, &err));
        cr_assert_eq(y.number, 6 - 6.0 / (1 << step));
        adjoint = (float)y.number - 6;
        OK(ms_call(h.interp, "learn", (ms_any[]){ms_any_tensor(lent)}, 1, NULL, 0, &err));
    }
    ms_take_back(lent);
    ms_close(h.interp);
}

Test(call, packs_arguments_into_a_table_and_gives_a_tables_fields) {
    host h;
    open_host(&h);
    RUN(h, "calls = 0 function f(t, k) calls = calls + 1 return { sum = t.a + t.b * k, name = 'f', all = t } end");
    ms_any args[] = {ms_any_integer(1), ms_any_integer(2), ms_any_integer(10)}, got[2];
    OK(ms_call(h.interp, "f{a,b}->name,sum", args, 3, got, 2, &err));
    cr_assert(strcmp(got[0].text, "f") == 0 && got[1].integer == 21);
    OK(ms_call(h.interp, "f { b , a } -> sum ", args, 3, got, 1, &err));
    cr_assert_eq(got[0].integer, 12);
    FAILS(ms_call(h.interp, "f{a, b} -> sun", args, 3, got, 1, &err), MS_EINVAL, "no field 'sun'; did you mean 'sum'");
    FAILS(ms_call(h.interp, "f{a, b}", args, 3, got, 1, &err), MS_EINVAL, "as in \"f{a, b} -> loss\"");
    FAILS(ms_call(h.interp, "f{a, b} -> all", args, 3, got, 1, &err), MS_EINVAL, "-> all: result 1 is a table");
    FAILS(ms_call(h.interp, "math.abs -> x", args, 1, got, 1, &err), MS_EINVAL, "its result is 1, not a table");

    RUN(h, "calls = 0");
    FAILS(ms_call(h.interp, "f{a, b}", args, 1, NULL, 0, &err), MS_EINVAL, "names 2 arguments, but has 1");
    FAILS(ms_call(h.interp, "f{a, b} -> sum", args, 3, got, 2, &err), MS_EINVAL, "names 1 fields, but has room for 2");
    const char *malformed[] = {"f{a", "f{}", "f{a,}", "f{a b}", "f{a}x", "f ->", "f -> a b", "f -> a{b}", "f{a->b}"};
    for (size_t i = 0; i < sizeof malformed / sizeof *malformed; i++)
        FAILS(ms_call(h.interp, malformed[i], args, 3, got, 1, &err), MS_EINVAL, "a call must look like");
    RUN(h, "assert(calls == 0)");
    ms_close(h.interp);
}

Test(call, steps_a_trainer_with_no_lua_wrapper) {
    host h;
    open_host(&h);
    RUN(h, LINE_FITTING);
    ms_any args[2], loss;
    for (int i = 0; i < 2; i++) {
        args[i].kind = MS_TENSOR;
        OK(ms_copy_in(h.interp, &(ms_array){.data = &(float){3}, .ndim = 2, .shape = {1, 1}}, &args[i].tensor, &err));
    }
    OK(ms_call(h.interp, "trainer:step{x, y} -> loss", args, 2, &loss, 1, &err));
    cr_assert_eq(loss.number, 9);
    ms_release(args[0].tensor);
    ms_release(args[1].tensor);
    ms_close(h.interp);
}
