#include "kernels/cuda_loader.h"

#include "vm/base/beside.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char OBJECT[] = "libmoonshard_cuda.so";
static const char DRIVER[] = "libcuda.so.1";

static ms_status find_object(char path[PATH_MAX], bool *is_own, ms_error *err) {
    const char *chosen = getenv("MOONSHARD_CUDA_OBJECT");
    *is_own = !chosen || !chosen[0];
    if (!*is_own) {
        snprintf(path, PATH_MAX, "%s", chosen);
        return MS_OK;
    }
    if (!ms_path_beside_code(OBJECT, path))
        return ms_fail(err, MS_EDEVICE, "cannot tell where Moonshard is installed; set MOONSHARD_CUDA_OBJECT to %s",
                       OBJECT);
    if (access(path, F_OK) != 0)
        return ms_fail(err, MS_EDEVICE, "this build has no CUDA back end (%s is missing); build with nvcc on the PATH",
                       path);
    return MS_OK;
}

bool ms_has_cuda_back_end(void) {
    char path[PATH_MAX];
    bool is_own;
    return find_object(path, &is_own, &(ms_error){0}) == MS_OK;
}

/* Its number does not tell which GPU a rank has, since a scheduler may show each rank only its own. */
static void describe_slot(void *object, ms_device *gpu) {
    int (*get_slot)(char *text, int length, int ordinal);
    *(void **)&get_slot = dlsym(object, "cudaDeviceGetPCIBusId");
    char slot[24];
    size_t used = strlen(gpu->description);
    if (get_slot && get_slot(slot, sizeof slot, gpu->ordinal) == 0)
        snprintf(gpu->description + used, sizeof gpu->description - used, " at %s", slot);
}

ms_status ms_open_cuda(const ms_device_options *options, ms_device **out, ms_error *err) {
    char path[PATH_MAX];
    bool is_own;
    MS_TRY(find_object(path, &is_own, err));
    if (access(path, F_OK) != 0)
        return ms_fail(err, MS_EDEVICE, "MOONSHARD_CUDA_OBJECT names %s, which does not exist", path);
    /* The driver comes first: asking for it is instant, while loading CUDA's libraries maps hundreds of megabytes. */
    if (is_own && !dlopen(DRIVER, RTLD_LAZY | RTLD_LOCAL))
        return ms_fail(err, MS_EDEVICE, "no NVIDIA driver is installed (%s)", dlerror());

    void *object = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!object)
        return ms_fail(err, MS_EDEVICE,
                       "cannot load the CUDA back end (%s); it needs CUDA's libraries and NCCL on LD_LIBRARY_PATH",
                       dlerror());
    ms_device_opener *opener;
    *(void **)&opener = dlsym(object, "ms_cuda_open");
    if (!opener)
        return ms_fail(err, MS_EDEVICE, "%s is not Moonshard's CUDA back end: it lacks ms_cuda_open", path);
    MS_TRY(opener(options, out, err));
    describe_slot(object, *out);
    return MS_OK;
}

ms_status ms_open_device(const char *name, ms_device *host, const ms_device_options *options, ms_device **out,
                         ms_error *err) {
    if (strcmp(name, "cuda") == 0) {
        ms_status status = ms_open_cuda(options, out, err);
        return status == MS_EDEVICE ? ms_wrap(err, "device 'cuda' is not available, though 'cpu' is") : status;
    }
    if (strcmp(name, "cpu") != 0)
        return ms_fail(err, MS_EINVAL, "unknown device '%s'; use 'cpu' or 'cuda'", name);
    *out = host;
    return MS_OK;
}
