/* A host for the tests of the C API. */
#ifndef EMBED_SUPPORT_H
#define EMBED_SUPPORT_H

#include <criterion/criterion.h>
#include <moonshard_lua.h>

typedef struct host {
    ms_interp *interp;
    char output[4096], notices[256]; /* an output with "interrupt me" in it interrupts the script */
} host;

extern ms_error err;

/* On one thread, with the global `ms`. Fills in the rest of `options`. */
void open_with(host *h, ms_options options);

static inline void open_host(host *h) {
    open_with(h, (ms_options){0});
}

#define OK(call) cr_assert_eq(call, MS_OK, "%s", err.message)
#define RUN(h, code) OK(ms_run_string((h).interp, code, &err))

/* The call fails with that status, and its message contains `part`. */
#define FAILS(call, status, part)                                                                                      \
    do {                                                                                                               \
        err.message[0] = '\0';                                                                                         \
        ms_status got_ = (call);                                                                                       \
        cr_assert(got_ == (status) && strstr(err.message, part), "status %d: %s", got_, err.message);                  \
    } while (0)
#define RUN_FAILS(h, code, status, part) FAILS(ms_run_string((h).interp, code, &err), status, part)

/* Defines `trainer`, for y = w x with w starting at 0, and `step(x, y)`, which gives the loss. */
extern const char LINE_FITTING[];

#endif
