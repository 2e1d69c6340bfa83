/* Opens a rank's console, and gives stdlib/console its link to the front end. */
#include "bindings/cli/console.h"

#include "bindings/lua/binding.h"
#include "bindings/lua/module.h"
#include "bindings/lua/sources.h"
#include "vm/ranks/lockstep.h"
#include "vm/ranks/wait.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const double GLANCE = 0.2; /* seconds between two looks at the signals' flags, while rank 0 waits */
enum { MOST_VOTES = 4 };
enum { FIRST_WAIT = 60 }; /* seconds for the front end that started this job to attach */

static cli_console *console_of(lua_State *L) {
    return lua_touserdata(L, lua_upvalueindex(1));
}

/* wanted(due): whether to pause the script. Collective. */
static int l_wanted(lua_State *L) {
    cli_console *c = console_of(L);
    while (cli_server_wait(c, 0).kind != CLI_KINDS) {
    }
    bool wanted = c->server.wanted || lua_toboolean(L, 1);
    ms_error err;
    ms_lua_try(L, ms_vote(c->ctx, "starting a step", &wanted, &err), &err);
    c->resumed = !wanted;
    lua_pushboolean(L, wanted);
    return 1;
}

/* On rank 0: the length of the entry in server.request, or -1. */
static int await_entry(lua_State *L, cli_console *c, const char *label, int complete) {
    cli_server_say(c, CLI_READY, label);
    while (!cli_must_resume(c)) {
        cli_header request = cli_server_wait(c, GLANCE);
        if (request.kind == CLI_ENTRY)
            return (int)request.length;
        if (request.kind == CLI_QUIT)
            return -1;
        if (request.kind == CLI_HELLO)
            cli_server_say(c, CLI_READY, label);
        if (request.kind == CLI_COMPLETE) {
            lua_pushvalue(L, complete);
            lua_pushstring(L, c->server.request);
            cli_server_say(c, CLI_COMPLETE, lua_pcall(L, 1, 1, 0) == LUA_OK ? lua_tostring(L, -1) : "");
            lua_pop(L, 1);
        }
    }
    cli_server_dismiss(c, "the job received a signal, so it has resumed");
    return -1;
}

/* next(label, complete): the next entry, on every rank; nil if there are no more. It travels with its NUL, so an
 * empty message is none. */
static int l_next(lua_State *L) {
    cli_console *c = console_of(L);
    const char *text;
    int bytes;
    if (c->ctx->rank == 0) {
        bytes = await_entry(L, c, luaL_checkstring(L, 1), 2) + 1;
        text = c->server.request;
        for (int rank = 1; rank < c->ctx->size; rank++)
            MPI_Send(text, bytes, MPI_BYTE, rank, CLI_ENTRY_TAG, MPI_COMM_WORLD);
    } else {
        MPI_Status status;
        ms_wait wait = {0};
        for (int found = 0; MPI_Iprobe(0, CLI_ENTRY_TAG, MPI_COMM_WORLD, &found, &status), !found;)
            ms_pause(&wait);
        MPI_Get_count(&status, MPI_BYTE, &bytes);
        char *received = ms_lua_scratch(L, (size_t)bytes, 1);
        MPI_Recv(received, bytes, MPI_BYTE, 0, CLI_ENTRY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        text = received;
    }
    if (bytes == 0)
        return 0;
    lua_pushlstring(L, text, (size_t)bytes - 1);
    return 1;
}

static int l_begin(lua_State *L) {
    cli_relay_begin(console_of(L));
    return 0;
}

/* emit(kind, text) */
static int l_emit(lua_State *L) {
    size_t length;
    const char *text = luaL_checklstring(L, 2, &length);
    cli_relay_emit(console_of(L), (cli_kind)luaL_checkoption(L, 1, NULL, cli_kind_names), text, length);
    return 0;
}

/* finish(failure, ...): the code if a rank has called os.exit, else false, and each integer's maximum. Collective. */
static int l_finish(lua_State *L) {
    cli_console *c = console_of(L);
    ms_error err;
    ms_status status = lua_isnil(L, 1) ? MS_OK : ms_lua_error_status(L, 1);
    if (status != MS_OK)
        ms_error_set(&err, status, "%s", lua_tostring(L, 1));
    int64_t votes[MOST_VOTES] = {c->relay.exiting && c->is_prompt ? c->relay.exit_code : -1};
    for (int i = 1; i < MOST_VOTES; i++)
        votes[i] = luaL_optinteger(L, i + 1, 0);
    ms_lua_try(L, cli_relay_finish(c, status, votes, MOST_VOTES, &err), &err);
    for (int i = 0; i < MOST_VOTES; i++)
        if (votes[i] < 0)
            lua_pushboolean(L, false);
        else
            lua_pushinteger(L, votes[i]);
    return MOST_VOTES;
}

/* resume(stays): the script goes on. A front end that `stays` sees its output, and can pause it again. */
static int l_resume(lua_State *L) {
    cli_console *c = console_of(L);
    c->resumed = true;
    c->server.wanted = false;
    if (lua_toboolean(L, 1))
        cli_server_say(c, CLI_RESUMED, "");
    return 0;
}

static int l_dismiss(lua_State *L) {
    cli_server_dismiss(console_of(L), "");
    return 0;
}

/* built_in(name): the text and path of the script of that name, unless a file has it. Raises if there is neither. */
static int l_built_in(lua_State *L) {
    const char *name = luaL_checkstring(L, 1);
    struct stat file;
    if (stat(name, &file) == 0 && !S_ISDIR(file.st_mode))
        return 0;
    const ms_lua_source *source = ms_find_source(ms_scripts, name);
    ms_error err;
    if (!source) { /* for its message */
        ms_run_script(console_of(L)->interp, name, 0, NULL, &err);
        ms_lua_raise(L, &err);
    }
    ms_lua_push_source(L, source);
    lua_pushstring(L, source->path);
    return 2;
}

typedef struct start_call {
    cli_console *console;
    const cli_flags *flags;
} start_call;

static int start(lua_State *L) {
    static const luaL_Reg link[] = {{"wanted", l_wanted},   {"next", l_next},         {"begin", l_begin},
                                    {"emit", l_emit},       {"finish", l_finish},     {"resume", l_resume},
                                    {"dismiss", l_dismiss}, {"built_in", l_built_in}, {NULL, NULL}};
    const start_call *call = lua_touserdata(L, 1);
    cli_require(L, "moonshard.console");
    lua_getfield(L, -1, call->console->is_prompt ? "serve" : "listen");
    luaL_newlibtable(L, link);
    lua_pushlightuserdata(L, call->console);
    luaL_setfuncs(L, link, 1);
    cli_push_words(L, call->flags->argc, call->flags->argv, 0);
    lua_call(L, 2, 0);
    return 0;
}

ms_status cli_console_open(cli_session *session, const cli_flags *flags, cli_role role, ms_error *err) {
    ms_context *ctx = session->interp->ctx;
    ms_group *world;
    MS_TRY(ms_find_group(ctx, MS_RING_WORLD, &world, err));
    cli_console *c = session->console = malloc(sizeof *c);
    if (!c)
        return ms_no_memory(err);
    *c = (cli_console){.interp = session->interp,
                       .ctx = ctx,
                       .is_prompt = role != CLI_PAUSABLE,
                       .server = {.listener = -1, .client = -1}};
    c->resumed = !c->is_prompt;
    ms_status status = cli_relay_open(c, err);
    MS_TRY(ms_agree_group(ctx, world, status == MS_OK ? cli_server_open(c, flags->listen, err) : status, err));
    for (double since = ms_now(); role == CLI_OWN_PROMPT && ctx->rank == 0 && c->server.client < 0;
         cli_server_wait(c, GLANCE))
        if (ms_now() - since > FIRST_WAIT)
            return ms_fail(err, MS_EIO,
                           "the prompt cannot reach rank 0, which must be on the same host. Across hosts, start "
                           "'moonshard repl --listen SOCKET' with mpirun or srun, and attach on rank 0's host");
    return ms_interp_protect(session->interp, start, &(start_call){c, flags}, err);
}

void cli_console_close(cli_console *c) {
    if (!c)
        return;
    cli_relay_close(c);
    cli_server_close(c);
    free(c);
}

bool cli_console_in_entry(const cli_console *c) {
    return c && c->relay.in_entry;
}

bool cli_console_write(cli_console *c, bool is_notice, const char *text, size_t length) {
    cli_kind kind = is_notice ? CLI_NOTICE : CLI_ONCE;
    if (cli_console_in_entry(c))
        cli_relay_emit(c, kind, text, length);
    else if (c && (c->resumed || is_notice) && length <= CLI_LONGEST_MESSAGE)
        cli_server_tell(c, (cli_header){.kind = kind, .length = (uint32_t)length}, text);
    return cli_console_in_entry(c);
}

bool cli_console_exit(cli_console *c, int code, const char *line) {
    if (!cli_console_in_entry(c))
        return false;
    ms_error refusal;
    ms_error_set(&refusal, MS_EINVAL, "%s: os.exit would end the job; to leave it running, use detach() or Ctrl-D\n",
                 line);
    if (!c->is_prompt)
        cli_relay_emit(c, CLI_FAILURE, refusal.message, strlen(refusal.message));
    c->relay.exiting = true;
    c->relay.exit_code = code & 0xff;
    cli_relay_interrupt(c);
    return true;
}
