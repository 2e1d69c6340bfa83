/* The local ends of a halo exchange, which the passes make: pack_halo collects what leaves a rank, and halo joins its
 * block with what has arrived. Each lays runs of its inputs end to end along an axis. */
#include "ops/common.h"

enum { AXIS, RUNS };

/* `runs` has three numbers for each: the input, the first position in it, and the count. */
static ms_status launch(const ms_launch *c, ms_error *err) {
    const ms_attr *runs = &c->attrs[RUNS];
    int axis = (int)c->attrs[AXIS].i;
    ms_desc shape = c->out[0].desc;
    int64_t done = 0;
    for (const int64_t *run = runs->ints; run < runs->ints + runs->count; run += 3) {
        shape.dims[axis] = run[2];
        MS_TRY(ms_copy_strided(c, &shape, ms_strided_from(&c->out[0], axis, done),
                               ms_strided_from(&c->in[run[0]], axis, run[1]), err));
        done += run[2];
    }
    return MS_OK;
}

/* `site` and `reader` are the passes' own. */
static const ms_attr_def attrs[] = {[AXIS] = {.name = "axis", .type = MS_ATTR_AXIS},
                                    [RUNS] = {.name = "runs", .type = MS_ATTR_INTS},
                                    {.name = "site", .type = MS_ATTR_INT},
                                    {.name = "reader", .type = MS_ATTR_INTS},
                                    {0}};

#define JOIN(op)                                                                                                       \
    .name = #op, .inputs = {{.name = "x", .list = true}}, .outputs = {{.name = "out"}}, .attrs = attrs,                \
    .flags = MS_OP_INTERNAL | MS_OP_COSTLY, .infer = ms_infer_never, .launch = launch

const ms_op_def ms_op_pack_halo = {JOIN(pack_halo)};

const ms_op_def ms_op_halo = {JOIN(halo)};
