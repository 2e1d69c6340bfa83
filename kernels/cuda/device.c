/* Opening a GPU, its memory and its queue. */
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/cuda_kernels.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { OLDEST_CAPABILITY = 80 };

ms_status ms_cuda_fail(cudaError_t code, const char *what, ms_error *err) {
    cudaGetLastError(); /* so that the host's own CUDA code does not meet our error */
    return ms_fail(err, code == cudaErrorMemoryAllocation ? MS_ENOMEM : MS_EDEVICE, "CUDA: %s, in %s",
                   cudaGetErrorString(code), what);
}

ms_status ms_cuda_enter(ms_cuda *d, ms_error *err) {
    MS_CUDA_TRY(cudaSetDevice(d->ordinal), err);
    return MS_OK;
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

ms_status ms_cuda_wait(ms_cuda *d, cudaStream_t stream, ms_error *err) {
    MS_TRY(ms_cuda_enter(d, err));
    for (double start = now();; sched_yield()) {
        cudaError_t state = cudaStreamQuery(stream);
        if (state != cudaSuccess && state != cudaErrorNotReady)
            return ms_cuda_fail(state, "work queued earlier", err);
        for (ms_cuda_watcher *w = d->watchers; w; w = w->next)
            MS_TRY(w->poll(w, err));
        if (state == cudaSuccess)
            return MS_OK;
        if (d->base.deadline > 0 && now() - start > d->base.deadline)
            return ms_fail(err, MS_ECOMM, "GPU %d has not finished its work after %g s; another rank may be stuck",
                           d->ordinal, d->base.deadline);
    }
}

static ms_status sync_queue(ms_device *device, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    return ms_cuda_wait(d, d->stream, err);
}

/* The runtime's calls that free memory wait for the GPU with no deadline, so a stuck GPU keeps its memory. */
static bool settle(ms_device *device) {
    ms_error ignored;
    ms_status status = sync_queue(device, &ignored);
    for (ms_cuda_watcher *w = ms_cuda_of(device)->watchers; w && status == MS_OK; w = w->next)
        status = w->drain(w, &ignored);
    return status != MS_ECOMM;
}

static size_t free_bytes(ms_device *device) {
    size_t available = 0, total = 0;
    ms_error ignored;
    if (ms_cuda_enter(ms_cuda_of(device), &ignored) != MS_OK || cudaMemGetInfo(&available, &total) != cudaSuccess)
        return 0;
    return available;
}

static ms_status alloc(ms_device *device, size_t bytes, void **out, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    MS_TRY(ms_cuda_enter(d, err));
    cudaError_t code = cudaMalloc(out, bytes ? bytes : 1);
    if (code == cudaSuccess)
        return MS_OK;
    if (ms_cuda_fail(code, "cudaMalloc", err) != MS_ENOMEM)
        return err->code;
    return ms_fail(err, MS_ENOMEM, "out of memory on GPU %d (%s): asked for %s with %s free", d->ordinal,
                   device->description, ms_bytes_str((double)bytes).text,
                   ms_bytes_str((double)free_bytes(device)).text);
}

static void release(ms_device *device, void *memory) {
    if (memory && settle(device))
        cudaFree(memory);
}

static ms_status alloc_staging(ms_device *device, size_t bytes, void **out, ms_error *err) {
    MS_TRY(ms_cuda_enter(ms_cuda_of(device), err));
    cudaError_t code = cudaMallocHost(out, bytes ? bytes : 1);
    if (code == cudaSuccess)
        return MS_OK;
    ms_cuda_fail(code, "cudaMallocHost", err);
    return ms_wrap(err, "cannot get %s of page-locked host memory", ms_bytes_str((double)bytes).text);
}

static void free_staging(ms_device *device, void *memory) {
    if (memory && settle(device))
        cudaFreeHost(memory);
}

static ms_status transfer(ms_device *device, void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                          ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    if (bytes == 0 || to == from)
        return MS_OK;
    MS_TRY(ms_cuda_enter(d, err));
    MS_CUDA_TRY(cudaMemcpyAsync(to, from, bytes, kind, d->stream), err);
    return MS_OK;
}

static ms_status upload(ms_device *d, void *to, const void *host, size_t bytes, ms_error *err) {
    return transfer(d, to, host, bytes, cudaMemcpyHostToDevice, err);
}

static ms_status download(ms_device *d, void *host, const void *from, size_t bytes, ms_error *err) {
    return transfer(d, host, from, bytes, cudaMemcpyDeviceToHost, err);
}

static ms_status copy(ms_device *d, void *to, const void *from, size_t bytes, ms_error *err) {
    return transfer(d, to, from, bytes, cudaMemcpyDeviceToDevice, err);
}

static ms_status zero(ms_device *device, void *memory, size_t bytes, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    if (bytes == 0)
        return MS_OK;
    MS_TRY(ms_cuda_enter(d, err));
    MS_CUDA_TRY(cudaMemsetAsync(memory, 0, bytes, d->stream), err);
    return MS_OK;
}

ms_status ms_cuda_scratch(ms_cuda *d, size_t bytes, void **out, ms_error *err) {
    if (!d->scratch || bytes > d->scratch_bytes) {
        release(&d->base, d->scratch);
        d->scratch = NULL;
        if (alloc(&d->base, bytes, &d->scratch, err) != MS_OK)
            return ms_wrap(err, "scratch memory");
        d->scratch_bytes = bytes;
    }
    *out = d->scratch;
    return MS_OK;
}

static void close_device(ms_device *device) {
    ms_cuda *d = ms_cuda_of(device);
    if (settle(device)) {
        ms_cuda_close_fused(d);
        ms_cuda_close_products(d);
        cudaFree(d->scratch);
        if (!d->options.stream)
            cudaStreamDestroy(d->stream);
    }
    free(d);
}

static const ms_device_ops ops = {
    .alloc = alloc,
    .free = release,
    .free_bytes = free_bytes,
    .alloc_staging = alloc_staging,
    .free_staging = free_staging,
    .upload = upload,
    .download = download,
    .copy = copy,
    .zero = zero,
    .sync = sync_queue,
    .connect = ms_cuda_connect,
    .close = close_device,
};

#define MEMBER(name, args) .name = ms_cuda_##name,
static const ms_kernels kernels = {.update = &ms_cuda_update_kernels, MS_KERNELS(MEMBER)};

static ms_status count_gpus(int *count, ms_error *err) {
    cudaError_t code = cudaGetDeviceCount(count);
    if (code == cudaSuccess && *count > 0)
        return MS_OK;
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0 || code == cudaErrorStubLibrary)
        return ms_fail(err, MS_EDEVICE, "no NVIDIA driver is installed; install one, or use the device 'cpu'");
    if (code == cudaErrorInsufficientDriver)
        return ms_fail(err, MS_EDEVICE,
                       "the NVIDIA driver is for CUDA %d.%d, but this build needs CUDA %d; update the driver, or "
                       "rebuild with an older toolkit",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (code == cudaSuccess || code == cudaErrorNoDevice)
        return ms_fail(err, MS_EDEVICE,
                       "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES, or use the device 'cpu'");
    return ms_cuda_fail(code, "cudaGetDeviceCount", err);
}

static ms_status start(ms_cuda *d, ms_error *err) {
    struct cudaDeviceProp gpu;
    if (d->options.stream)
        MS_CUDA_TRY(cudaGetDevice(&d->ordinal), err);
    MS_CUDA_TRY(cudaGetDeviceProperties(&gpu, d->ordinal), err);
    snprintf(d->base.description, sizeof d->base.description, "%.128s", gpu.name);
    d->capability = gpu.major * 10 + gpu.minor;
    d->multiprocessors = gpu.multiProcessorCount;
    d->shared_limit = gpu.sharedMemPerBlockOptin;
    if (d->capability < OLDEST_CAPABILITY)
        return ms_fail(err, MS_EDEVICE, "GPU %d (%s) has compute capability %d.%d; 8.0 (A100) or later is needed",
                       d->ordinal, d->base.description, gpu.major, gpu.minor);
    MS_TRY(ms_cuda_enter(d, err));
    d->stream = d->options.stream;
    if (!d->stream)
        MS_CUDA_TRY(cudaStreamCreateWithFlags(&d->stream, cudaStreamNonBlocking), err);
    d->base.ordinal = d->ordinal;
    d->base.queue = d->stream;
    return MS_OK;
}

ms_status ms_cuda_open(const ms_device_options *options, ms_device **out, ms_error *err) {
    int count = 0;
    MS_TRY(count_gpus(&count, err));
    ms_cuda *d = calloc(1, sizeof *d);
    if (!d)
        return ms_no_memory(err);
    d->base = (ms_device){.ops = &ops, .kernels = &kernels, .name = "cuda"};
    d->options = *options;
    d->ordinal = options->local_rank % count;
    if (start(d, err) != MS_OK) {
        free(d);
        return err->code;
    }
    *out = &d->base;
    return MS_OK;
}
