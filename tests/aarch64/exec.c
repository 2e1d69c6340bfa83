/* Criterion starts each test by executing its own program again. An emulated program cannot do that unless the machine
 * has registered the emulator with binfmt_misc, so this execve names the emulator. */
#include <sys/syscall.h>
#include <unistd.h>

int execve(const char *path, char *const argv[], char *const envp[]) {
    int count = 0;
    while (argv[count])
        count++;
    const char *words[count + 5];
    words[0] = "env";
    words[1] = "qemu-aarch64";
    words[2] = path;
    for (int i = 1; i <= count; i++)
        words[2 + i] = argv[i];
    return (int)syscall(SYS_execve, "/usr/bin/env", words, envp);
}
