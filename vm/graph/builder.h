/* How gradients, expansions and passes add ops. The first error sticks: later calls do nothing and give NULL, so a
 * formula can be written as one expression and checked once, by whoever made the builder. */
#ifndef MS_BUILDER_H
#define MS_BUILDER_H

#include "vm/graph/program.h"

struct ms_builder {
    ms_program *program;
    ms_source source; /* given to each op */
    ms_phase phase;
    int segment;
    ms_status status;
    ms_error *err;
};

/* Inputs for the calls below: MS_IN(x, y). Optional ones at the end may be left out. */
#define MS_IN(...) (ms_value *[]){__VA_ARGS__}, (int)(sizeof((ms_value *[]){__VA_ARGS__}) / sizeof(ms_value *))
#define MS_NO_INPUTS NULL, 0

/* Appends an op and gives its first output. `attrs` may be NULL. */
ms_value *ms_emit(ms_builder *b, const char *type, ms_value *const *in, int n_in, const ms_attr *attrs);

/* The same with the attributes of `like`, wherever the two schemas share a name: for an op's own gradient op. */
ms_value *ms_emit_like(ms_builder *b, const char *type, ms_value *const *in, int n_in, const ms_op *like);

/* Another output of the op that made `first`; NULL if `first` is. Optional outputs that nothing reads become absent. */
ms_value *ms_output(const ms_value *first, int index);

/* A value of one repeated number, by fill_constant. `desc` may be a scalar's. */
ms_value *ms_emit_fill(ms_builder *b, const ms_desc *desc, double value);

ms_value *ms_emit_cast(ms_builder *b, ms_value *x, ms_dtype dtype); /* x itself if it has that dtype */

/* Stops the builder with an error of the caller's own; gives NULL. */
ms_value *ms_builder_fail(ms_builder *b, ms_status code, const char *format, ...) MS_PRINTF(3, 4);

#endif
