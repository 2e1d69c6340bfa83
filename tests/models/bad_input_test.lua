-- Bad input, through the real program on several ranks: one message, once, with the line, the values and a way out.
local t = require "tests.support"
local support = require "tests.models.support"

local function refuses(words, line, ...)
  local result = t.run(words, { timeout = 20 })
  local output = result.stdout .. result.stderr
  assert(result.code == 1, ("status %s\n%s"):format(result.code, output))
  local message = assert(result.stderr:match("[^\n]*" .. line .. ": [^\n]*"), output)
  for _, part in ipairs { ... } do
    assert(message:find(part, 1, true), ("'%s' is not in: %s"):format(part, output))
  end
  assert(support.occurrences(output, (...)) == 1, output)
  assert(not output:find "stdlib/" and not output:find "moonshard:%a+/", output)
end

-- The body is line 3 of the script.
local function script_refuses(claim, body, ...)
  local parts = { ... }
  t.test(claim, function()
    local path = t.file(table.concat({
      'local ms = require "moonshard"',
      "local function train(batch, model) ms.Trainer { model = model, optimizer = ms.optim.lamb {} }:step(batch) end",
      body,
    }, "\n"))
    refuses({ "run", "-n", "2", path }, ":3", table.unpack(parts))
  end)
end

local function gpt_refuses(flags, ...)
  refuses(support.words("run -n 2 pretrain_gpt " .. support.TINY .. flags), "pretrain_gpt%.lua:%d+", ...)
end

script_refuses(
  "a wrong shape",
  'train({ x = ms.ones { 4, 3 } }, function(b) return ms.matmul(b.x, ms.param("w", { 5, 2 })):sum() end)',
  "[5, 2]",
  "matmul",
  "[4, 3]"
)
script_refuses(
  "a wrong dtype",
  'train({ x = ms.ones { 4 } }, function(b) return ms.nn.embedding("e", b.x, 5, 2):sum() end)',
  "float32",
  "embedding",
  "int64"
)
script_refuses("an unknown op", 'ms.Program():global_block():append_op { type = "matmal" }', "matmal", "matmul")
script_refuses("an unknown option", "ms.optim.lamb { weight_decai = 0 }", "weight_decai", "weight_decay")
script_refuses(
  "an id outside the vocabulary, on one dp rank",
  'train({ x = ms.tensor({ 0, 1, 2, 77 }, "int64") }, function(b) return ms.nn.embedding("e", b.x, 5, 2):sum() end)',
  "77",
  "embedding"
)
script_refuses(
  "a label outside a split vocabulary",
  'ms.init { tp = 2 } train({ x = ms.ones { 1, 3 }, y = ms.tensor({ 77 }, "int64") }, '
    .. 'function(b) return ms.cross_entropy(ms.nn.column_linear("head", b.x, 5), b.y) end)',
  "77",
  "label"
)

t.test("a layout that does not divide the ranks", function()
  gpt_refuses("--tp 3", "tp = 3", "2 ranks")
end)

t.test("a layout that does not divide the heads", function()
  gpt_refuses("--tp 2 --num-attention-heads 3", "attention 'block1.attn': 3 heads do not split over tp = 2", "1 or 3")
end)

t.test("a missing data file", function()
  gpt_refuses("--data-path no/such.txt", "no/such.txt", "No such file", "give the path")
end)

t.test("an empty data file", function()
  local path = t.file ""
  gpt_refuses("--data-path " .. path, path, "empty", "give some text")
end)

t.test("a data file that is too short", function()
  local path = t.file(("x"):rep(100))
  local flags = "--split 969,30,1 --data-path " .. path
  gpt_refuses(flags, "validation split 3 of its 100 bytes", path, "needs 14", "use more data")
end)

t.test("a byte outside the vocabulary", function()
  gpt_refuses("--vocab-size 100 --data-path " .. t.file "abcd", "the byte 100 at offset 3", "use a vocabulary of 256")
end)

t.test("a metrics file that cannot be written", function()
  gpt_refuses("--metrics no/such/file", "no/such/file", "name another")
end)

t.test("an unknown flag", function()
  gpt_refuses("--hiden-size 8", "--hiden-size", "--hidden-size")
end)

t.test("parameters larger than free memory", function()
  gpt_refuses("--hidden-size 1000000", "174.6 TiB", "free", "block1.mlp.up.weight", "make the model smaller")
end)

t.test("activations larger than free memory", function()
  gpt_refuses("--ffn-hidden-size 100000 --micro-batch-size 100000", "TiB", "free", "lower the micro batch size")
end)

script_refuses(
  "an error on one rank, while the other trains",
  'if ms.rank() == 1 then error "gave up" end '
    .. 'train({ x = ms.ones { 4, 3 } }, function(b) return ms.nn.linear("fc", b.x, 1):sum() end)',
  "gave up"
)
