-- What help and the editor's definitions show of the library's tables. Annotations cannot say it: LuaLS's `private` and
-- `package` would also hide a field from the library's other files.

---@param text string
---@return table<string, boolean>
local function set(text)
  local names = {}
  for name in text:gmatch "%S+" do
    names[name] = true
  end
  return names
end

-- The fields that are for scripts. An object, which is a class with methods, shows no others, so a new field is
-- internal until it is listed here. A plain record, such as a table of options, shows all of them unless it is listed.
local FIELDS = {
  ["ms.Action"] = "kind rank stage microbatch start finish chunk",
  ["ms.Array"] = "shape dtype ndim",
  ["ms.Block"] = "program ops vars",
  ["ms.Chat"] = "messages",
  ["ms.DistributedFusedLamb"] = "learning_rate global_scale found_inf stop_update step",
  ["ms.Feed"] = "",
  ["ms.Group"] = "name ring_id rank size ranks source",
  ["ms.Mesh"] = "world tp cp dp ep pp model seed pretended",
  ["ms.Op"] = "type inputs outputs attrs role scope origin",
  ["ms.OpenOptions"] = "name adapter ema",
  ["ms.Optimizer"] = "method",
  ["ms.ScopeVariable"] = "name",
  ["ms.Source"] = "kind path model names files",
  ["ms.Tensor"] = "[integer]",
  ["ms.Timer"] = "name count",
  ["ms.Tokenizer"] = "size eod end_tokens end_of_turn bad_eod bos before hash files",
  ["ms.Trainer"] = "steps updates samples last_batch losses scope optimizer",
  ["ms.Variable"] = "name block persistable trainable stop_gradient",
  ["ms.data.Corpus"] = "name size read stored row documents document",
  ["ms.data.Samples"] = "count length",
  ["ms.tensorboard.Writer"] = "path",
}

-- Functions that only the library's other files call.
local INTERNAL = set [[
  ms.lora.adapt ms.lora.options ms.formats.Source:add ms.data.Samples:row_of?
  ms.DistributedFusedLamb:settings ms.Optimizer:settings ms.OptimizerState:hyper ms.OptimizerState:blames_scale
  ms.OptimizerState:retry ms.OptimizerState:after ms.OptimizerState:set ms.OptimizerState:counters
  ms.OptimizerState:restore ms.OptimizerState:has ms.OptimizerState:close
]]

local public = { FIELDS = FIELDS, INTERNAL = INTERNAL }

---@param class string
---@param field string with any "?"
---@param is_object boolean
---@return boolean
function public.has_field(class, field, is_object)
  if FIELDS[class] then
    return set(FIELDS[class])[field:gsub("%?$", "")] == true
  end
  return not is_object
end

return public
