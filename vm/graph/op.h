/* What an op is: a schema, a shape rule, a placement rule, a gradient, a cost and a launch. */
#ifndef MS_OP_H
#define MS_OP_H

#include "vm/base/mesh.h"
#include "vm/device/kernels.h"
#include "vm/graph/attr.h"

typedef struct ms_context ms_context;
typedef struct ms_registry ms_registry;
typedef struct ms_op ms_op;
typedef struct ms_value ms_value;
typedef struct ms_builder ms_builder;
typedef struct ms_scope ms_scope;
typedef struct ms_optimizer ms_optimizer;
typedef struct ms_routing ms_routing; /* these three: routing.h */
typedef struct ms_tally ms_tally;
typedef struct ms_counts ms_counts;

enum { MS_MAX_SLOTS = 24, MS_MAX_ATTRS = 24 };

/* An op's inputs are one array, in slot order, and so are its outputs. A plain slot takes one place, even when it is
 * optional and absent (NULL); a list takes as many as it was given. So lists come last, and several lists in one op
 * have equal lengths. An absent optional output is one that nobody wants: the launch skips it. */
typedef struct ms_slot {
    const char *name;
    bool optional, list;
} ms_slot;

/* The shape rule. It checks dtypes, shapes and attributes, so that a launch has nothing left to refuse. Its caller
 * puts the script's line and the op's name before the message. */
typedef struct ms_infer {
    const ms_desc *const *in;
    int n_in, n_out;
    const ms_attr *attrs;           /* in schema order, defaults filled in */
    const ms_desc *const *declared; /* per output: what its variable was created with, or NULL; ndim -1 is unknown */
    ms_desc *out;                   /* to fill, absent outputs too */
    ms_context *context;            /* for the sizes of rings; may be NULL */
} ms_infer;

/* The placement rule, asked once per mesh axis. It names the dimensions as einsum does: those with the same label are
 * split together. Label 0, the default, is a dimension that every rank needs whole (a broadcast one too).
 *
 * The pass picks the label to split, converts the inputs, and derives the outputs:
 * - an input without the label is replicated;
 * - an output without it is partial, by `combine`;
 * - a label that only outputs have means that each rank can make its own slice alone (fill, random, expand), which
 *   the pass uses when a reader wants the result split.
 * Dimensions with one label may differ in size (heads * size and heads): the pass only splits into a number of units
 * that divides them all. The launch sees local shapes, so it takes sizes from its arguments and not from attributes. */
enum { MS_MAX_LABELS = 2 * MS_MAX_DIMS + 1 };
typedef int8_t ms_labels[MS_MAX_DIMS];

typedef struct ms_rule {
    const ms_op *op;          /* logical shapes and attributes */
    const ms_placement *have; /* of each input on this axis; only a rule such as reshape's needs it */
    ms_labels *in, *out;
    int64_t grain[MS_MAX_LABELS]; /* if set, the number of units must also divide this (heads) */
    ms_combine combine[MS_MAX_SLOTS];
    bool takes_folds; /* the launch can work on a folded split, whose slice is two runs: see ms_value */
    bool moves;       /* an only input that is split along label 0 moves its split to another dimension if it can */
    /* Partial sums pass through linear ops. The masks have a bit per input; MS_ALL_INPUTS covers any number. */
    uint32_t linear;   /* every output is linear in each of these alone (mul, matmul, any gradient op in dy) */
    uint32_t additive; /* every output is linear in these taken together (add, concat) */
    /* Those of `linear` that may meet an infinite factor or a divisor of 0. Terms then give NaN (0 / 0, or infinities
     * of both signs) where their sum gives an infinity, so only gradients pass: to them one is as bad as the other. */
    uint32_t singular;
} ms_rule;

/* The rest of a placement rule, for a dimension with label 0 along which the op reads only neighbours: position o of
 * the result reads the input's positions floor((o * stride - low + t) / spread), for t from 0 to window - 1.
 *
 * Ranks then make their own blocks of the result, and the launch gets each input's block with its halo. It finds both
 * by their arguments' `offset`. A halo ends with the input, unless it is periodic: then it goes on with copies, from
 * an offset that may be negative, and the launch must not wrap. */
typedef struct ms_stencil {
    int64_t window, stride, low;
    int64_t spread; /* 0 for an input without the dimension, such as a weight */
    bool periodic;
    bool far;    /* it may reach past the next rank's block, and blocks may be empty. Otherwise those are errors */
    bool summed; /* o runs over this input instead, and the results are sums over o, as a weight's gradient is */
} ms_stencil;

/* What a position of the input is read by: the stencil of the gradient. */
static inline ms_stencil ms_transposed(ms_stencil s) {
    return (ms_stencil){.window = s.window + s.spread - s.stride,
                        .stride = s.spread,
                        .low = s.window - s.low - s.stride,
                        .spread = s.stride,
                        .periodic = s.periodic};
}

#define MS_BIT(index) ((uint32_t)1 << (index))
#define MS_ALL_INPUTS UINT32_MAX

/* The gradient: more graph, emitted with ms_emit. Set din[i] wherever wanted[i] (leave it NULL for zero), with the
 * input's shape and any float dtype. Ops that nothing reads are dropped, and input and weight gradients are separate
 * ops. Read no forward value that the formula does not need: it would be kept in memory, and a sum over the batch is
 * not known until the last microbatch. */
typedef struct ms_grad {
    ms_builder *b;
    const ms_op *op;
    ms_value *const *in, *const *out;
    ms_value *const *dout; /* NULL where zero; at least one is not */
    const bool *wanted;
    ms_value **din;
} ms_grad;

/* A tensor as a launch sees it: this rank's slice, for this microbatch. */
typedef struct ms_arg {
    void *data; /* NULL when an optional slot is absent */
    ms_desc desc;
    int64_t offset[MS_MAX_DIMS], whole[MS_MAX_DIMS]; /* its place in the logical tensor, and that one's shape */
    int64_t pitch;      /* between rows of the last dimension; larger than it only if the op is `pitched` here */
    const void *addend; /* outputs in `accumulates`: see ms_accumulator */
    ms_counts *counts;  /* of a value with a tally */
} ms_arg;

typedef struct ms_launch {
    const ms_arg *in, *out;
    int n_in, n_out;
    const ms_attr *attrs;
    ms_device *device;
    const ms_kernels *kernels;
    void *workspace; /* device memory of the size that the op asked for */
    ms_guard guard;
    uint64_t seed, step;
    const uint64_t *device_step; /* in a job, device memory that stands for `step`: launches may be replayed */
    bool first_microbatch;
    ms_context *context;
    ms_scope *scope;            /* NULL in an eager call */
    ms_optimizer *optimizer;    /* in a training step */
    struct ms_started *started; /* if given, a collective only starts its call, and notes it here */
    const ms_op *op;
} ms_launch;

typedef struct ms_cost {
    double flops, bytes;
} ms_cost;

typedef enum ms_op_flags {
    MS_OP_VIEW = 1,         /* output 0 is input 0's memory under another shape; there is no launch */
    MS_OP_EFFECT = 2,       /* acts beyond its outputs: never dropped, moved or skipped when empty */
    MS_OP_COMMUNICATES = 4, /* over the ring in its ring_id attribute; implies MS_OP_EFFECT */
    MS_OP_FAULTS = 8,       /* may raise a fault through its guard */
    MS_OP_CONSTANT = 16,    /* its gradient is zero by nature (sign, floor, detach), rather than unknown */
    MS_OP_RANDOM = 32,      /* has a string attribute `name` that keys its stream; the program fills it in if absent */
    MS_OP_INTERNAL = 64,    /* emitted by gradients and passes; left out of suggestions */
    MS_OP_REDUCES = 128,    /* sums many elements into few, so its partial sums can afford to travel in fp32 */
    MS_OP_COSTLY = 256,     /* selective recomputation keeps its result */
    MS_OP_CONTRACTS = 512,  /* its inputs' gradients are sums over a dimension that may be split, as a product's are */
    MS_OP_REPEATS = 1024,   /* its result repeats its input, so terms of a gradient are summed after it, when fewer */
    MS_OP_DISTINCT = 2048,  /* in its last output, no two elements along the attribute `axis` are equal */
    MS_OP_HAS_PATHS = 4096, /* its kernel has fast paths, and its launch only calls kernels: see ms_survey */
    MS_OP_FOREIGN = 8192,   /* its launch is a host program's code, which must be called in every run */
    /* A loss of each row of input 0, the logits, or its gradient. Input 1 is the labels. A row whose label is the
     * attribute `ignore_index` adds nothing to output 0. */
    MS_OP_SCORES = 16384
} ms_op_flags;

typedef struct ms_op_def ms_op_def;

/* An element-wise function that an op's kernel can apply to output 0 on its way out. `fused` then stands for both ops,
 * if its shape rule accepts them: it has the first one's attributes and inputs, and the function's result. */
typedef struct ms_epilogue {
    ms_function function;
    const ms_op_def *fused; /* NULL ends a list */
    int operand;            /* the input of `fused` that takes the function's second operand, if it has one */
    bool keeps;             /* `fused` gives the op's own result, and then the function's */
} ms_epilogue;

/* How the operands in one slot of several ops make one operand. */
typedef enum ms_arrangement {
    MS_SHARED,  /* they are the same value */
    MS_STACKED, /* one after the other in memory, along the first dimension: parameters and their accumulators */
    MS_ABREAST, /* side by side in the rows of one array */
    MS_SUMMED   /* results: each is the next one's addend */
} ms_arrangement;

enum { MS_PART_SLOTS = 3, MS_MOST_PARTS = 4 };

/* A joint op stands for several ops of one kind, with one result each. It has the inputs of each part in turn. */
typedef struct ms_joining {
    const ms_op_def *part;
    bool (*applies)(const ms_op *op); /* NULL: to any */
    ms_arrangement in[MS_PART_SLOTS], out;
} ms_joining;

/* Masks of inputs and outputs. */
typedef struct ms_slot_set {
    uint32_t in, out;
} ms_slot_set;

struct ms_op_def {
    const char *name;
    ms_slot inputs[MS_MAX_SLOTS], outputs[MS_MAX_SLOTS]; /* each ends at a NULL name */
    const ms_attr_def *attrs;                            /* likewise; may be NULL */
    unsigned flags;
    int variant; /* for a family that shares its functions, such as the ms_function */

    ms_status (*infer)(const ms_op_def *def, ms_infer *c, ms_error *err);
    void (*place)(ms_rule *r); /* NULL: inputs are gathered, with a warning */
    /* Fills in each input's, which start zeroed, along a dimension that they and the results have at the same index.
     * Returns false if the op needs that one whole. May be NULL. */
    bool (*stencil)(const ms_op *op, int dim, ms_stencil *in);
    /* Called instead when an input is split along a dimension with label 0: emits logical ops that give the same
     * outputs (a softmax from max, exp and sum). Returns false, having emitted nothing, to have the input gathered. */
    bool (*expand)(ms_builder *b, const ms_op *op, ms_value *const *in, ms_value **out);
    void (*grad)(ms_grad *g);             /* NULL: differentiating through it is an error, unless MS_OP_CONSTANT */
    double (*flops)(const ms_op *op);     /* NULL: one per output element */
    size_t (*workspace)(const ms_op *op); /* from local shapes; may be NULL */
    ms_status (*launch)(const ms_launch *c, ms_error *err);
    /* A collective that can be started: what is left to do after its one call. It has the launch's workspace. */
    ms_status (*finish)(const ms_launch *c, ms_error *err);

    const ms_routing *routing; /* of an op on the rows of a mixture of experts; else NULL */

    /* What the fusion pass may merge. Any of these may be NULL. */
    ms_function (*computes)(const ms_op *op); /* an element-wise op's function; its first attributes are a and b */
    const ms_epilogue *epilogues;
    /* This op of (x + offset) + residual, where x is input 0 and the optional offset is a vector. Those two follow this
     * op's inputs, and the sum comes before its outputs. */
    const ms_op_def *with_residual;
    const ms_op_def *joints[2]; /* the joint ops that it can be a part of */
    const ms_joining *joining;  /* of a joint op */
    /* For a gradient op: `with_forward` does its work and that of `forward` in one pass over the inputs that they
     * share. Each of its slots stands for the slot of that name in either op. */
    const ms_op_def *forward, *with_forward;
    /* The same op with a loss's labels as one more input and its `ignore_index`: it may skip the unscored rows. */
    const ms_op_def *for_labels;

    /* What the fp8 passes may put in its place. Either may be NULL. */
    const ms_op_def *as_linear;  /* a product: the same as a linear layer's, whose operands have scales */
    const ms_op_def *with_casts; /* the same op, which also casts its results: see vm/passes/fp8.h */

    /* What the launch can do for the fusion and memory passes, as bit masks of slots. */
    uint32_t overwrites;       /* inputs that output 0 may be written over, given equal shape, element size and pitch */
    uint32_t accumulates;      /* outputs that honour `addend` */
    uint32_t accumulates_wide; /* those of them that may also be fp32 when the inputs are 16-bit */
    uint32_t forbids_wide;     /* optional inputs whose presence rules that out */
    uint32_t pitched_inputs;   /* these honour `pitch` */
    uint32_t pitched_outputs;
    bool (*takes_pitch)(const ms_op *op); /* if given, they do so only where it holds */
    ms_slot_set same_pitch[2];            /* each set has one pitch */
    const char *fault; /* with MS_OP_FAULTS: what the value is and a way out, as "id|raise the vocabulary size" */
    ms_status (*explain)(const ms_op *op, ms_error *err); /* instead of `fault`, for a fault that is not an index */
};

/* A table of ops. `parent` is searched next, so that a host can add its own. */
struct ms_registry {
    const ms_op_def *const *defs;
    int count;
    const ms_registry *parent;
};

/* The errors suggest the nearest name. Slots match without regard to case and underscores, as Paddle's X and Out do. */
ms_status ms_find_op(const ms_registry *registry, const char *name, const ms_op_def **out, ms_error *err);
ms_status ms_find_slot(const ms_op_def *def, bool output, const char *name, int *out, ms_error *err);
ms_status ms_find_attr(const ms_op_def *def, const char *name, int *out, ms_error *err);
int ms_slot_count(const ms_slot *slots);
int ms_attr_count(const ms_op_def *def);

/* Whether the op can add this output to an array of `dtype`: its own, or fp32. */
bool ms_can_accumulate(const ms_op *op, int output, ms_dtype dtype);

/* Conveniences for launches. */
ms_strided ms_strided_of(const ms_arg *x); /* dense */
ms_window ms_window_of(const ms_arg *x);

static inline ms_accumulator ms_accumulator_of(const ms_arg *x) {
    return (ms_accumulator){x->data, x->addend, x->desc.dtype};
}

/* The stream of an MS_OP_RANDOM op: keyed by its `name`, and by the run's seed and step; if the op has an int attribute
 * `seed` that was given, by that alone. A gradient op that copies those attributes gets the same stream. */
ms_random_key ms_random_key_of(const ms_launch *c);

#endif
