-- What the environment says of Hugging Face's hub, read as huggingface_hub reads it.
local check = require "moonshard.check"
local core = require "moonshard.core"

local settings = {}

---@param ... string names
---@return string? value of the first that is set and not empty
---@return string? name
function settings.variable(...)
  for _, name in ipairs { ... } do
    local value = os.getenv(name)
    if value and value ~= "" then
      return value, name
    end
  end
end

---@param path string
---@return string path with ~, $NAME and ${NAME} filled in, as they are not by a Dockerfile or an .env file
local function expanded(path)
  local filled = path:gsub("^~%f[/\0]", "${HOME}"):gsub("%${([%w_]+)}", os.getenv):gsub("%$([%w_]+)", os.getenv)
  return (filled:gsub("(.)/+$", "%1"))
end

---@param name string in Hugging Face's folder
---@param ... string variables that name another place for it
---@return string? path nil if there is no home either
local function place(name, ...)
  local own, home = settings.variable(...), settings.variable "HF_HOME"
  local caches = settings.variable "XDG_CACHE_HOME" or settings.variable "HOME" and "~/.cache"
  home = home or caches and expanded(caches) .. "/huggingface"
  return own and expanded(own) or home and expanded(home) .. "/" .. name
end

---@return string? folder
function settings.cache()
  return place("hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
end

local TRUE = { ["1"] = true, on = true, yes = true, ["true"] = true }

---@param ... string names
---@return string? name of the first that is set, if it says yes
local function switch(...)
  local value, name = settings.variable(...)
  return value and TRUE[value:lower()] and name or nil
end

---@return string? name of the variable that forbids the network
function settings.offline()
  return switch("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
end

---@return string url with no slash at its end
function settings.endpoint()
  local url = (settings.variable "HF_ENDPOINT" or "https://huggingface.co"):gsub("/+$", "")
  if not url:find "^https?://[^/]" or url:find "[%c%s?#]" then
    check.fail "HF_ENDPOINT should be an address such as https://huggingface.co"
  end
  return url
end

local MOST_TOKEN_BYTES = 1 << 14

---@return string? token
---@return string? origin such as "HF_TOKEN", for messages
function settings.token()
  if switch "HF_HUB_DISABLE_IMPLICIT_TOKEN" then
    return nil
  end
  local text, origin = settings.variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
  local path = place("token", "HF_TOKEN_PATH")
  if not text and path and core.stat(path) then
    text, origin = core.read_file(path, MOST_TOKEN_BYTES), ("'%s'"):format(path)
  end
  local token = (text or ""):gsub("^\u{FEFF}", ""):match "^%s*(.-)%s*$"
  if token:find "[^!-~]" then
    check.fail("%s holds more than a token: it has spaces, line breaks or non-ASCII characters", origin)
  end
  return token ~= "" and token or nil, origin
end

return settings
