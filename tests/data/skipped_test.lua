-- Bad records, and --skip-bad-records.
local ms = require "moonshard"
local inputs = require "moonshard.data.inputs"
local new_skipped = require "moonshard.data.skipped"
local support = require "tests.data.support"
local t = require "tests.support"

local LINES = '{"text": \n{"text": "a"}\n{"id": 3}\n{"text": "\255"}\n[]\n{"text": "b"}\n'

local function streamed(text, suffix, limit)
  local path, skipped, list = t.file(text, suffix), new_skipped(limit), {}
  for record, place in inputs.records(inputs.list({ path }, nil, nil, limit)[1], skipped) do
    list[#list + 1] = place:sub(#path + 1) .. " " .. record
  end
  return list, skipped.faults
end

t.test("records stream as JSON text in the order of their keys, each with its place", function()
  t.equal(streamed('[{"z": [1, {"y": 2.0}],\n"a": null},\n{}]', ".json"), {
    ':1 {"z": [1, {"y": 2.0}],\n"a": null}',
    ":3 {}",
  })
  t.equal(streamed('text;id\n"a\né";1\n;\nb;2', ".csv"), { ':2 {"text":"a\\né","id":"1"}', ':5 {"text":"b","id":"2"}' })
  local list, faults = streamed(LINES, ".jsonl", 3)
  t.equal(list, { ':2 {"text": "a"}', ':3 {"id": 3}', ':6 {"text": "b"}' })
  t.equal(#faults, 3)
end)

t.test("up to so many bad records are skipped, and a cache does not hide them from a stricter run", function()
  local path, cache = t.file(LINES, ".jsonl"), t.path()
  local function open(limit)
    return ms.data.open(path, { skip_bad_records = limit, cache = cache })
  end
  for _ = 1, 2 do
    t.fails(open, path .. ":1: the record is not valid JSON", "--skip-bad-records N")
    t.fails(function()
      open(3)
    end, path .. ":5: the record is a list", "makes 4 bad records", "records 3; the first is at " .. path .. ":1")
    t.equal(support.documents(open(4)), { { 97 }, { 98 } })
  end
end)

t.test("what is skipped is listed, from a pipe and from a cache too", function()
  local path, cache = t.file(LINES, ".jsonl"), t.path()
  local source = "require('moonshard').data.open(%q, { skip_bad_records = 9, cache = %q })"
  local script = t.file(source:format(path, cache))
  local piped = { "tokenize", "--input", "/dev/stdin", "--output-prefix", t.path(), "--skip-bad-records", "4" }
  for _, result in ipairs { t.run { "run", script }, t.run({ "run", script }), t.run(piped, { stdin = LINES }) } do
    t.equal(result.code, 0, result.stderr)
    t.contains(result.stderr, ":1: the record is not", ":3: there is no key 'text'", ":4: the text is not UTF-8")
    t.contains(result.stderr, ":5: the record is a list", "2 records (and 4 bad, skipped)")
  end
end)

t.test("a first record of no known shape is skipped like any other", function()
  local path = t.file('{"id": 1}\n{"prompt": "a"}\n{"prompt": "b", "completion": "c"}\n', ".jsonl")
  t.equal(support.documents(ms.data.open(path, { skip_bad_records = 2, cache = t.path() })), { { 98, 99 } })
  t.fails(function()
    ms.data.open(path, { skip_bad_records = 1, cache = t.path() })
  end, "its records have the keys 'id'")
end)
