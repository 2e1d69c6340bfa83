/* A note is a line in a rank's stderr that starts with a mark. The supervisor takes it out. */
#include "bindings/cli/restart.h"
#include "bindings/cli/world.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

static const char MARK[] = "\036moonshard-note ";
enum { MARK_BYTES = sizeof MARK - 1 };

void cli_note(const char *format, ...) {
    char line[CLI_NOTE_BYTES];
    memcpy(line, MARK, MARK_BYTES);
    va_list args;
    va_start(args, format);
    size_t length = MARK_BYTES + (size_t)vsnprintf(line + MARK_BYTES, sizeof line - MARK_BYTES, format, args);
    va_end(args);
    if (length >= sizeof line)
        return;
    line[length] = '\n';
    cli_drain_output(); /* the launcher then reads the note in one piece, and puts no other rank's text inside it */
    if (write(STDERR_FILENO, line, length + 1) > 0)
        cli_drain_output();
}

/* It never holds up a step: a state is left out while the launcher has something to read. */
void cli_note_progress(const char *state) {
    int unread = 0;
    if (!*state)
        cli_note("p");
    else if (ioctl(STDERR_FILENO, FIONREAD, &unread) != 0 || unread == 0)
        dprintf(STDERR_FILENO, "%sp%s\n", MARK, state);
}

bool cli_has_failed(const cli_news *news) {
    return news->end != CLI_UNEXPLAINED && news->end != CLI_OWN_END;
}

static int least_common_multiple(int a, long b) {
    long multiple = b;
    while (multiple % a != 0 && multiple <= CLI_MOST_RANKS)
        multiple += b;
    return multiple > CLI_MOST_RANKS ? CLI_MOST_RANKS + 1 : (int)multiple;
}

static void record_end(cli_news *news, cli_end end, const long numbers[3]) {
    if (news->end != CLI_UNEXPLAINED)
        return;
    news->end = end;
    news->rank = numbers[0] >= 0 && numbers[0] < CLI_MOST_RANKS ? (int)numbers[0] : -1;
    news->step = numbers[1];
    news->signal = (int)numbers[2];
}

/* A note is a letter for its kind, and then:
 *   h RANK HOST          that rank has started
 *   j                    MPI has joined the ranks
 *   u RANKS              the job needs a multiple of so many
 *   m TEXT               for the ranks of later starts
 *   k RANK STEP SIGNAL   that rank was killed
 *   s RANK STEP          it was silent until the deadline
 *   e                    the script has failed, or called os.exit
 *   pSTATE               for the progress bar */
static void read_note(cli_news *news, char *text) {
    char *rest = text + 1, *after_first = rest;
    long numbers[3];
    for (int i = 0; i < MS_COUNT(numbers); i++) {
        numbers[i] = strtol(rest, &rest, 10);
        if (i == 0)
            after_first = rest;
    }
    size_t used = strlen(news->memos);
    if (text[0] == 'h' && numbers[0] >= 0 && numbers[0] < CLI_MOST_RANKS && *after_first) {
        news->has_started = true;
        snprintf(news->hosts[numbers[0]], CLI_NAME_BYTES, "%s", after_first + 1);
    } else if (text[0] == 'j') {
        news->start_by = 0;
    } else if (text[0] == 'u' && numbers[0] > 0) {
        news->unit = least_common_multiple(news->unit, numbers[0]);
    } else if (text[0] == 'm' && used + strlen(text) <= sizeof news->memos) {
        memcpy(news->memos + used, text + 1, strlen(text));
    } else if (text[0] == 'k') {
        record_end(news, CLI_RANK_KILLED, numbers);
    } else if (text[0] == 's') {
        record_end(news, CLI_RANK_SILENT, numbers);
    } else if (text[0] == 'e') {
        record_end(news, CLI_OWN_END, numbers);
    }
}

size_t cli_take_notes(cli_note_reader *reader, cli_news *news, const char *text, size_t length, char *rest) {
    size_t kept = 0;
    for (size_t i = 0; i < length; i++) {
        if (reader->matched == MARK_BYTES && text[i] == '\n') {
            reader->text[reader->length] = '\0';
            if (reader->text[0] == 'p')
                cli_bar_show(reader->text + 1);
            else if (news && reader->length > 0)
                read_note(news, reader->text);
            reader->matched = reader->length = 0;
        } else if (reader->matched == MARK_BYTES) {
            if (reader->length + 1 < sizeof reader->text)
                reader->text[reader->length++] = text[i];
        } else if (text[i] == MARK[reader->matched]) {
            reader->matched++;
        } else {
            memcpy(rest + kept, MARK, reader->matched); /* it was the script's own text */
            kept += reader->matched;
            reader->matched = text[i] == MARK[0];
            if (reader->matched == 0)
                rest[kept++] = text[i];
        }
    }
    return kept;
}
