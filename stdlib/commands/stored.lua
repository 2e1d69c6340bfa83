-- What the commands that read a stored model share.
local ms = require "moonshard"
local cache = require "moonshard.hub.cache"
local check = require "moonshard.check"
local core = require "moonshard.core"
local folder = require "moonshard.checkpoint.folder"
local rules = require "moonshard.training.flags.rules"

local stored = {}

stored.FLAGS = {
  "Reading",
  { "--trainer", rules.TEXT, "The Trainer's name, if the checkpoint holds several" },
  { "--ema", rules.SWITCH, "Use the checkpoint's moving average of the weights" },
  { "--num-attention-heads", rules.count(), "For a Megatron checkpoint that lacks its args" },
  { "--help -h", rules.SWITCH, "Show this text" },
}

---A manifest or a configuration speaks for its folder, and a published model's name for its copy in the cache.
---@param path string
---@return string
function stored.place(path)
  local about = path:find "%.json$" and core.stat(path)
  if about and about.kind == "file" then
    return path:match "^(.+)/" or "."
  end
  return cache.resolve(path)
end

---@param path string
---@param args table
---@return ms.Source|table
function stored.open(path, args)
  local kind = folder.kind(path)
  if args.trainer and kind and kind ~= "moonshard" then
    check.fail("--trainer is for Moonshard's saves, and '%s' is not one; leave it out", path)
  elseif args.ema and kind and kind ~= "moonshard" then
    check.fail("--ema is for Moonshard's saves, and '%s' is not one; leave it out", path)
  elseif args.num_attention_heads and kind and kind ~= "megatron" then
    check.fail("--num-attention-heads is for Megatron's checkpoints, and '%s' is not one; leave it out", path)
  end
  return kind == "megatron" and ms.formats.open(path, { heads = args.num_attention_heads })
    or ms.checkpoint.open(path, { name = args.trainer, ema = args.ema })
end

return stored
