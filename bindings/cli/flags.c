/* The flags that the commands share. They end at the first other word, so a script's own flags pass through. */
#include "bindings/cli/cli.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS, THREADS, DEADLINE, HELP, SHORT_HELP, STEPS, FLAG_COUNT };
enum { MOST = 1024 }; /* ranks that -n starts, threads and steps */

static const char *const names[FLAG_COUNT] = {"-n", "--threads", "--deadline", "--help", "-h", "--steps"};

static ms_status set(cli_flags *flags, int flag, const char *text, ms_error *err) {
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

/* Takes the first `known` of the names. */
static ms_status parse(cli_flags *flags, int known, bool *help, ms_error *err) {
    while (flags->argc > 0 && flags->argv[0][0] == '-' && !*help) {
        const char *word = next_word(flags);
        if (strcmp(word, "--") == 0)
            break;
        size_t length = strcspn(word, "=");
        int flag = 0;
        while (flag < known && (strlen(names[flag]) != length || strncmp(word, names[flag], length) != 0))
            flag++;
        if (flag == known)
            return ms_fail(err, MS_EINVAL, "unknown flag '%s' (a script's own flags go after its name)%s", word,
                           ms_suggest(word, names, known).text);
        if (flag == HELP || flag == SHORT_HELP)
            *help = true;
        else if (word[length] || flags->argc > 0)
            MS_TRY(set(flags, flag, word[length] ? word + length + 1 : next_word(flags), err));
        else
            return ms_fail(err, MS_EINVAL, "%s needs a value", word);
    }
    return MS_OK;
}

static bool read_flags(int argc, char **argv, int known, cli_flags *flags, int *code) {
    *flags = (cli_flags){.argc = argc, .argv = argv};
    ms_error err;
    bool help = false;
    *code = parse(flags, known, &help, &err) == MS_OK ? 0 : cli_refuse(EXIT_USAGE, "%s", err.message);
    if (help)
        cli_help();
    return *code == 0 && !help;
}

bool cli_parse_flags(int argc, char **argv, cli_flags *flags, int *code) {
    return read_flags(argc, argv, STEPS, flags, code);
}

bool cli_parse_check_flags(int argc, char **argv, cli_flags *flags, int *code) {
    return read_flags(argc, argv, FLAG_COUNT, flags, code);
}
