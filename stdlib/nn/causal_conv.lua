local ms = require "moonshard.base"
local check = require "moonshard.check"
local common = require "moonshard.nn.common"

local OPTIONS = { init = common.INIT, bias = { "boolean", true }, positions = { "value" } }

---With a cache, earlier positions are no longer in x.
---@param x ms.Value
---@param positions ms.Value
---@return fun(back: integer): ms.Value
local function look_back(x, positions)
  local all = ms.remember("input", x --[[@as ms.Variable]], positions --[[@as ms.Variable]])
  return function(back)
    local index = (positions - back):reshape { x.shape[1], x.shape[2], 1 }
    return ms.where(index:ge(0), ms.gather(all, index:clamp(0):expand(x.shape), 2), 0)
  end
end

---A convolution along the sequence that mixes each position with those just before it, and zeros before the first.
---Under sequence parallelism ranks exchange only the positions at their borders.
---@param name string scopes `weight`, [outputs, width, taps] with the present position last, and `bias`
---@param x ms.Value [batch, length, width]
---@param outputs integer
---@param taps integer
---@param given? { init?: ms.Init, bias?: boolean, positions?: ms.Value } `positions` as in nn.attention
---@return ms.Value y [batch, length, outputs]
return function(name, x, outputs, taps, given)
  local title = common.title("causal_conv", name)
  local options, _, _, width = check.options(title, given, OPTIONS), common.sequence(title, x)
  check.argument(title, "outputs", outputs, common.SIZE)
  check.argument(title, "taps", taps, { "integer", min = 1, max = 1024 })

  local _ <close> = ms.name_scope(name)
  local weight, window = ms.param("weight", { outputs, width, taps }, { init = options.init }), {}
  x = x:cast(weight.dtype)
  local cached = ms.is_caching() and look_back(x, options.positions)
  for tap = 1, taps do
    if tap == taps then
      window[tap] = x
    else
      window[tap] = cached and cached(taps - tap) or x:shift(2, taps - tap)
    end
  end
  local by_tap = weight:transpose(2, 3):reshape { outputs, taps * width }
  local y = ms.matmul(ms.concat(window, 3), by_tap, { transpose_y = true })
  return options.bias and y + ms.param("bias", { outputs }, { init = 0 }) or y
end
