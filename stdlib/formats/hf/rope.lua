-- Rotary positions in config.json. Version 5 of transformers has `rope_parameters`, with the base inside; earlier ones
-- have `rope_scaling` beside it.
local check = require "moonshard.check"
local rules = require "moonshard.formats.rules"
local sorted = require "moonshard.sorted"

local rope = { ORIGINAL = "original_max_position_embeddings" }

local NUMBER, NUMBERS = rules.positive(), rules.list(rules.positive())

-- Each kind of scaling, with the settings that have the same names there and here.
local SCALINGS = {
  default = {},
  linear = { factor = NUMBER },
  llama3 = { factor = NUMBER, low_freq_factor = NUMBER, high_freq_factor = NUMBER },
  yarn = {
    factor = NUMBER,
    attention_factor = NUMBER,
    beta_fast = NUMBER,
    beta_slow = NUMBER,
    truncate = { "boolean" },
  },
  longrope = { factor = NUMBER, attention_factor = NUMBER, short_factor = NUMBERS, long_factor = NUMBERS },
}

---What differs between the families.
---@class ms.formats.Rope
---@field theta? number where no key gives one; 10000 by default
---@field theta_key? string if it is not rope_theta
---@field share? number of a head that turns, where no key gives one; only for a family that reads it
---@field share_key? string if it is not partial_rotary_factor
---@field original? integer a default of the outer original_max_position_embeddings, which beats the inner one
---@field kinds? table<string, string> those that its class takes for others

---@param take ms.formats.Take
---@param group string the start of its keys
---@param options table of the model
---@param where string
---@param own ms.formats.Rope
---@return table? scaling
function rope.read_scaling(take, group, options, where, own)
  local kind = take(group .. "rope_type", { "string", take(group .. "type", { "string", "default" }) })
  kind = own.kinds and own.kinds[kind] or kind
  if not SCALINGS[kind] then
    local known = table.concat(sorted.keys(SCALINGS), ", ")
    check.fail('%s: %srope_type = "%s" is not implemented; the supported types are %s', where, group, kind, known)
  end
  local s = { type = kind }
  for key, rule in sorted.pairs(SCALINGS[kind]) do
    s[key] = take(group .. key, rule)
  end
  if kind == "default" or kind == "linear" then
    return kind == "linear" and s or nil
  end
  local inner = take(group .. rope.ORIGINAL, rules.size(options.context))
  s.original_context = take(rope.ORIGINAL, rules.size(own.original or inner))
  if kind ~= "llama3" then
    s.factor = s.factor or options.context / s.original_context
  end
  if kind == "yarn" then
    local above, below = take(group .. "mscale", rules.amount(0)), take(group .. "mscale_all_dim", rules.amount(0))
    local step = 0.1 * math.log(math.max(s.factor, 1))
    s.attention_factor = s.attention_factor or above * below > 0 and (1 + above * step) / (1 + below * step) or nil
  end
  return s
end

---@param take ms.formats.Take
---@param options table gets the base, the scaling and the share
---@param where string
---@param own ms.formats.Rope
function rope.read(take, options, where, own)
  local old, new = take("rope_scaling", { "table" }), take("rope_parameters", { "table" })
  local group = old and next(old) and "rope_scaling." or new and "rope_parameters."
  local function either(key, outer_key, default)
    local outer = take(outer_key or key, rules.positive(default))
    return group and take(group .. key, rules.positive(outer)) or outer
  end
  options.rope_theta = either("rope_theta", own.theta_key, own.theta or 10000)
  options.rope_share = own.share and either("partial_rotary_factor", own.share_key, own.share)
  options.rope_scaling = group and rope.read_scaling(take, group, options, where, own)
end

---transformers checks that floats are floats.
---@param value any
---@return any
local function as_floats(value)
  if type(value) ~= "table" then
    return type(value) == "number" and value + 0.0 or value
  end
  local list = {}
  for i, number in ipairs(value) do
    list[i] = number + 0.0
  end
  return list
end

---Writes the older spelling, which every version of transformers and other programs read.
---@param model ms.models.Config
---@param written table
---@param own ms.formats.Rope
function rope.write(model, written, own)
  local s = model.rope_scaling
  written[own.theta_key or "rope_theta"] = model.rope_theta + 0.0
  if own.share then
    written[own.share_key or "partial_rotary_factor"] = model.rope_share + 0.0
  end
  if not s then
    return
  end
  local group = { rope_type = s.type, [rope.ORIGINAL] = s.original_context }
  for key in pairs(SCALINGS[s.type]) do
    group[key] = as_floats(s[key])
  end
  if own.original then -- version 4 takes no other keys than `type` and the two lists
    written[rope.ORIGINAL], group[rope.ORIGINAL], group.type, group.rope_type = s.original_context, nil, s.type, nil
    group.factor = s.factor ~= model.context / s.original_context and group.factor or nil
  end
  written.rope_scaling = group
end

return rope
