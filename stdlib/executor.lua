-- Runs hand-built programs, each op as written.
local Cache = require "moonshard.cache"
local check = require "moonshard.check"
local core = require "moonshard.core"
local dynamic_shapes = require "moonshard.dynamic_shapes"
local mesh = require "moonshard.mesh"
local programs = require "moonshard.program"
local scopes = require "moonshard.scope"
local sorted = require "moonshard.sorted"

local JOBS_PER_PROGRAM = 16

---@class ms.Executor
---@field private arena any
---@field private jobs table<ms.Program, ms.Cache>
local Executor = { __name = "ms.Executor" }
Executor.__index = Executor

local RUN = { feed = { "table", {} }, fetch = { "table" }, fetch_list = { "table" }, scope = { "scope" } }

---A feed in its variable's dtype. Tables and numbers are converted, and tensors must match.
---@param variable ms.Variable
---@param value any
---@return ms.Tensor
local function feed_tensor(variable, value)
  if not variable.shape then
    check.fail("run: '%s' is fed, so it needs a shape; write -1 for a size that the feed gives", variable.name)
  end
  check.argument("run", ("the feed '%s'"):format(variable.name), value, "tensor|number|table")
  return check.is_tensor(value) and value or core.tensor(value, variable.dtype)
end

---@param handle any a native program
---@param feeds string[]
---@param fetches string[]
---@return any job
local function compile(handle, feeds, fetches)
  local request = { feeds = {}, fetches = {} }
  for list, names in pairs { feeds = feeds, fetches = fetches } do
    for i, name in ipairs(names) do
      request[list][i] = handle:find_var(name)
    end
  end
  return core.compile(handle, request)
end

---Runs every op, whatever is fetched, and gives one host tensor for each fetch.
---@param program? ms.Program the default main program, if absent
---@param given? { feed: table<string, ms.Tensor|table|number>?, fetch: (ms.Variable|string)[]?, scope: ms.Scope? }
---@return ms.Tensor ...
function Executor:run(program, given)
  if getmetatable(self) ~= Executor then
    check.fail "run is a method; call it with a colon, as in ms.Executor():run(program)"
  end
  program = programs.check("run", "the program", program or programs.default_main_program())
  if program.logical then
    check.fail "run: this is a model's program, which only its Trainer runs"
  end
  local options = check.options("run", given, RUN)
  if options.fetch and options.fetch_list then
    check.fail "run: fetch and fetch_list mean the same; give only one of them"
  end
  mesh.settle_device "run"
  local feeds, fetched_names, tensors, shapes, key = {}, {}, {}, {}, { mesh.epoch() }
  for name, value in sorted.pairs(options.feed) do
    local variable = program.block:var(name)
    local tensor = feed_tensor(variable, value)
    dynamic_shapes.read(program, { variable })
    feeds[#feeds + 1], tensors[#tensors + 1], shapes[variable.name] = variable.name, tensor, tensor.shape
    key[#key + 1] = variable.name .. check.shape_text(tensor.shape)
  end
  key[#key + 1] = select(3, program.handle:counts())
  local fetches = options.fetch or options.fetch_list or {}
  for i = 1, #sorted.keys(fetches) do
    local fetch = check.argument("run", ("fetch %d"):format(i), fetches[i], "variable|string")
    if type(fetch) ~= "string" and fetch.program.family ~= program.family then -- a clone has the original's names
      check.fail("run: the fetch '%s' belongs to another program", fetch.name)
    end
    fetched_names[i] = program.block:var(type(fetch) == "string" and fetch or fetch.name).name
    key[#key + 1] = fetched_names[i]
  end

  local jobs, text = self.jobs[program] or Cache.new(JOBS_PER_PROGRAM), table.concat(key, "\0")
  self.jobs[program] = jobs
  local job = jobs:get(text) or jobs:add(text, compile(dynamic_shapes.fix(program, shapes), feeds, fetched_names))
  local fetched = job:run(options.scope or scopes.global_scope(), self.arena, tensors, nil, program.runs)
  program.runs = program.runs + 1
  return table.unpack(fetched)
end

---Frees its compiled programs and their working memory. It can still be used afterwards.
function Executor:close()
  for _, jobs in pairs(self.jobs) do
    jobs:close()
  end
  self.arena:close()
end
Executor.__close = Executor.close

check.entries(Executor)

---Makes an Executor, which runs hand-built programs.
---@return ms.Executor
return function()
  return setmetatable({ arena = core.new_arena(), jobs = setmetatable({}, { __mode = "k" }) }, Executor)
end
