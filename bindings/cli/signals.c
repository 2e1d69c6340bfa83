/* What signals mean to a rank. A loop that saves is asked to stop; any other script is interrupted, or dies. */
#include "bindings/cli/cli.h"
#include "bindings/cli/world.h"
#include "bindings/embed/interp.h"

#include <signal.h>

static ms_interp *_Atomic target;
static atomic_bool stopping; /* SIGTERM and SIGHUP often come twice; the second must not cut the save short */

static void on_signal(int number) {
    ms_interp *interp = target;
    if (!interp)
        return;
    if (number != SIGUSR1) /* this signal, or the next, may end the process where it stands */
        cli_bar_stop();
    bool terminates = number == SIGTERM || number == CLI_RELAYED_TERM || number == SIGHUP;
    if (number == SIGUSR1 || atomic_load(&interp->ctx->stoppable)) {
        atomic_store(&interp->ctx->stop, true);
        atomic_store(&stopping, stopping || terminates);
    } else if (!terminates) {
        ms_interrupt(interp); /* NOLINT(bugprone-signal-handler): it only sets flags */
    } else if (!stopping && number == SIGHUP) {
        signal(SIGHUP, SIG_DFL);
        raise(SIGHUP);
    } else if (!stopping) {
        cli_die_of_sigterm();
    }
}

void cli_direct_signals(ms_interp *interp) {
    target = interp;
    struct sigaction once = {.sa_handler = on_signal, .sa_flags = (int)SA_RESETHAND};
    struct sigaction always = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &once, NULL);
    sigaction(CLI_RELAYED_INT, &once, NULL);
    sigaction(SIGUSR1, &always, NULL);
    sigaction(SIGTERM, &always, NULL);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* as it is under nohup */
        sigaction(SIGHUP, &always, NULL);
    if (cli_started_by_us())
        sigaction(CLI_RELAYED_TERM, &always, NULL);
}
