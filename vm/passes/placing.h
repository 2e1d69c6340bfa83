/* What the parts of the placement pass share: place.c walks the program, choose.c applies an op's rule, halo.c its
 * stencil, and convert.c moves values between placements. */
#ifndef MS_PLACING_H
#define MS_PLACING_H

#include "vm/passes/passes.h"

/* One op on one axis. */
typedef struct ms_choice {
    ms_rule rule;
    ms_placement *want, *made; /* per input; per output */
    bool gathers;              /* an input is split along a dimension that the op needs whole */
    bool declined;             /* a partial sum could have passed through the op, but for `exact` */
} ms_choice;

typedef struct ms_placed {
    ms_value *now;     /* what stands for this value, if not itself */
    ms_value *before;  /* if it is a `place` with one reader: that op's input, so that two conversions become one */
    ms_value *terms;   /* if it waits for a sum over all microbatches: the same as a partial sum, for gradients */
    ms_value *origin;  /* the value that this is a conversion of */
    ms_value *sibling; /* the next conversion of the same origin */
    ms_value *halo, *earlier_halo; /* the latest halo of this value; of a halo, the one before it */
    /* Its producer's choices, and the dimensions along which that op could make only a slice of it instead. */
    const ms_choice *choices;
    unsigned narrows[MS_MAX_AXES];
    int depth; /* of the ops that would be repeated to do so */
} ms_placed;

/* By value id. It grows, since the pass makes values. */
typedef struct ms_placing {
    ms_placed **at;
    int count;
} ms_placing;

ms_placed *ms_placed_of(ms_lowering *l, const ms_value *value); /* made on demand; NULL once the builder has failed */

/* NULL if nothing is known of the value, or if it is NULL itself. */
static inline const ms_placed *ms_find_placed(const ms_lowering *l, const ms_value *value) {
    return value && value->id < l->placing->count ? l->placing->at[value->id] : NULL;
}

/* What stands for a value of the original program. Accepts NULL. */
static inline ms_value *ms_placed_form(const ms_lowering *l, const ms_value *value) {
    const ms_placed *placed = ms_find_placed(l, value);
    return placed && placed->now ? placed->now : (ms_value *)value;
}

/* Adds a split in units to a value's placements, and respells all so that equal slices compare equal, and nested ones
 * fit. It stays replicated if the axis is not active. */
void ms_add_split(const ms_lowering *l, const ms_desc *desc, ms_placement placements[MS_MAX_AXES], int axis,
                  ms_placement split);

static inline bool ms_split_alike(ms_placement a, ms_placement b) {
    return a.kind == MS_SPLIT && b.kind == MS_SPLIT && a.dim == b.dim;
}

/* Whether a value can have both, on an earlier axis and a later one. Only the batch's axes split its rows, and a fold
 * shares its dimension with nothing. */
static inline bool ms_can_nest(ms_placement earlier, ms_placement later) {
    if (!ms_split_alike(earlier, later))
        return true;
    if (earlier.by_rows != later.by_rows || earlier.folded || later.folded)
        return false;
    return later.outermost > earlier.outermost ? earlier.parts % later.parts == 0 : later.parts % earlier.parts == 0;
}

/* With `exact`, a partial sum passes through the op only where that gives what its total would, up to fp32 rounding or
 * to that of a product's 16-bit terms. */
bool ms_choose(ms_lowering *l, const ms_op *op, int axis, bool exact, ms_choice *out);
/* Amends the choice for an op with a `routing`: experts that the axis splits stay so if it splits their rows too. */
void ms_leave_experts(const ms_lowering *l, const ms_op *op, int axis, ms_choice *c);
bool ms_label_fits(const ms_rule *rule, int label, int64_t parts);
void ms_split_label(const ms_rule *rule, int label, ms_placement like, ms_placement *want, ms_placement *made);

/* For an op with a stencil: amends the choices on all axes; and, once the op follows them, extends its inputs. */
void ms_choose_blocks(ms_lowering *l, const ms_op *op, ms_choice *choices);
void ms_add_halos(ms_lowering *l, ms_op *op);

/* Notes what ms_convert needs to know about the outputs of a placed op. */
void ms_note_producer(ms_lowering *l, const ms_op *op, const ms_choice *choices);

ms_value *ms_convert(ms_lowering *l, ms_value *value, const ms_placement want[MS_MAX_AXES]);
/* NULL if it is not made yet. */
ms_value *ms_find_conversion(const ms_lowering *l, ms_value *value, const ms_placement want[MS_MAX_AXES]);
void ms_check_placement(ms_lowering *l, const ms_value *value);

#endif
