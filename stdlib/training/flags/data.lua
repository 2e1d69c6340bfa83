-- The flags that choose the data.
local check = require "moonshard.check"
local rules = require "moonshard.training.flags.rules"

local group = {
  "Data",
  { "--data-path", rules.TEXT, "A file, read as bytes (the built-in text)", args = "+" },
  { "--split", { "string", "969,30,1" }, "Shares of training, validation and test" },
  { "--no-shuffle", rules.SWITCH, "Take samples in file order" },
}

---@param text string such as "90,10", "969, 30, 1" or "8/1/1"
---@return number[] weights of training, validation and test
local function parse_split(text)
  local weights = { 0, 0, 0 }
  local i = 0
  for word in (text .. ","):gmatch "([^,/]*)[,/]" do
    i = i + 1
    local weight = tonumber(word)
    if i > 3 or not weight or weight < 0 or weight == math.huge or i == 1 and weight == 0 then
      check.fail("--split '%s' is not up to three shares, the first above 0; write it like 90,10 or 969,30,1", text)
    end
    weights[i] = weight
  end
  return weights
end

---@param args table
function group.settle(args)
  if args.data_path and #args.data_path > 1 then
    check.fail("--data-path was given %d words, but blends are not supported yet; give one file", #args.data_path)
  end
  args.data_path = args.data_path and args.data_path[1]
  if args.metrics and args.metrics == args.data_path then
    check.fail("--metrics %s would overwrite the data; name another file", args.metrics)
  end
  args.split = parse_split(args.split)
end

return group
