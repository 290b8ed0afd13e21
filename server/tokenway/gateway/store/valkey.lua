-- One call is one transaction. ARGV: the format's version, an operation, and its JSON.
-- The same rules are in base.py and sqlite.py.

local HOUR = 3600
local version = redis.call('SET', 'tokenway:version', ARGV[1], 'NX', 'GET') or ARGV[1]
if version ~= ARGV[1] then
  return {version}
end

local function digits(number)
  return string.format('%.0f', number)
end

local function apply(changes)
  local results = {}
  for _, change in ipairs(changes) do
    local increments, is_conditional = change[1], change[2]
    local is_added, readings = 1, {}
    for i, increment in ipairs(increments) do
      local name, _, limit, seconds = unpack(increment)
      local value = tonumber(redis.call('GET', 'tokenway:counter:' .. name))
      local left = value and redis.call('PTTL', 'tokenway:counter:' .. name) or seconds * 1000
      readings[i] = {value or 0, math.max(1, math.ceil(left))}
      if is_conditional and (value or 0) >= limit then
        is_added = 0
      end
    end
    if is_added == 1 then
      for i, increment in ipairs(increments) do
        local reading = readings[i]
        reading[1] = math.max(0, reading[1] + increment[2])
        redis.call('SET', 'tokenway:counter:' .. increment[1], digits(reading[1]), 'PX', reading[2])
      end
    end
    table.insert(results, {is_added, readings})
  end
  return results
end

-- Each key and model has two sorted sets of running totals, scored by the time of the change.
local function add_usage(batch)
  local writer = 'tokenway:writer:' .. batch.writer
  if (tonumber(redis.call('GET', writer)) or -1) >= batch.number then
    return -- Its reply was lost, so it has come again.
  end
  -- One gateway whose clock runs ahead must not move everyone's usage into the future.
  local dated = math.min(batch.second, tonumber(redis.call('TIME')[1]))
  for _, row in ipairs(batch.rows) do
    local pair, totals = row[1], row[2]
    local hours, seconds = 'tokenway:hours:' .. pair, 'tokenway:seconds:' .. pair
    local last = redis.call('ZRANGE', hours, -1, -1, 'WITHSCORES')
    local old = last[1] and cjson.decode(last[1]) or {}
    for i = 1, #totals do
      totals[i] = digits(totals[i] + (old[i] or 0))
    end
    local member = '[' .. table.concat(totals, ',') .. ']'
    local now = math.max(dated, tonumber(last[2]) or 0)
    local hour = now - now % HOUR
    redis.call('SADD', 'tokenway:usage', pair)
    redis.call('ZREMRANGEBYSCORE', hours, hour, '+inf')
    redis.call('ZADD', hours, now, member)
    redis.call('ZREMRANGEBYSCORE', seconds, now, '+inf')
    redis.call('ZREMRANGEBYSCORE', seconds, '-inf', hour - HOUR - 1)
    redis.call('ZADD', seconds, now, member)
  end
  redis.call('SET', writer, digits(batch.number), 'EX', 24 * HOUR)
end

local operations = {}

function operations.count(argument)
  if argument.usage then
    add_usage(argument.usage)
  end
  return apply(argument.changes)
end

function operations.usage_before(second)
  local rows = {}
  for _, pair in ipairs(redis.call('SMEMBERS', 'tokenway:usage')) do
    for _, series in ipairs({'tokenway:hours:', 'tokenway:seconds:'}) do
      local found = redis.call('ZRANGE', series .. pair, '(' .. digits(second), '-inf',
        'BYSCORE', 'REV', 'LIMIT', 0, 1)
      if found[1] then
        table.insert(rows, {pair, found[1]})
      end
    end
  end
  return rows
end

return {version, operations[ARGV[2]](cjson.decode(ARGV[3]))}
