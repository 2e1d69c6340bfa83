/* Ops with no inputs: constants, ranges and random numbers. Except for `constant`, a rank makes only its own slice. */
#include "ops/common.h"

#include <inttypes.h>
#include <math.h>

/* FIRST and SECOND are the value, or a distribution's two parameters. */
enum { SHAPE, DTYPE, FIRST, SECOND };

#define SHAPE_AND_DTYPE(usual)                                                                                         \
    [SHAPE] = {.name = "shape", .type = MS_ATTR_INTS}, [DTYPE] = {.name = "dtype",                                     \
                                                                  .type = MS_ATTR_DTYPE,                               \
                                                                  .fallback.i = (usual)}

static ms_dtype dtype_of(const ms_infer *c) {
    const ms_desc *declared = c->declared ? c->declared[0] : NULL;
    return declared && !c->attrs[DTYPE].given ? declared->dtype : (ms_dtype)c->attrs[DTYPE].i;
}

/* What the attributes leave out comes from the output's variable. */
static ms_status infer_made(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_desc *declared = c->declared ? c->declared[0] : NULL;
    if (!c->attrs[SHAPE].given && declared && declared->ndim >= 0)
        c->out[0] = *declared;
    else
        MS_TRY(ms_read_shape(&c->attrs[SHAPE], &c->out[0], err));
    c->out[0].dtype = dtype_of(c);
    return ms_desc_check(&c->out[0], err);
}

static ms_status infer_fill(const ms_op_def *def, ms_infer *c, ms_error *err) {
    MS_TRY(infer_made(def, c, err));
    double value = c->attrs[FIRST].f, limit = c->out[0].dtype == MS_I32 ? 0x1p31 : 0x1p63;
    /* The largest int64 rounds up to the limit as a double, and saturates back. */
    bool fits = value == floor(value) && value >= -limit && value <= limit - 1;
    if (ms_is_integer(c->out[0].dtype) && !fits)
        return ms_fail(err, MS_EDTYPE, "value = %.17g is not an %s; use dtype float32, or a whole number in range",
                       value, ms_dtype_name(c->out[0].dtype));
    return MS_OK;
}

static ms_status launch_fill(const ms_launch *c, ms_error *err) {
    ms_map_args map = ms_map_into(MS_FN_FILL, &c->out[0]);
    map.a = c->attrs[FIRST].f;
    return c->kernels->map(c->device, &map, err);
}

const ms_op_def ms_op_fill_constant = {
    .name = "fill_constant",
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){SHAPE_AND_DTYPE(MS_F32), {.name = "value", .type = MS_ATTR_FLOAT}, {0}},
    .infer = infer_fill,
    .place = ms_place_elementwise,
    .launch = launch_fill,
};

static ms_status infer_constant(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    (void)err;
    c->out[0] = c->attrs[0].tensor->desc;
    return MS_OK;
}

static void place_whole(ms_rule *r) {
    (void)r;
}

static ms_status launch_constant(const ms_launch *c, ms_error *err) {
    const ms_tensor *value = c->attrs[0].tensor;
    return c->device->ops->upload(c->device, c->out[0].data, value->data, ms_desc_bytes(&value->desc), err);
}

const ms_op_def ms_op_constant = {
    .name = "constant",
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){{.name = "value", .type = MS_ATTR_TENSOR, .required = true}, {0}},
    .infer = infer_constant,
    .place = place_whole,
    .launch = launch_constant,
};

/* out[i] = start + i * step, for i < count. */
enum { COUNT = SHAPE, START = FIRST, STEP = SECOND };

static ms_status infer_arange(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    double start = c->attrs[START].f, step = c->attrs[STEP].f;
    c->out[0] = MS_DESC(dtype_of(c), c->attrs[COUNT].i);
    if (c->attrs[COUNT].i < 0)
        return ms_fail(err, MS_EINVAL, "count = %" PRId64 " must be at least 0", c->attrs[COUNT].i);
    if (!ms_is_float(c->out[0].dtype) && (start != floor(start) || step != floor(step)))
        return ms_fail(err, MS_EDTYPE, "start = %g and step = %g do not give whole numbers for %s; use dtype float32",
                       start, step, ms_dtype_name(c->out[0].dtype));
    return MS_OK;
}

static ms_status launch_arange(const ms_launch *c, ms_error *err) {
    ms_map_args map = ms_map_into(MS_FN_IOTA, &c->out[0]);
    map.b = c->attrs[STEP].f;
    map.a = c->attrs[START].f + map.b * (double)c->out[0].offset[0];
    return c->kernels->map(c->device, &map, err);
}

const ms_op_def ms_op_arange = {
    .name = "arange",
    .outputs = {{.name = "out"}},
    .attrs = (const ms_attr_def[]){[COUNT] = {.name = "count", .type = MS_ATTR_INT, .required = true},
                                   [DTYPE] = {.name = "dtype", .type = MS_ATTR_DTYPE, .fallback.i = MS_I64},
                                   [START] = {.name = "start", .type = MS_ATTR_FLOAT},
                                   [STEP] = {.name = "step", .type = MS_ATTR_FLOAT, .fallback.f = 1},
                                   {0}},
    .infer = infer_arange,
    .place = ms_place_elementwise,
    .launch = launch_arange,
};

static double parameter(const ms_op_def *def, const ms_attr *attrs, int which) {
    return def->variant == MS_INTEGERS ? (double)attrs[which].i : attrs[which].f;
}

static ms_status infer_random(const ms_op_def *def, ms_infer *c, ms_error *err) {
    MS_TRY(infer_made(def, c, err));
    ms_dtype dtype = c->out[0].dtype;
    bool integers = def->variant == MS_INTEGERS;
    if (integers ? !ms_is_integer(dtype) : !ms_is_float(dtype))
        return ms_fail(err, MS_EDTYPE, "dtype must be %s, not %s; cast the result afterwards",
                       integers ? "int64 or int32" : "float32, bfloat16 or float16", ms_dtype_name(dtype));
    double a = parameter(def, c->attrs, FIRST), b = parameter(def, c->attrs, SECOND);
    double limit = dtype == MS_I32 ? 0x1p31 : 0x1p53;
    const char *rule = !isfinite(a) || !isfinite(b)            ? "both must be finite"
                       : def->variant == MS_NORMAL             ? (b < 0 ? "std must be at least 0" : NULL)
                       : integers && a >= b                    ? "its end is excluded, so that must be above its start"
                       : integers && (a < -limit || b > limit) ? "both must be within 2^31 for int32, 2^53 for int64"
                       : a > b                                 ? "its start must not be above its end"
                                                               : NULL;
    if (!rule)
        return MS_OK;
    if (def->variant == MS_NORMAL)
        return ms_fail(err, MS_EINVAL, "mean = %g and std = %g, but %s", a, b, rule);
    /* The ops call the bounds min and max, and ms.rand calls them low and high. */
    return ms_fail(err, MS_EINVAL, "the range is from %g to %g, but %s", a, b, rule);
}

static ms_status launch_random(const ms_launch *c, ms_error *err) {
    const ms_op_def *def = c->op->def;
    const ms_random_args args = {.distribution = (ms_distribution)def->variant,
                                 .a = parameter(def, c->attrs, FIRST),
                                 .b = parameter(def, c->attrs, SECOND),
                                 .key = ms_random_key_of(c),
                                 .window = ms_window_of(&c->out[0]),
                                 .dtype = c->out[0].desc.dtype,
                                 .out = c->out[0].data};
    return c->kernels->random(c->device, &args, err);
}

#define RANDOM(op_name, distribution, dtype, ...)                                                                      \
    {                                                                                                                  \
        .name = (op_name), .outputs = {{.name = "out"}},                                                               \
        .attrs = (const ms_attr_def[]){SHAPE_AND_DTYPE(dtype), __VA_ARGS__, MS_STREAM_ATTRS, {0}},                     \
        .flags = MS_OP_RANDOM, .variant = (distribution), .infer = infer_random, .place = ms_place_elementwise,        \
        .launch = launch_random                                                                                        \
    }

const ms_op_def ms_op_random_uniform =
    RANDOM("random_uniform", MS_UNIFORM, MS_F32, {.name = "min", .type = MS_ATTR_FLOAT},
           {.name = "max", .type = MS_ATTR_FLOAT, .fallback.f = 1});
const ms_op_def ms_op_random_normal =
    RANDOM("random_normal", MS_NORMAL, MS_F32, {.name = "mean", .type = MS_ATTR_FLOAT},
           {.name = "std", .type = MS_ATTR_FLOAT, .fallback.f = 1});
const ms_op_def ms_op_random_integers =
    RANDOM("random_integers", MS_INTEGERS, MS_I64, {.name = "min", .type = MS_ATTR_INT},
           {.name = "max", .type = MS_ATTR_INT, .required = true});
