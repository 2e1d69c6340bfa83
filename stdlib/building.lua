-- What is being built right now: the program that ops go to, the name scope, and the counters of unique names.
local check = require "moonshard.check"
local core = require "moonshard.core"

local building = {}

---A guard's settings, which the guards inside it inherit.
---@class ms.Frame
---@field program? ms.Program|false where ops are appended; without one they run at once
---@field startup? ms.Program|false
---@field model? ms.Graph|false the Trainer's graph, while its model function runs
---@field scope? string|false
---@field reuse? boolean
---@field in_layer? boolean
---@field names { prefix: string, counts: table<string, integer> }
---@field filling? string the parameter whose initializer is running
---@field adapters? ms.Adapters|false those of LoRA, which linears and embeddings apply
---@field loaded? ms.Loaded|false the model from ms.models.load that is being called
---@field evaluating? boolean that model has no dropout, even in training
---@field frozen? boolean this call of that model trains nothing
---@field what? string the call that opened it
---@field origin? string and its line
---@field outer? ms.Frame

---@type ms.Frame
building.frame = { names = { prefix = "", counts = {} } }

---Ends its settings when it goes out of scope, or on `:close()`.
---@class ms.Guard
---@field package frame ms.Frame
local Guard = { __name = "ms.Guard" }
Guard.__index = Guard

---Leaves what it guards. A <close> variable does the same.
---@param failure? any the error on its way out, which a forgotten guard must not hide
function Guard:close(failure)
  local innermost, frame = building.frame, building.frame
  while frame and frame ~= self.frame do
    frame = frame.outer
  end
  if not frame then
    return
  end
  building.frame = frame.outer
  if innermost ~= frame and failure == nil then
    local line = innermost.origin ~= "" and innermost.origin .. ": " or ""
    check.fail("%s%s was never closed; write `local _ <close> = %s(...)`", line, innermost.what, innermost.what)
  end
end
Guard.__close = Guard.close

---@param what string
---@param settings table the fields of a frame that change
---@return ms.Guard
function building.enter(what, settings)
  local outer = building.frame
  for key, value in pairs(outer) do
    if settings[key] == nil then
      settings[key] = value
    end
  end
  settings.what, settings.origin, settings.outer = what, core.origin(), outer
  building.frame = settings
  return setmetatable({ frame = settings }, Guard)
end

---A name with the present scopes before it; without a name, the scopes alone.
---@param name? string
---@return string
function building.scoped_name(name)
  local scope = building.frame.scope
  if name == nil then
    return scope or ""
  end
  check.argument("scoped_name", "the name", name, "string")
  return scope and scope .. "." .. name or name
end

---@param what string
---@param name any
function building.check_name(what, name)
  if check.argument(what, "the name", name, "string") == "" or name:find "[%c@]" then
    local message = "%s: the name '%s' must not be empty, or contain '@' or a control character"
    check.fail(message, what, (name:gsub("%c", "?")))
  end
end

local SCOPE = { reuse = { "boolean" } }

---Prefixes the names of the parameters made inside it. With `reuse`, a name that exists gives that parameter.
---@param name string
---@param options? { reuse: boolean? }
---@return ms.Guard
function building.name_scope(name, options)
  building.check_name("ms.name_scope", name)
  local reuse = check.options("ms.name_scope", options, SCOPE).reuse
  return building.enter("ms.name_scope", { scope = building.scoped_name(name), reuse = reuse })
end

local LAYER = { reuse = SCOPE.reuse, stage = { "integer", min = 0 } }

---A name scope, and a place where a pipeline may cut the model. The first layer to ask for a `stage` begins it.
---@param name string
---@param given? { reuse: boolean?, stage: integer? }
---@return ms.Guard
function building.layer(name, given)
  building.check_name("ms.layer", name)
  local options = check.options("ms.layer", given, LAYER)
  local scope, program = building.scoped_name(name), building.frame.program
  if program then
    table.insert(program.marks, { name = scope, stage = options.stage })
  end
  return building.enter("ms.layer", { scope = scope, reuse = options.reuse, in_layer = true })
end

---Inside it, ops on tensors run at once, even in a model or a program_guard.
---@return ms.Guard
function building.eager()
  return building.enter("ms.eager", { program = false, startup = false })
end

---False in a model that is built for `evaluate` or `predict`, and in a loaded model without dropout.
---@return boolean
function building.is_training()
  local model = building.frame.model
  return not model or model.training and not building.frame.evaluating
end

---Whether the model is being built for a `predict` with a key-value cache.
---@return boolean
function building.is_caching()
  local model = building.frame.model
  return model and model.capacity ~= nil or false
end

---The Trainer's dtype inside a model; float32 elsewhere.
---@return string
function building.compute_dtype()
  local model = building.frame.model
  return model and model.dtype or "float32"
end

---Whether the Trainer that is calling its model keeps activations between layers split by sequence.
---@return boolean
function building.is_sequence_parallel()
  local model = building.frame.model
  return model and model.sequence_parallel or false
end

---Names that do not repeat, for hand-built programs.
building.unique_name = {}

---"<key>_0", "<key>_1", and so on.
---@param key string
---@return string
function building.unique_name.generate(key)
  check.argument("unique_name.generate", "the key", key, "string")
  local names = building.frame.names
  local count = names.counts[key] or 0
  names.counts[key] = count + 1
  return ("%s%s_%d"):format(names.prefix, key, count)
end

---Starts fresh counters.
---@param prefix? string
---@return ms.Guard
function building.unique_name.guard(prefix)
  prefix = check.argument("unique_name.guard", "the prefix", prefix or "", "string")
  return building.enter("ms.unique_name.guard", { names = { prefix = prefix, counts = {} } })
end

return building
