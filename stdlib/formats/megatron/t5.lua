-- Megatron's T5: two stacks of its GPT's layers, the second with attention to the first.
local gpt = require "moonshard.formats.megatron.gpt"
local mapping = require "moonshard.formats.mapping"
local rules = require "moonshard.formats.rules"
local tables = require "moonshard.tables"

local CROSS = "decoder.layers.#.inter_attention."

local stacks = {}
for _, row in ipairs(gpt.names) do
  if row[1]:find "#" then
    for stack, prefix in pairs { encoder = "", decoder = "decoder." } do
      local copy = { prefix .. row[1], split = row.split, by_head = row.by_head }
      for i = 2, #row do
        copy[i] = row[i]:gsub("^block", stack)
      end
      stacks[#stacks + 1] = copy
    end
  else
    stacks[#stacks + 1] = row
  end
end

---@type ms.formats.MegatronFamily
return {
  marks = { "decoder.layers.0.inter_attention.query.weight", "decoder.final_norm.weight" },
  names = tables.joined(stacks, {
    -- Megatron names a norm for the sublayer before it, and we for the one after.
    { "decoder.layers.#.post_attention_norm", "decoder#.cross_norm" },
    { "decoder.layers.#.post_inter_attention_norm", "decoder#.norm2" },
    { CROSS .. "query", "decoder#.cross.query", split = 1 },
    { CROSS .. "key_value", "decoder#.cross.key", "decoder#.cross.value", split = 1, by_head = true },
    { CROSS .. "dense", "decoder#.cross.out", split = 2 },
    { "final_norm", "encoder_norm" },
    { "decoder.final_norm", "decoder_norm" },
    { "lm_head", "head", split = 1 },
  }),

  model = function(saved)
    local o = saved:options_with("T5", { norm = "layer", positions = "learned", bias = true, tied = true })
    o.family, o.form = "t5", "megatron"
    o.decoder_layers = saved:get("decoder_num_layers", rules.count(saved.layers["decoder."]))
    return mapping.model(saved.where, o)
  end,
}
