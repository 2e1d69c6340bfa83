/* Rank 0's socket, and the one front end that is attached to it. */
#include "bindings/cli/console.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PATIENCE = 2 }; /* seconds that a front end may hold up a running script, or pause inside a request */

ms_status cli_door_open(cli_console *c, const char *path, ms_error *err) {
    c->door = (cli_door){.path = path, .listener = -1, .client = -1};
    if (c->ctx->rank != 0)
        return MS_OK;
    MS_TRY(cli_listen(path, &c->door.listener, err));
    lstat(path, &c->door.file);
    return MS_OK;
}

static void hang_up(cli_door *door) {
    if (door->client >= 0)
        close(door->client);
    door->client = -1;
    door->wanted = false;
}

void cli_door_close(cli_console *c) {
    cli_door *door = &c->door;
    struct stat file;
    if (door->listener >= 0) {
        if (lstat(door->path, &file) == 0 && file.st_ino == door->file.st_ino && file.st_dev == door->file.st_dev)
            unlink(door->path);
        close(door->listener);
    }
    cli_door_say(c, CLI_ENDED, "");
    hang_up(door);
    free(door->request);
}

bool cli_door_tell(cli_console *c, cli_header header, const char *text) {
    /* A slow reader is dropped before the other ranks give up on this one. */
    if (c->door.client >= 0 && !cli_send(c->door.client, header, text, c->resumed ? PATIENCE : c->ctx->deadline / 2))
        hang_up(&c->door);
    return c->door.client >= 0;
}

void cli_door_say(cli_console *c, cli_kind kind, const char *text) {
    cli_door_tell(c, (cli_header){.kind = kind, .length = (uint32_t)strlen(text)}, text);
}

static void turn_away(int visitor, const char *why) {
    cli_send(visitor, (cli_header){.kind = CLI_GOODBYE, .length = (uint32_t)strlen(why)}, why, 0);
    close(visitor);
}

void cli_door_dismiss(cli_console *c, const char *why) {
    if (c->door.client >= 0)
        turn_away(c->door.client, why);
    c->door.client = -1;
    c->door.wanted = false;
}

/* The newcomer wins, since the old front end may be behind a connection that has died unnoticed. */
static bool admit(cli_console *c) {
    cli_door *door = &c->door;
    int visitor = accept4(door->listener, NULL, NULL, SOCK_CLOEXEC);
    if (visitor < 0)
        return false;
    cli_header hello;
    if (!cli_peer_is_owner(visitor)) {
        turn_away(visitor, "the job belongs to another user");
        return false;
    }
    if (!cli_receive(visitor, &hello, &door->request, PATIENCE) || hello.kind != CLI_HELLO ||
        strcmp(door->request, CLI_PROTOCOL) != 0) {
        turn_away(visitor, "the job runs another version of Moonshard");
        return false;
    }
    cli_door_dismiss(c, "another front end has attached");
    door->client = visitor;
    door->wanted = true;
    char answer[32];
    snprintf(answer, sizeof answer, "%d %s", c->ctx->size, c->is_prompt ? "prompt" : "script");
    cli_door_say(c, CLI_HELLO, answer);
    return true;
}

bool cli_must_resume(const cli_console *c) {
    return !c->is_prompt && (c->door.client < 0 || atomic_load(&c->ctx->interrupt) ||
                             (atomic_load(&c->ctx->stop) && atomic_load(&c->ctx->stoppable)));
}

cli_header cli_door_wait(cli_console *c, double seconds) {
    cli_door *door = &c->door;
    const cli_header none = {.kind = CLI_KINDS};
    struct pollfd watched[] = {{.fd = door->listener, .events = POLLIN}, {.fd = door->client, .events = POLLIN}};
    if (door->listener < 0 || poll(watched, MS_COUNT(watched), (int)(1000 * seconds)) <= 0)
        return none;
    if (watched[0].revents && admit(c))
        return (cli_header){.kind = CLI_HELLO};
    cli_header request = none;
    if (watched[1].revents && !cli_receive(door->client, &request, &door->request, PATIENCE)) {
        hang_up(door);
        return none;
    }
    door->wanted |= request.kind == CLI_INTERRUPT;
    return request;
}
