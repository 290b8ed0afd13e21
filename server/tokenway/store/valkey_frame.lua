-- What every script begins and ends with. One call is one transaction.
-- ARGV: the format's version, an operation, its JSON, and the bytes of each part that it names.
--
-- Nothing that must be kept has a time to live, so that no `volatile-` policy can evict it.

local call, operations = cjson.decode(ARGV[3]), {}
local clock = redis.call('TIME')
local now = clock[1] * 1e6 + clock[2]

local function digits(number)
  return string.format('%.0f', number)
end

-- SCRIPT

local version = redis.call('GET', 'tokenway:version')
if version and version ~= ARGV[1] and ARGV[2] ~= 'open' then
  return {version}
elseif not version then -- It is new, or has restarted empty. A read-only script cannot say so.
  redis.pcall('SET', 'tokenway:version', ARGV[1])
end
return {ARGV[1], operations[ARGV[2]]()}
