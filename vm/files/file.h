/* Files and folders. Every error names the path and the system's reason. */
#ifndef MS_FILE_H
#define MS_FILE_H

#include "vm/base/desc.h"

#include <limits.h>

typedef struct ms_path {
    char text[PATH_MAX];
} ms_path;

ms_status ms_path_format(ms_path *out, ms_error *err, const char *format, ...) MS_PRINTF(3, 4);

/* "cannot <verb> '<path>': <errno's text>" */
ms_status ms_file_error(ms_error *err, const char *verb, const char *path);

/* Zeroed, it is closed. */
typedef struct ms_file {
    char *path;
    char *draft; /* where a new file lies until it is committed */
    int descriptor;
    int64_t size; /* when it was opened */
} ms_file;

/* Fails if a file that starts with these bytes only stands for the real one. */
ms_status ms_refuse_lfs_pointer(const char *path, const void *start, size_t bytes, ms_error *err);

/* Opens a regular file, or a link to one, for reading. A Git LFS pointer is an error. */
ms_status ms_file_open(const char *path, ms_file *out, ms_error *err);
ms_status ms_file_check_size(const ms_file *file, int64_t limit, ms_error *err);

/* Starts a file that takes the place of `path` at ms_file_commit. Closing it before that leaves no trace. */
ms_status ms_file_create(const char *path, ms_file *out, ms_error *err);
ms_status ms_file_commit(ms_file *file, ms_error *err); /* fsync, rename, and fsync of the folder. Close it after */
void ms_file_close(ms_file *file);

typedef enum ms_lock_result { MS_LOCK_TAKEN, MS_LOCK_BUSY, MS_LOCK_UNSUPPORTED } ms_lock_result;

/* Makes the file if need be, and locks it until it is closed or the process ends. It does not wait for another holder.
 * Close `out` whatever the result. */
ms_status ms_file_lock(const char *path, ms_file *out, ms_lock_result *result, ms_error *err);

/* All of `bytes`, or an error. */
ms_status ms_file_read(const ms_file *file, int64_t offset, void *data, size_t bytes, ms_error *err);
ms_status ms_file_write(const ms_file *file, int64_t offset, const void *data, size_t bytes, ms_error *err);

/* A whole file of at most `limit` bytes, followed by a NUL. The caller frees *data. */
ms_status ms_read_file(const char *path, int64_t limit, char **data, size_t *bytes, ms_error *err);

/* Each of these is atomic, and on the disk when it returns. */
ms_status ms_write_file(const char *path, const void *data, size_t bytes, ms_error *err);
ms_status ms_copy_file(const char *from, const char *to, ms_error *err);
ms_status ms_rename(const char *from, const char *to, ms_error *err);

ms_status ms_make_folders(const char *path, ms_error *err); /* like mkdir -p */
ms_status ms_remove(const char *path, ms_error *err);       /* like rm -rf: it follows no link */

#endif
