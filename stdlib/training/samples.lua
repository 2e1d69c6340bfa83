-- The samples that each family of models trains on, and the special tokens in them.
local datasets = require "moonshard.data"
local ms = require "moonshard.base"
local check = require "moonshard.check"
local specials = require "moonshard.tokenizer.specials"
local tokenizers = require "moonshard.training.flags.tokenizer"

local samples = {}

---The ids of a family's special tokens. Those that the tokenizer lacks get new ones, in Megatron's order.
---@param args table
---@param first integer the first new id
---@return integer[] ids
---@return integer added
function samples.special_ids(args, first)
  local ids, list, added = {}, specials.of(tokenizers.tokenizer(args), args.model, args.vocab_extra_ids, first)
  for i, special in ipairs(list) do
    ids[i] = special.id
  end
  return ids, added
end

---Without a tokenizer the data may be any ids, so new ones are the vocabulary's last.
---@param args table
---@return integer[]
local function placed_ids(args)
  local tokenizer = tokenizers.tokenizer(args)
  local _, added = samples.special_ids(args, 0)
  if added > 0 and tokenizer.size + added > args.vocab_size then
    local message = "a %s model needs %d special tokens that the tokenizer lacks, but its vocabulary of %d has no room "
      .. "after the tokenizer's %d; give its own tokenizer, or a larger --vocab-size"
    check.fail(message, args.model, added, args.vocab_size, tokenizer.size)
  end
  return (samples.special_ids(args, next(tokenizer.files) and tokenizer.size or args.vocab_size - added))
end

---Whether each row of a batch has to read on from the batch before.
---@param args table
---@return boolean
function samples.are_streams(args)
  return args.model == "rnn" or args.model == "xl" and (args.mem_length or 0) > 0
end

---Refuses the flags for data that the family would ignore or trip over.
---@param args table
function samples.check_flags(args)
  local hides = args.model == "bert" or args.model == "t5"
  for flag, applies in ms.sorted_pairs {
    ["reset-attention-mask"] = not hides,
    ["eod-mask-loss"] = not hides,
    pack = not hides and args.model ~= "rnn" and args.model ~= "xl",
    ["reset-position-ids"] = not hides and args.model ~= "rnn" and args.model ~= "xl",
  } do
    if args[flag:gsub("-", "_")] and not applies then
      check.fail("--%s has no meaning for a model of the family %s; leave it out", flag, args.model)
    end
  end
  local shortest = ({ bert = 5, t5 = 3 })[args.model] or 1
  if samples.are_streams(args) and (args.rampup_batch_size or args.data_path and #args.data_path > 1) then
    check.fail "this model carries state between batches, so it takes no blend and no --rampup-batch-size"
  elseif samples.are_streams(args) and args.batch_stages then
    check.fail "this model carries state between batches, so it takes no --step-batch-size-schedule"
  elseif args.fim_rate > 0 and (hides or args.pack or samples.are_streams(args)) then
    check.fail "--fim-rate is for a causal model whose samples are separate windows of text; leave it out"
  elseif args.given.fim_spm_rate and not args.given.fim_rate then
    check.fail "--fim-spm-rate has no effect without --fim-rate; add it, or leave this out"
  elseif args.seq_length < shortest then
    check.fail("--seq-length %d leaves no room beside the special tokens; give %d or more", args.seq_length, shortest)
  elseif args.model == "bert" and args.num_tokentypes == 1 and not args.bert_no_binary_head then
    check.fail "a sample has two segments, but the model has one token type; give 2, or --bert-no-binary-head"
  end
end

local RESTARTS = { [1] = "pass", [0] = "sample", [-1] = "never" }

---@param args table
---@param corpus ms.data.Corpus
---@param shuffle boolean
---@param rows integer the batch size
---@param long_pairs? string
---@return ms.data.Samples
function samples.of(args, corpus, shuffle, rows, long_pairs)
  local o = { length = args.seq_length, seed = args.seed, shuffle = shuffle, vocabulary = args.vocab_size }
  local loaded = args.loaded and args.loaded.model or {}
  if loaded.task == "sequence" then
    local message = "'%s' holds a classifier, not a language model; train it with classify, and apply it with label"
    check.fail(message, args.loaded.path)
  elseif loaded.masked_lm == false then
    local message = "'%s' holds a BERT with no masked-LM head, so it has no loss on plain text; train it with classify"
    check.fail(message, args.loaded.path)
  end
  local ids = placed_ids(args)
  if args.model == "bert" then
    o.pad, o.cls, o.sep, o.mask = table.unpack(ids)
    o.rate, o.short_rate, o.next_sentence = args.mask_prob, args.short_seq_prob, not args.bert_no_binary_head
    return datasets.masked(corpus, o)
  elseif corpus.apart then
    for _, flag in ipairs { "mask-prob", "mean-span-length", "eod-id" } do
      if args.given[flag:gsub("-", "_")] then
        check.fail("--%s is for text, but %s holds prompts and completions; leave it out", flag, corpus.name)
      end
    end
    o.start, o.eos, o.most_targets, o.long_pairs = ids[1], ids[2], args.decoder_seq_length, long_pairs
    return datasets.targets(corpus, o)
  elseif args.model == "t5" then
    o.start, o.eos, o.sentinels = ids[1], ids[2], table.move(ids, 3, #ids, 1, {})
    o.rate, o.mean_span, o.most_targets = args.mask_prob, args.mean_span_length, args.decoder_seq_length
    return datasets.spans(corpus, o)
  end
  o.eod, o.mask_eod, o.long_pairs, o.pack = args.eod_id, args.eod_mask_loss, long_pairs, args.pack
  o.reset_attention, o.reset_positions = args.reset_attention_mask, args.reset_position_ids
  if samples.are_streams(args) then
    o.streams, o.restart = rows, RESTARTS[args.persist_state]
  end
  if args.fim_rate > 0 and not corpus.blank then
    local fim = { rate = args.fim_rate, spm_rate = args.fim_spm_rate, seed = args.seed }
    fim.tokenizer = tokenizers.tokenizer(args)
    corpus = datasets.infilled(corpus, fim)
  end
  return datasets.samples(corpus, o)
end

return samples
