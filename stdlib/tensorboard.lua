-- Writes TensorBoard's event files.
local check = require "moonshard.check"
local core = require "moonshard.core"
local ms = require "moonshard.base"
local paths = require "moonshard.paths"
local sorted = require "moonshard.sorted"

local tensorboard = {}

local CRC32C = {}
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do
    crc = crc >> 1 ~ (crc & 1) * 0x82F63B78
  end
  CRC32C[byte] = crc
end

---The bytes, then their masked CRC-32C.
---@param bytes string
---@return string
local function checked(bytes)
  local crc = 0xFFFFFFFF
  for i = 1, #bytes do
    crc = crc >> 8 ~ CRC32C[(crc ~ bytes:byte(i)) & 0xFF]
  end
  crc = crc ~ 0xFFFFFFFF
  return bytes .. ("<I4"):pack((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)
end

-- An event is a protocol buffer, in which a field starts with its number and one of these.
local VARINT, DOUBLE, BYTES, FLOAT = 0, 1, 2, 5
local EVENT = { wall_time = 1, step = 2, file_version = 3, summary = 5, session_log = 7 }

---@param n integer
---@return string
local function varint(n)
  return n < 128 and string.char(n) or string.char(n & 127 | 128) .. varint(n >> 7)
end

---@param number integer
---@param kind integer
---@param value any
---@return string
local function field(number, kind, value)
  local payload = kind == VARINT and varint(value)
    or kind == BYTES and varint(#value) .. value
    or (kind == DOUBLE and "<d" or "<f"):pack(value)
  return varint(number << 3 | kind) .. payload
end

---One event file. Only rank 0's writes anything. A <close> variable closes it.
---@class ms.tensorboard.Writer
---@field path? string on rank 0
---@field package file? file*
---@field package closed? boolean
local Writer = { __name = "ms.tensorboard.Writer" }
Writer.__index = Writer

---@param self ms.tensorboard.Writer
---@param result any
---@param reason? string
---@return any result
local function need(self, result, reason)
  return result or check.fail("cannot write the event file '%s': %s", self.path, (tostring(reason):gsub("^.*: ", "")))
end

---@param self ms.tensorboard.Writer
---@param step integer
---@param what string the event's last field
local function add_event(self, step, what)
  local event = field(EVENT.wall_time, DOUBLE, core.wall_time())
    .. (step > 0 and field(EVENT.step, VARINT, step) or "")
    .. what
  need(self, self.file:write(checked(("<I8"):pack(#event)), checked(event)))
  need(self, self.file:flush())
end

local STEP = { "integer", min = 0 }

---Records numbers by name, as float32. Booleans count as 0 and 1, and strings are left out, so a step's result will do.
---@param step integer
---@param values table<string, number|boolean|string|ms.Tensor> a tensor must have one element
function Writer:scalars(step, values)
  if getmetatable(self) ~= Writer or self.closed then
    check.fail "scalars needs an open writer, as in ms.tensorboard.open(folder):scalars(step, { loss = loss })"
  end
  step = check.argument("scalars", "the step", step, STEP)
  local summary = {}
  for tag, value in sorted.pairs(check.argument("scalars", "the values", values, "table")) do
    if not utf8.len(check.argument("scalars", "each name", tag, "string")) then
      check.fail("scalars: the name %q is not UTF-8", tag)
    elseif type(value) ~= "number" then -- which may be NaN
      check.argument("scalars", ("'%s'"):format(tag), value, "number|boolean|string|tensor")
    end
    local number = value
    if check.is_tensor(value) then
      number = value:item()
    end
    if type(number) ~= "string" then
      number = number == true and 1 or number or 0
      table.insert(summary, field(1, BYTES, field(1, BYTES, tag) .. field(2, FLOAT, number)))
    end
  end
  if self.file then
    add_event(self, step, field(EVENT.summary, BYTES, table.concat(summary)))
  end
end

---Closes the file. Everything is written by then, since each call flushes.
function Writer:close()
  if self.file then
    self.file:close()
  end
  self.file, self.closed = nil, true
end
Writer.__close = Writer.close

check.entries(Writer)

---Starts a new event file in a folder, which is made if need be. TensorBoard shows a folder's files as one run.
---@param folder string
---@param options? { first_step: integer? } TensorBoard drops what earlier files hold from this step on
---@return ms.tensorboard.Writer
function tensorboard.open(folder, options)
  check.argument("tensorboard.open", "the folder", folder, "string")
  local first_step = check.options("tensorboard.open", options, { first_step = STEP }).first_step
  local self = setmetatable({}, Writer)
  if ms.rank() ~= 0 or paths.spared(folder) then
    return self
  end
  core.make_folders(folder)
  -- TensorBoard reads the files in the order of their names, so a new one must come last.
  local time = math.floor(core.wall_time())
  for _, name in ipairs(core.list_folder(folder)) do
    time = math.max(time, tonumber(name:match "^events%.out%.tfevents%.(%d%d%d%d%d%d%d%d%d%d)%." or -1) + 1)
  end
  self.path = ("%s/events.out.tfevents.%010d.%s.%d.0"):format(folder, time, core.host_and_process())
  self.file = need(self, io.open(self.path, "wb"))
  add_event(self, 0, field(EVENT.file_version, BYTES, "brain.Event:2"))
  if first_step then
    add_event(self, first_step, field(EVENT.session_log, BYTES, field(1, VARINT, 1))) -- status: START
  end
  return self
end

return check.entries(tensorboard)
