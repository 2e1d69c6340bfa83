/* `moonshard --complete WORDS...`, which the shells' completions call: gives stdlib/commands/complete.lua the program's
 * tables. It starts no MPI, since the shell may be inside a job. */
#include "bindings/cli/cli.h"
#include "bindings/embed/interp.h"
#include "bindings/lua/binding.h"
#include "bindings/lua/sources.h"

static void push_command(lua_State *L, const cli_command *command) {
    lua_newtable(L);
    ms_lua_set_string(L, "usage", command->usage);
    ms_lua_set_string(L, "summary", command->summary);
    if (command->module)
        ms_lua_set_string(L, "module", command->module);
    for (const cli_flag *flag = cli_known_flags; flag->name; flag++) {
        if (!(flag->needs & command->takes))
            continue;
        lua_newtable(L);
        ms_lua_set_string(L, "name", flag->name);
        ms_lua_set_string(L, "value", flag->value);
        ms_lua_set_string(L, "help", flag->help);
        lua_rawseti(L, -2, luaL_len(L, -2) + 1);
    }
}

static int complete(lua_State *L) {
    const cli_flags *words = lua_touserdata(L, 1);
    cli_require(L, "moonshard.commands.complete");
    cli_push_words(L, words->argc, words->argv, 1);
    lua_newtable(L);
    for (const cli_command *command = cli_commands; command->name; command++) {
        push_command(L, command);
        lua_setfield(L, -2, command->name);
    }
    lua_newtable(L);
    for (const ms_lua_source *script = ms_scripts; script->name; script++) {
        ms_lua_push_source(L, script);
        lua_setfield(L, -2, script->name);
    }
    lua_call(L, 3, 0);
    return 0;
}

int cli_complete(int argc, char **argv) {
    ms_interp *interp = NULL;
    ms_error err;
    ms_status status = ms_open(&(ms_options){.size = sizeof(ms_options), .threads = 1}, &interp, &err);
    if (status == MS_OK)
        status = ms_interp_protect(interp, complete, &(cli_flags){.argc = argc, .argv = argv}, &err);
    ms_close(interp);
    return status == MS_OK ? 0 : cli_refuse(1, "%s", err.message);
}
