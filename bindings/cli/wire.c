#include "bindings/cli/wire.h"
#include "vm/ranks/wait.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { BACKLOG = 16 };

const char *const cli_kind_names[] = {"hello",   "entry",   "complete", "interrupt", "quit",   "ready",
                                      "resumed", "goodbye", "ended",    "stdout",    "stderr", "print",
                                      "values",  "failure", "once",     "notice",    NULL};

/* A new socket that is bound or connected to `path`, or -1 and errno. An address holds only 107 bytes, so it names the
 * folder by a descriptor. */
static int open_socket(const char *path, bool binds) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    char folder_path[PATH_MAX];
    snprintf(folder_path, sizeof folder_path, "%.*s.", (int)(name - path), path);
    int folder = open(folder_path, O_PATH | O_CLOEXEC);
    if (folder < 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s", folder, name);
    int made = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), problem = 0;
    const struct sockaddr *to = (const struct sockaddr *)&address;
    if (length >= (int)sizeof address.sun_path)
        problem = ENAMETOOLONG;
    else if (made < 0 ||
             (binds ? fchmod(made, S_IRUSR | S_IWUSR) || bind(made, to, sizeof address) || listen(made, BACKLOG)
                    : connect(made, to, sizeof address)))
        problem = errno;
    close(folder);
    if (problem && made >= 0)
        close(made);
    errno = problem;
    return problem ? -1 : made;
}

ms_status cli_check_vacant(const char *path, ms_error *err) {
    struct stat file;
    if (lstat(path, &file) == 0) {
        if (!S_ISSOCK(file.st_mode))
            return ms_fail(err, MS_EIO, "cannot listen on '%s': it exists, and is not a socket; name another", path);
        int probe = open_socket(path, false);
        bool taken = probe >= 0 || errno == EAGAIN;
        if (probe >= 0)
            close(probe);
        else if (errno == ECONNREFUSED)
            unlink(path);
        if (taken)
            return ms_fail(err, MS_EIO, "cannot listen on '%s': another job is using it; name another socket", path);
    }
    return MS_OK;
}

ms_status cli_listen(const char *path, int *out, ms_error *err) {
    MS_TRY(cli_check_vacant(path, err));
    *out = open_socket(path, true);
    return *out >= 0 ? MS_OK : ms_fail(err, MS_EIO, "cannot listen on '%s': %s", path, strerror(errno));
}

ms_status cli_connect(const char *path, int *out, ms_error *err) {
    int made = open_socket(path, false);
    if (made < 0)
        return ms_fail(err, MS_EIO, "cannot attach to '%s': %s%s", path, strerror(errno),
                       errno == ENOENT || errno == ECONNREFUSED
                           ? "; is its job still running, with rank 0 on this host, and started with --listen?"
                           : "");
    if (!cli_peer_is_owner(made)) {
        close(made);
        return ms_fail(err, MS_EIO, "cannot attach to '%s': its job belongs to another user", path);
    }
    *out = made;
    return MS_OK;
}

bool cli_peer_is_owner(int socket) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

static bool transfer(int socket, short direction, char *bytes, size_t count, double patience) {
    for (double since = ms_now(); count > 0;) {
        ssize_t moved = direction == POLLOUT ? send(socket, bytes, count, MSG_NOSIGNAL | MSG_DONTWAIT)
                                             : recv(socket, bytes, count, MSG_DONTWAIT);
        if (moved > 0) {
            bytes += moved, count -= (size_t)moved;
            since = ms_now();
        } else if (moved == 0 || errno != EAGAIN || ms_now() - since > patience) {
            return false;
        } else {
            poll(&(struct pollfd){.fd = socket, .events = direction}, 1, 100);
        }
    }
    return true;
}

bool cli_send(int socket, cli_header header, const char *text, double patience) {
    return transfer(socket, POLLOUT, (char *)&header, sizeof header, patience) &&
           transfer(socket, POLLOUT, (char *)text, header.length, patience);
}

bool cli_receive(int socket, cli_header *header, char **text, double patience) {
    if (!transfer(socket, POLLIN, (char *)header, sizeof *header, patience) || header->kind >= CLI_KINDS ||
        header->length > CLI_LONGEST_MESSAGE)
        return false;
    char *grown = realloc(*text, (size_t)header->length + 1);
    if (!grown)
        return false;
    *text = grown;
    grown[header->length] = '\0';
    return transfer(socket, POLLIN, grown, header->length, patience);
}
