/* The smallest host.
 *     cc hello.c $(pkg-config --cflags --libs moonshard) -o hello && ./hello */
#include <moonshard.h>
#include <stdio.h>

static int report(const char *message) {
    fprintf(stderr, "%s\n", message);
    return 1;
}

int main(void) {
    ms_interp *interp;
    ms_error err;
    if (ms_open(NULL, &interp, &err) != MS_OK)
        return report(err.message);
    ms_status status =
        ms_run_string(interp, "ms = require 'moonshard' print(ms.tensor { 1, 2, 3 }:sum():item())", &err);
    ms_close(interp);
    return status == MS_OK ? 0 : report(err.message);
}
