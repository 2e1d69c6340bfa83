/* Mapped files of tokens and numbers. */
#include "bindings/lua/dataset.h"

#include "bindings/lua/files.h"
#include "vm/text/corpus.h"
#include "vm/text/nanogpt.h"

#include <inttypes.h>

#define MAPPED "ms.MappedFile"

static int l_release(lua_State *L) {
    ms_corpus **slot = (ms_corpus **)luaL_checkudata(L, 1, MAPPED);
    ms_corpus_free(*slot);
    *slot = NULL;
    return 0;
}

static const ms_corpus *check_corpus(lua_State *L, int checked) {
    const ms_corpus *corpus = ms_lua_check_open(L, 1, MAPPED, "data file");
    ms_error err;
    if (!lua_toboolean(L, checked))
        ms_lua_try(L, ms_corpus_check(corpus, &err), &err);
    return corpus;
}

/* map_file(path, format): the file, and { stored, shape, documents }. */
static int l_map_file(lua_State *L) {
    static const char *const formats[] = {"bytes", "npy", "llm.c", "indexed", NULL};
    const char *path = ms_lua_check_path(L, 1, "reading data");
    ms_corpus_format format = (ms_corpus_format)luaL_checkoption(L, 2, NULL, formats);
    ms_corpus **slot = (ms_corpus **)ms_lua_new(L, MAPPED, sizeof *slot);
    ms_error err;
    ms_lua_try(L, ms_corpus_open(path, format, slot, &err), &err);
    const ms_array *array = ms_corpus_array(*slot);
    lua_newtable(L);
    ms_lua_set_string(L, "stored", array->stored);
    ms_lua_set_integers(L, "shape", array->dims, array->ndim);
    if (ms_corpus_index(*slot))
        ms_lua_set_integer(L, "documents", ms_corpus_index(*slot)->documents);
    return 2;
}

/* file:read(first, count, checked): rows, from 0, as a string. With `checked`, a read has just looked at the file. */
static int l_read(lua_State *L) {
    const ms_corpus *corpus = check_corpus(L, 4);
    const ms_array *array = ms_corpus_array(corpus);
    int64_t first = ms_lua_check_integer(L, 2, "read: the offset"), count = ms_lua_check_integer(L, 3, "read: count");
    if (first < 0 || count < 0 || count > array->dims[0] - first)
        ms_lua_error(L, "read: cannot read %" PRId64 " items from offset %" PRId64 ", since the file has %" PRId64,
                     count, first, array->dims[0]);
    size_t bytes = (size_t)count * ms_array_row_bytes(array);
    luaL_Buffer rows;
    ms_corpus_read(corpus, first, count, (uint8_t *)luaL_buffinitsize(L, &rows, bytes));
    luaL_pushresultsize(&rows, bytes);
    return 1;
}

static const ms_index *check_document(lua_State *L, int64_t *document) {
    const ms_index *index = ms_corpus_index(check_corpus(L, 3));
    *document = ms_lua_check_integer(L, 2, "document: the number");
    if (!index || *document < 0 || *document >= index->documents)
        ms_lua_error(L, "there is no document %" PRId64 "; they count from 0", *document);
    return index;
}

/* file:sequences(number, checked): the lengths of a document's sequences. */
static int l_sequences(lua_State *L) {
    int64_t document;
    const ms_index *index = check_document(L, &document);
    int64_t first = ms_int64_at(index->firsts, document), next = ms_int64_at(index->firsts, document + 1);
    lua_newtable(L);
    for (int64_t i = first; i >= 0 && i < next && i < index->sequences; i++) {
        lua_pushinteger(L, ms_int32_at(index->lengths, i));
        lua_rawseti(L, -2, i - first + 1);
    }
    return 1;
}

/* file:document(number, checked): its start, its end and the start of its last sequence. Documents count from 0. */
static int l_document(lua_State *L) {
    int64_t document;
    const ms_index *index = check_document(L, &document);
    ms_bounds bounds = ms_index_document(index, document);
    lua_pushinteger(L, bounds.start);
    lua_pushinteger(L, bounds.end);
    lua_pushinteger(L, bounds.last);
    return 3;
}

/* nanogpt_vocabulary(path): the size in a meta.pkl. */
static int l_nanogpt_vocabulary(lua_State *L) {
    int64_t size = 0;
    ms_error err;
    ms_lua_try(L, ms_nanogpt_vocabulary(ms_lua_check_path(L, 1, "reading data"), &size, &err), &err);
    lua_pushinteger(L, size);
    return 1;
}

/* document_starts(tokens, eod): for each of the int64 tokens [rows, length], the position after the last eod that is
 * before it in its row, or 0. */
static int l_document_starts(lua_State *L) {
    const ms_tensor *tokens = ms_lua_check_tensor(L, 1);
    int64_t eod = luaL_checkinteger(L, 2), length = tokens->desc.dims[1];
    luaL_argcheck(L, tokens->desc.dtype == MS_I64 && tokens->desc.ndim == 2, 1, "int64 [rows, length] expected");
    const int64_t *ids = tokens->data;
    int64_t *starts = ms_lua_alloc_tensor(L, &tokens->desc)->data;
    for (int64_t row = 0; row < tokens->desc.dims[0]; row++, ids += length, starts += length)
        for (int64_t i = 0; i < length; i++)
            starts[i] = i == 0 ? 0 : ids[i - 1] == eod ? i : starts[i - 1];
    return 1;
}

void ms_lua_open_dataset(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"read", l_read}, {"document", l_document}, {"sequences", l_sequences}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"map_file", l_map_file},
                                         {"nanogpt_vocabulary", l_nanogpt_vocabulary},
                                         {"document_starts", l_document_starts},
                                         {NULL, NULL}};
    ms_lua_define(L, MAPPED, methods, l_release);
    luaL_setfuncs(L, functions, 0);
    ms_lua_open_corpus_builder(L);
    ms_lua_open_index_writer(L);
}
