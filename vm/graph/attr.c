#include "vm/graph/edit.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

ms_status ms_resolve_axis(int64_t axis, const ms_desc *x, int *out, ms_error *err) {
    if (axis < -x->ndim || axis >= x->ndim)
        return ms_fail(err, MS_ESHAPE,
                       "there is no axis %" PRId64 " in shape %s; axes count from 1, or from -1 at the end",
                       axis < 0 ? axis : axis + 1, ms_shape_str(x).text);
    *out = ms_axis_of(axis, x);
    return MS_OK;
}

static ms_status resolve_choice(const ms_attr_def *def, ms_attr *attr, ms_error *err) {
    char known[512] = "";
    int count = 0;
    for (size_t used = 0; def->choices[count]; count++) {
        if (attr->s ? strcmp(attr->s, def->choices[count]) == 0 : attr->i == count) {
            attr->i = count;
            attr->s = NULL;
            return MS_OK;
        }
        snprintf(known + used, sizeof known - used, "%s%s", count ? ", " : "", def->choices[count]);
        used = strlen(known);
    }
    if (!attr->s)
        return ms_fail(err, MS_EINVAL, "%s = %" PRId64 " is not one of %s (0 to %d)", def->name, attr->i, known,
                       count - 1);
    return ms_fail(err, MS_EINVAL, "%s = '%s' is not one of %s%s", def->name, attr->s, known,
                   ms_suggest(attr->s, def->choices, count).text);
}

ms_status ms_own_attr(ms_program *p, ms_attr *attr, ms_error *err) {
    if (attr->s) {
        attr->s = ms_pool_string(&p->pool, attr->s);
        if (!attr->s)
            return ms_no_memory(err);
    }
    if (attr->ints) {
        attr->ints = ms_pool_copy(&p->pool, attr->ints, (size_t)attr->count * sizeof *attr->ints);
        if (!attr->ints)
            return ms_no_memory(err);
    }
    if (attr->tensor) {
        if (ms_tenure_of(attr->tensor) == MS_LENT) /* the program outlasts the loan */
            MS_TRY(ms_tensor_clone(attr->tensor, attr->tensor->device, &attr->tensor, err));
        else
            ms_tensor_retain(attr->tensor);
        if (!MS_PUSH(&p->pool, p->constants, p->n_constants, attr->tensor)) {
            ms_tensor_release(attr->tensor);
            return ms_no_memory(err);
        }
    }
    return MS_OK;
}

ms_status ms_resolve_attrs(ms_program *p, const ms_op_def *def, const ms_attr *list, ms_attr **out, ms_error *err) {
    int count = ms_attr_count(def);
    ms_attr *attrs = MS_NEW(&p->pool, ms_attr, count);
    if (!attrs)
        return ms_no_memory(err);
    for (; list && list->name; list++) {
        int i = 0;
        MS_TRY(ms_find_attr(def, list->name, &i, err));
        attrs[i] = *list;
        attrs[i].given = true;
        if (def->attrs[i].type == MS_ATTR_CHOICE && resolve_choice(&def->attrs[i], &attrs[i], err) != MS_OK)
            return ms_wrap(err, "%s", def->name);
        MS_TRY(ms_own_attr(p, &attrs[i], err));
    }
    for (int i = 0; i < count; i++) {
        if (!attrs[i].given && def->attrs[i].required)
            return ms_fail(err, MS_EINVAL, "%s: the attribute '%s' is missing", def->name, def->attrs[i].name);
        if (!attrs[i].given)
            attrs[i] = def->attrs[i].fallback;
        attrs[i].name = def->attrs[i].name;
    }
    *out = attrs;
    return MS_OK;
}

static bool same_tensor(const ms_tensor *a, const ms_tensor *b) {
    return a == b || (a && b && ms_same_desc(&a->desc, &b->desc) && !memcmp(a->data, b->data, ms_desc_bytes(&a->desc)));
}

static bool same_attr(const ms_attr *a, const ms_attr *b) {
    bool same_number = a->i == b->i && a->f == b->f && !signbit(a->f) == !signbit(b->f);
    bool same_string = a->s == b->s || (a->s && b->s && strcmp(a->s, b->s) == 0);
    bool same_list =
        a->count == b->count && (!a->count || !memcmp(a->ints, b->ints, (size_t)a->count * sizeof(int64_t)));
    return a->given == b->given && same_number && same_string && same_list && same_tensor(a->tensor, b->tensor);
}

bool ms_same_attrs(const ms_op *a, const ms_op *b) {
    for (int i = 0, count = ms_attr_count(a->def); i < count; i++)
        if (!same_attr(&a->attrs[i], &b->attrs[i]))
            return false;
    return true;
}
