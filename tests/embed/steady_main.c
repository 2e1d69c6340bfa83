/* A host that lends its arrays for 100,000 steps, and prints its live heap and its resident bytes as it goes. */
#include "tests/embed/expect.h"
#include "tests/embed/heap.h"

#include <unistd.h>

enum { STEPS = 100000, WARM_UP = 10000, PRINTS = 5 };

static const char SCRIPT[] =
    "local ms = require 'moonshard'\n"
    "local trainer = ms.Trainer { optimizer = ms.optim.lamb { lr = 1e-3 }, model = function(batch)\n"
    "  return ms.mse_loss(ms.nn.mlp('mlp', ms.dropout(batch.x, 0.1), 4), batch.y) end }\n"
    "function step(x, y) return trainer:step({ x = ms.from_rows(x), y = ms.from_rows(y * 2) }).loss end";

static void take_steps(ms_interp *interp, int count) {
    float x[] = {1, 2, 3};
    double y[] = {1, 2, 3};
    for (int i = 0; i < count; i++) {
        ms_tensor *lent[2] = {0};
        ms_any loss;
        EXPECT_OK(ms_lend(interp, &(ms_array){.data = x, .ndim = 2, .shape = {2 + i % 2, 1}}, &lent[0], &err));
        EXPECT_OK(ms_lend(interp, &(ms_array){.data = y, .type = MS_FLOAT64, .ndim = 2, .shape = {2 + i % 2, 1}},
                          &lent[1], &err));
        EXPECT_OK(
            ms_call(interp, "step", (ms_any[]){ms_any_tensor(lent[0]), ms_any_tensor(lent[1])}, 2, &loss, 1, &err));
        ms_take_back(lent[0]);
        ms_take_back(lent[1]);
    }
}

/* Garbage counts as resident, so a collector that fell behind would show. */
static void print_memory(ms_interp *interp) {
    char line[128] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    EXPECT(file && fgets(line, sizeof line, file) && fclose(file) == 0);
    EXPECT_OK(ms_run_string(interp, "collectgarbage() collectgarbage()", &err));
    printf("%zu %lld\n", heap_bytes(), strtoll(line + strcspn(line, " "), NULL, 10) * getpagesize());
}

int main(void) {
    ms_interp *interp = NULL;
    puts("heap resident");
    EXPECT_OK(ms_open(&(ms_options){.size = sizeof(ms_options), .threads = 1}, &interp, &err));
    EXPECT_OK(ms_run_string(interp, SCRIPT, &err));
    for (int i = 0; i <= PRINTS; i++) {
        take_steps(interp, i == 0 ? WARM_UP : STEPS / PRINTS);
        print_memory(interp);
    }
    ms_close(interp);
    return 0;
}
