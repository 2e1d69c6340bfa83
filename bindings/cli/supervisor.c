/* Stands between the user and the mpirun of -n: passes signals on, and gives the job's exit code. */
#include "bindings/cli/restart.h"
#include "vm/ranks/wait.h"

#include <errno.h>
#include <fcntl.h>
#include <mpi.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef OPEN_MPI
static const bool open_mpi = true, has_banners = OMPI_MAJOR_VERSION >= 5;
#else
static const bool open_mpi = false, has_banners = false;
#endif

/* mpirun can deadlock if it is told to end while its ranks start MPI, and waits for a lost host until TCP gives up. */
enum { ENDING_SECONDS = 5 };
enum { SIGNALS, OUTPUT, ERRORS, READER, WATCHED }; /* OUTPUT and ERRORS are their streams' numbers */

typedef struct job {
    pid_t mpirun;
    bool may_save;
    int ending_signal; /* makes mpirun end the ranks at once */
    struct pollfd watched[WATCHED];
    int interrupts;           /* Ctrl-C, so far */
    int stopped_by, ended_by; /* signals, or 0 */
    double ended_at;
    bool lost_reader;
    cli_banners banners;
    cli_note_reader notes;
    cli_news *news; /* may be NULL */
    double failed_at;
} job;

static sigset_t held, mask_at_start;
static void (*on_pipe_at_start)(int);

/* Whether the launcher passes the relayed signals on, and must be kept from the others. */
static bool relays(void) {
    return open_mpi || cli_launches_with_srun();
}

static int stop_signal(void) {
    if (cli_launches_with_srun()) /* it keeps SIGALRM for itself */
        return SIGUSR1;
    return open_mpi ? CLI_RELAYED_TERM : SIGTERM;
}

static void relay_errors(job *j, const char *text, size_t length) {
    char rest[BUFSIZ + CLI_NOTE_BYTES];
    if ((j->news || cli_bar_is_open()) && length > 0) {
        length = cli_take_notes(&j->notes, j->news, text, length, rest);
        text = rest;
        if (length == 0)
            return;
    }
    if (has_banners)
        cli_copy_without_banners(&j->banners, text, length);
    else
        fwrite(text, 1, length, stderr);
}

/* Passes what one read gives on, whether or not it can be written. False if it gave nothing. */
static bool relay(job *j, int stream) {
    char text[BUFSIZ];
    ssize_t got = read(j->watched[stream].fd, text, sizeof text);
    size_t length = got > 0 ? (size_t)got : 0;
    if (stream == ERRORS)
        relay_errors(j, text, length);
    else
        fwrite(text, 1, length, stdout);
    fflush(stdout);
    return length > 0;
}

/* The next signal, or 0 after that many milliseconds. That nobody reads stdout any more, as after `| head`, counts once
 * as SIGPIPE. */
static int next_signal(job *j, int milliseconds, bool *from_terminal) {
    struct pollfd *watched = j->watched;
    for (double since = ms_now(); poll(watched, WATCHED, milliseconds) > 0;) {
        struct signalfd_siginfo info;
        if (watched[SIGNALS].revents && read(watched[SIGNALS].fd, &info, sizeof info) == sizeof info) {
            *from_terminal = info.ssi_code == SI_KERNEL;
            return (int)info.ssi_signo;
        }
        if (watched[READER].revents) {
            watched[READER].fd = -1;
            j->lost_reader = true;
            return SIGPIPE;
        }
        for (int stream = OUTPUT; stream <= ERRORS; stream++)
            if (watched[stream].revents && !relay(j, stream))
                watched[stream].fd = -1;
        if (milliseconds >= 0 && ms_now() - since > 1e-3 * milliseconds)
            break;
    }
    return 0;
}

/* With 0, a request is repeated, since mpirun drops what comes before its ranks have started. */
static void pass_on(job *j, int number, bool from_terminal) {
    bool asks_to_stop = number == SIGTERM || number == SIGHUP || number == SIGPIPE;
    if (j->news && number != 0 && (j->news->asked_by == 0 || number != SIGUSR1))
        j->news->asked_by = number;
    if (j->failed_at != 0) { /* srun leaves its step running if it is killed, and ends it on SIGTERM */
        double waited = ms_now() - j->failed_at;
        if (waited > ENDING_SECONDS)
            kill(j->mpirun, cli_launches_with_srun() && waited < 2 * ENDING_SECONDS ? SIGTERM : SIGKILL);
    } else if (j->ended_by != 0) {
        if (ms_now() - j->ended_at > ENDING_SECONDS)
            kill(j->mpirun, SIGKILL);
        else if (j->ending_signal == CLI_RELAYED_INT)
            kill(j->mpirun, CLI_RELAYED_INT);
    } else if (number == SIGUSR1) {
        kill(j->mpirun, SIGUSR1);
    } else if (number == SIGINT && j->interrupts++ == 0) {
        if (relays() || !from_terminal)
            kill(j->mpirun, relays() ? CLI_RELAYED_INT : SIGINT);
    } else if (j->may_save && (asks_to_stop || (number == 0 && j->stopped_by != 0 && relays()))) {
        if (j->stopped_by == 0)
            j->stopped_by = number;
        kill(j->mpirun, stop_signal());
    } else if (number != 0) {
        j->ended_by = number;
        j->ended_at = ms_now();
        kill(j->mpirun, j->ending_signal);
    }
}

void cli_report_death(int number) {
    cli_refuse(0, "the job ended because a process was killed by signal %d (%s)%s", number, strsignal(number),
               number == SIGKILL ? "; this host may have run out of memory" : "");
}

static int exit_code(const job *j, int status) {
    int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    bool killed = code > 128 || (!open_mpi && code == SIGTERM); /* MPICH gives the signal's own number */
    if (j->ended_by != 0)
        return 128 + j->ended_by;
    if (j->stopped_by != 0 && killed)
        return 128 + j->stopped_by;
    if (j->lost_reader && code == 0)
        return 128 + SIGPIPE;
    if (j->interrupts > 0 && code == 128 + CLI_RELAYED_INT) /* before the ranks had set their handler */
        return EXIT_INTERRUPTED;
    if (j->news && cli_has_failed(j->news)) /* whatever the launcher has made of it */
        return j->news->end == CLI_RANK_KILLED ? 128 + j->news->signal : EXIT_FAILURE;
    if (code > 128 && code <= 128 + SIGSYS && code != EXIT_INTERRUPTED && !j->news)
        cli_report_death(code - 128);
    return code;
}

/* MPI's own start has no deadline, and waits for a lost host for ever. */
static void watch_news(job *j) {
    if (j->news->end == CLI_UNEXPLAINED && j->news->start_by != 0 && ms_now() > j->news->start_by)
        j->news->end = CLI_LATE_START;
    if (j->failed_at == 0 && cli_has_failed(j->news))
        j->failed_at = ms_now();
}

static int supervise(job *j, int signals) {
    struct stat output; /* a terminal that has closed reports an error too, but only its SIGHUP may stop the job */
    bool is_pipe = fstat(STDOUT_FILENO, &output) == 0 && S_ISFIFO(output.st_mode);
    j->watched[SIGNALS] = (struct pollfd){.fd = signals, .events = POLLIN};
    j->watched[READER] = (struct pollfd){.fd = is_pipe ? STDOUT_FILENO : -1};
    int status;
    while (waitpid(j->mpirun, &status, WNOHANG) != j->mpirun) {
        bool from_terminal = false;
        bool keeps_time = j->news || (j->stopped_by && relays());
        int number = next_signal(j, j->ended_by ? 200 : keeps_time ? 1000 : -1, &from_terminal);
        if (j->news)
            watch_news(j);
        if (number != SIGCHLD)
            pass_on(j, number, from_terminal);
    }
    for (int stream = OUTPUT; stream <= ERRORS; stream++) /* a process that mpirun has left may hold the pipe */
        if (fcntl(j->watched[stream].fd, F_SETFL, O_NONBLOCK) == 0)
            while (relay(j, stream)) {
            }
    cli_bar_show("");
    return exit_code(j, status);
}

/* Open MPI's mpirun kills the ranks on SIGINT, SIGTERM and SIGHUP, even under nohup, and crashes on SIGPIPE. It sees
 * none of them, even when the whole process group does, but for the one that ends a job with nothing to save. */
static void shield_mpirun(const job *j) {
    sigset_t blocked = mask_at_start;
    signal(SIGPIPE, on_pipe_at_start);
    prctl(PR_SET_PDEATHSIG, j->may_save ? SIGKILL : j->ending_signal);
    if (open_mpi || j->may_save) {
        sigaddset(&blocked, SIGHUP);
        sigaddset(&blocked, SIGPIPE);
    }
    if (cli_launches_with_srun()) { /* it waits for its signals, so a mask does not hide the terminal's */
        setpgid(0, 0);
    } else if (open_mpi) {
        sigaddset(&blocked, SIGINT);
        sigaddset(&blocked, SIGTERM);
        sigdelset(&blocked, j->ending_signal);
    }
    sigprocmask(SIG_SETMASK, &blocked, NULL);
}

static bool ignores_hangup(void) {
    struct sigaction on_hangup;
    return sigaction(SIGHUP, NULL, &on_hangup) == 0 && on_hangup.sa_handler == SIG_IGN;
}

void cli_hold_signals(bool may_save) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGUSR1, SIGCHLD};
    if (sigismember(&held, SIGCHLD))
        return;
    for (int i = 0; i < MS_COUNT(numbers); i++)
        sigaddset(&held, numbers[i]);
    if (may_save && !ignores_hangup())
        sigaddset(&held, SIGHUP);
    signal(SIGCHLD, SIG_DFL);
    on_pipe_at_start = signal(SIGPIPE, SIG_IGN);
    sigprocmask(SIG_BLOCK, &held, &mask_at_start);
}

int cli_pending_stop(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1};
    sigset_t pending;
    sigpending(&pending);
    for (int i = 0; i < MS_COUNT(numbers); i++)
        if (sigismember(&pending, numbers[i]))
            return numbers[i];
    return 0;
}

bool cli_fork_mpirun(bool may_save, cli_news *news, int *code) {
    job j = {.may_save = may_save, .ending_signal = SIGKILL, .news = news};
    if (open_mpi && may_save)
        j.ending_signal = CLI_RELAYED_INT; /* a rank dies of its second */
    else if (open_mpi)
        j.ending_signal = ignores_hangup() ? SIGTERM : SIGHUP;

    cli_hold_signals(may_save);
    int signals = signalfd(-1, &held, SFD_CLOEXEC), pipes[][2] = {[OUTPUT] = {-1, -1}, [ERRORS] = {-1, -1}};
    bool ready = signals >= 0;
    bool guards_writes = !open_mpi && may_save; /* MPICH's launcher ends the job at the first failed write */
    if (guards_writes && !cli_bar_has_stdout())
        ready &= pipe2(pipes[OUTPUT], O_CLOEXEC) == 0;
    if (guards_writes || has_banners || news || cli_bar_is_open())
        ready &= pipe2(pipes[ERRORS], O_CLOEXEC) == 0;
    j.mpirun = ready ? fork() : -1;
    if (j.mpirun < 0) {
        *code = cli_refuse(EXIT_FAILURE, "cannot start mpirun: %s", strerror(errno));
        return false;
    }
    for (int stream = OUTPUT; stream <= ERRORS; stream++) {
        j.watched[stream] = (struct pollfd){.fd = pipes[stream][0], .events = POLLIN};
        if (pipes[stream][1] >= 0 && j.mpirun == 0)
            dup2(pipes[stream][1], stream);
        else if (pipes[stream][1] >= 0)
            close(pipes[stream][1]);
    }
    if (j.mpirun == 0) {
        if (cli_bar_has_stdout()) /* one pipe for both streams keeps their order */
            dup2(STDERR_FILENO, STDOUT_FILENO);
        shield_mpirun(&j);
        return true;
    }
    *code = supervise(&j, signals);
    close(signals);
    for (int stream = OUTPUT; stream <= ERRORS; stream++)
        if (pipes[stream][0] >= 0)
            close(pipes[stream][0]);
    return false;
}
