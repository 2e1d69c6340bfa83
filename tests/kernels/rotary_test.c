#include "tests/kernels/support.h"

static void check(rig *r, ms_rotary_args a, bool in_place) {
    int64_t count = a.rows * a.heads * a.head_size, half = a.head_size / 2;
    void *x = noise(r, r->dtype, count, 2);
    a.dtype = r->dtype;
    a.table = noise(r, MS_F32, a.table_rows * a.head_size, 1);
    a.y = in_place ? twin(r, x, a.dtype, count) : poison(r, a.dtype, count);
    a.x = in_place ? a.y : x;
    RUN(r, rotary, &a);
    for (int64_t i = 0; i < count; i++) {
        const float *angle = a.table + i / (a.heads * a.head_size) % a.table_rows * a.head_size + i % half;
        double other = i % a.head_size < half ? -at(x, a.dtype, i + half) : at(x, a.dtype, i - half);
        EXPECT(r, a.y, a.dtype, i, at(x, a.dtype, i) * angle[0] + other * (a.inverse ? -angle[half] : angle[half]), 4);
    }
}

Test(rotary, each_pair_turns_by_its_row_of_the_table_either_way) {
    /* rows, heads, head_size, table_rows */
    static const int64_t shapes[][4] = {{1, 1, 2, 1}, {6, 3, 14, 3}, {303, 2, 70, 101}, {0, 2, 4, 0}, {2, 0, 4, 2}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < 4 * MS_COUNT(shapes); c++) {
            const int64_t *s = shapes[c / 4];
            check(&r, (ms_rotary_args){s[0], s[1], s[2], s[3], .inverse = c & 1}, c & 2);
        }
}
