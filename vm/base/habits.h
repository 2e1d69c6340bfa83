/* A host may have a decimal comma, another rounding mode or floating-point traps. These are each thread's own, so
 * setting them aside for the length of a call disturbs no other thread. */
#ifndef MS_HABITS_H
#define MS_HABITS_H

#include <fenv.h>
#include <locale.h>
#include <stdbool.h>

typedef struct ms_habits {
    locale_t locale;
    fenv_t floats;
} ms_habits;

void ms_set_habits_aside(ms_habits *saved); /* for the C locale and the default floating-point mode */
void ms_restore_habits(const ms_habits *saved);
void ms_swap_habits(ms_habits *other); /* accepts NULL */
bool ms_has_habits(void);              /* a quick test for any of the three above */

#endif
