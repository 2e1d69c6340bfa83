-- The scope of a hand-built program in a save: its variables, and the state of each DistributedFusedLamb in it.
local check = require "moonshard.check"
local core = require "moonshard.core"
local differences = require "moonshard.checkpoint.differences"
local json = require "moonshard.json"
local sorted = require "moonshard.sorted"
local together = require "moonshard.together"

local scopes = {}

---@class ms.ScopeContents
---@field scope ms.Scope
---@field variables table<string|integer, { name: string, shape: integer[], dtype: string, optimizer: any }>
---@field optimizers table<string, any> native ones, by the name of their state

---@param what string
---@param scope ms.Scope
---@return ms.ScopeContents
function scopes.contents(what, scope)
  local variables, optimizers = {}, {}
  for _, name in ipairs(check.argument(what, "the scope", scope, "scope"):names()) do
    local entry, runs = core.scope_entry(scope, name), core.fused_lamb_accumulated(scope, name)
    if runs > 0 then
      check.fail("%s: '%s' is in the middle of summing gradients; call this when its stop_update is false", what, name)
    elseif runs == 0 then
      optimizers[name] = core.fused_lamb(scope, name)
    elseif entry.shape then
      entry.name, variables[#variables + 1], variables[name] = name, entry, entry
    end
  end
  if #variables == 0 then
    check.fail("%s: the scope has no values of its own; run the startup program in it first", what)
  end
  for _, optimizer in sorted.pairs(optimizers) do
    for name in pairs(optimizer:layout().params) do
      if not variables[name] or variables[name].optimizer then
        check.fail("%s: '%s' must be in the scope of its optimizer, and have only that one", what, name)
      end
      variables[name].optimizer = optimizer
    end
  end
  return { scope = scope, variables = variables, optimizers = optimizers }
end

---A save takes each variable from one rank, and nothing makes the ranks of a hand-built program agree.
---@param contents ms.ScopeContents
function scopes.check_alike(contents)
  local all = together("comparing a scope", function()
    local hashes = {}
    for _, variable in ipairs(contents.variables) do
      hashes[variable.name] = core.hash(core.scope_read(contents.scope, variable.name))
    end
    return json.encode(hashes)
  end)
  local first = json.decode(all[1])
  for i, text in ipairs(all) do
    for name, hash in sorted.pairs(text ~= all[1] and json.decode(text) or {}) do
      if hash ~= first[name] then
        local message = "save_scope: '%s' differs between ranks 0 and %d, and a save holds one value of it; make them "
          .. "agree, or keep it in another scope"
        check.fail(message, name, i - 1)
      end
    end
  end
end

---@param contents ms.ScopeContents
---@return integer updates of the optimizer that has made the most
function scopes.updates(contents)
  local most = 0
  for _, optimizer in pairs(contents.optimizers) do
    most = math.max(most, optimizer:counters().updates)
  end
  return most
end

---@param writer ms.Writer
---@param title string
---@param contents ms.ScopeContents
function scopes.add(writer, title, contents)
  local state = { params = {}, optimizers = {} }
  for name, optimizer in pairs(contents.optimizers) do
    state.optimizers[name] = optimizer:counters()
  end
  for i, variable in ipairs(contents.variables) do
    state.params[i] = writer:add_param(title, contents.scope, variable, variable.optimizer, 2)
  end
  writer.manifest.trainers[title] = state
end

---Changes nothing unless all of it fits.
---@param contents ms.ScopeContents
---@param source ms.SavedSource
function scopes.fill(contents, source)
  local counters = source.state.optimizers or {}
  local _, lines = differences.of_tensors(source, contents.variables)
  for name in sorted.pairs(contents.optimizers) do
    lines[#lines + 1] = not counters[name] and ("the optimizer '%s' is only in the model"):format(name) or nil
  end
  for _, variable in ipairs(contents.variables) do
    local param = source.params[variable.name]
    if variable.optimizer and param and not param.moment2 then
      lines[#lines + 1] = ("'%s' has no optimizer state in the checkpoint"):format(variable.name)
    end
  end
  if #lines > 0 then
    check.fail("load_scope: '%s' does not fit the scope:\n  %s", source.path, check.listed(lines, "\n  "))
  end
  for _, variable in ipairs(contents.variables) do
    local name, optimizer = variable.name, variable.optimizer
    local quantities = { "moment1", "moment2", variable.dtype ~= "float32" and "weight" or nil }
    source:fill({ scope = contents.scope, name = name }, name, "value")
    for _, quantity in ipairs(optimizer and quantities or {}) do
      source:fill({ scope = contents.scope, name = name, optimizer = optimizer, quantity = quantity }, name, quantity)
    end
  end
  for name, optimizer in pairs(contents.optimizers) do
    optimizer:set_counters(counters[name])
  end
end

return scopes
