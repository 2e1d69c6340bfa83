-- transformers' tokenizer classes. Of a tokenizer.json, each keeps only the vocabulary, the merges and perhaps the
-- template, and builds the rest from its settings.
local check = require "moonshard.check"
local components = require "moonshard.tokenizer.components"

---@class ms.tokenizer.Class
---@field model string the type of model that it takes
---@field defaults table its settings, where the folder is silent
---@field build fun(settings: table, file: table): table a tokenizer.json, with the options of its model
---@field template? fun(settings: table): string?, string? the tokens around a text, in place of the file's
---@field extras? fun(settings: table): string[] its other special tokens, where the folder lists none
---@field unlisted? fun(settings: table, added: ms.tokenizer.Added) adds its own, where the folder has no list
---@field plain_specials? boolean its special tokens take no space with them, whatever the folder says

---@type table<string, ms.tokenizer.Class>
local classes = {}

local MARK, END = components.MARK, "<|endoftext|>"
local QWEN_WORDS = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+]]
  .. [[|\s+(?!\S)|\s+]]

---@param settings table
---@return table
local function byte_level(settings)
  return {
    model = {},
    pre_tokenizer = { type = "ByteLevel", add_prefix_space = settings.add_prefix_space or false },
    decoder = { type = "ByteLevel" },
  }
end

classes.GPT2Tokenizer =
  { model = "BPE", defaults = { bos_token = END, eos_token = END, unk_token = END }, build = byte_level }

classes.GPTNeoXTokenizer = {
  model = "BPE",
  defaults = { bos_token = END, eos_token = END, unk_token = END, pad_token = "<|padding|>" },
  build = function(settings)
    local built = byte_level(settings)
    built.normalizer = { type = "NFC" }
    return built
  end,
  template = function(settings)
    return settings.add_bos_token and settings.bos_token, settings.add_eos_token and settings.eos_token
  end,
}

classes.Qwen2Tokenizer = {
  model = "BPE",
  defaults = { eos_token = END, unk_token = END, pad_token = END },
  plain_specials = true,
  build = function(settings)
    local built = byte_level(settings)
    local words = { type = "Split", pattern = { Regex = QWEN_WORDS }, behavior = "Isolated" }
    built.pre_tokenizer.use_regex = false
    built.normalizer = { type = "NFC" }
    built.pre_tokenizer = { type = "Sequence", pretokenizers = { words, built.pre_tokenizer } }
    return built
  end,
}

local ROBERTA = {
  bos_token = "<s>",
  eos_token = "</s>",
  unk_token = "<unk>",
  sep_token = "</s>",
  pad_token = "<pad>",
  cls_token = "<s>",
  mask_token = "<mask>",
}

---@param settings table
---@return string?, string?
local function cls_and_sep(settings)
  return settings.cls_token, settings.sep_token
end

classes.RobertaTokenizer = { model = "BPE", defaults = ROBERTA, build = byte_level, template = cls_and_sep }

classes.BertTokenizer = {
  model = "WordPiece",
  defaults = {
    do_lower_case = true,
    unk_token = "[UNK]",
    sep_token = "[SEP]",
    pad_token = "[PAD]",
    cls_token = "[CLS]",
    mask_token = "[MASK]",
  },
  build = function(settings)
    return {
      model = { unk_token = settings.unk_token, continuing_subword_prefix = "##", max_input_chars_per_word = 100 },
      normalizer = {
        type = "BertNormalizer",
        lowercase = settings.do_lower_case or false,
        strip_accents = settings.strip_accents,
        handle_chinese_chars = settings.tokenize_chinese_chars,
      },
      pre_tokenizer = { type = "BertPreTokenizer" },
      decoder = { type = "WordPiece", prefix = "##", cleanup = true },
    }
  end,
  template = cls_and_sep,
}
classes.DistilBertTokenizer = classes.BertTokenizer

---@param settings table
---@param scheme string where a space is put, if anywhere: before the first stretch of text, or before each
---@return table
local function llama(settings, scheme)
  local prefix = settings.add_prefix_space ~= false
  scheme = prefix and scheme or "never"
  return {
    model = { fuse_unk = true, byte_fallback = true },
    pre_tokenizer = { type = "Metaspace", replacement = MARK, prepend_scheme = scheme, split = false },
    decoder = components.piece_decoder(prefix),
  }
end

local LLAMA = { bos_token = "<s>", eos_token = "</s>", unk_token = "<unk>" }

classes.LlamaTokenizer = {
  model = "BPE",
  defaults = LLAMA,
  build = function(settings)
    return llama(settings, settings.legacy and "always" or "first")
  end,
}

classes.CodeLlamaTokenizer = {
  model = "BPE",
  defaults = LLAMA,
  build = function(settings)
    local built = llama(settings, "first")
    built.model.unk_token, built.decoder = settings.unk_token, components.piece_decoder(true)
    return built
  end,
  template = function(settings)
    return settings.bos_token, nil
  end,
  extras = function()
    return { "▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>", "<FILL_ME>" }
  end,
}

classes.GemmaTokenizer = {
  model = "BPE",
  defaults = {
    bos_token = "<bos>",
    eos_token = "<eos>",
    unk_token = "<unk>",
    pad_token = "<pad>",
    mask_token = "<mask>",
  },
  build = function(settings)
    return {
      model = { fuse_unk = true, byte_fallback = true, unk_token = settings.unk_token },
      normalizer = { type = "Replace", pattern = { String = " " }, content = MARK },
      decoder = components.piece_decoder(false),
    }
  end,
}

---@param file table
---@param unknown integer
---@param scheme string
---@return table
local function unigram(file, unknown, scheme)
  local marks = { type = "Metaspace", replacement = MARK, prepend_scheme = scheme }
  local built = { model = { unk_id = unknown, exact_scores = true }, decoder = marks }
  built.pre_tokenizer = { type = "Sequence", pretokenizers = { { type = "WhitespaceSplit" }, marks } }
  for _, step in ipairs(components.flat(file.normalizer)) do
    if step.type == "Precompiled" then
      built.normalizer = built.normalizer or step
    end
  end
  return built
end

classes.T5Tokenizer = {
  model = "Unigram",
  defaults = { eos_token = "</s>", unk_token = "<unk>", pad_token = "<pad>", extra_ids = 100 },
  build = function(_, file)
    return unigram(file, 2, "always")
  end,
  template = function(settings)
    return nil, settings.eos_token
  end,
  extras = function(settings)
    local list, count = {}, settings.extra_ids or 0
    for i = 1, check.argument("tokenizer_config.json", "extra_ids", count, { "integer", min = 0, max = 1 << 20 }) do
      list[i] = ("<extra_id_%d>"):format(i - 1)
    end
    return list
  end,
}

classes.XLMRobertaTokenizer = {
  model = "Unigram",
  defaults = ROBERTA,
  build = function(settings, file)
    return unigram(file, 3, settings.add_prefix_space == false and "never" or "always")
  end,
  template = function(settings)
    return settings.bos_token, settings.eos_token
  end,
}

return classes
