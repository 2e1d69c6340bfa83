-- The random stream of an op with a `seed` attribute, from the definitions of XXH64 and Philox4x32-10.
local philox = {}

local function rotate(x, bits)
  return x << bits | x >> (64 - bits)
end

-- XXH64 of one 64-bit integer, with seed 0.
local function key_of(seed)
  local p1, p2, p3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
  local p4, p5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
  local hash = rotate((p5 + 8) ~ rotate(seed * p2, 31) * p1, 27) * p1 + p4
  hash = (hash ~ hash >> 33) * p2
  hash = (hash ~ hash >> 29) * p3
  return hash ~ hash >> 32
end

-- Word i of the stream, from 0.
function philox.word(seed, i)
  local low, key = 0xffffffff, key_of(seed)
  local a, b, c, d, k0, k1 = i // 4 & low, i // 4 >> 32, 0, 0, key & low, key >> 32
  for _ = 1, 10 do
    local p, q = 0xD2511F53 * a, 0xCD9E8D57 * c
    a, b, c, d = q >> 32 ~ b ~ k0, q & low, p >> 32 ~ d ~ k1, p & low
    k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
  end
  return (select(i % 4 + 1, a, b, c, d))
end

function philox.uniform(seed, i)
  return (philox.word(seed, i) >> 8) / 2 ^ 24
end

function philox.normal(seed, i)
  local radius = math.sqrt(-2 * math.log(1 - philox.uniform(seed, i - i % 2)))
  return radius * (i % 2 == 0 and math.cos or math.sin)(2 * math.pi * philox.uniform(seed, i | 1))
end

-- From 0 to range - 1, for a small range.
function philox.integer(seed, i, range)
  return (philox.word(seed, 2 * i + 1) * range + (philox.word(seed, 2 * i) * range >> 32)) >> 32
end

-- What dropout multiplies element i by.
function philox.dropout(seed, i, rate)
  local lane = philox.word(seed, i // 2) >> i % 2 * 16 & 0xffff
  return lane >= math.floor(rate * 65536 + 0.5) and 1 / (1 - rate) or 0
end

return philox
