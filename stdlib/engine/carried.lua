-- State that a model carries from one batch to the next. Each dp rank has its own rows of it, twice: a run reads one
-- copy and writes the other, so a run that fails changes nothing.
local absent = require "moonshard.absent"
local axes = require "moonshard.engine.axes"
local building = require "moonshard.building"
local check = require "moonshard.check"
local collectives = require "moonshard.collectives"
local core = require "moonshard.core"
local functions = require "moonshard.functions"
local parameters = require "moonshard.parameters"
local programs = require "moonshard.program"

local NOW, NEXT = "@state", "@next"

---@class ms.StateSpec: ms.ParamSpec whose shape begins with the batch's rows
---@field kept_in? integer as `layer`, where the model gave it its next value

---@class ms.Carried
---@field scope ms.Scope a child of the Trainer's
---@field specs table<string|integer, ms.StateSpec> those with values, by name and in order
---@field first_row? integer[] how their rows are shared, as in ms.Batch
---@field private parent ms.Scope
---@field private mesh ms.Mesh
---@field private own integer this rank's place in first_row
---@field private advanced? boolean the latest run's results have become the state
local Carried = {}
Carried.__index = Carried

local STATE = { dtype = { "dtype" }, placement = { "table" } }

---State that goes from each batch to the next, row by row, such as a recurrent layer's. It starts as zeros, and no
---gradient flows through it.
---@param name string in the present name scope
---@param shape integer[] beginning with the batch's rows
---@param given? { dtype: string?, placement: { tp: ms.Split? }? }
---@return ms.Variable state as the batch before left it
---@return fun(value: ms.Value) keep gives it its next value; call it in the same ms.layer
function Carried.state(name, shape, given)
  building.check_name("state", name)
  name = building.scoped_name(name)
  local what, graph = ("state '%s'"):format(name), building.frame.model
  local options = check.options(what, given, STATE)
  if not graph then
    check.fail("%s: state belongs to a model; call this in a Trainer's", what)
  elseif graph.states[name] then
    check.fail("%s was made already; give this one another name", what)
  end
  ---@cast graph ms.Graph
  local spec = parameters.specify(what, name, shape, options) --[[@as ms.StateSpec]]
  if spec.shape[1] ~= graph.rows or spec.split == 1 then
    local message = "%s: its first axis is the batch, which has %s rows and is not split over tp; its shape is %s"
    check.fail(message, what, graph.rows or "no", check.shape_text(spec.shape))
  end
  spec.layer, graph.states[#graph.states + 1], graph.states[name] = #graph.program.marks, spec, spec

  local block = graph.program.block
  local function declare(suffix)
    local copy = block:create_var { name = name .. suffix, shape = spec.shape, dtype = spec.dtype, persistable = true }
    copy.batched, copy.stop_gradient, graph.stored[name .. suffix] = true, true, true
    if spec.split then
      core.split_variable(copy, "tp", spec.split, spec.parts)
    end
    return copy
  end
  local function keep(value)
    local found = check.shape_text(check.argument(what, "the next value", value, "value").shape)
    if spec.kept_in or building.frame.model ~= graph then
      check.fail("%s: give it one next value, in the call of the model that made it", what)
    elseif found ~= check.shape_text(shape) then
      check.fail("%s is %s, but its next value is %s", what, check.shape_text(shape), found)
    end
    local inputs, attrs = { x = graph:result(what, value) }, { dtype = spec.dtype }
    block:append_op { type = "cast", inputs = inputs, outputs = { out = declare(NEXT) }, attrs = attrs }
    spec.kept_in = #graph.program.marks
  end
  -- The op ties the state to this layer's stage, from which later ones get it.
  return functions.detach(declare(NOW)) --[[@as ms.Variable]], check.entry(absent.passing(keep))
end

---@param parent ms.Scope
---@param mesh ms.Mesh
---@return ms.Carried
function Carried.new(parent, mesh)
  return setmetatable({ parent = parent, mesh = mesh, scope = core.new_scope(parent), specs = {} }, Carried)
end

---Gives each state of a graph to the pipeline rank that reads and writes it.
---@param graph ms.Graph
---@param pipeline? ms.PipelineRequest
function Carried.distribute(graph, pipeline)
  for _, spec in ipairs(pipeline and graph.states or {}) do
    ---@cast pipeline ms.PipelineRequest
    local reader = pipeline.owners[pipeline.cuts[spec.layer + 1] + 1]
    local writer = pipeline.owners[pipeline.cuts[(spec.kept_in or spec.layer) + 1] + 1]
    if reader ~= writer then
      local message = "state '%s' is read on pipeline rank %d, but gets its next value on %d; do both in one ms.layer"
      check.fail(message, spec.name, reader, writer)
    end
    spec.holders = 1 << reader
  end
end

---@private
---@param spec ms.StateSpec
function Carried:make_zeros(spec)
  local own, layout = setmetatable({ shape = { table.unpack(spec.shape) } }, { __index = spec }), axes.stored(self.mesh)
  own.shape[1] = self.first_row[self.own + 1] - self.first_row[self.own]
  local startup = programs.new()
  startup.logical = true
  for _, suffix in ipairs { NOW, NEXT } do
    own.name = spec.name .. suffix
    parameters.declare(startup, own, 0)
  end
  local handle <close> = startup.handle
  if not spec.holders or spec.holders >> self.mesh.pp.rank & 1 == 1 then
    local job <close> = core.compile(handle, { layout = layout })
    local arena <close> = core.new_arena()
    job:run(self.scope, arena, {}, nil, 0)
  end
  for _, suffix in ipairs(spec.holders and { NOW, NEXT } or {}) do
    core.scope_hold(self.scope, handle, spec.name .. suffix, spec.holders, layout.axes)
  end
end

---Forgets all that its scope holds.
function Carried:reset()
  self.scope:close()
  self.scope, self.specs, self.first_row = core.new_scope(self.parent), {}, nil
end

---Makes sure that the states exist for such rows. Other rows, or another shape, start everything at zeros again.
---@param specs ms.StateSpec[]
---@param first_row integer[]
---@param alone? boolean the rows are this rank's alone
function Carried:provide(specs, first_row, alone)
  local fits = not self.first_row or table.concat(self.first_row, " ") == table.concat(first_row, " ")
  for _, spec in ipairs(specs) do
    local old = self.specs[spec.name] or spec
    fits = fits and (old == spec or parameters.describe(old) == parameters.describe(spec))
  end
  if not fits then
    self:reset()
  end
  self.first_row, self.own = first_row, alone and 1 or self.mesh.dp.rank + 1
  for _, spec in ipairs(specs) do
    if not self.specs[spec.name] then
      self:make_zeros(spec)
      self.specs[#self.specs + 1], self.specs[spec.name] = spec, spec
    end
  end
  self.advanced = false
end

---Sets the states to zero.
function Carried:clear()
  for _, spec in ipairs(self.specs) do
    core.fill_part(self:part(spec.name))
  end
end

---What a run of this graph wrote becomes the state.
---@param graph ms.Graph
function Carried:advance(graph)
  for _, spec in ipairs(graph.states) do
    if spec.kept_in then
      core.scope_swap(self.scope, spec.name .. NOW, spec.name .. NEXT)
    end
  end
  self.advanced = true
end

---This rank's part of a state, for checkpoints.
---@param name string
---@return table part
function Carried:part(name)
  local first_row = self.first_row --[[@as integer[] ]]
  return { scope = self.scope, name = name .. NOW, first_row = first_row[self.own], rows = first_row[#first_row] }
end

---A whole state. Every rank calls it.
---@param name string
---@param written? boolean what the latest run wrote, even if that did not become the state
---@return ms.Tensor
function Carried:read(name, written)
  local _ <close> = building.eager()
  local own, sizes = core.scope_read(self.scope, name .. (written and not self.advanced and NEXT or NOW)), {}
  for d = 2, #self.first_row do
    sizes[d - 1] = self.first_row[d] - self.first_row[d - 1]
  end
  return #sizes == 1 and own or collectives.all_gather(own, { group = self.mesh.dp, sizes = sizes }) --[[@as ms.Tensor]]
end

---@param name string
---@param whole ms.Tensor
function Carried:write(name, whole)
  local _ <close> = building.eager()
  local rows = functions.slice(whole, 1, self.first_row[self.own] + 1, self.first_row[self.own + 1])
  core.scope_write(self.scope, name .. NOW, rows)
end

function Carried:close()
  self.scope:close()
end

return Carried
