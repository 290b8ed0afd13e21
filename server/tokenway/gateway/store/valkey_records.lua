-- One call is one transaction. ARGV: the format's version, an operation, its JSON, and the bytes
-- of each part that it names. The same rules are in sqlite_records.py.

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
local ORDER = prefix .. 'order' -- The ids that `amend` made, by their places. Also for each owner.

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
  if redis.call('ZREM', ORDER, id) > 0 then
    redis.call('ZREM', ORDER .. ':' .. owner, id)
  end
  return redis.call('UNLINK', key_of(id))
end

local function expired(most)
  return redis.call('ZRANGE', ENDS, '-inf', digits(now), 'BYSCORE', 'LIMIT', 0, most)
end

local function next_to_go()
  local largest = redis.call('ZRANGE', OWNERS, -1, -1)[1]
  return expired(1)[1] or (largest and redis.call('ZRANGE', ENDS .. ':' .. largest, 0, 0)[1])
end

local function resize(id, before, size)
  redis.call('HSET', SIZES, id, digits(size))
  count(call.owner, size - before)
end

-- Returns false if the record `id` would be the next to go.
local function make_room(id)
  for _, old in ipairs(expired(call.swept)) do
    if old ~= id then
      remove(old)
    end
  end
  while tonumber(redis.call('GET', TOTAL)) > max_bytes do
    -- There is none only if something else has removed an index.
    local victim = next_to_go() or id
    if victim == id then
      return false
    end
    remove(victim)
  end
  return true
end

local function write_parts(id)
  redis.call('HSET', key_of(id), 'parent', call.parent)
  for i, part in ipairs(call.parts) do
    redis.call('HSET', key_of(id), 'part:' .. part, ARGV[3 + i])
  end
end

-- Returns fields and their values in turn, their size, and the parent. Null asks for all parts.
local function read_parts(id, parts)
  local found, size = {}, call.overhead
  if parts == cjson.null then
    found = redis.call('HGETALL', key_of(id))
  else
    local fields = {'parent'}
    for _, part in ipairs(parts) do
      table.insert(fields, 'part:' .. part)
    end
    for i, value in ipairs(redis.call('HMGET', key_of(id), unpack(fields))) do
      if value then
        table.insert(found, fields[i])
        table.insert(found, value)
      end
    end
  end
  local parent
  for i = 1, #found, 2 do
    if found[i] == 'parent' then
      parent = found[i + 1]
    else
      size = size + #found[i + 1]
    end
  end
  return found, size, parent
end

local operations = {}

function operations.put()
  local id = id_of(call.name)
  remove(id)
  write_parts(id)
  resize(id, 0, call.size)
  renew(id, 0)
  if not make_room(id) then
    remove(id)
    return 0
  end
  return 1
end

function operations.amend()
  local id = id_of(call.name)
  for i, part in ipairs(call.expected) do
    if (redis.call('HGET', key_of(id), 'part:' .. part) or '') ~= ARGV[3 + #call.parts + i] then
      return 'conflict'
    end
  end
  if redis.call('EXISTS', key_of(id)) == 0 then
    if call.size > call.max_bytes or operations.put() == 0 then
      return 'full'
    end
    local place = redis.call('INCR', prefix .. 'places')
    redis.call('ZADD', ORDER, place, id)
    redis.call('ZADD', ORDER .. ':' .. call.owner, place, id)
    return 'done'
  end
  local before = tonumber(redis.call('HGET', SIZES, id) or call.overhead)
  local size = before
  for i, part in ipairs(call.parts) do
    size = size + #ARGV[3 + i] - redis.call('HSTRLEN', key_of(id), 'part:' .. part)
  end
  if size > call.max_bytes then
    return 'full'
  end
  resize(id, before, size)
  renew(id, 0)
  if not make_room(id) then
    resize(id, size, before)
    return 'full'
  end
  write_parts(id)
  return 'done'
end

function operations.read()
  local names, parts, room, follows_parents, renews = unpack(call.query)
  local found = {}
  for _, name in ipairs(names) do
    local fields, size, parent = read_parts(id_of(name), parts)
    if parent then
      room = room - size
      if room < 0 and #found > 0 then
        break
      end
      if renews then
        renew(id_of(name), #found)
      end
      table.insert(found, {name, fields})
      if follows_parents and parent ~= '' then
        table.insert(names, parent)
      end
    end
  end
  return found
end

function operations.scan()
  local owner, parts, most, before = unpack(call.scan)
  local order = owner == cjson.null and ORDER or ORDER .. ':' .. owner
  local from, found = '(' .. digits(before), {}
  for _, id in ipairs(redis.call('ZRANGE', order, from, 0, 'BYSCORE', 'REV', 'LIMIT', 0, most)) do
    local place = tonumber(redis.call('ZSCORE', order, id))
    table.insert(found, {place, string.match(id, ' (.*)'), (read_parts(id, parts))})
  end
  return found
end

function operations.owners()
  local found = {}
  for _, owner in ipairs(redis.call('ZRANGE', OWNERS, 0, -1)) do
    if redis.call('EXISTS', key_of(owner .. ' ' .. call.name)) == 1 then
      table.insert(found, owner)
    end
  end
  return found
end

function operations.delete()
  return remove(id_of(call.name))
end

return {version, operations[ARGV[2]]()}
