-- The tensors of a distributed checkpoint of PyTorch. Each lies in chunks, and a chunk is opened only when it is read.
local check = require "moonshard.check"
local core = require "moonshard.core"
local parts = require "moonshard.formats.parts"
local torch = require "moonshard.formats.torch"

---@class ms.formats.Chunk
---@field at integer[] from 0
---@field shape integer[]
---@field file? string
---@field start integer
---@field bytes integer

---@class ms.formats.Chunks
---@field folder string
---@field items table<string, { dtype: string?, shape: integer[], unflattened: integer[]?, chunks: ms.formats.Chunk[] }>
---@field private used ms.formats.Chunk[] all that were asked for
---@field private sizes table<string, integer> of the files
---@field private current? { chunk: ms.formats.Chunk, file: any, views: table, values: table } the one that is open
local Chunks = {}
Chunks.__index = Chunks

Chunks.INDEX = ".metadata"

---@param folder string
---@return ms.formats.Chunks
function Chunks.new(folder)
  local items = core.torch_index(folder .. "/" .. Chunks.INDEX)
  return setmetatable({ folder = folder, items = items, used = {}, sizes = {} }, Chunks)
end

function Chunks:close()
  if self.current then
    self.current.file:close()
    self.current = nil
  end
end

---@package
---@param chunk ms.formats.Chunk
---@return { file: any, views: table<string, ms.formats.View>, values: table<string, any> } opened until the next is
function Chunks:open(chunk)
  if not self.current or self.current.chunk ~= chunk then
    self:close()
    local file, views, values = torch.open(self.folder .. "/" .. chunk.file, chunk.start, chunk.bytes)
    self.current = { chunk = chunk, file = file, views = views, values = values }
  end
  return self.current
end

---Checks the checksums of all that was asked for.
---@return boolean checked
function Chunks:verify()
  local checked = true
  for _, chunk in ipairs(self.used) do
    checked = self:open(chunk).file:verify() and checked
  end
  return checked
end

---Finds a partial copy before any rank has begun to read.
---@private
---@param name string
---@param chunk ms.formats.Chunk
function Chunks:claim(name, chunk)
  if not chunk.file or chunk.bytes < parts.elements(chunk.shape) then
    check.fail("'%s/%s' is damaged: it has no valid location for a chunk of %s", self.folder, Chunks.INDEX, name)
  end
  local path = self.folder .. "/" .. chunk.file
  if not self.sizes[path] then
    local about = core.stat(path)
      or check.fail("'%s' is missing, and holds a part of %s; copy the files of every rank", path, name)
    self.sizes[path] = about.size
  end
  if self.sizes[path] < chunk.start + chunk.bytes then
    local message = "'%s' has %d bytes, but %s extends to byte %d; it may be a partial copy"
    check.fail(message, path, self.sizes[path], name, chunk.start + chunk.bytes)
  end
  self.used[#self.used + 1] = chunk
end

---@param name string of a pickled object
---@return table<string, any> values as torch.open names them
function Chunks:object(name)
  local chunk = self.items[name].chunks[1] or { shape = {} }
  self:claim(name, chunk)
  return self:open(chunk).values
end

---What a chunk holds. Axes of size 1 may be left out of it.
---@package
---@param name string
---@param chunk ms.formats.Chunk
---@return ms.formats.View
function Chunks:view(name, chunk)
  local stored, dtype = self:open(chunk).views[""], self.items[name].dtype
  local view = stored and stored.dtype == dtype and torch.unsqueezed(stored, chunk.shape) or nil
  if not view then
    local message = "'%s/%s' should hold %s%s of %s at byte %d; it may come from another save"
    check.fail(message, self.folder, chunk.file, dtype, check.shape_text(chunk.shape), name, chunk.start)
  end
  return view --[[@as ms.formats.View]]
end

---Megatron can cut a tensor into equal blocks, and store any run of a block's elements. A run is a few boxes.
---@param piece ms.formats.Piece [1, ..., 1, elements], at the block's place in the grid
---@param block integer[] its shape
---@param into ms.formats.Piece[]
local function unflatten(piece, block, into)
  local start, steps = piece.at[#block + 1], {}
  local place, stop = start, start + piece.shape[#block + 1]
  for d = #block, 1, -1 do
    steps[d] = d == #block and 1 or steps[d + 1] * block[d + 1]
  end
  while place < stop do
    local at, shape, skip, elements = {}, {}, place - start, nil
    for d, size in ipairs(block) do
      local index = place // steps[d] % size
      at[d], shape[d] = piece.at[d] * size + index, elements and size or 1
      if not elements and place % steps[d] == 0 and steps[d] <= stop - place then
        shape[d] = math.min((stop - place) // steps[d], size - index)
        elements = shape[d] * steps[d]
      end
    end
    local function open()
      return torch.unflattened(piece.open(), skip, shape, steps)
    end
    into[#into + 1], place = { at = at, shape = shape, open = open }, place + elements
  end
end

---@param grid integer[] the blocks along each axis, and then the elements of one
---@param shape integer[]
---@return integer[]? block
local function block_of(grid, shape)
  local block = {}
  for d, size in ipairs(shape) do
    if (grid[d] or 0) == 0 or size % grid[d] ~= 0 then
      return nil
    end
    block[d] = size // grid[d]
  end
  return #grid == #shape + 1 and parts.elements(block) == grid[#grid] and block or nil
end

---Whether the pieces fill a view with no gap or overlap. They do just if their corners, each with its sign, add up to
---those of the whole.
---@param view ms.formats.View
---@return boolean
function Chunks.is_whole(view)
  local sums = {}
  local function add(box, d, corner, sign)
    if d > #box.shape then
      sums[corner] = sums[corner] ~= -sign and (sums[corner] or 0) + sign or nil
    else
      local at = box.at and box.at[d] or 0
      add(box, d + 1, corner .. " " .. at, sign)
      add(box, d + 1, corner .. " " .. at + box.shape[d], -sign)
    end
  end
  add(view, 1, "", -1)
  for _, piece in ipairs(view.pieces) do
    add(piece, 1, "", 1)
  end
  return next(sums) == nil
end

---@param name string
---@return ms.formats.View view made of pieces, which may not fill it
function Chunks:tensor(name)
  local item, pieces = self.items[name], {}
  local block = item.unflattened and block_of(item.shape, item.unflattened)
  if item.unflattened and not block then
    check.fail("'%s/%s' is damaged: the blocks of %s do not make up its shape", self.folder, Chunks.INDEX, name)
  end
  for _, chunk in ipairs(item.chunks) do
    self:claim(name, chunk)
    local function open()
      return self:view(name, chunk)
    end
    local piece = { at = chunk.at, shape = chunk.shape, open = open }
    if block then
      unflatten(piece, block, pieces)
    else
      pieces[#pieces + 1] = piece
    end
  end
  return { dtype = item.dtype, shape = item.unflattened or item.shape, pieces = pieces }
end

return Chunks
