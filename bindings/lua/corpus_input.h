/* Files of text or of records, for Lua to look at and for a corpus builder to read. */
#ifndef MS_LUA_CORPUS_INPUT_H
#define MS_LUA_CORPUS_INPUT_H

#include "bindings/lua/binding.h"
#include "vm/text/corpus_builder.h"

/* Pushes a userdata with that many closed inputs. It closes them when it is collected. */
ms_corpus_input *ms_lua_new_inputs(lua_State *L, int count);

/* From { path, format, separator, title_lines, reader }, which must outlive *out. It takes over `reader`'s file. */
void ms_lua_get_input(lua_State *L, int table, ms_corpus_input *out);

void ms_lua_open_corpus_input(lua_State *L);

#endif
