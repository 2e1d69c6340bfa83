-- moonshard download: the files of a published model that Moonshard reads, into Hugging Face's cache.
local Client = require "moonshard.hub.client"
local Snapshot = require "moonshard.hub.snapshot"
local cache = require "moonshard.hub.cache"
local check = require "moonshard.check"
local config = require "moonshard.formats.hf.config"
local listing = require "moonshard.hub.listing"
local ms = require "moonshard.base"
local reader = require "moonshard.training.flags.reader"
local rules = require "moonshard.training.flags.rules"
local settings = require "moonshard.hub.settings"
local sorted = require "moonshard.sorted"
local unreadable = require "moonshard.formats.unreadable"
local weights = require "moonshard.formats.hf.weights"

local COMMAND = {
  usage = "moonshard download ORG/NAME[@REVISION] [FLAGS...]",
  description = "Fetches a model into Hugging Face's cache, where --load ORG/NAME finds it, and prints its folder. "
    .. "It uses HF_TOKEN, HF_ENDPOINT, HF_HOME and HF_HUB_CACHE.",
  operands = { "ORG/NAME" },
  ignored = "",
  groups = {
    {
      "Flags",
      { "--revision", rules.TEXT, "A branch, tag or commit, as after @ (main)" },
      { "--no-weights", rules.SWITCH, "Only the settings and the tokenizer, which is enough for plan and --tokenizer" },
      { "--help -h", rules.SWITCH, "Show this text" },
    },
  },
}

---@param args table
---@return ms.hub.Name
local function name_of(args)
  local text = args.strays[1]
  if args.revision and text:find "@" then
    check.fail "give the revision once, after @ or with --revision"
  end
  text = args.revision and text .. "@" .. args.revision or text
  local message = "'%s' is not a model's name; give ORG/NAME, such as HuggingFaceTB/SmolLM2-135M-Instruct"
  return cache.parse(text) or error(check.fail(message, text))
end

---@param found ms.hub.Listing
---@param name ms.hub.Name
---@param client ms.hub.Client
---@return string[] names of the weights, or of their index, and of an adapter's
local function weights_of(found, name, client)
  local names = { listing.first(found, weights.NAMES) }
  names[#names + 1] = listing.first(found, weights.ADAPTER_NAMES)
  if not names[1] then
    local title = unreadable.among(sorted.keys(found.entries))
    local has = title and client:shown(title) .. ", which Moonshard cannot read" or "no weights"
    local message = "'%s' has %s; choose a model with model.safetensors or pytorch_model.bin, or add --no-weights"
    check.fail(message, name.text, has)
  end
  return names
end

---@param name ms.hub.Name
---@param wants_weights boolean
---@param native ms.hub.Native
---@return string snapshot
local function download(name, wants_weights, native)
  local client <close> = Client.new(native, name)
  local found = listing.fetch(client, name)
  local small, large = listing.settings(found), wants_weights and weights_of(found, name, client) or {}
  if not (small[1] or large[1]) then
    check.fail("'%s' has no config.json and no tokenizer", name.text)
  end
  local snapshot = Snapshot.new(name, found.commit, client, native)
  local function add(names)
    local files = {}
    for i, file in ipairs(names) do
      files[i] = listing.file(client, found, file)
    end
    snapshot:check_room(files)
    for _, file in ipairs(files) do
      snapshot:add(file)
    end
  end
  add(small) -- first, so that a snapshot with all of its weights is whole
  if found.entries["config.json"] and wants_weights then
    local is_known, problem = pcall(config.read, snapshot.path .. "/config.json")
    if not is_known then -- while Ctrl-C can still save the wait
      ms.notice(("Moonshard will not load this model: %s"):format(problem))
    end
  end
  add(large)
  add(large[1] and weights.shards(snapshot.path, large[1]) or {})
  local kept = not wants_weights and cache.look_up(name, "model")
  if kept and kept ~= snapshot.path then
    ms.notice(("'%s' still refers to the older commit, whose weights are in the cache"):format(name.text))
  else
    snapshot:finish()
  end
  return snapshot.path
end

---@param words string[]
---@param native ms.hub.Native
return function(words, native)
  local args = reader(words, COMMAND)
  if not args then
    return
  end
  local name, offline = name_of(args), settings.offline()
  if not offline then
    return ms.print(download(name, not args.no_weights, native))
  end
  local snapshot, problem = cache.look_up(name, args.no_weights and "config" or "model")
  if not snapshot then
    check.fail("%s forbids downloading '%s', and %s; unset it", offline, name.text, problem)
  end
  ms.notice(("%s is set, so the cached copy is used without checking for updates"):format(offline))
  ms.print(snapshot)
end
