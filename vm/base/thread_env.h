/* A thread's locale and floating-point environment. A host may have a decimal comma, another rounding mode or traps;
 * setting them aside for the length of a call disturbs no other thread. */
#ifndef MS_THREAD_ENV_H
#define MS_THREAD_ENV_H

#include <fenv.h>
#include <locale.h>
#include <stdbool.h>

typedef struct ms_thread_env {
    locale_t locale;
    fenv_t floats;
} ms_thread_env;

void ms_thread_env_reset(ms_thread_env *saved); /* to the C locale and the default floating-point mode */
void ms_thread_env_restore(const ms_thread_env *saved);
void ms_thread_env_swap(ms_thread_env *other); /* accepts NULL */
bool ms_thread_env_is_default(void);           /* a quick test of the decimal point, the rounding and the traps */

#endif
