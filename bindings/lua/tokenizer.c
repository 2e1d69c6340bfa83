/* Tokenizers. Reading their files is left to stdlib/tokenizer. */
#include "bindings/lua/tokenizer.h"

#include "bindings/lua/files.h"

#include <stdlib.h>

static const char TYPE[] = "ms.NativeTokenizer";

/* It also owns the results of calls, so that nothing is lost when Lua raises while copying them. */
typedef struct handle {
    ms_tokenizer *tokenizer;
    ms_encoder *encoder; /* made when first needed */
    ms_ids ids, found;
    ms_chars text;
    json_t *tree, *merges; /* while it is loaded */
} handle;

static handle *check_handle(lua_State *L, int index) {
    handle *h = luaL_checkudata(L, index, TYPE);
    if (!h->tokenizer)
        ms_lua_error(L, "this tokenizer is closed");
    return h;
}

const ms_tokenizer *ms_lua_check_tokenizer(lua_State *L, int index) {
    return check_handle(L, index)->tokenizer;
}

static void drop_tree(handle *h) {
    json_decref(h->tree);
    json_decref(h->merges);
    h->tree = h->merges = NULL;
}

static int l_release(lua_State *L) {
    handle *h = luaL_checkudata(L, 1, TYPE);
    drop_tree(h);
    ms_encoder_free(h->encoder);
    ms_tokenizer_free(h->tokenizer);
    free(h->ids.data);
    free(h->found.data);
    free(h->text.data);
    *h = (handle){0};
    return 0;
}

static void try_named(lua_State *L, ms_status status, const char *what, ms_error *err) {
    ms_lua_try(L, status == MS_OK ? MS_OK : ms_wrap(err, "%s", what), err);
}

/* Has the function at `amend` change the file's tree. Copying the vocabulary and the merges there and back would double
 * the time that loading takes, so it does not see the merges, and what it does to the vocabulary is lost. */
static void amend_tree(lua_State *L, handle *h, int amend) {
    json_t *model = json_object_get(h->tree, "model");
    h->merges = json_incref(json_object_get(model, "merges"));
    json_object_del(model, "merges");
    lua_pushvalue(L, amend);
    ms_lua_push_json(L, h->tree);
    lua_call(L, 1, 1);
    json_t *amended = ms_lua_check_json(L, -1), *vocab = json_object_get(model, "vocab");
    model = json_object_get(amended, "model");
    if ((vocab && json_object_set(model, "vocab", vocab) != 0) ||
        (h->merges && json_object_set(model, "merges", h->merges) != 0))
        ms_lua_raise(L, &(ms_error){MS_ENOMEM, "out of memory"});
    json_decref(h->tree);
    h->tree = json_incref(amended);
}

/* (json, name, amend), or nothing for bytes -> tokenizer, size, hash */
static int l_new_tokenizer(lua_State *L) {
    size_t length;
    const char *json = luaL_optlstring(L, 1, NULL, &length), *name = luaL_optstring(L, 2, "bytes");
    lua_settop(L, 3);
    handle *h = ms_lua_new(L, TYPE, sizeof *h);
    ms_error err;
    if (json) {
        ms_lua_try(L, ms_json_parse(json, length, JSON_ALLOW_NUL, name, &h->tree, &err), &err);
        if (json_is_object(json_object_get(h->tree, "model")))
            amend_tree(L, h, 3);
        ms_lua_try(L, ms_tokenizer_load(h->tree, name, &h->tokenizer, &err), &err);
        json_object_clear(h->tree); /* the collector owns a reference too */
        drop_tree(h);
    } else {
        ms_lua_try(L, ms_tokenizer_bytes(&h->tokenizer, &err), &err);
    }
    lua_settop(L, 4);
    ms_lua_count_bytes(L, 8 * length);
    lua_pushinteger(L, ms_tokenizer_size(h->tokenizer));
    lua_pushinteger(L, (lua_Integer)ms_tokenizer_hash(h->tokenizer));
    return 3;
}

/* (bytes, name) -> SentencePiece's .model file, as a table that is like a tokenizer.json */
static int l_parse_sentencepiece(lua_State *L) {
    size_t length;
    const char *bytes = luaL_checklstring(L, 1, &length), *name = luaL_checkstring(L, 2);
    handle *h = ms_lua_new(L, TYPE, sizeof *h);
    ms_error err;
    ms_lua_try(L, ms_sentencepiece_parse(bytes, length, name, &h->tree, &err), &err);
    ms_lua_push_json(L, h->tree);
    drop_tree(h);
    return 1;
}

static void push_ids(lua_State *L, const ms_ids *ids) {
    lua_createtable(L, ids->count < INT32_MAX ? (int)ids->count : 0, 0);
    for (size_t i = 0; i < ids->count; i++) {
        lua_pushinteger(L, ids->data[i]);
        lua_rawseti(L, -2, (lua_Integer)i + 1);
    }
}

static void push_encoded(lua_State *L, handle *h, ms_encode_options options) {
    size_t length;
    const char *text = luaL_checklstring(L, 2, &length);
    ms_error err;
    if (!h->encoder)
        ms_lua_try(L, ms_encoder_new(h->tokenizer, &h->encoder, &err), &err);
    h->ids.count = h->found.count = 0;
    try_named(L, ms_encode(h->encoder, text, length, options, &h->ids, &err), "encode", &err);
    push_ids(L, &h->ids);
}

/* (text, add_special, special_as_text) -> ids */
static int l_encode(lua_State *L) {
    ms_encode_options options = {.add_special = lua_toboolean(L, 3), .special_as_text = lua_toboolean(L, 4)};
    push_encoded(L, check_handle(L, 1), options);
    return 1;
}

/* (text, spelled) -> ids, found; as in ms_encode_options, but counted from 1 and with each token's last byte */
static int l_locate(lua_State *L) {
    int count;
    ms_ids spelled = {.data = ms_lua_check_ints(L, 3, "locate: each byte", &count)};
    spelled.count = (size_t)count;
    for (int i = 0; i < count; i++)
        spelled.data[i]--;
    handle *h = check_handle(L, 1);
    push_encoded(L, h, (ms_encode_options){.spelled = &spelled, .found = &h->found});
    for (size_t i = 0; i < h->found.count; i += 3)
        h->found.data[i]++, h->found.data[i + 2]++;
    push_ids(L, &h->found);
    return 2;
}

/* (ids, skip_special) -> text */
static int l_decode(lua_State *L) {
    bool skip_special = lua_toboolean(L, 3);
    int count;
    const int32_t *ids = ms_lua_check_ints(L, 2, "decode: each id", &count);
    handle *h = check_handle(L, 1);
    ms_error err;
    h->text.count = 0;
    try_named(L, ms_decode(h->tokenizer, ids, (size_t)count, skip_special, &h->text, &err), "decode", &err);
    lua_pushlstring(L, h->text.data, h->text.count);
    return 1;
}

static int l_id(lua_State *L) {
    size_t length;
    const char *token = luaL_checklstring(L, 2, &length);
    int32_t id = ms_tokenizer_id(ms_lua_check_tokenizer(L, 1), token, length);
    if (id < 0)
        lua_pushnil(L);
    else
        lua_pushinteger(L, id);
    return 1;
}

static int l_token(lua_State *L) {
    size_t length;
    const char *token = ms_tokenizer_token(ms_lua_check_tokenizer(L, 1), luaL_checkinteger(L, 2), &length);
    if (token)
        lua_pushlstring(L, token, length);
    else
        lua_pushnil(L);
    return 1;
}

/* () -> what the template puts before a text */
static int l_before(lua_State *L) {
    push_ids(L, ms_tokenizer_before(ms_lua_check_tokenizer(L, 1)));
    return 1;
}

void ms_lua_open_tokenizer(lua_State *L) {
    static const luaL_Reg methods[] = {{"encode", l_encode}, {"decode", l_decode}, {"id", l_id}, {"token", l_token},
                                       {"before", l_before}, {"locate", l_locate}, {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"new_tokenizer", l_new_tokenizer}, {"parse_sentencepiece", l_parse_sentencepiece}, {NULL, NULL}};
    ms_lua_define(L, TYPE, methods, l_release);
    luaL_setfuncs(L, functions, 0);
}
