/* `moonshard download`: stdlib/commands/download.lua, with the calls that only it is given. The library has no way to
 * the network. */
#include "bindings/cli/cli.h"
#include "bindings/cli/http.h"
#include "bindings/embed/interp.h"
#include "vm/files/file.h"

#include <math.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#define DIGEST "ms.Digest"

static int l_close_digest(lua_State *L) {
    EVP_MD_CTX **slot = (EVP_MD_CTX **)luaL_checkudata(L, 1, DIGEST);
    EVP_MD_CTX_free(*slot);
    *slot = NULL;
    return 0;
}

/* digest("sha256" | "sha1") */
static int l_digest(lua_State *L) {
    const char *name = luaL_checkstring(L, 1);
    EVP_MD_CTX **slot = (EVP_MD_CTX **)ms_lua_new(L, DIGEST, sizeof(EVP_MD_CTX *));
    if (!(*slot = EVP_MD_CTX_new()) || !EVP_DigestInit_ex(*slot, EVP_get_digestbyname(name), NULL))
        ms_lua_error(L, "OpenSSL has no %s, which checks the files", name);
    return 1;
}

static int l_add(lua_State *L) {
    size_t length;
    const char *data = luaL_checklstring(L, 2, &length);
    if (!EVP_DigestUpdate(*(EVP_MD_CTX **)luaL_checkudata(L, 1, DIGEST), data, length))
        ms_lua_error(L, "OpenSSL cannot compute a checksum");
    return 0;
}

/* digest:finish(): its bytes. Nothing may be added after it. */
static int l_finish(lua_State *L) {
    unsigned char sum[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    if (!EVP_DigestFinal_ex(*(EVP_MD_CTX **)luaL_checkudata(L, 1, DIGEST), sum, &length))
        ms_lua_error(L, "OpenSSL cannot compute a checksum");
    lua_pushlstring(L, (const char *)sum, length);
    return 1;
}

/* sync(file): puts an open file on the disk. It fails as file:write does. */
static int l_sync(lua_State *L) {
    const luaL_Stream *stream = luaL_checkudata(L, 1, LUA_FILEHANDLE);
    return luaL_fileresult(L, fflush(stream->f) == 0 && fsync(fileno(stream->f)) == 0, NULL);
}

/* link(target, path) */
static int l_link(lua_State *L) {
    const char *target = luaL_checkstring(L, 1), *path = luaL_checkstring(L, 2);
    ms_error err;
    if (symlink(target, path) != 0)
        ms_lua_try(L, ms_file_error(&err, "make the symbolic link", path), &err);
    return 0;
}

/* free_space(folder): bytes, or nil on a file system that does not say. */
static int l_free_space(lua_State *L) {
    struct statvfs about;
    if (statvfs(luaL_checkstring(L, 1), &about) != 0 || about.f_blocks == 0)
        return 0;
    lua_pushnumber(L, (double)about.f_bavail * (double)about.f_frsize);
    return 1;
}

/* sleep(seconds) */
static int l_sleep(lua_State *L) {
    double whole, part = modf(luaL_checknumber(L, 1), &whole);
    nanosleep(&(struct timespec){(time_t)whole, (long)(part * 1e9)}, NULL);
    return 0;
}

static int download(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"connect", cli_http_connect}, {"digest", l_digest}, {"sync", l_sync}, {"link", l_link},
        {"free_space", l_free_space},  {"sleep", l_sleep},   {NULL, NULL}};
    static const luaL_Reg methods[] = {{"add", l_add}, {"finish", l_finish}, {NULL, NULL}};
    const cli_flags *words = lua_touserdata(L, 1);
    ms_lua_define(L, DIGEST, methods, l_close_digest);
    cli_require(L, "moonshard.commands.download");
    cli_push_words(L, words->argc, words->argv, 1);
    luaL_newlib(L, functions);
    ms_lua_set_string(L, "version", ms_version());
    lua_call(L, 2, 0);
    return 0;
}

/* The stdlib takes no interrupts, and a download may end anywhere and go on later. */
static void die_at_once(int number) {
    cli_bar_stop(); /* NOLINT(bugprone-signal-handler): it is safe there */
    signal(number, SIG_DFL);
    raise(number);
}

int cli_download(int argc, char **argv) {
    cli_session session;
    int code;
    cli_bar_open(false);
    if (!cli_open_alone("download", &session, &code))
        return code;
    signal(SIGINT, die_at_once);
    signal(SIGXFSZ, SIG_IGN); /* a limit on a file's size is then reported, as a full disk is */
    ms_error err;
    cli_flags words = {.argc = argc, .argv = argv};
    return cli_close(&session, ms_interp_protect(session.interp, download, &words, &err), &err);
}
