/* An entry in progress. There is no second thread: a clock makes Lua call `attend` wherever it is, and so do lockstep's
 * waits. That moves each rank's output to the front end, and its Ctrl-C to each rank. */
#include "bindings/cli/console.h"
#include "bindings/cli/world.h"
#include "vm/ranks/lockstep.h"
#include "vm/ranks/wait.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const double TICK = 0.02,  /* seconds */
    CLEAN_UP = 0.5,               /* that an interrupted entry gets before nothing can catch the interrupt any more */
    GRACE = 2;                    /* that the others get once a rank has failed */
enum { BACKLOG_BYTES = 1 << 16 }; /* of output, beyond which a rank waits for the front end */

/* ---- Output ---- */

/* On rank 0. What nobody is there to read goes to the job's own output. */
static void deliver(cli_console *c, cli_header header, const char *text) {
    cli_relay *r = &c->relay;
    if (header.kind == CLI_FAILURE && r->failed_at == 0)
        r->failed_at = ms_now();
    if (!cli_server_tell(c, header, text) && header.kind != CLI_VALUES)
        dprintf(r->captures[0].original, "%.*s", (int)header.length, text);
}

static void reserve(cli_bytes *bytes, size_t capacity) {
    if (capacity <= bytes->capacity)
        return;
    bytes->capacity = 2 * capacity;
    char *grown = realloc(bytes->data, bytes->capacity);
    if (!grown)
        cli_abort_world(cli_refuse(EXIT_FAILURE, "out of memory"));
    bytes->data = grown;
}

static void queue(cli_console *c, cli_kind kind, const char *text, size_t length) {
    cli_header header = {kind, (uint32_t)c->ctx->rank, (uint32_t)length};
    cli_bytes *waiting = &c->relay.waiting;
    if (c->ctx->rank == 0) {
        deliver(c, header, text);
        return;
    }
    reserve(waiting, waiting->length + sizeof header + length);
    memcpy(waiting->data + waiting->length, &header, sizeof header);
    memcpy(waiting->data + waiting->length + sizeof header, text, length);
    waiting->length += sizeof header + length;
}

/* The streams go to files in memory and not to pipes, so that neither this process nor a child blocks on them. */
static void collect(cli_console *c) {
    fflush(stdout);
    for (int i = 0; i < MS_COUNT(c->relay.captures); i++) {
        cli_capture *capture = &c->relay.captures[i];
        char text[BACKLOG_BYTES];
        off_t start = capture->offset, end = lseek(capture->file, 0, SEEK_END);
        for (ssize_t got;
             capture->offset < end && (got = pread(capture->file, text, sizeof text, capture->offset)) > 0;) {
            capture->offset += got;
            queue(c, CLI_STDOUT + i, text, (size_t)got);
        }
        if (capture->offset > start)
            fallocate(capture->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, capture->offset);
    }
}

static bool has_come(int source, int tag, MPI_Status *status) {
    int found = 0;
    MPI_Iprobe(source, tag, MPI_COMM_WORLD, &found, status);
    return found;
}

static void receive_output(cli_console *c) {
    cli_bytes *batch = &c->relay.waiting;
    MPI_Status status;
    for (int i = 1; i < c->ctx->size && has_come(MPI_ANY_SOURCE, CLI_OUTPUT_TAG, &status); i++) {
        int length;
        MPI_Get_count(&status, MPI_BYTE, &length);
        reserve(batch, (size_t)length);
        MPI_Recv(batch->data, length, MPI_BYTE, status.MPI_SOURCE, CLI_OUTPUT_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        cli_header header;
        for (size_t at = 0; at < (size_t)length; at += sizeof header + header.length) {
            memcpy(&header, batch->data + at, sizeof header);
            deliver(c, header, batch->data + at + sizeof header);
        }
    }
}

/* Whether rank 0 has all of this rank's output. */
static bool send_output(cli_relay *r) {
    int received;
    MPI_Test(&r->sending, &received, MPI_STATUS_IGNORE); /* NOLINT(clang-analyzer-optin.mpi.MPI-Checker) */
    if (!received || r->waiting.length == 0)
        return received;
    cli_bytes spare = {.data = r->sent.data, .capacity = r->sent.capacity};
    r->sent = r->waiting;
    r->waiting = spare;
    MPI_Issend(r->sent.data, (int)r->sent.length, MPI_BYTE, 0, CLI_OUTPUT_TAG, MPI_COMM_WORLD, &r->sending);
    return false;
}

/* ---- Interrupts ---- */

void cli_relay_interrupt(cli_console *c) {
    atomic_store(&c->interp->insistent, true);
    ms_interrupt(c->interp);
}

static void lead(cli_console *c) {
    cli_relay *r = &c->relay;
    receive_output(c);
    bool asked = cli_server_wait(c, 0).kind == CLI_INTERRUPT || cli_must_resume(c);
    if (r->doomed == r->entry || !(asked || (r->failed_at > 0 && ms_now() - r->failed_at > GRACE)))
        return;
    r->doomed = r->entry;
    for (int rank = 1; rank < c->ctx->size; rank++)
        MPI_Send(&r->doomed, 1, MPI_INT64_T, rank, CLI_INTERRUPT_TAG, MPI_COMM_WORLD);
}

static bool follow(cli_relay *r) {
    while (has_come(0, CLI_INTERRUPT_TAG, MPI_STATUS_IGNORE))
        MPI_Recv(&r->doomed, 1, MPI_INT64_T, 0, CLI_INTERRUPT_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return send_output(r);
}

/* Never waits for another rank, which may already be inside the collective that this one is about to join. */
static void attend(void *user) {
    cli_console *c = user;
    cli_relay *r = &c->relay;
    double now = ms_now();
    if (now - r->attended_at < TICK / 10)
        return;
    r->attended_at = now;
    collect(c);
    if (c->ctx->rank == 0)
        lead(c);
    else
        follow(r);
    if (r->doomed == r->entry && r->interrupted_at == 0) {
        r->interrupted_at = now;
        ms_interrupt(c->interp);
    } else if (r->doomed == r->entry && now - r->interrupted_at > CLEAN_UP) {
        cli_relay_interrupt(c);
    }
}

static void attend_in_lua(void *user) {
    cli_console *c = user;
    attend(c);
    for (ms_wait wait = {0}; c->relay.waiting.length > BACKLOG_BYTES; ms_pause(&wait))
        follow(&c->relay);
}

static void wind_clock(cli_relay *r) {
    timer_settime(r->clock, 0, &(struct itimerspec){.it_value.tv_nsec = r->in_entry ? (long)(1e9 * TICK) : 0}, NULL);
}

/* Setting a hook walks Lua's whole stack, which in a runaway recursion takes longer than a tick. So the next tick
 * counts from the end of this one. */
static void on_tick(int number, siginfo_t *info, void *unused) {
    (void)number, (void)unused;
    if (info->si_code != SI_TIMER)
        return;
    cli_console *c = info->si_value.sival_ptr;
    ms_interp_poke(c->interp);
    wind_clock(&c->relay);
}

/* ---- An entry ---- */

void cli_relay_emit(cli_console *c, cli_kind kind, const char *text, size_t length) {
    if (kind == CLI_FAILURE && c->relay.exiting) /* that was only how os.exit ended the entry */
        return;
    collect(c);
    for (size_t piece; length > 0; text += piece, length -= piece) {
        piece = length < CLI_LONGEST_MESSAGE ? length : CLI_LONGEST_MESSAGE;
        queue(c, kind, text, piece);
        attend_in_lua(c);
    }
}

static void set_entry(cli_console *c, bool on) {
    cli_relay *r = &c->relay;
    r->in_entry = on;
    fflush(stdout);
    for (int i = 0; i < MS_COUNT(r->captures); i++)
        dup2(on ? r->captures[i].file : r->captures[i].original, STDOUT_FILENO + i);
    wind_clock(r);
    c->interp->attend = on ? attend_in_lua : NULL;
    c->interp->attend_user = c;
    ms_lockstep_attend(c->ctx, on ? attend : NULL, c);
}

void cli_relay_begin(cli_console *c) {
    cli_relay *r = &c->relay;
    r->entry++;
    r->failed_at = r->interrupted_at = 0;
    r->exiting = false;
    set_entry(c, true);
}

/* Once this is over, rank 0 has passed on everyone's output. */
static void gather(cli_console *c, int64_t *votes, int count) {
    ms_wait wait = {0};
    while (c->ctx->rank != 0 && !follow(&c->relay))
        ms_pause(&wait);
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, votes, count, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD, &request);
    for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done; ms_pause(&wait))
        if (c->ctx->rank == 0)
            receive_output(c);
} /* NOLINT(clang-analyzer-optin.mpi.MPI-Checker): MPI_Test completes it */

ms_status cli_relay_finish(cli_console *c, ms_status outcome, int64_t *votes, int count, ms_error *err) {
    ms_ending ending;
    outcome = ms_end_together(c->ctx, outcome, &ending, err);
    set_entry(c, false);
    collect(c);
    atomic_store(&c->interp->insistent, false);
    ms_interp_forget_interrupt(c->interp);
    if (!ending.complete)
        return outcome;
    if (c->ctx->size > 1)
        gather(c, votes, count);
    return MS_OK;
}

ms_status cli_relay_open(cli_console *c, ms_error *err) {
    cli_relay *r = &c->relay;
    *r = (cli_relay){.captures = {{-1, -1, 0}, {-1, -1, 0}}, .sending = MPI_REQUEST_NULL};
    bool made = true;
    for (int i = 0; i < MS_COUNT(r->captures); i++) {
        cli_capture *capture = &r->captures[i];
        capture->file = memfd_create("moonshard-output", MFD_CLOEXEC);
        capture->original = fcntl(STDOUT_FILENO + i, F_DUPFD_CLOEXEC, 0);
        made &= capture->original >= 0 && fcntl(capture->file, F_SETFL, O_APPEND) == 0;
    }
    sigaction(SIGURG, &(struct sigaction){.sa_sigaction = on_tick, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    struct sigevent tick = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGURG, .sigev_value.sival_ptr = c};
    tick._sigev_un._tid = getpid(); /* the thread that runs Lua is the first */
    r->has_clock = made && timer_create(CLOCK_MONOTONIC, &tick, &r->clock) == 0;
    return r->has_clock ? MS_OK : ms_fail(err, MS_EIO, "cannot set up the prompt: %s", strerror(errno));
}

void cli_relay_close(cli_console *c) {
    cli_relay *r = &c->relay;
    if (r->in_entry)
        set_entry(c, false);
    if (r->has_clock)
        timer_delete(r->clock);
    for (int i = 0; i < MS_COUNT(r->captures); i++) {
        close(r->captures[i].file);
        close(r->captures[i].original);
    }
    free(r->waiting.data);
    free(r->sent.data);
}
