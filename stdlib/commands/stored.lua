-- What the commands that read a stored model share.
local ms = require "moonshard"
local words = require "moonshard.commands.words"

local stored = {}

---@param parser table
function stored.add_options(parser)
  parser:option("--trainer", "Which Trainer, of a save that holds several"):argname "NAME"
  parser:option("--num-attention-heads", "For a Megatron file that lacks its args"):convert(words.count):argname "N"
end

---@param path string
---@param args table
---@return ms.Source|table
function stored.open(path, args)
  return args.num_attention_heads and ms.formats.open(path, { heads = args.num_attention_heads })
    or ms.checkpoint.open(path, { name = args.trainer })
end

return stored
