-- Scopes hold the values that outlast a run, by name.
local check = require "moonshard.check"
local core = require "moonshard.core"

local scopes = {}

---@class ms.Scope
---@field names fun(self: ms.Scope): string[] its own, in order of creation
---@field close fun(self: ms.Scope) gives up this holder's share of the values
local Scope = core.Scope.__index

---@class ms.ScopeVariable
---@field name string
---@field scope ms.Scope
local Entry = { __name = "ms.ScopeVariable" }
Entry.__index = Entry

---A host copy of its present value. Every tp rank must ask for one that is split.
---@return ms.Tensor
function Entry:get_tensor()
  return core.scope_read(self.scope, self.name)
end

---Copies a tensor in. A variable that has a value keeps its shape and dtype.
---@param tensor ms.Tensor
function Entry:set_tensor(tensor)
  core.scope_write(self.scope, self.name, check.argument("set_tensor", "the value", tensor, "tensor"))
end

---Searches this scope, then its ancestors.
---@param name string
---@return ms.ScopeVariable?
function Scope:find_var(name)
  return core.scope_entry(self, name) and setmetatable({ scope = self, name = name }, Entry)
end

---This scope's own variable, made if need be.
---@param name string
---@return ms.ScopeVariable
function Scope:var(name)
  core.scope_declare(self, name)
  return setmetatable({ scope = self, name = name }, Entry)
end

---Makes a scope, which holds values by name from one run to the next.
---@param parent? ms.Scope
---@return ms.Scope
function scopes.new(parent)
  return core.new_scope(parent)
end

---A child, which sees this scope's variables.
---@return ms.Scope
function Scope:new_scope()
  return core.new_scope(self)
end

local global = core.new_scope()

---The scope that an Executor uses unless it is given another.
---@return ms.Scope
function scopes.global_scope()
  return global
end

check.entries(Scope)
check.entries(Entry)

return scopes
