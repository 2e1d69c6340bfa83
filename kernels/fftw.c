#include "kernels/fftw.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

enum { FORWARD = -1, BACKWARD = 1, DESTROY_INPUT = 1, ESTIMATE = 1 << 6 }; /* as in fftw3.h */

typedef void *real_planner(int size, float *in, float *out, unsigned flags);
typedef void *complex_planner(int size, float *in, float *out, int sign, unsigned flags);
typedef void executor(void *plan, float *in, float *out);

struct ms_fftw_plan {
    ms_fft_kind kind;
    int64_t size;
    void *handle;
    executor *execute;
    ms_fftw_plan *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for these two, and for FFTW's planner */
static void *library;
static ms_fftw_plan *plans;

/* The library for threads brings in the main one, and can keep its planner safe from a host that plans too. */
static ms_status load(ms_error *err) {
    library = dlopen("libfftw3f_threads.so.3", RTLD_NOW | RTLD_LOCAL);
    void (*make_safe)(void) = library ? (void (*)(void))dlsym(library, "fftwf_make_planner_thread_safe") : NULL;
    if (make_safe)
        make_safe();
    if (!library && !(library = dlopen("libfftw3f.so.3", RTLD_NOW | RTLD_LOCAL)))
        return ms_fail(err, MS_EDEVICE,
                       "Fourier transforms on the cpu need FFTW (%s); install libfftw3-single3, or conda's fftw",
                       dlerror());
    return MS_OK;
}

static ms_status make_plan(ms_fftw_plan *p, ms_error *err) {
    static const char *const names[][2] = {[MS_FFT_FROM_REAL] = {"fftwf_plan_dft_r2c_1d", "fftwf_execute_dft_r2c"},
                                           [MS_FFT_TO_REAL] = {"fftwf_plan_dft_c2r_1d", "fftwf_execute_dft_c2r"},
                                           [MS_FFT_FORWARD] = {"fftwf_plan_dft_1d", "fftwf_execute_dft"},
                                           [MS_FFT_BACKWARD] = {"fftwf_plan_dft_1d", "fftwf_execute_dft"}};
    void *planner = dlsym(library, names[p->kind][0]);
    p->execute = (executor *)dlsym(library, names[p->kind][1]);
    if (!planner || !p->execute)
        return ms_fail(err, MS_EDEVICE, "libfftw3f.so.3 lacks %s; install FFTW 3", names[p->kind][planner != NULL]);
    size_t floats = (2 * (size_t)p->size / MS_FFTW_ALIGNMENT + 1) * MS_FFTW_ALIGNMENT;
    float *in = aligned_alloc(MS_FFTW_ALIGNMENT, 2 * floats * sizeof(float));
    if (!in)
        return ms_no_memory(err);
    if (p->kind == MS_FFT_FROM_REAL || p->kind == MS_FFT_TO_REAL)
        p->handle = ((real_planner *)planner)((int)p->size, in, in + floats, ESTIMATE | DESTROY_INPUT);
    else
        p->handle = ((complex_planner *)planner)(
            (int)p->size, in, in + floats, p->kind == MS_FFT_FORWARD ? FORWARD : BACKWARD, ESTIMATE | DESTROY_INPUT);
    free(in);
    return p->handle ? MS_OK : ms_fail(err, MS_EDEVICE, "FFTW cannot plan a transform of length %d", (int)p->size);
}

static ms_status find(ms_fft_kind kind, int64_t size, const ms_fftw_plan **out, ms_error *err) {
    for (*out = plans; *out; *out = (*out)->next)
        if ((*out)->kind == kind && (*out)->size == size)
            return MS_OK;
    if (!library)
        MS_TRY(load(err));
    ms_fftw_plan *p = malloc(sizeof *p);
    if (!p)
        return ms_no_memory(err);
    *p = (ms_fftw_plan){.kind = kind, .size = size, .next = plans};
    ms_status status = make_plan(p, err);
    if (status == MS_OK)
        *out = plans = p;
    else
        free(p);
    return status;
}

ms_status ms_fftw_find(ms_fft_kind kind, int64_t size, const ms_fftw_plan **out, ms_error *err) {
    pthread_mutex_lock(&lock);
    ms_status status = find(kind, size, out, err);
    pthread_mutex_unlock(&lock);
    return status;
}

void ms_fftw_run(const ms_fftw_plan *plan, float *in, float *out) {
    plan->execute(plan->handle, in, out);
}
