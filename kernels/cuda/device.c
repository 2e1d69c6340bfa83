/* Opening a GPU, and its memory. */
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/cudnn.h"
#include "kernels/cuda/proofs.h"
#include "kernels/cuda/queue.h"

#include <stdio.h>
#include <stdlib.h>

enum { OLDEST_CAPABILITY = 80 };

ms_status ms_cuda_fail(cudaError_t code, const char *what, ms_error *err) {
    cudaGetLastError(); /* so that the host's own CUDA code does not meet our error */
    return ms_fail(err, code == cudaErrorMemoryAllocation ? MS_ENOMEM : MS_EDEVICE, "CUDA: %s, in %s",
                   cudaGetErrorString(code), what);
}

static ms_status sync_queue(ms_device *device, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    return ms_cuda_wait(d, d->stream, err);
}

static size_t free_bytes(ms_device *device) {
    size_t available = 0, total = 0;
    ms_error ignored;
    if (ms_cuda_select(ms_cuda_of(device), &ignored) != MS_OK || cudaMemGetInfo(&available, &total) != cudaSuccess)
        return 0;
    return available;
}

/* Before a call that a graph cannot hold, and that may wait for the GPU with no deadline. */
static ms_status make_way(ms_cuda *d, const char *what, ms_error *err) {
    MS_TRY(ms_cuda_stall(d, what, err));
    return d->queue->watchers ? ms_cuda_drain(d, err) : ms_cuda_enter(d, err);
}

static ms_status alloc(ms_device *device, size_t bytes, void **out, ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    MS_TRY(make_way(d, "an allocation", err));
    cudaError_t code = cudaMalloc(out, bytes ? bytes : 1);
    if (code == cudaSuccess)
        return MS_OK;
    if (ms_cuda_fail(code, "cudaMalloc", err) != MS_ENOMEM)
        return err->code;
    return ms_fail(err, MS_ENOMEM, "out of memory on GPU %d (%s): asked for %s with %s free", d->base.ordinal,
                   device->description, ms_bytes_str((double)bytes).text,
                   ms_bytes_str((double)free_bytes(device)).text);
}

static void release(ms_device *device, void *memory) {
    if (memory && ms_cuda_settle(ms_cuda_of(device)))
        cudaFree(memory);
}

static ms_status alloc_staging(ms_device *device, size_t bytes, void **out, ms_error *err) {
    MS_TRY(make_way(ms_cuda_of(device), "an allocation", err));
    cudaError_t code = cudaMallocHost(out, bytes ? bytes : 1);
    if (code == cudaSuccess)
        return MS_OK;
    ms_cuda_fail(code, "cudaMallocHost", err);
    return ms_wrap(err, "cannot get %s of page-locked host memory", ms_bytes_str((double)bytes).text);
}

static void free_staging(ms_device *device, void *memory) {
    if (memory && ms_cuda_settle(ms_cuda_of(device)))
        cudaFreeHost(memory);
}

/* A copy from or to pageable memory may keep the host in the driver until the stream has reached it. */
static ms_status reach_host(ms_cuda *d, const void *host, ms_error *err) {
    struct cudaPointerAttributes about;
    MS_CUDA_TRY(cudaPointerGetAttributes(&about, host), err);
    if (about.type == cudaMemoryTypeHost)
        return MS_OK;
    MS_TRY(ms_cuda_stall(d, "a copy of pageable memory", err));
    return d->queue->watchers ? ms_cuda_wait(d, d->stream, err) : MS_OK;
}

static ms_status transfer(ms_device *device, void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                          ms_error *err) {
    ms_cuda *d = ms_cuda_of(device);
    if (bytes == 0 || to == from)
        return MS_OK;
    MS_TRY(ms_cuda_enter(d, err));
    if (kind != cudaMemcpyDeviceToDevice)
        MS_TRY(reach_host(d, kind == cudaMemcpyHostToDevice ? from : to, err));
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
        MS_TRY(ms_cuda_stall(d, "the growth of scratch memory", err));
        MS_TRY(ms_cuda_drain(d, err));
        ms_cuda_drop_graphs(d);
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
    if (ms_cuda_settle(d)) {
        ms_cudnn_close(d->cudnn);
        cudaFree(d->done_rows);
        ms_cuda_close_products(d);
        ms_cuda_close_ffts(d);
        cudaFree(d->scratch);
    }
    ms_cuda_close_queue(d);
    ms_cuda_close_proofs(d);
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
        MS_CUDA_TRY(cudaGetDevice(&d->base.ordinal), err);
    MS_CUDA_TRY(cudaGetDeviceProperties(&gpu, d->base.ordinal), err);
    snprintf(d->base.description, sizeof d->base.description, "%.128s", gpu.name);
    d->capability = gpu.major * 10 + gpu.minor;
    d->multiprocessors = gpu.multiProcessorCount;
    d->shared_limit = gpu.sharedMemPerBlockOptin;
    if (d->capability < OLDEST_CAPABILITY)
        return ms_fail(err, MS_EDEVICE, "GPU %d (%s) has compute capability %d.%d; 8.0 (A100) or later is needed",
                       d->base.ordinal, d->base.description, gpu.major, gpu.minor);
    /* A capture of a host's stream would swallow what its other threads queue there. */
    if (!d->options.plain_launches && !d->options.stream)
        d->base.replay = &ms_cuda_replay_ops;
    return ms_cuda_open_queue(d, err);
}

ms_status ms_cuda_open(const ms_device_options *options, ms_device **out, ms_error *err) {
    int count = 0;
    MS_TRY(count_gpus(&count, err));
    ms_cuda *d = calloc(1, sizeof *d);
    if (!d)
        return ms_no_memory(err);
    d->base = (ms_device){.ops = &ops, .kernels = &kernels, .name = "cuda"};
    d->options = *options;
    d->base.ordinal = options->local_rank % count;
    if (ms_cuda_open_proofs(d, err) != MS_OK || start(d, err) != MS_OK) {
        ms_cuda_close_queue(d);
        ms_cuda_close_proofs(d);
        free(d);
        return err->code;
    }
    *out = &d->base;
    return MS_OK;
}
