/* Files and folders. */
#include "bindings/lua/files.h"

#include "vm/files/file.h"

#include <dirent.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER "ms.Folder"
#define FILE_HANDLE "ms.File"

const char *ms_lua_check_path(lua_State *L, int index, const char *what) {
    ms_lua_need_files(L, what);
    const char *path = ms_lua_check_string(L, index, "the path");
    if (!*path)
        ms_lua_error(L, "%s: the path is empty", what);
    return path;
}

static _Noreturn void raise_errno(lua_State *L, const char *verb, const char *path) {
    ms_error err;
    ms_file_error(&err, verb, path);
    ms_lua_raise(L, &err);
}

/* stat(path): { kind = "file" | "folder" | "other", size }, or nil if nothing is there. It follows links. */
static int l_stat(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "finding a file");
    struct stat about;
    if (stat(path, &about) != 0) {
        if (errno != ENOENT && errno != ENOTDIR)
            raise_errno(L, "read", path);
        lua_pushnil(L);
        return 1;
    }
    lua_newtable(L);
    ms_lua_set_string(L, "kind", S_ISREG(about.st_mode) ? "file" : S_ISDIR(about.st_mode) ? "folder" : "other");
    ms_lua_set_integer(L, "size", about.st_size);
    return 1;
}

typedef struct folder {
    struct dirent **entries;
    int count;
} folder;

static int l_close_folder(lua_State *L) {
    folder *f = luaL_checkudata(L, 1, FOLDER);
    for (int i = 0; i < f->count; i++)
        free(f->entries[i]);
    free((void *)f->entries);
    *f = (folder){0};
    return 0;
}

static int is_member(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

/* list_folder(path): the names in it, sorted. */
static int l_list_folder(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "listing a folder");
    folder *f = ms_lua_new(L, FOLDER, sizeof *f);
    lua_toclose(L, -1);
    if ((f->count = scandir(path, &f->entries, is_member, by_name)) < 0)
        raise_errno(L, "list", path);
    lua_createtable(L, f->count, 0);
    for (int i = 0; i < f->count; i++) {
        lua_pushstring(L, f->entries[i]->d_name);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

/* real_path(path): absolute and without links, or nil if it leads nowhere. */
static int l_real_path(lua_State *L) {
    ms_path real;
    lua_pushstring(L, realpath(ms_lua_check_path(L, 1, "finding a file"), real.text));
    return 1;
}

static int l_close_file(lua_State *L) {
    ms_file_close(luaL_checkudata(L, 1, FILE_HANDLE));
    return 0;
}

/* read_file(path, limit) */
static int l_read_file(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "reading a file");
    int64_t limit = luaL_optinteger(L, 2, MS_JSON_MOST_BYTES);
    ms_file *file = ms_lua_new(L, FILE_HANDLE, sizeof *file);
    lua_toclose(L, -1);
    ms_error err;
    ms_lua_try(L, ms_file_open(path, file, &err), &err);
    ms_lua_try(L, ms_file_check_size(file, limit, &err), &err);
    luaL_Buffer text;
    ms_lua_try(L, ms_file_read(file, 0, luaL_buffinitsize(L, &text, (size_t)file->size), (size_t)file->size, &err),
               &err);
    luaL_pushresultsize(&text, (size_t)file->size);
    return 1;
}

/* lock_file(path): a handle, which holds any lock until `close`, and "taken", "busy" or "unsupported". */
static int l_lock_file(lua_State *L) {
    static const char *const names[] = {
        [MS_LOCK_TAKEN] = "taken", [MS_LOCK_BUSY] = "busy", [MS_LOCK_UNSUPPORTED] = "unsupported"};
    const char *path = ms_lua_check_path(L, 1, "locking a file");
    ms_lock_result result = MS_LOCK_BUSY;
    ms_error err;
    ms_lua_try(L, ms_file_lock(path, ms_lua_new(L, FILE_HANDLE, sizeof(ms_file)), &result, &err), &err);
    lua_pushstring(L, names[result]);
    return 2;
}

/* write_file(path, text) */
static int l_write_file(lua_State *L) {
    size_t length;
    const char *path = ms_lua_check_path(L, 1, "writing a file"), *text = luaL_checklstring(L, 2, &length);
    ms_error err;
    ms_lua_try(L, ms_write_file(path, text, length, &err), &err);
    return 0;
}

/* truncate(path, bytes) */
static int l_truncate(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "writing a file");
    if (truncate(path, (off_t)luaL_checkinteger(L, 2)) != 0)
        raise_errno(L, "shorten", path);
    return 0;
}

static int l_copy_file(lua_State *L) {
    ms_error err;
    ms_lua_try(L, ms_copy_file(ms_lua_check_path(L, 1, "copying"), ms_lua_check_path(L, 2, "copying"), &err), &err);
    return 0;
}

static int l_rename(lua_State *L) {
    ms_error err;
    ms_lua_try(L, ms_rename(ms_lua_check_path(L, 1, "renaming"), ms_lua_check_path(L, 2, "renaming"), &err), &err);
    return 0;
}

static int l_make_folders(lua_State *L) {
    ms_error err;
    ms_lua_try(L, ms_make_folders(ms_lua_check_path(L, 1, "making a folder"), &err), &err);
    return 0;
}

static int l_remove(lua_State *L) {
    ms_error err;
    ms_lua_try(L, ms_remove(ms_lua_check_path(L, 1, "removing a file"), &err), &err);
    return 0;
}

/* read_input(seconds): what standard input has by then, which may be nothing; nil at its end. */
static int l_read_input(lua_State *L) {
    ms_lua_need_files(L, "reading standard input");
    char bytes[4096];
    int ready = poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, (int)(1e3 * luaL_checknumber(L, 1)));
    ssize_t length = ready > 0 ? read(STDIN_FILENO, bytes, sizeof bytes) : ready;
    if (length < 0 && errno != EINTR && errno != EAGAIN)
        raise_errno(L, "read", "standard input");
    if (ready > 0 && length == 0)
        return 0;
    lua_pushlstring(L, bytes, length > 0 ? (size_t)length : 0);
    return 1;
}

static int l_input_is_terminal(lua_State *L) {
    lua_pushboolean(L, isatty(STDIN_FILENO));
    return 1;
}

void ms_lua_open_files(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"stat", l_stat},
        {"list_folder", l_list_folder},
        {"real_path", l_real_path},
        {"read_file", l_read_file},
        {"lock_file", l_lock_file},
        {"write_file", l_write_file},
        {"truncate", l_truncate},
        {"copy_file", l_copy_file},
        {"rename", l_rename},
        {"make_folders", l_make_folders},
        {"remove", l_remove},
        {"read_input", l_read_input},
        {"input_is_terminal", l_input_is_terminal},
        {NULL, NULL},
    };
    static const luaL_Reg methods[] = {{"close", l_close_file}, {NULL, NULL}};
    ms_lua_define(L, FOLDER, NULL, l_close_folder);
    ms_lua_define(L, FILE_HANDLE, methods, l_close_file);
    luaL_setfuncs(L, functions, 0);
    ms_lua_open_background(L);
    ms_lua_open_checkpoint(L);
    ms_lua_open_json(L);
    ms_lua_open_safetensors(L);
}
