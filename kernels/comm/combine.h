/* The arithmetic of a reduction across ranks. */
#ifndef MS_COMBINE_H
#define MS_COMBINE_H

#include "vm/device/kernels.h"

/* Folds `parts` (two or more) from first to last into `out`, which may be one of them. 16-bit floats are folded in fp32
 * and rounded once. NaN wins, integers wrap, and on bools sum is `or` and product is `and`. */
void ms_combine_parts(ms_dtype dtype, ms_reduction how, const void *const *parts, int part_count, int64_t count,
                      void *out);

#endif
