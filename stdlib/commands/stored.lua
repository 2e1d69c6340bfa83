-- What the commands that read a stored model share.
local ms = require "moonshard"
local core = require "moonshard.core"
local rules = require "moonshard.training.flags.rules"

local stored = {}

stored.FLAGS = {
  "Reading",
  { "--trainer", rules.TEXT, "Which Trainer, of a save that holds several" },
  { "--num-attention-heads", rules.count(), "For a Megatron checkpoint that lacks its args" },
  { "--help -h", rules.SWITCH, "Show this text" },
}

---A manifest or a configuration speaks for its folder.
---@param path string
---@return string
function stored.place(path)
  return path:find "%.json$" and (core.stat(path) or {}).kind == "file" and (path:match "^(.+)/" or ".") or path
end

---@param path string
---@param args table
---@return ms.Source|table
function stored.open(path, args)
  return args.num_attention_heads and ms.formats.open(path, { heads = args.num_attention_heads })
    or ms.checkpoint.open(path, { name = args.trainer })
end

return stored
