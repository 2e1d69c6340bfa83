-- The heads that classify a text or its tokens, or find a span in it, and their losses. Each takes the place of a
-- model's other heads.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local nn = require "moonshard.nn"

local tasks = {}

---@class ms.models.TaskOptions
---@field task? "sequence"|"token"|"span" a decoder has only the first
---@field labels? string[] the classes' names, in the order of their logits
---@field problem_type? string for "sequence"; by default it follows from the count of labels and the type of the feed
---@field padding_id? integer RoBERTa counts positions from it, and a decoder's head reads the last token that is not it

tasks.SINGLE, tasks.MULTIPLE = "single_label_classification", "multi_label_classification"
tasks.PROBLEMS = { tasks.SINGLE, tasks.MULTIPLE, "regression" }

---The rules of those options.
---@param choices string[] the family's tasks
---@return table<string, ms.Rule>
function tasks.options(choices)
  return {
    task = { "string", choices = choices },
    labels = { "table" },
    problem_type = { "string", choices = tasks.PROBLEMS },
    padding_id = { "integer", min = 0 },
  }
end

---@param o ms.models.Config
function tasks.settle(o)
  local has_classes = o.task == "sequence" or o.task == "token"
  if has_classes and not o.labels then
    check.fail('%s: the task "%s" needs `labels`, the names of its classes', o.family, o.task)
  elseif not o.task and (o.labels or o.problem_type) then
    check.fail("%s: `labels` and `problem_type` need a `task`; add it", o.family)
  end
  -- A loaded model may have had another task.
  o.labels, o.problem_type = has_classes and o.labels or nil, o.task == "sequence" and o.problem_type or nil
  for i = 1, has_classes and math.max(#o.labels, 1) or 0 do
    check.argument(o.family, "each of labels", o.labels[i], "string")
  end
  if o.problem_type == tasks.SINGLE and #o.labels == 1 then
    check.fail("%s: single-label classification needs two labels or more, not only '%s'", o.family, o.labels[1])
  end
end

---A model's problem type, as transformers works it out.
---@param o ms.models.Config
---@param has_floats? boolean whether the feed `labels` has
---@return string
function tasks.problem(o, has_floats)
  return o.problem_type or #o.labels == 1 and "regression" or has_floats and tasks.MULTIPLE or tasks.SINGLE
end

---@param o ms.models.Config
---@param logits ms.Value [batch, classes]
---@param labels ms.Value
---@return ms.Value
local function sequence_loss(o, logits, labels)
  local problem = tasks.problem(o, check.FLOATS[labels.dtype])
  if problem == tasks.SINGLE then
    return ms.cross_entropy(logits, labels)
  end
  local targets = (labels.ndim == 1 and #o.labels == 1 and labels:reshape(logits.shape) or labels):cast "float32"
  local given, needed = check.shape_text(targets.shape), check.shape_text(logits.shape)
  if given ~= needed then
    check.fail("%s: batch.labels is %s, but %s needs a number for each logit, %s", o.family, given, problem, needed)
  elseif problem == "regression" then
    return ms.mse_loss(logits, targets)
  end
  local x = logits:cast "float32"
  return (ms.softplus(x) - x * targets):mean()
end

---Scores each row.
---@param o ms.models.Config
---@param batch table
---@param x ms.Value [batch, width]
---@param out table gets `logits`, [batch, classes]
---@param options ms.nn.LinearOptions
---@return ms.Value? loss
function tasks.sequence(o, batch, x, out, options)
  out.logits = nn.linear("classifier", x, #o.labels, options)
  return batch.labels and sequence_loss(o, out.logits, batch.labels)
end

---A decoder's head, on the last token of each row that is not padding.
---@param o ms.models.Config
---@param batch table
---@param x ms.Value [batch, length, width]
---@param options ms.nn.LinearOptions
---@return ms.Value? loss
---@return table outputs
function tasks.last_token(o, batch, x, options)
  local rows, length = x.shape[1], x.shape[2]
  local real, mask = batch.tokens:ne(o.padding_id or -1), rawget(batch, "mask")
  real = mask and real & mask:cast "bool" or real
  local places = ms.arange(length, { dtype = "int64" })
  local last = ms.where(real, places, 0):max(2, { keepdim = true })
  local chosen = ms.where(last:eq(places):reshape { rows, length, 1 }, x, 0):sum(2)
  local out = { hidden = x }
  return tasks.sequence(o, batch, chosen, out, options), out
end

---Scores each token as the start of a span, and as its end.
---@param batch table
---@param x ms.Value [batch, length, width]
---@param out table gets `logits`, `start_logits` and `end_logits`
---@param options ms.nn.LinearOptions
---@return ms.Value? loss
function tasks.span(batch, x, out, options)
  out.logits = nn.linear("span", x, 2, options)
  out.start_logits = out.logits:slice(3, 1, 1):reshape { x.shape[1], x.shape[2] }
  out.end_logits = out.logits:slice(3, 2, 2):reshape { x.shape[1], x.shape[2] }
  if batch.start_labels and batch.end_labels then
    local start = ms.cross_entropy(out.start_logits, batch.start_labels)
    return (start + ms.cross_entropy(out.end_logits, batch.end_labels)) / 2
  end
end

return tasks
