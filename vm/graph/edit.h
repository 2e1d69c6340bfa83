/* The primitives under program.h and builder.h, for code that rewrites programs. */
#ifndef MS_EDIT_H
#define MS_EDIT_H

#include "vm/graph/builder.h"

ms_value *ms_new_value(ms_program *p, const ms_desc *desc); /* NULL when out of memory */

/* Checks an op and makes its outputs, without appending it. `declared` is ms_infer's, and may be NULL. */
ms_status ms_make_op(ms_program *p, const ms_op_def *def, ms_value *const *in, int n_in, const ms_desc *const *declared,
                     int n_out, const ms_attr *attrs, const ms_source *source, ms_op **out, ms_error *err);

/* Checks a list of attributes against a schema, and copies it into `p` in schema order. */
ms_status ms_resolve_attrs(ms_program *p, const ms_op_def *def, const ms_attr *list, ms_attr **out, ms_error *err);

/* These make what they point to p's own. A string may be NULL. False when out of memory. */
ms_status ms_own_attr(ms_program *p, ms_attr *attr, ms_error *err);
bool ms_own_string(ms_program *p, const char **text);
bool ms_own_source(ms_program *p, ms_source *source);

/* These stop the builder when out of memory. */
void *ms_builder_alloc(ms_builder *b, size_t bytes); /* zeroed, in the program's pool */
void ms_push_op(ms_builder *b, ms_op *op);
ms_op *ms_duplicate_op(ms_builder *b, const ms_op *op); /* the same inputs and new outputs; not yet pushed */

/* An op that takes over `out`, a value for each of its outputs, from the ops that made them. It runs where `like` does,
 * with those of its attributes that `def` has, and is not yet pushed. If the shape rule refuses `in` or gives other
 * results, this changes nothing and gives NULL, and the builder goes on. */
ms_op *ms_substitute(ms_builder *b, const ms_op_def *def, ms_value *const *in, int n_in, ms_value *const *out,
                     const ms_op *like);

/* Appends an op with one output that is a copy of `like`, skipping the shape rule: for passes that know the result. */
ms_value *ms_emit_as(ms_builder *b, const char *type, ms_value *const *in, int n_in, const ms_attr *attrs,
                     const ms_value *like);

/* Turns an op into one of another type, over the same operands. */
void ms_change_op(ms_builder *b, ms_op *op, const char *type, const ms_attr *attrs);

#define MS_BUILD_NEW(b, type, count) ((type *)ms_builder_alloc(b, sizeof(type) * (size_t)(count)))

/* A pass takes the list of ops, and pushes those that it keeps back among its new ones. */
typedef struct ms_op_list {
    ms_op **at;
    int count;
} ms_op_list;

ms_op_list ms_take_ops(ms_program *p);

bool ms_op_is(const ms_op *op, const char *type); /* accepts NULL */

bool ms_same_attrs(const ms_op *a, const ms_op *b); /* of two ops with one definition */

/* Which of its producer's outputs it is. */
static inline int ms_output_index(const ms_value *value) {
    int index = 0;
    while (value->producer->out[index] != value)
        index++;
    return index;
}

static inline void ms_set_output(ms_op *op, int index, ms_value *value) {
    op->out[index] = value;
    value->producer = op;
}

/* Whether one always runs right along with the other. */
static inline bool ms_run_together(const ms_op *a, const ms_op *b) {
    return a->phase == b->phase && a->segment == b->segment;
}

static inline bool ms_has_effect(const ms_op *op) {
    return op->def->flags & (MS_OP_EFFECT | MS_OP_COMMUNICATES);
}

/* An effect other than communication may change any value in place, so no op passes it. */
static inline bool ms_is_barrier(const ms_op *op) {
    return (op->def->flags & MS_OP_EFFECT) && !(op->def->flags & MS_OP_COMMUNICATES);
}

static inline ms_value *ms_addend(const ms_op *op, int output) {
    return op->addend ? op->addend[output] : NULL;
}

/* What an op reads: its inputs, then its addends. Any may be NULL. */
static inline int ms_operand_total(const ms_op *op) {
    return op->n_in + (op->addend ? op->n_out : 0);
}

static inline ms_value *ms_operand(const ms_op *op, int i) {
    return i < op->n_in ? op->in[i] : op->addend[i - op->n_in];
}

/* Whether an op's mask of slots has this one. Bit 31 stands for all later ones. */
static inline bool ms_in_mask(uint32_t mask, int index) {
    return mask & MS_BIT(index < 31 ? index : 31);
}

/* Puts "<line>: <title>" before the message. */
ms_status ms_blame(const ms_op *op, ms_error *err);

uint64_t ms_hash_desc(uint64_t hash, const ms_desc *desc);
uint64_t ms_hash_attr(uint64_t hash, const ms_attr *attr);

#endif
