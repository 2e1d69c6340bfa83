-- The ranks, their mesh and their device.
local boundary = require "moonshard.engine.boundary"
local building = require "moonshard.building"
local check = require "moonshard.check"
local core = require "moonshard.core"
local layouts = require "moonshard.layouts"
local ops = require "moonshard.ops"
local restart = require "moonshard.restart"

local mesh = { tf32 = false }

---@class ms.Group
---@field name string
---@field ring_id integer
---@field rank integer this rank's place in it, from 0
---@field size integer
---@field ranks integer[] the members, as ranks of the world
---@field source integer the first of those
---@field in_series? boolean its transport runs one call at a time

---@class ms.Mesh
---@field world ms.Group
---@field tp ms.Group
---@field cp ms.Group
---@field dp ms.Group
---@field ep ms.Group a block of consecutive dp ranks, which share the experts between them
---@field expert_dp ms.Group the dp ranks that hold the same experts
---@field dp_cp ms.Group dp and cp together: the ranks that hold the same part of the model
---@field expert_dp_cp ms.Group those of them that hold the same experts
---@field pp ms.Group
---@field model ms.Group tp and pp together: the ranks that hold one copy of the model
---@field seed integer
---@field pretended? boolean its other ranks do not exist

---@type { rank: integer, size: integer, local_rank: integer, local_size: integer, seed: integer, deadline: number }
local process = core.process()
mesh.process = process

-- Set when a launcher has started a stock lua, whose ranks join each other in the first ms.init.
local launched = core.launched ---@type { rank: integer, size: integer, join: fun() }?
if launched then
  process.rank, process.size = launched.rank, launched.size
end

local function join()
  if launched then
    launched.join()
    launched = nil
    for key, value in pairs(core.process()) do
      process[key] = value
    end
  end
end

local RINGS = layouts.RINGS

-- These groups have no ring of their own where an axis has one rank: they are then another group.
local WITHOUT = {
  dp_cp = { { axis = "cp", is = "dp" } },
  expert_dp = { { axis = "ep", is = "dp" } },
  expert_dp_cp = { { axis = "cp", is = "expert_dp" }, { axis = "ep", is = "dp_cp" } },
}

-- The rings of factors lie below those of tied parameters. Each size has one with each of these names.
local FIRST_FACTOR, MOST_FACTORS = -266, 18
local FACTOR_NAMES = { "fsdp", "replicas", "expert_fsdp", "expert_replicas" }
local factors = setmetatable({}, { __mode = "k" }) ---@type table<ms.Group, integer[]> their sizes

local current ---@type ms.Mesh?
local epoch = 0
local chosen_device ---@type string? the options that opened the device in use
local has_rings, is_settled = false, false
local pretence ---@type { size: integer, sizes: ms.MeshSizes, factors: table<integer, integer[]> }?

---This rank's group, or rank 0's in the job that is pretended.
---@param name string
---@return table
local function group_of(name)
  for _, case in ipairs(WITHOUT[name] or {}) do
    if group_of(case.axis).size == 1 then
      return group_of(case.is)
    end
  end
  if not pretence then
    return core.group(RINGS[name])
  end
  local ranks = layouts.first_group(name, pretence.size, pretence.sizes)
  return { ring_id = RINGS[name], rank = 0, size = #ranks, ranks = ranks, source = 0 }
end

---Brings a mesh's tables up to date in place, since a script may have kept them.
---@param groups table
local function fill(groups)
  for name in pairs(RINGS) do
    groups[name] = groups[name] or { name = name }
    for key, value in pairs(group_of(name)) do
      groups[name][key] = value
    end
  end
  groups.pretended = pretence and true
end

---The groups of ranks that ms.init made.
---@return ms.Mesh
function mesh.current()
  if not current then
    local made = { seed = core.process().seed }
    fill(made)
    current = made
  end
  return current
end

local function refresh()
  local now = pretence and { rank = 0, size = pretence.size, local_rank = 0 } or core.process()
  for _, key in ipairs { "rank", "size", "local_rank" } do -- the host's memory is still shared, so local_size stays
    process[key] = now[key]
  end
  fill(mesh.current())
end

---@param alone boolean
local function set_alone(alone)
  core.set_alone(alone)
  refresh()
end

---Until the result is closed, the mesh is that of rank 0 in another job, for which graphs can be built and compiled but
---not run. Without a size it is the real one again.
---@param size? integer
---@param sizes? ms.MeshSizes
---@return table guard
function mesh.pretend(size, sizes)
  local outer = pretence
  pretence = size and { size = size, sizes = layouts.sizes(sizes or {}), factors = {} }
  refresh()
  return setmetatable({}, {
    __close = function()
      pretence = outer
      refresh()
    end,
  })
end

---Until the result is closed, this process is a job of one rank.
---@return table guard
function mesh.alone()
  set_alone(true)
  return setmetatable({}, {
    __close = function()
      set_alone(false)
    end,
  })
end

---Grows whenever the mesh is replaced.
---@return integer
function mesh.epoch()
  return epoch
end

---@param sizes ms.MeshSizes
---@param seed integer
---@param deadline number
local function replace(sizes, seed, deadline)
  if pretence then
    pretence.sizes, sizes = sizes, layouts.sizes {}
  end
  core.init_mesh(sizes, seed, deadline)
  current, epoch = nil, epoch + 1
end

local function announce_shared_gpus()
  local own = ("%s on %s"):format(select(2, core.device()), core.host_name())
  local first_user, gpus, example = {}, 0, nil
  for i, gpu in ipairs(core.gather_strings(own, "comparing GPUs")) do
    if first_user[gpu] then
      example = example or ("ranks %d and %d both have the %s"):format(first_user[gpu], i - 1, gpu)
    else
      first_user[gpu], gpus = i - 1, gpus + 1
    end
  end
  if example then
    local message = "%d ranks share %s, which is slow: %s. A host has more ranks than visible GPUs; "
      .. "start one rank per GPU, and check CUDA_VISIBLE_DEVICES"
    core.notice(message:format(process.size, check.counted(gpus, "GPU"), example))
  end
end

---@param name string
---@param options table
local function use_device(name, options)
  local choice = ("%s %s %s %s"):format(name, options.tf32, options.attention, options.replay)
  if choice ~= chosen_device then -- a device stays open until the end, so it is not opened twice
    core.use_device(name, options.tf32, options.attention, options.replay, options.deadline)
    chosen_device, current, epoch = choice, nil, epoch + 1
    mesh.tf32 = options.tf32 and core.device() ~= "cpu"
    if core.device() ~= "cpu" and process.size > 1 then
      announce_shared_gpus()
    end
  end
end

---@param what string
local function check_replaceable(what)
  if building.frame.model then
    check.fail("%s cannot be called inside a model; call it before the Trainer is made", what)
  elseif boundary.paused then
    check.fail("%s would close the paused script's Trainer, and end its job", what)
  end
end

local DEVICE = { "string", choices = { "auto", "cpu", "cuda" } }
local INIT = {
  tp = { "integer", 1, min = 1, max = 1 << 30 },
  cp = { "integer", 1, min = 1, max = 1 << 30 },
  ep = { "integer", 1, min = 1, max = 1 << 30 },
  pp = { "integer", 1, min = 1, max = 1 << 30 },
  dp = { "integer", min = 1, max = 1 << 30 },
  seed = { "integer", process.seed },
  device = DEVICE,
  tf32 = { "boolean", false },
  attention = { "string", "auto", choices = { "auto", "tiled", "fused", "plain" } },
  replay = { "boolean", true },
  deadline = { "number", process.deadline, above = 0 },
}

---@param asker string for an error
---@return string? device that of MOONSHARD_DEVICE
function mesh.preferred_device(asker)
  local variable = os and os.getenv "MOONSHARD_DEVICE"
  return variable and variable ~= "" and check.argument(asker, "MOONSHARD_DEVICE", variable, DEVICE) or nil
end

---Gives a script that has not called ms.init the device of MOONSHARD_DEVICE, before it first runs a program.
---@param what string
function mesh.settle_device(what)
  if is_settled or chosen_device or pretence or launched then
    return
  end
  local device, kept = mesh.preferred_device(what) or "cpu", current
  if device == "cpu" then
    is_settled = true
  elseif has_rings then
    check.fail("%s: MOONSHARD_DEVICE is '%s', so call ms.init before ms.new_group", what, device)
  else
    use_device(device, { tf32 = false, attention = "auto", replay = true })
    current = kept -- the ranks are where they were, and its Trainers have nothing on a device yet
  end
end

---@class ms.InitOptions
---@field tp? integer
---@field cp? integer ranks that share each sequence's positions
---@field ep? integer ranks that share the experts of a mixture; a factor of dp
---@field pp? integer
---@field dp? integer the remaining ranks; give it only to have that checked
---@field seed? integer
---@field device? "auto"|"cpu"|"cuda" MOONSHARD_DEVICE by default, and otherwise the CPU
---@field tf32? boolean
---@field attention? "auto"|"tiled"|"fused"|"plain"
---@field replay? boolean false has a GPU launch each kernel of a steady step, rather than one graph
---@field deadline? number seconds that any wait for another rank may take

---Lays the ranks out, picks the device and seeds the random numbers, math.random too. Every rank calls it. Calling it
---again replaces the mesh, and ends the Trainers and rings made before.
---@param given? ms.InitOptions
---@return ms.Mesh
function mesh.init(given)
  check_replaceable "ms.init"
  join()
  local options = check.options("ms.init", given, INIT)
  local sizes, seed = layouts.sizes(options), options.seed
  if not pretence then
    restart.needs_multiple((sizes.tp + 0.0) * sizes.cp * sizes.pp * (options.dp or sizes.ep))
  end
  layouts.check(process.size, sizes, options.dp)
  local device = options.device or mesh.preferred_device "ms.init" or "cpu"
  local what = ("calling ms.init { %s, seed = %d, device = '%s' }"):format(layouts.listed(sizes, ", "), seed, device)
  local hash = core.hash(what, tostring(options.tf32), options.attention, tostring(options.replay))
  core.handshake(RINGS.world, hash, what, "every rank must call ms.init at the same point, with the same options")
  use_device(pretence and "cpu" or device, options)
  mesh.attention = options.attention
  replace(sizes, seed, options.deadline)
  ops.restart_random()
  math.randomseed(seed)
  return mesh.current()
end

---Frees the mesh's groups and users' rings, leaving every rank in dp. Every rank calls it.
function mesh.teardown()
  check_replaceable "ms.teardown"
  local now = core.process()
  replace(layouts.sizes {}, now.seed, now.deadline)
end

---@alias ms.Traffic { calls: integer, starts: integer, bytes: integer }

---What this rank holds, and has moved since ms.init. `traffic` is by the mesh's groups, "tied" for parameters on
---several stages, and "ring N".
---@return { tensor_bytes: integer, replays: integer, traffic: table<string, ms.Traffic> }
function mesh.usage()
  local tensor_bytes, rings, replays = core.usage()
  local traffic = {}
  for _, ring in ipairs(rings) do
    local name = mesh.ring_name(ring.ring_id)
    local so_far = traffic[name] or { calls = 0, starts = 0, bytes = 0 }
    traffic[name] = so_far
    for field, count in pairs(so_far) do
      so_far[field] = count + ring[field]
    end
  end
  return { tensor_bytes = tensor_bytes, replays = replays, traffic = traffic }
end

---@param ring_id integer
---@return string
function mesh.ring_name(ring_id)
  for name, own in pairs(RINGS) do
    if own == ring_id then
      return name
    end
  end
  if ring_id <= FIRST_FACTOR then
    return FACTOR_NAMES[(FIRST_FACTOR - ring_id) % #FACTOR_NAMES + 1]
  end
  return ring_id < 0 and "tied" or "ring " .. ring_id
end

---The world ranks in one of this rank's rings, or in one of rank 0's in the job that is pretended.
---@param ring_id integer
---@return integer[]
function mesh.members(ring_id)
  if pretence then
    return pretence.factors[ring_id] or group_of(mesh.ring_name(ring_id)).ranks
  end
  return core.group(ring_id).ranks
end

---Splits a group into blocks of consecutive members. Every rank calls it.
---@param whole ms.Group the mesh's dp_cp or expert_dp_cp
---@param size integer of a block; it divides the group's
---@return ms.Group within this rank's block
---@return ms.Group across the ranks at its place in every block
function mesh.factor(whole, size)
  local sizes, slot = not pretence and factors[whole] or {}, 1
  while sizes[slot] and sizes[slot] ~= size do
    slot = slot + 1
  end
  if slot > MOST_FACTORS then
    check.fail("one mesh supports at most %d different sharding group sizes; call ms.init again", MOST_FACTORS)
  elseif not pretence then
    sizes[slot], factors[whole] = size, sizes
  end
  local function factor(ring_id, first, count, stride)
    local ranks = {}
    for i = 0, count - 1 do
      ranks[i + 1] = whole.ranks[first + i * stride + 1]
    end
    if count == whole.size then
      return whole
    elseif pretence then
      pretence.factors[ring_id] = ranks
      return { ring_id = ring_id, rank = 0, size = count, ranks = ranks }
    end
    return mesh.new_group(ring_id, ranks)
  end
  local ring_id = FIRST_FACTOR - #FACTOR_NAMES * (slot - 1) - (whole.name == "expert_dp_cp" and 2 or 0)
  local within = factor(ring_id, whole.rank // size * size, size, 1)
  return within, factor(ring_id - 1, whole.rank % size, whole.size // size, size)
end

---Makes a ring. Only its members call this.
---@param ring_id integer from 1
---@param ranks integer[]
---@return ms.Group
function mesh.new_group(ring_id, ranks)
  local group = core.new_group(ring_id, ranks)
  has_rings = true
  group.name = "ring " .. group.ring_id
  return group
end

return mesh
