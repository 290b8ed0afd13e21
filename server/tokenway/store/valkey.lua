-- Quotas and usage. The same rules are in base.py and sqlite.py.

local HOUR = 3600
local COUNTERS = 'tokenway:counters' -- By name, the JSON of a value and its end in milliseconds.
local HOLDS = 'tokenway:holds' -- By process, the JSON of an end and of amounts by counter.
local now_ms = math.floor(now / 1000)

local function held_elsewhere(process)
  local sums, entries = {}, redis.call('HGETALL', HOLDS)
  for i = 1, #entries, 2 do
    local ends, amounts = unpack(cjson.decode(entries[i + 1]))
    if entries[i] == process or ends <= now_ms then
      redis.call('HDEL', HOLDS, entries[i])
    else
      for name, amount in pairs(amounts) do
        sums[name] = (sums[name] or 0) + amount
      end
    end
  end
  return sums
end

local function apply(changes, held, elsewhere)
  local results = {}
  for _, change in ipairs(changes) do
    local increments, is_conditional = change[1], change[2]
    local is_added, readings = 1, {}
    for i, increment in ipairs(increments) do
      local name, _, limit, seconds = unpack(increment)
      local value, ends = unpack(cjson.decode(redis.call('HGET', COUNTERS, name) or '[0,0]'))
      if ends <= now_ms then
        value, ends = 0, now_ms + math.max(1, math.ceil(seconds * 1000))
      end
      readings[i] = {value, ends - now_ms, elsewhere[name] or 0}
      if is_conditional and value + (held[name] or 0) + readings[i][3] >= limit then
        is_added = 0
      end
    end
    if is_added == 1 then
      for i, increment in ipairs(increments) do
        local name, reading = increment[1], readings[i]
        reading[1] = math.max(0, reading[1] + increment[2])
        held[name] = (held[name] or 0) + increment[5]
        local stored = '[' .. digits(reading[1]) .. ',' .. digits(now_ms + reading[2]) .. ']'
        redis.call('HSET', COUNTERS, name, stored)
      end
    end
    table.insert(results, {is_added, readings})
  end
  return results
end

-- Each key and model has two sorted sets of running totals, scored by the time of the change.
local function add_usage(batch)
  -- One gateway whose clock runs ahead must not move everyone's usage into the future.
  local dated = math.min(batch.second, math.floor(now / 1e6))
  for _, row in ipairs(batch.rows) do
    local pair, totals = row[1], row[2]
    local hours, seconds = 'tokenway:hours:' .. pair, 'tokenway:seconds:' .. pair
    local last = redis.call('ZRANGE', hours, -1, -1, 'WITHSCORES')
    local old = last[1] and cjson.decode(last[1]) or {}
    for i = 1, #totals do
      totals[i] = digits(totals[i] + (old[i] or 0))
    end
    local member = '[' .. table.concat(totals, ',') .. ']'
    local second = math.max(dated, tonumber(last[2]) or 0)
    local hour = second - second % HOUR
    redis.call('SADD', 'tokenway:usage', pair)
    redis.call('ZREMRANGEBYSCORE', hours, hour, '+inf')
    redis.call('ZADD', hours, second, member)
    redis.call('ZREMRANGEBYSCORE', seconds, second, '+inf')
    redis.call('ZREMRANGEBYSCORE', seconds, '-inf', hour - HOUR - 1)
    redis.call('ZADD', seconds, second, member)
  end
end

-- A process numbers its counts. These are the number of the last that it has given up on, that of
-- the last that was made, and which changes that one added.
local function last_count()
  local last = redis.call('GET', 'tokenway:process:' .. call.process) or '0 0 '
  local given_up, number, added = string.match(last, '(%d+) (%d+) (.*)')
  return tonumber(given_up), tonumber(number), added
end

local function note_count(given_up, added)
  local last = digits(given_up) .. ' ' .. digits(call.number) .. ' ' .. added
  redis.call('SET', 'tokenway:process:' .. call.process, last, 'EX', 24 * HOUR)
end

function operations.count()
  local given_up = last_count()
  if call.number <= given_up then
    return {}
  end
  if call.usage then
    add_usage(call.usage)
  end
  local results, added = apply(call.changes, call.holds, held_elsewhere(call.process)), {'+'}
  for _, result in ipairs(results) do
    table.insert(added, result[1])
  end
  note_count(given_up, table.concat(added))
  for _, amount in pairs(call.holds) do
    if amount > 0 then
      local holds = cjson.encode({now_ms + call.hold_seconds * 1000, call.holds})
      redis.call('HSET', HOLDS, call.process, holds)
      break
    end
  end
  return results
end

function operations.outcome()
  local _, number, added = last_count()
  if number == call.number then
    return added
  end
  note_count(call.number, '')
  return ''
end

function operations.usage_before()
  local rows = {}
  for _, pair in ipairs(redis.call('SMEMBERS', 'tokenway:usage')) do
    for _, series in ipairs({'tokenway:hours:', 'tokenway:seconds:'}) do
      local found = redis.call('ZRANGE', series .. pair, '(' .. digits(call.second), '-inf',
        'BYSCORE', 'REV', 'LIMIT', 0, 1)
      if found[1] then
        table.insert(rows, {pair, found[1]})
      end
    end
  end
  return rows
end
