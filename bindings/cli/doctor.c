/* moonshard doctor: what this machine offers, with a short test of each part. Alone it looks at the host and then
 * starts ranks; those ranks, or any that a launcher started, test the exchange between them. */
#include "bindings/cli/cli.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cuda_loader.h"
#include "vm/device/kernels.h"

#include <cblas.h>
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <limits.h>
#include <link.h>
#include <lua.h>
#include <mpi.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

enum { SIDE = 40, ELEMENTS = SIDE * SIDE, PATIENCE = 60 /* seconds */ };

static const char RANK_TEST[] =
    "local ms = require 'moonshard'\n"
    "local function test(label, device)\n"
    "  ms.init { device = device }\n"
    "  if device ~= 'cpu' and ms.device() == 'cpu' then return end\n"
    "  local program, ranks = ms.Program(), ms.world_size()\n"
    "  local _ <close> = ms.program_guard(program)\n"
    "  local x = ms.all_reduce(ms.full({ 1000 }, ms.rank() + 1))\n"
    "  local sum = ms.Executor():run(program, { fetch = { x } })\n"
    "  for _, value in ipairs(sum:totable()) do assert(value == ranks * (ranks + 1) / 2, 'a wrong sum') end\n"
    "  ms.print(('%-10s ok      an all-reduce between %d ranks'):format(label, ranks))\n"
    "end\n"
    "test('CPU ranks', 'cpu')\n"
    "test('GPU ranks', 'auto')\n";

static void MS_PRINTF(3, 4) say(const char *part, const char *verdict, const char *format, ...) {
    va_list values;
    va_start(values, format);
    printf("%-10s %-7s ", part, verdict);
    vprintf(format, values);
    putchar('\n');
    fflush(stdout);
    va_end(values);
}

static bool verdict(const char *part, ms_status status, const char *description, const ms_error *err) {
    if (status == MS_OK)
        say(part, "ok", "%s", description);
    else
        say(part, "FAILED", "%s: %s", description, err->message);
    return status == MS_OK;
}

/* ---- Self-tests: a matrix of small whole numbers is squared, which is exact ---- */

static void make_matrix(float *x) {
    for (int i = 0; i < ELEMENTS; i++)
        x[i] = (float)(i % 7 - 3);
}

static ms_status check_square(const float *x, const float *square, float scale, ms_error *err) {
    for (int i = 0; i < ELEMENTS; i++) {
        float sum = 0;
        for (int k = 0; k < SIDE; k++)
            sum += x[i / SIDE * SIDE + k] * x[k * SIDE + i % SIDE];
        if (square[i] != scale * sum)
            return ms_fail(err, MS_EDEVICE, "a matrix product gave %g for %g", square[i], scale * sum);
    }
    return MS_OK;
}

/* A product and one of our own kernels, which doubles it. */
static ms_status square_on(ms_device *d, float *memory, const float *x, float *result, ms_error *err) {
    float *square = memory + ELEMENTS;
    ms_matrix matrix = {.data = memory, .pitch = SIDE};
    ms_matmul_args product = {
        .batch = 1, .m = SIDE, .n = SIDE, .k = SIDE, .a = matrix, .b = matrix, .out.data = square, .out_pitch = SIDE};
    ms_strided flat = {.data = square, .strides = {1}};
    ms_map_args twice = {.fn = MS_FN_AFFINE, .ndim = 1, .dims = {ELEMENTS}, .out = flat, .in = {flat}, .a = 2};
    MS_TRY(d->ops->upload(d, memory, x, sizeof(float[ELEMENTS]), err));
    MS_TRY(d->kernels->matmul(d, &product, err));
    MS_TRY(d->kernels->map(d, &twice, err));
    MS_TRY(d->ops->download(d, result, square, sizeof(float[ELEMENTS]), err));
    return d->ops->sync(d, err);
}

static bool test_device(const char *part, ms_device *d) {
    float x[ELEMENTS], result[ELEMENTS];
    make_matrix(x);
    char description[sizeof d->description + sizeof(ms_text) + 8];
    snprintf(description, sizeof description, "%s, %s free", d->description,
             ms_bytes_str((double)d->ops->free_bytes(d)).text);
    ms_error err;
    void *memory = NULL;
    d->deadline = PATIENCE;
    ms_status status = d->ops->alloc(d, 2 * sizeof x, &memory, &err);
    if (status == MS_OK)
        status = square_on(d, memory, x, result, &err);
    d->ops->free(d, memory);
    return verdict(part, status == MS_OK ? check_square(x, result, 2, &err) : status, description, &err);
}

/* OpenBLAS picks its kernels by the processor's model, and takes one that is newer than itself for a very old one. */
static void check_blas_core(void) {
#ifdef __x86_64__
    static const char WITH_FMA[] = "Haswell Zen Excavator SkylakeX Cooperlake SapphireRapids";
    const char *(*core)(void);
    *(void **)&core = dlsym(RTLD_DEFAULT, "openblas_get_corename");
    if (core && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && !strcasestr(WITH_FMA, core()))
        say("BLAS", "slow",
            "OpenBLAS mistakes this processor for a %s, without AVX2; set OPENBLAS_CORETYPE=Haswell. %s", core(),
            "Only MOONSHARD_CPU=portable uses it here");
#endif
}

static bool test_blas(void) {
    float x[ELEMENTS], square[ELEMENTS];
    make_matrix(x);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, SIDE, SIDE, SIDE, 1, x, SIDE, x, SIDE, 0, square, SIDE);
    const char *(*describe)(void);
    *(void **)&describe = dlsym(RTLD_DEFAULT, "openblas_get_config");
    Dl_info file = {.dli_fname = "linked in"};
    dladdr(dlsym(RTLD_DEFAULT, "cblas_sgemm"), &file);
    ms_error err;
    return verdict("BLAS", check_square(x, square, 1, &err), describe ? describe() : file.dli_fname, &err);
}

/* ---- Versions ---- */

static void show_host(void) {
    struct utsname system;
    uname(&system);
    say("Moonshard", "", "%s, with " LUA_RELEASE, ms_version());
    say("System", "", "%s %s on %s, glibc %s", system.sysname, system.release, system.machine, gnu_get_libc_version());
#ifdef __x86_64__
#define FEATURE(name) __builtin_cpu_supports(name) ? " " name : ""
    say("Features", "", "sse2%s%s%s%s%s", FEATURE("avx"), FEATURE("avx2"), FEATURE("fma"), FEATURE("avx512f"),
        FEATURE("avx512bw"));
#endif
}

static void show_mpi(void) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(version, &length);
    say("MPI", "", "%.*s", (int)strcspn(version, ",\n"), version);
}

/* Whatever of NVIDIA's is in the process, since which file was found matters as much as its version. */
static void show_gpu_library(const char *path) {
    static const struct {
        const char *part, *file, *function;
        bool returns_it;
        int major_unit, minor_unit;
    } libraries[] = {
        {"Driver", "/libcuda.so", "cuDriverGetVersion", false, 1000, 10},
        {"CUDA", "/libcudart.so", "cudaRuntimeGetVersion", false, 1000, 10},
        {"cuBLASLt", "/libcublasLt.so", "cublasLtGetVersion", true, 10000, 100},
        {"cuDNN", "/libcudnn.so", "cudnnGetVersion", true, 10000, 100},
        {"NCCL", "/libnccl.so", "ncclGetVersion", false, 10000, 100},
    };
    for (int i = 0; i < MS_COUNT(libraries); i++) {
        void *library = strstr(path, libraries[i].file) ? dlopen(path, RTLD_LAZY) : NULL;
        void *function = library ? dlsym(library, libraries[i].function) : NULL;
        int version = 0;
        if (!function)
            continue;
        if (libraries[i].returns_it)
            version = (int)((size_t(*)(void))function)();
        else
            ((int (*)(int *))function)(&version);
        say(libraries[i].part, "", "%d.%d, %s", version / libraries[i].major_unit,
            version % libraries[i].major_unit / libraries[i].minor_unit, path);
    }
}

static int count_gpus(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    void *function = driver ? dlsym(driver, "cuDeviceGetCount") : NULL;
    int count = 1;
    if (function)
        ((int (*)(int *))function)(&count);
    return count;
}

static bool test_gpus(ms_device *cpu) {
    bool healthy = true;
    for (int gpu = 0; gpu == 0 || gpu < count_gpus(); gpu++) {
        char part[24];
        snprintf(part, sizeof part, "GPU %d", gpu);
        ms_device *d;
        ms_error err;
        ms_status status = ms_open_device("cuda", cpu, &(ms_device_options){.local_rank = gpu}, &d, &err);
        if (status == MS_EDEVICE && gpu == 0) {
            say("GPU", "none", "%s", err.message);
            return true;
        }
        healthy &= status == MS_OK ? test_device(part, d) : verdict(part, status, "opening it", &err);
        if (status == MS_OK)
            d->ops->close(d);
    }
    if (!dlopen("libnccl.so.2", RTLD_LAZY))
        say("NCCL", "",
            "not on the library path; only several GPUs need it, and the test of ranks shows if they have it");
    for (const struct link_map *file = _r_debug.r_map; file; file = file->l_next)
        show_gpu_library(file->l_name);
    return healthy;
}

static bool test_host(const cli_flags *flags) {
    show_host();
    ms_device *cpu;
    ms_error err;
    ms_status status = ms_cpu_open(&(ms_device_options){.threads = flags->threads}, &cpu, &err);
    if (status != MS_OK)
        return verdict("CPU", status, "opening it", &err);
    bool healthy = test_device("CPU", cpu);
    healthy &= test_blas();
    check_blas_core();
    healthy &= test_gpus(cpu);
    cpu->ops->close(cpu);
    show_mpi();
    return healthy;
}

int cli_doctor(int argc, char **argv) {
    cli_flags flags;
    int code = 0;
    if (!cli_parse_flags("doctor", argc, argv, &flags, &code))
        return code;
    if (flags.argc > 0)
        return cli_refuse(EXIT_USAGE, "doctor takes only flags, but was given '%s'; see --help", flags.argv[0]);
    bool alone = ms_find_origin().size == 1;
    bool healthy = !alone || test_host(&flags);
    if (alone && flags.ranks == 0)
        flags.ranks = 2;
    if (flags.deadline == 0)
        flags.deadline = PATIENCE;

    cli_session session;
    ms_error err;
    if (cli_become_rank("doctor", argc, argv, &flags, &code) && cli_open(&session, &flags, &code))
        code = cli_close(&session, ms_run_string(session.interp, RANK_TEST, &err), &err);
    if (alone && code != 0)
        say("Ranks", "FAILED", "the test on %d ranks ended with status %d", flags.ranks, code);
    return healthy ? code : EXIT_FAILURE;
}
