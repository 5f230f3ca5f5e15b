-- Every operation of the store; Redis runs each one atomically. ARGV is the operation's name, a
-- run id, then its arguments. A refusal comes before any write, because nothing is rolled back.
--
-- Keys, after "turnwheel:"
--   run:ID           hash: the summary, the lease and the run's place in the index
--   snapshots:ID     list
--   signals:ID       list of those not yet acknowledged
--   nonces:ID        set: one for each signal ever sent, which identifies a resent one
--   ids              sorted set of ids
--   index:PHASE:TAG  sorted set of rank .. id
--   tombstones       set of the tokens that created runs since deleted

local call, id = redis.call, ARGV[2]
local function key(name) return 'turnwheel:' .. name end
local run, snapshots = key('run:' .. id), key('snapshots:' .. id)
local signals, nonces = key('signals:' .. id), key('nonces:' .. id)
local operations = {}

local function now()
  local time = call('TIME')
  return time[1] + time[2] / 1e6
end

-- Replies are {accepted, length, number of the first waiting signal, waiting signals}.
local function refuse() return {0, call('LLEN', snapshots), 0, {}} end

local function accept(holds_lease)
  local waiting = holds_lease and call('LRANGE', signals, 0, -1) or {}
  return {1, 0, call('SCARD', nonces) - #waiting + 1, waiting}
end

-- Moves the run from one phase to another; either may be false.
local function refile(from, to)
  local rank, tags = unpack(call('HMGET', run, 'rank', 'tags'))
  for _, tag in ipairs(cjson.decode(tags)) do
    if from then call('ZREM', key('index:' .. from .. ':' .. tag), rank .. id) end
    if to then call('ZADD', key('index:' .. to .. ':' .. tag), 0, rank .. id) end
  end
end

local function create(c)
  local rank = c.created .. string.format('%018d', call('INCR', key('arrivals')))
  call('HSET', run, 'rank', rank, 'tags', cjson.encode(c.tags), 'first_token', c.token)
  call('ZADD', key('ids'), 0, id)
end

local FIRST_SNAPSHOT = 5

local function is_stored(c, count, length)
  if c.seq + count ~= length then return false end
  for offset, stored in ipairs(call('LRANGE', snapshots, c.seq, -1)) do
    if stored ~= ARGV[FIRST_SNAPSHOT + offset - 1] then return false end
  end
  return count > 0 or c.release
end

local function acknowledge(ack)
  local acknowledged = call('SCARD', nonces) - call('LLEN', signals)
  if ack > acknowledged then call('LTRIM', signals, ack - acknowledged, -1) end
end

function operations.append(commit, summary)
  local c, count = cjson.decode(commit), #ARGV - FIRST_SNAPSHOT + 1
  local token, lease_until, phase = unpack(call('HMGET', run, 'token', 'lease_until', 'phase'))
  local length, ours, takes = call('LLEN', snapshots), token == c.token, c.take ~= cjson.null
  local free = takes and (not lease_until or tonumber(lease_until) <= now())
  if c.seq ~= length or not (free or ours and lease_until) then
    return ours and is_stored(c, count, length) and accept(lease_until) or refuse()
  end
  if not token then
    if length > 0 or call('SISMEMBER', key('tombstones'), c.token) == 1 then return refuse() end
    create(c)
  end

  call('HSET', run, 'summary', summary, 'token', c.token, 'phase', c.phase)
  for index = FIRST_SNAPSHOT, #ARGV do call('RPUSH', snapshots, ARGV[index]) end
  if phase ~= c.phase then refile(phase, c.phase) end
  if c.ack > 0 then acknowledge(c.ack) end
  if c.release and call('LLEN', signals) == 0 then
    call('HDEL', run, 'lease_until')
  elseif takes then
    call('HSET', run, 'lease_until', now() + c.take)
  end
  return accept(true)
end

local function holds_lease(token)
  local holder, lease_until = unpack(call('HMGET', run, 'token', 'lease_until'))
  return holder == token and lease_until
end

function operations.renew(token, seconds)
  if not holds_lease(token) then return refuse() end
  call('HSET', run, 'lease_until', now() + seconds)
  return accept(true)
end

function operations.release(token)
  if holds_lease(token) then call('HDEL', run, 'lease_until') end
end

function operations.signal(nonce, data)
  if call('EXISTS', run) == 0 then return 0 end
  if call('SADD', nonces, nonce) == 1 then call('RPUSH', signals, data) end
  return 1
end

function operations.read(first, last)
  return call('EXISTS', run) == 1 and {call('LRANGE', snapshots, first, last)} or {}
end

function operations.rank() return call('HGET', run, 'rank') or '' end

-- The rank keeps a resent delete away from a new run with the same id.
function operations.delete(rank)
  local found, first_token, phase = unpack(call('HMGET', run, 'rank', 'first_token', 'phase'))
  if found ~= rank then return end
  refile(phase, false)
  call('ZREM', key('ids'), id)
  call('SADD', key('tombstones'), first_token)
  call('DEL', run, snapshots, signals, nonces)
end

-- The highest `count` members of each sorted set, as {member, rank, summary, lease is free}.
-- A member is a run's id after `skip` other characters.
function operations.scan(high, low, count, skip)
  local rows, time = {}, now()
  for index = 7, #ARGV do
    for _, member in ipairs(call('ZREVRANGEBYLEX', key(ARGV[index]), high, low, 'LIMIT', 0, count)) do
      local name = key('run:' .. member:sub(skip + 1))
      local rank, summary, lease_until = unpack(call('HMGET', name, 'rank', 'summary', 'lease_until'))
      if summary then
        rows[#rows + 1] = {member, rank, summary, tonumber(lease_until or 0) <= time and 1 or 0}
      end
    end
  end
  return rows
end

return operations[ARGV[1]](unpack(ARGV, 3, 6))
