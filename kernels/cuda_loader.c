#include "kernels/cuda_loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char OBJECT[] = "libmoonshard_cuda.so";
static const char DRIVER[] = "libcuda.so.1";

static ms_status path_beside_this_code(char path[PATH_MAX], ms_error *err) {
    Dl_info symbol;
    struct link_map *file = NULL;
    char self[PATH_MAX];
    if (!dladdr1(OBJECT, &symbol, (void **)&file, RTLD_DL_LINKMAP) ||
        !realpath(file->l_name[0] ? file->l_name : "/proc/self/exe", self))
        return ms_fail(err, MS_EDEVICE, "cannot tell where Moonshard is installed; set MOONSHARD_CUDA_OBJECT to %s",
                       OBJECT);
    *strrchr(self, '/') = '\0';
    if (snprintf(path, PATH_MAX, "%s/%s", self, OBJECT) >= PATH_MAX)
        return ms_fail(err, MS_EDEVICE, "the path of %s in %s is too long", OBJECT, self);
    return MS_OK;
}

/* The driver comes first: asking for it is instant, while loading CUDA's libraries maps hundreds of megabytes. */
static ms_status find_own_object(char path[PATH_MAX], ms_error *err) {
    MS_TRY(path_beside_this_code(path, err));
    if (access(path, F_OK) != 0)
        return ms_fail(err, MS_EDEVICE, "this build has no CUDA back end (%s is missing); build with nvcc on the PATH",
                       path);
    if (!dlopen(DRIVER, RTLD_LAZY | RTLD_LOCAL))
        return ms_fail(err, MS_EDEVICE, "no NVIDIA driver is installed (%s)", dlerror());
    return MS_OK;
}

static ms_status open_cuda(const ms_device_options *options, ms_device **out, ms_error *err) {
    char own[PATH_MAX];
    const char *path = getenv("MOONSHARD_CUDA_OBJECT");
    if (!path || !path[0]) {
        MS_TRY(find_own_object(own, err));
        path = own;
    } else if (access(path, F_OK) != 0) {
        return ms_fail(err, MS_EDEVICE, "MOONSHARD_CUDA_OBJECT names %s, which does not exist", path);
    }

    void *object = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!object)
        return ms_fail(err, MS_EDEVICE,
                       "cannot load the CUDA back end (%s); it needs CUDA's libraries and NCCL on LD_LIBRARY_PATH",
                       dlerror());
    ms_device_opener *opener;
    *(void **)&opener = dlsym(object, "ms_cuda_open");
    if (!opener)
        return ms_fail(err, MS_EDEVICE, "%s is not Moonshard's CUDA back end: it lacks ms_cuda_open", path);
    return opener(options, out, err);
}

ms_status ms_open_device(const char *name, ms_device *host, const ms_device_options *options, ms_device **out,
                         ms_error *err) {
    static const char *const names[] = {"auto", "cpu", "cuda"};
    bool automatic = strcmp(name, "auto") == 0;
    if (automatic || strcmp(name, "cuda") == 0) {
        ms_status status = open_cuda(options, out, err);
        if (status != MS_EDEVICE)
            return status;
        if (!automatic)
            return ms_wrap(err, "device 'cuda' is not available, though 'cpu' is");
    } else if (strcmp(name, "cpu") != 0) {
        return ms_fail(err, MS_EINVAL, "device '%s' is not one of 'auto', 'cpu' and 'cuda'%s", name,
                       ms_suggest(name, names, MS_COUNT(names)).text);
    }
    *out = host;
    return MS_OK;
}
