---@meta _
-- What help says of the functions of `ms` that are written in C or made by others. It is read, never run.
-- luacheck: no unused
local ms = {}

---The device that programs run on.
---@return string name "cpu" or "cuda"
---@return string description
function ms.device() end

---The free memory of the device that programs run on.
---@return integer bytes
function ms.free_memory() end

---A monotonic clock.
---@return number seconds
function ms.time() end

---Writes a line on the error stream, from rank 0 only.
---@param text string
function ms.notice(text) end

---The code of the latest error that Moonshard raised, if `message` is or contains that error.
---@param message any as `pcall` gives it
---@return string? code such as "memory", "shape" or "interrupt"
function ms.error_code(message) end

---The standard library's text, by path.
---@return table<string, string>
function ms.sources() end

---A tensor from a number, nested tables or another tensor.
---@param data any
---@param dtype? string "float32" by default, or "bool" for booleans; ask for "int64" for ids
---@return ms.Tensor
function ms.tensor(data, dtype) end

---A tensor from a string, in the machine's byte order.
---@param bytes string
---@param shape? integer[] flat by default
---@param stored? string a dtype, or "uint8", "int8", "uint16", "int16", "uint32" or "float64"
---@param dtype? string of the result
---@return ms.Tensor
function ms.from_bytes(bytes, shape, stored, dtype) end

---This process's rank in the job, from 0.
---@return integer
function ms.rank() end

---How many ranks the job has.
---@return integer
function ms.world_size() end

---This process's rank on its host, from 0.
---@return integer
function ms.local_rank() end

---How many of the job's ranks are on this host.
---@return integer
function ms.local_size() end

---Random numbers from a normal distribution.
---@param shape integer[]
---@param options? { mean: number?, std: number?, dtype: string?, seed: integer?, name: string? }
---@return ms.Value
function ms.randn(shape, options) end

---Random numbers, uniform in [low, high), by default [0, 1).
---@param shape integer[]
---@param options? { low: number?, high: number?, dtype: string?, seed: integer?, name: string? }
---@return ms.Value
function ms.rand(shape, options) end

---Random integers, uniform in [low, high).
---@param shape integer[]
---@param options { low: integer?, high: integer, dtype: string?, seed: integer?, name: string? }
---@return ms.Value
function ms.randint(shape, options) end
