/* NumPy's .npy files, versions 1 to 3, of booleans, integers and floats. */
#ifndef MS_NPY_H
#define MS_NPY_H

#include "vm/files/array.h"

/* *out borrows `file`, which is the whole of it. A scalar becomes one row. */
ms_status ms_npy_parse(const uint8_t *file, size_t size, ms_array *out, ms_error *err);

#endif
