-- Yuan 2.0, as its fork of Megatron saves it.
local check = require "moonshard.check"
local config = require "moonshard.models.config"
local gpt = require "moonshard.formats.megatron.gpt"
local mapping = require "moonshard.formats.mapping"
local rules = require "moonshard.formats.rules"
local tables = require "moonshard.tables"

local ATTENTION = "layers.#.self_attention."

---@type ms.formats.MegatronFamily
return {
  marks = { "layers.0.self_attention.get_query_key.weight" },
  names = tables.joined(gpt.names, {
    { ATTENTION .. "lf_gate.conv1", "block#.filter.conv1", image = true },
    { ATTENTION .. "lf_gate.conv2", "block#.filter.conv2", image = true },
    { ATTENTION .. "lf_gate.output_norm", "block#.filter.norm" },
    { ATTENTION .. "get_query_key", "block#.attn.query", "block#.attn.key", split = 1, by_head = true },
    { ATTENTION .. "get_value", "block#.attn.value", split = 1 },
  }),

  model = function(saved)
    local o, groups = saved:options_with("Yuan 2.0", config.fixed "yuan"), saved:get("lf_conv2d_group", rules.size(1))
    if groups ~= 1 then
      check.fail("%s: lf_conv2d_group = %d is not implemented; only 1 is", saved.where, groups)
    end
    o.family = "yuan"
    if saved.args.use_flash_attn then
      o.attention_dropout = saved:get("flash_attn_drop", rules.rate(o.attention_dropout))
    end
    return mapping.model(saved.where, o)
  end,
}
