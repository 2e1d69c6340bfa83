-- The components of a tokenizer.json, as Lua sees them. Whether they are well formed is for the loader in C.
local json = require "moonshard.json"

local components = { MARK = "▁" } -- SentencePiece's space
components.TOKEN_FLAGS = { "special", "single_word", "lstrip", "rstrip", "normalized" }

---@param strip boolean whether it drops the space that was put before the text
---@return table decoder of SentencePiece's tokens
function components.piece_decoder(strip)
  local steps = { { type = "Replace", pattern = { String = components.MARK }, content = " " } }
  steps[2], steps[3] = { type = "ByteFallback" }, { type = "Fuse" }
  steps[4] = strip and { type = "Strip", content = " ", start = 1, stop = 0 } or nil
  return { type = "Sequence", decoders = steps }
end

---A component's steps, without the Sequences around them.
---@param component any
---@param list? table[] to add to
---@return table[] list
function components.flat(component, list)
  list = list or json.array()
  if type(component) ~= "table" then
    return list
  end
  local steps = component.normalizers or component.pretokenizers or component.decoders
  if component.type ~= "Sequence" or type(steps) ~= "table" then
    list[#list + 1] = component
    return list
  end
  for _, step in ipairs(steps) do
    components.flat(step, list)
  end
  return list
end

-- Fields that hold when they are left out, and those that change no id.
local DEFAULTS = {
  BertNormalizer = { clean_text = true, handle_chinese_chars = true, lowercase = true },
  ByteLevel = { add_prefix_space = true, use_regex = true },
  Metaspace = { add_prefix_space = true, prepend_scheme = "always", split = true },
  Split = { invert = false },
}
local IDLE = { trim_offsets = true, str_rep = true }

---A component as text that is the same whichever release of `tokenizers` wrote it.
---@param component any
---@return string
function components.canonical(component)
  local steps = components.flat(component)
  for i, step in ipairs(steps) do
    steps[i] = {}
    for key, value in pairs(step) do
      if value ~= json.null and not IDLE[key] and value ~= (DEFAULTS[step.type] or {})[key] then
        steps[i][key] = value
      end
    end
  end
  return json.encode(steps)
end

return components
