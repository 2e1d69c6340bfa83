/* When a job starts again, and on how many ranks. stdlib/restart.lua finds the save that it goes on from. */
#include "bindings/cli/restart.h"
#include "vm/ranks/wait.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_REPEATS = 3 }; /* twice at one step may be chance, since a kill most often meets a save or a start */
enum { LEAST_START = 30, USUAL_START = 600 }; /* seconds that MPI gets to join the ranks */
enum { EXIT_UNFINISHED = 75, GO_ON = -1 };

typedef struct history {
    const cli_flags *flags;
    cli_hosts hosts;
    cli_news news;
    int restarts, repeats;
    long failed_step;
    double began;
    char brief[CLI_MEMO_BYTES + 64];
} history;

/* The most that the hosts and the script's layout allow; 0, and a message, if that is too few. */
static int choose_ranks(const history *h) {
    int wanted = h->flags->ranks, slots = h->hosts.count > 0 ? cli_slots(&h->hosts) : wanted, unit = h->news.unit;
    int ranks = slots >= wanted ? wanted : slots / unit * unit;
    if (ranks < h->flags->min_ranks && slots > 0)
        return cli_refuse(0, "the hosts that answer can run %d of the job's ranks, and --min-ranks is %d", ranks,
                          h->flags->min_ranks);
    if (ranks == 0 && slots > 0)
        return cli_refuse(0, "the hosts that answer have room for %d rank%s, and the job's layout needs %d", slots,
                          slots == 1 ? "" : "s", unit);
    if (ranks == 0)
        return cli_refuse(0, "no host answers; without --restarts, the launcher says why");
    return ranks;
}

static int run_once(history *h, cli_start *start) {
    cli_news *news = &h->news;
    memset(news, 0, offsetof(cli_news, unit));
    news->start_by = ms_now() + (h->flags->deadline ? fmax(h->flags->deadline, LEAST_START) : USUAL_START);
    snprintf(h->brief, sizeof h->brief, "%c%d %d %.0f%s", CLI_BRIEF_MARK, start->ranks, h->flags->ranks,
             ms_now() - h->began, news->memos);
    start->brief = h->flags->restarts ? h->brief : NULL;
    int code;
    if (cli_fork_mpirun(true, h->flags->restarts ? news : NULL, &code))
        cli_exec_mpirun(start, h->flags);
    return code;
}

static ms_text when(long step) {
    ms_text out = {"before its first step"};
    if (step > 0)
        snprintf(out.text, sizeof out.text, "at step %ld", step);
    return out;
}

static void report_failure(const cli_news *news, int code) {
    const char *host = news->rank >= 0 && *news->hosts[news->rank] ? news->hosts[news->rank] : "an unknown host";
    if (news->end == CLI_RANK_KILLED)
        cli_refuse(0, "rank %d on %s was killed by signal %d (%s) %s", news->rank, host, news->signal,
                   strsignal(news->signal), when(news->step).text);
    else if (news->end == CLI_RANK_SILENT && news->rank >= 0)
        cli_refuse(0, "rank %d on %s stopped answering %s", news->rank, host, when(news->step).text);
    else if (news->end == CLI_RANK_SILENT)
        cli_refuse(0, "the ranks lost touch with each other %s", when(news->step).text);
    else if (news->end == CLI_LATE_START)
        cli_refuse(0, "the ranks did not all start within the deadline");
    else
        cli_refuse(0, "the launcher exited with code %d, and no rank reported an error", code);
}

/* After SIGUSR1, whoever sent it will want to give the command again. */
static int code_of_stop(int number) {
    return number == SIGUSR1 ? EXIT_UNFINISHED : 128 + number;
}

/* The job's exit code after a start that did not succeed, or GO_ON. */
static int judge(history *h, int ranks, int code) {
    const cli_news *news = &h->news;
    bool has_failed = cli_has_failed(news);
    if (news->asked_by != 0 && !(has_failed && news->asked_by == SIGUSR1))
        return code;
    if (news->end == CLI_OWN_END) /* a job that began short of hosts has only now told of its layout */
        return ranks < h->flags->ranks && ranks % news->unit != 0 ? GO_ON : code;
    report_failure(news, code);
    if (news->asked_by != 0)
        return code_of_stop(news->asked_by);
    if (h->restarts == h->flags->restarts)
        return cli_refuse(code, "the job has used up --restarts %d", h->restarts);

    if (cli_probe_hosts(&h->hosts, h->flags) > 0) {
        h->repeats = 0;
    } else if (!news->has_started && !has_failed) {
        return code;
    } else if (has_failed) {
        h->repeats = news->step == h->failed_step ? h->repeats + 1 : 1;
        h->failed_step = news->step;
    }
    if (h->repeats == MOST_REPEATS)
        return cli_refuse(code, "the job has failed %d times in a row %s, so it is not started again%s", h->repeats,
                          when(news->step).text, news->signal == SIGKILL ? "; it may run out of memory there" : "");
    h->restarts++;
    return GO_ON;
}

static int run_until_done(history *h, cli_start *start) {
    cli_hold_signals(true);
    cli_probe_hosts(&h->hosts, h->flags);
    for (;;) {
        if (cli_pending_stop() != 0)
            return code_of_stop(cli_pending_stop());
        start->ranks = choose_ranks(h);
        if (start->ranks == 0)
            return EXIT_FAILURE;
        if (h->restarts > 0)
            cli_refuse(0, "restart %d of %d, on %d of %d ranks", h->restarts, h->flags->restarts, start->ranks,
                       h->flags->ranks);
        else if (start->ranks < h->flags->ranks)
            cli_refuse(0, "starting on %d of %d ranks", start->ranks, h->flags->ranks);
        int code = run_once(h, start);
        if (code != 0)
            code = judge(h, start->ranks, code);
        if (code != GO_ON)
            return code;
    }
}

int cli_run_on_hosts(cli_start start, const cli_flags *flags) {
    history *h = calloc(1, sizeof *h);
    if (!h)
        return cli_refuse(EXIT_FAILURE, "out of memory");
    h->flags = flags, h->began = ms_now(), h->news.unit = 1;
    ms_error err;
    if (flags->hosts)
        cli_parse_hosts(flags->hosts, &h->hosts, &err); /* cli_parse_flags has checked them */
    start.hosts = h->hosts.at, start.host_count = h->hosts.count;
    int code = flags->restarts ? run_until_done(h, &start) : run_once(h, &start);
    free(h);
    return code;
}
