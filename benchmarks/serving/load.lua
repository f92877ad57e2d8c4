-- For wrk: sends in turn the HTTP requests in the files that the arguments name, and prints when each reply came.
local ffi = require("ffi")
ffi.cdef("typedef struct { long seconds, nanoseconds; } moment; int clock_gettime(int, moment *);")
local MONOTONIC, now, threads, requests, sent = 1, ffi.new("moment"), {}, {}, 0

function setup(thread)
  table.insert(threads, thread)
end

function init(arguments)
  for number, path in ipairs(arguments) do
    local file = assert(io.open(path, "rb"))
    requests[number] = file:read("*a")
    file:close()
  end
  times = {}
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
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
