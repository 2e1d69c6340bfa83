-- What docs/pytorch.md says of our names and of Lua. The code comes from the page, and the values are PyTorch's.
local ms = require "moonshard"
local page = require "tests.manual.page"
local t = require "tests.support"

local _, TEXT = page.parse "docs/pytorch.md"

local function scope()
  return setmetatable({
    ms = ms,
    x = ms.tensor { { 1, 2, 3, 4, 5, 6 }, { 7, 8, 9, 10, 11, 12 } },
    y = ms.ones { 6, 1 },
    a = ms.tensor { { 1, 2 } },
    b = ms.tensor { { 3, 4 } },
    t = ms.tensor(0),
    ids = ms.tensor({ 1 }, "int64"),
    index = ms.tensor({ { 1, 0, 1, 0, 1, 0 } }, "int64"),
    mask = ms.arange(6):gt(0),
    v = 0,
  }, { __index = _G })
end

-- Runs code that the page has between backticks, as an expression or with `rest` as a statement.
local function value(code, rest)
  t.contains(TEXT, "`" .. code .. "`")
  return assert(load(rest and code .. rest or "return " .. code, code, "t", scope()))()
end

local function linear_model(batch)
  return ms.mse_loss(ms.nn.linear("fit", batch.x, 1), batch.y)
end

t.test("each of our names in the table exists", function()
  local trainer <close> = ms.Trainer { model = linear_model }
  local owners = { ms = ms, ["ms.nn"] = ms.nn, trainer = trainer, x = ms.ones { 1 } }
  local options = { micro_batch_size = 2, shard_parameters = true, dtype = "bfloat16" }
  local rows = 0
  for ours in TEXT:match("|%-%-%-|%-%-%-|(\n.-\n)\n"):gmatch "| ([^|\n]+) |\n" do
    rows = rows + 1
    for code in ours:gmatch "`(.-)`" do
      local owner, name = code:match "^([%a.]+)[.:]([%w_]+)"
      if owner then
        t.equal(type(owners[owner][name]), "function", code)
      elseif options[code] then
        ms.Trainer({ model = linear_model, [code] = options[code] }):close()
      elseif code == "clip" then
        ms.optim.adamw { lr = 1, clip = 1 }
      else
        assert(code == "x ^ 2" or code == "run -n RANKS", "nothing checks " .. code)
      end
    end
  end
  assert(rows > 20)
end)

t.test("the table's expressions give what PyTorch's do", function()
  for code, want in pairs {
    ["ms.matmul(x, y)"] = { { 21 }, { 57 } },
    ["x ^ 2"] = { { 1, 4, 9, 16, 25, 36 }, { 49, 64, 81, 100, 121, 144 } },
    ["ms.concat({ a, b }, 1)"] = { { 1, 2 }, { 3, 4 } },
    ["x:reshape { 2, -1 }"] = { { 1, 2, 3, 4, 5, 6 }, { 7, 8, 9, 10, 11, 12 } },
    ["x:slice(2, 3, 5)"] = { { 3, 4, 5 }, { 9, 10, 11 } },
    ["ms.embedding(x, ids)"] = { { 7, 8, 9, 10, 11, 12 } },
    ["x:gather(index, 1)"] = { { 7, 2, 9, 4, 11, 6 } },
    ["ms.where(mask, v, x)"] = { { 1, 0, 0, 0, 0, 0 }, { 7, 0, 0, 0, 0, 0 } },
  } do
    t.close(value(code), want, nil, code)
  end
  t.equal({ value('x:cast "int64"').dtype, value("x:totable()")[2][1] }, { "int64", 7 })
  t.close(value("ms.gelu(x, { exact = true })"):totable()[1][1], 0.8413447) -- the normal distribution's Phi(1)
  t.close(ms.gelu(ms.tensor(1)):item(), 0.8411920)
end)

local TRAPS = {
  ["Axes count from 1, but ids from 0."] = function(x)
    t.equal({ value "x:sum(1)", x:sum(-1) }, { { 8, 10, 12, 14, 16, 18 }, { 21, 57 } })
    t.equal({ x[1]:slice(1, 1, 2), x:argmax(1)[1]:item(), ms.rank() }, { { 1, 2 }, 1, 0 })
  end,
  ["`if t:gt(1)` is always true."] = function()
    t.equal(value("if t:gt(1)", " then return true end return false"), true)
    t.equal(value("if t:item() > 1", " then return true end return false"), false)
  end,
  ["`==` does not compare elements, and `<` is an error."] = function(x)
    t.equal(x == x + 0, false)
    t.fails(function()
      return x < x
    end, "lt")
    for method, count in pairs { eq = 1, ne = 11, lt = 3, le = 4, gt = 8, ge = 9 } do
      t.equal(x[method](x, 4):cast("int64"):sum():item(), count, method)
    end
    local low, high = x[1]:lt(3), x[1]:gt(1)
    t.equal(ms.stack({ low & high, ~low | ~high }, 1):cast "int64", { { 0, 1, 0, 0, 0, 0 }, { 1, 0, 1, 1, 1, 1 } })
  end,
  ["Methods take a colon:"] = function(x)
    t.equal({ value("x:sum()"):item(), value "x.shape", value("ms.sum(x)"):item() }, { 78, { 2, 6 }, 78 })
    t.fails(x.sum)
  end,
  ["Keyword arguments are a table:"] = function()
    t.equal(value "x:sum(2, { keepdim = true })", { { 21 }, { 57 } })
  end,
  ["A variable is global"] = function()
    local script = t.file "local function f() rate = 1 end f() print(rate, raet)"
    t.equal(t.run({ "run", script }).stdout, "1\tnil\n")
  end,
  ["Tensors never change."] = function(x)
    t.fails(function()
      x[1] = 0
    end)
    t.equal(x:sum():item(), 78)
  end,
  ["`ms.tensor { 1, 2 }` is `float32`."] = function()
    t.equal({ value("ms.tensor { 1, 2 }").dtype, value('ms.tensor({ 1, 2 }, "int64")').dtype }, { "float32", "int64" })
  end,
  ['`local _ <close> = ms.layer "name"`'] = function(x)
    local trainer <close> = ms.Trainer {
      model = function(batch)
        local inside = value('local _ <close> = ms.layer "name"', ' return ms.param("w", { 1 })')
        return (batch.x * inside * ms.param("w", { 1 })):mean()
      end,
    }
    trainer:prepare { x = x }
    t.equal({ trainer:param("name.w").shape, trainer:param("w").shape }, { { 1 }, { 1 } })
  end,
}

t.test("each trap is as the page says", function()
  local untried = {}
  for trap in pairs(TRAPS) do
    untried[trap] = true
  end
  for trap in TEXT:gmatch "\n%- %*%*(.-)%*%*" do
    assert(TRAPS[trap], "nothing checks " .. trap)(scope().x)
    untried[trap] = nil
  end
  t.equal(untried, {})
end)
