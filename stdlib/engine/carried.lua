-- State that a model carries from one batch to the next: row by row, or of the whole batch. There are two copies of it.
-- A run reads one and writes the other, so a run that fails changes nothing.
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

---@class ms.StateSpec: ms.ParamSpec
---@field by_rows? boolean its first axis is the batch, and each dp rank has its own rows. Otherwise all have the same
---@field kept_in? integer as `layer`, where the model gave it its next value

---@class ms.Moved a parameter that each update moves by a rule of the model's
---@field spec ms.ParamSpec
---@field along? ms.ParamSpec it stays unless this one is trained
---@field next ms.Variable
---@field layers integer[] as `layer`, where the model moved it

---@class ms.Carried
---@field scope ms.Scope for the states with rows; a child of `lasting`
---@field specs table<string|integer, ms.StateSpec> those with values, by name and in order
---@field first_row? integer[] how their rows are shared, as in ms.Batch
---@field private lasting ms.Scope for the others; a child of the Trainer's
---@field private mesh ms.Mesh
---@field private own integer this rank's place in first_row
---@field private advanced table<string, boolean> the states that the latest run's results have become
local Carried = {}
Carried.__index = Carried

local STATE = { dtype = { "dtype" }, placement = { "table" } }

---@param graph ms.Graph
---@param spec ms.StateSpec|ms.ParamSpec
---@param suffix string
---@return ms.Variable
local function declare(graph, spec, suffix)
  local name, block = spec.name .. suffix, graph.program.block
  local copy = block:create_var { name = name, shape = spec.shape, dtype = spec.dtype, persistable = true }
  copy.batched, copy.stop_gradient, graph.stored[name] = spec.by_rows == true, true, true
  parameters.store_split(copy, spec)
  return copy
end

---@param graph ms.Graph
---@param copy ms.Variable
---@param value ms.Value
local function write(graph, copy, value)
  local attrs = { dtype = copy.dtype }
  graph.program.block:append_op { type = "cast", inputs = { x = value }, outputs = { out = copy }, attrs = attrs }
end

---@param graph ms.Graph
---@param spec ms.StateSpec
---@return ms.Variable state
local function add_state(graph, spec)
  spec.layer, graph.states[#graph.states + 1], graph.states[spec.name] = #graph.program.marks, spec, spec
  -- The op ties the state to this layer's stage, from which later ones get it.
  return functions.detach(declare(graph, spec, NOW)) --[[@as ms.Variable]]
end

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
    check.fail("%s: state belongs to a model; call this inside a Trainer's model function", what)
  elseif graph.states[name] then
    check.fail("%s already exists; give this one another name", what)
  end
  ---@cast graph ms.Graph
  local spec = parameters.specify(what, name, shape, options) --[[@as ms.StateSpec]]
  if spec.shape[1] ~= graph.rows or spec.split == 1 then
    local message = "%s: its first axis is the batch, which has %s rows and is not split over tp; its shape is %s"
    check.fail(message, what, graph.rows or "no", check.shape_text(spec.shape))
  end
  spec.by_rows = true
  local function keep(value)
    local found = check.shape_text(check.argument(what, "the next value", value, "value").shape)
    if spec.kept_in or building.frame.model ~= graph then
      check.fail("%s: give it one next value, in the call of the model that made it", what)
    elseif found ~= check.shape_text(shape) then
      check.fail("%s is %s, but its next value is %s", what, check.shape_text(shape), found)
    end
    write(graph, declare(graph, spec, NEXT), graph:result(what, value))
    spec.kept_in = #graph.program.marks
  end
  return add_state(graph, spec), check.entry(absent.passing(keep))
end

---Keeps a result of the whole batch for the next update, whatever rows that has. It is for a training graph.
---@param name string with its scopes
---@param value ms.Value
---@return ms.Variable earlier what the update before kept; zeros at first
function Carried.exchange(name, value)
  local graph = building.frame.model --[[@as ms.Graph]]
  local spec = parameters.specify(name, name, value.shape, { dtype = value.dtype }) --[[@as ms.StateSpec]]
  write(graph, declare(graph, spec, NEXT), value)
  spec.kept_in = #graph.program.marks
  return add_state(graph, spec)
end

---Has each update add to a parameter that the optimizer does not train. It is for a training graph.
---@param parameter ms.Variable
---@param change ms.Value a result of the whole batch
---@param along? ms.Variable a parameter; where that is frozen, this one is too
function Carried.move(parameter, change, along)
  local graph = building.frame.model --[[@as ms.Graph]]
  local spec, moved = graph.params[parameter.name], graph.moved[parameter.name]
  local value = (moved and moved.next or parameter) + change
  if not moved then
    moved = { spec = spec, next = declare(graph, spec, NEXT), layers = {} }
    moved.along = along and graph.params[along.name]
    graph.moved[#graph.moved + 1], graph.moved[spec.name] = moved, moved
  end
  write(graph, moved.next, value)
  table.insert(moved.layers, #graph.program.marks)
end

---@param parent ms.Scope
---@param mesh ms.Mesh
---@return ms.Carried
function Carried.new(parent, mesh)
  local lasting = core.new_scope(parent)
  local self = { lasting = lasting, scope = core.new_scope(lasting), mesh = mesh, specs = {}, advanced = {} }
  return setmetatable(self, Carried)
end

---Gives each state of a graph to the pipeline rank that reads and writes it.
---@param graph ms.Graph
---@param pipeline? ms.PipelineRequest
function Carried.distribute(graph, pipeline)
  if not pipeline then
    return
  end
  for _, moved in ipairs(graph.moved) do
    for _, layer in ipairs(moved.layers) do
      if moved.spec.holders ~= 1 << pipeline.layer_ranks[layer] then
        local message = "param '%s' is updated by its layer, so several pipeline ranks cannot share it; keep it on one"
        check.fail(message, moved.spec.name)
      end
    end
  end
  for _, spec in ipairs(graph.states) do
    local reader, writer = pipeline.layer_ranks[spec.layer], pipeline.layer_ranks[spec.kept_in or spec.layer]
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
  local scope, startup = self.lasting, programs.new()
  if spec.by_rows then
    scope, own.shape[1] = self.scope, self.first_row[self.own + 1] - self.first_row[self.own]
  end
  startup.logical = true
  for _, suffix in ipairs { NOW, NEXT } do
    own.name = spec.name .. suffix
    parameters.declare(startup, own, 0)
  end
  local handle <close> = startup.handle
  if axes.is_held(spec, self.mesh.pp.rank) then
    local job <close> = core.compile(handle, { layout = layout })
    local arena <close> = core.new_arena()
    job:run(scope, arena, {}, nil, 0)
  end
  for _, suffix in ipairs(spec.holders and { NOW, NEXT } or {}) do
    core.scope_hold(scope, handle, spec.name .. suffix, spec.holders, layout.axes)
  end
end

---Forgets all that has rows.
function Carried:reset()
  local kept = {}
  for _, spec in ipairs(self.specs) do
    if not spec.by_rows then
      kept[#kept + 1], kept[spec.name] = spec, spec
    end
  end
  self.scope:close()
  self.scope, self.specs, self.first_row = core.new_scope(self.lasting), kept, nil
end

---Makes sure that the states exist for such rows. Other rows, or another shape, start those with rows at zeros again.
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
  self.advanced = {}
end

---Sets the states to zero.
function Carried:clear()
  for _, spec in ipairs(self.specs) do
    core.fill_part(self:part(spec.name))
  end
end

---What a run of this graph wrote becomes the state.
---@param graph ms.Graph
---@param skipped? boolean it made no update, so only the rows go on
function Carried:advance(graph, skipped)
  for _, spec in ipairs(graph.states) do
    if spec.kept_in and (spec.by_rows or not skipped) then
      core.scope_swap(self.scope, spec.name .. NOW, spec.name .. NEXT)
      self.advanced[spec.name] = true
    end
  end
  for _, moved in ipairs(graph.moved) do
    if not skipped and (not moved.along or moved.along.trainable) and axes.is_held(moved.spec, self.mesh.pp.rank) then
      core.scope_swap(self.scope, moved.spec.name, moved.next.name)
    end
  end
end

---This rank's part of a state, for checkpoints.
---@param name string
---@return table part
function Carried:part(name)
  local part, first_row = { scope = self.scope, name = name .. NOW }, self.first_row --[[@as integer[] ]]
  if self.specs[name].by_rows then
    part.first_row, part.rows = first_row[self.own], first_row[#first_row]
  end
  return part
end

---A whole state. Every rank calls it.
---@param name string
---@param written? boolean what the latest run wrote, even if that did not become the state
---@return ms.Tensor
function Carried:read(name, written)
  local _ <close> = building.eager()
  local own, sizes = core.scope_read(self.scope, name .. (written and not self.advanced[name] and NEXT or NOW)), {}
  if not self.specs[name].by_rows then
    return own
  end
  for d = 2, #self.first_row do
    sizes[d - 1] = self.first_row[d] - self.first_row[d - 1]
  end
  return #sizes == 1 and own or collectives.all_gather(own, { group = self.mesh.dp, sizes = sizes }) --[[@as ms.Tensor]]
end

---@param name string
---@param whole ms.Tensor
function Carried:write(name, whole)
  local _ <close> = building.eager()
  local own = whole ---@type ms.Value
  if self.specs[name].by_rows then
    own = functions.slice(whole, 1, self.first_row[self.own] + 1, self.first_row[self.own + 1])
  end
  core.scope_write(self.scope, name .. NOW, own)
end

function Carried:close()
  self.scope:close()
  self.lasting:close()
end

return Carried
