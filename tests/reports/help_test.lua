local ms = require "moonshard"
local index = require "moonshard.help.index"
local printed = require "tests.reports.printed"
local t = require "tests.support"

local function help(subject)
  return printed(ms.help, subject)
end

t.test("a function is found by its name, in any spelling, and by itself", function()
  local page = help "ms.nn.column_linear"
  t.contains(page, "ms.nn.column_linear(name, x, outputs, options?)", "x         ms.Value -- [..., inputs]", "bias?")
  for _, subject in ipairs { "nn.column_linear", "column_linear", ms.nn.column_linear } do
    t.equal(help(subject), page)
  end
  local trainer <close> = ms.Trainer { model = print }
  for _, subject in ipairs { "trainer:step", "Trainer.step", "step", trainer.step } do
    t.contains(help(subject), "ms.Trainer:step(batch, options?)", "One update", "grad_norm")
  end
  t.contains(help "x:sum", ":sum(axes?, options?)")
  t.contains(help(ms.sum), "ms.sum(x, axes?, options?)")
  t.contains(help(ms.tensor), "ms.tensor(data, dtype?)")
  t.contains(help(ms.ones({ 1 }).rows), "ms.Tensor:rows(first, last?)")
end)

t.test("libraries, classes and objects list what they hold", function()
  t.contains(help(), " zeros", "ms.nn ", "ms.timers ")
  t.contains(help(ms.optim), "lamb(options?)", "adamw(options?)")
  t.contains(help "Trainer", "ms.Trainer(options)", "micro_batch_size?", "class ms.Trainer", ":evaluate(")
  t.contains(help(ms.ones { 1 }), "class ms.Tensor", "dtype", ":item()", ":matmul(")
  t.contains(help "timers", "summary(options?)", "ms.timers(name)")
  t.contains(help "LambOptions", "always_adapt?", "beta1?", "lr?")
  t.contains(help "nn.moe", "experts ", "top_k?", "output_init?") -- its own options, and those of two parents
  t.equal(help("nn.moe"):find "experts%?", nil)
  t.contains(help "linear", "may be any of these", "ms.nn.linear(", "ms.schedules.linear(")
end)

t.test("a user's function shows its own annotations", function()
  local path = t.file "\u{FEFF}\r\n---Doubles.\r\n---@param x number any\r\nreturn function(x) return 2 * x end"
  t.contains(help(dofile(path)), "function(x)", "Doubles.", "number -- any", ":4")
  t.contains(help(load "return function(a, b) end"()), "function(a, b)")
end)

t.test("what has no help is an error with a way out", function()
  for subject, part in pairs { zeroes = "did you mean 'zeros'?", ["%("] = "help() lists", [3] = "give a name" } do
    t.fails(function()
      ms.help(subject)
    end, "help_test.lua:", part)
  end
  t.fails(function()
    ms.help(string.rep)
  end, "not one of Moonshard's")
end)

t.test("every public function is described, and so is every method of a Trainer or a tensor", function()
  local lacking, described = {}, {}
  for _, topic in ipairs(index.topics) do
    described[topic.name] = topic.kind ~= "function" and topic.kind ~= "library" or topic.note.text[1] ~= nil
    table.insert(lacking, not described[topic.name] and topic.name or nil)
    t.contains(help(topic.name), topic.name)
  end
  local trainer <close> = ms.Trainer { model = print }
  for name in pairs(getmetatable(trainer)) do
    table.insert(lacking, not name:find "^__" and not described["ms.Trainer:" .. name] and name or nil)
  end
  for name in pairs(getmetatable(ms.ones { 1 }).methods) do
    table.insert(lacking, not (described["ms.Array:" .. name] or described["ms.Tensor:" .. name]) and name or nil)
  end
  t.equal(table.concat(lacking, " "), "", "these need a --- sentence above them")
end)

-- The words that the manual sets as code, and those of the built-in scripts.
local function words_for_users()
  local words, pipe <close> = {}, assert(io.popen "cat README.md docs/*.md")
  local manual = pipe:read "a"
  local scripts <close> = assert(io.popen "cat scripts/*.lua")
  local code = { (scripts:read("a"):gsub("%-%-[^\n]*", "")) }
  manual = manual:gsub("```.-```", function(block)
    table.insert(code, block)
    return ""
  end)
  for span in manual:gmatch "`[^`]*`" do
    table.insert(code, span)
  end
  for word in table.concat(code, " "):gmatch "[%w_]+" do
    words[word] = true
  end
  return words
end

t.test("an object shows only the fields and methods that the manual or a built-in script uses", function()
  local words, internal = words_for_users(), {}
  for name, class in ms.sorted_pairs(index.types) do
    local is_object = class.members[1] and name ~= "ms.Array" -- whose methods are the functions of ms
    for _, list in ipairs(is_object and { class.members, class.note.fields } or {}) do
      for _, entry in ipairs(list) do
        local word = entry.name:match "([%w_]+)%??$" -- none for [integer]
        table.insert(internal, word and not words[word] and name .. " " .. word or nil)
      end
    end
  end
  t.equal(table.concat(internal, ", "), "", "document these, or hide them in stdlib/help/public.lua")
  t.contains(help "Trainer", "\n  steps ", "\n  last_batch? ", ":step(")
end)

t.test("no page and no definition shows what is internal, or names a type that has no page", function()
  local texts = { definitions = t.run({ "run", "scripts/packaging/definitions.lua" }).stdout }
  for _, topic in ipairs(index.topics) do
    texts[topic.name] = help(topic.name):gsub("\n  in stdlib/%S+", "")
  end
  local found = {}
  for name, text in ms.sorted_pairs(texts) do
    for _, word in ipairs { "last_graph", "bytes_before", "journal", "in_series", "inbox", "blames_scale", "core%." } do
      table.insert(found, text:find("%f[%w_]" .. word) and name .. ": " .. word or nil)
    end
    for path in text:gmatch "%w+/[%w_/]+%.[ch]%f[%W]" do
      table.insert(found, name .. ": " .. path)
    end
    for class in text:gmatch "ms%.[%l_.]*%u[%w_]*%f[^%w_(]" do
      table.insert(found, not (index.types[class] or texts[class]) and name .. ": " .. class or nil)
    end
  end
  t.equal(table.concat(found, ", "), "")
end)

t.test("the list of what is public names only what exists", function()
  local public, sources = require "moonshard.help.public", {}
  for class, names in pairs(public.FIELDS) do
    t.equal(#assert(index.types[class], class).note.fields, select(2, names:gsub("%S+", "")), class)
  end
  for _, source in pairs(ms.sources()) do
    table.insert(sources, source)
  end
  local all = table.concat(sources)
  for name in pairs(public.INTERNAL) do
    local last = name:match "([%w_]+)%??$"
    assert(all:find("[.:]" .. last .. "%(") or all:find("@field " .. last), name)
  end
  t.equal({ help("ms.lora"):find "adapt%(", help("OptimizerState"):find ":restore%(" }, {})
end)
