#include "vm/files/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { COPY_BYTES = 1 << 20, OPEN_FOLDERS = 16, LFS_POINTER_BYTES = 1024 /* by its specification, one is shorter */ };

ms_status ms_path_format(ms_path *out, ms_error *err, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(out->text, sizeof out->text, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= PATH_MAX)
        return ms_fail(err, MS_EIO, "the path '%.100s...' is longer than %d bytes", out->text, PATH_MAX - 1);
    return MS_OK;
}

ms_status ms_file_error(ms_error *err, const char *verb, const char *path) {
    ms_status code = errno == ENOMEM ? MS_ENOMEM : MS_EIO;
    return ms_fail(err, code, "cannot %s '%s': %m", verb, path);
}

ms_status ms_refuse_lfs_pointer(const char *path, const void *start, size_t bytes, ms_error *err) {
    static const char POINTER[] = "version https://git-lfs.github.com/spec/";
    if (bytes < sizeof POINTER - 1 || memcmp(start, POINTER, sizeof POINTER - 1) != 0)
        return MS_OK;
    return ms_fail(err, MS_EDATA, "'%s' is a Git LFS pointer; fetch the real file with git lfs pull", path);
}

static ms_status measure(ms_file *file, ms_error *err) {
    struct stat about;
    if (file->descriptor < 0 || fstat(file->descriptor, &about) != 0)
        return ms_file_error(err, "read", file->path);
    if (!S_ISREG(about.st_mode))
        return ms_fail(err, MS_EIO, "cannot read '%s': it is %s", file->path,
                       S_ISDIR(about.st_mode) ? "a folder" : "not a regular file");
    file->size = about.st_size;
    char start[64];
    ssize_t count = file->size < LFS_POINTER_BYTES ? pread(file->descriptor, start, sizeof start, 0) : 0;
    return ms_refuse_lfs_pointer(file->path, start, count > 0 ? (size_t)count : 0, err);
}

ms_status ms_file_open(const char *path, ms_file *out, ms_error *err) {
    *out = (ms_file){.path = strdup(path)};
    if (!out->path)
        return ms_no_memory(err);
    out->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a pipe would wait for its writer */
    ms_status status = measure(out, err);
    if (status != MS_OK)
        ms_file_close(out);
    return status;
}

ms_status ms_file_create(const char *path, ms_file *out, ms_error *err) {
    *out = (ms_file){0};
    struct stat old;
    if (stat(path, &old) == 0 && !S_ISREG(old.st_mode)) /* the rename would replace even /dev/null */
        return ms_fail(err, MS_EIO, "cannot write '%s': it is %s", path,
                       S_ISDIR(old.st_mode) ? "a folder" : "not a regular file");
    ms_path draft;
    int descriptor, number = (int)getpid(); /* which a process on another host, or in a container, may have too */
    do {
        MS_TRY(ms_path_format(&draft, err, "%s.%d.partial", path, number++));
        descriptor = open(draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (descriptor < 0 && errno == EEXIST);
    if (descriptor < 0)
        return ms_file_error(err, "write", path);
    ms_file file = {.path = strdup(path), .draft = strdup(draft.text), .descriptor = descriptor};
    if (!file.path || !file.draft) {
        close(descriptor);
        unlink(draft.text);
        free(file.path);
        free(file.draft);
        return ms_no_memory(err);
    }
    *out = file;
    return MS_OK;
}

ms_status ms_file_commit(ms_file *file, ms_error *err) {
    if (fsync(file->descriptor) != 0)
        return ms_file_error(err, "write", file->path);
    MS_TRY(ms_rename(file->draft, file->path, err));
    free(file->draft);
    file->draft = NULL;
    return MS_OK;
}

ms_status ms_file_lock(const char *path, ms_file *out, ms_lock_result *result, ms_error *err) {
    *out = (ms_file){.path = strdup(path)};
    if (!out->path)
        return ms_no_memory(err);
    out->descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666); /* NFS locks only what is open for writing */
    if (out->descriptor < 0)
        return ms_file_error(err, "write", path);
    if (flock(out->descriptor, LOCK_EX | LOCK_NB) == 0)
        *result = MS_LOCK_TAKEN;
    else
        *result = errno == EWOULDBLOCK ? MS_LOCK_BUSY : MS_LOCK_UNSUPPORTED;
    return MS_OK;
}

void ms_file_close(ms_file *file) {
    if (file->path && file->descriptor >= 0)
        close(file->descriptor);
    if (file->draft)
        unlink(file->draft);
    free(file->path);
    free(file->draft);
    *file = (ms_file){0};
}

ms_status ms_file_read(const ms_file *file, int64_t offset, void *data, size_t bytes, ms_error *err) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(file->descriptor, (char *)data + done, bytes - done, offset + (int64_t)done);
        if (count == 0)
            return ms_fail(err, MS_EIO, "'%s' is cut short: it ends before byte %" PRId64, file->path,
                           offset + (int64_t)bytes);
        if (count < 0 && errno != EINTR)
            return ms_file_error(err, "read", file->path);
        done += count > 0 ? (size_t)count : 0;
    }
    return MS_OK;
}

ms_status ms_file_write(const ms_file *file, int64_t offset, const void *data, size_t bytes, ms_error *err) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pwrite(file->descriptor, (const char *)data + done, bytes - done, offset + (int64_t)done);
        if (count < 0 && errno != EINTR)
            return ms_file_error(err, "write", file->path);
        done += count > 0 ? (size_t)count : 0;
    }
    return MS_OK;
}

ms_status ms_file_check_size(const ms_file *file, int64_t limit, ms_error *err) {
    if (file->size > limit)
        return ms_fail(err, MS_EIO, "'%s' is %s, above the limit of %s", file->path,
                       ms_bytes_str((double)file->size).text, ms_bytes_str((double)limit).text);
    return MS_OK;
}

static ms_status read_whole(const ms_file *file, int64_t limit, char **data, ms_error *err) {
    MS_TRY(ms_file_check_size(file, limit, err));
    if (!(*data = malloc((size_t)file->size + 1)))
        return ms_no_memory(err);
    (*data)[file->size] = '\0';
    return ms_file_read(file, 0, *data, (size_t)file->size, err);
}

ms_status ms_read_file(const char *path, int64_t limit, char **data, size_t *bytes, ms_error *err) {
    ms_file file;
    char *text = NULL;
    MS_TRY(ms_file_open(path, &file, err));
    ms_status status = read_whole(&file, limit, &text, err);
    if (status == MS_OK) {
        *data = text;
        *bytes = (size_t)file.size;
    } else {
        free(text);
    }
    ms_file_close(&file);
    return status;
}

ms_status ms_write_file(const char *path, const void *data, size_t bytes, ms_error *err) {
    ms_file file;
    MS_TRY(ms_file_create(path, &file, err));
    ms_status status = ms_file_write(&file, 0, data, bytes, err);
    if (status == MS_OK)
        status = ms_file_commit(&file, err);
    ms_file_close(&file);
    return status;
}

static ms_status copy(const ms_file *from, ms_file *to, char *buffer, ms_error *err) {
    for (int64_t at = 0; at < from->size; at += COPY_BYTES) {
        size_t bytes = (size_t)(from->size - at < COPY_BYTES ? from->size - at : COPY_BYTES);
        MS_TRY(ms_file_read(from, at, buffer, bytes, err));
        MS_TRY(ms_file_write(to, at, buffer, bytes, err));
    }
    return ms_file_commit(to, err);
}

ms_status ms_copy_file(const char *from, const char *to, ms_error *err) {
    ms_file source = {0}, target = {0};
    char *buffer = malloc(COPY_BYTES);
    ms_status status = buffer ? ms_file_open(from, &source, err) : ms_no_memory(err);
    if (status == MS_OK)
        status = ms_file_create(to, &target, err);
    if (status == MS_OK)
        status = copy(&source, &target, buffer, err);
    ms_file_close(&source);
    ms_file_close(&target);
    free(buffer);
    return status;
}

/* A new name is on the disk only when its folder is. */
static ms_status sync_parent(const char *path, ms_error *err) {
    ms_path copy;
    MS_TRY(ms_path_format(&copy, err, "%s", path));
    const char *parent = dirname(copy.text);
    int folder = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool failed = folder < 0 || (fsync(folder) != 0 && errno != EINVAL); /* some file systems cannot sync a folder */
    ms_status status = failed ? ms_file_error(err, "sync the folder", parent) : MS_OK;
    if (folder >= 0)
        close(folder);
    return status;
}

ms_status ms_rename(const char *from, const char *to, ms_error *err) {
    if (rename(from, to) != 0)
        return ms_fail(err, MS_EIO, "cannot rename '%s' to '%s': %m", from, to);
    return sync_parent(to, err);
}

static ms_status make_folder(const char *path, ms_error *err) {
    struct stat about;
    if (mkdir(path, 0777) == 0)
        return sync_parent(path, err);
    int reason = errno;
    if (stat(path, &about) == 0 && S_ISDIR(about.st_mode))
        return MS_OK;
    errno = reason;
    return ms_file_error(err, "make the folder", path);
}

ms_status ms_make_folders(const char *path, ms_error *err) {
    ms_path part;
    MS_TRY(ms_path_format(&part, err, "%s", path));
    for (char *slash = part.text; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        MS_TRY(make_folder(part.text, err));
        *slash = '/';
    }
    return make_folder(path, err);
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *where) {
    (void)about, (void)kind, (void)where;
    return remove(path) != 0 && errno != ENOENT ? -1 : 0;
}

ms_status ms_remove(const char *path, ms_error *err) {
    if (nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT)
        return ms_file_error(err, "remove", path);
    return MS_OK;
}
