/* Shapes that cross the kernel's blocks of rows and of units. Each step is checked from what the kernel stored for its
 * neighbour, so that 16-bit rounding does not compound. tests/ops has resets and the multiplicative form. */
#include "tests/kernels/support.h"

#include <math.h>

static double sigmoid(double z) {
    return 1 / (1 + exp(-z));
}

static double c_before(const ms_lstm_args *a, int64_t row, int64_t step, int64_t j) {
    return step > 0 ? a->cells[(row * a->length + step - 1) * a->width + j] : a->c[row * a->width + j];
}

static void check_step(rig *r, const ms_lstm_args *a, int64_t row, int64_t step) {
    int64_t width = a->width, place = row * a->length + step;
    double *h = zeros(r, width);
    for (int64_t j = 0; j < width; j++) {
        h[j] = step > 0 ? at(a->y, a->dtype, (place - 1) * width + j) : at(a->h, a->dtype, row * width + j);
        EXPECT(r, a->previous, a->dtype, place * width + j, h[j], 0);
    }
    for (int64_t j = 0; j < width; j++) {
        double z[4];
        for (int64_t k = 0; k < 4; k++) {
            z[k] = at(a->gates, a->dtype, (4 * place + k) * width + j);
            for (int64_t i = 0; i < width; i++)
                z[k] += h[i] * at(a->weight, a->dtype, (k * width + j) * width + i);
            z[k] = k == 2 ? tanh(z[k]) : sigmoid(z[k]);
            EXPECT(r, a->activations, MS_F32, (4 * place + k) * width + j, z[k], 4);
        }
        double c = z[1] * c_before(a, row, step, j) + z[0] * z[2];
        EXPECT(r, a->cells, MS_F32, place * width + j, c, 8);
        EXPECT(r, a->y, a->dtype, place * width + j, z[3] * tanh(c), 8);
    }
}

static void check_gradient(rig *r, const ms_lstm_args *a, int64_t row) {
    int64_t width = a->width;
    double *dc = zeros(r, width), *later = zeros(r, width);
    for (int64_t step = a->length - 1; step >= 0; step--) {
        int64_t place = row * a->length + step;
        for (int64_t j = 0; j < width; j++) {
            const float *z = a->activations + 4 * place * width + j;
            double i = z[0], f = z[width], g = z[2 * width], o = z[3 * width];
            double dh = at(a->dy, a->dtype, place * width + j) + later[j];
            double squashed = tanh((double)a->cells[place * width + j]);
            dc[j] += dh * o * (1 - squashed * squashed);
            double want[] = {dc[j] * g * i * (1 - i), dc[j] * c_before(a, row, step, j) * f * (1 - f),
                             dc[j] * i * (1 - g * g), dh * squashed * o * (1 - o)};
            for (int64_t k = 0; k < 4; k++)
                EXPECT(r, a->dgates, a->dtype, (4 * place + k) * width + j, want[k], 4);
            dc[j] *= f;
            later[j] = 0;
        }
        for (int64_t k = 0; k < 4 * width; k++) {
            double dz = at(a->dgates, a->dtype, 4 * place * width + k);
            for (int64_t j = 0; j < width; j++)
                later[j] += dz * at(a->weight, a->dtype, k * width + j);
        }
    }
    for (int64_t j = 0; j < width; j++) {
        EXPECT(r, a->dh, a->dtype, row * width + j, later[j], 4);
        EXPECT(r, a->dc, MS_F32, row * width + j, dc[j], 4);
    }
}

Test(lstm, steps_and_gradients_match_their_formulas_across_blocks) {
    static const int64_t cases[][3] = {{56, 3, 37}, {107, 2, 9}, {1, 2, 801}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < MS_COUNT(cases); c++) {
            ms_lstm_args a = {cases[c][0], cases[c][1], cases[c][2], .dtype = r.dtype};
            int64_t states = a.batch * a.width, count = states * a.length;
            a.weight = noise(&r, r.dtype, 4 * a.width * a.width, 1 / sqrt((double)a.width));
            a.gates = noise(&r, r.dtype, 4 * count, 1);
            a.h = noise(&r, r.dtype, states, 1);
            a.c = noise(&r, MS_F32, states, 1);
            a.activations = poison(&r, MS_F32, 4 * count);
            a.cells = poison(&r, MS_F32, count);
            a.y = poison(&r, r.dtype, count);
            a.previous = poison(&r, r.dtype, count);
            RUN(&r, lstm, &a);
            a.dy = noise(&r, r.dtype, count, 1);
            a.dgates = poison(&r, r.dtype, 4 * count);
            a.dh = poison(&r, r.dtype, states);
            a.dc = poison(&r, MS_F32, states);
            RUN(&r, lstm_grad, &a);
            for (int64_t row = 0; row < a.batch; row++) {
                for (int64_t step = 0; step < a.length; step++)
                    check_step(&r, &a, row, step);
                check_gradient(&r, &a, row);
            }
        }
}
