-- The flags of a script that tunes a published model: what it exports, and LoRA.
local check = require "moonshard.check"
local core = require "moonshard.core"
local rules = require "moonshard.training.flags.rules"
local tables = require "moonshard.tables"

local tuning = {}

local DTYPE = { "string", choices = check.FLOAT_NAMES }

local FLAGS = {
  { "--export", rules.PATH, "Export the result to this new folder, in Hugging Face format", neutral = true },
  { "--export-adapter", rules.PATH, "Export only the adapters to this new folder, for PEFT", neutral = true },
  { "--export-dtype", DTYPE, "Data type of the exported weights", neutral = true },
  { "--lora-rank", { "integer", min = 1 }, "Freeze the model, and train LoRA adapters of this rank", fixed = true },
  { "--lora-alpha", { "number", above = 0 }, "Adapters are scaled by alpha / rank (twice the rank)", neutral = true },
  { "--lora-dropout", { "number", min = 0, below = 1 }, "Dropout on the adapters' inputs (0)" },
  { "--lora-targets", { "string" }, "Layers to adapt, such as query (all linears)", args = "+", fixed = true },
}

---The `flags` of training.parse for a script that tunes a model: its own, and those for exports and LoRA.
---@param own? table[]
---@return table[] flags
function tuning.flags(own)
  return tables.joined(check.argument("training.tuning_flags", "the flags", own or {}, "table"), FLAGS)
end

---Checks those flags together, and gives the Trainer's option `lora`.
---@param args table
---@return ms.LoraOptions? lora nil without --lora-rank
function tuning.lora(args)
  local lora = { rank = args.lora_rank, alpha = args.lora_alpha, dropout = args.lora_dropout }
  lora.targets = args.lora_targets
  local exports = args.export or args.export_adapter
  if next(lora) and not lora.rank then
    check.fail "the other --lora flags need --lora-rank; add it"
  elseif args.export_adapter and not lora.rank then
    check.fail "--export-adapter needs --lora-rank; add it, or give --export"
  elseif args.export_dtype and not exports then
    check.fail "--export-dtype needs --export or --export-adapter; add one"
  elseif not (exports or args.save or args.resumed) then
    core.notice "without --export or --save, the result will not be kept"
  end
  return lora.rank and lora
end

return tuning
