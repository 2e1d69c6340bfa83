#ifndef MS_INTERRUPT_H
#define MS_INTERRUPT_H

#include "vm/base/error.h"

#include <stdatomic.h>
#include <stdbool.h>

/* Fails if the flag is set, and clears it: the failure is the answer to the request. */
static inline ms_status ms_check_interrupt(atomic_bool *interrupt, ms_error *err) {
    return atomic_exchange(interrupt, false) ? ms_fail(err, MS_EINTERRUPT, "interrupted") : MS_OK;
}

#endif
