/* What the host has set for its process or its thread is left alone, and changes nothing inside. */
#include "tests/embed/support.h"

#include <fenv.h>
#include <libgen.h>
#include <locale.h>
#include <lualib.h>
#include <math.h>
#include <omp.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

/* Reads and writes numbers in flags, metrics, JSON, a checkpoint, output and messages. */
static const char WORK[] =
    "local folder = os.tmpname() os.remove(folder)\n"
    "local training = ms.training\n"
    "local function train(steps)\n"
    "  local args = training.parse({ '--num-layers', '1', '--hidden-size', '8', '--num-attention-heads', '2',\n"
    "    '--seq-length', '8', '--lr', '0.0125', '--train-iters', '3', '--exit-interval', steps, '--log-interval', "
    "'1',\n"
    "    '--metrics', folder .. '.jsonl', '--save', folder, '--load', folder, '--device', 'cpu' }, {})\n"
    "  local trainer = training.trainer(args, training.model(args))\n"
    "  training.run(trainer, training.datasets(args), training.plan(args))\n"
    "end\n"
    "train '2' train '3'\n"
    "local metrics = io.open(folder .. '.jsonl'):read('a'):gsub('\"step_ms\": ?[%d.e+-]+', '')\n"
    "os.remove(folder .. '.jsonl') require('moonshard.core').remove(folder)\n"
    "result = table.concat({ metrics, ms.json.encode(ms.json.decode '[0.1, 2.5e-3]'), tostring(ms.tensor { 1.5 } / "
    "7),\n"
    "  select(2, pcall(ms.optim.adamw, { lr = -0.5 })), select(2, pcall(ms.zeros, { 1 << 50 })):match 'asked[^,]*' }, "
    "'\\n')";

static char *result_of(lua_State *L) {
    lua_getglobal(L, "result");
    char *text = strdup(lua_tostring(L, -1));
    lua_pop(L, 1);
    return text;
}

static char *work(host *h) {
    open_host(h);
    RUN(*h, WORK);
    char *text = result_of(ms_lua_state(h->interp));
    ms_close(h->interp);
    return text;
}

static bool writes_commas(void) {
    char text[8];
    snprintf(text, sizeof text, "%.1f", 0.5);
    return strcmp(text, "0,5") == 0;
}

/* embed.mk compiles it beside this program. */
static void use_decimal_comma(void) {
    char self[4096] = "", folder[sizeof self + 16];
    cr_assert_gt(readlink("/proc/self/exe", self, sizeof self - 1), 0);
    snprintf(folder, sizeof folder, "%s/locales", dirname(self));
    setenv("LOCPATH", folder, true);
    cr_assert(setlocale(LC_ALL, "de_DE.UTF-8") && writes_commas());
}

static ms_status note_environment(ms_interp *interp, void *user, const ms_any *args, int n_args, ms_error *error) {
    (void)user, (void)args, (void)n_args;
    return ms_return(interp, ms_any_boolean(writes_commas() && fegetround() == FE_UPWARD), error);
}

Test(manners, a_decimal_comma_changes_nothing_that_is_read_or_written) {
    host h;
    char *want = work(&h);
    cr_assert(strstr(want, "\"step\": 3") && strstr(want, "0.0125") && strstr(want, "-0.5") && strstr(want, "4.0 PiB"),
              "%s", want);
    use_decimal_comma();
    char *got = work(&h);
    cr_assert_str_eq(got, want);
    cr_assert(strstr(h.output, "loss 5."), "%s", h.output);
    free(got);

    lua_State *L = luaL_newstate(); /* the host calls this one itself */
    luaL_openlibs(L);
    open_with(&h, (ms_options){.lua = L});
    cr_assert(luaL_loadbuffer(L, WORK, strlen(WORK), "=string") == LUA_OK && lua_pcall(L, 0, 0, 0) == LUA_OK, "%s",
              lua_tostring(L, -1));
    got = result_of(L);
    cr_assert_str_eq(got, want);
    cr_assert(strstr(h.output, "loss 5."), "%s", h.output);
    lua_close(L);

    FAILS(ms_open(&(ms_options){.size = sizeof(ms_options), .deadline = -0.5}, &h.interp, &err), MS_EINVAL, "-0.5");
    cr_assert(writes_commas());
    free(got);
    free(want);
}

Test(manners, a_callback_has_the_hosts_environment_and_a_script_cannot_change_it) {
    host h;
    use_decimal_comma();
    fesetround(FE_UPWARD);
    open_host(&h);
    OK(ms_register(h.interp, "has_environment", note_environment, NULL, &err));
    RUN(h, "print(has_environment(), 0.5, ('%.17g'):format(1 / 3), os.setlocale 'C', os.setlocale '')");
    cr_assert_str_eq(h.output, "true\t0.5\t0.33333333333333331\tC\tnil\n");
    RUN_FAILS(h, "error 'x'", MS_ELUA, "x");
    ms_close(h.interp);
    cr_assert(writes_commas() && fegetround() == FE_UPWARD && uselocale((locale_t)0) == LC_GLOBAL_LOCALE);
}

static void set_floating_point_environment(void) {
    feclearexcept(FE_ALL_EXCEPT);
    fesetround(FE_TOWARDZERO);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
#ifdef __SSE__
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040); /* flush to zero */
#endif
}

/* Long enough to be shared between the two threads. */
static void compute(host *h) {
    open_with(h, (ms_options){.threads = 2});
    RUN(*h, "local x = ms.arange(100000) % 3 print(((x - 1) / x):sum():item(), ms.log(-x):max():item() ~= 0)\n"
            "print(require('moonshard.core').hash(x / 7, x * 1e-42), 1e308 * 10)");
    ms_tensor *tensor;
    OK(ms_copy_in(h->interp, &(ms_array){.data = (double[]){0.1, 1e300}, .type = MS_FLOAT64, .ndim = 1, .shape = {2}},
                  &tensor, &err));
    OK(ms_call(h->interp, "print", (ms_any[]){ms_any_tensor(tensor)}, 1, NULL, 0, &err));
    ms_release(tensor);
    ms_close(h->interp);
}

static void get_modes(femode_t of_thread[2]) {
#pragma omp parallel for num_threads(2) schedule(static, 1)
    for (int i = 0; i < 2; i++) {
#ifdef __SSE__
        __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() & ~0x3fU); /* a mode here also holds the six status flags */
#endif
        fegetmode(&of_thread[i]);
    }
}

Test(manners, the_floating_point_mode_is_kept_and_changes_no_result) {
    host plain, odd;
    femode_t before[2], after[2];
    memset(before, 0, sizeof before);
    memset(after, 0, sizeof after);
    compute(&plain);

#pragma omp parallel num_threads(2)
    set_floating_point_environment();
    set_floating_point_environment(); /* Clang's OpenMP undoes a region's changes to this thread's */
    get_modes(before);
    feclearexcept(FE_ALL_EXCEPT);
    compute(&odd);
    int raised = fetestexcept(FE_ALL_EXCEPT);
    get_modes(after);
    fesetenv(FE_DFL_ENV);
    cr_assert_str_eq(odd.output, plain.output);
    cr_assert_eq(raised, 0);
    cr_assert_arr_eq(after, before, sizeof before);
}

static int thread_count(void) {
    struct stat tasks;
    cr_assert_eq(stat("/proc/self/task", &tasks), 0);
    return (int)tasks.st_nlink - 2;
}

Test(manners, no_more_threads_are_used_than_the_host_allows) {
    static const char code[] =
        "ms.matmul(ms.ones { 200, 200 }, ms.ones { 200, 200 })\n"
        "local path = os.tmpname() io.open(path .. '.jsonl', 'w'):write('{\"text\": \"a\"}'):close()\n"
        "ms.data.open(path .. '.jsonl', { cache = path .. '.cache' })\n"
        "for _, suffix in ipairs { '', '.jsonl', '.cache' } do require('moonshard.core').remove(path .. suffix) end";
    int before = thread_count();
    omp_set_num_threads(8);
    for (int threads = 1; threads <= 2; threads++) {
        host h;
        open_with(&h, (ms_options){.threads = threads});
        RUN(h, code);
        cr_assert_eq(thread_count(), before + threads - 1);
        ms_close(h.interp);
    }
    cr_assert_eq(omp_get_max_threads(), 8);
}

static void ignore(int number) {
    (void)number;
}

Test(manners, signal_handlers_and_the_mask_are_left_alone) {
    struct sigaction before[SIGSYS], after;
    sigset_t mask;
    signal(SIGINT, ignore);
    signal(SIGUSR1, ignore);
    for (int number = 1; number < SIGSYS; number++)
        sigaction(number, NULL, &before[number]);
    host h;
    free(work(&h));
    pthread_sigmask(SIG_SETMASK, NULL, &mask);
    for (int number = 1; number < SIGSYS; number++) {
        sigaction(number, NULL, &after);
        cr_assert(after.sa_handler == before[number].sa_handler && !sigismember(&mask, number), "signal %d", number);
    }
}
