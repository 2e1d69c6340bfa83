-- Attention by the distance from a query to a key: T5's table of biases, and Transformer-XL's encoding. Each is made
-- once, for all the layers that share it.
local ms = require "moonshard.base"
local check = require "moonshard.check"
local column_linear = require "moonshard.nn.column_linear"
local common = require "moonshard.nn.common"

local relative = {}

local BIAS = {
  causal = { "boolean", false },
  buckets = { "integer", 32, min = 4 },
  max_distance = { "integer", 128, min = 1 },
  init = common.INIT,
}

---Half of the buckets hold one distance each, and the rest grow by equal factors up to `farthest`.
---@param distance integer
---@param buckets integer
---@param farthest integer
---@return integer
local function bucket_of(distance, buckets, farthest)
  local exact = buckets // 2
  if distance < exact then
    return distance
  end
  local share = math.log(distance / exact) / math.log(farthest / exact)
  return math.min(exact + math.floor(share * (buckets - exact) + 1e-9), buckets - 1) -- a border goes with the farther
end

---T5's learned bias for each head and distance, as the `distance_bias` of self-attention.
---@param name string scopes the [buckets, heads] weight
---@param heads integer
---@param length integer
---@param given? { causal?: boolean, buckets?: integer, max_distance?: integer, init?: ms.Init } unless it is causal,
---later keys have half of the buckets
---@return ms.Value bias [heads, 1, 2 * length - 1]
function relative.bias(name, heads, length, given)
  local title = common.title("relative_bias", name)
  local o = check.options(title, given, BIAS)
  check.argument(title, "heads", heads, common.SIZE)
  local each_way, ids = o.causal and o.buckets or o.buckets // 2, {}
  if o.max_distance <= each_way // 2 then
    local message = "%s: max_distance = %d must be above %d, the number of buckets that hold one distance each"
    check.fail(message, title, o.max_distance, each_way // 2)
  end
  for ahead = 1 - check.argument(title, "length", length, common.SIZE), length - 1 do
    local bucket = bucket_of(math.abs(ahead), each_way, o.max_distance)
    if ahead > 0 then
      bucket = o.causal and 0 or each_way + bucket
    end
    ids[#ids + 1] = bucket
  end
  local _ <close> = ms.name_scope(name)
  local placement = heads % common.tp_size() == 0 and { tp = ms.split(2) } or nil -- attention names what is wrong
  local weight = ms.param("weight", { o.buckets, heads }, { init = o.init or 0, placement = placement })
  return ms.embedding(weight, ms.tensor(ids, "int64")):transpose(1, 2):reshape { heads, 1, #ids }
end

---@class ms.nn.RelativeEncoding
---@field distances ms.Value [keys, width], from the farthest to 0
---@field content ms.Value added to queries where they meet keys; Transformer-XL's u
---@field position ms.Value and where they meet distances; its v

local ENCODING = { head_size = common.SIZE, dropout = common.RATE }

---Transformer-XL's sinusoids for each distance and its two biases, as the `relative` of causal attention.
---@param name string scopes `content` and `position`, each [heads, head_size] and zero at first
---@param heads integer
---@param keys integer how many there are, memory included
---@param width integer even
---@param given? { head_size?: integer, dropout?: number } width / heads by default; the rate, on the sinusoids
---@return ms.nn.RelativeEncoding
function relative.encoding(name, heads, keys, width, given)
  local title = common.title("relative_encoding", name)
  local o = check.options(title, given, ENCODING)
  for what, size in ms.sorted_pairs { heads = heads, keys = keys, width = width } do
    check.argument(title, what, size, common.SIZE)
  end
  if width % 2 ~= 0 then
    check.fail("%s: half of the width is sines and half cosines, so it must be even, not %d", title, width)
  end
  local _ <close> = ms.name_scope(name)
  local waves = ms.rotary_table(ms.arange(keys, { start = keys - 1, step = -1 }), width)
  local sines_first = ms.concat({ waves:slice(2, width // 2 + 1), waves:slice(2, 1, width // 2) }, 2)
  local size = o.head_size or width // heads
  local function bias(own)
    local placement = heads % common.tp_size() == 0 and { tp = ms.split(1) } or nil
    return ms.param(own, { heads, size }, { init = 0, placement = placement }):reshape { heads * size }
  end
  return { distances = ms.dropout(sines_first, o.dropout), content = bias "content", position = bias "position" }
end

---One layer's use of an encoding, through its linear `relative`.
---@param q ms.Value [batch, length, heads * size]
---@param heads integer
---@param encoding ms.nn.RelativeEncoding
---@param scale number
---@param linear ms.nn.LinearOptions
---@return ms.Value q for the keys
---@return ms.Value distance_bias [batch, heads, length, keys]
function relative.score(q, heads, encoding, scale, linear)
  local rows, length, width = common.sequence("attention with a relative encoding", q)
  local keys, size = encoding.distances.shape[1], width // heads
  local r = column_linear("relative", encoding.distances, width, linear) * scale
  r = r:reshape({ keys, heads, size }):transpose(1, 2):expand { rows, heads, keys, size }
  local by_head = (q + encoding.position):reshape({ rows, length, heads, size }):transpose(2, 3)
  return q + encoding.content, ms.matmul(by_head, r, { transpose_y = true })
end

return relative
