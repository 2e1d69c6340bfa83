-- Compares a tokenizer with what cases.py recorded of the `tokenizers` library.
local function same(got, want)
  if type(want) == "table" then
    return table.concat(got, " ") == table.concat(want, " ")
  end
  return got == want
end

local function show(value)
  return ("%q"):format((type(value) == "table" and table.concat(value, " ") or value):sub(1, 400))
end

-- Gives a line for each difference.
return function(tokenizer, texts, cases)
  assert(#texts == #cases and #cases > 0, "there must be a case for each text")
  local differences = {}
  for i, case in ipairs(cases) do
    local function expect(what, got, want)
      if not same(got, want) then
        local message = "%s of %s\n   got %s\n  want %s"
        differences[#differences + 1] = message:format(what, show(texts[i]), show(got), show(want))
      end
    end
    expect("the ids", tokenizer:encode(texts[i], { add_special = true }), case.ids)
    if case.as_text then
      expect("the ids with special_as_text", tokenizer:encode(texts[i], { special_as_text = true }), case.as_text)
    end
    if case.decoded then
      expect("the decoding", tokenizer:decode(case.ids), case.decoded)
      local skipped = tokenizer:decode(case.ids, { skip_special = true })
      expect("the decoding with skip_special", skipped, case.without_special or case.decoded)
    end
  end
  return differences
end
