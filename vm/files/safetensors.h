/* safetensors files: an 8-byte length, a JSON header, then the tensors' bytes. Neither side holds a whole file. */
#ifndef MS_SAFETENSORS_H
#define MS_SAFETENSORS_H

#include "vm/base/names.h"
#include "vm/files/file.h"
#include "vm/files/json.h"

enum { MS_SAFETENSORS_MOST_HEADER = 100000000 }; /* bytes; the format's own limit */

typedef struct ms_stored_tensor {
    const char *name;
    ms_desc desc;
    const char *foreign;   /* the file's word for a dtype that we lack, such as "U8"; else NULL */
    int64_t offset, bytes; /* in the file */
    int64_t written;       /* bytes so far, in a new file */
} ms_stored_tensor;

/* Zeroed, it is closed. Close it after a failure too. */
typedef struct ms_safetensors {
    ms_file file;
    json_t *header;
    ms_stored_tensor *tensors; /* in the file's order */
    int count;
    ms_names by_name;
    ms_pool pool;
} ms_safetensors;

/* Checks the whole header: the tensors must fill the file exactly. */
ms_status ms_safetensors_open(const char *path, ms_safetensors *out, ms_error *err);
void ms_safetensors_close(ms_safetensors *s);

ms_status ms_safetensors_find(const ms_safetensors *s, const char *name, ms_stored_tensor **out, ms_error *err);

/* The text that the header's metadata has for `key`, borrowed until the file is closed; or NULL. */
const char *ms_safetensors_metadata(const ms_safetensors *s, const char *key);

/* The part of `t` whose index along `dim` is in [first, first + count), which the caller has checked; -1 is all of it.
 */
ms_status ms_safetensors_read(const ms_safetensors *s, const ms_stored_tensor *t, int dim, int64_t first, int64_t count,
                              void *data, ms_error *err);

/* Starts a file for these names and descs. `metadata` is an object of strings, or NULL. Both are copied. The file
 * appears at `path` only when it is committed, which needs every byte of every tensor. */
ms_status ms_safetensors_create(const char *path, const ms_stored_tensor *tensors, int count, json_t *metadata,
                                ms_safetensors *out, ms_error *err);
ms_status ms_safetensors_append(ms_safetensors *s, ms_stored_tensor *t, const void *data, size_t bytes, ms_error *err);
ms_status ms_safetensors_commit(ms_safetensors *s, ms_error *err);

#endif
