/* The progress bar, on the last line of the terminal. The process that owns the terminal draws it: a lone rank, or the
 * supervisor of -n, to which rank 0 sends notes. All that it writes goes above the bar. stdlib/progress.lua gives the
 * words. */
#include "bindings/cli/restart.h"
#include "bindings/embed/interp.h"

#include <errno.h>
#include <fcntl.h>
#include <lauxlib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { STATE_BYTES = 512, USUAL_COLUMNS = 80, SHORTEST_TITLE = 12 };
enum { GAUGE_STEP = 5, LONGEST_GAUGE = 40 };         /* it grows in steps, so that another digit seldom moves it */
enum { TITLE, PERCENT, AMOUNT, RATE, LEFT, FIELDS }; /* of a state, with tabs between them; any may be empty */

/* The cursor waits at the bar's start, and this clears the rows below too. So neither the echo of a key nor a window
 * that has become narrower leaves a piece behind. */
#define ERASE "\r\033[J"

static struct {
    bool is_open, has_stdout, in_line; /* the last: output has begun a line, which the bar would overwrite */
    int terminal;                      /* a descriptor of its own, since a prompt's entry borrows the streams' */
    atomic_bool is_drawn, is_stopped;
    char state[STATE_BYTES];
} bar;

/* ---- The line ---- */

static int join(char *out, const char *const *fields, int title_length, const char *gauge) {
    int length = sprintf(out, "%.*s", title_length, fields[TITLE]);
    if (*fields[PERCENT])
        length += sprintf(out + length, " %3s%%%s", fields[PERCENT], gauge);
    for (int i = AMOUNT, shown = 0; i < FIELDS; i++)
        if (*fields[i])
            length += sprintf(out + length, "%s %s", shown++ ? "," : "", fields[i]);
    return length;
}

/* A narrow line gives up the gauge, the rate, the end of a long title and the amount, in this order. */
static int lay_out(char *out, char *state, int width) {
    const char *fields[FIELDS];
    for (int i = 0; i < FIELDS; i++)
        fields[i] = state ? strsep(&state, "\t") : "";
    int title = (int)strlen(fields[TITLE]), room = width - join(out, fields, title, "") - (int)strlen(" []");
    char gauge[LONGEST_GAUGE + sizeof " []"] = "";
    if (room >= GAUGE_STEP) {
        int cells = room > LONGEST_GAUGE ? LONGEST_GAUGE : room / GAUGE_STEP * GAUGE_STEP;
        long percent = strtol(fields[PERCENT], NULL, 10);
        sprintf(gauge, " [%*s]", cells, "");
        for (int i = 0; i < cells && i < cells * percent / 100; i++)
            gauge[2 + i] = '#';
    }
    if (join(out, fields, title, gauge) > width)
        fields[RATE] = "";
    int excess = join(out, fields, title, gauge) - width;
    if (excess > 0 && title > SHORTEST_TITLE)
        title = title - excess > SHORTEST_TITLE ? title - excess : SHORTEST_TITLE;
    if (join(out, fields, title, gauge) > width && *fields[PERCENT])
        fields[AMOUNT] = "";
    if (join(out, fields, title, gauge) > width)
        fields[LEFT] = "";
    int length = join(out, fields, title, gauge);
    return length < width ? length : width;
}

/* ---- The terminal ---- */

static bool is_foreground(int terminal) {
    return tcgetpgrp(terminal) == getpgrp();
}

static bool write_all(int file, const char *text, size_t length) {
    while (length > 0) {
        ssize_t done = write(file, text, length);
        if (done < 0 && errno != EINTR)
            return false;
        if (done > 0)
            text += done, length -= (size_t)done;
    }
    return true;
}

static void erase(void) {
    if (atomic_exchange(&bar.is_drawn, false) && is_foreground(bar.terminal))
        write_all(bar.terminal, ERASE, strlen(ERASE));
}

static void draw(void) {
    if (!*bar.state || bar.in_line || bar.is_stopped || !is_foreground(bar.terminal)) {
        erase();
        return;
    }
    struct winsize size = {0};
    ioctl(bar.terminal, TIOCGWINSZ, &size);
    char state[STATE_BYTES], line[2 * STATE_BYTES] = "\r";
    memcpy(state, bar.state, sizeof state);
    int length = 1 + lay_out(line + 1, state, (size.ws_col ? size.ws_col : USUAL_COLUMNS) - 1);
    length += sprintf(line + length, "\033[J\r");
    bar.is_drawn = true;
    write_all(bar.terminal, line, (size_t)length);
}

static ssize_t write_above(void *file, const char *text, size_t length) {
    if (length == 0)
        return 0;
    erase();
    bool is_written = write_all(*(const int *)file, text, length);
    bar.in_line = text[length - 1] != '\n';
    draw();
    return is_written ? (ssize_t)length : 0;
}

/* glibc lets a program replace its standard streams, and Lua's io library then takes the new ones. */
static bool intercept(FILE **stream, const int *file, int buffering) {
    FILE *own = fopencookie((void *)file, "w", (cookie_io_functions_t){.write = write_above});
    if (!own)
        return false;
    setvbuf(own, NULL, buffering, BUFSIZ);
    fflush(*stream);
    *stream = own;
    return true;
}

void cli_bar_open(bool prints_meanwhile) {
    static const int files[] = {STDOUT_FILENO, STDERR_FILENO};
    const char *kind = getenv("TERM");
    struct stat output;
    if (!kind || !*kind || strcmp(kind, "dumb") == 0 || !is_foreground(STDERR_FILENO) || cli_started_by_us() ||
        fstat(STDOUT_FILENO, &output) != 0)
        return;
    if (prints_meanwhile && (S_ISFIFO(output.st_mode) || S_ISSOCK(output.st_mode))) /* `tee` would write over the bar */
        return;
    bar.terminal = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    bar.is_open = bar.terminal >= 0 && intercept(&stderr, &files[1], _IONBF);
    bar.has_stdout = bar.is_open && is_foreground(STDOUT_FILENO) && intercept(&stdout, &files[0], _IOLBF);
}

bool cli_bar_is_open(void) {
    return bar.is_open;
}

bool cli_bar_has_stdout(void) {
    return bar.has_stdout;
}

/* Only ASCII, so that a file's name can neither steer the terminal nor be wider than its length. */
static void copy_state(char out[STATE_BYTES], const char *state) {
    snprintf(out, STATE_BYTES, "%s", state);
    for (char *c = out; *c; c++)
        if (*c != '\t' && (*c < ' ' || *c > '~'))
            *c = '?';
}

void cli_bar_show(const char *state) {
    if (!bar.is_open)
        return;
    copy_state(bar.state, state);
    draw();
}

void cli_bar_stop(void) {
    int before = errno;
    bar.is_stopped = true;
    erase();
    errno = before;
}

/* ---- For Lua ---- */

/* draw(state) */
static int l_draw(lua_State *L) {
    const cli_session *session = lua_touserdata(L, lua_upvalueindex(1));
    char state[STATE_BYTES];
    copy_state(state, luaL_checkstring(L, 1));
    if (cli_console_in_entry(session->console))
        return 0;
    if (bar.is_open)
        cli_bar_show(state);
    else
        cli_note_progress(state);
    return 0;
}

/* Another program writes to the terminal behind our back. The upvalue is the C function that starts it. */
static int l_start_program(lua_State *L) {
    erase();
    return lua_tocfunction(L, lua_upvalueindex(1))(L);
}

static void erase_before(lua_State *L, const char *library, const char *name) {
    lua_getglobal(L, library);
    lua_getfield(L, -1, name);
    lua_pushcclosure(L, l_start_program, 1);
    lua_setfield(L, -2, name);
}

static int offer(lua_State *L) {
    erase_before(L, "os", "execute");
    erase_before(L, "io", "popen");
    cli_require(L, "moonshard.progress");
    lua_getfield(L, -1, "attach");
    lua_pushvalue(L, 1);
    lua_pushcclosure(L, l_draw, 1);
    lua_call(L, 1, 0);
    return 0;
}

ms_status cli_bar_offer(cli_session *session, ms_error *err) {
    if (ms_rank(session->interp) != 0 || !(bar.is_open || cli_supervisor_has_bar()))
        return MS_OK;
    return ms_interp_protect(session->interp, offer, session, err);
}
