/* Sums of floats whose bits do not depend on the order or the grouping of their terms.
 *
 * MS_BINS is a binned sum, as in ReproBLAS, in 8 bytes. The range of floats is cut into bins of `width` bits, at fixed
 * places. A term is rounded to two digits: one in the highest bin that it reaches, and one in the bin below. A sum
 * keeps the totals of the digits in the highest bin that any term has reached and in the next, and never carries
 * between them, so it is exact in what it keeps and always drops the same digits. A term is thus off by at most
 * 2^-width of the largest one. There is room for fewer than 2^(30 - width) terms that are not 0. Zeroed, it is 0.
 *
 * A sum of squares has too many terms for that. ms_exact_sum keeps every bit of each. */
#ifndef MS_BINS_H
#define MS_BINS_H

#include "kernels/formulas/formula.h"
#include "vm/device/update_kernels.h"

/* Each word is a total times 4, plus two bits of the upper bin's number. */
typedef struct ms_bins {
    uint32_t high, low;
} ms_bins;

/* The totals of the last count the terms that are +infinity and -infinity. NaN is both. */
enum { MS_TOP_BIN = 14, MS_INFINITE_BIN = 15 };

MS_FORMULA ms_bins ms_pack_bins(int32_t bin, uint32_t high_times_4, uint32_t low_times_4) {
    ms_bins s = {high_times_4 | (uint32_t)bin >> 2, low_times_4 | ((uint32_t)bin & 3)};
    return s;
}

MS_FORMULA int32_t ms_bin_of(ms_bins s) {
    return (int32_t)((s.high & 3) << 2 | (s.low & 3));
}

MS_FORMULA uint32_t ms_mask_of(bool condition) {
    return -(uint32_t)condition;
}

/* Subnormal numbers count as 0. */
MS_FORMULA ms_bins ms_float_to_bins(float x, int32_t width) {
    const uint32_t bits = ms_float_bits(x);
    const int32_t exponent = (int32_t)(bits >> 23 & 255);
    int32_t depth = (254 - exponent) * (65536 / width + 1) >> 16; /* a division that vectorises */
    depth = depth < MS_TOP_BIN ? depth : MS_TOP_BIN;
    const int32_t shifted = exponent + (depth + 1) * width - 129;
    const uint32_t kept = ms_mask_of(shifted > 0) & ms_mask_of(exponent > 0) & ms_mask_of(exponent < 255);
    const float units = ms_bits_float(((bits & 0x807fffff) | (uint32_t)shifted << 23) & kept), high = rintf(units);
    const float low = rintf((units - high) * ms_bits_float((uint32_t)(127 + width) << 23));
    const uint32_t rises = ms_mask_of(exponent == 255) & ms_mask_of(bits != 0xff800000) & 1;
    const uint32_t falls = ms_mask_of(exponent == 255) & ms_mask_of(bits != 0x7f800000) & 1;
    /* The depth of an infinity is -1. */
    return ms_pack_bins(MS_TOP_BIN - depth, ((uint32_t)(int32_t)high | rises) << 2,
                        ((uint32_t)(int32_t)low | falls) << 2);
}

MS_FORMULA ms_bins ms_add_bins(ms_bins a, ms_bins b) {
    const int32_t of_a = ms_bin_of(a), of_b = ms_bin_of(b), bin = of_a > of_b ? of_a : of_b;
    const int32_t below = bin == MS_INFINITE_BIN ? -1 : bin - 1;
    const uint32_t a_top = ms_mask_of(of_a == bin) << 2, a_next = ms_mask_of(of_a == below) << 2;
    const uint32_t b_top = ms_mask_of(of_b == bin) << 2, b_next = ms_mask_of(of_b == below) << 2;
    return ms_pack_bins(bin, (a.high & a_top) + (b.high & b_top),
                        (a.low & a_top) + (b.low & b_top) + (a.high & a_next) + (b.high & b_next));
}

MS_FORMULA double ms_double_power_of_two(int32_t exponent) {
    const uint64_t bits = (uint64_t)(1023 + exponent) << 52;
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* The double is exact, so this rounds once. */
MS_FORMULA float ms_bins_to_float(ms_bins s, int32_t width) {
    const int32_t bin = ms_bin_of(s), high = (int32_t)s.high >> 2, low = (int32_t)s.low >> 2;
    const double units = (double)high * ms_double_power_of_two(width) + (double)low;
    const float finite = (float)(units * ms_double_power_of_two(129 - width * (MS_TOP_BIN + 2 - bin)));
    const uint32_t infinite =
        0x7f800000 | (ms_mask_of(high == 0) << 31) | (ms_mask_of(high != 0) & ms_mask_of(low != 0) & 0x400000);
    return ms_choose(bin == MS_INFINITE_BIN, ms_bits_float(infinite), finite);
}

/* ---- Sums of squares ---- */

/* Squares from 2^121 on count as infinite. */
enum { MS_INFINITE_PLACE = MS_EXACT_PLACES - 1 };

MS_FORMULA uint32_t ms_place_of_square(float square) {
    return ms_float_bits(square) >> 26 & 31;
}

/* What it adds at its place. Subnormal squares count as 0. */
MS_FORMULA uint32_t ms_digits_of_square(float square) {
    const uint32_t bits = ms_float_bits(square), exponent = bits >> 23 & 255;
    return (((bits & 0x7fffff) | 0x800000) << (exponent & 7)) & ms_mask_of(exponent > 0);
}

/* What a rank adds of its own total at a place: an infinity counts on every rank, as in ms_segment. */
MS_FORMULA uint64_t ms_share_of_place(const ms_segment *s, int place, uint64_t total) {
    if (place == MS_INFINITE_PLACE)
        return total != 0;
    return s->share != 0 ? total : 0;
}

MS_FORMULA float ms_round_exact_sum(const ms_exact_sum *s) {
    double sum = 0;
    for (int place = 0; place < MS_INFINITE_PLACE; place++)
        sum += (double)s->places[place] * ms_double_power_of_two(8 * place - 150);
    return s->places[MS_INFINITE_PLACE] ? INFINITY : (float)sum;
}

#endif
