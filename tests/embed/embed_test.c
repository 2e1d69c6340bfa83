#include <criterion/criterion.h>
#include <moonshard.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>

typedef struct host {
    ms_interp *interp;
    char output[64], notices[64];
} host;

static ms_error err;

static void capture(void *user, bool is_notice, const char *text, size_t length) {
    host *h = user;
    strncat(is_notice ? h->notices : h->output, text, length);
    if (strstr(h->output, "stop"))
        ms_interrupt(h->interp);
}

static void open_host(host *h) {
    *h = (host){0};
    ms_options options = {.size = sizeof options, .threads = 1, .user = h, .write = capture};
    cr_assert_eq(ms_open(&options, &h->interp, &err), MS_OK, "%s", err.message);
    cr_assert_eq(ms_run_string(h->interp, "ms = require 'moonshard'", &err), MS_OK, "%s", err.message);
}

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
    cr_assert_str_eq(h.output, "6.0\n");
    cr_assert_str_eq(h.notices, "mind\n");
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
    cr_assert_eq(ms_run_string(h.interp, "ms.print('stop')\nwhile true do end", &err), MS_EINTERRUPT);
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

static void *multiply(void *user) {
    host *h = user;
    ms_error own;
    const char *code = "for _ = 1, 200 do y = ms.matmul(ms.full({ 40, 40 }, k), ms.ones({ 40, 40 })):mean() end\n"
                       "ms.print(math.floor(y:item() + 0.5))";
    return ms_run_string(h->interp, code, &own) == MS_OK ? h : NULL;
}

Test(embed, two_interpreters_run_at_once_and_share_nothing) {
    host a, b;
    open_host(&a);
    open_host(&b);
    cr_assert_eq(ms_run_string(a.interp, "k = 1", &err), MS_OK);
    cr_assert_eq(ms_run_string(b.interp, "assert(k == nil) k = 2", &err), MS_OK);
    pthread_t thread;
    cr_assert_eq(pthread_create(&thread, NULL, multiply, &a), 0);
    multiply(&b);
    pthread_join(thread, NULL);
    cr_assert_str_eq(a.output, "40\n");
    cr_assert_str_eq(b.output, "80\n");
    ms_close(a.interp);
    ms_close(b.interp);
}

Test(embed, leaves_signal_handlers_alone) {
    struct sigaction before[SIGSYS], after;
    for (int number = 1; number < SIGSYS; number++)
        sigaction(number, NULL, &before[number]);
    host h;
    open_host(&h);
    for (int number = 1; number < SIGSYS; number++) {
        sigaction(number, NULL, &after);
        cr_assert(after.sa_handler == before[number].sa_handler, "signal %d", number);
    }
    ms_close(h.interp);
}
