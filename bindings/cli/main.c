#include "bindings/cli/cli.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { JOB = CLI_TAKES_RANKS | CLI_TAKES_JOB };

const cli_command cli_commands[] = {
    {"run", "[FLAGS] SCRIPT [ARGS...]", "run a Lua file or a built-in script", cli_run,
     .takes = JOB | CLI_TAKES_LISTEN | CLI_TAKES_PROFILE | CLI_TAKES_RESTARTS},
    {"check", "-n RANKS SCRIPT [ARGS...]", "compare a script's losses and gradients with one rank's", cli_check,
     .takes = JOB | CLI_TAKES_STEPS},
    {"plan", "-n RANKS SCRIPT [ARGS...]", "predict a script's memory, traffic and time on any cluster", cli_plan,
     .module = "moonshard.plan"},
    {"repl", "[FLAGS] [SCRIPT [ARGS...]]", "one prompt for every rank; also plain 'moonshard'", cli_repl,
     .takes = JOB | CLI_TAKES_LISTEN},
    {"attach", "SOCKET", "a prompt in a job that was started with --listen", .run = cli_attach},
    {"launch", "-n RANKS PROGRAM [ARGS...]", "start another MPI program with the same settings", cli_launch,
     .takes = CLI_TAKES_RANKS},
    {"download", "ORG/NAME [FLAGS]", "fetch a model into Hugging Face's cache, for --load ORG/NAME", cli_download,
     .module = "moonshard.commands.download"},
    {"convert", "FROM TO --to FORMAT", "convert a Moonshard, Hugging Face or Megatron model",
     .module = "moonshard.commands.convert"},
    {"inspect", "PATH", "describe a checkpoint or a model's files", .module = "moonshard.commands.inspect"},
    {"tokenize", "--input FILE... [FLAGS]", "turn text or JSON Lines into Megatron's .bin and .idx",
     .module = "moonshard.commands.tokenize"},
    {"doctor", "[FLAGS]", "print versions, and test the CPU, BLAS, GPUs and MPI", cli_doctor, .takes = JOB},
    {0},
};

const cli_command *cli_find_command(const char *name) {
    for (const cli_command *command = cli_commands; command->name; command++)
        if (strcmp(name, command->name) == 0)
            return command;
    return NULL;
}

void cli_help(void) {
    if (ms_find_origin().rank != 0)
        return;
    puts("Moonshard trains neural networks across many processes from a Lua script.\n");
    for (const cli_command *command = cli_commands; command->name; command++)
        printf("  moonshard %-8s %-27s %s\n", command->name, command->usage, command->summary);
    puts("  moonshard --help | --version\n\nFlags, which come before SCRIPT:");
    for (const cli_flag *flag = cli_known_flags; flag->name; flag++)
        printf("  %s %-*s %s\n", flag->name, 18 - (int)strlen(flag->name), flag->value, flag->help);
    puts("\nBuilt-in scripts, whose own flags come after their name (moonshard run SCRIPT --help):");
    for (int i = 0; ms_script_name(i); i++)
        printf("  %s\n", ms_script_name(i));
}

int cli_refuse(int code, const char *format, ...) {
    if (ms_find_origin().rank != 0) {
        sleep(1); /* a launcher kills the first rank, printed or not, as soon as another fails */
        return code;
    }
    va_list args;
    va_start(args, format);
    fputs("moonshard: ", stderr);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
    return code;
}

bool cli_is_script(const char *word) {
    for (int i = 0; ms_script_name(i); i++)
        if (strcmp(word, ms_script_name(i)) == 0)
            return true;
    const char *extension = strrchr(word, '.');
    return extension && strcmp(extension, ".lua") == 0;
}

static int refuse_command(const char *word) {
    const char *names[MS_COUNT(cli_commands) - 1];
    for (int i = 0; i < MS_COUNT(names); i++)
        names[i] = cli_commands[i].name;
    ms_text hint = ms_suggest(word, names, MS_COUNT(names));
    if (*hint.text && !cli_is_script(word))
        return cli_refuse(EXIT_USAGE, "unknown command '%s'%s", word, hint.text);
    return cli_refuse(EXIT_USAGE, "unknown command '%s'; for a script use 'moonshard run %s', or see --help", word,
                      word);
}

/* Those of the prompt, unless a command follows them. */
static int start_with_flags(int argc, char **argv) {
    bool wants_help = argc > 0 && (strcmp(argv[0], "--help") == 0 || strcmp(argv[0], "-h") == 0);
    for (int i = 1; i < argc && !wants_help && !cli_is_script(argv[i]); i++)
        if (cli_find_command(argv[i]))
            return cli_refuse(EXIT_USAGE, "flags go after the command, as in 'moonshard %s %s ...'", argv[i], argv[0]);
    return cli_repl(argc, argv);
}

int main(int argc, char **argv) {
    argc = cli_prepare(argc, argv);
    const char *word = argc > 1 ? argv[1] : "-";
    if (strcmp(word, "--version") == 0) {
        printf("moonshard %s\n", ms_version());
        return 0;
    }
    if (strcmp(word, "--complete") == 0)
        return cli_complete(argc - 2, argv + 2);
    if (word[0] == '-')
        return start_with_flags(argc - 1, argv + 1);
    const cli_command *command = cli_find_command(word);
    if (!command)
        return refuse_command(word);
    return command->run ? command->run(argc - 2, argv + 2) : cli_tool(argc - 1, argv + 1);
}
