/* `moonshard repl` and `moonshard attach`. The prompt is always a front end that talks to a job over a socket. `repl`
 * starts that job in a session of its own, out of reach of the terminal's signals, so it outlives the terminal. */
#include "bindings/cli/cli.h"
#include "bindings/cli/wire.h"
#include "vm/ranks/wait.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DYING = 30 }; /* seconds that a launcher may take to end a job that has lost a rank */

typedef struct job {
    pid_t pid; /* 0 once it has ended */
    pid_t front_end;
    int code;
    char folder[PATH_MAX], socket[PATH_MAX + 16], log_path[PATH_MAX + 16];
    FILE *log; /* its output, while no front end takes that */
} job;

static const char *temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

static volatile sig_atomic_t early_signal;

static void note_signal(int number) {
    early_signal = number;
}

/* Until it is attached to, a job holds nothing, so a signal ends it along with the front end. */
static void watch_early_signals(bool on) {
    static const int endings[] = {SIGINT, SIGQUIT, SIGTERM, SIGHUP};
    static struct sigaction before[MS_COUNT(endings)];
    const struct sigaction noting = {.sa_handler = note_signal};
    for (int i = 0; i < MS_COUNT(endings); i++)
        sigaction(endings[i], on ? &noting : &before[i], on ? &before[i] : NULL);
}

static int serve(const cli_flags *flags, cli_role role) {
    cli_session session;
    int code;
    ms_error err;
    if (!cli_open(&session, flags, &code))
        return code;
    return cli_close(&session, cli_console_open(&session, flags, role, &err), &err);
}

static void remove_folder(const job *j) {
    unlink(j->socket);
    unlink(j->log_path);
    rmdir(j->folder);
}

/* When a job ends after its front end, its log stays only if there is something in it. */
static void leave_no_trace(int code, void *user) {
    (void)code;
    const job *j = user;
    struct stat log;
    if (getppid() != j->front_end && stat(j->log_path, &log) == 0 && log.st_size == 0)
        remove_folder(j);
}

/* In the child. Piped input cannot come back, so then the job ends with the front end. */
static int become_job(job *j, int argc, char **argv, cli_flags *flags) {
    setsid();
    watch_early_signals(false);
    if (early_signal)
        _exit(EXIT_FAILURE);
    on_exit(leave_no_trace, j);
    if (!isatty(STDIN_FILENO))
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    char **words = (char **)calloc((size_t)argc + 2, sizeof *words);
    if (!words || !freopen("/dev/null", "r", stdin) || dup2(fileno(j->log), STDOUT_FILENO) < 0 ||
        dup2(STDOUT_FILENO, STDERR_FILENO) < 0)
        _exit(cli_refuse(EXIT_FAILURE, "cannot start the ranks: %s", strerror(errno)));
    words[0] = "--listen";
    flags->listen = words[1] = flags->listen ? (char *)flags->listen : j->socket;
    memcpy((void *)(words + 2), (void *)argv, (size_t)argc * sizeof *words);
    int code;
    if (cli_become_rank("repl", argc + 2, words, flags, &code))
        code = serve(flags, CLI_OWN_PROMPT);
    free((void *)words);
    return code;
}

static ms_status make_folder(job *j, ms_error *err) {
    snprintf(j->folder, sizeof j->folder, "%s/moonshard-XXXXXX", temporary_folder());
    bool made = mkdtemp(j->folder) != NULL;
    snprintf(j->socket, sizeof j->socket, "%s/socket", j->folder);
    snprintf(j->log_path, sizeof j->log_path, "%s/log", j->folder);
    j->log = made ? fopen(j->log_path, "a+e") : NULL;
    return j->log ? MS_OK
                  : ms_fail(err, MS_EIO, "cannot make a folder for the prompt in '%s': %s; set TMPDIR",
                            temporary_folder(), strerror(errno));
}

/* Waits that many milliseconds for it. */
static bool has_ended(job *j, int milliseconds) {
    int status;
    if (j->pid > 0 && waitpid(j->pid, &status, WNOHANG) == j->pid) {
        j->pid = 0;
        j->code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        if (WIFSIGNALED(status) && WTERMSIG(status) != SIGTERM)
            cli_report_death(WTERMSIG(status));
    }
    if (j->pid > 0)
        poll(NULL, 0, milliseconds);
    return j->pid == 0;
}

static void clean_up(job *j) {
    rewind(j->log);
    char text[BUFSIZ];
    for (size_t got = sizeof text; got == sizeof text;) {
        got = fread(text, 1, sizeof text, j->log);
        fwrite(text, 1, got, stderr);
    }
    remove_folder(j);
}

static int front_own_job(job *j, const char *path) {
    cli_front front = {.path = path, .socket = -1, .owns_job = true};
    bool at_terminal = isatty(STDIN_FILENO); /* now, since one that has dropped no longer says so */
    while (!early_signal && cli_connect(path, &front.socket, &(ms_error){0}) != MS_OK && !has_ended(j, 2)) {
    }
    watch_early_signals(false);
    cli_parting parting = j->pid == 0    ? (cli_parting){CLI_JOB_ENDS, 0}
                          : early_signal ? (cli_parting){CLI_JOB_UNWANTED, 128 + early_signal}
                                         : cli_converse(&front);
    if (parting.fate == CLI_JOB_LIVES && !at_terminal)
        parting.fate = CLI_JOB_UNWANTED;
    if (parting.fate == CLI_JOB_UNWANTED)
        kill(j->pid, SIGTERM);
    for (double since = ms_now(); parting.fate != CLI_JOB_LIVES && !has_ended(j, 2);)
        if (parting.fate == CLI_JOB_LOST && ms_now() - since > DYING)
            return cli_refuse(EXIT_FAILURE, "the job has disconnected this prompt; use 'moonshard attach %s'", path);
    if (j->pid == 0)
        clean_up(j);
    return j->code && parting.fate != CLI_JOB_UNWANTED ? j->code : parting.code;
}

int cli_repl(int argc, char **argv) {
    cli_flags flags;
    int code;
    if (!cli_parse_flags("repl", argc, argv, &flags, &code))
        return code;
    if (cli_started_by_us() || ms_find_origin().size != 1) {
        if (!flags.listen)
            return cli_refuse(EXIT_USAGE, "under mpirun or srun the prompt has no terminal; add --listen SOCKET, and "
                                          "use 'moonshard attach SOCKET' on rank 0's host");
        if (!cli_become_rank("repl", argc, argv, &flags, &code))
            return code;
        return serve(&flags, cli_started_by_us() ? CLI_OWN_PROMPT : CLI_OPEN_PROMPT);
    }

    static job j; /* for on_exit */
    j.front_end = getpid();
    ms_error err;
    watch_early_signals(true);
    if ((flags.listen && cli_check_vacant(flags.listen, &err) != MS_OK) || make_folder(&j, &err) != MS_OK)
        return cli_refuse(EXIT_FAILURE, "%s", err.message);
    signal(SIGCHLD, SIG_DFL);
    j.pid = fork();
    code = j.pid < 0    ? cli_refuse(EXIT_FAILURE, "cannot start the ranks: %s", strerror(errno))
           : j.pid == 0 ? become_job(&j, argc, argv, &flags)
                        : front_own_job(&j, flags.listen ? flags.listen : j.socket);
    fclose(j.log);
    return code;
}

/* A dropped terminal takes the socket's name with it. */
static int list_prompts(void) {
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/moonshard-*/socket", temporary_folder());
    cli_refuse(EXIT_USAGE, "attach needs the socket of a job that was started with --listen, or of a prompt");
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        int socket;
        if (cli_connect(found.gl_pathv[i], &socket, &(ms_error){0}) != MS_OK)
            continue;
        fprintf(stderr, "a prompt of yours is running: moonshard attach %s\n", found.gl_pathv[i]);
        close(socket);
    }
    globfree(&found);
    return EXIT_USAGE;
}

int cli_attach(int argc, char **argv) {
    cli_flags flags;
    int code;
    if (!cli_parse_flags("attach", argc, argv, &flags, &code))
        return code;
    if (flags.argc > 1)
        return cli_refuse(EXIT_USAGE, "attach takes one socket, as in 'moonshard attach job.sock'");
    if (flags.argc == 0)
        return list_prompts();
    cli_front front = {.path = flags.argv[0]};
    ms_error err;
    if (cli_connect(front.path, &front.socket, &err) != MS_OK)
        return cli_refuse(EXIT_FAILURE, "%s", err.message);
    return cli_converse(&front).code;
}
