#include "tests/embed/support.h"

#include <errno.h>
#include <sys/inotify.h>
#include <unistd.h>

static void open_restricted(host *h) {
    open_with(h, (ms_options){.restricted = true});
}

Test(restricted, has_no_io_os_native_modules_or_bytecode) {
    host h, trusted;
    open_restricted(&h);
    RUN(h, "assert(not (io or os or dofile or loadfile or string.dump or package.loadlib or package.searchpath))\n"
           "assert(not (package.loaded.io or package.loaded.os or debug.getregistry or debug.getupvalue or "
           "debug.sethook))\n"
           "assert(not debug.getinfo) -- inside a reader, it would give the `load` that takes bytecode\n"
           "assert(require 'debug' == debug and load 'return 1'() == 1 and load('return x', 'name', 'b', { x = 2 })() "
           "== 2)");
    RUN_FAILS(h, "require 'io'", MS_ELUA, "the host does not allow");
    RUN_FAILS(h, "package.path = './?.lua' require 'tests.shell'", MS_ELUA, "the host does not allow");
    RUN_FAILS(h, "load('', '@stdlib/init.lua')", MS_ELUA, "reserved for the standard library");

    open_host(&trusted);
    ms_any bytecode, results[2];
    RUN(trusted, "function dump() return string.dump(function() end) end");
    OK(ms_call(trusted.interp, "dump", NULL, 0, &bytecode, 1, &err));
    OK(ms_call(h.interp, "load", (ms_any[]){bytecode, ms_any_text("x"), ms_any_text("b")}, 3, results, 2, &err));
    cr_assert(results[0].kind == MS_NIL && strstr(results[1].text, "attempt to load a binary chunk"));
    ms_close(trusted.interp);
    ms_close(h.interp);
}

Test(restricted, trains_and_loads_every_library) {
    host h;
    open_restricted(&h);
    RUN(h, "ms.init { seed = 1 }");
    RUN(h, LINE_FITTING);
    RUN(h,
        "local x = ms.tensor { 1, 2 } assert(step(x, x) == 2.5 and step(x, x) == 0.625)\n"
        "for name in ('checkpoint data formats help json lora models nn optim pipeline plot schedules tensorboard '\n"
        "  .. 'timers tokenizer training'):gmatch '%a+' do assert(ms[name]) end\n"
        "assert(ms.json.decode(ms.json.encode { 1 })[1] == 1 and ms.tokenizer.bytes():encode('a')[1] == 97)");
    ms_close(h.interp);
}

/* The kernel reports whatever is opened, made, changed or removed in the folder. */
Test(restricted, no_function_touches_a_file) {
    char folder[] = "/tmp/moonshard-test-XXXXXX", file[64], code[256], events[4096];
    cr_assert_not_null(mkdtemp(folder));
    snprintf(file, sizeof file, "%s/secret.json", folder);
    FILE *secret = fopen(file, "w");
    cr_assert(secret && fputs("[1]", secret) >= 0 && fclose(secret) == 0);
    int watch = inotify_init1(IN_NONBLOCK);
    cr_assert_geq(inotify_add_watch(watch, folder, IN_ALL_EVENTS), 0);

    host h;
    open_restricted(&h);
    snprintf(code, sizeof code, "folder, file, new = '%s', '%s', '%s/new'", folder, file, folder);
    RUN(h, code);
    RUN(h, LINE_FITTING);
    RUN(h, "step(ms.ones { 1 }, ms.ones { 1 })");
    const char *const uses[] = {"trainer:save(new)",
                                "trainer:load(folder)",
                                "ms.checkpoint.open(folder)",
                                "ms.json.read(file)",
                                "ms.checkpoint.write(trainer:source(), new)",
                                "ms.formats.open(folder)",
                                "ms.tokenizer.load(file)",
                                "ms.data.open(file)",
                                "ms.data.npy(file)",
                                "ms.tensorboard.open(new)"};
    for (size_t i = 0; i < sizeof uses / sizeof *uses; i++)
        RUN_FAILS(h, uses[i], MS_EINVAL, "the host does not allow");
    ms_error refusal;
    cr_assert_eq(ms_run_script(h.interp, "pretrain_gpt", 2, (char *[]){"--data-path", file}, &refusal), MS_EINVAL);
    cr_assert_not_null(strstr(refusal.message, "finding a file needs file access"), "%s", refusal.message);

    RUN(h,
        "local values = { file, folder, new, { file }, {}, 1 }\n" /* a script can reach the native functions too */
        "for name, f in pairs((require 'moonshard.core')) do\n"
        "  for _, a in ipairs(type(f) == 'function' and name ~= 'write' and name ~= 'set_alone' and values or {}) do\n"
        "    for _, b in ipairs(values) do pcall(f, a, b) pcall(f, a, b, new) end end end");
    ms_close(h.interp);
    cr_assert(read(watch, events, sizeof events) < 0 && errno == EAGAIN);
    cr_assert(unlink(file) == 0 && rmdir(folder) == 0 && read(watch, events, sizeof events) > 0);
    close(watch);
}
