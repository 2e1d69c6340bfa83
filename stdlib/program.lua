-- Programs and their blocks, as in Paddle's static graph.
local absent = require "moonshard.absent"
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local dynamic_shapes = require "moonshard.dynamic_shapes"
local initializers = require "moonshard.initializers"
local ops = require "moonshard.ops"
local sorted = require "moonshard.sorted"

local programs = {}

---@class ms.Op a description; changing it changes nothing
---@field type string
---@field inputs ({ name: string?, shape: integer[], dtype: string }|false)[]
---@field outputs ({ name: string?, shape: integer[], dtype: string }|false)[]
---@field attrs table<string, any>
---@field role integer
---@field scope? string
---@field origin? string
---@field layer integer
---@field phase "before"|"microbatch"|"after"
---@field communicates boolean

---@class ms.Program
---@field handle any the native program
---@field block ms.Block
---@field journal ms.Journal
---@field logical? boolean it was built by a Trainer
---@field marks ms.LayerMark[] one for each ms.layer
---@field role integer of the ops being appended
---@field runs integer keys its random streams
---@field family table shared with its clones
---@field constants table<ms.Tensor, ms.Variable>
local Program = { __name = "ms.Program" }
Program.__index = Program

---@class ms.Block
---@field program ms.Program
---@field ops ms.Op[]
---@field vars ms.Variable[] in order of creation
local Block = {}

local BlockType = { __name = "ms.Block" }

---@param program ms.Program
---@param index integer
---@return ms.Op
local function describe_op(program, index)
  local op, twin = program.handle:op(index), dynamic_shapes.twin(program)
  return twin and dynamic_shapes.merge(op, twin:op(index)) or op
end

---@param block ms.Block
---@param key string
function BlockType.__index(block, key)
  if key == "vars" then
    return block.program.handle:variables()
  elseif key ~= "ops" then
    return Block[key]
  end
  local list = {}
  for i = 1, select(2, block.program.handle:counts()) do
    list[i] = describe_op(block.program, i)
  end
  return list
end

local ROLES = { forward = 0, backward = 1, optimize = 2, lr_schedule = 16, loss = 256 }
local ROLE = { "integer|string", min = 0, max = 511, choices = sorted.keys(ROLES) }

---@param make fun(owner: ms.Program): any gives the native program
---@return ms.Program
local function wrap(make)
  local program = setmetatable({ marks = {}, role = 0, runs = 0, family = {}, constants = {} }, Program)
  program.block = setmetatable({ program = program }, BlockType)
  program.handle = make(program)
  return program
end

---Makes an empty program, to build by hand.
---@return ms.Program
function programs.new()
  local program = wrap(core.new_program)
  program.journal = dynamic_shapes.journal()
  return program
end

---@param what string
---@param name string
---@param value any
---@return ms.Program
function programs.check(what, name, value)
  if getmetatable(value) ~= Program then
    check.fail("%s: %s must be an ms.Program, not %s", what, name, check.describe(value))
  end
  return value
end

local default_main, default_startup = programs.new(), programs.new()

---The main program of the innermost program_guard, or else the interpreter's own.
---@return ms.Program
function programs.default_main_program()
  return building.frame.program or default_main
end

---The program that initialises the default main program's parameters.
---@return ms.Program
function programs.default_startup_program()
  return building.frame.startup or default_startup
end

---Inside it, every op is appended to `main`, and ms.param fills its parameters in `startup`.
---@param main ms.Program
---@param startup? ms.Program
---@return ms.Guard
function programs.program_guard(main, startup)
  programs.check("program_guard", "the main program", main)
  if startup ~= nil then
    programs.check("program_guard", "the startup program", startup)
  end
  return building.enter("ms.program_guard", { program = main, startup = startup, model = false })
end

---Its one block.
---@return ms.Block
function Program:global_block()
  return programs.check("global_block", "self", self).block
end

---@return string
function Program:__tostring()
  local listing, twin = self.handle:listing(), dynamic_shapes.twin(self)
  return (dynamic_shapes.merge(listing, twin and twin:listing()):gsub("\n$", ""))
end

---Copies descriptions, never values. `for_test` drops the backward and optimizer ops, and turns dropout off.
---@param options? boolean|{ for_test: boolean? }
---@return ms.Program
function Program:clone(options)
  if type(options) == "boolean" then
    options = { for_test = options }
  end
  local for_test = check.options("clone", options, { for_test = { "boolean", false } }).for_test
  local copy = wrap(function(owner)
    return self.handle:clone(owner, for_test)
  end)
  copy.marks, copy.family = { table.unpack(self.marks) }, self.family
  copy.journal = dynamic_shapes.journal(self.journal, for_test)
  return copy
end

---Its parameters, in order of creation.
---@return ms.Variable[]
function Program:all_parameters()
  local parameters = {}
  for _, variable in ipairs(self.handle:variables()) do
    parameters[#parameters + 1] = variable.is_parameter and variable or nil
  end
  return parameters
end

---Until it is closed, the ops appended to this program have the optimizer's role, so `clone(true)` drops them.
---@return { close: function }
function Program:optimized_guard()
  local outer = self.role
  local function close()
    self.role = outer
  end
  self.role = ROLES.optimize
  return setmetatable({ close = close }, { __close = close })
end

---@param block any
---@param method string
---@return ms.Program
local function program_of(block, method)
  if getmetatable(block) ~= BlockType then
    check.fail("%s is a method; call it with a colon, as in block:%s", method, method)
  end
  return block.program
end

---Whether it has a variable of this name.
---@param name string
---@return boolean
function Block:has_var(name)
  return program_of(self, "has_var").handle:find_var(name) ~= nil
end

---The variable of this name. A variable is given back as it is.
---@param name string|ms.Variable
---@return ms.Variable
function Block:var(name)
  local handle = program_of(self, "var").handle
  if check.is_variable(name) then
    return name --[[@as ms.Variable]]
  end
  local variable = handle:find_var(name)
  if not variable then
    local hint = check.nearest(tostring(name), handle:variables(), "; make it with block:create_var")
    check.fail("the program has no variable '%s'%s", name, hint)
  end
  return variable
end

local VAR = {
  name = { "string" },
  shape = { "table" },
  dtype = { "dtype" },
  persistable = { "boolean" },
  stop_gradient = { "boolean" },
  type = { "string", choices = { "dense_tensor", "raw", "RAW" } },
}

---Shape and dtype may be left to the op that writes it. A name that exists is reused, unless they conflict.
---@param given? { name: string?, shape: integer[]?, dtype: string?, persistable: boolean?, stop_gradient: boolean? }
---@return ms.Variable
function Block:create_var(given)
  local program = program_of(self, "create_var")
  local options = check.options("create_var", given, VAR)
  local name, shape = options.name or building.unique_name.generate "_generated_var", options.shape
  local old, open = program.handle:find_var(name), false
  for _, size in ipairs(shape or {}) do
    check.argument("create_var", ("each size of '%s'"):format(name), size, { "integer", min = -1 })
    open = open or size == -1
  end
  local persistable = options.persistable
  if persistable == nil then
    persistable = old ~= nil and old.persistable
  end
  local dtype = options.dtype or shape and old and old.dtype
  local variable = dynamic_shapes.change(program, "create_var", name, not open and shape or nil, dtype, persistable)
  if open and not program.logical then
    program.journal.declared[name] = { table.unpack(shape or {}) }
  end
  if options.stop_gradient ~= nil then
    variable.stop_gradient = options.stop_gradient
  end
  return variable
end

local PARAMETER = {
  name = { "string" },
  shape = { "shape", required = true },
  dtype = { "dtype", "float32" },
  initializer = initializers.RULE,
  trainable = { "boolean", true },
}

---A persistable variable that gets a gradient. An `initializer` appends the ops that fill it, unless one does already.
---They go to the startup program if this is the main one of a guard, where they would undo every step.
---@param given { name: string?, shape: integer[], dtype: string?, initializer: ms.Init?, trainable: boolean? }
---@return ms.Variable
function Block:create_parameter(given)
  local program = program_of(self, "create_parameter")
  local options = check.options("create_parameter", given, PARAMETER)
  local name = options.name or building.unique_name.generate "param"
  local parameter = dynamic_shapes.change(program, "create_var", name, options.shape, options.dtype, true)
  parameter.is_parameter = true
  parameter.trainable = options.trainable and check.FLOATS[options.dtype] == true
  parameter.stop_gradient = not parameter.trainable
  local startup = building.frame.program == program and building.frame.startup
  if options.initializer and startup and startup ~= program then
    options.name = name
    startup.block:create_parameter(options)
  elseif options.initializer and not parameter.written then
    initializers.fill(parameter, options.initializer)
  end
  return parameter
end

local OP = { type = { "string", required = true }, inputs = { "table" }, outputs = { "table" }, attrs = { "table" } }

---Checks an op and records it. Slots map to a variable, a name or a list of them.
---@param given { type: string, inputs: table?, outputs: table?, attrs: table? }
---@return ms.Op
function Block:append_op(given)
  local program = program_of(self, "append_op")
  local options = check.options("append_op", given, OP)
  local schema = ops.schema(options.type)
  local inputs = ops.arrange(schema, "inputs", options.inputs, true)
  local outputs = ops.arrange(schema, "outputs", options.outputs, true)
  for i, output in ipairs(outputs) do
    outputs[i] = output and self:var(check.argument(options.type, "an output", output, "variable|string"))
  end
  for i, input in ipairs(inputs) do
    inputs[i] = type(input) == "string" and self:var(input) or input and ops.variable_in(program, input)
  end
  local attrs, role = {}, nil
  for name, value in pairs(options.attrs or attrs) do
    if name == "op_role" then
      role = ROLES[value] or check.argument(options.type, name, value, ROLE)
    else
      attrs[name] = value
    end
  end
  ops.record(program, options.type, inputs, outputs, attrs, role)
  return describe_op(program, (select(2, program.handle:counts())))
end

---@param what string
---@param name string
---@param loss ms.Variable
---@param list any[] variables or names
---@return ms.Variable[]
local function resolve(what, name, loss, list)
  local variables = {}
  for i, item in ipairs(check.is_variable(list) and { list } or check.argument(what, name, list, "table")) do
    if check.is_tensor(item) then
      check.fail("%s: item %d of %s is a tensor, which is a constant here; pass it in as a feed", what, i, name)
    end
    variables[i] = loss.block:var(check.argument(what, "each of " .. name, item, "variable|string"))
  end
  return variables
end

---A model's own gradients, which its loss may depend on.
---@param y ms.Variable
---@param inputs ms.Variable[]
---@param frozen ms.Variable[]
---@return ms.Variable[]
local function model_gradients(y, inputs, frozen)
  local program = y.program
  if program ~= building.frame.program then
    check.fail("gradients: '%s' belongs to an earlier call of a model, and is valid only in that call", y.name)
  elseif y:numel() ~= 1 then
    local message = "gradients: the value must be one float, not %s%s; give its sum, as in u:sum()"
    check.fail(message, y.dtype, check.shape_text(y.shape))
  end
  for i, is_read in ipairs(program.handle:reads({ y }, inputs)) do
    if not check.FLOATS[inputs[i].dtype] then
      check.fail("gradients: input %d is %s, and only floats have gradients", i, inputs[i].dtype)
    elseif not is_read then
      local message = "gradients: the value is not computed from input %d; give the variable that went into it, "
        .. "not a slice or a copy of that"
      check.fail(message, i)
    end
  end
  local gradients = program.handle:backward(y, inputs, frozen, #program.marks, building.frame.in_layer)
  for i, input in ipairs(inputs) do
    gradients[i] = gradients[i] or ops.apply("fill_constant", {}, { shape = input.shape, dtype = input.dtype })
  end
  return gradients
end

local GRADIENTS = { no_grad_set = { "table", {} } }

---Appends the ops that compute the gradients of `loss`, which can be differentiated in turn. In a hand-built program,
---one that does not reach the loss is false.
---@param loss ms.Variable one float
---@param inputs (ms.Variable|string)[]
---@param options? { no_grad_set: (ms.Variable|string)[]? }
---@return (ms.Variable|false)[]
function programs.gradients(loss, inputs, options)
  if rawequal(loss, absent.value) then
    return absent.value
  end
  if check.is_tensor(loss) then
    check.fail "gradients: a tensor does not record how it was computed; call this on a variable inside a model"
  end
  check.argument("gradients", "the loss", loss, "variable")
  local frozen = resolve("gradients", "no_grad_set", loss, check.options("gradients", options, GRADIENTS).no_grad_set)
  inputs = resolve("gradients", "the inputs", loss, inputs)
  if loss.program.logical then
    return model_gradients(loss, inputs, frozen)
  end
  return dynamic_shapes.change(loss.program, "backward", loss, inputs, frozen)
end

local BACKWARD = { parameter_list = { "table" }, no_grad_set = GRADIENTS.no_grad_set }

---Gives a { parameter, gradient } pair for each trainable parameter that reaches the loss, in order of creation.
---@param loss ms.Variable
---@param given? { parameter_list: (ms.Variable|string)[]?, no_grad_set: (ms.Variable|string)[]? }
---@return { [1]: ms.Variable, [2]: ms.Variable }[]
function programs.append_backward(loss, given)
  if check.argument("append_backward", "the loss", loss, "variable").program.logical then
    check.fail "append_backward: a Trainer derives its model's gradients itself; return the loss from the model"
  end
  local options = check.options("append_backward", given, BACKWARD)
  local parameters = resolve("append_backward", "parameter_list", loss, options.parameter_list or {})
  for _, parameter in ipairs(options.parameter_list and {} or loss.program:all_parameters()) do
    parameters[#parameters + 1] = parameter.trainable and parameter or nil
  end
  local frozen, result = resolve("append_backward", "no_grad_set", loss, options.no_grad_set), {}
  for i, gradient in ipairs(dynamic_shapes.change(loss.program, "backward", loss, parameters, frozen)) do
    result[#result + 1] = gradient and { parameters[i], gradient } or nil
  end
  return result
end

check.entries(Program)
check.entries(Block)

return programs
