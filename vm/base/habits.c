#include "vm/base/habits.h"

#include <langinfo.h>

void ms_set_habits_aside(ms_habits *saved) {
    fegetenv(&saved->floats);
    fesetenv(FE_DFL_ENV);
    saved->locale = uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0)); /* a constant in glibc, so never freed */
}

void ms_restore_habits(const ms_habits *saved) {
    uselocale(saved->locale);
    fesetenv(&saved->floats);
}

void ms_swap_habits(ms_habits *other) {
    if (!other)
        return;
    ms_habits present;
    ms_set_habits_aside(&present);
    ms_restore_habits(other);
    *other = present;
}

bool ms_has_habits(void) {
    return *nl_langinfo(RADIXCHAR) != '.' || fegetround() != FE_TONEAREST || fegetexcept() != 0;
}
