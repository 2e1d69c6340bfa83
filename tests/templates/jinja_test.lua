local ms = require "moonshard"
local import = require "moonshard.jinja.import"
local jinja = require "moonshard.jinja"
local limits = require "moonshard.jinja.limits"
local t = require "tests.support"

local function render(source, variables)
  local template, problem = jinja.compile(source)
  if not template then
    return nil, problem
  end
  local output, fault = template:render(variables or {})
  return output and output.text, fault
end

local function refuses(source, ...)
  local text, problem = render(source)
  t.equal(text, nil, source:sub(1, 80))
  t.contains(problem, ...)
end

t.test("templates give what jinja2 gives, or fail where it fails, whether or not their input is labelled", function()
  local lines = io.lines "tests/templates/expected.jsonl"
  local given = ms.json.decode(lines(), nil, { ordered = true })
  local plain, labelled = import(given).map, import(given, "label").map
  for line in lines do
    local case = ms.json.decode(line)
    for _, variables in ipairs { plain, labelled } do
      local text, problem = render(case.template, variables)
      t.equal(text or ms.json.null, case.text, case.template .. " " .. (problem or ""))
    end
  end
end)

t.test("what came from a labelled value is known after it is cut, joined and captured", function()
  local source = "{% macro f(x) %}<{{ x }}>{% endmacro %}{{ f(a.split('|')[1] | trim) + b.replace('-', '++') }}"
  local output = jinja.compile(source):render { a = import("x| é |y", "a"), b = import("1-2", "b") }
  t.equal(output, { text = "<é>1++2", marks = { 2, 3, "a", 5, 5, "b", 8, 8, "b" } })
end)

t.test("the date is always the same", function()
  t.equal(render "{{ strftime_now('%A %-d %b %Y, %H:%M %%') }}", "Friday 26 Jul 2024, 00:00 %")
end)

t.test("what is lacking is refused by name, and each error has its line", function()
  for source, part in pairs {
    ["{% include 'a' %}"] = "the statement 'include' is not supported",
    ["{{ 1 | wordwrap }}"] = "the filter 'wordwrap' is not supported",
    ["{{ 1 is escaped }}"] = "the test 'escaped' is not supported",
    ["{{ 'a'.rep(9) }}"] = "the method 'rep' of a string is not supported",
    ["{{ '%s' % 1 }}"] = "formatting with % is not supported",
    ["{{ 'é' | upper }}"] = "'upper' of letters beyond ASCII is not supported",
    ["{{ 4611686018427387904 * 2 }}"] = "an integer beyond 64 bits is not supported",
    ["{% for x in [1] %}{{ loop.cycle(1) }}{% endfor %}"] = "loop.cycle is not supported",
    ["{{ {}.a.b }}"] = "'(...).a' is undefined",
    ["{{ raise_exception('no %s') }}"] = "the template raised an error: no %s",
    ["{{ 1 "] = "a tag has no closing }}",
    ["\255"] = "not UTF-8",
  } do
    refuses("{# a\nb #}\r\n" .. source, "line 3: ", part)
  end
end)

t.test("depth and size are limited", function()
  for _, source in ipairs {
    "{{ " .. ("("):rep(300) .. (")"):rep(300) .. " }}",
    "{{ " .. ("not "):rep(300) .. "1 }}",
    "{{ 1" .. (" + 1"):rep(300) .. " }}",
    ("{% if 1 %}"):rep(300),
    "{% set n = namespace(x=1) %}{% for i in range(300) %}{% set n.x = [n.x] %}{% endfor %}{{ n.x }}",
  } do
    refuses(source, "line 1: the nesting is more than 200 deep")
  end
  refuses("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "macros call each other more than 50 deep")
  refuses((" "):rep(limits.SOURCE + 1), "the template is longer than 1 MiB")
  refuses("{{ range(9223372036854775807) }}", "a range has more than 100000 items")
  refuses("{{ [1] * 9223372036854775807 }}", "a repeated list has more than 100000 items")
  for _, source in ipairs {
    "{{ 'ab' * 9223372036854775807 }}",
    "{% set s = 'a' * 10000 %}{{ s.replace('a', s) }}",
    "{% set s = 'a' * 100000 %}{% for i in range(200) %}{{ s }}{% endfor %}",
    "{{ [1] | tojson(indent=99999999999) }}",
  } do
    refuses(source, "a string of more than 16 MiB")
  end
end)

t.test("steps are limited, also inside one operation", function()
  local usual = limits.STEPS
  local _ <close> = setmetatable({}, {
    __close = function()
      limits.STEPS = usual
    end,
  })
  limits.STEPS = 50000
  local doubled = "{% set n = namespace(x=1) %}{% for i in range(60) %}{% set n.x = [n.x, n.x] %}{% endfor %}"
  for _, source in ipairs {
    "{% for i in range(999) %}{% for j in range(999) %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
    "{{ " .. ("(0 < "):rep(40) .. "1" .. (" < 2)"):rep(40) .. " }}",
    doubled .. "{{ n.x == n.x }}",
    doubled .. "{{ n.x | tojson }}",
    "{{ 'a' * 9999 + 'b' in 'a' * 99999 }}",
  } do
    refuses(source, "the template takes more than 50000 steps")
  end
end)

t.test("JSON can keep the order of its keys", function()
  local value = ms.json.decode('{"z": 1, "m": {}, "a": []}', nil, { ordered = true })
  value.c, value.b, value.m = 1, 2, nil
  t.equal(ms.json.keys(value), { "z", "a", "b", "c" })
  t.equal(ms.json.keys(value.a), nil)
end)
