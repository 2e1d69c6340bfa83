/* The front end's input and socket, for stdlib/console/front.lua. Line editing is libedit's. */
#include "bindings/cli/cli.h"
#include "bindings/cli/wire.h"
#include "bindings/embed/interp.h"
#include "bindings/lua/binding.h"

#include <histedit.h>
#include <limits.h>
#include <locale.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum { HISTORY_LINES = 1000, PROMPT = 1, COMPLETER = 2 /* the last two are read's arguments */ };

typedef struct terminal {
    const cli_front *front;
    lua_State *L;
    int signals;
    EditLine *editor; /* NULL for a pipe */
    History *history;
    char history_path[PATH_MAX]; /* empty if there is none */
    const char *event;           /* that ended the latest read */
    char *message;
    cli_parting parting;
} terminal;

static terminal *terminal_of(lua_State *L) {
    return lua_touserdata(L, lua_upvalueindex(1));
}

static terminal *owner_of(EditLine *editor) {
    terminal *t;
    el_get(editor, EL_CLIENTDATA, &t);
    return t;
}

/* NULL if the signal needs nothing more. */
static const char *take_signal(terminal *t, bool editing) {
    struct signalfd_siginfo info;
    if (read(t->signals, &info, sizeof info) != sizeof info)
        return NULL;
    if (info.ssi_signo == SIGWINCH && t->editor)
        el_resize(t->editor);
    if (info.ssi_signo == SIGCONT && editing) { /* the shell has had the terminal */
        el_set(t->editor, EL_PREP_TERM, 0);
        el_set(t->editor, EL_PREP_TERM, 1);
        el_set(t->editor, EL_REFRESH);
    }
    return info.ssi_signo == SIGINT    ? "interrupt"
           : info.ssi_signo == SIGQUIT ? "leave"
           : info.ssi_signo == SIGTERM ? "terminate"
                                       : NULL;
}

/* "message", "input", "timeout", or what a signal means. A terminal that is gone is "leave", never the input's end. */
static const char *await_event(terminal *t, bool for_input, int milliseconds) {
    for (;;) {
        struct pollfd watched[] = {{.fd = t->signals, .events = POLLIN},
                                   {.fd = t->front->socket, .events = POLLIN},
                                   {.fd = for_input ? STDIN_FILENO : -1, .events = POLLIN}};
        if (poll(watched, MS_COUNT(watched), milliseconds) == 0)
            return "timeout";
        const char *event = watched[0].revents ? take_signal(t, for_input && t->editor) : NULL;
        if (event || watched[1].revents)
            return event ? event : "message";
        if (watched[2].revents)
            return t->editor && (watched[2].revents & (POLLHUP | POLLERR)) ? "leave" : "input";
    }
}

/* ---- Editing ---- */

static int get_character(EditLine *editor, wchar_t *out) {
    terminal *t = owner_of(editor);
    mbstate_t state = {0};
    *out = 0;
    for (char byte; strcmp(t->event = await_event(t, true, -1), "input") == 0;) {
        if (read(STDIN_FILENO, &byte, 1) != 1)
            return 0;
        size_t used = mbrtowc(out, &byte, 1, &state);
        if (used <= 1)
            return 1;
        if (used == (size_t)-1)
            state = (mbstate_t){0};
    }
    return -1;
}

static char *get_prompt(EditLine *editor) {
    return (char *)lua_tostring(owner_of(editor)->L, PROMPT);
}

/* The completer gives the text to insert, and whether it has listed names below the line. */
static unsigned char complete(EditLine *editor, int key) {
    (void)key;
    lua_State *L = owner_of(editor)->L;
    const LineInfo *line = el_line(editor);
    lua_pushvalue(L, COMPLETER);
    lua_pushlstring(L, line->buffer, (size_t)(line->cursor - line->buffer));
    unsigned char result = CC_ERROR;
    if (lua_pcall(L, 1, 2, 0) == LUA_OK)
        result = lua_toboolean(L, -1)                             ? CC_REDISPLAY
                 : el_insertstr(editor, lua_tostring(L, -2)) == 0 ? CC_REFRESH
                                                                  : CC_ERROR;
    lua_settop(L, COMPLETER);
    return result;
}

static void open_editor(terminal *t) {
    /* So that libedit takes UTF-8, also where no locale is set. Numbers keep their decimal point. */
    if (!setlocale(LC_CTYPE, "") || MB_CUR_MAX == 1)
        setlocale(LC_CTYPE, "C.UTF-8");
    t->history = history_init();
    t->editor = t->history ? el_init("moonshard", stdin, stdout, stderr) : NULL;
    if (!t->editor)
        return;
    const char *chosen = getenv("MOONSHARD_HISTORY"), *home = getenv("HOME");
    if (chosen || home)
        snprintf(t->history_path, sizeof t->history_path, chosen ? "%s" : "%s/.moonshard_history",
                 chosen ? chosen : home);
    history(t->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    history(t->history, &(HistEvent){0}, H_SETUNIQUE, 1);
    history(t->history, &(HistEvent){0}, H_LOAD, t->history_path);
    el_set(t->editor, EL_CLIENTDATA, t);
    el_set(t->editor, EL_PROMPT, get_prompt);
    el_set(t->editor, EL_GETCFN, get_character);
    el_set(t->editor, EL_EDITOR, "emacs");
    el_set(t->editor, EL_HIST, history, t->history);
    el_wset(t->editor, EL_ADDFN, L"complete", L"Complete a name", complete); /* el_set would leak copies */
    el_set(t->editor, EL_BIND, "^I", "complete", NULL);
    el_set(t->editor, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(t->editor, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(t->editor, EL_BIND, "\\e[3~", "ed-delete-next-char", NULL);
    el_source(t->editor, NULL);
}

/* ---- For Lua ---- */

/* read(prompt, completer): "input" and a line, or any piece of a pipe's text, or nil at the end; or another event. */
static int l_read(lua_State *L) {
    terminal *t = terminal_of(L);
    char piece[BUFSIZ];
    const char *text = piece;
    ssize_t length = 0;
    if (t->editor) {
        t->event = "input";
        el_set(t->editor, EL_PREP_TERM, 1); /* before the prompt shows, or the terminal would echo quick keys too */
        text = el_gets(t->editor, &(int){0});
        length = text ? (ssize_t)strlen(text) : 0;
        if (length > 1 && history(t->history, &(HistEvent){0}, H_ENTER, text) > 0)
            history(t->history, &(HistEvent){0}, H_SAVE, t->history_path); /* now, since the terminal may drop */
    } else if (strcmp(t->event = await_event(t, true, -1), "input") == 0) {
        length = read(STDIN_FILENO, piece, sizeof piece);
        if (length < 0)
            t->event = "unreadable";
    }
    lua_pushstring(L, t->event);
    if (length <= 0 || strcmp(t->event, "input") != 0)
        return 1;
    lua_pushlstring(L, text, (size_t)length);
    return 2;
}

/* receive(seconds): a message's kind, text and rank; or "lost", or another event. */
static int l_receive(lua_State *L) {
    terminal *t = terminal_of(L);
    const char *event = await_event(t, false, lua_isnoneornil(L, 1) ? -1 : (int)(1000 * fmax(0, lua_tonumber(L, 1))));
    cli_header header;
    if (strcmp(event, "message") != 0 || !cli_receive(t->front->socket, &header, &t->message, INFINITY)) {
        lua_pushstring(L, strcmp(event, "message") == 0 ? "lost" : event);
        return 1;
    }
    lua_pushstring(L, cli_kind_names[header.kind]);
    lua_pushlstring(L, t->message, header.length);
    lua_pushinteger(L, header.rank);
    return 3;
}

/* send(kind, text). If the job has gone, `receive` will say so. */
static int l_send(lua_State *L) {
    size_t length;
    const char *text = luaL_optlstring(L, 2, "", &length);
    cli_header header = {.kind = (uint32_t)luaL_checkoption(L, 1, NULL, cli_kind_names), .length = (uint32_t)length};
    cli_send(terminal_of(L)->front->socket, header, text, INFINITY);
    return 0;
}

static int l_columns(lua_State *L) {
    int columns = 0;
    el_get(terminal_of(L)->editor, EL_GETTC, "co", &columns, NULL);
    lua_pushinteger(L, columns);
    return 1;
}

static int converse(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"read", l_read}, {"receive", l_receive}, {"send", l_send}, {"columns", l_columns}, {NULL, NULL}};
    static const char *const fates[] = {[CLI_JOB_LIVES] = "lives",
                                        [CLI_JOB_ENDS] = "ends",
                                        [CLI_JOB_LOST] = "lost",
                                        [CLI_JOB_UNWANTED] = "unwanted",
                                        NULL};
    terminal *t = lua_touserdata(L, 1);
    t->L = L;
    uselocale(LC_GLOBAL_LOCALE); /* libedit's; an interpreter runs in the C locale, and puts back what it found */
    cli_require(L, "moonshard.console.front");
    lua_newtable(L);
    lua_pushlightuserdata(L, t);
    luaL_setfuncs(L, functions, 1);
    ms_lua_set_boolean(L, "interactive", t->editor != NULL);
    ms_lua_set_boolean(L, "owns_job", t->front->owns_job);
    ms_lua_set_string(L, "path", t->front->path);
    ms_lua_set_string(L, "version", ms_version());
    ms_lua_set_integer(L, "longest", CLI_LONGEST_MESSAGE);
    lua_call(L, 1, 2);
    t->parting = (cli_parting){(cli_fate)luaL_checkoption(L, -2, NULL, fates), (int)lua_tointeger(L, -1)};
    return 0;
}

cli_parting cli_converse(const cli_front *front) {
    static const int numbers[] = {SIGINT, SIGQUIT, SIGTERM, SIGWINCH, SIGCONT};
    cli_send(front->socket, (cli_header){.kind = CLI_HELLO, .length = sizeof CLI_PROTOCOL - 1}, CLI_PROTOCOL, INFINITY);
    signal(SIGPIPE, SIG_IGN);
    sigset_t watched, before;
    sigemptyset(&watched);
    for (int i = 0; i < MS_COUNT(numbers); i++)
        sigaddset(&watched, numbers[i]);
    sigprocmask(SIG_BLOCK, &watched, &before);
    terminal t = {.front = front, .signals = signalfd(-1, &watched, SFD_CLOEXEC)};
    if (isatty(STDIN_FILENO))
        open_editor(&t);

    ms_interp *interp = NULL;
    ms_error err;
    if (ms_open(&(ms_options){.size = sizeof(ms_options), .threads = 1}, &interp, &err) != MS_OK ||
        ms_interp_protect(interp, converse, &t, &err) != MS_OK)
        t.parting = (cli_parting){CLI_JOB_LIVES,
                                  cli_refuse(EXIT_FAILURE, "%s; the job's socket is %s", err.message, front->path)};
    ms_close(interp);

    if (t.editor)
        el_end(t.editor);
    if (t.history)
        history_end(t.history);
    free(t.message);
    close(t.signals);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return t.parting;
}
