/* The ranks of a job, as a grid with named axes. */
#ifndef MS_MESH_H
#define MS_MESH_H

#include "vm/base/placement.h"

/* Ring 0 is all ranks. The mesh's groups have negative ids, leaving the positive ones to users. */
enum {
    MS_RING_WORLD = 0,
    MS_RING_TP = -1,
    MS_RING_DP = -2,
    MS_RING_PP = -3,
    MS_RING_MODEL = -4, /* tp x pp */
    MS_RING_CP = -5,
    MS_RING_EP = -6,           /* a block of consecutive dp ranks */
    MS_RING_DP_CP = -7,        /* only where cp > 1: otherwise it is dp */
    MS_RING_EXPERT_DP = -8,    /* the dp ranks that hold the same experts. Only where ep > 1, likewise */
    MS_RING_EXPERT_DP_CP = -9, /* those and their cp ranks. Only where both ep and cp are over 1 */
    MS_FIRST_TIE_RING = -10
};

/* Those rings' names, by -id. */
extern const char *const ms_ring_names[-MS_FIRST_TIE_RING];

/* The sizes of a mesh; dp takes the remaining ranks. Megatron's order: rank = ((p * dp + d) * cp + c) * tp + t. */
typedef struct ms_mesh_sizes {
    int tp, cp, ep, pp;
} ms_mesh_sizes;

bool ms_mesh_fits(ms_mesh_sizes sizes, int ranks); /* each is at least 1, and their product divides `ranks` */

/* The ranks of a job of `ranks` that are in the same one of the mesh's rings as `rank`, in ascending order. Gives how
 * many there are. `members` may be NULL. */
int ms_ring_members(int ring_id, ms_mesh_sizes sizes, int ranks, int rank, int *members);

enum { MS_MAX_AXES = 8, MS_AXIS_NAME = 12 };

typedef enum ms_axis_kind {
    MS_AXIS_MODEL, /* it splits what stored variables and `place` ask it to */
    MS_AXIS_BATCH, /* it splits the batch's rows, and what stored variables ask it to */
    MS_AXIS_TIME,  /* it splits a rank's rows too, into microbatches that run in turn */
    /* It splits only stored variables, which are gathered wherever they are used, and their gradients. It adds no
     * ranks: its own are among those that differ on the axes of MS_GRADIENT_PARTIAL. */
    MS_AXIS_STORAGE
} ms_axis_kind;

/* What a step leaves in the accumulator of a parameter that the axis does not split. */
typedef enum ms_gradient_form {
    MS_GRADIENT_WHOLE,
    MS_GRADIENT_PARTIAL, /* a term, which the optimizer sums */
    MS_GRADIENT_EITHER   /* a term if that spares any parameter a collective */
} ms_gradient_form;

typedef struct ms_axis {
    char name[MS_AXIS_NAME];
    char factor_of[MS_AXIS_NAME]; /* the name by which `place` knows it together with others; may be its own */
    ms_axis_kind kind;
    ms_gradient_form gradient;
    int size, rank, ring_id;  /* in time: 1, 0 and none */
    const int64_t *first_row; /* batch: rank r has [first_row[r], first_row[r + 1]) of what outer axes leave; or NULL */
} ms_axis;

/* Several axes may split one dimension. Each then splits the slice that those before it leave, in units that divide
 * theirs. Axes of the model come first, then the batch's, then those of storage, and one in time last. */
typedef struct ms_mesh {
    int count;
    ms_axis axes[MS_MAX_AXES];
} ms_mesh;

/* Its index, or -1. */
int ms_find_axis(const ms_mesh *mesh, const char *name);

/* Lists the first `count` axes in the order in which these placements nest, from the outside in. */
static inline void ms_nesting_order(const ms_placement *placements, int count, int order[MS_MAX_AXES]) {
    for (int outermost = 1, at = 0; outermost >= 0; outermost--)
        for (int axis = 0; axis < count; axis++)
            if (placements[axis].outermost == outermost)
                order[at++] = axis;
}

/* How a stored variable is split over one axis. */
typedef struct ms_split {
    char axis[MS_AXIS_NAME];
    int ring_id; /* once it is stored: that axis's */
    int dim;
    int64_t parts;
    bool outermost; /* as in ms_placement */
} ms_split;

/* In the order of the mesh's axes. Zeroed, it is whole on every rank. */
typedef struct ms_splits {
    int count;
    ms_split at[MS_MAX_AXES];
} ms_splits;

/* Elements [first, first + count) of a dimension. */
typedef struct ms_extent {
    int64_t first, count;
} ms_extent;

/* Rank r's share of an extent that is made of whole units. */
static inline ms_extent ms_share(ms_extent outer, int64_t unit, int size, int r) {
    int64_t units = unit ? outer.count / unit : 0, first = ms_first_unit(units, size, r);
    return (ms_extent){outer.first + unit * first, unit * (ms_first_unit(units, size, r + 1) - first)};
}

#endif
