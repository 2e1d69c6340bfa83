/* Runs mpirun for -n. */
#include "bindings/cli/restart.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#ifdef OPEN_MPI
#define OWN_MPIRUN "mpirun.openmpi"
#else
#define OWN_MPIRUN "mpirun.mpich"
#endif

#if OMPI_MAJOR_VERSION >= 5
#define LOCAL_TRANSPORTS "self,sm" /* its TCP complains of each pair of ranks that it cannot connect */
#else
#define LOCAL_TRANSPORTS "self,vader,tcp"
#endif

/* mpirun takes words such as ":" and "--mca" for its own wherever they stand. So the ranks get this word first, and
 * then any brief, and every other with a "+" in front. */
#define ESCAPED "+escaped"
#define WITH_BAR "+bar" /* ends that word if the supervisor draws one. A variable would reach a rank's children too */

static bool started_by_us, supervisor_has_bar;
static char self[PATH_MAX]; /* found once, since the file may be replaced before a restart */

bool cli_started_by_us(void) {
    return started_by_us;
}

bool cli_supervisor_has_bar(void) {
    return supervisor_has_bar;
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Drops the variables that make this process a rank. mpirun adds MCA settings to those, while srun leaves the user's.
 */
static void leave_job(bool keep_settings) {
    static const char *const prefixes[] = {"OMPI_", "PMI_", "PMIX_", "SLURM_STEP_NUM_TASKS", MS_RANK_MARK};
    char **kept = environ;
    for (char **entry = environ; *entry; entry++) {
        bool keep = true;
        for (int i = 0; i < MS_COUNT(prefixes); i++)
            keep &= !starts_with(*entry, prefixes[i]);
        if (keep || (keep_settings && (starts_with(*entry, "OMPI_") || starts_with(*entry, "PMIX_MCA_"))))
            *kept++ = *entry;
    }
    *kept = NULL;
}

/* It is srun's only task, or a command typed in `srun --pty bash`. There the shell is the task and leads the session,
 * and gives each command a process group of its own. */
static bool is_alone_under_srun(void) {
    const char *tasks = getenv("SLURM_STEP_NUM_TASKS"), *task = getenv("SLURM_TASK_PID");
    if (!tasks || getenv("OMPI_COMM_WORLD_SIZE") || getenv("MPI_LOCALNRANKS")) /* an mpirun has come between */
        return false;
    return strcmp(tasks, "1") == 0 ||
           (getenv("SLURM_PTY_PORT") && task && strtol(task, NULL, 10) == getsid(0) && getpgrp() != getsid(0));
}

int cli_prepare(int argc, char **argv) {
    supervisor_has_bar = argc > 1 && strcmp(argv[1], ESCAPED WITH_BAR) == 0;
    started_by_us = supervisor_has_bar || (argc > 1 && strcmp(argv[1], ESCAPED) == 0);
    if (getenv(MS_RANK_MARK))
        leave_job(false);
    else if (is_alone_under_srun())
        leave_job(true);
    if (!started_by_us)
        return argc;
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* an mpirun that is killed leaves its ranks running */
    int dropped = 1;
    if (argc > 2 && argv[2][0] == CLI_BRIEF_MARK)
        cli_read_brief(argv[++dropped]);
    for (int i = dropped + 1; i < argc; i++)
        argv[i - dropped] = argv[i] + (argv[i][0] == '+');
    argv[argc - dropped] = NULL;
    return argc - dropped;
}

/* Each is left alone if the user has set it. CONTRIBUTING.md gives the reasons. */
static void apply_settings(const cli_flags *flags) {
    static const char *const settings[][2] = {
        {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
        {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
        {"OMPI_MCA_mpi_yield_when_idle", "1"},
#if OMPI_MAJOR_VERSION >= 5
        {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
        {"PRTE_MCA_hwloc_default_binding_policy", "none"},
        {"PRTE_MCA_prte_execute_quiet", "1"},
#else
        {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
        {"OMPI_MCA_hwloc_base_binding_policy", "none"},
        {"OMPI_MCA_orte_execute_quiet", "1"},
        {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
        {"EVENT_NOEPOLL", "1"}, /* Open MPI 5 cannot start with it */
#endif
    };
    for (int i = 0; i < MS_COUNT(settings); i++)
        setenv(settings[i][0], settings[i][1], 0);
    if (isatty(STDIN_FILENO)) /* mpirun gives rank 0 a pipe */
        setenv("MOONSHARD_AT_TERMINAL", "1", 1);
    bool on_this_host =
        !getenv("SLURM_JOB_ID") && !getenv("PBS_JOBID") && !getenv("LSB_JOBID") && !getenv("PE_HOSTFILE");
    const char *nodes = getenv("SLURM_JOB_NUM_NODES");
    if (flags->hosts) /* the cores and the network here say nothing of theirs */
        return;
    if (on_this_host || (nodes && strcmp(nodes, "1") == 0)) {
        setenv("OMPI_MCA_pml", "ob1", 0);
        setenv("OMPI_MCA_btl", LOCAL_TRANSPORTS, 0);
    }
    cpu_set_t cores;
    const char *preset = getenv("OMP_NUM_THREADS");
    long threads = flags->threads ? flags->threads : preset ? strtol(preset, NULL, 10) : 0;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0 || threads > CPU_COUNT(&cores) / flags->ranks)
        setenv("OMP_WAIT_POLICY", "passive", 0);
}

static void join_to_folder(char out[PATH_MAX], const char *file, const char *name) {
    const char *slash = strrchr(file, '/');
    snprintf(out, PATH_MAX, "%.*s/%s", slash ? (int)(slash - file) : 0, file, name);
}

/* Returns only on failure. words[0] is left for the launcher's name. */
static void exec_mpirun(char **words) {
    char beside[PATH_MAX], of_library[PATH_MAX];
    Dl_info library = {.dli_fname = ""};
    dladdr(dlsym(RTLD_NEXT, "PMPI_Init"), &library);
    join_to_folder(beside, self, "mpirun");
    join_to_folder(of_library, library.dli_fname, "../bin/mpirun");
    char *chosen = getenv("MOONSHARD_MPIRUN");
    /* The mpirun on the PATH may belong to another MPI, or to another version. */
    char *candidates[] = {chosen ? chosen : beside, of_library, OWN_MPIRUN, "mpirun"};
    for (int i = 0; i < (chosen ? 1 : MS_COUNT(candidates)); i++) {
        words[0] = candidates[i];
        execvp(words[0], words);
    }
    cli_refuse(EXIT_FAILURE,
               "-n needs MPI's launcher, but '%s' cannot be run (%s); install it, or set MOONSHARD_MPIRUN", words[0],
               strerror(errno));
}

bool cli_launches_with_srun(void) {
    const char *chosen = getenv("MOONSHARD_MPIRUN");
    return chosen && strcmp(basename(chosen), "srun") == 0;
}

/* A command line, in a process that is about to exec and so frees nothing. */
typedef struct word_list {
    char **at;
    size_t count;
} word_list;

static void add(word_list *words, const char *format, ...) MS_PRINTF(2, 3);

static void add(word_list *words, const char *format, ...) {
    va_list args;
    va_start(args, format);
    words->at = realloc(words->at, (words->count + 2) * sizeof *words->at);
    if (!words->at || vasprintf(&words->at[words->count], format, args) < 0)
        _exit(cli_refuse(EXIT_FAILURE, "out of memory"));
    va_end(args);
    words->at[++words->count] = NULL;
}

#ifdef OPEN_MPI
/* Open MPI gives the ranks on other hosts only its own variables, while MPICH and srun give them all. */
static void add_exports(word_list *words) {
    static const char *const prefixes[] = {"MOONSHARD_", "OMP_",          "NCCL_",           "LUA_",
                                           "HF_HOME=",   "HF_HUB_CACHE=", "LD_LIBRARY_PATH="};
    for (char **entry = environ; *entry; entry++)
        for (int i = 0; i < MS_COUNT(prefixes); i++)
            if (starts_with(*entry, prefixes[i])) {
                add(words, "-x");
                add(words, "%.*s", (int)strcspn(*entry, "="), *entry);
            }
}
#endif

static void add_hosts(word_list *words, const cli_start *start) {
    static char list[CLI_MOST_RANKS * (CLI_NAME_BYTES + 8)];
    bool srun = cli_launches_with_srun();
    int used = 0, length = 0;
    for (int i = 0, left = start->ranks; i < start->host_count && left > 0; i++) {
        const cli_host *host = &start->hosts[i];
        if (host->is_lost)
            continue;
        int ranks = host->slots < left ? host->slots : left;
        length += sprintf(list + length, "%s%s", used++ ? "," : "", host->name);
        if (!srun) /* it spreads the ranks evenly */
            length += sprintf(list + length, ":%d", ranks);
        left -= ranks;
    }
    if (srun) {
        add(words, "--nodes=%d", used);
        add(words, "--nodelist=%s", list);
        return;
    }
#ifdef OPEN_MPI
    add_exports(words);
    add(words, "--host");
#else
    add(words, "-hosts");
#endif
    add(words, "%s", list);
}

void cli_exec_mpirun(const cli_start *start, const cli_flags *flags) {
    apply_settings(flags);
    word_list words = {0};
    add(&words, "mpirun");
    add(&words, "-n");
    add(&words, "%d", start->ranks);
    if (cli_launches_with_srun()) {
        add(&words, "--kill-on-bad-exit");
        add(&words, "--overlap"); /* the step before may still hold its nodes, while Slurm waits for a dead one */
    }
    if (start->host_count > 0)
        add_hosts(&words, start);
    add(&words, "%s", self);
    add(&words, ESCAPED "%s", cli_bar_is_open() ? WITH_BAR : "");
    if (start->brief)
        add(&words, "%s", start->brief);
    add(&words, "%s", start->command);
    for (int i = 0; i < start->argc; i++)
        add(&words, "+%s", start->argv[i]);
    exec_mpirun(words.at);
    _exit(EXIT_FAILURE);
}

static int start_ranks(const char *command, int argc, char **argv, const cli_flags *flags) {
    if (!realpath("/proc/self/exe", self))
        return cli_refuse(EXIT_FAILURE, "cannot find this program's own path in /proc: %s", strerror(errno));
    cli_start start = {.command = command, .argc = argc, .argv = argv, .ranks = flags->ranks};
    if (flags->restarts || flags->hosts)
        return cli_run_on_hosts(start, flags);
    int code;
    if (cli_fork_mpirun(strcmp(command, "run") == 0, NULL, &code))
        cli_exec_mpirun(&start, flags);
    return code;
}

bool cli_become_rank(const char *command, int argc, char **argv, const cli_flags *flags, int *code) {
    ms_origin origin = ms_find_origin();
    bool launches = (flags->restarts || flags->hosts) && !started_by_us;
    int ranks = cli_own_brief()->ranks ? cli_own_brief()->ranks : flags->ranks;
    if (!launches && (ranks == 0 || ranks == origin.size || (started_by_us && origin.size == 0)))
        return true;
    if (origin.size == 1 && !origin.offers_mpi && !started_by_us)
        *code = start_ranks(command, argc, argv, flags);
    else if (started_by_us)
        *code = cli_refuse(EXIT_FAILURE, "-n %d ran a launcher that did not start an MPI job; set MOONSHARD_MPIRUN",
                           flags->ranks);
    else if (launches)
        *code = cli_refuse(EXIT_USAGE, "%s starts the ranks itself, so run it without %s",
                           flags->restarts ? "--restarts" : "--hosts", origin.launcher);
    else
        *code = cli_refuse(EXIT_USAGE, "-n %d was given, but %s has already started the ranks; leave -n out",
                           flags->ranks, origin.launcher);
    return false;
}

int cli_launch(int argc, char **argv) {
    cli_flags flags;
    int code;
    if (!cli_parse_flags("launch", argc, argv, &flags, &code))
        return code;
    if (flags.argc == 0 || flags.ranks == 0)
        return cli_refuse(EXIT_USAGE, "launch takes -n and a program, as in 'moonshard launch -n 2 ./host'");
    if (flags.ranks == 1 && !started_by_us && !ms_find_origin().launcher) /* one rank gets the settings too */
        return start_ranks("launch", argc, argv, &flags);
    if (!cli_become_rank("launch", argc, argv, &flags, &code))
        return code;
    execvp(flags.argv[0], flags.argv);
    return cli_refuse(EXIT_FAILURE, "cannot run '%s': %s", flags.argv[0], strerror(errno));
}
