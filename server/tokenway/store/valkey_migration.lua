-- Opens the store, and brings an earlier format up to date. It runs after valkey_records.lua, whose
-- functions it uses. Each call does a part, so any process can go on where another was killed.

local CURSOR = 'tokenway:migration'

local function move_counter(key, name)
  local value, left = redis.call('GET', key), redis.call('PTTL', key)
  if value then
    local stored = '[' .. value .. ',' .. digits(now / 1000 + left) .. ']'
    redis.call('HSETNX', 'tokenway:counters', name, stored)
    redis.call('DEL', key)
  end
end

-- Spare are the caches, and what --record all logged and nobody has annotated.
local function should_be_spare(id)
  if collection ~= 'sessions' then
    return collection ~= 'responses'
  end
  local token = string.match(id, ' conv_([0-9a-f]+)$')
  return token and #token == 24 and redis.call('HEXISTS', key_of(id), 'part:notes') == 0
end

-- Only a record of format 1 has a time to live.
local function move_record(id)
  local size, ends = redis.call('HGET', SIZES, id), redis.call('ZSCORE', ENDS, id)
  if redis.call('PERSIST', key_of(id)) == 1 and size and ends and should_be_spare(id) then
    count(id, -size)
    -- They keep their order, and come before all that is used from now on.
    redis.call('ZADD', spares_of(owner_of(id)), digits(ends / 1000), id)
    count(id, tonumber(size))
  end
end

local function move(key)
  local counter = string.match(key, '^tokenway:counter:(.*)')
  local name, rest = string.match(key, '^tokenway:records:([^:]*):(.*)')
  if counter then
    move_counter(key, counter)
  elseif name then
    use_collection(name)
    redis.call('SADD', COLLECTIONS, name)
    if string.sub(rest, 1, 7) == 'record:' then
      move_record(string.sub(rest, 8))
    elseif string.sub(rest, 1, 5) == 'ends:' then
      redis.call('UNLINK', key)
    end
  end
end

-- Returns the format that the store has, whether there is more to do, and what INFO says of memory.
function operations.open()
  local version = redis.call('GET', 'tokenway:version')
  if version == '1' then
    redis.call('MSET', 'tokenway:version', ARGV[1], CURSOR, 0)
  elseif version == '2' then -- It only lacks closed records.
    redis.call('SET', 'tokenway:version', ARGV[1])
  elseif version ~= ARGV[1] then
    return {version, 0, ''}
  end
  local cursor = redis.call('GET', CURSOR)
  if cursor then
    local page = redis.call('SCAN', cursor, 'MATCH', 'tokenway:*', 'COUNT', call.keys)
    for _, key in ipairs(page[2]) do
      move(key)
    end
    if page[1] == '0' then
      redis.call('DEL', CURSOR)
    else
      redis.call('SET', CURSOR, page[1])
    end
  end
  -- A user whose rights leave out INFO cannot be told of an unsafe policy.
  local memory = redis.pcall('INFO', 'memory')
  return {ARGV[1], redis.call('EXISTS', CURSOR), type(memory) == 'string' and memory or ''}
end
