-- For wrk: posts the file named by the first argument, and prints when each reply came.
local ffi = require("ffi")
ffi.cdef("typedef struct { long seconds, nanoseconds; } moment; int clock_gettime(int, moment *);")
local MONOTONIC, now, threads = 1, ffi.new("moment"), {}

function setup(thread)
  table.insert(threads, thread)
end

function init(arguments)
  wrk.method, wrk.body = "POST", assert(io.open(arguments[1], "rb")):read("*a")
  times = {}
end

function response()
  ffi.C.clock_gettime(MONOTONIC, now)
  times[#times + 1] = tonumber(now.seconds) + tonumber(now.nanoseconds) / 1e9
end

function done(summary)
  local errors = summary.errors
  print(errors.connect + errors.read + errors.write + errors.status + errors.timeout)
  print(table.concat(threads[1]:get("times"), " "))
end
