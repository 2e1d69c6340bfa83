/* The hosts of --hosts, and which of them answer. */
#include "bindings/cli/restart.h"
#include "vm/ranks/wait.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { AT_ONCE = 64, TRIES = 2 };                 /* launchers that start together sometimes trip over each other */
enum { LEAST_PATIENCE = 10, MOST_PATIENCE = 60 }; /* seconds; between these, the deadline */

/* A launcher hands a name to ssh, and a shell may see it too. So it can be neither an option nor a command. */
static const char NAME_BYTES[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";

static bool parse_host(const char *text, size_t length, cli_host *host) {
    size_t name = strspn(text, NAME_BYTES), digits = text[name] == ':' ? strspn(text + name + 1, "0123456789") : 0;
    if (name == 0 || name >= sizeof host->name || text[0] == '-' || digits == 0 || digits > 4 ||
        name + 1 + digits != length)
        return false;
    *host = (cli_host){.slots = (int)strtol(text + name + 1, NULL, 10)};
    memcpy(host->name, text, name);
    return host->slots > 0;
}

ms_status cli_parse_hosts(const char *text, cli_hosts *hosts, ms_error *err) {
    hosts->count = 0;
    for (size_t length;; text += length + 1) {
        length = strcspn(text, ",");
        cli_host host;
        if (!parse_host(text, length, &host))
            return ms_fail(err, MS_EINVAL,
                           "--hosts takes names and their ranks, as in a:4,b:4, not '%.*s'; a name has letters, "
                           "digits, '.', '_' and '-'",
                           (int)length, text);
        for (int i = 0; i < hosts->count; i++)
            if (strcmp(hosts->at[i].name, host.name) == 0)
                return ms_fail(err, MS_EINVAL, "--hosts has '%s' twice; give it once, with all its ranks", host.name);
        if (cli_slots(hosts) + host.slots > CLI_MOST_RANKS)
            return ms_fail(err, MS_EINVAL, "--hosts has more than %d ranks", CLI_MOST_RANKS);
        hosts->at[hosts->count++] = host;
        if (!text[length])
            return MS_OK;
    }
}

int cli_slots(const cli_hosts *hosts) {
    int slots = 0;
    for (int i = 0; i < hosts->count; i++)
        slots += hosts->at[i].is_lost ? 0 : hosts->at[i].slots;
    return slots;
}

/* In a process group of its own, so that its ssh can be ended with it. */
static pid_t start_probe(cli_host host, const cli_flags *flags) {
    pid_t probe = fork();
    if (probe > 0)
        setpgid(probe, probe);
    if (probe != 0)
        return probe;
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        dup2(nothing, stream);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    host.is_lost = false;
    cli_exec_mpirun(&(cli_start){.command = "--version", .ranks = 1, .hosts = &host, .host_count = 1}, flags);
}

static void probe_together(const cli_host *hosts, int count, const cli_flags *flags, bool *answered) {
    double patience = flags->deadline ? fmin(fmax(flags->deadline, LEAST_PATIENCE), MOST_PATIENCE) : MOST_PATIENCE;
    pid_t probes[AT_ONCE] = {0};
    int tries[AT_ONCE] = {0};
    double since = ms_now();
    for (bool busy = true; busy; usleep(10000)) {
        bool too_late = ms_now() - since > patience || cli_pending_stop() != 0;
        busy = false;
        for (int i = 0; i < count; i++) {
            int status;
            if (probes[i] > 0 && too_late)
                kill(-probes[i], SIGKILL);
            if (probes[i] > 0 && waitpid(probes[i], &status, too_late ? 0 : WNOHANG) == probes[i]) {
                answered[i] = status == 0;
                probes[i] = 0;
            }
            if (probes[i] <= 0 && !answered[i] && !too_late && tries[i]++ < TRIES)
                probes[i] = start_probe(hosts[i], flags);
            busy |= probes[i] > 0;
        }
    }
}

int cli_probe_hosts(cli_hosts *hosts, const cli_flags *flags) {
    bool answered[CLI_MOST_RANKS] = {0};
    for (int first = 0; first < hosts->count; first += AT_ONCE) {
        int count = hosts->count - first < AT_ONCE ? hosts->count - first : AT_ONCE;
        probe_together(hosts->at + first, count, flags, answered + first);
    }
    int changes = 0;
    for (int i = 0; i < hosts->count && cli_pending_stop() == 0; i++) {
        cli_host *host = &hosts->at[i];
        if (host->is_lost == answered[i]) {
            cli_refuse(0, "host %s %s", host->name, answered[i] ? "is back" : "does not answer, and is left out");
            host->is_lost = !answered[i];
            changes++;
        }
    }
    return changes;
}
