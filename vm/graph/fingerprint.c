/* Hashes by which ranks tell whether they built the same thing. */
#include "vm/base/hash.h"
#include "vm/graph/edit.h"

uint64_t ms_hash_desc(uint64_t hash, const ms_desc *desc) {
    return ms_hash_bytes(ms_hash_int(hash, desc->dtype), desc->dims, (size_t)desc->ndim * sizeof *desc->dims);
}

uint64_t ms_hash_attr(uint64_t hash, const ms_attr *attr) {
    hash = ms_hash_bytes(ms_hash_int(hash, attr->i), &attr->f, sizeof attr->f);
    if (attr->s)
        hash = ms_hash_string(hash, attr->s);
    if (attr->count)
        hash = ms_hash_bytes(hash, attr->ints, (size_t)attr->count * sizeof *attr->ints);
    if (attr->tensor)
        hash = ms_hash_bytes(hash, attr->tensor->data, ms_desc_bytes(&attr->tensor->desc));
    return hash;
}

static uint64_t hash_value(uint64_t hash, const ms_value *value) {
    if (!value)
        return ms_hash_int(hash, -1);
    hash = ms_hash_desc(ms_hash_int(hash, value->id), &value->desc);
    const ms_var *var = value->var;
    if (!var || (!var->persistable && value->producer))
        return hash;
    hash = ms_hash_string(hash, var->name);
    for (const ms_split *split = var->splits.at; split < var->splits.at + var->splits.count; split++)
        hash = ms_hash_int(ms_hash_int(ms_hash_string(hash, split->axis), split->dim), split->parts);
    return hash;
}

uint64_t ms_program_hash(const ms_program *p) {
    uint64_t hash = 0;
    for (int at = 0; at < p->n_ops; at++) {
        const ms_op *op = p->ops[at];
        hash = ms_hash_int(ms_hash_string(hash, op->def->name), op->source.layer);
        for (int i = 0; i < op->n_in; i++)
            hash = hash_value(hash, op->in[i]);
        for (int i = 0; i < op->n_out; i++)
            hash = hash_value(hash, op->out[i]);
        for (int i = 0, count = ms_attr_count(op->def); i < count; i++)
            hash = ms_hash_attr(hash, &op->attrs[i]);
    }
    return hash;
}
