-- Writes a model's adapters as PEFT's. The family's table of names says which of its layers each belongs to.
local ms = require "moonshard.base"
local cache = require "moonshard.hub.cache"
local check = require "moonshard.check"
local core = require "moonshard.core"
local fused = require "moonshard.formats.hf.fused"
local json = require "moonshard.json"
local lora = require "moonshard.lora"
local mapping = require "moonshard.formats.mapping"
local parts = require "moonshard.formats.parts"
local sorted = require "moonshard.sorted"
local tensors = require "moonshard.formats.hf.tensors"

local peft = { CONFIG = "adapter_config.json", WEIGHTS = "adapter_model.safetensors", PREFIX = "base_model.model." }

peft.TASKS = { sequence = "SEQ_CLS", token = "TOKEN_CLS", span = "QUESTION_ANS" }

peft.HEAD = "moonshard_head" -- in the metadata, since PEFT's files have no place for the classes' names

local TABLES = { ["tokens.weight"] = true, ["types.weight"] = true }

---@class ms.formats.PeftLayer a module of the class
---@field name string
---@field stored ms.formats.Stored[] its tensors
---@field weight? ms.formats.Stored the one with an adapter
---@field whole? boolean|string it is saved whole; a string names a module around it that is
---@field fused? boolean the class has no such module, so it gets nothing here

---PEFT saves a task's head whether it is asked to or not, and finds it by its name.
---@param name string
---@return string? module
local function head_of(name)
  local top = name:match "^[^.]*"
  return (top:find "classifier$" or top == "score" or top == "qa_outputs") and top or nil
end

---@param stored ms.formats.Stored
---@param family ms.formats.HfFamily
---@return string[] names of the parameters of ours whose rows it may have
local function makers(stored, family)
  local names = {}
  for i, ours in ipairs(stored.ours) do
    names[i] = ours.name
  end
  for _, part in ipairs(family.mixed or {}) do
    local first, last = names[1]:find(part, 1, true)
    for i, other in ipairs(first and family.mixed or {}) do
      names[i] = stored.ours[1].name:sub(1, first - 1) .. other .. stored.ours[1].name:sub(last + 1)
    end
    if first then
      break
    end
  end
  return names
end

---@param source ms.Source
---@param family ms.formats.HfFamily
---@return table<integer|string, ms.formats.PeftLayer> layers in order, and by name
local function layers_of(source, family)
  local layers, model = {}, source.model --[[@as ms.models.Config]]
  for _, stored in ipairs(mapping.expand(family.names(model), model)) do
    local name = stored.name:gsub("%.[^.]*$", "")
    local layer = layers[name] or { name = name, stored = {}, whole = head_of(name), fused = stored.row.fused }
    layers[#layers + 1], layers[name] = not layers[name] and layer or nil, layer
    table.insert(layer.stored, stored)
    for _, ours in ipairs(makers(stored, family)) do
      if layer.fused then
        break
      end
      layer.whole = layer.whole or source.lora.whole[ours]
      layer.weight = source:describe(ours .. ".lora_a") and stored or layer.weight
    end
  end
  return layers
end

---A tied head is a module of its own there, so it gets what its table has.
---@param layers table<integer|string, ms.formats.PeftLayer>
---@param family ms.formats.HfFamily
---@param model ms.models.Config
local function add_tied_head(layers, family, model)
  local tokens = layers[family.tied[1]:gsub("%.weight$", "")]
  if not (tokens.weight or tokens.whole) then
    return
  elseif family.copies and family.copies[family.tied[1]] then
    check.fail "export: PEFT cannot change the embeddings that an encoder and a decoder share; export the whole model"
  elseif model.tied and not model.task and model.masked_lm ~= false then
    local stored = setmetatable({ name = family.tied[2], is_head = true }, { __index = tokens.stored[1] })
    local name = family.tied[2]:gsub("%.weight$", "")
    layers[#layers + 1] = { name = name, stored = { stored }, weight = tokens.weight and stored, whole = tokens.whole }
  end
end

---@param part ms.formats.Part|{ shape: integer[] } [rows, columns]; without columns, it is never read
---@param before integer columns of zeros
---@param columns integer in all
---@param scale number
---@return ms.formats.Part
local function padded(part, before, columns, scale)
  local function read(axis, first, last)
    if axis == 2 then
      return ms.slice(read(1, 1, part.shape[1]), 2, first, last)
    end
    local function zeros(count)
      return count > 0 and ms.zeros { last - first + 1, count } or nil
    end
    local pieces = { zeros(before) }
    pieces[#pieces + 1] = part.read and ms.cast(part.read(1, first, last), "float32") * scale
    pieces[#pieces + 1] = zeros(columns - before - part.shape[2])
    return #pieces == 1 and pieces[1] or ms.concat(pieces, 2)
  end
  return { shape = { part.shape[1], columns }, dtype = "float32", read = read }
end

---The factors of a stored weight. One that joins several of ours has one adapter, so its A is all of theirs, and its B
---has each of theirs in its own rows and columns.
---@param source ms.Source
---@param weights string[] ours
---@param scale number that PEFT will apply
---@param ours ms.formats.Parts gets the B of each of our weights, under that weight's name
---@return ms.formats.Part a
local function factors(source, weights, scale, ours)
  local list, before = {}, 0
  for _, weight in ipairs(weights) do
    local a = parts.of(source, weight .. ".lora_a")
    list[#list + 1] = a and parts.cast(a, "float32", weight)
  end
  local a = parts.stacked(list)
  for _, weight in ipairs(weights) do
    local b = parts.of(source, weight .. ".lora_b")
    local own = b and source:read(weight .. ".lora_scale"):item() or scale
    ours[weight] = padded(b or { shape = { ours[weight].shape[1], 0 } }, before, a.shape[1], own / scale)
    before = before + (b and b.shape[2] or 0)
  end
  return a
end

---The last parts of the layers' names where those pick the right ones, as people write them; else whole names.
---@param layers ms.formats.PeftLayer[]
---@param named fun(name: string): string
---@return string[]
local function target_modules(layers, named)
  local unadapted, targets = {}, {}
  for _, layer in ipairs(layers) do
    local ending = layer.name:match "[^.]*$"
    unadapted[ending] = unadapted[ending] or layer.whole or not layer.weight or tonumber(ending)
  end
  for _, layer in ipairs(layers) do
    local name = named(layer.name)
    local ending = name:match "[^.]*$"
    local is_nested = #name > #layer.name -- so the class has layers that we lack
    if layer.weight and not layer.whole then
      targets[(unadapted[ending] or is_nested) and name or ending] = true
    end
  end
  return json.array(sorted.keys(targets))
end

---An adapter names the modules of the class that its base's folder has. That may be one without a head, or one in which
---the text model lies beside an image encoder.
---@param source ms.Source
---@param family ms.formats.HfFamily
---@return fun(name: string): string
local function naming(source, family)
  local path, prefix = source.files["config.json"], family.prefix
  local settings = path and core.stat(path) and json.read(path)
  if family.architecture(source.model) == family.bare then
    prefix = ""
  elseif type(settings) == "table" and settings.vision_config then
    prefix = prefix .. "language_model."
  end
  return function(name)
    local rest, head = mapping.without(family.prefix, name), family.tied[2]:match "^[^.]*"
    if family.head_module and name:match "^[^.]*" == head then
      return family.head_module .. name:sub(#head + 1)
    end
    return rest ~= name and prefix .. rest or name
  end
end

---@param model ms.models.Config
---@return string?
local function task_type(model)
  if model.task or model.family == "bert" then
    return peft.TASKS[model.task]
  end
  return model.family == "t5" and "SEQ_2_SEQ_LM" or "CAUSAL_LM"
end

---@param source ms.Source with adapters
---@return integer rank
---@return number scale
local function first_adapter(source)
  for _, name in ipairs(source.names) do
    if name:find "%.lora_a$" then
      local shape = source:describe(name).shape
      return shape[#shape - 1], source:read(lora.weight_of(name) .. ".lora_scale"):item()
    end
  end
  return check.fail "export: this model has no adapters; train it with LoRA (--lora-rank), or export it whole"
end

---@param value number
---@return number value an integer if it is one but for rounding, since some readers take no other alpha
local function tidy(value)
  local nearest = math.floor(value + 0.5)
  return math.abs(value - nearest) <= 1e-6 * value and nearest or value
end

---@param source ms.Source with adapters, read from their masters
---@param family ms.formats.HfFamily
---@param dtype string
---@return (ms.formats.Part|{ name: string })[] tensors
---@return table settings of adapter_config.json
function peft.list(source, family, dtype)
  local model, rank, scale = source.model --[[@as ms.models.Config]], first_adapter(source)
  if source.lora.base_adapter then
    local message = "export: these adapters were trained on top of '%s', so alone they would not fit its model; export "
      .. "the whole model"
    check.fail(message, source.lora.base_adapter)
  end
  local layers, merged = layers_of(source, family), lora.merged(source)
  add_tied_head(layers, family, model)
  local named = naming(source, family)
  local ours, a_of, list, ranks, alphas, modules, transposed = tensors.ours(merged), {}, {}, {}, {}, {}, false
  local function add(name, part)
    part = parts.cast(parts.finite(part, ("export: '%s' holds NaN or infinity"):format(name)), dtype, name)
    list[#list + 1] = { name = peft.PREFIX .. named(name), shape = part.shape, dtype = dtype, read = part.read }
  end
  for _, layer in ipairs(layers) do
    if layer.weight and not layer.whole then
      a_of[layer] = factors(source, makers(layer.weight, family), scale, ours)
    end
  end
  if family.encode then -- it moves rows, so it serves a B as it does its weight
    family.encode(ours, model)
  end
  for _, layer in ipairs(layers) do
    local a, weight = a_of[layer], layer.weight --[[@as table]]
    for _, stored in ipairs(layer.whole and layer.stored or {}) do
      add(stored.name, tensors.stored(stored, model, ours))
      modules[layer.whole == true and named(layer.name) or layer.whole] = true
    end
    if a and #weight.shape ~= 2 then
      check.fail("export: adapters for the convolution %s are not implemented; export the whole model", layer.name)
    elseif a and TABLES[weight.ours[1].name] and not weight.is_head then
      add(layer.name .. ".lora_embedding_A", parts.transposed(tensors.rows(weight, model, ours)))
      add(layer.name .. ".lora_embedding_B", parts.transposed(a))
    elseif a then
      add(layer.name .. ".lora_A.weight", a)
      add(layer.name .. ".lora_B.weight", tensors.rows(weight, model, ours))
      transposed = transposed or weight.row.transposed or false
    end
    if a and a.shape[1] ~= rank then
      ranks[named(layer.name)], alphas[named(layer.name)] = a.shape[1], tidy(scale * a.shape[1])
    end
  end
  local parameters = {}
  for _, target in ipairs(family.experts and fused.list_adapter(source, ours, scale, add, modules) or {}) do
    parameters[#parameters + 1] = target.name
    if target.rank ~= rank then
      ranks[target.name], alphas[target.name] = target.rank, tidy(scale * target.rank)
    end
  end
  local published, commit = cache.name_of(source.lora.base or "")
  return list, {
    peft_type = "LORA",
    task_type = task_type(model) or json.null,
    base_model_name_or_path = published or source.lora.base or json.null,
    revision = commit,
    inference_mode = true,
    r = rank,
    lora_alpha = tidy(scale * rank),
    lora_dropout = (not parameters[1] and source.lora.dropout or 0) + 0.0, -- PEFT refuses to load both
    rank_pattern = ranks,
    alpha_pattern = alphas,
    bias = "none",
    fan_in_fan_out = transposed,
    target_modules = target_modules(layers, named),
    target_parameters = parameters[1] and parameters,
    modules_to_save = next(modules) and sorted.keys(modules) or json.null,
  }
end

---@param model ms.models.Config
---@return table<string, string> metadata of the file of weights
function peft.metadata(model)
  local head = { labels = model.labels, problem_type = model.problem_type, padding_id = model.padding_id }
  return { [peft.HEAD] = model.labels and json.encode(head) }
end

return peft
