/* One unit of an LSTM at one step. */
#ifndef MS_FORMULAS_LSTM_H
#define MS_FORMULAS_LSTM_H

#include "kernels/formulas/elementary.h"
#include "vm/device/kernels.h"

typedef struct ms_gates {
    float i, f, g, o;
} ms_gates;

MS_FORMULA bool ms_lstm_resets(const ms_lstm_args *a, int64_t row, int64_t step) {
    return a->reset && a->reset[row * a->length + step];
}

/* Activates the gates, advances *c, and gives h. */
MS_FORMULA float ms_lstm_cell(ms_gates *z, float *c) {
    z->i = ms_sigmoid(z->i);
    z->f = ms_sigmoid(z->f);
    z->g = ms_tanh(z->g);
    z->o = ms_sigmoid(z->o);
    *c = z->f * *c + z->i * z->g;
    return z->o * ms_tanh(*c);
}

/* From the activated gates, c before and after the step, and dh. *dc goes from that of `after` to that of `before`. */
MS_FORMULA ms_gates ms_lstm_cell_gradient(ms_gates z, float before, float after, float dh, float *dc) {
    float squashed = ms_tanh(after), total = *dc + dh * z.o * (1 - squashed * squashed);
    ms_gates dz = {total * z.g * z.i * (1 - z.i), total * before * z.f * (1 - z.f), total * z.i * (1 - z.g * z.g),
                   dh * squashed * z.o * (1 - z.o)};
    *dc = total * z.f;
    return dz;
}

#endif
