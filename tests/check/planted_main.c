/* Checks a script as `moonshard check` does, with one op's placement rule made wrong: it claims that any axis can be
 * split, which is false for a softmax. Usage: check_planted OP SCRIPT */
#include "bindings/embed/interp.h"
#include "bindings/embed/moonshard_mpi.h"
#include "ops/common.h"
#include "ops/registry.h"

#include <stdio.h>
#include <stdlib.h>

static void split_anywhere(ms_rule *r) {
    for (int d = 0; d < r->op->in[0]->desc.ndim; d++) {
        r->out[0][d] = (int8_t)(d + 1);
        for (int i = 0; i < r->op->n_in; i++)
            r->in[i][d] = (int8_t)(d + 1);
    }
}

static void write_text(void *user, bool is_notice, const char *text, size_t length) {
    (void)user;
    fwrite(text, 1, length, is_notice ? stderr : stdout);
}

static void end(void *user, int code, const char *line) {
    (void)line;
    ms_close(*(ms_interp **)user);
    fflush(NULL);
    MPI_Finalize();
    exit(code);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    ms_interp *interp = NULL;
    const ms_options options = {.size = sizeof options, .user = (void *)&interp, .write = write_text, .exit = end};
    const ms_op_def *right;
    ms_error err = {.message = "usage: check_planted OP SCRIPT"};
    if (argc == 3 && ms_find_op(&ms_builtin_ops, argv[1], &right, &err) == MS_OK &&
        ms_open_mpi(MPI_COMM_WORLD, &options, &interp, &err) == MS_OK) {
        ms_op_def wrong = *right;
        wrong.place = split_anywhere;
        const ms_op_def *const defs[] = {&wrong};
        const ms_registry registry = {defs, 1, &ms_builtin_ops};
        interp->ctx->ops = &registry;
        if (ms_run_string(interp, "require('moonshard.compare').start(3)", &err) == MS_OK &&
            ms_run_script(interp, argv[2], 0, NULL, &err) == MS_OK)
            ms_run_string(interp, "require('moonshard.compare').finish()", &err);
    }
    fprintf(stderr, "%s\n", err.message);
    MPI_Abort(MPI_COMM_WORLD, 2);
}
