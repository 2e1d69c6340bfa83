#include "vm/base/thread_env.h"

#include <langinfo.h>

void ms_thread_env_reset(ms_thread_env *saved) {
    fegetenv(&saved->floats);
    fesetenv(FE_DFL_ENV);
    saved->locale = uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0)); /* a constant in glibc, so never freed */
}

void ms_thread_env_restore(const ms_thread_env *saved) {
    uselocale(saved->locale);
    fesetenv(&saved->floats);
}

void ms_thread_env_swap(ms_thread_env *other) {
    if (!other)
        return;
    ms_thread_env present;
    ms_thread_env_reset(&present);
    ms_thread_env_restore(other);
    *other = present;
}

bool ms_thread_env_is_default(void) {
    return *nl_langinfo(RADIXCHAR) == '.' && fegetround() == FE_TONEAREST && fegetexcept() == 0;
}
