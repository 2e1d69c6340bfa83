/* Checks a host's op and registers it. */
#include "bindings/embed/op.h"

#include "bindings/lua/binding.h"
#include "vm/graph/builder.h"

#include <ctype.h>

static void emit_gradient(ms_grad *g) {
    const ms_host_op *op = ms_host_op_of(g->op->def);
    ms_value *in[3 * MS_OP_OPERANDS];
    int count = 0;
    for (int i = 0; i < op->n_in; i++)
        in[count++] = g->in[i];
    for (int i = 0; i < op->n_out; i++) {
        const ms_desc *desc = &g->out[i]->desc;
        in[count++] = g->dout[i] ? ms_emit_cast(g->b, g->dout[i], desc->dtype) : ms_emit_fill(g->b, desc, 0);
    }
    for (int i = 0; i < op->n_out && (op->given.flags & MS_GRADIENT_READS_OUTPUTS); i++)
        in[count++] = g->out[i];
    ms_value *first = ms_emit_like(g->b, op->backward.def.name, in, count, g->op);
    for (int i = 0; i < op->n_in; i++)
        if (g->wanted[i])
            g->din[i] = ms_output(first, i);
}

/* Checks that *name is an identifier, and replaces it by the pool's copy. */
static ms_status own_name(ms_pool *pool, const char **name, ms_error *err) {
    bool valid = **name && !isdigit((unsigned char)**name);
    for (const char *c = *name; *c; c++)
        valid &= isalnum((unsigned char)*c) || *c == '_';
    if (!valid)
        return ms_fail(err, MS_EINVAL, "'%s' is not a valid name; use letters, digits and underscores", *name);
    *name = ms_pool_string(pool, *name);
    return *name ? MS_OK : ms_no_memory(err);
}

/* Likewise for up to MS_OP_OPERANDS of them, which must differ. */
static ms_status own_names(ms_pool *pool, const char **names, int *count, ms_error *err) {
    for (*count = 0; *count < MS_OP_OPERANDS && names[*count]; ++*count) {
        MS_TRY(own_name(pool, &names[*count], err));
        for (int i = 0; i < *count; i++)
            if (strcmp(names[i], names[*count]) == 0)
                return ms_fail(err, MS_EINVAL, "the name '%s' is used twice", names[i]);
    }
    return MS_OK;
}

static ms_status read_attributes(ms_pool *pool, ms_host_op *op, ms_error *err) {
    static const ms_attr_type types[] = {[MS_BOOLEAN] = MS_ATTR_BOOL,
                                         [MS_INTEGER] = MS_ATTR_INT,
                                         [MS_NUMBER] = MS_ATTR_FLOAT,
                                         [MS_TEXT] = MS_ATTR_STRING};
    const char *names[MS_OP_OPERANDS];
    for (int i = 0; i < MS_OP_OPERANDS; i++)
        names[i] = op->given.attributes[i].name;
    MS_TRY(own_names(pool, names, &op->n_attrs, err));
    for (int i = 0; i < op->n_attrs; i++) {
        const ms_any *value = &op->given.attributes[i].fallback;
        if (value->kind < MS_BOOLEAN || value->kind > MS_TEXT)
            return ms_fail(
                err, MS_EINVAL,
                "the attribute '%s' needs a fallback whose kind is MS_BOOLEAN, MS_INTEGER, MS_NUMBER or MS_TEXT",
                names[i]);
        ms_attr fallback = {.i = value->kind == MS_BOOLEAN ? value->boolean : value->integer, .f = value->number};
        if (value->kind == MS_TEXT && !(fallback.s = ms_pool_string(pool, value->text ? value->text : "")))
            return ms_no_memory(err);
        op->attrs[i] = (ms_attr_def){.name = names[i],
                                     .type = types[value->kind],
                                     .required = op->given.attributes[i].required,
                                     .fallback = fallback};
    }
    return MS_OK;
}

static const char *gradient_name(ms_pool *pool, const char *name) {
    size_t size = strlen(name) + sizeof "_grad";
    char *joined = ms_pool_alloc(pool, size);
    if (joined)
        snprintf(joined, size, "%s_grad", name);
    return joined;
}

static ms_status define(ms_pool *pool, ms_host_op *op, ms_error *err) {
    const ms_custom_op *given = &op->given;
    op->forward = (ms_host_def){{.name = given->name,
                                 .attrs = op->attrs,
                                 .flags = MS_OP_FAULTS | MS_OP_FOREIGN,
                                 .infer = ms_infer_host_op,
                                 .place = given->placement ? ms_place_host_op : NULL,
                                 .workspace = ms_host_op_workspace,
                                 .launch = ms_launch_host_op,
                                 .explain = ms_explain_host_op},
                                op};
    op->backward = op->forward;
    ms_op_def *forward = &op->forward.def, *backward = &op->backward.def;
    forward->grad = given->gradient ? emit_gradient : NULL;
    backward->flags |= MS_OP_INTERNAL;
    bool named = (backward->name = gradient_name(pool, given->name)) != NULL;
    for (int i = 0; i < op->n_in; i++) {
        forward->inputs[i].name = backward->inputs[i].name = given->inputs[i];
        backward->outputs[i] = (ms_slot){.name = gradient_name(pool, given->inputs[i]), .optional = true};
        named &= backward->outputs[i].name != NULL;
    }
    for (int i = 0; i < op->n_out; i++) {
        forward->outputs[i].name = given->outputs[i];
        named &= (backward->inputs[op->n_in + i].name = gradient_name(pool, given->outputs[i])) != NULL;
        if (given->flags & MS_GRADIENT_READS_OUTPUTS)
            backward->inputs[op->n_in + op->n_out + i].name = given->outputs[i];
    }
    return named ? MS_OK : ms_no_memory(err);
}

static ms_status read_op(ms_pool *pool, ms_host_op *op, ms_error *err) {
    ms_custom_op *given = &op->given;
    MS_TRY(own_name(pool, &given->name, err));
    MS_TRY(own_names(pool, given->inputs, &op->n_in, err));
    MS_TRY(own_names(pool, given->outputs, &op->n_out, err));
    if (op->n_in == 0 || op->n_out == 0 || !given->kernel)
        return ms_fail(err, MS_EINVAL, "an op needs an input, an output and a kernel");
    if (given->cuda_gradient && !given->gradient)
        return ms_fail(err, MS_EINVAL, "an op with a cuda_gradient needs a gradient for the CPU too");
    if (given->flags & ~(uint64_t)(MS_GRADIENT_READS_OUTPUTS | MS_TAKES_16_BITS))
        return ms_fail(err, MS_EINVAL, "it sets a flag that Moonshard %s does not have", MS_VERSION);
    MS_TRY(read_attributes(pool, op, err));
    if (given->placement && !(given->placement = ms_pool_string(pool, given->placement)))
        return ms_no_memory(err);
    if (given->placement)
        MS_TRY(ms_parse_rule(op, err));
    return define(pool, op, err);
}

/* Adds both definitions or neither. */
static ms_status add_defs(ms_custom_ops *ops, const ms_host_op *op, ms_error *err) {
    const ms_op_def *defs[] = {&op->forward.def, &op->backward.def}, *existing;
    int count = ops->registry.count;
    for (int i = 0; i < (op->given.gradient ? 2 : 1); i++) {
        if (ms_find_op(&ops->registry, defs[i]->name, &existing, err) == MS_OK)
            return ms_fail(err, MS_EINVAL, "an op named '%s' already exists; use another name", defs[i]->name);
        if (!MS_PUSH(&ops->pool, ops->defs, count, defs[i]))
            return ms_no_memory(err);
    }
    ops->registry.defs = ops->defs;
    ops->registry.count = count;
    return MS_OK;
}

/* The upvalue is the op. */
static int l_add(lua_State *L) {
    const ms_host_op *op = lua_touserdata(L, lua_upvalueindex(1));
    ms_error err;
    ms_lua_try(L, add_defs(op->home, op, &err), &err);
    return 0;
}

/* register_op(an ms_custom_op as a light userdata): its Lua function. */
static int l_register(lua_State *L) {
    ms_custom_ops *ops = &ms_interp_of(L)->ops;
    ms_error err;
    ms_host_op *op = MS_NEW(&ops->pool, ms_host_op, 1);
    ms_lua_try(L,
               op ? ms_copy_sized(lua_touserdata(L, 1), &op->given, sizeof op->given, "ms_custom_op", &err)
                  : ms_no_memory(&err),
               &err);
    const char *name = op->given.name;
    if (!name)
        ms_lua_error(L, "an op needs a name");
    op->home = ops;
    if (read_op(&ops->pool, op, &err) != MS_OK)
        ms_lua_try(L, ms_wrap(&err, "op '%s'", name), &err);
    lua_getglobal(L, "require");
    lua_pushliteral(L, "moonshard.custom");
    lua_call(L, 1, 1);
    lua_pushstring(L, name);
    lua_pushlightuserdata(L, op);
    lua_pushcclosure(L, l_add, 1);
    lua_call(L, 2, 1);
    return 1;
}

void ms_interp_offer_ops(lua_State *L) {
    lua_pushcfunction(L, l_register);
    lua_setfield(L, LUA_REGISTRYINDEX, "moonshard.register_op");
}

ms_status ms_register_op(ms_interp *interp, const ms_custom_op *op, ms_error *err) {
    return ms_interp_protect(interp, l_register, (void *)op, err);
}
