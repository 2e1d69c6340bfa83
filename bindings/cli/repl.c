/* A prompt on one rank: line editing at a terminal, plain lines from a pipe. */
#include "bindings/cli/cli.h"

#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HISTORY_LINES = 1000 };

typedef struct reader {
    EditLine *editor; /* NULL for a pipe */
    History *history;
    char *line, *entry; /* `entry` is the lines so far, or NULL */
    size_t line_capacity;
} reader;

static char *prompt(EditLine *editor) {
    reader *r;
    el_get(editor, EL_CLIENTDATA, &r);
    return r->entry ? ">> " : "> ";
}

static void open_editor(reader *r) {
    setlocale(LC_CTYPE, ""); /* so that libedit takes UTF-8; numbers keep their decimal point */
    r->history = history_init();
    r->editor = r->history ? el_init("moonshard", stdin, stdout, stderr) : NULL;
    if (!r->editor)
        return;
    history(r->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(r->editor, EL_CLIENTDATA, r);
    el_set(r->editor, EL_PROMPT, prompt);
    el_set(r->editor, EL_EDITOR, "emacs");
    el_set(r->editor, EL_SIGNAL, 1);
    el_set(r->editor, EL_HIST, history, r->history);
    el_source(r->editor, NULL);
    printf("Moonshard %s. The module is 'ms'; Ctrl-D leaves.\n", ms_version());
}

static void close_reader(reader *r) {
    if (r->editor)
        el_end(r->editor);
    if (r->history)
        history_end(r->history);
    free(r->line);
    free(r->entry);
}

static void drop_entry(reader *r) {
    free(r->entry);
    r->entry = NULL;
}

/* NULL at the end of the input. */
static const char *read_line(reader *r) {
    for (;;) {
        cli_arm_interrupt();
        if (!r->editor)
            return getline(&r->line, &r->line_capacity, stdin) < 0 ? NULL : r->line;
        int count;
        const char *line = el_gets(r->editor, &count);
        if (line && count > 1)
            history(r->history, &(HistEvent){0}, H_ENTER, line);
        if (line)
            return line;
        bool interrupted = count < 0 && errno == EINTR;
        putchar('\n');
        if (!interrupted)
            return NULL;
        drop_entry(r);
    }
}

static bool add_line(reader *r, const char *line) {
    char *joined;
    if (asprintf(&joined, "%s%s%.*s", r->entry ? r->entry : "", r->entry ? "\n" : "", (int)strcspn(line, "\n"), line) <
        0)
        return false;
    free(r->entry);
    r->entry = joined;
    return true;
}

/* Whether every entry ran without an error. */
static bool converse(reader *r, ms_interp *interp) {
    bool all_ran = true;
    ms_error err;
    for (const char *line; (line = read_line(r));) {
        bool incomplete = false;
        ms_status status = add_line(r, line) ? ms_run_entry(interp, r->entry, &incomplete, &err) : ms_no_memory(&err);
        if (incomplete)
            continue;
        drop_entry(r);
        fflush(stdout);
        if (status != MS_OK)
            fprintf(stderr, "%s\n", err.message);
        all_ran &= status == MS_OK;
    }
    if (r->entry)
        fputs("stdin: the input ended in the middle of an entry\n", stderr);
    return all_ran && !r->entry && !ferror(stdin);
}

int cli_repl(int argc, char **argv) {
    cli_flags flags;
    cli_session session;
    int code;
    if (!cli_parse_flags(argc, argv, &flags, &code))
        return code;
    if (flags.ranks > 1 || cli_find_origin().size != 1)
        return cli_refuse(EXIT_USAGE, "the prompt runs on one rank; for several, use 'moonshard run -n RANKS SCRIPT'");
    if (!cli_open(&session, &flags, &code))
        return code;

    ms_error err;
    ms_status status = ms_run_string(session.interp, "ms = require 'moonshard'", &err);
    if (status == MS_OK && flags.argc > 0)
        status = ms_run_script(session.interp, flags.argv[0], flags.argc - 1, flags.argv + 1, &err);
    if (status != MS_OK) /* what the script made before it stopped is worth a look */
        fprintf(stderr, "%s\n", err.message);

    reader r = {0};
    bool at_terminal = isatty(STDIN_FILENO);
    if (at_terminal)
        open_editor(&r);
    bool all_ran = converse(&r, session.interp) && status == MS_OK;
    close_reader(&r);
    code = cli_close(&session, MS_OK, &err);
    return all_ran || at_terminal ? code : EXIT_FAILURE;
}
