-- Einstein's notation, as transposes, sums and matrix products. Each axis has a one-character label: a letter, or a
-- digit for one that "..." stands for, counted from the end.
local axes = require "moonshard.check_axes"
local check = require "moonshard.check"
local creation = require "moonshard.creation"
local functions = require "moonshard.functions"
local sorted = require "moonshard.sorted"

local DOTS = "87654321"

---@alias ms.einsum.Term { value: ms.Value, labels: string }

---The labels that `others` has too.
local function among(labels, others)
  return (labels:gsub(".", function(label)
    return others:find(label, 1, true) and label or ""
  end))
end

---The labels that `others` lacks.
local function without(labels, others)
  return (labels:gsub(".", function(label)
    return others:find(label, 1, true) and "" or label
  end))
end

---@param text string such as "b...ij"
---@param ndim integer
---@return string labels with `ndim` of them, if it has dots and they can make that up
local function spell_out(text, ndim)
  local head, tail = text:match "^(%a*)%.%.%.(%a*)$"
  if head then
    return head .. DOTS:sub(#DOTS + 1 - math.max(ndim - #head - #tail, 0)) .. tail
  elseif text:find "%A" then
    check.fail("einsum: '%s' must be a letter for each axis, with at most one '...'", text)
  end
  return text
end

---@param equation string
---@param values ms.Value[]
---@return ms.einsum.Term[] terms
---@return string result its labels
local function parse(equation, values)
  equation = equation:gsub("%s", "")
  local inputs, output = equation:match "^(.-)%->(.*)$"
  local terms, all = {}, ""
  for text in ((inputs or equation) .. ","):gmatch "(.-)," do
    terms[#terms + 1] = { labels = text }
  end
  if #terms ~= #values then
    check.fail("einsum: '%s' describes %d operands, but there are %d", equation, #terms, #values)
  end
  for i, term in ipairs(terms) do
    local text, ndim = term.labels, axes.rank("einsum", values[i])
    term.value, term.labels = values[i], spell_out(text, ndim)
    if #term.labels ~= ndim then
      check.fail("einsum: '%s' does not fit operand %d, of shape %s", text, i, check.shape_text(values[i].shape))
    end
    all = all .. term.labels
  end
  local dots = among(DOTS, all)
  if not output then
    local once = {}
    for letter in all:gmatch "%a" do
      once[letter] = #among(all, letter) == 1 or nil
    end
    return terms, dots .. table.concat(sorted.keys(once))
  end
  local result = spell_out(output, #dots + #output - #"...")
  for label in result:gmatch "." do
    if #among(result, label) > 1 or not all:find(label) then
      local message = "einsum: the output label '%s' must appear in an operand of '%s', and only once in the output"
      check.fail(message, label, equation)
    end
  end
  return terms, result
end

---@param terms ms.einsum.Term[]
---@return table<string, integer> sizes by label; a size of 1 stretches
local function sizes_of(terms)
  local sizes = {}
  for i, term in ipairs(terms) do
    local shape = term.value.shape
    for axis, size in ipairs(shape) do
      local label = term.labels:sub(axis, axis)
      local known = sizes[label] or 1
      if size ~= shape[term.labels:find(label)] or size ~= known and size ~= 1 and known ~= 1 then
        local message = "einsum: '%s' has size %d in operand %d, of shape %s, but size %d before"
        check.fail(message, label:find "%d" and "..." or label, size, i, check.shape_text(shape), known)
      end
      sizes[label] = known == 1 and size or known
    end
  end
  return sizes
end

---Keeps only the diagonal of the axes that share a label, and drops the axes that stretch.
---@param term ms.einsum.Term
---@param sizes table<string, integer>
local function simplify(term, sizes)
  for axis = #term.labels, 1, -1 do
    local label, x = term.labels:sub(axis, axis), term.value
    local first, shape = term.labels:find(label), x.shape
    if first < axis then
      local function counting(along)
        local column = { shape[axis] }
        for i = 2, #shape + 1 - along do
          column[i] = 1
        end
        return creation.arange(axes.known_size("einsum", x, axis)):reshape(column)
      end
      term.value = functions.where(counting(first):eq(counting(axis)), x, 0):sum(axis)
    elseif shape[axis] ~= sizes[label] then
      table.remove(shape, axis)
      term.value = x:reshape(shape)
    end
    if term.value ~= x then
      term.labels = term.labels:sub(1, axis - 1) .. term.labels:sub(axis + 1)
    end
  end
end

---Sums over the axes that are not `needed`.
---@param term ms.einsum.Term
---@param needed string
---@return ms.einsum.Term
local function summed(term, needed)
  local along = {}
  for label in without(term.labels, needed):gmatch "." do
    along[#along + 1] = term.labels:find(label)
  end
  return #along == 0 and term or { value = term.value:sum(along), labels = among(term.labels, needed) }
end

---@param labels string
---@param ... string
---@return string[] groups each of `labels` alone, and then the others
local function each_then(labels, ...)
  local groups = {}
  for label in labels:gmatch "." do
    groups[#groups + 1] = label
  end
  return table.move({ ... }, 1, select("#", ...), #groups + 1, groups)
end

---The term's value with one axis for each group of labels. Labels that it lacks count as a size of 1.
---@param term ms.einsum.Term
---@param groups string[]
---@return ms.Value
local function arranged(term, groups)
  local x, order, shape, moves = term.value, {}, {}, false
  for i, group in ipairs(groups) do
    shape[i] = 1
    for label in among(group, term.labels):gmatch "." do
      local axis = term.labels:find(label)
      order[#order + 1], moves = axis, moves or axis ~= #order + 1
      shape[i] = math.max(shape[i] * x.shape[axis], -1) -- a size that is not known stays so
    end
  end
  x = moves and x:permute(order) or x
  return check.shape_text(x.shape) == check.shape_text(shape) and x or x:reshape(shape)
end

---@param x ms.einsum.Term
---@param y ms.einsum.Term
---@param needed string the labels that later terms or the result have
---@param sizes table<string, integer>
---@return ms.einsum.Term
local function contract(x, y, needed, sizes)
  x, y = summed(x, needed .. y.labels), summed(y, needed .. x.labels)
  local shared, rows, columns = among(x.labels, y.labels), without(x.labels, y.labels), without(y.labels, x.labels)
  local batch, inner = among(shared, needed), without(shared, needed)
  if inner == "" or not (check.FLOATS[x.value.dtype] and check.FLOATS[y.value.dtype]) then
    local all = x.labels .. columns
    return summed({ value = arranged(x, each_then(all)) * arranged(y, each_then(all)), labels = all }, needed)
  end
  -- Against one matrix, the rows keep their own axes, and so any split of them.
  local left = batch == "" and each_then(rows, inner) or each_then(batch, rows, inner)
  local transpose_y = y.labels == batch .. columns .. inner
  local right = transpose_y and each_then(batch, columns, inner) or each_then(batch, inner, columns)
  local product = functions.matmul(arranged(x, left), arranged(y, right), { transpose_y = transpose_y })
  local labels, shape = batch .. rows .. columns, {}
  for label in labels:gmatch "." do
    shape[#shape + 1] = sizes[label]
  end
  return { value = product:reshape(shape), labels = labels }
end

local einsum = {}

---Sums of products, as in einsum("bij,bjk->bik", x, y). "..." stands for axes that broadcast, and without "->" the
---result has the letters that occur once, in order. Operands are multiplied from left to right.
---@param equation string
---@param ... ms.Value
---@return ms.Value
function einsum.einsum(equation, ...)
  check.argument("einsum", "the equation", equation, "string")
  local terms, result = parse(equation, { ... })
  local sizes = sizes_of(terms)
  for _, term in ipairs(terms) do
    simplify(term, sizes)
  end
  local product = terms[1]
  for i = 2, #terms do
    local needed = result
    for later = i + 1, #terms do
      needed = needed .. terms[later].labels
    end
    product = contract(product, terms[i], needed, sizes)
  end
  return arranged(summed(product, result), each_then(result))
end

return einsum
