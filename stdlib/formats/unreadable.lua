-- Stored models that we can name but not read. To take one for an empty folder would start a run from scratch, or write
-- saves over it.
local check = require "moonshard.check"
local core = require "moonshard.core"

local unreadable = {}

local AS_SAFETENSORS = "give the model in Hugging Face's format, as config.json and model.safetensors"

-- What each is, a way out, and patterns of the names that show it. The first that fits is named.
local KINDS = {
  {
    "an unfinished download",
    "download the model again",
    { "%.incomplete$", "%.part$", "%.crdownload$", "%.aria2$", "%.download$" },
  },
  {
    "a distributed checkpoint of PyTorch",
    "if Megatron wrote it with --ckpt-format torch_dist, it lacks metadata.json, so the save or its copy is unfinished",
    { "^%.metadata$", "%.distcp$", "^common%.pt$" },
  },
  {
    "a DeepSpeed checkpoint",
    "export it with the program that trained it",
    { "_model_states%.pt$", "^global_step%d+$", "^zero_to_fp32%.py$" },
  },
  {
    "Megatron iterations without latest_checkpointed_iteration.txt",
    "give one iteration's folder",
    { "^iter_%d+$" },
  },
  { "checkpoints of transformers' Trainer", "give one checkpoint's folder", { "^checkpoint%-%d+$" } },
  { "a cached Hugging Face model with no main revision", "give one of its snapshots", { "^snapshots$" } },
  { "a GGUF model", AS_SAFETENSORS, { "%.gguf$", "%.ggml$" } },
  { "an ONNX model", AS_SAFETENSORS, { "%.onnx$" } },
  { "Flax weights", AS_SAFETENSORS, { "^flax_model.*%.msgpack", "^_CHECKPOINT_METADATA$" } },
  {
    "TensorFlow weights",
    AS_SAFETENSORS,
    { "^tf_model.*%.h5", "%.weights%.h5$", "%.keras$", "%.tflite$", "^saved_model%.pb$", "%.data%-%d+%-of%-%d+$" },
  },
  { "Paddle weights", AS_SAFETENSORS, { "%.pdparams$" } },
  { "a NeMo model", AS_SAFETENSORS, { "%.nemo$" } },
  { "a Llama in Meta's own format", AS_SAFETENSORS, { "^consolidated%.%d+%.pth$" } },
  {
    "shards of weights without their index",
    "give a folder that has every shard and their .index.json",
    { "^model%-%d+%-of%-%d+%.safetensors$", "^pytorch_model%-%d+%-of%-%d+%.bin$" },
  },
  { "weights under a file name that is not recognized", AS_SAFETENSORS, { "%.safetensors$", "_model.*%.bin$" } },
  { "a PyTorch file", "if Megatron wrote it, give the file itself", { "%.pth?$", "%.ckpt$" } },
}

---@param names string[] of files
---@return string? title such as "a GGUF model (q4.gguf)"
---@return string? advice
function unreadable.among(names)
  for _, format in ipairs(KINDS) do
    for _, pattern in ipairs(format[3]) do
      for _, name in ipairs(names) do
        if name:find(pattern) then
          return ("%s (%s)"):format(format[1], name:gsub("%c", "?")), format[2]
        end
      end
    end
  end
end

---@param path string a folder, or one file
---@return string? title
---@return string? advice
function unreadable.find(path)
  local kind = (core.stat(path) or {}).kind
  if kind and kind ~= "folder" and path:find "%.distcp$" then
    return "one rank's shard of a distributed checkpoint", "give the folder that it is in"
  end
  return unreadable.among(kind == "folder" and core.list_folder(path) or { kind and path:match "[^/]*$" })
end

---Raises an error if the path holds such a model.
---@param path string
function unreadable.refuse(path)
  local title, advice = unreadable.find(path)
  if title then
    check.fail("'%s' holds %s, which Moonshard cannot read; %s", path, title, advice)
  end
end

return unreadable
