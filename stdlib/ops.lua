-- Applies a registered op: at once to tensors, or by appending it to the program that is being built.
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local dynamic_shapes = require "moonshard.dynamic_shapes"
local sorted = require "moonshard.sorted"

local ops = {}

---@alias ms.Value ms.Tensor|ms.Variable
---@alias ms.Operand ms.Value|number

---@class ms.OpSchema
---@field name string
---@field inputs { name: string, optional: boolean, list: boolean }[]
---@field outputs { name: string, optional: boolean, list: boolean }[]
---@field attrs { name: string, type: string, required: boolean, default: any, choices: string[]? }[]
---@field random boolean

local schemas = {}
local random_calls = 0 -- advances the eager streams that have no seed of their own

function ops.restart_random()
  random_calls = 0
end

---How far those streams have come.
---@param position? integer where they go on from
---@return integer
function ops.random_position(position)
  random_calls = position or random_calls
  return random_calls
end

-- Paddle's older ops whose nearest name here is another op, or none.
local PADDLE_OPS = {
  c_allreduce_sum = "all_reduce",
  c_allreduce_max = "all_reduce with reduce_type = 'max'",
  c_allreduce_min = "all_reduce with reduce_type = 'min'",
  c_allreduce_prod = "all_reduce with reduce_type = 'product'",
  c_allgather = "all_gather",
  lookup_table_v2 = "embedding",
  softmax_with_cross_entropy = "cross_entropy",
  gaussian_random = "random_normal",
  uniform_random = "random_uniform",
  sgd = "sub, with the parameter as both x and out",
}

---@param op_type string
---@return ms.OpSchema
function ops.schema(op_type)
  if PADDLE_OPS[op_type] then
    check.fail("unknown op '%s'; use %s", op_type, PADDLE_OPS[op_type])
  end
  local schema = schemas[op_type] or core.op_schema(op_type)
  schemas[op_type] = schema
  return schema
end

---Every registered op, by name.
---@return ms.OpSchema[]
function ops.list()
  local list = {}
  for op_type in sorted.pairs(core.op_types()) do
    list[#list + 1] = core.op_schema(op_type)
  end
  return list
end

---@param title string
---@param value any
---@param names boolean whether a variable's name will do
local function check_operand(title, value, names)
  local kind = type(value)
  if kind == "boolean" then
    check.fail(
      "%s: an operand is the boolean %s. Lua's == and ~= always give booleans; compare elements with x:eq(y), x:ne(y)",
      title,
      value
    )
  elseif not (kind == "number" or names and kind == "string" or check.is_value(value)) then
    local hint = kind == "table" and "; make a tensor of it with ms.tensor" or ""
    check.fail("%s: an operand must be a tensor, variable or number, not %s%s", title, check.describe(value), hint)
  end
  return value
end

---Lays out what was given, by slot name or in slot order, as one list. An absent slot is false.
---@param schema ms.OpSchema
---@param side "inputs"|"outputs"
---@param given? table
---@param names boolean whether a variable's name will do
---@param title? string what errors call the op
---@return any[]
function ops.arrange(schema, side, given, names, title)
  title = title or schema.name
  local slots, by_slot, last = schema[side], {}, 0
  for key, value in sorted.pairs(check.argument(schema.name, side, given == nil and {} or given, "table")) do
    local at = key
    if math.type(key) ~= "integer" or key < 1 or key > #slots and by_slot[key - 1] == nil then
      at = core.find_slot(schema.name, tostring(key), side == "outputs")
    end
    if by_slot[at] ~= nil then
      check.fail("%s: the slot '%s' is given twice", schema.name, slots[at].name)
    end
    by_slot[at], last = value, math.max(last, at)
  end
  local list = {}
  for at = 1, last do
    local value, slot = by_slot[at], slots[at] or slots[#slots]
    if value == nil then
      list[#list + 1] = false
    elseif type(value) ~= "table" or getmetatable(value) or type(value[1]) == "number" or type(value[1]) == "table" then
      list[#list + 1] = check_operand(title, value, names)
    elseif slot and not slot.list and #value ~= 1 then
      check.fail("%s: the slot '%s' takes one variable, not a list of %d", schema.name, slot.name, #value)
    else
      for i = 1, #value do
        list[#list + 1] = check_operand(title, value[i], names)
      end
    end
  end
  return list
end

---@param number number
local function dtype_of(number)
  return math.type(number) == "integer" and "int64" or "float32"
end

---Records an op over variables of `program`, in the present name scope.
---@param program ms.Program
---@param op_type string
---@param inputs (ms.Variable|false)[]
---@param outputs (ms.Variable|false)[]
---@param attrs? table
---@param role? integer
---@param title? string as in ops.apply_as
function ops.record(program, op_type, inputs, outputs, attrs, role, title)
  local scope, in_layer = building.frame.scope or nil, building.frame.in_layer
  dynamic_shapes.read(program, inputs)
  role = role or program.role
  local layer, line = #program.marks, core.origin()
  dynamic_shapes.change(program, "append", op_type, inputs, outputs, attrs, scope, layer, role, in_layer, line, title)
end

---Records an op that writes new variables.
---@param program ms.Program
---@param op_type string
---@param inputs (ms.Variable|false)[]
---@param attrs? table
---@param count integer of outputs
---@param title? string
---@return ms.Variable[]
local function emit(program, op_type, inputs, attrs, count, title)
  local outputs, handle = {}, program.handle
  for i = 1, count do
    outputs[i] = dynamic_shapes.change(program, "create_var", ("%s@%d"):format(op_type, handle:counts()))
  end
  ops.record(program, op_type, inputs, outputs, attrs, nil, title)
  return outputs
end

local EXACT = 1 << 53 -- fill_constant's value is a double

---A number or tensor becomes a constant of the program.
---@param program ms.Program
---@param value ms.Operand
---@return ms.Variable
function ops.variable_in(program, value)
  if math.type(value) == "integer" and (value > EXACT or value < -EXACT) then
    value = core.tensor(value, "int64")
  end
  if type(value) == "number" then
    return emit(program, "fill_constant", {}, { value = value, dtype = dtype_of(value), shape = {} }, 1)[1]
  elseif check.is_tensor(value) then
    local constant = program.constants[value] or emit(program, "constant", {}, { value = value }, 1)[1]
    if program.role == 0 then -- a clone for testing drops the other ops
      program.constants[value] = constant
    end
    return constant
  end
  return value --[[@as ms.Variable]]
end

---The program being built, or else that of a variable among the operands.
---@param title string
---@param inputs any[]
---@return ms.Program?
local function destination(title, inputs)
  local program = building.frame.program or nil
  for _, input in ipairs(inputs) do
    if check.is_variable(input) and input.program ~= program then
      if input.program.logical then
        check.fail(
          "%s: '%s' belongs to an earlier call of a model, and is valid only in that call; return it as an output",
          title,
          input.name
        )
      end
      program = program or input.program
    end
  end
  return program
end

---Applies an op for a function of another name. Errors give that name, also those that come when the program runs.
---@param title string
---@param op_type string
---@param inputs? table in slot order, or by slot name
---@param attrs? table
---@param count? integer of outputs, if an output slot is a list
---@return ms.Value ...
function ops.apply_as(title, op_type, inputs, attrs, count)
  local schema = ops.schema(op_type)
  inputs = ops.arrange(schema, "inputs", inputs, false, title)
  count = check.argument(op_type, "the number of outputs", count or #schema.outputs, { "integer", min = 0, max = 4096 })
  local program = destination(title, inputs)
  for i, input in ipairs(inputs) do
    if program and input then
      inputs[i] = ops.variable_in(program, input)
    elseif type(input) == "number" then
      inputs[i] = core.tensor(input, dtype_of(input))
    end
  end
  if program then
    return table.unpack(emit(program, op_type, inputs, attrs, count, title))
  end
  local outputs = core.run_op(op_type, inputs, attrs, count, random_calls, title)
  if schema.random and not (attrs and attrs.seed) then
    random_calls = random_calls + 1
  end
  return table.unpack(outputs)
end

---Applies any registered op, and gives all of its outputs.
---@param op_type string
---@param inputs? table in slot order, or by slot name
---@param attrs? table
---@param count? integer of outputs, if an output slot is a list
---@return ms.Value ...
function ops.apply(op_type, inputs, attrs, count)
  return ops.apply_as(op_type, op_type, inputs, attrs, count)
end

return ops
