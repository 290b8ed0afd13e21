-- Bounded records. The same rules are in sqlite.py.

-- A record is a hash. Its id is its owner, a space and its name.
local COLLECTIONS = 'tokenway:collections'
local collection, max_bytes, seconds, share
local prefix, SIZES, ENDS, ORDER, CLOSED

local function use_collection(name)
  collection, prefix = name, 'tokenway:records:' .. name .. ':'
  SIZES = prefix .. 'sizes' -- A hash, by id.
  ENDS = prefix .. 'ends' -- Ids by their ends in microseconds.
  ORDER = prefix .. 'order' -- Ids by their places. Each owner has such a set too.
  CLOSED = prefix .. 'closed' -- The same, by their places in the order of closing.
end

if call.collection then
  use_collection(call.collection[1])
  max_bytes, seconds, share = unpack(call.collection, 2)
end

local function id_of(name)
  return call.owner .. ' ' .. name
end

local function owner_of(id)
  return string.match(id, '^[^ ]*')
end

local function key_of(id)
  return prefix .. 'record:' .. id
end

-- The ids of an owner's spare records, by their last use.
local function spares_of(owner)
  return prefix .. 'spare:' .. owner
end

local function is_spare(id)
  return redis.call('ZSCORE', spares_of(owner_of(id)), id) ~= false
end

local function is_live(id)
  local ends = redis.call('ZSCORE', ENDS, id)
  return ends and tonumber(ends) > now and redis.call('EXISTS', key_of(id)) == 1
end

-- Kept and spare bytes each have a total, and a set of their owners.
local function total(kind)
  return tonumber(redis.call('GET', prefix .. kind .. 'total') or 0)
end

local function count(id, bytes)
  local kind, owner = prefix .. (is_spare(id) and 'spare-' or ''), owner_of(id)
  redis.call('INCRBY', kind .. 'total', digits(bytes))
  if tonumber(redis.call('ZINCRBY', kind .. 'owners', digits(bytes), owner)) <= 0 then
    redis.call('ZREM', kind .. 'owners', owner)
  end
end

local function renew(id, earlier)
  redis.call('ZADD', ENDS, seconds == cjson.null and 'inf' or digits(now + seconds * 1e6), id)
  redis.call('ZADD', spares_of(call.owner), 'XX', digits(now - earlier), id)
end

local function remove(id)
  local owner, size = owner_of(id), redis.call('HGET', SIZES, id)
  if size then
    count(id, -size)
    redis.call('HDEL', SIZES, id)
  end
  local own = ':' .. owner
  for _, index in ipairs({ENDS, ORDER, ORDER .. own, CLOSED, CLOSED .. own, spares_of(owner)}) do
    redis.call('ZREM', index, id)
  end
  redis.call('UNLINK', key_of(id))
end

local function remove_expired()
  local ids = redis.call('ZRANGE', ENDS, '-inf', digits(now), 'BYSCORE', 'LIMIT', 0, call.swept)
  for _, id in ipairs(ids) do
    remove(id)
  end
  return #ids > 0
end

-- It removes what has expired, for as long as there is less room than is needed.
local function room(needed, for_spare)
  while true do
    local own = tonumber(redis.call('ZSCORE', prefix .. 'owners', call.owner) or 0)
    local free = max_bytes - total('')
    local left = for_spare and free or math.floor((free + own) * share) - own
    if left >= needed or not remove_expired() then
      return left
    end
  end
end

local function next_to_go(own)
  for _, owner in ipairs(redis.call('ZRANGE', prefix .. 'spare-owners', 0, 1, 'REV')) do
    for _, id in ipairs(redis.call('ZRANGE', spares_of(owner), 0, 1)) do
      if id ~= own then
        return id
      end
    end
  end
end

-- Removes spare records, but not `own`, until the collection fits. Returns their number.
local function displace(own)
  local displaced = 0
  while total('') + total('spare-') > max_bytes do
    if not remove_expired() then
      local victim = next_to_go(own)
      if not victim then
        break -- The limit has been lowered.
      end
      remove(victim)
      displaced = displaced + 1
    end
  end
  return displaced
end

-- Returns fields and their values in turn, their size, and the parent. Null asks for all parts.
local function read_parts(id, parts)
  local found, size = {}, call.overhead
  if not is_live(id) then
    return found
  elseif parts == cjson.null then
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

local function close(id)
  local place = digits(math.max(now, 1 + (redis.call('GET', prefix .. 'last-closed') or 0)))
  redis.call('SET', prefix .. 'last-closed', place)
  redis.call('ZADD', CLOSED, 'NX', place, id)
  redis.call('ZADD', CLOSED .. ':' .. call.owner, 'NX', place, id)
end

function operations.amend()
  local id = id_of(call.name)
  local is_new = not is_live(id)
  if is_new then
    remove(id)
  end
  for i, part in ipairs(call.expected) do
    if (redis.call('HGET', key_of(id), 'part:' .. part) or '') ~= ARGV[3 + #call.parts + i] then
      return {'conflict', 0}
    end
  end
  local before = tonumber(redis.call('HGET', SIZES, id) or 0)
  local size = is_new and call.overhead or before
  for i, part in ipairs(call.parts) do
    size = size + #ARGV[3 + i] - redis.call('HSTRLEN', key_of(id), 'part:' .. part)
  end
  local was_spare = is_new or is_spare(id)
  local stays_spare = was_spare and call.is_spare
  local needed = was_spare and size or size - before
  local is_too_large = call.max_bytes ~= cjson.null and size > call.max_bytes
  if is_too_large or needed > math.max(0, room(needed, stays_spare)) then
    return {'full', 0}
  end
  if is_new then
    local place = redis.call('INCR', prefix .. 'places')
    redis.call('ZADD', ORDER, place, id)
    redis.call('ZADD', ORDER .. ':' .. call.owner, place, id)
    redis.call('HSET', key_of(id), 'parent', call.parent)
    redis.call('SADD', COLLECTIONS, collection)
  else
    count(id, -before)
  end
  if stays_spare then
    redis.call('ZADD', spares_of(call.owner), 0, id)
  else
    redis.call('ZREM', spares_of(call.owner), id)
  end
  count(id, size)
  redis.call('HSET', SIZES, id, digits(size))
  renew(id, 0)
  for i, part in ipairs(call.parts) do
    redis.call('HSET', key_of(id), 'part:' .. part, ARGV[3 + i])
  end
  if call.closes then
    close(id)
  end
  return {'done', displace(id)}
end

function operations.room()
  return room(1, false)
end

function operations.read()
  local names, parts, left, follows_parents, renews = unpack(call.query)
  local found = {}
  for _, name in ipairs(names) do
    local fields, size, parent = read_parts(id_of(name), parts)
    if parent then
      left = left - size
      if left < 0 and #found > 0 then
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

-- Returns one text of all fields and values, after the JSON of each record's place, id and their
-- lengths. The client takes microseconds for each element of a reply, and a run has many thousands.
function operations.scan()
  local owner, parts, most, before, closed_after = unpack(call.scan)
  local order, range = ORDER, {'(' .. digits(before), 0, 'BYSCORE', 'REV', 'LIMIT', 0, most}
  if closed_after ~= cjson.null then
    order, range = CLOSED, {'(' .. digits(closed_after), '+inf', 'BYSCORE', 'LIMIT', 0, most}
  end
  if owner ~= cjson.null then
    order = order .. ':' .. owner
  end
  local index, texts = {}, {}
  for _, id in ipairs(redis.call('ZRANGE', order, unpack(range))) do
    local entry = {digits(redis.call('ZSCORE', order, id)), id}
    for _, text in ipairs((read_parts(id, parts))) do
      table.insert(entry, #text)
      table.insert(texts, text)
    end
    table.insert(index, entry)
  end
  return {cjson.encode(index), table.concat(texts)}
end

function operations.owners()
  local found = {}
  for _, owner in ipairs(redis.call('ZUNION', 2, prefix .. 'owners', prefix .. 'spare-owners')) do
    if is_live(owner .. ' ' .. call.name) then
      table.insert(found, owner)
    end
  end
  return found
end

function operations.delete()
  local existed = is_live(id_of(call.name))
  remove(id_of(call.name))
  return existed and 1 or 0
end

function operations.lift_ends()
  local ids = redis.call('ZRANGE', ENDS, '(' .. digits(now), '(inf', 'BYSCORE', 'LIMIT', 0, 1000)
  for _, id in ipairs(ids) do
    redis.call('ZADD', ENDS, 'inf', id)
  end
  return #ids
end

function operations.sweep()
  local found = 0
  for _, name in ipairs(redis.call('SMEMBERS', COLLECTIONS)) do
    use_collection(name)
    found = found + (remove_expired() and 1 or 0)
  end
  return found
end
