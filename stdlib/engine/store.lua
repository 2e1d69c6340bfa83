-- A Trainer's parameters: what they are, and their first values.
local axes = require "moonshard.engine.axes"
local check = require "moonshard.check"
local core = require "moonshard.core"
local parameters = require "moonshard.parameters"
local process = require("moonshard.mesh").process
local programs = require "moonshard.program"

---@class ms.ParamSpec
---@field late? boolean the first graph did not make it, so a load need not find it there

---@class ms.ParamStore
---@field scope ms.Scope
---@field specs table<string|integer, ms.ParamSpec> those with values, by name and in order of creation
---@field inner table<string, ms.Loaded> the loaded models that some of them belong to, by name
---@field sharding? ms.Sharding
---@field private reproducible? boolean
---@field private mesh ms.Mesh
---@field private tp ms.Group
---@field private pp ms.Group
---@field private trainable? fun(name: string): any
---@field private unconfirmed table<string, integer> the hashes of initializers that ranks have yet to compare
local Store = {}
Store.__index = Store

---@param scope ms.Scope
---@param mesh ms.Mesh
---@param options ms.TrainerOptions
---@return ms.ParamStore
function Store.new(scope, mesh, options)
  local store = { scope = scope, mesh = mesh, tp = mesh.tp, pp = mesh.pp, specs = {}, inner = {}, unconfirmed = {} }
  store.trainable, store.sharding = options.trainable, axes.sharding(mesh, options.shard_parameters)
  store.reproducible = options.reproducible
  return setmetatable(store, Store)
end

---@param name string
---@return table? entry its shape, dtype and splits, if the scope has a value for it
function Store:stored(name)
  local entry = core.scope_entry(self.scope, name)
  return entry and entry.shape and entry
end

---@private
---@param spec ms.ParamSpec
---@return ms.Sharding?
function Store:sharding_of(spec)
  return (select(2, axes.replicas(self.mesh, self.sharding, spec)))
end

---Checks a parameter against the mesh, and settles how it is sharded and whether it is trained.
---@param spec ms.ParamSpec
function Store:review(spec)
  if spec.split and spec.parts < self.tp.size then
    local message = "param '%s': axis %d of %s is too small to split over tp = %d; use tp = %d or less"
    check.fail(message, spec.name, spec.split, check.shape_text(spec.shape), self.tp.size, spec.parts)
  end
  if spec.experts and spec.experts < self.mesh.ep.size then
    local message = "param '%s': %d experts are too few for ep = %d; use ep = %d or less"
    check.fail(message, spec.name, spec.experts, self.mesh.ep.size, spec.experts)
  end
  local sharding = self:sharding_of(spec)
  spec.shard = sharding and axes.shard_axis(spec, self.mesh, sharding.within.size)
  spec.shard_over = sharding and sharding.name
  if self.trainable and not self.trainable(spec.name) then
    spec.trainable = false
  end
end

---Takes a parameter from a model. Gives the program that fills it, or nil if the scope has it already.
---@param spec ms.ParamSpec
---@param init ms.Init
---@return ms.Program?
function Store:admit(spec, init)
  self:review(spec)
  local entry = self:stored(spec.name)
  if not entry then
    local startup = programs.new()
    startup.logical = true
    parameters.declare(startup, spec, init)
    return startup
  end
  if (entry.holders ~= nil) ~= (self.pp.size > 1) then -- the ranks would not know whose gradients to sum
    local message = "param '%s' was made %s a pipeline, but pp is now %d; use a new scope, and copy it with set_param"
    check.fail(message, spec.name, entry.holders and "in" or "outside", self.pp.size)
  end
  local over_tp, sharded = entry.splits.tp, entry.splits.fsdp or entry.splits.expert_fsdp
  if over_tp and self.tp.size > 1 then
    entry.split, entry.parts = over_tp.axis, over_tp.parts
  end
  entry.experts = self.mesh.ep.size == 1 and spec.experts or entry.splits.ep and entry.splits.ep.parts
  local whole = { shape = spec.shape, dtype = spec.dtype, experts = spec.experts } -- tp = 1 splits nothing
  local was, now = parameters.describe(entry), parameters.describe(self.tp.size == 1 and whole or spec)
  if was ~= now then
    local message = "param '%s' exists as %s, but this call of the model makes it %s; it must be the same in every call"
    core.fail(message:format(spec.name, was, now), "shape")
  elseif (sharded and sharded.ring_id) ~= (spec.shard and self:sharding_of(spec).within.ring_id) then
    check.fail("param '%s' is sharded differently; Trainers on one scope need the same shard_parameters", spec.name)
  elseif not entry.current then
    check.fail("param '%s' was made for the mesh or device of an earlier ms.init; use a new scope", spec.name)
  end
end

---@param spec ms.ParamSpec
---@return boolean
function Store:holds(spec)
  return axes.is_held(spec, self.pp.rank)
end

---The pipeline ranks that hold a parameter.
---@param holders? integer a bit for each; nil is all
---@return integer[]
function Store:ranks(holders)
  local ranks = {}
  for rank = 0, self.pp.size - 1 do
    ranks[#ranks + 1] = (not holders or holders >> rank & 1 == 1) and rank or nil
  end
  return ranks
end

---Sets each parameter's holders: those that this graph needs, or those that have it already. One that nothing reads
---yet goes to the stage that made it.
---@param graph ms.Graph
---@param pipeline ms.PipelineRequest
function Store:distribute(graph, pipeline)
  for _, spec in ipairs(graph.params) do
    local entry, needed = self:stored(spec.name), pipeline.holders[spec.name] or 0
    local maker = pipeline.layer_ranks[spec.layer]
    spec.holders = entry and entry.holders
    if not spec.holders then
      spec.holders = needed ~= 0 and needed or 1 << maker
    end
    if needed & ~spec.holders ~= 0 then
      local message = "param '%s' is on pipeline rank %s, but this call of the model reads it on %s; use it in the "
        .. "same layers in every call, or give layers their stages with ms.layer(name, { stage = ... })"
      local has, reads = table.concat(self:ranks(spec.holders), " and "), table.concat(self:ranks(needed), " and ")
      check.fail(message, spec.name, has, reads)
    end
  end
end

---@param units integer
---@param group ms.Group
---@return integer units this rank's
local function share(units, group)
  return units // group.size + (group.rank < units % group.size and 1 or 0)
end

---@param spec ms.ParamSpec
---@return integer whole
---@return integer on_this_rank
function Store:elements(spec)
  local whole, own = 1, 1
  for axis, size in ipairs(spec.shape) do
    whole = whole * size
    if axis == spec.split then
      size = size // spec.parts * share(spec.parts, self.tp)
    elseif axis == 1 and spec.experts then
      size = share(size, self.mesh.ep)
    end
    own = own * (axis == spec.shard and share(size, self:sharding_of(spec).within) or size)
  end
  return whole, self:holds(spec) and own or 0
end

---How many different slices of a parameter the ranks hold.
---@param spec ms.ParamSpec
---@return integer
function Store:slices(spec)
  local shards = spec.shard and self:sharding_of(spec).within.size or 1
  return (spec.split and self.tp.size or 1) * (spec.experts and self.mesh.ep.size or 1) * shards
end

---On a CPU, memory that is not there is only missed when the kernel kills the job, so this asks first.
---@private
---@param specs ms.ParamSpec[]
---@param with_gradients boolean
---@return number bytes
function Store:check_room(specs, with_gradients)
  local bytes, largest = 0.0, specs[1]
  for _, spec in ipairs(specs) do
    local whole, own = self:elements(spec)
    bytes = bytes + own * (check.DTYPE_BYTES[spec.dtype] + (with_gradients and spec.trainable and 4.0 or 0.0))
    largest = whole > self:elements(largest) and spec or largest
  end
  local device = core.device()
  local sharers = device == "cpu" and process.local_size or 1
  if bytes * sharers > core.free_memory() then
    collectgarbage() -- a Trainer that was dropped without being closed still holds its memory
  end
  if bytes * sharers > core.free_memory() then
    local message = "the parameters%s need %s on each rank, but %s has %s free for %s. The largest is '%s', %s; "
      .. "make the model smaller, or raise tp over more machines"
    local free, needed = core.bytes_text(core.free_memory()), core.bytes_text(bytes)
    local extra, ranks = with_gradients and " and their gradients" or "", check.counted(sharers, "rank")
    local name, shape = largest.name, check.shape_text(largest.shape)
    core.fail(message:format(extra, needed, device, free, ranks, name, shape), "memory")
  end
  return bytes
end

---Gives the graph's new parameters their first values. Each rank draws only its own slices, and dp ranks do not meet.
---@param graph ms.Graph
---@param pipeline? ms.PipelineRequest
function Store:initialise(graph, pipeline)
  if pipeline then
    self:distribute(graph, pipeline)
  end
  local new = {}
  for _, spec in ipairs(graph.params) do
    new[#new + 1] = not self:stored(spec.name) and spec or nil
  end
  local bytes = #new > 0 and self:check_room(new, graph.training) or 0
  local arena <close> = core.new_arena()
  local request = { layout = axes.stored(self.mesh, self.sharding, self.reproducible) }
  for _, spec in ipairs(new) do
    local startup = graph.startups[spec.name].handle
    if self:holds(spec) then
      local job <close> = core.compile(startup, request)
      job:run(self.scope, arena, {}, nil, 0)
    end
    if spec.holders then
      core.scope_hold(self.scope, startup, spec.name, spec.holders, request.layout.axes)
    end
    self.unconfirmed[spec.name] = startup:hash()
  end
  for _, startup in pairs(graph.startups) do
    startup.handle:close()
  end
  graph.startups = {}
  for name, loaded in pairs(graph.inner) do
    self.inner[name] = loaded
  end
  local late = #self.specs > 0 or nil
  for _, spec in ipairs(graph.params) do
    if not self.specs[spec.name] then
      spec.late = late
      self.specs[#self.specs + 1], self.specs[spec.name] = spec, spec
    end
  end
  core.count_bytes(math.tointeger(bytes))
end

---Makes sure that all ranks started the graph's parameters alike. Copies that start apart would stay so, unseen.
---@param graph ms.Graph
function Store:confirm(graph)
  local hash, count = 0, 0
  for _, spec in ipairs(graph.params) do
    if self.unconfirmed[spec.name] then
      hash, count = hash + self.unconfirmed[spec.name], count + 1
    end
  end
  if count > 0 then
    local hint = "every rank must make the same parameters, from the same initial values; "
      .. "let nothing depend on the rank or the clock"
    core.handshake(0, hash, "making " .. check.counted(count, "parameter"), hint)
  end
  for _, spec in ipairs(graph.params) do
    self.unconfirmed[spec.name] = nil
  end
end

return Store
