-- Gives tensors and variables their methods and Lua's operators.
local advice = require "moonshard.advice"
local check = require "moonshard.check"
local core = require "moonshard.core"
local display = require "moonshard.display"

---What tensors and variables share. Every function of `ms` over values is also a method.
---@class ms.Array
---@field shape integer[]
---@field dtype string
---@field ndim integer
---@field [string] any
---@operator add(any): ms.Value
---@operator sub(any): ms.Value
---@operator mul(any): ms.Value
---@operator div(any): ms.Value
---@operator idiv(any): ms.Value
---@operator mod(any): ms.Value
---@operator pow(any): ms.Value
---@operator unm: ms.Value
---@operator band(any): ms.Value
---@operator bor(any): ms.Value
---@operator bxor(any): ms.Value
---@operator bnot: ms.Value

---Numbers in the host's memory, which never change.
---@class ms.Tensor: ms.Array
---@field [integer] ms.Tensor a row
---@field item fun(self: ms.Tensor): any Its one element.
---@field totable fun(self: ms.Tensor): any Its elements, as nested tables.
---@field bytes fun(self: ms.Tensor): string Its elements in the machine's byte order.
---@field rows fun(self: ms.Tensor, first: integer, last?: integer): ms.Tensor Those rows, inclusive, without a copy.

---A name in a program. It has a shape, but no values until the program runs.
---@class ms.Variable: ms.Array
---@field name string
---@field program ms.Program
---@field block ms.Block
---@field origin string the line that made it
---@field written boolean
---@field is_parameter boolean
---@field persistable boolean
---@field trainable boolean
---@field stop_gradient boolean
---@field batched boolean

local OPERATORS = {
  __add = "add",
  __sub = "sub",
  __mul = "mul",
  __div = "div",
  __idiv = "floor_div",
  __mod = "mod",
  __pow = "pow",
  __unm = "neg",
  __band = "logical_and",
  __bor = "logical_or",
  __bxor = "logical_xor",
  __bnot = "logical_not",
}

local function refuse_order()
  check.fail(
    "Lua turns <, <=, > and >= into one boolean. Compare elements with x:lt(y), x:le(y), x:gt(y) or x:ge(y), "
      .. "or take a tensor's one number with x:item()"
  )
end

---@param functions table<string, function> those that become methods
return function(functions)
  for _, class in ipairs { core.Tensor, core.Variable } do
    class.methods = setmetatable({}, { __index = advice.note })
    for name, f in pairs(functions) do
      class.methods[name] = f
    end
    for operator, name in pairs(OPERATORS) do
      class[operator] = functions[name]
    end
    class.__lt, class.__le = refuse_order, refuse_order
    function class.__len(x)
      return functions.size(x, 1)
    end
  end
  for _, name in ipairs { "item", "totable", "bytes", "rows" } do
    core.Tensor.methods[name] = core[name]
    core.Variable.methods[name] = check.entry(function(variable)
      local message = "%s: '%s' is a variable, with no values until it runs; fetch it, or return it as an output"
      check.fail(message, name, variable.name)
    end)
  end
  function core.Tensor.__newindex()
    check.fail "a tensor never changes; make a new one, with ms.where, ms.concat or ms.tensor"
  end
  core.Tensor.__tostring, core.Variable.__tostring = check.entry(display.tensor), display.variable
end
