-- One call is one transaction. ARGV: the format's version, an operation, its JSON, and for `put`
-- the bytes of each part. The same rules are in sqlite_records.py.

local version = redis.call('SET', 'tokenway:version', ARGV[1], 'NX', 'GET') or ARGV[1]
if version ~= ARGV[1] then
  return {version}
end

local call = cjson.decode(ARGV[3])
local collection, max_bytes, seconds = unpack(call.collection)
local clock = redis.call('TIME')
local now = clock[1] * 1e6 + clock[2]

-- A record is a hash that expires by itself. Its id is its owner, a space and its name.
local prefix = 'tokenway:records:' .. collection .. ':'
local SIZES = prefix .. 'sizes' -- A hash, by id.
local ENDS = prefix .. 'ends' -- Ids by their ends in microseconds. Each owner has such a set too.
local OWNERS = prefix .. 'owners' -- By the bytes that they hold.
local TOTAL = prefix .. 'total'

local function digits(number)
  return string.format('%.0f', number)
end

local function id_of(name)
  return call.owner .. ' ' .. name
end

local function key_of(id)
  return prefix .. 'record:' .. id
end

local function count(owner, bytes)
  redis.call('INCRBY', TOTAL, digits(bytes))
  if tonumber(redis.call('ZINCRBY', OWNERS, digits(bytes), owner)) <= 0 then
    redis.call('ZREM', OWNERS, owner)
  end
end

local function renew(id, earlier)
  local ends = now + seconds * 1e6 - earlier
  redis.call('PEXPIREAT', key_of(id), digits(ends / 1000))
  redis.call('ZADD', ENDS, digits(ends), id)
  redis.call('ZADD', ENDS .. ':' .. call.owner, digits(ends), id)
end

local function remove(id)
  local owner, size = string.match(id, '^[^ ]*'), redis.call('HGET', SIZES, id)
  if size then
    count(owner, -size)
    redis.call('HDEL', SIZES, id)
  end
  redis.call('ZREM', ENDS, id)
  redis.call('ZREM', ENDS .. ':' .. owner, id)
  return redis.call('UNLINK', key_of(id))
end

local function expired(most)
  return redis.call('ZRANGE', ENDS, '-inf', digits(now), 'BYSCORE', 'LIMIT', 0, most)
end

local function next_to_go()
  local largest = redis.call('ZRANGE', OWNERS, -1, -1)[1]
  return expired(1)[1] or (largest and redis.call('ZRANGE', ENDS .. ':' .. largest, 0, 0)[1])
end

local operations = {}

function operations.put()
  local id = id_of(call.name)
  remove(id)
  for _, old in ipairs(expired(call.swept)) do
    remove(old)
  end
  local fields = {'parent', call.parent}
  for i, part in ipairs(call.parts) do
    table.insert(fields, 'part:' .. part)
    table.insert(fields, ARGV[3 + i])
  end
  redis.call('HSET', key_of(id), unpack(fields))
  redis.call('HSET', SIZES, id, digits(call.size))
  count(call.owner, call.size)
  renew(id, 0)
  while tonumber(redis.call('GET', TOTAL)) > max_bytes do
    -- There is none only if something else has removed an index.
    local victim = next_to_go() or id
    remove(victim)
    if victim == id then
      return 0
    end
  end
  return 1
end

function operations.read()
  local names, parts, room, follows_parents, renews = unpack(call.query)
  local fields, found = {'parent'}, {}
  for _, part in ipairs(parts) do
    table.insert(fields, 'part:' .. part)
  end
  for _, name in ipairs(names) do
    local id = id_of(name)
    local values = redis.call('HMGET', key_of(id), unpack(fields))
    if values[1] then
      room = room - call.overhead
      for i = 2, #fields do
        room = room - #(values[i] or '')
      end
      if room < 0 and #found > 0 then
        break
      end
      if renews then
        renew(id, #found)
      end
      table.insert(found, {name, values})
      if follows_parents and values[1] ~= '' then
        table.insert(names, values[1])
      end
    end
  end
  return found
end

function operations.delete()
  return remove(id_of(call.name))
end

return {version, operations[ARGV[2]]()}
