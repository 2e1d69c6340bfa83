/* Stands between the user and the mpirun of -n: passes signals on, and gives the job's exit code. */
#include "bindings/cli/cli.h"
#include "bindings/cli/wire.h"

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

enum { ENDING_SECONDS = 5 }; /* mpirun can deadlock if it is told to end while its ranks start MPI */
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
} job;

/* Passes what one read gives on, whether or not it can be written. False if it gave nothing. */
static bool relay(job *j, int stream) {
    if (stream == ERRORS)
        return cli_copy_without_banners(&j->banners, j->watched[ERRORS].fd);
    char text[BUFSIZ];
    ssize_t length = read(j->watched[OUTPUT].fd, text, sizeof text);
    fwrite(text, 1, length > 0 ? (size_t)length : 0, stdout);
    fflush(stdout);
    return length > 0;
}

/* The next signal, or 0 after that many milliseconds. That nobody reads stdout any more, as after `| head`, counts once
 * as SIGPIPE. */
static int next_signal(job *j, int milliseconds, bool *from_terminal) {
    struct pollfd *watched = j->watched;
    for (double since = cli_now(); poll(watched, WATCHED, milliseconds) > 0;) {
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
        if (milliseconds >= 0 && cli_now() - since > 1e-3 * milliseconds)
            break;
    }
    return 0;
}

/* With 0, a request is repeated, since mpirun drops what comes before its ranks have started. */
static void pass_on(job *j, int number, bool from_terminal) {
    bool asks_to_stop = number == SIGTERM || number == SIGHUP || number == SIGPIPE;
    if (j->ended_by != 0) {
        if (cli_now() - j->ended_at > ENDING_SECONDS)
            kill(j->mpirun, SIGKILL);
        else if (j->ending_signal == CLI_RELAYED_INT)
            kill(j->mpirun, CLI_RELAYED_INT);
    } else if (number == SIGUSR1) {
        kill(j->mpirun, SIGUSR1);
    } else if (number == SIGINT && j->interrupts++ == 0) {
        if (open_mpi || !from_terminal)
            kill(j->mpirun, open_mpi ? CLI_RELAYED_INT : SIGINT);
    } else if (j->may_save && (asks_to_stop || (number == 0 && j->stopped_by != 0))) {
        if (j->stopped_by == 0)
            j->stopped_by = number;
        kill(j->mpirun, open_mpi ? CLI_RELAYED_TERM : SIGTERM);
    } else if (number != 0) {
        j->ended_by = number;
        j->ended_at = cli_now();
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
    if (code > 128 && code <= 128 + SIGSYS && code != EXIT_INTERRUPTED)
        cli_report_death(code - 128);
    return code;
}

static int supervise(job *j, int signals) {
    struct stat output; /* a terminal that has closed reports an error too, but only its SIGHUP may stop the job */
    bool is_pipe = fstat(STDOUT_FILENO, &output) == 0 && S_ISFIFO(output.st_mode);
    j->watched[SIGNALS] = (struct pollfd){.fd = signals, .events = POLLIN};
    j->watched[READER] = (struct pollfd){.fd = is_pipe ? STDOUT_FILENO : -1};
    signal(SIGPIPE, SIG_IGN);
    int status;
    while (waitpid(j->mpirun, &status, WNOHANG) != j->mpirun) {
        bool from_terminal = false;
        int number = next_signal(j, j->ended_by ? 200 : j->stopped_by && open_mpi ? 1000 : -1, &from_terminal);
        if (number != SIGCHLD)
            pass_on(j, number, from_terminal);
    }
    for (int stream = OUTPUT; stream <= ERRORS; stream++) /* a process that mpirun has left may hold the pipe */
        if (fcntl(j->watched[stream].fd, F_SETFL, O_NONBLOCK) == 0)
            while (relay(j, stream)) {
            }
    return exit_code(j, status);
}

/* Open MPI's mpirun kills the ranks on SIGINT, SIGTERM and SIGHUP, even under nohup, and crashes on SIGPIPE. It sees
 * none of them, even when the whole process group does, but for the one that ends a job with nothing to save. */
static void shield_mpirun(const job *j, sigset_t blocked) {
    prctl(PR_SET_PDEATHSIG, j->may_save ? SIGKILL : j->ending_signal);
    if (open_mpi || j->may_save) {
        sigaddset(&blocked, SIGHUP);
        sigaddset(&blocked, SIGPIPE);
    }
    if (open_mpi) {
        sigaddset(&blocked, SIGINT);
        sigaddset(&blocked, SIGTERM);
        sigdelset(&blocked, j->ending_signal);
    }
    sigprocmask(SIG_SETMASK, &blocked, NULL);
}

bool cli_fork_mpirun(bool may_save, int *code) {
    struct sigaction on_hangup;
    sigaction(SIGHUP, NULL, &on_hangup);
    bool ignores_hangup = on_hangup.sa_handler == SIG_IGN;
    job j = {.may_save = may_save, .ending_signal = SIGKILL};
    if (open_mpi && may_save)
        j.ending_signal = CLI_RELAYED_INT; /* a rank dies of its second */
    else if (open_mpi)
        j.ending_signal = ignores_hangup ? SIGTERM : SIGHUP;

    static const int numbers[] = {SIGINT, SIGTERM, SIGUSR1, SIGCHLD};
    sigset_t watched, before;
    sigemptyset(&watched);
    for (int i = 0; i < MS_COUNT(numbers); i++)
        sigaddset(&watched, numbers[i]);
    if (may_save && !ignores_hangup)
        sigaddset(&watched, SIGHUP);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &watched, &before);
    int signals = signalfd(-1, &watched, SFD_CLOEXEC), pipes[][2] = {[OUTPUT] = {-1, -1}, [ERRORS] = {-1, -1}};
    bool ready = signals >= 0;
    for (int stream = OUTPUT; stream <= ERRORS; stream++) /* MPICH's launcher ends the job at the first failed write */
        if ((!open_mpi && may_save) || (has_banners && stream == ERRORS))
            ready &= pipe2(pipes[stream], O_CLOEXEC) == 0;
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
    if (j.mpirun == 0)
        shield_mpirun(&j, before);
    else
        *code = supervise(&j, signals);
    return j.mpirun == 0;
}
