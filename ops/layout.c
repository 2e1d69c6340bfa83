/* `place`, with which a model asks for a placement, and the local ops that the passes make of placements and
 * microbatches. Those take their shapes from the pass, and their positions from their arguments' windows. */
#include "ops/common.h"
#include "vm/device/update_kernels.h"

#include <inttypes.h>

/* place */

enum { OVER, TO, AXIS, UNIT, OUTERMOST, FOLDED };

static ms_status infer_place(const ms_op_def *def, ms_infer *c, ms_error *err) {
    int axis = 0;
    int64_t unit = c->attrs[UNIT].i;
    if (c->attrs[TO].i == MS_PLACE_SPLIT || c->attrs[TO].i == MS_PLACE_GATHERED) {
        MS_TRY(ms_resolve_axis(c->attrs[AXIS].i, c->in[0], &axis, err));
        if (unit < 1 || c->in[0]->dims[axis] % unit != 0)
            return ms_fail(err, MS_ESHAPE, "the size of axis %d of %s is not a multiple of unit = %" PRId64, axis + 1,
                           ms_shape_str(c->in[0]).text, unit);
    }
    return ms_infer_same(def, c, err);
}

const ms_op_def ms_op_place = {
    .name = "place",
    .inputs = {{.name = "x"}},
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){[OVER] = {.name = "over", .type = MS_ATTR_STRING},
                                   [TO] = {.name = "to",
                                           .type = MS_ATTR_CHOICE,
                                           .choices = (const char *const[]){"keep", "replicated", "split", "reduced",
                                                                            "gathered", NULL}},
                                   [AXIS] = {.name = "axis", .type = MS_ATTR_AXIS},
                                   [UNIT] = {.name = "unit", .type = MS_ATTR_INT, .fallback.i = 1},
                                   [OUTERMOST] = {.name = "outermost", .type = MS_ATTR_BOOL},
                                   [FOLDED] = {.name = "folded", .type = MS_ATTR_BOOL},
                                   {0}},
    .flags = MS_OP_VIEW,
    .infer = infer_place,
    .grad = ms_grad_identity,
};

/* out = fn(x, y) over the window of `region`, which lies inside those of the others. */
static ms_status map_window(const ms_launch *c, ms_function fn, const ms_arg *region, const ms_arg *y, ms_error *err) {
    const ms_arg *args[] = {&c->out[0], &c->in[0], y};
    ms_map_args map = {.fn = fn, .ndim = region->desc.ndim};
    ms_strided *views[] = {&map.out, &map.in[0], &map.in[1]};
    for (int i = 0; i < MS_COUNT(args) && args[i]; i++) {
        *views[i] = ms_strided_of(args[i]);
        int64_t skip = 0;
        for (int d = 0; d < map.ndim; d++)
            skip += (region->offset[d] - args[i]->offset[d]) * views[i]->strides[d];
        views[i]->data = (char *)args[i]->data + (size_t)skip * ms_dtype_size(args[i]->desc.dtype);
    }
    for (int d = 0; d < map.ndim; d++)
        map.dims[d] = region->desc.dims[d];
    return c->kernels->map(c->device, &map, err);
}

static ms_status clear(const ms_launch *c, ms_error *err) {
    return c->device->ops->zero(c->device, c->out[0].data, ms_desc_bytes(&c->out[0].desc), err);
}

/* take: out is a slice of x. */
static ms_status launch_take(const ms_launch *c, ms_error *err) {
    return map_window(c, MS_FN_COPY, &c->out[0], NULL, err);
}

/* put: x is a slice of out, whose other elements are cleared or kept. */
static ms_status launch_put(const ms_launch *c, ms_error *err) {
    if (c->attrs[0].i)
        MS_TRY(clear(c, err));
    return ms_numel(&c->in[0].desc) ? map_window(c, MS_FN_COPY, &c->in[0], NULL, err) : MS_OK;
}

/* keep_first: x on rank 0 and, if asked, in the first microbatch; else zeros. Their sum is x. */
static ms_status launch_keep_first(const ms_launch *c, ms_error *err) {
    enum { RANK, MICROBATCH };
    if (c->attrs[RANK].i != 0 || (c->attrs[MICROBATCH].i && !c->first_microbatch))
        return clear(c, err);
    return c->out[0].data == c->in[0].data ? MS_OK : launch_take(c, err);
}

/* to_bins and from_bins: the two ends of a sum that ignores order. */
static ms_status run_bins(const ms_launch *c, int32_t width, ms_error *err) {
    const ms_arg *x = &c->in[0];
    const ms_bins_args args = {ms_numel(&x->desc), width, x->data, x->desc.dtype, ms_accumulator_of(&c->out[0])};
    return c->kernels->update->bins(c->device, &args, err);
}

static ms_status launch_bins(const ms_launch *c, ms_error *err) {
    return run_bins(c, (int32_t)c->attrs[0].i, err);
}

/* accumulate: x, combined with the addend if there is one. */
static ms_status launch_accumulate(const ms_launch *c, ms_error *err) {
    static const ms_function combine[] = {
        [MS_COMBINE_SUM] = MS_FN_ADD, [MS_COMBINE_MAX] = MS_FN_MAX, [MS_COMBINE_MIN] = MS_FN_MIN};
    if (c->out[0].desc.dtype == MS_BINS)
        return run_bins(c, 0, err);
    ms_arg so_far = c->out[0];
    so_far.data = (void *)so_far.addend;
    return so_far.data ? map_window(c, combine[c->attrs[0].i], &so_far, &so_far, err) : launch_take(c, err);
}

#define INTERNAL(op) .name = #op, .inputs = {{.name = "x"}}, .outputs = {{.name = "out"}}, .flags = MS_OP_INTERNAL
#define LOCAL(op) INTERNAL(op), .infer = ms_infer_same, .launch = launch_##op

const ms_op_def ms_op_take = {LOCAL(take)};

const ms_op_def ms_op_put = {
    LOCAL(put),
    .attrs = (const ms_attr_def[]){{.name = "clear", .type = MS_ATTR_BOOL}, {0}},
};

const ms_op_def ms_op_keep_first = {
    LOCAL(keep_first),
    .attrs =
        (const ms_attr_def[]){{.name = "rank", .type = MS_ATTR_INT}, {.name = "microbatch", .type = MS_ATTR_BOOL}, {0}},
    .overwrites = MS_BIT(0),
};

static const ms_attr_def bins_attrs[] = {{.name = "width", .type = MS_ATTR_INT}, {0}};

#define BINS(op) INTERNAL(op), .attrs = bins_attrs, .infer = ms_infer_never, .launch = launch_bins

const ms_op_def ms_op_to_bins = {BINS(to_bins), .accumulates = MS_BIT(0)};

const ms_op_def ms_op_from_bins = {BINS(from_bins)};

const ms_op_def ms_op_accumulate = {
    LOCAL(accumulate),
    .attrs =
        (const ms_attr_def[]){
            {.name = "combine", .type = MS_ATTR_CHOICE, .choices = (const char *const[]){"sum", "max", "min", NULL}},
            {0}},
};
