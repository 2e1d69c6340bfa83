/* The flags that the commands share. They end at the first other word, so a script's own flags pass through. */
#include "bindings/cli/restart.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS, THREADS, DEADLINE, RESTARTS, MIN_RANKS, HOSTS, LISTEN, PROFILE, STEPS, FLAG_COUNT };
enum { MOST = CLI_MOST_RANKS }; /* also of threads, steps and restarts */

const cli_flag cli_known_flags[FLAG_COUNT + 1] = {
    [RANKS] = {"-n", "RANKS", "start this many ranks; leave it out under mpirun or srun", CLI_TAKES_RANKS},
    [THREADS] = {"--threads", "N", "threads per rank (default: OMP_NUM_THREADS, or an equal share of the cores)",
                 CLI_TAKES_JOB},
    [DEADLINE] = {"--deadline", "SECONDS", "how long a rank may wait for another (default 600)", CLI_TAKES_JOB},
    [RESTARTS] = {"--restarts", "N", "for run: after a lost rank or host, resume from the newest save, up to N times",
                  CLI_TAKES_RESTARTS},
    [MIN_RANKS] = {"--min-ranks", "M", "the fewest ranks to resume with (default: one copy of the model)",
                   CLI_TAKES_RESTARTS},
    [HOSTS] = {"--hosts", "A:4,B:4", "for run: the hosts, and how many ranks each may take", CLI_TAKES_RESTARTS},
    [LISTEN] = {"--listen", "SOCKET", "for run and repl: let 'moonshard attach SOCKET' connect", CLI_TAKES_LISTEN},
    [PROFILE] = {"--profile", "FILE", "for run: time every op; print tables and write a Perfetto trace",
                 CLI_TAKES_PROFILE},
    [STEPS] = {"--steps", "N", "for check: how many steps to compare (default 3)", CLI_TAKES_STEPS},
};

static ms_status set(cli_flags *flags, int flag, const char *text, ms_error *err) {
    const char *name = cli_known_flags[flag].name;
    if (flag == LISTEN || flag == PROFILE) {
        if (cli_is_script(text)) /* scripts have a --profile too, with no value; the trace would replace this one */
            return ms_fail(err, MS_EINVAL,
                           "%s takes the path of a new file, not the script '%s'; a script's flags go after its name",
                           name, text);
        *(flag == LISTEN ? &flags->listen : &flags->profile) = text;
        return *text ? MS_OK : ms_fail(err, MS_EINVAL, "%s takes a path", name);
    }
    if (flag == HOSTS) {
        flags->hosts = text;
        return MS_OK;
    }
    char *end;
    double value = strtod(text, &end);
    bool positive = !*end && value > 0;
    if (flag == DEADLINE) {
        flags->deadline = value;
        return positive ? MS_OK
                        : ms_fail(err, MS_EINVAL, "--deadline takes a positive number of seconds, not '%s'", text);
    }
    int least = flag == RESTARTS ? 0 : 1;
    if (*end || end == text || value < least || value > MOST || value != floor(value))
        return ms_fail(err, MS_EINVAL, "%s takes a whole number from %d to %d, not '%s'", name, least, MOST, text);
    int *counts[FLAG_COUNT] = {[RANKS] = &flags->ranks,
                               [THREADS] = &flags->threads,
                               [STEPS] = &flags->steps,
                               [RESTARTS] = &flags->restarts,
                               [MIN_RANKS] = &flags->min_ranks};
    *counts[flag] = (int)value;
    return MS_OK;
}

static const char *next_word(cli_flags *flags) {
    flags->argc--;
    return *flags->argv++;
}

/* Whether they differ in two neighbouring letters at most. A script's flags are many, so a looser likeness misleads. */
static bool is_typo(const char *word, size_t length, const char *name) {
    size_t other = strlen(name);
    for (; length > 0 && other > 0 && *word == *name; length--, other--)
        word++, name++;
    while (length > 0 && other > 0 && word[length - 1] == name[other - 1])
        length--, other--;
    return length <= 2 && other <= 2;
}

static ms_status refuse_flag(const cli_command *command, const char *word, size_t length, ms_error *err) {
    for (const cli_flag *flag = cli_known_flags; flag->name; flag++)
        if ((flag->needs & command->takes) && is_typo(word, length, flag->name) && word[1] == flag->name[1])
            return ms_fail(err, MS_EINVAL, "unknown flag '%.*s'; did you mean '%s'?", (int)length, word, flag->name);
    if (!strstr(command->usage, "SCRIPT"))
        return ms_fail(err, MS_EINVAL, "%s does not take %.*s; see --help", command->name, (int)length, word);
    return ms_fail(err, MS_EINVAL, "%s does not take %.*s; a script's flags go after its name: moonshard %s SCRIPT %s",
                   command->name, (int)length, word, command->name, word);
}

static ms_status parse(const cli_command *command, cli_flags *flags, bool *help, ms_error *err) {
    while (flags->argc > 0 && flags->argv[0][0] == '-') {
        const char *word = next_word(flags);
        *help = strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
        if (*help || strcmp(word, "--") == 0)
            break;
        size_t length = strcspn(word, "=");
        const cli_flag *flag = cli_known_flags;
        while (flag->name && (strlen(flag->name) != length || strncmp(word, flag->name, length) != 0))
            flag++;
        if (!(flag->needs & command->takes))
            return refuse_flag(command, word, length, err);
        if (!word[length] && flags->argc == 0)
            return ms_fail(err, MS_EINVAL, "%s needs a value", word);
        MS_TRY(set(flags, (int)(flag - cli_known_flags), word[length] ? word + length + 1 : next_word(flags), err));
    }
    return MS_OK;
}

static ms_status settle_ranks(cli_flags *flags, ms_error *err) {
    static cli_hosts hosts;
    if (flags->hosts) {
        MS_TRY(cli_parse_hosts(flags->hosts, &hosts, err));
        int slots = cli_slots(&hosts);
        if (flags->ranks > slots)
            return ms_fail(err, MS_EINVAL, "-n %d is more than the %d ranks of --hosts; leave -n out", flags->ranks,
                           slots);
        if (flags->ranks == 0)
            flags->ranks = slots;
    }
    if (flags->restarts && flags->ranks == 0)
        flags->ranks = 1;
    if (flags->min_ranks && !flags->restarts)
        return ms_fail(err, MS_EINVAL, "--min-ranks needs --restarts; add it");
    if (flags->min_ranks > flags->ranks)
        return ms_fail(err, MS_EINVAL, "--min-ranks %d is more than the job's %d; lower it, or give -n or --hosts",
                       flags->min_ranks, flags->ranks);
    return MS_OK;
}

bool cli_parse_flags(const char *command, int argc, char **argv, cli_flags *flags, int *code) {
    *flags = (cli_flags){.argc = argc, .argv = argv};
    ms_error err;
    bool help = false;
    bool is_valid =
        parse(cli_find_command(command), flags, &help, &err) == MS_OK && (help || settle_ranks(flags, &err) == MS_OK);
    *code = is_valid ? 0 : cli_refuse(EXIT_USAGE, "%s", err.message);
    if (help)
        cli_help();
    return *code == 0 && !help;
}
