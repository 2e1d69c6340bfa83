/* A pipeline, as data: which layers make each stage, who owns it, and what this rank does when. */
#ifndef MS_PIPELINE_H
#define MS_PIPELINE_H

#include "vm/graph/program.h"

typedef enum ms_action_kind {
    MS_RUN_FORWARD,
    MS_RUN_BACKWARD, /* the next two together */
    MS_RUN_BACKWARD_INPUT,
    MS_RUN_BACKWARD_WEIGHT,
    MS_SEND_FORWARD, /* to the owner of the next stage */
    MS_RECV_FORWARD,
    MS_SEND_BACKWARD,
    MS_RECV_BACKWARD
} ms_action_kind;

/* All the tensors that cross a cut for one microbatch travel together, in a box. A run reads its inbox and fills its
 * outbox; a send starts to empty an outbox, and a recv to fill an inbox. A run first waits for what was started on its
 * boxes. Between two stages of one rank there is no transfer: one's outbox is the other's inbox. A frame keeps a
 * microbatch's activations from its forward to its last backward. Boxes are numbered over the rank, and frames within
 * each stage. Everything counts from 0. */
typedef struct ms_action {
    ms_action_kind kind;
    int stage; /* this rank's own */
    int microbatch, frame;
    int inbox, outbox; /* -1 at the ends of the pipeline */
} ms_action;

typedef struct ms_pipeline {
    int rank; /* in MS_RING_PP */
    int n_stages, n_layers;
    const int *stage_rank;  /* [n_stages] */
    const int *layer_stage; /* [n_layers], never falling; indexed by ms_source.layer, and the last entry goes on */
    int microbatches;       /* on every dp rank; those past a rank's rows are empty */
    int sharing_axis;       /* each rank along it sends only a share of a value that they all have */
    int sharers;            /* its size */
    const ms_action *actions;
    int n_actions;
    uint64_t hash; /* of every rank's schedule */
} ms_pipeline;

static inline int ms_stage_of_layer(const ms_pipeline *pipeline, int layer) {
    return pipeline->layer_stage[layer < pipeline->n_layers ? layer : pipeline->n_layers - 1];
}

/* How many this rank's actions use. A stage has at least one frame. */
int ms_frame_count(const ms_pipeline *pipeline, int stage);
int ms_box_count(const ms_pipeline *pipeline);

/* Adds the forward operations of each layer of a logical program to flops[layer], for layers below `count`. */
void ms_layer_flops(const ms_program *p, double *flops, int count);

/* Sets holds[var->id * n_stages + stage] for each stage that needs a persistable variable of a logical program. Of the
 * pipeline it reads only the layers' stages and their count. */
ms_status ms_find_holders(const ms_program *p, const ms_pipeline *pipeline, bool *holds, ms_error *err);

#endif
