-- Schedules as data: their actions, their costs, and the checks that come before a run.
local blamed = require "tests.lua.blame"
local cut = require "moonshard.pipeline.cuts"
local ms = require "moonshard"
local read_schedule = require "moonshard.pipeline.simulate"
local t = require "tests.support"

local CHUNKS = { none = 2, gpipe = 1, ["1f1b"] = 1, interleaved = 2, ["zb-h1"] = 1, ["zb-v"] = 2 }
local LETTERS = { forward = "F", backward = "B", backward_input = "I", backward_weight = "W" }

local function simulate(name, size, microbatches)
  return ms.pipeline.simulate(name, { size = size, microbatches = microbatches, chunks = CHUNKS[name] })
end

-- In the papers' notation: chunks are a and b, and microbatches count from 0.
local function listing(name, size, microbatches)
  local lines = {}
  for r, tasks in ipairs(simulate(name, size, microbatches).tasks) do
    local words = {}
    for i, task in ipairs(tasks) do
      local chunk = CHUNKS[name] > 1 and ({ "a", "b" })[task.chunk] or ""
      words[i] = LETTERS[task.kind] .. chunk .. task.microbatch - 1
    end
    lines[r] = table.concat(words, " ")
  end
  return lines
end

t.test("1F1B and the interleaved schedule have Megatron's actions", function()
  t.equal(listing("1f1b", 4, 8), {
    "F0 F1 F2 F3 B0 F4 B1 F5 B2 F6 B3 F7 B4 B5 B6 B7",
    "F0 F1 F2 B0 F3 B1 F4 B2 F5 B3 F6 B4 F7 B5 B6 B7",
    "F0 F1 B0 F2 B1 F3 B2 F4 B3 F5 B4 F6 B5 F7 B6 B7",
    "F0 B0 F1 B1 F2 B2 F3 B3 F4 B4 F5 B5 F6 B6 F7 B7",
  })
  local first, last = "Fa0 Fa1 Fa2 Fa3 Fb0 ", " Bb7 Ba4 Ba5 Ba6 Ba7"
  t.equal(listing("interleaved", 4, 8), {
    first .. "Fb1 Fb2 Fb3 Fa4 Fa5 Fa6 Bb0 Fa7 Bb1 Fb4 Bb2 Fb5 Bb3 Fb6 Ba0 Fb7 Ba1 Ba2 Ba3 Bb4 Bb5 Bb6" .. last,
    first .. "Fb1 Fb2 Fb3 Fa4 Bb0 Fa5 Bb1 Fa6 Bb2 Fa7 Bb3 Fb4 Ba0 Fb5 Ba1 Fb6 Ba2 Fb7 Ba3 Bb4 Bb5 Bb6" .. last,
    first .. "Fb1 Fb2 Bb0 Fb3 Bb1 Fa4 Bb2 Fa5 Bb3 Fa6 Ba0 Fa7 Ba1 Fb4 Ba2 Fb5 Ba3 Fb6 Bb4 Fb7 Bb5 Bb6" .. last,
    first .. "Bb0 Fb1 Bb1 Fb2 Bb2 Fb3 Bb3 Fa4 Ba0 Fa5 Ba1 Fa6 Ba2 Fa7 Ba3 Fb4 Bb4 Fb5 Bb5 Fb6 Bb6 Fb7" .. last,
  })
end)

t.test("the zero-bubble schedules have the actions that their rules give", function()
  t.equal(listing("zb-h1", 3, 4), {
    "F0 F1 F2 I0 W0 F3 I1 W1 I2 W2 I3 W3",
    "F0 F1 I0 F2 I1 W0 F3 I2 W1 I3 W2 W3",
    "F0 I0 F1 I1 F2 I2 W0 F3 I3 W1 W2 W3",
  })
  t.equal(listing("zb-v", 2, 3), {
    "Fa0 Fa1 Fa2 Fb0 Ib0 Wb0 Fb1 Ib1 Wb1 Ia0 Wa0 Fb2 Ib2 Wb2 Ia1 Wa1 Ia2 Wa2",
    "Fa0 Fb0 Fa1 Fb1 Ib0 Wb0 Fa2 Ia0 Wa0 Fb2 Ib1 Wb1 Ia1 Ib2 Ia2 Wa1 Wb2 Wa2",
  })
  t.equal(simulate("zb-v", 4, 8).owners, { 0, 1, 2, 3, 3, 2, 1, 0 })
end)

t.test("idle shares and peaks of live microbatches are the published ones", function()
  for _, shape in ipairs { { 2, 4 }, { 4, 8 }, { 4, 16 }, { 8, 16 } } do
    local P, m = table.unpack(shape)
    local busy = { gpipe = m, ["1f1b"] = m, interleaved = 2 * m, ["zb-h1"] = 3 * m, ["zb-v"] = 6 * m }
    for name, time in pairs(busy) do
      local simulation = simulate(name, P, m)
      t.close(simulation.idle, (P - 1) / (time + P - 1), { atol = 1e-12 }, name)
      for p = 0, P - 1 do
        local peaks = { gpipe = m, ["1f1b"] = math.min(P - p, m), ["zb-h1"] = P, ["zb-v"] = 2 * P }
        peaks.interleaved = math.min(2 * (P - 1 - p) + P + 1, 2 * m)
        t.equal(simulation.peaks[p + 1], peaks[name], name)
      end
    end
    t.close(simulate("none", P, m).idle, (P - 1) / P, { atol = 1e-12 })
  end
end)

local function with_transfers(name, size, microbatches, in_series)
  local shape = { size = size, microbatches = microbatches, chunks = CHUNKS[name] }
  local simulation = read_schedule(ms.pipeline.schedules[name], shape)
  simulation.schedule:add_transfers(false, in_series)
  return simulation
end

-- Goes through all ranks' actions with starts that block, and follows what each box holds.
local function check_transfers(simulation, label)
  local lists, at, boxes, last = {}, {}, {}, #simulation.owners - 1
  for r = 1, #simulation.peaks do
    lists[r], at[r], boxes[r] = simulation.schedule:actions(r - 1), 1, {}
  end
  local function content(way, reader, microbatch)
    return 0 <= reader and reader <= last and ("%d for %d, %d"):format(way, reader, microbatch) or nil
  end
  local function step(r)
    local action, own = lists[r][at[r]], boxes[r]
    local way = action.kind:find "forward" and 1 or -1
    local made = content(way, action.stage + way, action.microbatch)
    if action.kind:find "^recv" then
      return false
    elseif action.kind:find "^send" then
      local to = simulation.owners[action.stage + way + 1] + 1
      local recv = lists[to][at[to]]
      if recv.kind ~= action.kind:gsub("send", "recv") or content(way, recv.stage, recv.microbatch) ~= made then
        return false
      end
      assert(own[action.outbox] == made, label .. ": sends another pass's box")
      assert(not boxes[to][recv.inbox], label .. ": receives into a box that is in use")
      own[action.outbox], boxes[to][recv.inbox], at[to] = "sent", made, at[to] + 1
    elseif action.kind ~= "backward_weight" then
      local wanted = content(way, action.stage - way, 1) and content(way, action.stage, action.microbatch)
      assert(own[action.inbox] == wanted, label .. ": reads another pass's box")
      assert((own[action.outbox] or "sent") == "sent", label .. ": fills a box that is in use")
      own[action.outbox], own[action.inbox] = made, nil
    end
    at[r] = at[r] + 1
    return true
  end
  repeat
    local moved, left = false, false
    for r = 1, #lists do
      while lists[r][at[r]] and step(r) do
        moved = true
      end
      left = left or lists[r][at[r]] ~= nil
    end
    assert(moved or not left, label .. " deadlocks")
  until not left
end

t.test("every schedule takes any count of microbatches, keeps its boxes apart, and ends where starts block", function()
  for name in pairs(CHUNKS) do
    for _, size in ipairs { 2, 3, 4, 7 } do
      for _, microbatches in ipairs { 1, 2, 3, 5, 8, 15 } do
        local label = ("%s %d %d"):format(name, size, microbatches)
        check_transfers(with_transfers(name, size, microbatches), label)
        check_transfers(with_transfers(name, size, microbatches, true), label .. " in series")
      end
    end
  end
end)

t.test("a send starts right after its pass, and a receive before the pass that its rank is then in", function()
  local words = {}
  for i, action in ipairs(with_transfers("1f1b", 2, 3).schedule:actions(1)) do
    words[i] = (LETTERS[action.kind] or action.kind:sub(1, 4)) .. action.microbatch
  end
  t.equal(table.concat(words, " "), "recv1 recv2 F1 B1 send1 F2 B2 send2 recv3 F3 B3 send3")
end)

-- When the last rank ends, if both ends of a transfer wait for each other and it takes no time.
local function end_with_blocking_starts(simulation)
  local costs, lists, at, clocks = { forward = 1, backward = 2, backward_input = 1, backward_weight = 1 }, {}, {}, {}
  for r = 1, #simulation.peaks do
    lists[r], at[r], clocks[r] = simulation.schedule:actions(r - 1), 1, 0
  end
  local function step(r)
    local action = lists[r][at[r]]
    if action and costs[action.kind] then
      clocks[r] = clocks[r] + costs[action.kind]
      return true
    elseif action and action.kind:find "^send" then
      local stage = action.stage + (action.kind:find "forward" and 1 or -1)
      local to = simulation.owners[stage + 1] + 1
      local recv = lists[to][at[to]]
      if recv.kind == action.kind:gsub("send", "recv") and recv.stage == stage then
        clocks[r] = math.max(clocks[r], clocks[to])
        clocks[to], at[to] = clocks[r], at[to] + 1
        return true
      end
    end
  end
  repeat
    local moved = false
    for r = 1, #lists do
      while step(r) do
        at[r], moved = at[r] + 1, true
      end
    end
  until not moved
  return math.max(table.unpack(clocks))
end

t.test("on a transport that runs calls in series, no receive holds up a pass", function()
  for _, name in ipairs { "gpipe", "1f1b" } do -- (microbatches + size - 1) forward and backward passes
    t.equal(end_with_blocking_starts(with_transfers(name, 4, 8, true)), 33, name)
    assert(end_with_blocking_starts(with_transfers(name, 4, 8)) > 33, name)
  end
end)

-- How much longer a step takes than with free communication.
local function delay(name, size, microbatches, transfer)
  local simulation = with_transfers(name, size, microbatches)
  local costs = { forward = 1, backward = 2, backward_input = 1, backward_weight = 1 }
  local ends = simulation.schedule:play(function(action)
    return costs[action.kind] or transfer
  end, microbatches)
  return math.max(table.unpack(ends)) - simulation.span
end

t.test("the order of its transfers makes no built-in schedule longer", function()
  for name in pairs(CHUNKS) do
    for size = 2, 8 do
      t.equal(delay(name, size, 4 * size, 0), 0, ("%s on %d"):format(name, size))
    end
  end
end)

t.test("transfers cost time only while a pipeline fills and drains, if its schedule has passes to spare", function()
  t.equal(delay("gpipe", 4, 64, 1 / 16), 2 * 3 / 16) -- down three cuts, and back
  t.equal(delay("interleaved", 4, 64, 1 / 16), delay("interleaved", 4, 16, 1 / 16))
end)

t.test("a rank that sends faster than its link can is held back by its two outboxes", function()
  local schedule = with_transfers("gpipe", 2, 4).schedule
  schedule:play(function(action)
    return LETTERS[action.kind] and 1 or 10
  end, 4)
  local starts = {}
  for _, action in ipairs(schedule:actions(0)) do
    starts[#starts + 1] = action.kind == "forward" and action.start or nil
  end
  t.equal(starts, { 0, 1, 11, 21 })
end)

local function refused(body, ...)
  local code = "local function mine(p) %s end\nms.pipeline.simulate(mine, { size = 2, microbatches = 1 }) -- here"
  blamed(code:format(body), "user.lua:1", ...)
end

t.test("a malformed schedule is refused with its cause and its line", function()
  refused("", "returned nil for rank 0")
  refused("return { 'forward' }", "action 1 of rank 0 is the string 'forward'")
  refused("return { { 'foward', 1 } }", "did you mean 'forward'")
  refused("return { { 'forward', 0 } }", "as its microbatch; they are 1 to 1")
  refused("return { { 'forward', 1, 2 } }", "as its chunk; they are 1 to 1")
  refused("return { { 'backward', 1 } }", "rank 0 has backward 1 before its forward")
  refused("return { { 'forward', 1 }, { 'forward', 1 } }", "forward 1 after its forward")
  refused("return { { 'forward', 1 }, { 'backward_input', 1 } }", "rank 0 has no backward_weight 1")
  refused("return {}, function() return 0 end", "rank 0 is given more than chunks = 1 stages")
  refused("return {}, function() return 2 end", "the ranks are 0 to 1")
  refused("return ms.pipeline.schedules.none(p), function(stage) return stage ~ p.rank end", "disagree on who owns")
  blamed("ms.pipeline.simulate('zb-v', { size = 2, microbatches = 4 })", "'zb-v' needs chunks = 2")
  blamed("ms.pipeline.simulate('gpipe', { size = 2, microbatches = 1 << 40 })", "limit")
end)

t.test("cuts even out the stages' costs, unless the layers ask for stages", function()
  local free = { {}, {}, {}, {}, {} }
  t.equal(cut(free, { 0, 100, 100, 100, 100, 400 }, 2), { 0, 0, 0, 0, 0, 1 })
  t.equal(cut(free, { 300, 100, 100, 100, 100, 100 }, 2), { 0, 0, 1, 1, 1, 1 })
  t.equal(cut({ {}, { stage = 1 }, {}, {}, {} }, { 0, 9, 9, 9, 9, 9 }, 3), { 0, 0, 1, 1, 2, 2 })
  local function fails(marks, ...)
    t.fails(function()
      cut(marks, { 0, 1, 1, 1 }, 3)
    end, ...)
  end
  fails({ {}, {} }, "2 ms.layer marks, too few for 3 stages")
  fails({ {}, {}, { name = "top", stage = 3 } }, "'top' asks for stage 3")
  fails({ {}, { stage = 2 }, { stage = 1 } }, "must increase")
end)
