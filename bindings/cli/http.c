/* HTTP requests through libcurl, one at a time, for stdlib/hub/client.lua. Lua pulls the body, so libcurl never calls
 * into it, and no error unwinds its frames. Redirects are left to Lua, which decides who may see the token. */
#include "bindings/cli/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define CONNECTION "ms.Connection"

enum { POLL_MS = 200, BUFFER_BYTES = 256 << 10 };

/* libcurl brings some thirty libraries, which every rank of every other command would load for nothing. */
/* clang-format off */
#define FUNCTIONS(X)                                                                                                   \
    X(easy_init) X(easy_setopt) X(easy_getinfo) X(easy_strerror) X(easy_cleanup) X(slist_append) X(slist_free_all)     \
    X(multi_init) X(multi_add_handle) X(multi_remove_handle) X(multi_perform) X(multi_wait) X(multi_info_read)         \
    X(multi_cleanup)
/* clang-format on */
#define DECLARE(name) __typeof__(curl_##name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define FIND(name) found = found && (*(void **)&curl.name = dlsym(library, "curl_" #name));

static struct { FUNCTIONS(DECLARE) } curl;

static void load_libcurl(lua_State *L) {
    void *library = dlopen("libcurl.so.4", RTLD_NOW);
    bool found = library != NULL;
    FUNCTIONS(FIND)
    if (!found)
        ms_lua_error(L, "download needs libcurl (Debian's libcurl4); install it: %s", dlerror());
}

typedef struct bytes {
    char *data;
    size_t length;
} bytes;

typedef struct connection {
    CURLM *multi; /* keeps sockets open between requests */
    CURL *easy;
    struct curl_slist *headers;
    bytes head, body; /* of the body, what Lua has not read yet */
    bool done;
    CURLcode result;
    char reason[CURL_ERROR_SIZE];
} connection;

static size_t append(char *data, size_t size, size_t count, void *user) {
    bytes *to = user;
    char *grown = realloc(to->data, to->length + size * count + 1);
    if (!grown)
        return 0;
    memcpy(grown + to->length, data, size * count);
    *to = (bytes){grown, to->length + size * count};
    return size * count;
}

static void end_request(connection *c) {
    if (c->easy) {
        curl.multi_remove_handle(c->multi, c->easy);
        curl.easy_cleanup(c->easy);
    }
    curl.slist_free_all(c->headers);
    free(c->head.data);
    free(c->body.data);
    *c = (connection){.multi = c->multi};
}

static int l_close(lua_State *L) {
    connection *c = luaL_checkudata(L, 1, CONNECTION);
    end_request(c);
    if (c->multi)
        curl.multi_cleanup(c->multi);
    c->multi = NULL;
    return 0;
}

static void set_text(lua_State *L, CURL *easy, CURLoption option, const char *key) {
    if (lua_getfield(L, 2, key) == LUA_TSTRING && curl.easy_setopt(easy, option, lua_tostring(L, -1)) != CURLE_OK)
        ms_lua_error(L, "libcurl rejects the request's %s", key);
    lua_pop(L, 1);
}

/* connection:get { url, agent, patience, proxy, ca_file, ca_folder, header... } drops any earlier request. */
static int l_get(lua_State *L) {
    connection *c = luaL_checkudata(L, 1, CONNECTION);
    luaL_checktype(L, 2, LUA_TTABLE);
    end_request(c);
    if (!(c->easy = curl.easy_init()))
        ms_lua_error(L, "libcurl cannot start a request");
    for (int i = 1; lua_geti(L, 2, i) == LUA_TSTRING; i++, lua_pop(L, 1)) {
        struct curl_slist *longer = curl.slist_append(c->headers, lua_tostring(L, -1));
        if (!longer)
            ms_lua_error(L, "out of memory");
        c->headers = longer;
    }
    set_text(L, c->easy, CURLOPT_URL, "url");
    set_text(L, c->easy, CURLOPT_USERAGENT, "agent");
    set_text(L, c->easy, CURLOPT_PROXY, "proxy");
    set_text(L, c->easy, CURLOPT_CAINFO, "ca_file");
    set_text(L, c->easy, CURLOPT_CAPATH, "ca_folder");
    long patience = (long)ms_lua_get_integer(L, 2, "patience", 0);
    curl.easy_setopt(c->easy, CURLOPT_CONNECTTIMEOUT, patience);
    curl.easy_setopt(c->easy, CURLOPT_LOW_SPEED_TIME, patience);
    curl.easy_setopt(c->easy, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl.easy_setopt(c->easy, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    curl.easy_setopt(c->easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl.easy_setopt(c->easy, CURLOPT_HTTPHEADER, c->headers);
    curl.easy_setopt(c->easy, CURLOPT_ERRORBUFFER, c->reason);
    curl.easy_setopt(c->easy, CURLOPT_HEADERFUNCTION, append);
    curl.easy_setopt(c->easy, CURLOPT_HEADERDATA, &c->head);
    curl.easy_setopt(c->easy, CURLOPT_WRITEFUNCTION, append);
    curl.easy_setopt(c->easy, CURLOPT_WRITEDATA, &c->body);
    if (curl.multi_add_handle(c->multi, c->easy) != CURLM_OK)
        ms_lua_error(L, "libcurl cannot start a request");
    return 0;
}

static connection *check_requested(lua_State *L) {
    connection *c = luaL_checkudata(L, 1, CONNECTION);
    luaL_argcheck(L, c->easy, 1, "no request");
    return c;
}

/* connection:read(): more of the body, which is "" after a short wait for none, or nil at the end. A failure gives nil,
 * its reason, and whether that is about certificates. */
static int l_read(lua_State *L) {
    connection *c = check_requested(L);
    int count;
    if (!c->done) {
        if (curl.multi_wait(c->multi, NULL, 0, POLL_MS, NULL) != CURLM_OK ||
            curl.multi_perform(c->multi, &count) != CURLM_OK)
            ms_lua_error(L, "libcurl cannot continue a request");
        const CURLMsg *message = curl.multi_info_read(c->multi, &count);
        c->done = message != NULL;
        c->result = message ? message->data.result : CURLE_OK;
    }
    if (c->body.length > 0 || !c->done) {
        lua_pushlstring(L, c->body.data, c->body.length);
        c->body.length = 0;
        return 1;
    }
    lua_pushnil(L);
    if (c->result == CURLE_OK)
        return 1;
    lua_pushstring(L, *c->reason ? c->reason : curl.easy_strerror(c->result));
    lua_pushboolean(L, c->result == CURLE_PEER_FAILED_VERIFICATION || c->result == CURLE_SSL_CACERT_BADFILE);
    return 3;
}

/* connection:head(): the status and the headers' text, once the body has begun; and where a redirect leads, once it has
 * ended. */
static int l_head(lua_State *L) {
    connection *c = check_requested(L);
    long status = 0;
    char *location = NULL;
    curl.easy_getinfo(c->easy, CURLINFO_RESPONSE_CODE, &status);
    curl.easy_getinfo(c->easy, CURLINFO_REDIRECT_URL, &location);
    lua_pushinteger(L, status);
    lua_pushlstring(L, c->head.data, c->head.length);
    lua_pushstring(L, location);
    return 3;
}

int cli_http_connect(lua_State *L) {
    static const luaL_Reg methods[] = {{"get", l_get}, {"read", l_read}, {"head", l_head}, {NULL, NULL}};
    load_libcurl(L);
    ms_lua_define(L, CONNECTION, methods, l_close);
    connection *c = ms_lua_new(L, CONNECTION, sizeof *c);
    if (!(c->multi = curl.multi_init()))
        ms_lua_error(L, "libcurl cannot start");
    return 1;
}
