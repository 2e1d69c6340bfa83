/* Chooses a group's transport: NCCL when each member has its own GPU, which NCCL demands, and else host memory. */
#include "kernels/cuda/comm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef enum transport { AUTOMATIC, HOST, NCCL_LOOPBACK, TRANSPORT_COUNT } transport;
static const char *const transport_names[TRANSPORT_COUNT] = {"auto", "host", "nccl-loopback"};

typedef struct member {
    cudaUUID_t gpu;
    int32_t wish; /* a transport */
} member;

static ms_status read_wish(int32_t *wish, ms_error *err) {
    const char *name = getenv("MOONSHARD_CUDA_TRANSPORT");
    for (*wish = AUTOMATIC; *wish < TRANSPORT_COUNT; ++*wish)
        if (!name || !name[0] || strcmp(name, transport_names[*wish]) == 0)
            return MS_OK;
    return ms_fail(err, MS_EINVAL, "MOONSHARD_CUDA_TRANSPORT is '%s'; use 'auto', 'host' or 'nccl-loopback'", name);
}

static ms_status meet(ms_cuda *d, ms_comm *host, member *members, ms_error *err) {
    member *self = &members[host->rank];
    struct cudaDeviceProp gpu;
    MS_TRY(read_wish(&self->wish, err));
    MS_CUDA_TRY(cudaGetDeviceProperties(&gpu, d->base.ordinal), err);
    self->gpu = gpu.uuid;
    ms_collective gather = {
        .kind = MS_ALL_GATHER, .dtype = MS_I32, .in = self, .out = members, .count = sizeof *self / sizeof(int32_t)};
    return ms_comm_run(host, &gather, err);
}

static ms_status agree(const member *members, int size, transport *chosen, ms_error *err) {
    bool shared = false;
    for (int i = 1; i < size; i++) {
        if (members[i].wish != members[0].wish)
            return ms_fail(err, MS_EMISMATCH,
                           "MOONSHARD_CUDA_TRANSPORT is '%s' on one rank and '%s' on another; set it to the same value "
                           "on every rank",
                           transport_names[members[0].wish], transport_names[members[i].wish]);
        for (int j = 0; j < i && !shared; j++)
            shared = memcmp(&members[i].gpu, &members[j].gpu, sizeof members->gpu) == 0;
    }
    *chosen = members[0].wish == AUTOMATIC && shared ? HOST : (transport)members[0].wish;
    return MS_OK;
}

/* NCCL accepts two ranks on one GPU if they seem to be on different hosts. Slow, and only good for checking. */
static ms_status pose_as_a_host(ms_error *err) {
    char host[32];
    snprintf(host, sizeof host, "moonshard-%ld", (long)getpid());
    const char *const settings[][2] = {
        {"NCCL_HOSTID", host},     {"NCCL_NET", "Socket"},    {"NCCL_SOCKET_IFNAME", "lo"},
        {"NCCL_P2P_DISABLE", "1"}, {"NCCL_SHM_DISABLE", "1"}, {"NCCL_IB_DISABLE", "1"},
        {"NCCL_NVLS_ENABLE", "0"}, {"NCCL_RAS_ENABLE", "0"},  {"NCCL_MNNVL_ENABLE", "0"},
    };
    for (int i = 0; i < MS_COUNT(settings); i++)
        if (setenv(settings[i][0], settings[i][1], 1) != 0)
            return ms_no_memory(err);
    return MS_OK;
}

ms_status ms_cuda_connect(ms_device *device, ms_comm *host, ms_comm **out, ms_error *err) {
    member *members = calloc((size_t)host->size, sizeof *members);
    if (!members)
        return ms_no_memory(err);
    transport chosen = AUTOMATIC;
    ms_status status = meet(ms_cuda_of(device), host, members, err);
    if (status == MS_OK)
        status = agree(members, host->size, &chosen, err);
    free(members);
    MS_TRY(status);

    if (chosen == HOST)
        return ms_staged_connect(device, host, out, err);
    if (chosen == NCCL_LOOPBACK)
        MS_TRY(pose_as_a_host(err));
    if (ms_nccl_connect(ms_cuda_of(device), host, out, err) != MS_OK)
        return ms_wrap(err, "cannot start NCCL (set MOONSHARD_CUDA_TRANSPORT=host to run without it, more slowly)");
    return MS_OK;
}
