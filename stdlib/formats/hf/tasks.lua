-- A task's head in config.json: the class that names it, the labels, and the problem type.
local check = require "moonshard.check"
local json = require "moonshard.json"
local problems = require("moonshard.models.tasks").PROBLEMS
local tables = require "moonshard.tables"

local tasks = {}

---The end of the name of each task's class.
tasks.CLASSES =
  { sequence = "ForSequenceClassification", token = "ForTokenClassification", span = "ForQuestionAnswering" }

local MOST_LABELS = 1 << 20

---@param take ms.formats.Take
---@param where string
---@return string[]
local function read_labels(take, where)
  local names, labels = take("id2label", { "table" }), {}
  local count = take("num_labels", { "integer", 2, min = 1, max = MOST_LABELS })
  if not names then
    for i = 1, count do
      labels[i] = "LABEL_" .. i - 1
    end
    return labels
  end
  for _ in pairs(names) do
    local name = take("id2label." .. #labels, { "string|integer" })
      or check.fail("%s: id2label has no name for the class %d; number the classes from 0", where, #labels)
    labels[#labels + 1] = tostring(name)
  end
  return labels
end

---Sets `task`, `labels` and `problem_type`, if the class is that of one of these tasks.
---@param take ms.formats.Take
---@param options table
---@param where string
---@param choices string[]
---@param endings? table<string, string> in place of `tasks.CLASSES`
function tasks.read(take, options, where, choices, endings)
  local classes = take("architectures", { "table|string" })
  for i in ipairs(type(classes) == "table" and classes or {}) do
    local class = take("architectures." .. i, { "string" }) or ""
    for _, task in ipairs(choices) do
      options.task = options.task or class:find((endings or tasks.CLASSES)[task] .. "$") and task
    end
  end
  if options.task and options.task ~= "span" then
    options.labels = read_labels(take, where)
  end
  if options.task == "sequence" then
    options.problem_type = take("problem_type", { "string", choices = problems })
  end
end

---A model that was saved without its head may still name the class that had one.
---@param options table
---@param has_head any whether its tensors are there
function tasks.survey(options, has_head)
  if not has_head then
    options.task, options.labels, options.problem_type = nil, nil, nil
  end
end

---@param model ms.models.Config
---@param written table config.json, with what has been kept of an earlier one
function tasks.write(model, written)
  if not model.task then
    return
  end
  local names, ids = model.labels and {}, model.labels and {}
  for i, name in ipairs(model.labels or {}) do
    names[tostring(i - 1)], ids[name] = name, i - 1
  end
  if written.id2label and json.encode(written.id2label) ~= json.encode(names or {}) then
    written.finetuning_task = nil
  end
  written.id2label, written.label2id, written.problem_type = names, ids, model.problem_type
  written.num_labels, written._num_labels = nil, nil
end

---A decoder's family that also has a class with `score` in place of its head.
---@param family ms.formats.HfFamily
---@return ms.formats.HfFamily
function tasks.with_score(family)
  local scored = {}
  function scored.architecture(model)
    local class = family.architecture(model)
    if not model.task then
      return class
    end
    local stem = class:gsub("ForCausalLM$", ""):gsub("LMHeadModel$", ""):gsub("^Gemma3$", "Gemma3Text")
    return stem .. tasks.CLASSES.sequence
  end
  function scored.names(model)
    return tables.joined(family.names(model), { { "score", "classifier" } })
  end
  function scored.read(take, options, where)
    family.read(take, options, where)
    tasks.read(take, options, where, { "sequence" })
    local padding = options.task and take("pad_token_id", { "integer" })
    options.padding_id = padding and padding >= 0 and padding or nil
  end
  function scored.survey(tensors, options)
    if family.survey then
      family.survey(tensors, options)
    end
    tasks.survey(options, tensors["score.weight"])
  end
  function scored.write(model, written)
    family.write(model, written)
    tasks.write(model, written)
    written.pad_token_id = model.padding_id or written.pad_token_id
  end
  return setmetatable(scored, { __index = family })
end

return tasks
