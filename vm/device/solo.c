#include "vm/device/solo.h"

#include <stdlib.h>

typedef struct solo {
    ms_comm base;
    ms_device *device;
} solo;

ms_status ms_collective_check(const ms_comm *c, const ms_collective *call, ms_error *err) {
    bool pairwise = call->kind == MS_SEND || call->kind == MS_RECV;
    if ((pairwise || call->kind == MS_BROADCAST) && (call->peer < 0 || call->peer >= c->size))
        return ms_fail(err, MS_EINVAL, "there is no member %d in a group of %d; members count from 0", call->peer,
                       c->size);
    if (pairwise && call->peer == c->rank)
        return ms_fail(err, MS_EINVAL, "member %d cannot send to or receive from itself; name another peer", c->rank);
    if ((call->kind == MS_ALL_REDUCE || call->kind == MS_REDUCE_SCATTER) && call->reduction > MS_PRODUCT)
        return ms_fail(err, MS_EINVAL, "a collective reduces by sum, max, min or product");
    for (int member = 0; member < c->size; member++)
        if (ms_piece(call, call->in_counts, member) < 0 || ms_piece(call, call->out_counts, member) < 0)
            return ms_fail(err, MS_EINVAL, "a collective was given a negative count for member %d", member);
    int64_t kept = ms_piece(call, call->in_counts, c->rank), taken = ms_piece(call, call->out_counts, c->rank);
    if (call->kind == MS_ALL_TO_ALL && kept != taken)
        return ms_fail(err, MS_EINVAL, "member %d gives itself %lld elements but expects %lld", c->rank,
                       (long long)kept, (long long)taken);
    return MS_OK;
}

static ms_status run(ms_comm *c, const ms_collective *call, ms_error *err) {
    MS_TRY(ms_collective_check(c, call, err));
    int64_t count = call->count;
    if (call->kind == MS_ALL_GATHER)
        count = ms_piece(call, call->out_counts, 0);
    else if (call->kind == MS_REDUCE_SCATTER || call->kind == MS_ALL_TO_ALL)
        count = ms_piece(call, call->in_counts, 0);
    if (call->kind == MS_BARRIER || count == 0 || call->in == call->out)
        return MS_OK;
    ms_device *device = ((solo *)c)->device;
    return device->ops->copy(device, call->out, call->in, (size_t)count * ms_dtype_size(call->dtype), err);
}

static void release(ms_comm *c) {
    free(c);
}

ms_status ms_solo_comm(ms_device *device, ms_comm **out, ms_error *err) {
    static const ms_comm_ops ops = {.run = run, .free = release};
    solo *c = malloc(sizeof *c);
    if (!c)
        return ms_no_memory(err);
    *c = (solo){.base = {.ops = &ops, .size = 1}, .device = device};
    *out = &c->base;
    return MS_OK;
}
