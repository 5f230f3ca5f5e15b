-- Redis runs each of the store's operations atomically. ARGV holds the operation's name, and then
-- its arguments. A refusal comes before any write, because nothing is rolled back.
--
-- Keys, after "turnwheel:"
--   run:ID           hash: the summary, the lease and the run's places in the index
--   snapshots:ID     list
--   checkpoints:ID   list, which counts only if the run's hash has the field `checkpointed`
--   covered:ID       sorted set: the number of snapshots that each checkpoint covers
--   signals:ID       list of those not yet acknowledged
--   nonces:ID        set: one for each signal ever sent, which identifies a resent one
--   ids              sorted set of ids
--   index:PHASE:TAG  sorted set of rank .. id
--   tombstones       set of the tokens that created runs since deleted

local DIGITS, ASLEEP = 18, 8  -- These must match redis.py and _index.py.

local call, operations = redis.call, {}
local function key(name) return 'turnwheel:' .. name end

-- The functions below work on the run with this id and these keys.
local id, run, snapshots, checkpoints, covered, signals, nonces

local function select_run(run_id)
  id, run, snapshots = run_id, key('run:' .. run_id), key('snapshots:' .. run_id)
  checkpoints, covered = key('checkpoints:' .. id), key('covered:' .. id)
  signals, nonces = key('signals:' .. id), key('nonces:' .. id)
end

local function now()
  local time = call('TIME')
  return time[1] + time[2] / 1e6
end

-- The reply to an append or a renewal is 0 if it is accepted and no signal waits. Otherwise it is
-- {accepted, length, number of the first waiting signal, waiting signals}.
local function refuse() return {0, call('LLEN', snapshots), 0, {}} end

local function accept(holds_lease)
  local waiting = holds_lease and call('LRANGE', signals, 0, -1) or {}
  return #waiting == 0 and 0 or {1, 0, call('SCARD', nonces) - #waiting + 1, waiting}
end

-- Moves the run in the index, to a phase and a padded wake time. Either may be false.
local function move_in_index(new_phase, new_wake)
  local rank, tags, phase, wake = unpack(call('HMGET', run, 'rank', 'tags', 'phase', 'wake'))
  local arrival = rank:sub(DIGITS + 1)
  for _, tag in ipairs(cjson.decode(tags)) do
    local function range(of) return key('index:' .. of .. ':' .. tag) end
    if phase then call('ZREM', range(phase), rank .. id) end
    if wake then call('ZREM', range(ASLEEP), wake .. arrival .. id) end
    if new_phase then call('ZADD', range(new_phase), 0, rank .. id) end
    if new_wake then call('ZADD', range(ASLEEP), 0, new_wake .. arrival .. id) end
  end
  if new_phase then call('HSET', run, 'phase', new_phase) end
  if new_wake then call('HSET', run, 'wake', new_wake) else call('HDEL', run, 'wake') end
end

local function create(c)
  local rank = c.created .. string.format('%018d', call('INCR', key('arrivals')))
  call('HSET', run, 'rank', rank, 'tags', cjson.encode(c.tags), 'first_token', c.token)
  call('ZADD', key('ids'), 0, id)
end

local function is_stored(c, parts, length)
  if c.seq + c.count ~= length then return false end
  for offset, stored in ipairs(call('LRANGE', snapshots, c.seq, -1)) do
    if stored ~= parts[1 + offset] then return false end
  end
  return c.count > 0 or c.release
end

local function acknowledge(ack)
  local acknowledged = call('SCARD', nonces) - call('LLEN', signals)
  if ack > acknowledged then call('LTRIM', signals, ack - acknowledged, -1) end
end

-- The parts are the commit's summary, its snapshots and any checkpoint.
local function append(c, parts)
  local summary, checkpoint = parts[1], parts[c.count + 2]
  local token, lease_until, phase, wake =
    unpack(call('HMGET', run, 'token', 'lease_until', 'phase', 'wake'))
  local length, ours, takes = call('LLEN', snapshots), token == c.token, c.take ~= cjson.null
  local free = takes and (not lease_until or tonumber(lease_until) <= now())
  if c.seq ~= length or not (free or ours and lease_until) then
    return ours and is_stored(c, parts, length) and accept(lease_until) or refuse()
  end
  if not token then
    if length > 0 or call('SISMEMBER', key('tombstones'), c.token) == 1 then return refuse() end
    create(c)
  end

  -- A full server runs a script whose first write frees memory. So prune can still take its leases.
  if takes and c.count == 0 then call('HDEL', run, 'lease_until') end
  if c.ack > 0 then acknowledge(c.ack) end
  local is_kept = c.release and call('LLEN', signals) > 0
  if is_kept then  -- If the writer dies, a worker must take in the signals.
    summary = summary:gsub('"needs_worker":false', '"needs_worker":true', 1)
    c.phase, c.wake = tostring(c.phase - c.phase % 2 + 1), false
  end
  call('HSET', run, 'summary', summary, 'token', c.token)
  for index = 2, c.count + 1 do length = call('RPUSH', snapshots, parts[index]) end
  -- A process of release 0.1 deletes a run without its checkpoints, and the id may be used again.
  if checkpoint and call('HSETNX', run, 'checkpointed', 1) == 1 then
    call('DEL', checkpoints, covered)
  end
  if checkpoint and call('ZADD', covered, length, length) == 1 then
    call('RPUSH', checkpoints, checkpoint)
  end
  if phase ~= c.phase or wake ~= c.wake then move_in_index(c.phase, c.wake) end
  if c.release and not is_kept then
    call('HDEL', run, 'lease_until')
  elseif takes then
    call('HSET', run, 'lease_until', now() + c.take)
  end
  return accept(true)
end

-- A batch is a line of JSON that lists the commits, and then the parts of each in turn.
function operations.append(batch)
  local replies, at = {}, batch:find('\n', 1, true)
  for index, c in ipairs(cjson.decode(batch:sub(1, at))) do
    local parts = {}
    for place, size in ipairs(c.sizes) do
      parts[place], at = batch:sub(at + 1, at + size), at + size
    end
    select_run(c.run_id)
    replies[index] = append(c, parts)
  end
  return replies
end

local function holds_lease(token)
  local holder, lease_until = unpack(call('HMGET', run, 'token', 'lease_until'))
  return holder == token and lease_until
end

function operations.renew(leases)
  local replies, time = {}, now()
  for index, lease in ipairs(cjson.decode(leases)) do
    local run_id, token, seconds = unpack(lease)
    select_run(run_id)
    local held = holds_lease(token)
    if held then call('HSET', run, 'lease_until', time + seconds) end
    replies[index] = held and accept(true) or refuse()
  end
  return replies
end

function operations.release(run_id, token)
  select_run(run_id)
  if holds_lease(token) then call('HDEL', run, 'lease_until') end
end

function operations.signal(run_id, nonce, data)
  select_run(run_id)
  if call('EXISTS', run) == 0 then return 0 end
  if call('SADD', nonces, nonce) == 1 then call('RPUSH', signals, data) end
  return 1
end

function operations.read_signals(run_id)
  select_run(run_id)
  return accept(true)
end

function operations.read(run_id, first, last)
  select_run(run_id)
  return call('EXISTS', run) == 1 and {call('LRANGE', snapshots, first, last)} or {}
end

function operations.read_many(run_ids)
  local found = {}
  for index, run_id in ipairs(cjson.decode(run_ids)) do
    found[index] = call('LRANGE', key('snapshots:' .. run_id), 0, -1)
  end
  return found
end

function operations.read_checkpointed(run_id, stop)
  select_run(run_id)
  if call('EXISTS', run) == 0 then return {} end
  stop = math.min(tonumber(stop) or math.huge, call('LLEN', snapshots))
  local count = call('HEXISTS', run, 'checkpointed') == 1 and call('ZCOUNT', covered, 0, stop) or 0
  local start = count > 0 and tonumber(call('ZRANGE', covered, count - 1, count - 1)[1]) or 0
  return {
    count > 0 and call('LRANGE', checkpoints, 0, count - 1) or {},
    stop > start and call('LRANGE', snapshots, start, stop - 1) or {},
  }
end

function operations.rank(run_id) return call('HGET', key('run:' .. run_id), 'rank') or '' end

-- The rank keeps a resent delete away from a new run with the same id.
function operations.delete(run_id, rank)
  select_run(run_id)
  local found, first_token = unpack(call('HMGET', run, 'rank', 'first_token'))
  if found ~= rank then return end
  move_in_index(false, false)
  call('ZREM', key('ids'), id)
  call('SADD', key('tombstones'), first_token)
  call('DEL', run, snapshots, checkpoints, covered, signals, nonces)
end

-- Returns the number of runs that each tag has in these phases.
function operations.sizes(tags, phases)
  local sizes = {}
  for index, tag in ipairs(cjson.decode(tags)) do
    sizes[index] = 0
    for _, phase in ipairs(cjson.decode(phases)) do
      sizes[index] = sizes[index] + call('ZCARD', key('index:' .. phase .. ':' .. tag))
    end
  end
  return sizes
end

-- Visits `count` members of each range {name, from, to}, where a member is a run's id after `skip`
-- other characters. For each range it returns the last member if more may follow, and then
-- {member, rank, summary} for every run, or only for those with no live lease.
function operations.scan(options)
  local o, found, time = cjson.decode(options), {}, now()
  for index, range in ipairs(o.ranges) do
    local command = o.upwards and 'ZRANGEBYLEX' or 'ZREVRANGEBYLEX'
    local members = call(command, key(range[1]), range[2], range[3], 'LIMIT', 0, o.count)
    local rows = {members[o.count] or ''}
    for _, member in ipairs(members) do
      local name = key('run:' .. member:sub(o.skip + 1))
      local rank, summary, lease_until = unpack(call('HMGET', name, 'rank', 'summary', 'lease_until'))
      if summary and not (o.must_be_free and tonumber(lease_until or 0) > time) then
        rows[#rows + 1] = {member, rank, summary}
      end
    end
    found[index] = rows
  end
  return found
end

return operations[ARGV[1]](unpack(ARGV, 2, 4))
