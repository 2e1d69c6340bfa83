/* Paddle's DistributedFusedLamb, for per-rank programs. The first op makes an optimizer and leaves it in the scope; the
 * second hands it each run's unreduced gradients, and it updates the parameters in place. */
#include "ops/paddle/fused_lamb.h"

#include "vm/base/hash.h"
#include "vm/graph/program.h"
#include "vm/ranks/lockstep.h"
#include "vm/run/optimizer_layout.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define DEFAULT_STATE "distributed_fused_lamb"

typedef struct fused_lamb {
    ms_optimizer *optimizer;
    int data_ring;
    uint64_t hash;        /* of the layout, which all ranks must share */
    int64_t accumulated;  /* calls since the last update */
    const ms_op *updater; /* of the last update, until its result has been looked at */
    ms_gradient gradients[];
} fused_lamb;

static void free_state(void *state) {
    ms_optimizer_free(((fused_lamb *)state)->optimizer);
    free(state);
}

static ms_status find_state(const ms_scope *scope, const char *name, fused_lamb **out, ms_error *err) {
    const ms_entry *entry = scope ? ms_scope_find(scope, name) : NULL;
    if (!entry || entry->free_state != free_state)
        return ms_fail(err, MS_EINVAL,
                       "the scope has no optimizer state '%s'; first run the startup program, with "
                       "distributed_fused_lamb_init",
                       name);
    *out = entry->state;
    return MS_OK;
}

ms_status ms_find_fused_lamb(const ms_scope *scope, const char *state, ms_optimizer **out, ms_error *err) {
    fused_lamb *lamb = NULL;
    MS_TRY(find_state(scope, state, &lamb, err));
    *out = lamb->optimizer;
    return MS_OK;
}

int64_t ms_fused_lamb_accumulated(const ms_scope *scope, const char *state) {
    fused_lamb *lamb = NULL;
    ms_error err;
    return find_state(scope, state, &lamb, &err) == MS_OK ? lamb->accumulated : -1;
}

/* Input i must be a variable's own storage in the scope, since it is changed in place. */
static ms_status find_entry(const ms_launch *c, int i, const ms_entry **out, ms_error *err) {
    const ms_var *var = c->scope ? c->op->in[i]->var : NULL;
    const ms_entry *entry = var && var->persistable ? ms_scope_find(c->scope, var->name) : NULL;
    if (!entry || !entry->tensor || entry->tensor->data != c->in[i].data)
        return ms_fail(err, MS_EINVAL, "'%s' is updated in place, so it must be a persistable variable that is not fed",
                       var ? var->name : "a tensor");
    *out = entry;
    return MS_OK;
}

static ms_status check_range(const ms_attr *attr, double low, double high, ms_error *err) {
    if (attr->f >= low && attr->f <= high)
        return MS_OK;
    return ms_fail(err, MS_EINVAL, "%s = %g is outside [%g, %.9g]", attr->name, attr->f, low, high);
}

static ms_status check_count(const ms_attr *attr, int64_t low, ms_error *err) {
    if (attr->i >= low && attr->i <= INT32_MAX)
        return MS_OK;
    return ms_fail(err, MS_EINVAL, "%s = %" PRId64 " must be at least %" PRId64 " and below 2^31", attr->name, attr->i,
                   low);
}

/* ---- distributed_fused_lamb_init ---- */

enum { STATE, APPLY_WEIGHT_DECAY, ALIGNMENT, RING_IDS, HIERARCHICAL, REDUCE_DTYPE, BUCKET_SIZE };
enum { MAX_ALIGNMENT = 1 << 20 };

static const ms_attr_def init_attrs[] = {
    [STATE] = {"state", MS_ATTR_STRING, .fallback = {.s = DEFAULT_STATE}},
    [APPLY_WEIGHT_DECAY] = {"apply_weight_decay", .type = MS_ATTR_INTS},
    [ALIGNMENT] = {"alignment", MS_ATTR_INT, .fallback = {.i = 128}},
    [RING_IDS] = {"ring_ids", .type = MS_ATTR_INTS},
    [HIERARCHICAL] = {"use_hierarchical_allreduce", .type = MS_ATTR_BOOL},
    [REDUCE_DTYPE] = {"reduce_dtype", MS_ATTR_DTYPE, .fallback = {.i = MS_F32}},
    [BUCKET_SIZE] = {"bucket_size", .type = MS_ATTR_INT},
    {0},
};

static ms_status infer_init(const ms_op_def *def, ms_infer *c, ms_error *err) {
    (void)def;
    const ms_attr *decays = &c->attrs[APPLY_WEIGHT_DECAY], *rings = &c->attrs[RING_IDS];
    int64_t alignment = c->attrs[ALIGNMENT].i;
    if (alignment > 0 && ((alignment & (alignment - 1)) != 0 || alignment > MAX_ALIGNMENT))
        return ms_fail(err, MS_EINVAL, "alignment = %" PRId64 " must be a power of two, up to %d bytes", alignment,
                       MAX_ALIGNMENT);
    for (int i = 0; i < c->n_in; i++) {
        if (!ms_is_float(c->in[i]->dtype))
            return ms_fail(err, MS_EDTYPE, "param %d is %s, and only floats can be trained", i + 1,
                           ms_desc_str(c->in[i]).text);
        if (alignment > 0 && alignment < (int64_t)ms_dtype_size(c->in[i]->dtype))
            return ms_fail(err, MS_EINVAL, "alignment = %" PRId64 " bytes is less than one %s", alignment,
                           ms_dtype_name(c->in[i]->dtype));
    }
    if (decays->given && decays->count != c->n_in)
        return ms_fail(err, MS_EINVAL, "apply_weight_decay has %d flags for %d parameters", decays->count, c->n_in);
    if (rings->count > 3 || (c->attrs[HIERARCHICAL].i && rings->count == 2))
        return ms_fail(
            err, MS_EINVAL,
            "ring_ids has %d rings; give the ring that sums the gradients, then optionally the ring that shards the "
            "optimizer's state, and for use_hierarchical_allreduce a third across the sharding rings",
            rings->count);
    for (int k = 0; k < rings->count; k++)
        if (rings->ints[k] != (int)rings->ints[k] || rings->ints[k] == MS_RING_NONE)
            return ms_fail(err, MS_EINVAL, "there is no ring %" PRId64, rings->ints[k]);
    if (!ms_is_float((ms_dtype)c->attrs[REDUCE_DTYPE].i))
        return ms_fail(err, MS_EDTYPE, "reduce_dtype = %s is not a float",
                       ms_dtype_name((ms_dtype)c->attrs[REDUCE_DTYPE].i));
    return MS_OK;
}

static ms_optimizer_rings rings_of(const ms_attr *attrs) {
    const ms_attr *ids = &attrs[RING_IDS];
    int data = ids->count > 0 ? (int)ids->ints[0] : MS_RING_DP;
    return (ms_optimizer_rings){
        .teams = {{.data = data,
                   .shard = ids->count > 1 ? (int)ids->ints[1] : data,
                   .across = ids->count > 2 && attrs[HIERARCHICAL].i ? (int)ids->ints[2] : MS_RING_NONE}},
        .n_teams = 1,
        .tensor = MS_RING_NONE,
        .all = data,
    };
}

static uint64_t hash_layout(const ms_flat_layout *layout, const ms_optimizer_config *config) {
    uint64_t hash = ms_hash_int(ms_hash_int(layout->shards[0], config->reduce_dtype),
                                config->rings.teams[0].across != MS_RING_NONE);
    for (const ms_flat_tensor *t = layout->tensors; t < layout->tensors + layout->n_tensors; t++) {
        const int64_t place[] = {t->count,  t->dtype,  t->decayed,
                                 t->bucket, t->offset, layout->buckets[t->bucket].count};
        hash = ms_hash_bytes(hash, place, sizeof place);
    }
    return hash;
}

/* `parameters` has room for every input. */
static ms_status make_optimizer(const ms_launch *c, ms_parameter *parameters, fused_lamb *lamb, ms_error *err) {
    const ms_attr *decays = &c->attrs[APPLY_WEIGHT_DECAY];
    for (int i = 0; i < c->n_in; i++) {
        const ms_entry *entry = NULL;
        MS_TRY(find_entry(c, i, &entry, err));
        parameters[i] = (ms_parameter){entry->name, .lr_mult = 1, .decay_mult = !decays->given || decays->ints[i]};
    }
    const ms_optimizer_config config = {
        .parameters = parameters,
        .count = c->n_in,
        .rule = {.method = MS_LAMB},
        .loss_scale = 1,
        .rings = rings_of(c->attrs),
        .alignment = c->attrs[ALIGNMENT].i > 0 ? c->attrs[ALIGNMENT].i : MS_ALIGNMENT,
        .bucket_size = c->attrs[BUCKET_SIZE].i,
        .reduce_dtype = (ms_dtype)c->attrs[REDUCE_DTYPE].i,
        .gathers = true,
    };
    MS_TRY(ms_optimizer_new(c->context, c->scope, &config, &lamb->optimizer, err));
    lamb->data_ring = config.rings.all;
    lamb->hash = hash_layout(ms_optimizer_layout(lamb->optimizer), &config);
    return MS_OK;
}

static ms_status launch_init(const ms_launch *c, ms_error *err) {
    if (!c->scope)
        return ms_fail(err, MS_EINVAL, "it keeps its state in a scope, so append it to a startup program");
    ms_entry *entry;
    MS_TRY(ms_scope_entry(c->scope, c->attrs[STATE].s, &entry, err));
    if (entry->tensor || (entry->free_state && entry->free_state != free_state))
        return ms_fail(err, MS_EINVAL, "state = '%s' is already the name of a variable in the scope; use another name",
                       entry->name);
    if (entry->free_state)
        free_state(entry->state);
    entry->state = NULL;
    entry->free_state = NULL;

    fused_lamb *lamb = calloc(1, sizeof *lamb + (size_t)c->n_in * sizeof *lamb->gradients);
    ms_parameter *parameters = malloc((size_t)c->n_in * sizeof *parameters);
    ms_status status = lamb && parameters ? make_optimizer(c, parameters, lamb, err) : ms_no_memory(err);
    free(parameters);
    if (status != MS_OK) {
        free(lamb);
        return status;
    }
    entry->state = lamb;
    entry->free_state = free_state;
    return MS_OK;
}

const ms_op_def ms_op_distributed_fused_lamb_init = {
    .name = "distributed_fused_lamb_init",
    .inputs = {{"param", .list = true}},
    .attrs = init_attrs,
    .flags = MS_OP_EFFECT | MS_OP_CONSTANT,
    .infer = infer_init,
    .launch = launch_init,
};

/* ---- distributed_fused_lamb ---- */

enum { LEARNING_RATE, GLOBAL_SCALE, PARAMS };
enum { FOUND_INF, STOP_UPDATE, STEP };
enum {
    WEIGHT_DECAY = STATE + 1,
    BETA1,
    BETA2,
    EPSILON,
    MAX_NORM,
    CLIP_AFTER_ALLREDUCE,
    SCALED_BY_NRANKS,
    MASTER_NORM,
    ACC_STEPS,
    MASTER_ACC,
    MAX_SKIPS,
    SCALE_INTERVAL,
    SCALE_HYSTERESIS,
    SCALE_GROWTH,
    SCALE_BACKOFF,
    SCALE_MINIMUM
};

static const ms_attr_def update_attrs[] = {
    [STATE] = {"state", MS_ATTR_STRING, .fallback = {.s = DEFAULT_STATE}},
    [WEIGHT_DECAY] = {"weight_decay", MS_ATTR_FLOAT, .fallback = {.f = 0.01}},
    [BETA1] = {"beta1", MS_ATTR_FLOAT, .fallback = {.f = 0.9}},
    [BETA2] = {"beta2", MS_ATTR_FLOAT, .fallback = {.f = 0.999}},
    [EPSILON] = {"epsilon", MS_ATTR_FLOAT, .fallback = {.f = 1e-6}},
    [MAX_NORM] = {"max_global_grad_norm", .type = MS_ATTR_FLOAT},
    [CLIP_AFTER_ALLREDUCE] = {"clip_after_allreduce", MS_ATTR_BOOL, .fallback = {.i = true}},
    [SCALED_BY_NRANKS] = {"is_grad_scaled_by_nranks", MS_ATTR_BOOL, .fallback = {.i = true}},
    [MASTER_NORM] = {"use_master_param_norm", MS_ATTR_BOOL, .fallback = {.i = true}},
    [ACC_STEPS] = {"acc_steps", MS_ATTR_INT, .fallback = {.i = 1}},
    [MASTER_ACC] = {"use_master_acc_grad", MS_ATTR_BOOL, .fallback = {.i = true}},
    [MAX_SKIPS] = {"max_skips", MS_ATTR_INT, .fallback = {.i = 10}},
    [SCALE_INTERVAL] = {"scale_interval", .type = MS_ATTR_INT},
    [SCALE_HYSTERESIS] = {"scale_hysteresis", MS_ATTR_INT, .fallback = {.i = 2}},
    [SCALE_GROWTH] = {"scale_growth", MS_ATTR_FLOAT, .fallback = {.f = 2}},
    [SCALE_BACKOFF] = {"scale_backoff", MS_ATTR_FLOAT, .fallback = {.f = 0.5}},
    [SCALE_MINIMUM] = {"scale_minimum", MS_ATTR_FLOAT, .fallback = {.f = 1}},
    {0},
};

static ms_status check_update_attrs(const ms_attr *attrs, ms_error *err) {
    const double below_one = 1 - 1e-9;
    MS_TRY(check_range(&attrs[WEIGHT_DECAY], 0, FLT_MAX, err));
    MS_TRY(check_range(&attrs[BETA1], 0, below_one, err));
    MS_TRY(check_range(&attrs[BETA2], 0, below_one, err));
    MS_TRY(check_range(&attrs[EPSILON], FLT_MIN, FLT_MAX, err));
    MS_TRY(check_range(&attrs[SCALE_GROWTH], 1, FLT_MAX, err));
    MS_TRY(check_range(&attrs[SCALE_BACKOFF], FLT_MIN, below_one, err));
    MS_TRY(check_range(&attrs[SCALE_MINIMUM], FLT_MIN, FLT_MAX, err));
    MS_TRY(check_count(&attrs[ACC_STEPS], 1, err));
    MS_TRY(check_count(&attrs[MAX_SKIPS], 0, err));
    MS_TRY(check_count(&attrs[SCALE_INTERVAL], 0, err));
    return check_count(&attrs[SCALE_HYSTERESIS], 1, err);
}

static ms_status infer_update(const ms_op_def *def, ms_infer *c, ms_error *err) {
    MS_TRY(check_update_attrs(c->attrs, err));
    for (int i = LEARNING_RATE; i <= GLOBAL_SCALE; i++)
        if (c->in[i] && (c->in[i]->dtype != MS_F32 || ms_numel(c->in[i]) != 1))
            return ms_fail(err, MS_ESHAPE, "%s must be one float32, not %s", def->inputs[i].name,
                           ms_desc_str(c->in[i]).text);
    if (c->attrs[SCALE_INTERVAL].i > 0 && !c->in[GLOBAL_SCALE])
        return ms_fail(err, MS_EINVAL, "scale_interval makes the loss scale dynamic, so give the input global_scale");
    int count = (c->n_in - PARAMS) / 2;
    if (PARAMS + 2 * count != c->n_in)
        return ms_fail(err, MS_EINVAL, "param and grad must be lists of one length");
    for (int i = 0; i < count; i++) {
        const ms_desc *param = c->in[PARAMS + i], *grad = c->in[PARAMS + count + i];
        if (!ms_is_float(param->dtype) || !ms_is_float(grad->dtype) || !ms_same_shape(param, grad))
            return ms_fail(err, MS_ESHAPE, "param %d, %s, and its grad, %s, must be floats of one shape", i + 1,
                           ms_desc_str(param).text, ms_desc_str(grad).text);
    }
    for (int i = FOUND_INF; i <= STEP; i++) {
        const ms_desc *declared = c->declared ? c->declared[i] : NULL;
        c->out[i] = declared && declared->ndim >= 0 && ms_numel(declared) == 1 ? *declared : (ms_desc){.ndim = 0};
        c->out[i].dtype = i == STEP ? MS_I64 : MS_BOOL;
    }
    return MS_OK;
}

static ms_status take_gradients(const ms_launch *c, fused_lamb *lamb, ms_error *err) {
    int count = (c->n_in - PARAMS) / 2;
    if (count != ms_optimizer_count(lamb->optimizer))
        return ms_fail(err, MS_EINVAL, "it has %d parameters, but distributed_fused_lamb_init had %d", count,
                       ms_optimizer_count(lamb->optimizer));
    for (int i = 0; i < count; i++) {
        const ms_entry *entry = NULL, *expected = ms_optimizer_entry(lamb->optimizer, i);
        const ms_arg *grad = &c->in[PARAMS + count + i];
        MS_TRY(find_entry(c, PARAMS + i, &entry, err));
        if (entry != expected || ms_numel(&grad->desc) != ms_optimizer_layout(lamb->optimizer)->tensors[i].count)
            return ms_fail(err, MS_EINVAL,
                           "param %d is '%s' %s, but distributed_fused_lamb_init had '%s' in that place; give both the "
                           "same parameters, in the same order",
                           i + 1, entry->name, ms_shape_str(&grad->desc).text, expected->name);
        lamb->gradients[i] = (ms_gradient){grad->data, grad->desc.dtype};
    }
    return ms_optimizer_gather(lamb->optimizer, lamb->gradients, lamb->accumulated > 0, !c->attrs[MASTER_ACC].i, err);
}

/* The last update's outcome is on the host once its run has ended, which it has if the same op is running again. */
static ms_status check_skips(const ms_launch *c, fused_lamb *lamb, ms_error *err) {
    const ms_op *updater = lamb->updater;
    lamb->updater = NULL;
    if (updater && updater != c->op)
        MS_TRY(c->device->ops->sync(c->device, err));
    return updater ? ms_optimizer_check_skips(lamb->optimizer, c->attrs[MAX_SKIPS].i, err) : MS_OK;
}

static void tune(ms_optimizer *o, const ms_attr *attrs, int ranks) {
    const ms_update_rule rule = {
        .method = MS_LAMB,
        .beta1 = attrs[BETA1].f,
        .beta2 = attrs[BETA2].f,
        .epsilon = attrs[EPSILON].f,
        .clip = attrs[MAX_NORM].f > 0 ? attrs[MAX_NORM].f : 0,
        .divisor = attrs[SCALED_BY_NRANKS].i ? 1 : ranks,
        .rank_weight = attrs[SCALED_BY_NRANKS].i ? ranks : 1,
        .clip_each_rank = !attrs[CLIP_AFTER_ALLREDUCE].i,
        .always_adapt = true,
        .rounded_norm = !attrs[MASTER_NORM].i,
    };
    const ms_scaler scaler = {
        .growth = (float)attrs[SCALE_GROWTH].f,
        .backoff = (float)attrs[SCALE_BACKOFF].f,
        .minimum = (float)attrs[SCALE_MINIMUM].f,
        .interval = (int32_t)attrs[SCALE_INTERVAL].i,
        .hysteresis = (int32_t)attrs[SCALE_HYSTERESIS].i,
    };
    ms_optimizer_tune(o, &rule, &scaler);
}

static ms_status meet(const ms_launch *c, const fused_lamb *lamb, const ms_group *group, ms_error *err) {
    if (group->size == 1)
        return MS_OK;
    uint64_t hash = lamb->hash;
    for (int i = WEIGHT_DECAY; i <= SCALE_MINIMUM; i++)
        hash = ms_hash_bytes(ms_hash_int(hash, c->attrs[i].i), &c->attrs[i].f, sizeof c->attrs[i].f);
    char what[256];
    const char *origin = c->op->source.origin;
    snprintf(what, sizeof what, "running distributed_fused_lamb%s%s", origin ? " at " : "", origin ? origin : "");
    return ms_handshake_group(c->context, group, hash, what,
                              "its ranks must update together, with the same parameters and attributes", err);
}

static ms_status update(const ms_launch *c, fused_lamb *lamb, const ms_group *group, ms_error *err) {
    ms_optimizer *o = lamb->optimizer;
    tune(o, c->attrs, group->size);
    MS_TRY(ms_optimizer_begin(o, false, err));
    for (int i = ms_optimizer_count(o) - 1; i >= 0; i--)
        MS_TRY(ms_optimizer_ready(o, i, err));
    const ms_hyper hyper = {.weight_decay = c->attrs[WEIGHT_DECAY].f,
                            .update = true,
                            .device_lr = c->in[LEARNING_RATE].data,
                            .loss_scale = c->in[GLOBAL_SCALE].data};
    lamb->updater = c->op;
    return ms_optimizer_update(o, &hyper, c->guard.fault, NULL, err);
}

/* One element from device memory, or `constant` if `from` is NULL. */
static ms_status put(const ms_launch *c, int slot, const void *from, ms_dtype dtype, bool constant, ms_error *err) {
    const ms_arg *out = &c->out[slot];
    const ms_map_args args = {
        .fn = from ? MS_FN_COPY : MS_FN_FILL,
        .ndim = 1,
        .dims = {1},
        .out = {out->data, out->desc.dtype, {1}},
        .in = {{(void *)from, dtype, {1}}},
        .a = constant,
    };
    return out->data ? c->kernels->map(c->device, &args, err) : MS_OK;
}

static ms_status launch_update(const ms_launch *c, ms_error *err) {
    fused_lamb *lamb = NULL;
    ms_group *group;
    MS_TRY(find_state(c->scope, c->attrs[STATE].s, &lamb, err));
    MS_TRY(ms_optimizer_check_mesh(lamb->optimizer, err));
    MS_TRY(ms_find_group(c->context, lamb->data_ring, &group, err));
    MS_TRY(check_skips(c, lamb, err));
    const ms_entry *scale;
    if (c->attrs[SCALE_INTERVAL].i > 0)
        MS_TRY(find_entry(c, GLOBAL_SCALE, &scale, err));

    bool updates = lamb->accumulated + 1 >= c->attrs[ACC_STEPS].i;
    if (updates)
        MS_TRY(meet(c, lamb, group, err)); /* first, so that a refused call leaves the sums as they were */
    MS_TRY(take_gradients(c, lamb, err));
    lamb->accumulated = updates ? 0 : lamb->accumulated + 1;
    if (updates)
        MS_TRY(update(c, lamb, group, err));

    const ms_update_state *state = ms_optimizer_state(lamb->optimizer);
    MS_TRY(put(c, FOUND_INF, updates ? &state->found_inf : NULL, MS_I32, false, err));
    MS_TRY(put(c, STOP_UPDATE, NULL, MS_BOOL, !updates, err));
    return put(c, STEP, &state->updates, MS_I64, false, err);
}

const ms_op_def ms_op_distributed_fused_lamb = {
    .name = "distributed_fused_lamb",
    .inputs = {{.name = "learning_rate"},
               {"global_scale", .optional = true},
               {"param", .list = true},
               {"grad", .list = true}},
    .outputs = {{"found_inf", .optional = true}, {"stop_update", .optional = true}, {"step", .optional = true}},
    .attrs = update_attrs,
    .flags = MS_OP_EFFECT | MS_OP_CONSTANT,
    .infer = infer_update,
    .launch = launch_update,
};
