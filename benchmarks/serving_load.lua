-- For wrk. Arguments: a file of paths, one on each line, and the longest pause between a connection's requests in ms.
local requests, longest_pause = {}, 0

function init(arguments)
  for path in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("GET", path)
  end
  longest_pause = tonumber(arguments[2])
  if longest_pause == 0 then
    delay = nil
  end
end

function request()
  return requests[math.random(#requests)]
end

function delay()
  return math.random(0, longest_pause)
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), failed)
end
