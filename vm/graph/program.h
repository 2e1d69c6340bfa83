/* A program: named variables, and a list of ops over their versions. It holds no tensor data but constants. */
#ifndef MS_PROGRAM_H
#define MS_PROGRAM_H

#include "vm/base/names.h"
#include "vm/graph/op.h"

typedef struct ms_program ms_program; /* owns its variables, values and ops, which never move */

/* A name. Each op that writes it makes a new value. */
typedef struct ms_var {
    const char *name;
    ms_desc desc;   /* as declared or last written; ndim -1 until known */
    bool has_dtype; /* false until declared or written */
    bool declared_shape, declared_dtype;
    bool persistable; /* lives in the scope, under its name */
    bool parameter, trainable;
    bool stop_gradient; /* may be set at any time before backward */
    bool stop_inferred; /* it was set by an op with no differentiable input, so backward need not heed it */
    bool batched;       /* logical programs: a feed whose first dimension is the batch */
    ms_splits splits;   /* logical programs: how a persistable variable is stored */
    ms_value *initial;  /* what it holds before any op writes it: a feed, or the scope's tensor. Made on first read */
    ms_value *current;  /* the latest version; NULL until read or written */
    const char *origin;
    int id; /* index in the program's variables */
} ms_var;

/* What a value depends on. */
enum {
    MS_FROM_PARAMETER = 1,
    MS_FROM_BATCH = 2,
    MS_FROM_ALL_MICROBATCHES = 4 /* so it is not known until the last one has run */
};

/* How a value written in each microbatch relates to what the earlier ones left there. */
typedef enum ms_carry {
    MS_CARRY_NONE,
    MS_CARRY_SUM, /* it is added to that, except the first time */
    MS_CARRY_ROWS /* each microbatch fills its own rows */
} ms_carry;

/* One version of a variable, or a nameless intermediate. Written once. */
struct ms_value {
    int id; /* index in the program's values */
    ms_desc desc;
    ms_op *producer; /* NULL for a variable's initial value */
    ms_var *var;     /* may be NULL */

    /* What one pass finds for later ones. State that only one pass reads is in a table of that pass, by id. */
    unsigned from;
    const ms_value *like;                /* the forward value that this is a gradient of, or a part of one */
    bool settles;                        /* it is the whole gradient, and is brought to that value's placement */
    ms_placement placement[MS_MAX_AXES]; /* on each axis of the program's mesh */
    ms_carry carry;
    int64_t offset[MS_MAX_DIMS], whole[MS_MAX_DIMS]; /* per-rank programs: its place in the logical tensor */
    int64_t folded_count, folded_offset; /* the last so many along a folded split are another rank's, from there */
    int batch_dim;                       /* the dimension cut into microbatches, or -1 */
    int64_t batch_unit;                  /* its elements per row of the batch */
    const ms_tally *tally;               /* if given, a run counts the elements along `batch_dim` */
};

static inline ms_desc ms_whole_desc(const ms_value *value) {
    ms_desc whole = value->desc;
    for (int d = 0; d < whole.ndim; d++)
        whole.dims[d] = value->whole[d];
    return whole;
}

typedef enum ms_role { MS_FORWARD = 0, MS_BACKWARD = 1, MS_OPTIMIZE = 2, MS_LR_SCHEDULE = 16, MS_LOSS = 256 } ms_role;

/* When an op of a per-rank program runs. The ops of one phase are adjacent. */
typedef enum ms_phase { MS_BEFORE, MS_EACH_MICROBATCH, MS_AFTER } ms_phase;

/* A pipeline runs each stage's ops in up to three parts: forward, the input gradient, and the rest of backward. */
typedef enum ms_part { MS_PART_FORWARD, MS_PART_INPUT, MS_PART_WEIGHT, MS_PARTS } ms_part;

static inline int ms_segment_of(int stage, ms_part part) {
    return stage * MS_PARTS + (int)part;
}

/* Where an op came from. The ops that gradients and passes emit inherit it. */
typedef struct ms_source {
    const char *origin;   /* the script's line, "train.lua:14"; may be NULL */
    const char *function; /* what that line called, "max_pool"; may be NULL */
    const char *scope;    /* the name scope, "block1.attn"; may be NULL */
    int layer;            /* the ms.layer mark that it lies in or after, from 1; 0 before the first */
    bool in_layer;        /* rather than after it */
    unsigned role;
} ms_source;

struct ms_op {
    const ms_op_def *def;
    ms_value **in, **out;
    int n_in, n_out;
    ms_attr *attrs; /* in schema order */
    ms_source source;
    ms_phase phase;
    int segment;               /* in a pipeline's loop: ms_segment_of its stage and part. Else 0 */
    ms_value **addend;         /* set by fusion: per output, what is added to it; the array may be NULL */
    const ms_chain *chain;     /* set by fusion: the steps of an op that stands for several element-wise ones */
    const ms_op *wait, *start; /* a collective that only starts has its wait; and that one has its start */
};

/* What messages call an op. The script knows nothing of the ops that a function, a gradient or a pass is made of. */
static inline const char *ms_title_of(const ms_op *op) {
    return op->source.function ? op->source.function : op->def->name;
}

struct ms_program {
    const ms_registry *registry;
    ms_context *context; /* may be NULL */
    ms_mesh mesh;        /* once the passes have placed its values */
    ms_op **ops;
    ms_value **values;
    ms_var **vars;
    int n_ops, n_values, n_vars;
    uint64_t revision; /* grows with every change made through this header; add 1 after setting a variable's fields */

    ms_pool pool;
    ms_names names, ordinals;
    ms_tensor **constants;
    int n_constants;
};

/* The caller owns *out. `context` gives the sizes of rings and is otherwise unused. */
ms_status ms_program_new(const ms_registry *registry, ms_context *context, ms_program **out, ms_error *err);
void ms_program_free(ms_program *p); /* accepts NULL */

/* Copies descriptions, never values. `for_test` drops backward and optimizer ops, and sets every `is_test` attribute.
 */
ms_status ms_program_clone(const ms_program *p, bool for_test, ms_program **out, ms_error *err);

ms_var *ms_find_var(const ms_program *p, const char *name); /* NULL if absent */

/* `desc` may have ndim -1, or be NULL when the dtype is unknown too. As in Paddle, a name that exists is reused unless
 * its shape, dtype or persistability conflict. Set the other fields on the result. */
ms_status ms_create_var(ms_program *p, const char *name, const ms_desc *desc, bool persistable, const char *origin,
                        ms_var **out, ms_error *err);

/* The variable's latest version. Fails if nothing has written it and its shape is unknown. */
ms_status ms_read_var(ms_program *p, ms_var *var, ms_value **out, ms_error *err);

/* Checks and records an op; on failure the program is as it was. `in` and `out` are laid out as ms_slot says; a NULL
 * output is absent if optional. `attrs` may be NULL, and everything is copied. An output's declared shape and dtype
 * must match what the op makes. The message starts with source->function but has no script line: the binding adds it.
 */
ms_status ms_append_op(ms_program *p, const ms_op_def *def, ms_var *const *in, int n_in, ms_var *const *out, int n_out,
                       const ms_attr *attrs, const ms_source *source, ms_error *err);

/* Of ops, shapes, attributes and persistable names, but not of script lines or temporaries' names. */
uint64_t ms_program_hash(const ms_program *p);

/* A readable listing, which the caller frees. */
ms_status ms_program_listing(const ms_program *p, char **out, ms_error *err);

const ms_attr *ms_op_attr(const ms_op *op, const char *name); /* NULL if its schema has none of that name */
ms_cost ms_op_cost(const ms_op *op);

#endif
