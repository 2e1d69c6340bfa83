#include "bindings/lua/corpus_input.h"

#include "bindings/lua/files.h"
#include "vm/base/hash.h"
#include "vm/files/file.h"

#include <sys/stat.h>

#define INPUTS "ms.CorpusInputs"

enum { HEAD_BYTES = 1 << 14, CHECKED_BYTES = 1 << 20 };

static int l_close(lua_State *L) {
    ms_corpus_input *inputs = luaL_checkudata(L, 1, INPUTS);
    for (size_t i = 0; i < lua_rawlen(L, 1) / sizeof *inputs; i++) {
        ms_text_input_close(&inputs[i].text);
        ms_records_release(&inputs[i].records);
    }
    return 0;
}

ms_corpus_input *ms_lua_new_inputs(lua_State *L, int count) {
    return ms_lua_new(L, INPUTS, (size_t)count * sizeof(ms_corpus_input));
}

static ms_corpus_input *check_reader(lua_State *L, int index) {
    ms_corpus_input *input = luaL_checkudata(L, index, INPUTS);
    if (lua_rawlen(L, index) != sizeof *input || !input->text.file)
        ms_lua_error(L, "this data file is closed");
    return input;
}

static void get_format(lua_State *L, int table, ms_corpus_input *out) {
    static const char *const formats[] = {"text", "bytes", "jsonl", "json", "table", NULL};
    lua_getfield(L, table, "separator");
    int format = ms_lua_get_choice(L, table, "format", formats);
    out->content = format < MS_RECORDS ? (ms_content)format : MS_RECORDS;
    out->records.container = format < MS_RECORDS ? MS_JSON_LINES : (ms_container)(format - MS_RECORDS);
    const char *separator = luaL_optstring(L, -1, ",");
    out->records.dialect = (ms_csv_dialect){separator[0], separator[0] && separator[1] == ' '};
    out->records.title_lines = ms_lua_get_integer(L, table, "title_lines", 0);
    lua_pop(L, 1);
}

void ms_lua_get_input(lua_State *L, int table, ms_corpus_input *out) {
    luaL_checktype(L, table, LUA_TTABLE);
    if (lua_getfield(L, table, "reader") != LUA_TNIL) {
        ms_corpus_input *reader = check_reader(L, -1);
        *out = *reader;
        *reader = (ms_corpus_input){0};
    }
    luaL_argcheck(L, lua_getfield(L, table, "path") == LUA_TSTRING, table, "paths expected");
    out->path = out->text.path = lua_tostring(L, -1);
    lua_pop(L, 2);
    get_format(L, table, out);
}

/* open_text(path): a reader, the start of the text, and its packing: "gzip", "zstd", "xz", "Parquet" or nil. */
static int l_open_text(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "reading data");
    ms_text_input *text = &ms_lua_new_inputs(L, 1)->text;
    lua_pushvalue(L, 1);
    lua_setiuservalue(L, -2, 1);
    ms_error err;
    ms_lua_try(L, ms_text_input_open(path, false, text, &err), &err);
    bool is_parquet = ms_source_is_parquet(text->file);
    ms_lua_try(L, ms_text_input_fill(text, is_parquet ? 0 : HEAD_BYTES, &err), &err);
    lua_pushlstring(L, text->text, text->length < HEAD_BYTES ? text->length : HEAD_BYTES);
    lua_pushstring(L, is_parquet ? "Parquet" : ms_source_compression(text->file));
    return 3;
}

/* reader:skip(bytes): takes about so much, or all that is left. */
static int l_skip(lua_State *L) {
    ms_text_input *text = &check_reader(L, 1)->text;
    ms_error err;
    for (lua_Integer left = luaL_checkinteger(L, 2); left > 0 && !text->ended; left -= (lua_Integer)text->length) {
        ms_text_input_take(text, text->length);
        ms_lua_try(L, ms_text_input_fill(text, 1, &err), &err);
    }
    return 0;
}

/* Pushes the JSON text of a record, and its fields if they are wanted. The arguments are the record, and its text
 * unless it is a table's row. */
static int push_record(lua_State *L) {
    json_t *record = lua_touserdata(L, 1);
    if (lua_isnil(L, 2)) {
        luaL_Buffer buffer;
        size_t length = json_dumpb(record, NULL, 0, JSON_COMPACT);
        json_dumpb(record, luaL_buffinitsize(L, &buffer, length), length, JSON_COMPACT);
        luaL_pushresultsize(&buffer, length);
    } else {
        lua_pushvalue(L, 2);
    }
    if (!lua_toboolean(L, 3))
        return 1;
    lua_newtable(L);
    for (void *at = json_object_iter(record); at; at = json_object_iter_next(record, at)) {
        const json_t *value = json_object_iter_value(at);
        lua_newtable(L);
        ms_lua_set_string(L, "key", json_object_iter_key(at));
        ms_lua_set_string(L, "text", json_string_value(value));
        ms_lua_append(L);
    }
    return 2;
}

/* reader:record(format, peeks): its place, its JSON text and, with `peeks`, { { key, text }... }; or false and the
 * fault of a bad record; or nothing at the end. With `peeks` a good record stays unread. */
static int l_record(lua_State *L) {
    ms_corpus_input *input = check_reader(L, 1);
    ms_text_input *text = &input->text;
    luaL_checktype(L, 2, LUA_TTABLE);
    bool peeks = lua_toboolean(L, 3);
    lua_settop(L, 2);
    get_format(L, 2, input);
    size_t length;
    ms_error err;
    ms_lua_try(L, ms_records_find(&input->records, text, &length, &err), &err);
    if (length == 0)
        return 0;
    lua_pushfstring(L, "%s:%I", text->path, (lua_Integer)text->line);
    lua_pushcfunction(L, push_record);
    lua_pushnil(L);
    if (input->records.container == MS_TABLE)
        lua_pushnil(L);
    else
        lua_pushlstring(L, text->text, length);
    lua_pushboolean(L, peeks);
    json_t *record = NULL;
    ms_status status = ms_check_utf8(text->text, length, text->path, text->line, &err);
    if (status == MS_OK && ms_records_parse(&input->records, text->text, length, &record, &err) != MS_OK)
        status = ms_wrap(&err, "%s", lua_tostring(L, 3));
    if (status != MS_OK || !peeks)
        ms_text_input_take(text, length);
    if (status == MS_EDATA) {
        lua_pushboolean(L, false);
        lua_pushstring(L, err.message);
        return 2;
    }
    ms_lua_try(L, status, &err);
    lua_pushlightuserdata(L, record);
    lua_replace(L, 5);
    int pushed = lua_pcall(L, 3, 2, 0);
    json_decref(record);
    return pushed == LUA_OK ? 3 : lua_error(L);
}

/* reader:bytes(): how much of the file has been read. */
static int l_bytes(lua_State *L) {
    lua_pushinteger(L, check_reader(L, 1)->text.bytes);
    return 1;
}

/* reader:check(): takes some text, which must be UTF-8, and gives its length. That is 0 at the end. */
static int l_check(lua_State *L) {
    ms_text_input *text = &check_reader(L, 1)->text;
    ms_error err;
    ms_lua_try(L, ms_text_input_fill(text, CHECKED_BYTES + 1, &err), &err);
    size_t length = text->length > CHECKED_BYTES ? ms_character_start(text->text, CHECKED_BYTES) : text->length;
    if (ms_check_utf8(text->text, length, text->path, text->line, &err) != MS_OK) {
        ms_error advised; /* only here, for text without a tokenizer, are bytes an alternative */
        ms_error_set(&advised, err.code, "%s, or give --data-format bytes if it is binary", err.message);
        ms_lua_raise(L, &advised);
    }
    ms_text_input_take(text, length);
    lua_pushinteger(L, (lua_Integer)length);
    return 1;
}

/* file_stamp(path): an integer that changes when the file does. */
static int l_file_stamp(lua_State *L) {
    const char *path = ms_lua_check_path(L, 1, "reading data");
    struct stat about;
    ms_error err;
    if (stat(path, &about) != 0)
        ms_lua_try(L, ms_file_error(&err, "read", path), &err);
    int64_t facts[] = {about.st_size, about.st_mtim.tv_sec, about.st_mtim.tv_nsec, about.st_ctim.tv_sec,
                       about.st_ctim.tv_nsec};
    lua_pushinteger(L, (lua_Integer)ms_hash_bytes(0, facts, sizeof facts));
    return 1;
}

void ms_lua_open_corpus_input(lua_State *L) {
    static const luaL_Reg methods[] = {{"record", l_record}, {"bytes", l_bytes}, {"skip", l_skip},
                                       {"check", l_check},   {"close", l_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"open_text", l_open_text}, {"file_stamp", l_file_stamp}, {NULL, NULL}};
    ms_lua_define(L, INPUTS, methods, l_close);
    luaL_setfuncs(L, functions, 0);
}
