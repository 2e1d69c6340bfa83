/* Opens and closes interpreters. */
#include "bindings/embed/interp.h"

#include "bindings/lua/module.h"
#include "kernels/cpu/cpu.h"
#include "ops/registry.h"
#include "vm/runtime/lockstep.h"
#include "vm/runtime/network.h"

#include <lauxlib.h>
#include <lualib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024 };

const char *ms_version(void) {
    return MS_VERSION;
}

static void write_text(void *user, ms_channel channel, const char *text, size_t length) {
    const ms_options *options = user;
    if (options->write) {
        options->write(options->user, channel == MS_NOTICE, text, length);
    } else if (channel == MS_OUTPUT) {
        fwrite(text, 1, length, stdout);
        fflush(stdout);
    }
}

static int l_exit(lua_State *L) {
    int code = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : (int)luaL_optinteger(L, 1, 0);
    const ms_options *options = &(*ms_interp_slot(L))->options;
    if (options->exit)
        options->exit(options->user, code, ms_interp_push_line(L));
    return luaL_error(L, "os.exit(%d) cannot end the program that embeds Moonshard; return from the script instead",
                      code);
}

static int install(lua_State *L) {
    luaL_openlibs(L);
    lua_getglobal(L, "os");
    lua_pushcfunction(L, l_exit);
    lua_setfield(L, -2, "exit");
    ms_lua_install(L, lua_touserdata(L, 1));
    return 0;
}

/* A caller built against an older header gives fewer fields, and one built against a newer header more. */
static ms_status copy_options(const ms_options *given, ms_options *out, ms_error *err) {
    if (!given)
        return MS_OK;
    if (given->size < sizeof given->size)
        return ms_fail(err, MS_EINVAL, "options.size is %zu; set it to sizeof(ms_options)", given->size);
    for (size_t i = sizeof *out; i < given->size; i++)
        if (((const char *)given)[i] != 0)
            return ms_fail(err, MS_EINVAL, "an option is set that Moonshard %s does not have", MS_VERSION);
    memcpy(out, given, given->size < sizeof *out ? given->size : sizeof *out);
    if (out->threads < 0 || out->threads > MAX_THREADS)
        return ms_fail(err, MS_EINVAL, "%d threads were asked for; use 1 to %d", out->threads, MAX_THREADS);
    return MS_OK;
}

static ms_status open_host(ms_interp *interp, int cores, const ms_options *options, ms_device **out, ms_error *err) {
    if (!interp)
        return ms_no_memory(err);
    MS_TRY(copy_options(options, &interp->options, err));
    ms_device_options wanted = {.threads = interp->options.threads};
    if (wanted.threads == 0 && !getenv("OMP_NUM_THREADS"))
        wanted.threads = cores;
    return ms_cpu_open(&wanted, out, err);
}

static ms_status start(ms_interp *interp, ms_device *host, ms_network *network, ms_error *err) {
    MS_TRY(ms_context_new(&ms_builtin_ops, host, network, &interp->ctx, err));
    interp->ctx->write = write_text;
    interp->ctx->write_user = &interp->options;
    if (interp->options.deadline != 0)
        MS_TRY(ms_context_set_deadline(interp->ctx, interp->options.deadline, err));
    interp->L = luaL_newstate();
    if (!interp->L)
        return ms_no_memory(err);
    *ms_interp_slot(interp->L) = interp;
    return ms_interp_protect(interp, install, interp->ctx, err);
}

ms_status ms_interp_open(ms_network *network, int cores, const ms_options *options, ms_interp **out, ms_error *err) {
    ms_interp *interp = calloc(1, sizeof *interp);
    ms_device *host;
    ms_status status = open_host(interp, cores, options, &host, err);
    if (status == MS_OK)
        status = start(interp, host, network, err);
    else if (network)
        network->ops->free(network);
    if (status == MS_OK)
        *out = interp;
    else
        ms_close(interp);
    return status;
}

ms_status ms_open(const ms_options *options, ms_interp **out, ms_error *err) {
    return ms_interp_open(NULL, 0, options, out, err);
}

void ms_close(ms_interp *interp) {
    if (!interp)
        return;
    if (interp->L)
        lua_close(interp->L);
    ms_context_free(interp->ctx);
    free(interp);
}

int ms_rank(const ms_interp *interp) {
    return interp->ctx->rank;
}

int ms_world_size(const ms_interp *interp) {
    return interp->ctx->size;
}

ms_status ms_join(ms_interp *interp, ms_status status, ms_outcome *outcome, ms_error *err) {
    ms_ending ending;
    status = ms_end_together(interp->ctx, status, &ending, err);
    *outcome = (ms_outcome){.rank = ending.rank, .unanimous = ending.unanimous, .complete = ending.complete};
    return status;
}
