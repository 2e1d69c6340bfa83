-- Requests to the hub, or to its mirror at HF_ENDPOINT: redirects, the token, patience, and what a refusal means.
local check = require "moonshard.check"
local core = require "moonshard.core"
local json = require "moonshard.json"
local settings = require "moonshard.hub.settings"

---@class ms.hub.Native what bindings/cli/download.c gives the command
---@field connect fun(): any
---@field digest fun(kind: "sha256"|"sha1"): any
---@field sync fun(file: file*): boolean?, string?
---@field link fun(target: string, path: string)
---@field free_space fun(folder: string): number?
---@field sleep fun(seconds: number)
---@field version string

---@class ms.hub.Client
---@field endpoint string
---@field private native ms.hub.Native
---@field private name ms.hub.Name
---@field private connection any
---@field private was_reached? boolean so a failure to connect is likely to pass
---@field private token? string
---@field private token_origin? string
local Client = {}
Client.__index = Client

local MOST_REDIRECTS, MOST_FAILURES, LONGEST_PAUSE = 10, 5, 300
local MOST_JSON_BYTES, MOST_OTHER_BYTES = 64 << 20, 1 << 20

---@param native ms.hub.Native
---@param name ms.hub.Name the model that is asked for
---@return ms.hub.Client client for <close>
function Client.new(native, name)
  local self = setmetatable({ native = native, name = name }, Client)
  self.endpoint = settings.endpoint()
  self.token, self.token_origin = settings.token()
  self.connection = native.connect()
  return self
end

function Client:__close()
  local _ <close> = self.connection
end

---@param text string
---@return string text as one part of a URL's path
function Client.escaped(text)
  return (text:gsub("[^%w_.~-]", function(byte)
    return ("%%%02X"):format(byte:byte())
  end))
end

---@param url string
---@return string host without the password or the signature that the rest may hold
local function host_of(url)
  return (url:match "^%a+://([^/?#]*)":gsub("^.*@", ""))
end

---A server's words as one line, without the token, which it may quote.
---@param text string
---@return string
function Client:shown(text)
  text = self.token and text:gsub(self.token:gsub("%p", "%%%0"), "***") or text
  return (text:sub(1, 300):gsub("[^ -~]", "?"))
end

---@private
---@param url string
---@param offset integer
function Client:start(url, offset)
  local seconds = tonumber(settings.variable "HF_HUB_DOWNLOAD_TIMEOUT" or "") or 30
  local request = {
    url = url,
    agent = "moonshard/" .. self.native.version,
    patience = math.ceil(math.min(math.max(seconds, 1), 86400)),
    ca_file = settings.variable("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    ca_folder = settings.variable "SSL_CERT_DIR",
    proxy = url:find "^http:" and settings.variable("http_proxy", "HTTP_PROXY") or nil, -- libcurl reads all the others
  }
  local origin = self.endpoint:match "^%a+://[^/]*" .. "/"
  if self.token and url:sub(1, #origin) == origin then
    request[#request + 1] = "Authorization: Bearer " .. self.token
  end
  if offset > 0 then
    request[#request + 1] = ("Range: bytes=%d-"):format(offset)
  end
  self.connection:get(request)
end

---@class ms.hub.Response
---@field host string
---@field status integer
---@field headers table<string, string> by their names in lower case
---@field location? string
---@field broken? string why it did not arrive whole

---@class ms.hub.Sink takes the body of a response that succeeds
---@field offset fun(): integer where the next attempt should start
---@field begin fun(response: ms.hub.Response)
---@field write fun(bytes: string)

---@private
---@param url string
---@return ms.hub.Response
function Client:response(url)
  local status, text, location = self.connection:head()
  local headers = {}
  for name, value in text:gmatch "\n([%w-]+):[ \t]*([^\r\n]*)" do
    headers[name:lower()] = value
  end
  return { host = self:shown(host_of(url)), status = status, headers = headers, location = location }
end

---@param response ms.hub.Response
---@return boolean
local function succeeds(response)
  return response.status == 200 or response.status == 206
end

---@private
---@param url string
---@param sink ms.hub.Sink
---@return ms.hub.Response
function Client:exchange(url, sink)
  self:start(url, sink.offset())
  local wanted, dropped = nil, 0
  while dropped <= MOST_OTHER_BYTES do
    local bytes, broken, is_about_certificates = self.connection:read()
    if is_about_certificates then
      local message = "cannot trust %s: %s; set SSL_CERT_FILE to the file of your system's or your proxy's certificates"
      check.fail(message, self:response(url).host, self:shown(broken))
    elseif wanted == nil and bytes ~= "" and not broken then
      local response = self:response(url)
      wanted = succeeds(response)
      if wanted then
        sink.begin(response)
      end
    end
    if not bytes then
      local response = self:response(url)
      response.broken = broken and self:shown(broken)
      return response
    elseif wanted then
      sink.write(bytes)
    else
      dropped = dropped + #bytes
    end
  end
  return self:response(url)
end

---Raises unless a response to `from` may send us on to `url`.
---@param from string
---@param url string
function Client:check_next(from, url)
  if not (url:find "^https://" or url:find "^http://" and from:find "^http://") then
    local message = "%s redirects to an address that starts with '%s', and only https is allowed"
    check.fail(message, self:shown(host_of(from)), self:shown(url:match "^[^:/]*"))
  end
end

---@private
---@param url string
---@param sink ms.hub.Sink
---@return ms.hub.Response
function Client:follow(url, sink)
  for _ = 0, MOST_REDIRECTS do
    local response = self:exchange(url, sink)
    local location = response.location
    if not location then
      return response
    end
    self:check_next(url, location)
    url = location
  end
  return check.fail("%s redirects more than %d times", self:shown(host_of(url)), MOST_REDIRECTS)
end

---@return string advice on the token
function Client:token_advice()
  if self.token then
    return ("see that the token in %s is valid and may read it"):format(self.token_origin)
  end
  return "set HF_TOKEN to a token that may read it"
end

function Client:refuse_gated()
  local page = ("%s/%s"):format(self.endpoint:gsub("//[^/]*@", "//"), self.name.id)
  check.fail("'%s' is gated: accept its terms at %s, and %s", self.name.id, page, self:token_advice())
end

---@private
---@param response ms.hub.Response
---@param what string
function Client:refuse(response, what)
  local code, status, id = response.headers["x-error-code"], response.status, self.name.id
  local said = response.headers["x-error-message"]
  local answer = ("%s answers %d%s"):format(response.host, status, said and ": " .. self:shown(said) or "")
  if response.broken then
    local message = "cannot get %s from %s: %s; check the network, HF_ENDPOINT and any proxy, and try again"
    check.fail(message, what, response.host, response.broken)
  elseif code == "GatedRepo" then
    self:refuse_gated()
  elseif code == "RevisionNotFound" then
    check.fail("'%s' has no branch, tag or commit '%s'", id, self.name.revision)
  elseif code == "RepoNotFound" or not code and what == "the model" and status >= 401 and status <= 404 then
    local message = "there is no model '%s', or it is private (%s); check the name, or %s"
    check.fail(message, self.name.text, answer, self:token_advice())
  elseif status == 401 or status == 403 then
    check.fail("access to %s of '%s' is denied (%s); %s", what, id, answer, self:token_advice())
  end
  check.fail("cannot get %s: %s; try again later", what, answer)
end

---Gives a body to a sink, or raises. It tries again if the server is busy or a transfer breaks off, until five
---attempts in a row have brought nothing.
---@param url string
---@param what string for messages
---@param sink ms.hub.Sink
---@return ms.hub.Response
function Client:get(url, what, sink)
  local failures, furthest = 0, sink.offset()
  while true do
    local response = self:follow(url, sink)
    if succeeds(response) and not response.broken then
      self.was_reached = true
      return response
    end
    failures, furthest = sink.offset() > furthest and 0 or failures + 1, math.max(furthest, sink.offset())
    local is_busy = response.status == 429 or response.status >= 500
    if failures == MOST_FAILURES or not (is_busy or response.broken and self.was_reached) then
      self:refuse(response, what)
    end
    local asked = tonumber((response.headers["retry-after"] or ""):match "^%d+$")
    local pause = math.min(asked or (1 << failures) - 1, LONGEST_PAUSE)
    local reason = response.broken or ("it answers %d"):format(response.status)
    core.notice(("%s: %s; trying again in %d s"):format(response.host, reason, pause))
    self.native.sleep(pause)
  end
end

---@param url string
---@param what string
---@return table value
---@return table<string, string> headers
function Client:json(url, what)
  local pieces, size, sink = {}, 0, {}
  function sink.offset()
    return 0
  end
  function sink.begin()
    pieces, size = {}, 0
  end
  function sink.write(bytes)
    pieces[#pieces + 1], size = bytes, size + #bytes
    if size > MOST_JSON_BYTES then
      check.fail("the hub's answer about %s is over %d MiB; check HF_ENDPOINT", what, MOST_JSON_BYTES >> 20)
    end
  end
  local response = self:get(url, what, sink)
  local is_json, value = pcall(json.decode, table.concat(pieces))
  if not is_json or type(value) ~= "table" then
    check.fail("%s does not answer as a hub does, with JSON; check HF_ENDPOINT and any proxy", response.host)
  end
  return value, response.headers
end

return Client
