#include "tests/embed/support.h"

ms_error err;

const char LINE_FITTING[] = "trainer = ms.Trainer { optimizer = ms.optim.sgd { lr = 0.1 }, model = function(batch)\n"
                            "  local y = batch.x * ms.param('w', { 1 }, { init = 0 })\n"
                            "  return ms.mse_loss(y, batch.y), { y = y } end }\n"
                            "function step(x, y) return trainer:step({ x = x, y = y }).loss end";

static void capture(void *user, bool is_notice, const char *text, size_t length) {
    host *h = user;
    char *to = is_notice ? h->notices : h->output;
    size_t used = strlen(to);
    snprintf(to + used, (is_notice ? sizeof h->notices : sizeof h->output) - used, "%.*s", (int)length, text);
    if (strstr(h->output, "interrupt me"))
        ms_interrupt(h->interp);
}

void open_with(host *h, ms_options options) {
    *h = (host){0};
    options.size = sizeof options;
    options.threads = options.threads ? options.threads : 1;
    options.user = h;
    options.write = capture;
    OK(ms_open(&options, &h->interp, &err));
    RUN(*h, "ms = require 'moonshard'");
}
