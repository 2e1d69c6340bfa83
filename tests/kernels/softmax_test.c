#include "tests/kernels/support.h"

static void check_line(rig *r, const ms_softmax_args *a, const void *dy, int64_t first) {
    int64_t end = first + a->count * a->inner;
    double total = 0, sum = 0, mean = 0;
    for (int64_t i = first; i < end; i += a->inner) {
        total += exp(at(a->x, a->dtype, i));
        sum += at(dy, a->dtype, i);
        mean += a->log ? 0 : at(dy, a->dtype, i) * at(a->y, a->dtype, i);
    }
    for (int64_t i = first; i < end; i += a->inner) {
        double p = exp(at(a->x, a->dtype, i)) / total, y = at(a->y, a->dtype, i), slope = at(dy, a->dtype, i);
        EXPECT(r, a->y, a->dtype, i, a->log ? log(p) : p, a->log ? 1 : 2 * p);
        EXPECT(r, a->dx, a->dtype, i, a->log ? slope - exp(y) * sum : y * (slope - mean), a->log ? 1 : y);
    }
}

Test(softmax, values_and_gradients_hold_for_large_and_masked_inputs) {
    static const int64_t shapes[][3] = {{1, 1, 1}, {13, 1031, 1}, {3, 37, 41}, {0, 3, 1}, {2, 0, 3}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < 2 * MS_COUNT(shapes); c++) {
            const int64_t *s = shapes[c / 2];
            int64_t count = s[0] * s[1] * s[2];
            void *x = noise(&r, r.dtype, count, 6), *dy = noise(&r, r.dtype, count, 1);
            for (int64_t i = 0; i < count; i++)
                ms_store_double(x, r.dtype, i, i % 11 == 5 ? -INFINITY : at(x, r.dtype, i) + 200);
            ms_softmax_args a = {s[0], s[1], s[2], c % 2, r.dtype, x, .y = poison(&r, r.dtype, count)};
            a.dy = a.dx = twin(&r, dy, r.dtype, count);
            RUN(&r, softmax, &a);
            RUN(&r, softmax_grad, &a);
            for (int64_t line = 0; line < s[0] * s[2]; line++)
                check_line(&r, &a, dy, line / s[2] * s[1] * s[2] + line % s[2]);
        }
}
