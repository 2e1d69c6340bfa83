/* A host may have a decimal comma, another rounding mode or floating-point traps. All are the calling thread's own, so
 * setting them aside for the length of a call disturbs no other thread. */
#include "bindings/embed/interp.h"

void ms_swap_habits(ms_habits *other) {
    if (!other)
        return;
    fenv_t floats;
    fegetenv(&floats);
    fesetenv(&other->floats);
    other->floats = floats;
    other->locale = uselocale(other->locale);
}

void ms_interp_enter(ms_interp *interp, ms_habits *host) {
    fegetenv(&host->floats);
    fesetenv(FE_DFL_ENV);
    host->locale = uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0)); /* a constant, in glibc and musl */
    if (interp) {
        host->outer = interp->host;
        interp->host = host;
    }
}

void ms_interp_leave(ms_interp *interp, ms_habits *host) {
    if (interp)
        interp->host = host->outer;
    uselocale(host->locale);
    fesetenv(&host->floats);
}
