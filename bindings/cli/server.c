/* Rank 0's socket, and the one front end that is attached to it. */
#include "bindings/cli/console.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PATIENCE = 2 }; /* seconds that a front end may hold up a running script, or pause inside a request */

ms_status cli_server_open(cli_console *c, const char *path, ms_error *err) {
    c->server = (cli_server){.path = path, .listener = -1, .client = -1};
    if (c->ctx->rank != 0)
        return MS_OK;
    MS_TRY(cli_listen(path, &c->server.listener, err));
    lstat(path, &c->server.file);
    return MS_OK;
}

static void hang_up(cli_server *server) {
    if (server->client >= 0)
        close(server->client);
    server->client = -1;
    server->wanted = false;
}

void cli_server_close(cli_console *c) {
    cli_server *server = &c->server;
    struct stat file;
    if (server->listener >= 0) {
        if (lstat(server->path, &file) == 0 && file.st_ino == server->file.st_ino && file.st_dev == server->file.st_dev)
            unlink(server->path);
        close(server->listener);
    }
    cli_server_say(c, CLI_ENDED, "");
    hang_up(server);
    free(server->request);
}

bool cli_server_tell(cli_console *c, cli_header header, const char *text) {
    /* A slow reader is dropped before the other ranks give up on this one. */
    if (c->server.client >= 0 &&
        !cli_send(c->server.client, header, text, c->resumed ? PATIENCE : c->ctx->deadline / 2))
        hang_up(&c->server);
    return c->server.client >= 0;
}

void cli_server_say(cli_console *c, cli_kind kind, const char *text) {
    cli_server_tell(c, (cli_header){.kind = kind, .length = (uint32_t)strlen(text)}, text);
}

static void turn_away(int visitor, const char *why) {
    cli_send(visitor, (cli_header){.kind = CLI_GOODBYE, .length = (uint32_t)strlen(why)}, why, 0);
    close(visitor);
}

void cli_server_dismiss(cli_console *c, const char *why) {
    if (c->server.client >= 0)
        turn_away(c->server.client, why);
    c->server.client = -1;
    c->server.wanted = false;
}

/* The newcomer wins, since the old front end may be behind a connection that has died unnoticed. */
static bool admit(cli_console *c) {
    cli_server *server = &c->server;
    int visitor = accept4(server->listener, NULL, NULL, SOCK_CLOEXEC);
    if (visitor < 0)
        return false;
    cli_header hello;
    if (!cli_peer_is_owner(visitor)) {
        turn_away(visitor, "the job belongs to another user");
        return false;
    }
    if (!cli_receive(visitor, &hello, &server->request, PATIENCE) || hello.kind != CLI_HELLO ||
        strcmp(server->request, CLI_PROTOCOL) != 0) {
        turn_away(visitor, "the job runs another version of Moonshard");
        return false;
    }
    cli_server_dismiss(c, "another prompt has attached");
    server->client = visitor;
    server->wanted = true;
    char answer[32];
    snprintf(answer, sizeof answer, "%d %s", c->ctx->size, c->is_prompt ? "prompt" : "script");
    cli_server_say(c, CLI_HELLO, answer);
    return true;
}

bool cli_must_resume(const cli_console *c) {
    return !c->is_prompt && (c->server.client < 0 || atomic_load(&c->ctx->interrupt) ||
                             (atomic_load(&c->ctx->stop) && atomic_load(&c->ctx->stoppable)));
}

cli_header cli_server_wait(cli_console *c, double seconds) {
    cli_server *server = &c->server;
    const cli_header none = {.kind = CLI_KINDS};
    struct pollfd watched[] = {{.fd = server->listener, .events = POLLIN}, {.fd = server->client, .events = POLLIN}};
    if (server->listener < 0 || poll(watched, MS_COUNT(watched), (int)(1000 * seconds)) <= 0)
        return none;
    if (watched[0].revents && admit(c))
        return (cli_header){.kind = CLI_HELLO};
    cli_header request = none;
    if (watched[1].revents && !cli_receive(server->client, &request, &server->request, PATIENCE)) {
        hang_up(server);
        return none;
    }
    server->wanted |= request.kind == CLI_INTERRUPT;
    return request;
}
