/* Reads what PyTorch's torch.save writes, in the zip container or the older one. It runs nothing from the file. */
#ifndef MS_TORCH_H
#define MS_TORCH_H

#include "vm/base/desc.h"
#include "vm/base/interrupt.h"
#include "vm/files/pickle.h"

enum { MS_TORCH_MAX_DEPTH = 32, MS_TORCH_MAX_NAME = 1024, MS_TORCH_MAX_NAMES = 1 << 18 };

typedef struct ms_torch ms_torch;

/* Elements of a storage. The offset and the strides count elements. */
typedef struct ms_torch_view {
    int storage, ndim;
    int64_t offset, dims[MS_MAX_DIMS], strides[MS_MAX_DIMS];
} ms_torch_view;

/* The saved object as a flat list. Keys, attributes and list positions (from 0) are joined with dots, as in
 * "args.num_layers". A list is an entry, and so are the tensors in it, but not its numbers. */
typedef struct ms_torch_entry {
    const char *name;
    const ms_pickle_value *value;
    const char *dtype; /* of a tensor, as PyTorch names it: "float16"; NULL for other values */
    ms_torch_view view;
} ms_torch_entry;

/* The caller owns *out, which is untouched on failure. No tensor is read yet, but each is known to fit its storage.
 * `start` and `bytes` are both 0, or give the stretch of the file that holds a distributed checkpoint's chunk. */
ms_status ms_torch_open(const char *path, int64_t start, int64_t bytes, ms_torch **out, ms_error *err);
void ms_torch_close(ms_torch *file); /* accepts NULL */

const ms_torch_entry *ms_torch_entries(const ms_torch *file, int *count); /* borrowed until the file is closed */

/* Copies a view, which may be any part of an entry's, to places that lie `to_strides` elements apart. */
ms_status ms_torch_read(ms_torch *file, const ms_torch_view *view, size_t element_bytes, void *to,
                        const int64_t *to_strides, ms_error *err);

/* Checks every member of a zip container against its CRC-32. *checked is false if the file has no checksums. */
ms_status ms_torch_verify(ms_torch *file, bool *checked, atomic_bool *interrupt, ms_error *err);

#endif
