/* Moonshard's side of compare.py's mlp: a C host that lends its arrays and steps an MLP with AdamW.
 *     bench_mlp LAYERS WIDTH BATCH
 * It takes orders and answers as step.lua does. */
#include <moonshard.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

static const char SCRIPT[] = "local ms = require 'moonshard'\n"
                             "ms.init { seed = 1 }\n"
                             "local trainer\n"
                             "function build(layers, width)\n"
                             "  trainer = ms.Trainer {\n"
                             "    model = function(batch)\n"
                             "      local x = batch.x\n"
                             "      for i = 1, layers do\n"
                             "        x = ms.nn.linear('layer' .. i, i > 1 and ms.relu(x) or x, width)\n"
                             "      end\n"
                             "      return ms.mse_loss(x, batch.y)\n"
                             "    end,\n"
                             "    optimizer = ms.optim.adamw { lr = 1e-4, weight_decay = 0.1, clip = 1.0 },\n"
                             "  }\n"
                             "end\n"
                             "function step(x, y) return trainer:step({ x = x, y = y }).loss end\n";

enum { BATCHES = 4, MOST_STEPS = 10000 };

static ms_error err;

static void check(ms_status status) {
    if (status != MS_OK) {
        (void)fprintf(stderr, "%s\n", err.message);
        exit(1);
    }
}

/* `first` is the first of BATCHES pairs of inputs and targets, which lie in a row. */
static void serve(ms_interp *interp, ms_array first) {
    int64_t count = first.shape[0] * first.shape[1];
    static double times[MOST_STEPS];
    for (char line[64]; fgets(line, sizeof line, stdin);) {
        long steps = strtol(line + strcspn(line, " "), NULL, 10);
        if (steps > MOST_STEPS)
            check(MS_FAIL(&err, MS_EINVAL, "a turn has at most %d steps", MOST_STEPS));
        ms_any loss = {0};
        for (long i = 0; i < steps; i++) {
            double start = omp_get_wtime();
            ms_any args[] = {ms_any_tensor(NULL), ms_any_tensor(NULL)};
            for (int j = 0; j < 2; j++) {
                ms_array array = first;
                array.data = (float *)first.data + (i % BATCHES * 2 + j) * count;
                check(ms_lend(interp, &array, &args[j].tensor, &err));
            }
            check(ms_call(interp, "step", args, 2, &loss, 1, &err));
            ms_take_back(args[0].tensor);
            ms_take_back(args[1].tensor);
            times[i] = 1000 * (omp_get_wtime() - start);
        }
        printf("%g", loss.number);
        for (long i = 0; i < steps; i++)
            printf(" %g", times[i]);
        putchar('\n');
        (void)fflush(stdout);
    }
}

int main(int argc, char **argv) {
    int64_t sizes[3];
    for (int i = 0; i < 3; i++) {
        sizes[i] = argc == 4 ? strtol(argv[i + 1], NULL, 10) : 0;
        if (sizes[i] < 1 || sizes[i] > 1 << 14)
            check(MS_FAIL(&err, MS_EINVAL, "usage: %s LAYERS WIDTH BATCH", argv[0]));
    }
    int64_t count = sizes[1] * sizes[2] * 2 * BATCHES;
    float *numbers = calloc((size_t)count, sizeof *numbers);
    if (!numbers)
        check(MS_FAIL(&err, MS_ENOMEM, "out of memory"));
    for (int64_t i = 0; numbers && i < count; i++)
        numbers[i] = (float)(2 * drand48() - 1);

    ms_interp *interp = NULL;
    check(ms_open(NULL, &interp, &err));
    check(ms_run_string(interp, SCRIPT, &err));
    check(ms_call(interp, "build", (ms_any[]){ms_any_integer(sizes[0]), ms_any_integer(sizes[1])}, 2, NULL, 0, &err));
    printf("Moonshard %s from C\n", ms_version());
    (void)fflush(stdout);
    serve(interp, (ms_array){.data = numbers, .type = MS_FLOAT32, .ndim = 2, .shape = {sizes[2], sizes[1]}});
    ms_close(interp);
    free(numbers);
    return 0;
}
