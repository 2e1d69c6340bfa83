local ms = require "moonshard"
local printed = require "tests.reports.printed"
local t = require "tests.support"

local function plot(source, options)
  return printed(ms.plot, source, options)
end

local VALLEY = [[
values: last 3, lowest 0
         3 |**      **
           |  *    *
           |   *  *
         0 |    **
           +----------
            1       10]]

t.test("each number is drawn at its place", function()
  local values, options = { 3, 3, 2, 1, 0, 0, 1, 2, 3, 3 }, { width = 10, height = 4, ascii = true }
  t.equal(plot(values, options), VALLEY)
  t.equal(plot(ms.tensor(values), options), VALLEY)
  options.log = true
  local powers = plot({ 1000, 1000, 100, 10, 1, 1, 10, 100, 1000, 1000 }, options)
  t.equal(powers:gsub("[^\n]*|", ""):match "\n.*", (VALLEY:gsub("[^\n]*|", ""):match "\n.*"))
end)

t.test("Braille has two dots across and four up, and steps are joined by lines", function()
  local values = { 7, 6, 5, 4, 3, 2, 1, 0, [20] = 0 }
  t.contains(plot(values, { width = 10, height = 2 }), "7 |⠑⢄\n", "0 |  ⠑⢄⣀⣀⣀⣀⣀⣀\n")
end)

t.test("last and smooth choose and average the steps, and what is not finite is counted", function()
  t.contains(plot({ 9, 1, 3, 0 / 0, 8 }, { last = 3, smooth = 2 }), "last 5.5, lowest 2; means of 2; 1 not finite")
  t.equal(plot {}, "values: nothing to draw")
  t.contains(plot({ 1, 0, -1 }, { log = true }), "last 1, lowest 1; 2 not finite or not above 0")
  t.contains(plot { 1e308, -1e308 }, "-1e+308 |")
end)

t.test("a Trainer gives its latest losses", { ranks = { 1, 2 } }, function()
  local trainer <close> = ms.Trainer {
    optimizer = ms.optim.sgd { lr = 0.25 },
    model = function(batch)
      return ms.mse_loss(batch.x * ms.param("w", { 1 }, { init = 4 }), 0)
    end,
  }
  t.equal(plot(trainer), "loss: nothing to draw")
  for _ = 1, 3 do -- each halves w
    trainer:step { x = ms.ones { 2, 1 } }
  end
  t.equal(plot(trainer), (plot({ 16, 4, 1 }):gsub("^values", "loss")))
end)

t.test("a metrics file gives any field, and marks the validations, even as it is written", function()
  local text = '{"step": 1, "loss": 4, "lr": 1}\n{"step": 2, "loss": null, "lr": 2}\n{"step": 3, "loss": 2, "lr": 3}\n'
    .. '{"step": 3, "val_loss": 3}\n'
  local clean = plot(t.file(text), { width = 10, height = 3, ascii = true })
  t.contains(clean, "loss: last 2, lowest 2; o is val_loss, last 3; 1 not finite\n", "|   ****  o\n")
  local windows = "\u{FEFF}" .. text:gsub("\n", "\r\n") .. "\r\n"
  for _, variant in ipairs { text .. '{"step": 4, "lo', windows, text:sub(1, -2) } do
    t.equal(plot(t.file(variant), { width = 10, height = 3, ascii = true }), clean)
  end
  t.contains(plot(t.file(text), { field = "lr" }), "lr: last 3, lowest 1\n")
  t.fails(function()
    ms.plot(t.file(text), { field = "los" })
  end, "did you mean 'loss'?")
end)

t.test("what cannot be drawn is an error with its cause", function()
  for source, part in pairs {
    [t.path()] = "No such file",
    [t.file '{"step": 1}\nloss\n'] = "line 2",
    [t.file "[1]\n"] = "has no step",
    [ms.ones { 2, 2 }] = "a list of numbers or a vector",
    [{ 1, "2" }] = "map steps to numbers",
  } do
    t.fails(function()
      ms.plot(source)
    end, "plot_test.lua:", part)
  end
end)
