/* The flags that the commands share. They end at the first other word, so a script's own flags pass through. */
#include "bindings/cli/cli.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS, THREADS, DEADLINE, HELP, SHORT_HELP, STEPS, LISTEN, PROFILE, FLAG_COUNT };
enum { MOST = 1024 }; /* ranks that -n starts, threads and steps */

static const char *const names[FLAG_COUNT] = {"-n", "--threads", "--deadline", "--help",
                                              "-h", "--steps",   "--listen",   "--profile"};
static const int needs[FLAG_COUNT] = {
    [RANKS] = CLI_TAKES_JOB,   [THREADS] = CLI_TAKES_JOB,   [DEADLINE] = CLI_TAKES_JOB,
    [STEPS] = CLI_TAKES_STEPS, [LISTEN] = CLI_TAKES_LISTEN, [PROFILE] = CLI_TAKES_PROFILE};

static ms_status set(cli_flags *flags, int flag, const char *text, ms_error *err) {
    if (flag == LISTEN || flag == PROFILE) {
        *(flag == LISTEN ? &flags->listen : &flags->profile) = text;
        return *text ? MS_OK : ms_fail(err, MS_EINVAL, "%s takes a path", names[flag]);
    }
    char *end;
    double value = strtod(text, &end);
    bool positive = !*end && value > 0;
    if (flag == DEADLINE) {
        flags->deadline = value;
        return positive ? MS_OK
                        : ms_fail(err, MS_EINVAL, "--deadline takes a positive number of seconds, not '%s'", text);
    }
    if (!positive || value > MOST || value != floor(value))
        return ms_fail(err, MS_EINVAL, "%s takes a whole number from 1 to %d, not '%s'", names[flag], MOST, text);
    *(flag == RANKS ? &flags->ranks : flag == STEPS ? &flags->steps : &flags->threads) = (int)value;
    return MS_OK;
}

static const char *next_word(cli_flags *flags) {
    flags->argc--;
    return *flags->argv++;
}

static ms_status parse(cli_flags *flags, int takes, bool *help, ms_error *err) {
    while (flags->argc > 0 && flags->argv[0][0] == '-' && !*help) {
        const char *word = next_word(flags);
        if (strcmp(word, "--") == 0)
            break;
        size_t length = strcspn(word, "=");
        int flag = 0;
        while (flag < FLAG_COUNT && (strlen(names[flag]) != length || strncmp(word, names[flag], length) != 0))
            flag++;
        if (flag == FLAG_COUNT)
            return ms_fail(err, MS_EINVAL, "unknown flag '%s' (a script's own flags go after its name)%s", word,
                           ms_suggest(word, names, FLAG_COUNT).text);
        if (needs[flag] & ~takes)
            return ms_fail(err, MS_EINVAL, "this command does not take %s; see --help", names[flag]);
        if (flag == HELP || flag == SHORT_HELP)
            *help = true;
        else if (word[length] || flags->argc > 0)
            MS_TRY(set(flags, flag, word[length] ? word + length + 1 : next_word(flags), err));
        else
            return ms_fail(err, MS_EINVAL, "%s needs a value", word);
    }
    return MS_OK;
}

bool cli_parse_flags(int argc, char **argv, int takes, cli_flags *flags, int *code) {
    *flags = (cli_flags){.argc = argc, .argv = argv};
    ms_error err;
    bool help = false;
    *code = parse(flags, takes, &help, &err) == MS_OK ? 0 : cli_refuse(EXIT_USAGE, "%s", err.message);
    if (help)
        cli_help();
    return *code == 0 && !help;
}
