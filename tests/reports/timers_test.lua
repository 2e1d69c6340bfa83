local core = require "moonshard.core"
local ms = require "moonshard"
local printed = require "tests.reports.printed"
local t = require "tests.support"

-- A clock that moves only when told. Work that is `queued` takes its time when the host waits for the device.
local function test(claim, options, body)
  t.test(claim, options, function()
    local clock, time, wait = { now = 0, queued = 0 }, ms.time, core.wait_for_device
    local _ <close> = setmetatable({}, {
      __close = function()
        ms.time, core.wait_for_device = time, wait
      end,
    })
    function ms.time()
      return clock.now
    end
    function core.wait_for_device()
      wait()
      clock.now, clock.queued = clock.now + clock.queued, 0
    end
    body(clock)
  end)
end

test("a timer adds up its intervals, with the device's work in them and not that before them", {}, function(clock)
  local timer = ms.timers "sum"
  clock.queued = 100
  timer:start()
  clock.now, clock.queued = clock.now + 1, 2
  t.equal(timer:stop(), 3)
  clock.now = clock.now + 50
  do
    local _ <close> = ms.timers("sum"):start()
    clock.now = clock.now + 4
  end
  t.equal({ timer:elapsed(), timer.count }, { 7, 2 })
  local log = printed(ms.timers.log, { normalizer = 2000 })
  t.equal(log, "(min, max) time across ranks (ms):\n    sum ...: (3.50, 3.50)")
  t.equal(printed(ms.timers.log), "no timer has run")
end)

test("a running timer is read without being stopped", {}, function(clock)
  local timer = ms.timers("running"):start()
  clock.now = 5
  t.equal(ms.timers.summary()[1].max, 5)
  clock.now = 7
  t.equal({ timer:stop(), timer:elapsed() }, { 2, 2 })
  timer:reset()
end)

test("the minimum and the maximum are over the ranks that ran each timer", { ranks = 3 }, function(clock)
  local rank = ms.rank()
  for name, seconds in pairs { all = ({ 2, 9, 1 })[rank + 1], ["\u{E9}tage"] = rank == 2 and 4 or nil } do
    ms.timers(name):start { barrier = name == "all" }
    clock.now = clock.now + seconds
    ms.timers(name):stop()
  end
  local all = { name = "all", min = 1, min_rank = 2, max = 9, max_rank = 1, ranks = 3 }
  local one = { name = "\u{E9}tage", min = 4, min_rank = 2, max = 4, max_rank = 2, ranks = 1 }
  t.equal(ms.timers.summary { reset = false }, { all, one })
  t.equal(ms.timers.summary { names = { "\u{E9}tage", "absent" } }, { one })
  t.contains(printed(ms.timers.log), "all ...: (1000.00, 9000.00)  slowest: rank 1")
  t.equal(ms.timers.summary(), {})
end)

t.test("a timer that is misused says so, and one that an error passes through can start again", function()
  local timer = ms.timers "misused"
  t.fails(function()
    timer:stop()
  end, "timers_test.lua:", "'misused' is not running")
  t.fails(function()
    local _ <close> = timer:start()
    timer:start()
  end, "'misused' is running already")
  t.fails(timer.start, "call it with a colon")
  assert(timer:start():stop() >= 0)
  timer:reset()
end)
