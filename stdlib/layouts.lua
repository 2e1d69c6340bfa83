-- The sizes of a mesh: which ones a job can have, which ranks they group, and how they are written.
local check = require "moonshard.check"
local core = require "moonshard.core"

local layouts = {}

---@class ms.MeshSizes dp takes the remaining ranks
---@field tp integer
---@field cp integer
---@field ep integer a factor of dp
---@field pp integer

---@type table<string, integer> the ring ids of a mesh's groups
layouts.RINGS = core.mesh_rings()

---@param given table
---@return ms.MeshSizes sizes its own, or 1
function layouts.sizes(given)
  return { tp = given.tp or 1, cp = given.cp or 1, ep = given.ep or 1, pp = given.pp or 1 }
end

---@param groups ms.Mesh
---@return ms.MeshSizes
function layouts.of_mesh(groups)
  return { tp = groups.tp.size, cp = groups.cp.size, ep = groups.ep.size, pp = groups.pp.size }
end

---@param ranks integer
---@param sizes ms.MeshSizes
---@return integer
function layouts.dp(ranks, sizes)
  return ranks // (sizes.tp * sizes.cp * sizes.pp)
end

---@param rank integer
---@param ranks integer
---@param sizes ms.MeshSizes
---@return table<"tp"|"cp"|"ep"|"dp"|"pp", integer> place that rank's on each axis
function layouts.coordinates(rank, ranks, sizes)
  local place = {}
  for _, axis in ipairs { "tp", "cp", "ep", "dp", "pp" } do
    for i, member in ipairs(core.ring_members(layouts.RINGS[axis], sizes, ranks, rank)) do
      if member == rank then
        place[axis] = i - 1
      end
    end
  end
  return place
end

---@param name string of one of a mesh's groups
---@param ranks integer
---@param sizes ms.MeshSizes
---@return integer[] members of the group that has rank 0
function layouts.first_group(name, ranks, sizes)
  return core.ring_members(layouts.RINGS[name], sizes, ranks, 0)
end

---As in "tp = 2 x pp = 1". cp and ep are left out where they are 1.
---@param sizes table
---@param separator string
---@return string
function layouts.listed(sizes, separator)
  local words = {}
  for _, name in ipairs { "tp", "cp", "pp", "ep" } do
    if name == "tp" or name == "pp" or (sizes[name] or 1) > 1 then
      words[#words + 1] = ("%s = %d"):format(name, sizes[name])
    end
  end
  return table.concat(words, separator)
end

---As in "tp 2 x cp 2 x pp 1 x dp 4 (ep 2)".
---@param ranks integer
---@param sizes ms.MeshSizes
---@return string
function layouts.text(ranks, sizes)
  local cp = sizes.cp > 1 and (" x cp %d"):format(sizes.cp) or ""
  local ep = sizes.ep > 1 and (" (ep %d)"):format(sizes.ep) or ""
  return ("tp %d%s x pp %d x dp %d%s"):format(sizes.tp, cp, sizes.pp, layouts.dp(ranks, sizes), ep)
end

---@param groups ms.Mesh
---@return string
function layouts.mesh_text(groups)
  return layouts.text(groups.world.size, layouts.of_mesh(groups))
end

---@param n integer
---@param most? integer
---@return integer[] divisors ascending
function layouts.divisors(n, most)
  local found = {}
  most = most or n
  for d = 1, math.floor(math.sqrt(n)) do
    if n % d == 0 then
      found[#found + 1] = d <= most and d or nil
      found[#found + 1] = d * d < n and n // d <= most and n // d or nil
    end
  end
  table.sort(found)
  return found
end

---Refuses sizes that the job's ranks cannot have.
---@param ranks integer
---@param sizes ms.MeshSizes
---@param dp? integer what the caller expects it to be
function layouts.check(ranks, sizes, dp)
  local product = layouts.listed({ tp = sizes.tp, cp = sizes.cp, pp = sizes.pp }, " x ")
  local replica, counted = (sizes.tp + 0.0) * sizes.cp * sizes.pp, check.counted(ranks, "rank")
  if dp and dp * replica ~= ranks then
    check.fail("ms.init: %s x dp = %d does not equal the job's %s; leave dp out, or change -n", product, dp, counted)
  elseif ranks % replica ~= 0 then
    local message = "%s does not divide the job's %s; start a multiple of %.0f ranks, such as with -n %.0f, or "
      .. "change those sizes"
    core.fail(message:format(product, counted, replica, replica * sizes.ep), "layout")
  end
  dp = layouts.dp(ranks, sizes)
  if dp % sizes.ep ~= 0 then
    local message = "ep = %d does not divide dp = %d, which is what %s leaves of the job's %s; ep can be %s "
      .. "here, or start a multiple of %.0f ranks"
    local choices = check.either(layouts.divisors(dp))
    core.fail(message:format(sizes.ep, dp, product, counted, choices, replica * sizes.ep), "layout")
  end
end

return layouts
