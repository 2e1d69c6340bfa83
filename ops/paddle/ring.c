/* Rings made by ops, as Paddle makes them. The id that c_gen_nccl_id gives is the list of members; a transport's own
 * id (NCCL's) travels over MPI inside c_comm_init. c_sync_calc_stream is Paddle's wait before a collective. */
#include "ops/common.h"
#include "vm/ranks/context.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

enum { RING_ID, RANKS, RANK, NRANKS };

static const ms_attr_def id_attrs[] = {
    [RING_ID] = {"ring_id", .type = MS_ATTR_INT},
    [RANKS] = {"ranks", .type = MS_ATTR_INTS},
    {"rank", .type = MS_ATTR_UNUSED},
    {"endpoint", .type = MS_ATTR_UNUSED},
    {"other_endpoints", .type = MS_ATTR_UNUSED},
    {0},
};

static const ms_attr_def init_attrs[] = {
    [RING_ID] = {"ring_id", .type = MS_ATTR_INT},
    [RANKS] = {"ranks", .type = MS_ATTR_INTS},
    [RANK] = {"rank", .type = MS_ATTR_INT},
    [NRANKS] = {"nranks", .type = MS_ATTR_INT},
    {"device_id", .type = MS_ATTR_UNUSED},
    {"endpoints", .type = MS_ATTR_UNUSED},
    {0},
};

static ms_status check_ring_attrs(const ms_attr *attrs, ms_error *err) {
    if (attrs[RING_ID].i != (int)attrs[RING_ID].i)
        return ms_fail(err, MS_EINVAL, "ring_id = %" PRId64 " is out of range", attrs[RING_ID].i);
    if (attrs[RANKS].given && attrs[RANKS].count == 0)
        return ms_fail(err, MS_EINVAL, "ranks is empty; list the ring's members, or leave it out for all ranks");
    return MS_OK;
}

static ms_status infer_id(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    MS_TRY(check_ring_attrs(c->attrs, err));
    c->out[0] = MS_DESC(MS_I64, c->attrs[RANKS].given ? c->attrs[RANKS].count : c->context ? c->context->size : 1);
    return MS_OK;
}

static ms_status launch_id(const ms_launch *c, ms_error *err) {
    const ms_arg *id = &c->out[0];
    if (c->attrs[RANKS].given)
        return c->device->ops->upload(c->device, id->data, c->attrs[RANKS].ints, ms_desc_bytes(&id->desc), err);
    ms_map_args all = {.fn = MS_FN_IOTA, .ndim = 1, .dims = {id->desc.dims[0]}, .out = ms_strided_of(id), .b = 1};
    return c->kernels->map(c->device, &all, err);
}

const ms_op_def ms_op_c_gen_nccl_id = {
    .name = "c_gen_nccl_id",
    .outputs = {{.name = "out"}},
    .attrs = id_attrs,
    .flags = MS_OP_CONSTANT,
    .infer = infer_id,
    .launch = launch_id,
};

static ms_status infer_init(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *id = c->in[0];
    MS_TRY(check_ring_attrs(c->attrs, err));
    if (id->dtype != MS_I64 || id->ndim != 1 || id->dims[0] < 1 || id->dims[0] > INT_MAX)
        return ms_fail(err, MS_EDTYPE, "x must be the output of c_gen_nccl_id, not %s", ms_desc_str(id).text);
    int64_t size = c->attrs[RANKS].given ? c->attrs[RANKS].count : id->dims[0];
    if (c->attrs[NRANKS].given && c->attrs[NRANKS].i != size)
        return ms_fail(err, MS_EINVAL,
                       "nranks = %" PRId64 ", but the ring has %" PRId64 " members; name them in the attribute ranks",
                       c->attrs[NRANKS].i, size);
    return MS_OK;
}

/* `members` and `ranks` have room for `size`. */
static ms_status make_ring(const ms_launch *c, int64_t *members, int *ranks, int size, ms_error *err) {
    const ms_attr *listed = &c->attrs[RANKS], *place = &c->attrs[RANK];
    if (!listed->given) {
        MS_TRY(c->device->ops->download(c->device, members, c->in[0].data, (size_t)size * sizeof *members, err));
        MS_TRY(c->device->ops->sync(c->device, err));
    }
    for (int r = 0; r < size; r++) {
        int64_t member = listed->given ? listed->ints[r] : members[r];
        if (member != (int)member)
            return ms_fail(err, MS_EINVAL, "there is no rank %" PRId64, member);
        ranks[r] = (int)member;
        if (member == c->context->rank && place->given && place->i != r)
            return ms_fail(err, MS_EINVAL,
                           "rank = %" PRId64 ", but rank %d is member %d of this ring; it counts within the ring",
                           place->i, ranks[r], r);
    }
    ms_group *group;
    return ms_make_group(c->context, (int)c->attrs[RING_ID].i, ranks, size, &group, err);
}

static ms_status launch_init(const ms_launch *c, ms_error *err) {
    int size = c->attrs[RANKS].given ? c->attrs[RANKS].count : (int)c->in[0].desc.dims[0];
    int64_t *members = malloc((size_t)size * (sizeof(int64_t) + sizeof(int)));
    if (!members)
        return ms_no_memory(err);
    ms_status status = make_ring(c, members, (int *)(members + size), size, err);
    free(members);
    return status;
}

const ms_op_def ms_op_c_comm_init = {
    .name = "c_comm_init",
    .inputs = {{.name = "x"}},
    .attrs = init_attrs,
    .flags = MS_OP_EFFECT | MS_OP_CONSTANT,
    .infer = infer_init,
    .launch = launch_init,
};

static ms_status launch_sync(const ms_launch *c, ms_error *err) {
    if (c->out[0].data != c->in[0].data)
        MS_TRY(c->device->ops->copy(c->device, c->out[0].data, c->in[0].data, ms_desc_bytes(&c->in[0].desc), err));
    return c->device->ops->sync(c->device, err);
}

const ms_op_def ms_op_c_sync_calc_stream = {
    .name = "c_sync_calc_stream",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .flags = MS_OP_EFFECT,
    .infer = ms_infer_same,
    .grad = ms_grad_identity,
    .launch = launch_sync,
    .overwrites = MS_BIT(0),
};
