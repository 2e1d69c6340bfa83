/* What optimizer.c (construction), optimizer_step.c and optimizer_access.c share. */
#ifndef MS_OPTIMIZER_PRIVATE_H
#define MS_OPTIMIZER_PRIVATE_H

#include "vm/run/update_ops.h"

typedef struct ms_segment_table {
    ms_segments device;
    ms_segment *host; /* staging */
} ms_segment_table;

typedef struct ms_held_parameter {
    ms_entry *entry;
    ms_desc slice;
    bool here;            /* rather than on other pipeline ranks only */
    uint64_t version;     /* of the entry, when the master last agreed with it */
    int64_t first;        /* of the elements that this rank owns */
    ms_segment owned;     /* those elements */
    int64_t first_expert; /* of those in its slice */
    ms_tensor *home;      /* sharded: its place in the flat buffer, which the entry holds unless it has been rebound */
} ms_held_parameter;

typedef struct ms_bucket_progress {
    int missing;
    int next; /* its first op that has not run */
} ms_bucket_progress;

typedef struct ms_team {
    ms_group *data;
    ms_group *shard, *across; /* each is NULL where it would have nothing to do */
    ms_comm *reducer;
    ms_ticket started; /* the step's latest reduction of a bucket, there */
} ms_team;

enum { MS_OPTIMIZER_BLOCKS = 16 };

struct ms_optimizer {
    ms_context *context;
    ms_device *device;
    const ms_update_kernels *kernels;
    ms_scope *scope;
    uint64_t mesh_epoch;
    uint64_t serial; /* among its context's */
    ms_team teams[MS_MOST_TEAMS];
    int n_teams;
    ms_group *all;
    ms_group *tensor, *model; /* each is NULL where it would have nothing to do */

    ms_update_rule rule;
    ms_scaler scaler;
    ms_dtype reduce_dtype;
    ms_flat_layout layout;
    ms_held_parameter *parameters;
    ms_group **tied; /* by bucket: the pipeline ranks that hold it, if this is one of several */
    int stage_rank;  /* in MS_RING_PP */
    ms_pool pool;

    /* Device memory, all of it within `blocks`. */
    ms_tensor *blocks[MS_OPTIMIZER_BLOCKS];
    int n_blocks;
    float *gradients, *moments[2], *masters;
    void *wire; /* the gradients, while they are reduced in 16 bits or in bins */
    ms_exact_sum *exact;
    float *squares, *norms, *ratios;
    ms_update_state *state;

    ms_tensor *flat;         /* the parameters whose state is sharded */
    ms_segment_table owned;  /* this rank's part of each tensor, or of each expert */
    ms_segment_table whole;  /* all of its slice, for gathering and for clipping before the reduction */
    ms_update_state *latest; /* staging: a copy of `state`, good after a sync */

    /* The step in progress. */
    ms_bucket_progress *progress;
    int missing, bin_width;
    ms_update_op *ops;
    int n_ops;
    bool has_gradients;
};

static inline ms_segment *ms_owned_segment(const ms_optimizer *o, int i) {
    return &o->parameters[i].owned;
}

static inline const ms_team *ms_team_of(const ms_optimizer *o, int i) {
    return &o->teams[o->layout.tensors[i].team];
}

/* Writes parameter i's rows of the table `owned`, on the host. */
void ms_cut_segments(ms_optimizer *o, int i);

ms_status ms_upload_table(ms_optimizer *o, const ms_segment_table *table, ms_error *err);

/* Catches up with parameters that have been rebound or written since the last update. */
ms_status ms_follow_parameters(ms_optimizer *o, ms_error *err);

#endif
