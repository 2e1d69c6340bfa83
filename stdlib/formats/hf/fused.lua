-- Experts as transformers' classes hold them: gate_up_proj [experts, 2 * hidden, width], with the gate's rows first,
-- and down_proj [experts, width, hidden]. Some models' files have these, and PEFT's adapters go by them.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local parts = require "moonshard.formats.parts"
local sorted = require "moonshard.sorted"

local fused = {}

-- In the order in which PEFT wraps them, each wrapper around the one before.
local PARAMETERS = { { name = "gate_up_proj", "gate", "up" }, { name = "down_proj", "down" } }

---@param parameter table one of PARAMETERS
---@param model table
---@return integer rows that each of its weights has in an expert
---@return integer columns
local function sizes(parameter, model)
  if parameter.name == "down_proj" then
    return model.width, model.expert_hidden
  end
  return model.expert_hidden, model.width
end

---Calls `put` with the published name of each expert's weights in a parameter, and the rows that come before each.
---@param layer string
---@param parameter table
---@param names ms.formats.HfExperts
---@param model table
---@param put fun(name: string, expert: integer, skip: integer, rows: integer)
local function each_weight(layer, parameter, names, model, put)
  local rows = sizes(parameter, model)
  for expert = 1, model.experts do
    for i, role in ipairs(parameter) do
      put(("%s.%s.experts.%d.%s"):format(layer, names.module, expert - 1, names[role]), expert, (i - 1) * rows, rows)
    end
  end
end

---Moves a tensor to a name, unless the file has that one too. Then both stay, and one is reported as left over.
---@param tensors ms.formats.Parts
---@param from string
---@param to string
local function rename(tensors, from, to)
  if not tensors[to] then
    tensors[to], tensors[from] = tensors[from], nil
  end
end

---Gives routers and fused weights their published names, with a tensor for each expert. Nothing is read.
---@param tensors ms.formats.Parts
---@param names ms.formats.HfExperts
---@param model table
function fused.split(tensors, names, model)
  for _, key in ipairs(sorted.keys(tensors)) do
    local part, layer, rest = tensors[key], key:match "^(.*)%.mlp%.(.*)$"
    if rest and rest:find "^gate%." then
      rename(tensors, key, ("%s.%s.%s"):format(layer, names.module, rest))
    end
    for _, parameter in ipairs(PARAMETERS) do
      if rest == "experts." .. parameter.name then
        local rows, columns = sizes(parameter, model)
        local wanted = check.shape_text { model.experts, #parameter * rows, columns }
        if check.shape_text(part.shape) ~= wanted then
          check.fail("%s is %s, but config.json implies %s", key, check.shape_text(part.shape), wanted)
        end
        tensors[key] = nil
        each_weight(layer, parameter, names, model, function(name, expert, skip)
          if tensors[name .. ".weight"] then
            check.fail("%s.weight is stored twice, alone and in %s; keep one of them", name, key)
          end
          tensors[name .. ".weight"] = parts.narrowed(parts.member(part, expert), 1, skip, rows)
        end)
      end
    end
  end
end

---@param shape integer[]
---@param dtype string
---@param make fun(): ms.Tensor
---@return ms.formats.Part part that is small, and made whole for any read
local function made(shape, dtype, make)
  local function read(axis, first, last)
    return ms.slice(ms.reshape(make(), shape), axis, first, last)
  end
  return { shape = shape, dtype = dtype, read = read }
end

---A's rows go expert by expert, but B's columns rank by rank.
---@param b ms.formats.Part [rows, rank * experts]
---@param experts integer
---@return ms.formats.Part pile [experts, rows, rank], which is read once and then kept
local function b_by_expert(b, experts)
  local rows, rank, kept = b.shape[1], b.shape[2] // experts, nil
  return made({ experts, rows, rank }, b.dtype, function()
    kept = kept or ms.transpose(ms.reshape(b.read(1, 1, rows), { rows * rank, experts }), 1, 2)
    return kept
  end)
end

---The file does not name the parameter that a pair of factors adapts, but their shapes do.
---@param a ms.formats.Part
---@param b? ms.formats.Part
---@param model table
---@return table? parameter
local function adapted_by(a, b, model)
  if not b or #a.shape ~= 2 or a.shape[1] == 0 then
    return nil
  end
  for _, parameter in ipairs(PARAMETERS) do
    local rows, columns = sizes(parameter, model)
    local fits = check.shape_text(b.shape) == check.shape_text { #parameter * rows, a.shape[1] }
    if fits and a.shape[2] == columns and a.shape[1] % model.experts == 0 then
      return parameter
    end
  end
end

---Turns the tensors of an adapter into those that it would have with a linear for each expert.
---@param tensors ms.formats.Parts
---@param names ms.formats.HfExperts
---@param model table
---@param problems string[]
---@return table<string, string> targets by key, the parameter that PEFT matches its patterns with
function fused.read_adapter(tensors, names, model, problems)
  local targets = {}
  fused.split(tensors, names, model)
  for _, key in ipairs(sorted.keys(tensors)) do
    local router = key:match("^.-(model%.layers%.%d+)%." .. names.module .. "%.gate%.lora_")
    local layer = key:gsub("%.base_layer%.", "."):match "^(.*)%.mlp%.experts%.lora_A%.weight$"
    targets[key] = router and router .. ".mlp.gate.weight"
    if layer then
      local b_key = key:gsub("lora_A", "lora_B")
      local a, b = tensors[key], tensors[b_key]
      local parameter = adapted_by(a, b, model)
      tensors[key], tensors[b_key] = nil, nil
      if parameter then
        local rank, pile = a.shape[1] // model.experts, b_by_expert(b, model.experts)
        local target = ("%s.mlp.experts.%s"):format(layer:match "model%.layers%.%d+$" or layer, parameter.name)
        each_weight(layer, parameter, names, model, function(name, expert, skip, rows)
          tensors[name .. ".lora_A.weight"] = parts.narrowed(a, 1, (expert - 1) * rank, rank)
          tensors[name .. ".lora_B.weight"] = parts.narrowed(parts.member(pile, expert), 1, skip, rows)
          targets[name .. ".lora_A.weight"] = target
        end)
      else
        local message = "%s is %s and its B is %s, which fit neither gate_up_proj nor down_proj of %d experts"
        local shapes = { check.shape_text(a.shape), b and check.shape_text(b.shape) or "missing" }
        problems[#problems + 1] = message:format(key, shapes[1], shapes[2], model.experts)
      end
    end
  end
  return targets
end

---One adapter for the weights of a parameter. Its A is all of theirs, and its B has each of theirs in its own rows and
---columns. A router is like one expert.
---@param source ms.Source
---@param weights string[] ours
---@param scale number that PEFT will apply
---@return { rank: integer, a: ms.formats.Part, b: ms.formats.Part }? nil if none of them has an adapter
local function joined(source, weights, scale)
  local shape, ranks, rank = source:describe(weights[1]).shape, {}, 0
  local experts, rows, columns = shape[3] and shape[1] or 1, shape[#shape - 1], shape[#shape]
  for i, weight in ipairs(weights) do
    local b = source:describe(weight .. ".lora_b")
    ranks[i] = b and b.shape[#b.shape] or 0
    rank = rank + ranks[i]
  end
  local function factor(i, suffix, ...)
    return ms.reshape(ms.cast(source:read(weights[i] .. suffix), "float32"), { experts, ... })
  end
  local function a()
    local pieces = {}
    for i in ipairs(weights) do
      pieces[#pieces + 1] = ranks[i] > 0 and factor(i, ".lora_a", ranks[i], columns) or nil
    end
    return ms.concat(pieces, 2)
  end
  local function b()
    local pieces = {}
    for i, weight in ipairs(weights) do
      local blocks = {}
      for j, own in ipairs(ranks) do
        if own > 0 and j == i then
          blocks[#blocks + 1] = factor(i, ".lora_b", rows, own) * (source:read(weight .. ".lora_scale"):item() / scale)
        elseif own > 0 then
          blocks[#blocks + 1] = ms.zeros { experts, rows, own }
        end
      end
      pieces[i] = ms.concat(blocks, 3)
    end
    return ms.transpose(ms.reshape(ms.concat(pieces, 2), { experts, #weights * rows * rank }), 1, 2)
  end
  if rank > 0 then
    local b_shape = { #weights * rows, rank * experts }
    return { rank = rank, a = made({ experts * rank, columns }, "float32", a), b = made(b_shape, "float32", b) }
  end
end

---@param list ms.formats.Part[] each [experts, rows, columns]
---@return ms.formats.Part parameter which is read expert by expert
local function whole(list)
  local pile = {}
  for expert = 1, list[1].shape[1] do
    local rows = {}
    for i, part in ipairs(list) do
      rows[i] = parts.member(part, expert)
    end
    pile[expert] = parts.stacked(rows)
  end
  return parts.piled(pile)
end

---Lists what an adapter has for a model's routers and experts. A module is saved whole if any of it was trained so.
---@param source ms.Source with adapters
---@param merged ms.formats.Parts its weights
---@param scale number that PEFT will apply
---@param add fun(name: string, part: ms.formats.Part)
---@param modules table<string, boolean> gets those that are saved whole
---@return { name: string, rank: integer }[] targets the parameters with adapters
function fused.list_adapter(source, merged, scale, add, modules)
  local targets = {}
  local function list(module, parameters)
    local adapters, is_whole = {}, false
    for _, parameter in ipairs(parameters) do
      for _, weight in ipairs(parameter) do
        is_whole = is_whole or source.lora.whole[weight]
      end
    end
    for _, parameter in ipairs(parameters) do
      local name, first = module .. "." .. parameter.name, merged[parameter[1]]
      local adapter = not is_whole and joined(source, parameter, scale)
      if is_whole then
        modules[module] = true
        add(name, first.shape[3] and whole { first, merged[parameter[2]] } or first)
      elseif adapter then
        adapters[#adapters + 1], targets[#targets + 1] = adapter, { name = name, rank = adapter.rank }
      end
    end
    for i, adapter in ipairs(adapters) do
      local wrapper = module .. (".base_layer"):rep(#adapters - i)
      add(wrapper .. ".lora_A.weight", adapter.a)
      add(wrapper .. ".lora_B.weight", adapter.b)
    end
  end
  for layer = 1, source.model.layers do
    local ours, theirs = ("block%d.mlp."):format(layer), ("model.layers.%d.mlp."):format(layer - 1)
    if merged[ours .. "router.weight"] then
      local parameters = {}
      for i, parameter in ipairs(PARAMETERS) do
        parameters[i] = { name = parameter.name }
        for j, role in ipairs(parameter) do
          parameters[i][j] = ("%sexperts.%s.weight"):format(ours, role)
        end
      end
      list(theirs .. "gate", { { name = "weight", ours .. "router.weight" } })
      list(theirs .. "experts", parameters)
    end
  end
  return targets
end

return fused
