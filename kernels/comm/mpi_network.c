/* Opens the network, and carries lockstep's messages. */
#include "kernels/comm/mpi_private.h"

#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* A message's bytes, kept until MPI has sent them. */
typedef struct envelope {
    struct envelope *next;
    MPI_Request request;
    char bytes[MS_MAX_MESSAGE];
} envelope;

ms_status ms_mpi_check(ms_mpi_network *n, int code, ms_error *err) {
    if (code == MPI_SUCCESS)
        return MS_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, text, &length);
    n->base.broken = true;
    return ms_fail(err, MS_ECOMM, "MPI failed on rank %d: %s", n->base.rank, text);
}

static ms_status reclaim_envelopes(ms_mpi_network *n, ms_error *err) {
    for (envelope **link = &n->in_flight; *link;) {
        envelope *e = *link;
        int sent;
        MS_TRY(ms_mpi_check(n, MPI_Test(&e->request, &sent, MPI_STATUS_IGNORE), err));
        if (sent) {
            *link = e->next;
            e->next = n->spare;
            n->spare = e;
        } else {
            link = &e->next;
        }
    }
    return MS_OK;
}

static ms_status post(ms_network *network, int to, const void *message, size_t bytes, ms_error *err) {
    ms_mpi_network *n = (ms_mpi_network *)network;
    while (!n->spare) { /* a rank that is out of memory must still be able to say so, and one envelope is its own */
        MS_TRY(reclaim_envelopes(n, err));
        if (!n->spare)
            n->spare = calloc(1, sizeof *n->spare);
    }
    envelope *e = n->spare;
    memcpy(e->bytes, message, bytes);
    MS_TRY(ms_mpi_check(n, MPI_Isend(e->bytes, (int)bytes, MPI_BYTE, to, MS_LOCKSTEP_TAG, n->comm, &e->request), err));
    n->spare = e->next;
    e->next = n->in_flight;
    n->in_flight = e;
    return MS_OK;
}

static ms_status poll(ms_network *network, int from, void *message, bool *found, ms_error *err) {
    ms_mpi_network *n = (ms_mpi_network *)network;
    int arrived;
    MS_TRY(ms_mpi_check(n, MPI_Iprobe(from, MS_LOCKSTEP_TAG, n->comm, &arrived, MPI_STATUS_IGNORE), err));
    *found = arrived;
    if (!arrived)
        return MS_OK;
    return ms_mpi_check(
        n, MPI_Recv(message, MS_MAX_MESSAGE, MPI_BYTE, from, MS_LOCKSTEP_TAG, n->comm, MPI_STATUS_IGNORE), err);
}

static void free_envelopes(envelope *e) {
    for (envelope *next; e; e = next) {
        next = e->next;
        free(e);
    }
}

static void release(ms_network *network) {
    ms_mpi_network *n = (ms_mpi_network *)network;
    int ended; /* as when a C++ host's destructor runs after its MPI_Finalize */
    MPI_Finalized(&ended);
    if (ended) {
        free_envelopes(n->in_flight);
    } else {
        reclaim_envelopes(n, &(ms_error){0});
        /* A send cannot be taken back, so an envelope for a lost rank is left to MPI. */
        for (envelope *e = n->in_flight; e; e = e->next)
            MPI_Request_free(&e->request);
        if (n->comm != MPI_COMM_NULL && !network->broken)
            MPI_Comm_free(&n->comm);
    }
    free_envelopes(n->spare);
    free(n);
}

/* This rank's share of the cores that it may run on, whether or not the launcher has bound it. */
static ms_status share_cores(ms_mpi_network *n, MPI_Comm host, ms_error *err) {
    cpu_set_t mine;
    CPU_ZERO(&mine);
    sched_getaffinity(0, sizeof mine, &mine);
    int users[CPU_SETSIZE];
    for (int core = 0; core < CPU_SETSIZE; core++)
        users[core] = CPU_ISSET(core, &mine) != 0;
    MS_TRY(ms_mpi_check(n, MPI_Allreduce(MPI_IN_PLACE, users, CPU_SETSIZE, MPI_INT, MPI_SUM, host), err));
    int crowd = 1;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &mine) && users[core] > crowd)
            crowd = users[core];
    int share = CPU_COUNT(&mine) > crowd ? CPU_COUNT(&mine) / crowd : 1;
    /* The same everywhere, because replicas that round alike stay equal. */
    return ms_mpi_check(n, MPI_Allreduce(&share, &n->base.cores, 1, MPI_INT, MPI_MIN, n->comm), err);
}

static ms_status join(ms_mpi_network *n, MPI_Comm comm, ms_error *err) {
    MS_TRY(ms_mpi_check(n, MPI_Comm_dup(comm, &n->comm), err));
    MPI_Comm_set_errhandler(n->comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(n->comm, &n->base.rank);
    MPI_Comm_size(n->comm, &n->base.size);
    MPI_Comm host;
    MS_TRY(ms_mpi_check(n, MPI_Comm_split_type(n->comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host), err));
    MPI_Comm_rank(host, &n->base.local_rank);
    MPI_Comm_size(host, &n->base.local_size);
    ms_status status = share_cores(n, host, err);
    MPI_Comm_free(&host);
    return status;
}

ms_status ms_mpi_agree(MPI_Comm comm, ms_status mine, ms_error *err) {
    int rank, failed;
    MPI_Comm_rank(comm, &rank);
    failed = mine == MS_OK ? INT_MAX : rank;
    MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MIN, comm);
    if (failed == INT_MAX)
        return MS_OK;
    MPI_Bcast(err, sizeof *err, MPI_BYTE, failed, comm);
    return failed == rank ? err->code : ms_wrap(err, "rank %d", failed);
}

ms_status ms_mpi_open(MPI_Comm comm, ms_network **out, ms_error *err) {
    static const ms_network_ops ops = {.connect = ms_mpi_connect, .post = post, .poll = poll, .free = release};
    int started, ended, joins_two_groups;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (!started || ended)
        return ms_fail(err, MS_EINVAL, "MPI is not running; open Moonshard between MPI_Init and MPI_Finalize");
    if (comm == MPI_COMM_NULL || MPI_Comm_test_inter(comm, &joins_two_groups) != MPI_SUCCESS || joins_two_groups)
        return ms_fail(err, MS_EINVAL, "Moonshard needs an intracommunicator that includes this process");

    ms_mpi_network *n = malloc(sizeof *n);
    envelope *spare = calloc(1, sizeof *spare);
    if (ms_mpi_agree(comm, n && spare ? MS_OK : ms_no_memory(err), err) != MS_OK || !n) {
        free(n);
        free(spare);
        return err->code;
    }
    *n = (ms_mpi_network){.base.ops = &ops,
                          .comm = MPI_COMM_NULL,
                          .spare = spare,
                          .unbuffered = getenv("MOONSHARD_UNBUFFERED_SENDS") != NULL};
    ms_status status = join(n, comm, err);
    if (status == MS_OK)
        *out = &n->base;
    else
        release(&n->base);
    return status;
}
