/* Gradient accumulators, their reduction over the ranks, and the fused update. */
#ifndef MS_OPTIMIZER_H
#define MS_OPTIMIZER_H

#include "vm/device/update_kernels.h"
#include "vm/run/local_shard.h"

typedef struct ms_optimizer ms_optimizer;

/* What may change from step to step. */
typedef struct ms_hyper {
    double lr, weight_decay;
    bool update;               /* false: reduce and measure the gradients, and change nothing */
    const float *device_lr;    /* device memory that stands for lr; may be NULL */
    float *loss_scale;         /* device memory that stands for the optimizer's own scale; may be NULL */
    const float *device_decay; /* likewise for weight_decay */
} ms_hyper;

typedef struct ms_update_result {
    double grad_norm;
    bool skipped;
    bool faulted; /* some rank's fault was raised, so the update was skipped */
    bool empty;   /* nothing was scored, likewise */
    bool found_inf;
    const char *culprit;   /* with found_inf: a parameter whose gradient is not finite. Lives as long as the scope */
    double lr, loss_scale; /* that this step used */
    int64_t updates;       /* applied so far */
} ms_update_result;

typedef struct ms_parameter {
    const char *name;
    double lr_mult, decay_mult;
    int team;    /* which of ms_optimizer_rings.teams has its slice */
    int experts; /* if not 0, its first dimension counts this many tensors, each with norms of its own */
} ms_parameter;

/* Who works together, by ring id. A group that is not wanted is MS_RING_NONE. */
enum { MS_RING_NONE = INT32_MIN, MS_MOST_TEAMS = 4 };

/* The ranks, at one place in tp and pp, that hold the same slice of some parameters. */
typedef struct ms_team_rings {
    int data;   /* all of them: it sums the gradients */
    int shard;  /* shares one copy of the state: `data`, or this rank's block of consecutive members of it */
    int across; /* the ranks at this one's place in every block; given, it makes the gradient sum hierarchical */
} ms_team_rings;

typedef struct ms_optimizer_rings {
    ms_team_rings teams[MS_MOST_TEAMS];
    int n_teams;
    int tensor; /* holds the slices and copies of each parameter */
    int all;    /* every rank that holds any */
} ms_optimizer_rings;

typedef struct ms_optimizer_config {
    const ms_parameter *parameters;
    int count;
    ms_update_rule rule;
    ms_scaler scaler;
    double loss_scale; /* at the start */
    ms_optimizer_rings rings;
    int64_t alignment;     /* bytes; a power of two */
    int64_t bucket_size;   /* elements that are reduced together; 0 is all */
    ms_dtype reduce_dtype; /* MS_BINS for a reproducible run, whose norms are then exact sums too */
    bool gathers;          /* gradients arrive through ms_optimizer_gather */
} ms_optimizer_config;

/* The parameters are in `scope`, on the context's device. The scope outlives the optimizer; `config` need not.
 * A sharded one rebinds the parameters to views of one buffer. It communicates only to make a ring for parameters that
 * several pipeline ranks hold. */
ms_status ms_optimizer_new(ms_context *ctx, ms_scope *scope, const ms_optimizer_config *config, ms_optimizer **out,
                           ms_error *err);
void ms_optimizer_free(ms_optimizer *o);                                 /* accepts NULL */
ms_status ms_optimizer_check_mesh(const ms_optimizer *o, ms_error *err); /* refuses one made for an earlier mesh */

/* A training step calls these, in this order. */

/* Parameter i's accumulator: fp32, dense, with the shape of its slice. The step overwrites it with this rank's share of
 * the gradient; the shares are summed over its team and, if tp replicates it and `sums_copies`, over tp too. */
float *ms_optimizer_gradient(ms_optimizer *o, int i);
void *ms_optimizer_accumulator(ms_optimizer *o, int i);                        /* in a reproducible run, bins */
ms_status ms_optimizer_expect_bins(ms_optimizer *o, int width, ms_error *err); /* as in ms_lowered */
const float *ms_optimizer_loss_scale(ms_optimizer *o);                         /* device memory */

ms_status ms_optimizer_begin(ms_optimizer *o, bool sums_copies, ms_error *err);

/* Parameter i's accumulator is final. Called once for each that this rank holds, in the same order on all dp and tp
 * ranks, roughly last to first. */
ms_status ms_optimizer_ready(ms_optimizer *o, int i, ms_error *err);
ms_status ms_optimizer_progress(ms_optimizer *o, ms_error *err); /* between launches, after the first `ready` */

/* Queues the rest of the reduction, the update, and the download of its result. There is no update, on any rank, if
 * `fault` is raised on one, or if *scored (may be NULL; equal on all ranks) is 0. Both are device memory. */
ms_status ms_optimizer_update(ms_optimizer *o, const ms_hyper *hyper, const ms_fault *fault, const float *scored,
                              ms_error *err);

/* The two halves of that, for a step that is captured once and counted at each replay. Steps with equal signatures
 * queue the same work, given a rate and a decay in device memory. */
ms_status ms_optimizer_queue_update(ms_optimizer *o, const ms_hyper *hyper, const ms_fault *fault, const float *scored,
                                    ms_error *err);
void ms_optimizer_count_update(ms_optimizer *o, const ms_hyper *hyper);
uint64_t ms_optimizer_signature(const ms_optimizer *o, const ms_hyper *hyper);

void ms_optimizer_result(ms_optimizer *o, ms_update_result *out); /* after the device's sync */

/* An error that names the tensor, once `limit` steps in a row have overflowed with no lower loss scale to follow. It
 * is given on all ranks, after the device's sync, and again after each further `limit`. 0 is no limit. */
ms_status ms_optimizer_check_skips(ms_optimizer *o, int64_t limit, ms_error *err);

/* For a caller whose gradients lie elsewhere, in any float dtype: this takes the place of writing the accumulators. */
typedef struct ms_gradient {
    const void *data;
    ms_dtype dtype;
} ms_gradient;

ms_status ms_optimizer_gather(ms_optimizer *o, const ms_gradient *gradients, bool add, bool round, ms_error *err);
void ms_optimizer_tune(ms_optimizer *o, const ms_update_rule *rule, const ms_scaler *scaler); /* of the same method */
const ms_update_state *ms_optimizer_state(const ms_optimizer *o);                             /* device memory */

/* Between steps. */

/* Replaces every parameter's lr_mult. A captured step stays valid. */
ms_status ms_optimizer_set_lr_mults(ms_optimizer *o, const float *lr_mults, ms_error *err);

int ms_optimizer_count(const ms_optimizer *o);
int ms_optimizer_find(const ms_optimizer *o, const char *name); /* -1 if absent */
const ms_entry *ms_optimizer_entry(const ms_optimizer *o, int i);
int64_t ms_optimizer_owned(const ms_optimizer *o, int i); /* how many of its elements this rank updates */
const struct ms_flat_layout *ms_optimizer_layout(const ms_optimizer *o); /* optimizer_layout.h */

typedef enum ms_quantity {
    MS_WEIGHT,   /* a 16-bit parameter's master */
    MS_GRADIENT, /* of the latest step: reduced and unscaled, before global clipping */
    MS_MOMENT1,
    MS_MOMENT2
} ms_quantity;

/* A new fp32 host tensor: the whole logical one. Collective, with a handshake; `origin` may be NULL. */
ms_status ms_optimizer_read(ms_optimizer *o, int i, ms_quantity what, const char *origin, ms_tensor **out,
                            ms_error *err);

/* Sets the parameter and its master from the whole logical tensor, which is on the host and equal on all ranks. */
ms_status ms_optimizer_write(ms_optimizer *o, int i, const ms_tensor *whole, ms_error *err);

/* This rank's part of a parameter's master or moment. */
ms_status ms_optimizer_shard(ms_optimizer *o, const char *name, ms_quantity what, ms_local_shard *out, ms_error *err);

/* For a custom rule, whose optimizer is not sharded: new views of parameter i's master, moment or gradient, and of the
 * scalar that unscales and clips the gradients. */
ms_status ms_optimizer_view(ms_optimizer *o, int i, ms_quantity what, ms_tensor **out, ms_error *err);
ms_status ms_optimizer_multiplier(ms_optimizer *o, ms_tensor **out, ms_error *err);

/* What it carries from step to step, besides tensors. Setting it discards the gradients. */
const ms_update_state *ms_optimizer_latest(const ms_optimizer *o); /* host memory */
ms_status ms_optimizer_set_state(ms_optimizer *o, const ms_update_state *state, ms_error *err);

/* Of the latest update: one for each parameter, or for each of its experts, which is the layout's n_segments in all. 1
 * before the first update, and for methods that have none. */
ms_status ms_optimizer_trust_ratios(ms_optimizer *o, float *out, ms_error *err);

#endif
