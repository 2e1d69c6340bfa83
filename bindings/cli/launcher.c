/* Runs mpirun for -n. */
#include "bindings/cli/cli.h"
#include "bindings/cli/wire.h"

#include <errno.h>
#include <limits.h>
#include <mpi.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef OPEN_MPI
#define OWN_MPIRUN "mpirun.openmpi"
static const bool open_mpi = true;
#else
#define OWN_MPIRUN "mpirun.mpich"
static const bool open_mpi = false;
#endif

/* mpirun takes words such as ":" and "--mca" for its own wherever they stand. So the ranks get this word first, and
 * every other with a "+" in front. */
#define ESCAPED "+escaped"

static bool started_by_us;

bool cli_started_by_us(void) {
    return started_by_us;
}

static void forget_parents_job(void) {
    static const char *const prefixes[] = {"OMPI_", "PMI_", "PMIX_", "SLURM_STEP_NUM_TASKS", MS_RANK_MARK};
    char **kept = environ;
    for (char **entry = environ; *entry; entry++) {
        bool keep = true;
        for (int i = 0; i < MS_COUNT(prefixes); i++)
            keep &= strncmp(*entry, prefixes[i], strlen(prefixes[i])) != 0;
        if (keep)
            *kept++ = *entry;
    }
    *kept = NULL;
}

int cli_prepare(int argc, char **argv) {
    if (getenv(MS_RANK_MARK))
        forget_parents_job();
    started_by_us = argc > 1 && strcmp(argv[1], ESCAPED) == 0;
    if (!started_by_us)
        return argc;
    for (int i = 2; i < argc; i++)
        argv[i - 1] = argv[i] + (argv[i][0] == '+');
    argv[argc - 1] = NULL;
    return argc - 1;
}

/* Each is left alone if the user has set it. docs/running.md gives the reasons. */
static void apply_settings(const cli_flags *flags) {
    static const char *const settings[][2] = {
        {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
        {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
        {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
        {"OMPI_MCA_hwloc_base_binding_policy", "none"},
        {"OMPI_MCA_mpi_yield_when_idle", "1"},
        {"OMPI_MCA_orte_execute_quiet", "1"},
        {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
        {"EVENT_NOEPOLL", "1"},
        {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
        {"PRTE_MCA_hwloc_default_binding_policy", "none"},
    };
    for (int i = 0; i < MS_COUNT(settings); i++)
        setenv(settings[i][0], settings[i][1], 0);
    if (!getenv("SLURM_JOB_ID") && !getenv("PBS_JOBID") && !getenv("LSB_JOBID")) { /* so on this host alone */
        setenv("OMPI_MCA_pml", "ob1", 0);
        setenv("OMPI_MCA_btl", "self,vader,tcp", 0);
    }
    cpu_set_t cores;
    const char *preset = getenv("OMP_NUM_THREADS");
    long threads = flags->threads ? flags->threads : preset ? strtol(preset, NULL, 10) : 0;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0 || threads > CPU_COUNT(&cores) / flags->ranks)
        setenv("OMP_WAIT_POLICY", "passive", 0);
}

/* Returns only on failure. words[0] is left for the launcher's name, and words[3] is this program's path. */
static void exec_mpirun(char **words) {
    char beside[PATH_MAX + sizeof "mpirun"];
    snprintf(beside, sizeof beside, "%.*s/mpirun", (int)(strrchr(words[3], '/') - words[3]), words[3]);
    char *chosen = getenv("MOONSHARD_MPIRUN");
    /* Debian's plain mpirun may belong to the other MPI. */
    char *candidates[] = {chosen ? chosen : beside, OWN_MPIRUN, "mpirun"};
    for (int i = 0; i < (chosen ? 1 : MS_COUNT(candidates)); i++) {
        words[0] = candidates[i];
        execvp(words[0], words);
    }
    cli_refuse(EXIT_FAILURE,
               "-n needs MPI's launcher, but '%s' cannot be run (%s); install it, or set MOONSHARD_MPIRUN", words[0],
               strerror(errno));
}

enum { HANGUP_SECONDS = 5 }; /* mpirun can deadlock if it is told to end while its ranks start MPI */

/* The next signal, or 0 after that many milliseconds. That nobody reads stdout any more, as after `| head`, counts once
 * as SIGPIPE. */
static int next_signal(struct pollfd watched[2], int milliseconds, bool *from_terminal) {
    if (poll(watched, 2, milliseconds) <= 0)
        return 0;
    if (watched[1].revents) {
        watched[1].fd = -1;
        return watched[1].revents & POLLERR ? SIGPIPE : 0;
    }
    struct signalfd_siginfo info;
    if (read(watched[0].fd, &info, sizeof info) != sizeof info)
        return 0;
    *from_terminal = info.ssi_code == SI_KERNEL;
    return (int)info.ssi_signo;
}

void cli_report_death(int number) {
    cli_refuse(0, "the job ended because a process was killed by signal %d (%s)%s", number, strsignal(number),
               number == SIGKILL ? "; this host may have run out of memory" : "");
}

/* Open MPI's mpirun kills the ranks on SIGINT and SIGTERM and crashes on SIGPIPE, so it sees none of them, even when
 * the whole process group does. Ranks that `may_save` decide for themselves what SIGTERM means. It is repeated, since
 * mpirun drops what comes before they have started. */
static int supervise(pid_t mpirun, int signals, bool may_save) {
    struct pollfd watched[2] = {{.fd = signals, .events = POLLIN}, {.fd = STDOUT_FILENO}};
    int status, interrupts = 0, ended_by = 0;
    bool terminating = false;
    double ended_at = 0;
    while (waitpid(mpirun, &status, WNOHANG) != mpirun) {
        bool from_terminal = false;
        int number = next_signal(watched, ended_by || (terminating && open_mpi) ? 1000 : -1, &from_terminal);
        if (ended_by != 0 && cli_now() - ended_at > HANGUP_SECONDS) {
            kill(mpirun, SIGKILL);
        } else if (number == SIGUSR1) {
            kill(mpirun, SIGUSR1);
        } else if (number == SIGINT && interrupts++ == 0) {
            if (open_mpi || !from_terminal)
                kill(mpirun, open_mpi ? CLI_RELAYED_INT : SIGINT);
        } else if (may_save && (number == SIGTERM || (number == 0 && terminating))) {
            terminating = true;
            kill(mpirun, open_mpi ? CLI_RELAYED_TERM : SIGTERM);
        } else if (number != 0 && number != SIGCHLD && ended_by == 0) {
            ended_by = number;
            ended_at = cli_now();
            kill(mpirun, SIGHUP);
        }
    }
    int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    if (ended_by != 0)
        return 128 + ended_by;
    if (terminating && code > EXIT_FAILURE)
        return 128 + SIGTERM;
    if (interrupts > 0 && code == 128 + CLI_RELAYED_INT) /* before the ranks had set their handler */
        return EXIT_INTERRUPTED;
    if (code > 128 && code <= 128 + SIGSYS && code != EXIT_INTERRUPTED)
        cli_report_death(code - 128);
    return code;
}

static int run_mpirun(char **words, const cli_flags *flags, bool may_save) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGUSR1, SIGCHLD};
    sigset_t watched, before;
    sigemptyset(&watched);
    for (int i = 0; i < MS_COUNT(numbers); i++)
        sigaddset(&watched, numbers[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &watched, &before);
    int signals = signalfd(-1, &watched, SFD_CLOEXEC);
    pid_t child = signals < 0 ? -1 : fork();
    if (child < 0)
        return cli_refuse(EXIT_FAILURE, "cannot start mpirun: %s", strerror(errno));
    if (child > 0)
        return supervise(child, signals, may_save);

    prctl(PR_SET_PDEATHSIG, SIGHUP);
    if (open_mpi) {
        sigaddset(&before, SIGINT);
        sigaddset(&before, SIGTERM);
        sigaddset(&before, SIGPIPE);
    }
    sigprocmask(SIG_SETMASK, &before, NULL);
    apply_settings(flags);
    exec_mpirun(words);
    _exit(EXIT_FAILURE);
}

static int start_ranks(const char *command, int argc, char **argv, const cli_flags *flags) {
    char self[PATH_MAX], ranks[16];
    if (!realpath("/proc/self/exe", self))
        return cli_refuse(EXIT_FAILURE, "cannot find this program's own path in /proc: %s", strerror(errno));
    snprintf(ranks, sizeof ranks, "%d", flags->ranks);
    char *first[] = {NULL, "-n", ranks, self, ESCAPED, (char *)command};

    size_t slots = (size_t)argc + MS_COUNT(first) + 1, bytes = 0;
    for (int i = 0; i < argc; i++)
        bytes += strlen(argv[i]) + 2;
    char **words = calloc(1, slots * sizeof *words + bytes);
    if (!words)
        return cli_refuse(EXIT_FAILURE, "out of memory");
    memcpy(words, first, sizeof first);
    char *text = (char *)(words + slots);
    for (int i = 0; i < argc; i++) {
        words[MS_COUNT(first) + i] = text;
        text += sprintf(text, "+%s", argv[i]) + 1;
    }
    int code = run_mpirun(words, flags, strcmp(command, "run") == 0);
    free(words);
    return code;
}

bool cli_become_rank(const char *command, int argc, char **argv, const cli_flags *flags, int *code) {
    ms_origin origin = ms_find_origin();
    if (flags->ranks == 0 || flags->ranks == origin.size || (started_by_us && origin.size == 0))
        return true;
    if (origin.size == 1 && !origin.offers_mpi && !started_by_us)
        *code = start_ranks(command, argc, argv, flags);
    else if (started_by_us)
        *code = cli_refuse(EXIT_FAILURE, "-n %d ran a launcher that did not start an MPI job; set MOONSHARD_MPIRUN",
                           flags->ranks);
    else
        *code = cli_refuse(EXIT_USAGE, "-n %d was given, but %s has already started the ranks; leave -n out",
                           flags->ranks, origin.launcher);
    return false;
}

int cli_launch(int argc, char **argv) {
    cli_flags flags;
    int code;
    if (!cli_parse_flags(argc, argv, CLI_TAKES_JOB, &flags, &code))
        return code;
    if (flags.argc == 0 || flags.ranks == 0 || flags.threads != 0 || flags.deadline != 0)
        return cli_refuse(EXIT_USAGE, "launch takes -n and a program, as in 'moonshard launch -n 2 ./host'");
    if (flags.ranks == 1 && !started_by_us && !ms_find_origin().launcher) /* one rank gets the settings too */
        return start_ranks("launch", argc, argv, &flags);
    if (!cli_become_rank("launch", argc, argv, &flags, &code))
        return code;
    execvp(flags.argv[0], flags.argv);
    return cli_refuse(EXIT_FAILURE, "cannot run '%s': %s", flags.argv[0], strerror(errno));
}
