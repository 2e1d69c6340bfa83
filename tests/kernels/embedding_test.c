#include "tests/kernels/support.h"

static void check(rig *r, int64_t count, int64_t rows, int64_t width, int accumulator) {
    int64_t *ids = noise(r, MS_I64, count, 40);
    for (int64_t i = 0; i < count; i++)
        ids[i] += 40;
    ms_fault fault = {0};
    double *want;
    ms_embedding_args a = {count, width, 7, rows, 90, r->dtype, ids, .guard = {&fault, 3}};
    a.table = noise(r, r->dtype, rows * width, 1);
    a.y = poison(r, r->dtype, count * width);
    a.dy = noise(r, r->dtype, count * width, 1);
    a.dtable = make_accumulator(r, accumulator, r->dtype, rows * width, &want);
    RUN(r, embedding, &a);
    RUN(r, embedding_grad, &a);
    cr_assert_eq(fault.raised, 0);
    for (int64_t i = 0; i < count * width; i++) {
        int64_t row = ids[i / width] - a.first, place = row * width + i % width;
        bool held = row >= 0 && row < rows;
        EXPECT(r, a.y, r->dtype, i, held ? at(a.table, r->dtype, place) : 0, 0);
        if (held)
            want[place] += at(a.dy, r->dtype, i);
    }
    for (int64_t i = 0; i < rows * width; i++)
        EXPECT(r, a.dtable.data, a.dtable.dtype, i, want[i], 4);
}

Test(embedding, repeated_ids_add_up_and_other_ranks_ids_give_zeros) {
    static const int64_t shapes[][3] = {{701, 79, 131}, {9, 50, 3}, {0, 5, 3}, {4, 0, 3}, {4, 5, 0}};
    for (rig r = {0}; next_rig(&r);)
        for (int c = 0; c < MS_COUNT(shapes) * ACCUMULATOR_KINDS; c++) {
            const int64_t *s = shapes[c / ACCUMULATOR_KINDS];
            check(&r, s[0], s[1], s[2], c % ACCUMULATOR_KINDS);
        }
}

Test(embedding, an_id_outside_the_vocabulary_is_a_fault_and_the_first_fault_stays) {
    for (rig r = {0}; next_rig(&r);) {
        float table[] = {5, 6}, y[2];
        int64_t ids[] = {1, INT64_MIN};
        ms_fault fault = {0};
        ms_embedding_args a = {2, 1, 0, 2, 2, MS_F32, ids, table, y, .guard = {&fault, 3}};
        RUN(&r, embedding, &a);
        ids[1] = 2;
        RUN(&r, embedding, &a);
        cr_assert(y[0] == 6 && y[1] == 0);
        cr_assert(fault.raised == 1 && fault.op == 3 && fault.value == INT64_MIN && fault.limit == 2);
    }
}
