-- Joins the pipeline stages of a Megatron checkpoint, under one spelling of its keys.
local ms = require "moonshard.base"
local sorted = require "moonshard.sorted"

local stages = {}

-- Patterns and their replacements, which bring every release's keys to those of the families' tables.
local SPELLINGS = {
  { "^module%.", "" },
  { "^decoder%.", "" },
  { "^language_model%.", "" },
  { "^encoder%.", "" },
  { "^transformer%.", "" },
  { "^word_embeddings_for_head%.", "output_layer." },
  { "%.attention%.", ".self_attention." },
  { "%.self_attention%.linear_qkv%.layer_norm_", ".input_norm." },
  { "%.mlp%.linear_fc1%.layer_norm_", ".post_attention_norm." },
  { "%.pre_mlp_layernorm%.", ".post_attention_norm." },
  { "_layernorm%.", "_norm." },
  { "^lm_head%.layernorm%.", "lm_head.norm." },
  { "%.linear_qkv%.", ".query_key_value." },
  { "%.linear_proj%.", ".dense." },
  { "%.linear_fc1%.", ".dense_h_to_4h." },
  { "%.linear_fc2%.", ".dense_4h_to_h." },
}

---@class ms.formats.Found
---@field view ms.formats.View
---@field origin string its key and its file
---@field shape integer[]

---Sorts a file's parameters by virtual stage. Optimizer state and buffers are left out.
---@param shard ms.formats.Shard
---@return table<integer, table<string, ms.formats.Found>> chunks from 0
local function chunks_of(shard)
  local chunks = {}
  for key, view in ms.sorted_pairs(shard.views) do
    local chunk, name = key:match "^model(%d?%d?%d?)%.(.*)$"
    if not name and key:find "^language_model%." then -- a model's state, saved by itself
      chunk, name = "", key
    end
    if name and not name:find "_extra_state$" and not name:find "%.inv_freq$" then
      for _, spelling in ipairs(SPELLINGS) do
        name = name:gsub(spelling[1], spelling[2])
      end
      local number = tonumber(chunk) or 0
      chunks[number] = chunks[number] or {}
      chunks[number][name] = { view = view, shape = view.shape, origin = ("%s in %s"):format(key, shard.name) }
    end
  end
  return chunks
end

---One tensor rank's share of the whole model. Layers count from 0 in every chunk and in each of T5's two stacks, and a
---chunk goes round all of the pipeline's ranks before the next one starts. Of a tied table's copies the first is kept.
---@param shards_by_stage ms.formats.Shard[][]
---@param rank integer
---@return table<string, ms.formats.Found> tensors
---@return table<string, integer> layers by the prefix of their stack
---@return integer chunks
function stages.join(shards_by_stage, rank)
  local held, last = {}, 0
  for p, shards in ipairs(shards_by_stage) do
    held[p] = chunks_of(shards[rank])
    last = math.max(last, 0, table.unpack(sorted.keys(held[p])))
  end
  local tensors, layers = {}, { [""] = 0, ["decoder."] = 0 }
  for chunk = 0, last do
    for _, chunks in ipairs(held) do
      local before = { [""] = layers[""], ["decoder."] = layers["decoder."] }
      for name, found in pairs(chunks[chunk] or {}) do
        local stack, layer, rest = name:match "^(.-)layers%.(%d%d?%d?%d?)(%..*)$"
        if before[stack] then
          layers[stack] = math.max(layers[stack], before[stack] + tonumber(layer) + 1)
          name = stack .. "layers." .. before[stack] + tonumber(layer) .. rest
        end
        tensors[name] = tensors[name] or found
      end
    end
  end
  return tensors, layers, last + 1
end

return stages
