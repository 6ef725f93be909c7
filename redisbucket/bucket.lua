-- Applies a list of operations to the buckets in KEYS, in order, at one reading of the
-- server's clock. script.go describes the request in ARGV[1], the operations and the reply.
--
-- A bucket holds burst - spent + fraction/period tokens, and earns refill/period each
-- microsecond. All five are integers and no division drops its remainder, so nothing
-- drifts. Doubles are exact only to 2^53 and debt reaches 2^60: spent is high*BASE + low.

local keys, request = KEYS, ARGV[1]
if request == '' then return '' end -- it timed out before it was written

local VERSION, BASE, MAX_EXACT = 1, 2^50, 2^52
local ADJUST, TAKE, CHECK, GET_LIMIT, LEASE, PAUSE, RESERVE, CONFIRM, CANCEL = 0, 1, 2, 3, 4, 5, 6, 7, 8
local tryCall, pcall, format = redis.pcall, pcall, string.format
local encode, decode, pack, unpack = cmsgpack.pack, cmsgpack.unpack, struct.pack, struct.unpack

local clock = tryCall('TIME')
if clock.err then return redis.error_reply('ERR the server must allow scripts to call TIME: ' .. clock.err) end
local now = clock[1] * 1e6 + clock[2]

local keyCount = #keys
local markerTTL, offset = unpack('<d', request)
if markerTTL > 0 then
  if not tryCall('SET', keys[keyCount], '', 'NX', 'PX', format('%d', markerTTL)) then
    return redis.error_reply('ERR the client has revoked this request')
  end
  keyCount = keyCount - 1
end

-- The current operation's limit. Debt stops when spent is maxHigh*BASE + maxLow.
local refill, period, burst, maxHigh, maxLow
-- The current operation's bucket. The stored Burst is burst + excess, and the stored spent
-- is spent + excess. So a smaller Burst does not delete a key that a larger one still owes for.
local high, low, fraction, excess, isDirty

-- Returns the quotient and remainder of (a*b + c) / m, exactly, for b and c below m <= MAX_EXACT.
local function divide(a, b, c, m)
  local sum = a * b + c
  if sum <= MAX_EXACT then
    local remainder = sum % m
    return (sum - remainder) / m, remainder
  end
  local quotient, carry = 0, 0 -- long multiplication: the original b, doubled, is carry*m + b
  while a > 0 do
    local digit = a % 2
    quotient, c = quotient + digit * carry, c + digit * b
    if c >= m then quotient, c = quotient + 1, c - m end
    a, b, carry = (a - digit) / 2, b * 2, carry * 2
    if b >= m then carry, b = carry + 1, b - m end
  end
  return quotient, c
end

-- Clamps the balance between the debt horizon and burst, and puts low in [0, BASE).
local function normalizeBucket()
  local spent = high * BASE + low
  if spent <= 0 then
    high, low, fraction, excess = 0, 0, 0, excess + spent > 0 and excess + spent or 0
  elseif (high - maxHigh) * BASE + (low - maxLow) > 0 then
    high, low, fraction = maxHigh, maxLow, 0
  elseif low < 0 or low >= BASE then
    local remainder = low % BASE
    high, low = high + (low - remainder) / BASE, remainder
  end
end

-- Sets the current bucket to a stored value, as it is now under the current limit, and
-- returns the stored limit. Raises an error if the value is not a bucket.
local function decodeBucket(value)
  if #value > 72 then error('too long') end
  local version, at, oldRefill, oldPeriod, oldBurst, extra
  version, at, oldRefill, oldPeriod, oldBurst, high, low, fraction, extra = decode(value)
  local isNewRate = oldRefill ~= refill or oldPeriod ~= period
  if (isNewRate or oldBurst ~= burst) and not (oldBurst >= 0 and oldBurst <= 2^48
      and oldRefill >= 0 and oldRefill <= MAX_EXACT and oldPeriod <= MAX_EXACT and oldRefill <= oldPeriod * 2^20
      and oldRefill % 1 + oldPeriod % 1 + oldBurst % 1 == 0) then
    error('invalid limit')
  end
  if not (version == VERSION and extra == nil and at >= 0 and at < 2^53
      and high >= 0 and high <= 1024 and low >= 0 and low < BASE and fraction >= 0 and fraction < oldPeriod
      and at % 1 + high % 1 + low % 1 + fraction % 1 == 0) then
    error('invalid balance')
  end

  if now > at then
    local partialRefill, earned = oldRefill % oldPeriod, 0
    earned, fraction = divide(now - at, partialRefill, fraction, oldPeriod)
    low = low - earned
    if oldRefill >= oldPeriod then
      local earnedHigh, earnedLow = divide(now - at, (oldRefill - partialRefill) / oldPeriod, 0, BASE)
      high, low = high - earnedHigh, low - earnedLow
    end
  end

  -- After the clock steps back, the bucket gets a new timestamp and earns from this call on.
  isDirty = isNewRate or oldBurst < burst or now < at
  if oldBurst ~= burst and high * BASE + low > 0 then
    low = low + burst - oldBurst
    if oldBurst > burst then excess = oldBurst - burst end
  end
  if isNewRate then
    local remainder = period % oldPeriod
    fraction = fraction * ((period - remainder) / oldPeriod) + divide(fraction, remainder, 0, oldPeriod)
  end
  normalizeBucket()
  return oldRefill, oldPeriod, oldBurst
end

-- Sets key, to expire after at least the given microseconds. Returns the server's error, if any.
local function setExpiring(key, value, microseconds)
  local milliseconds = (microseconds - microseconds % 1000) / 1000 + 2
  return tryCall('SET', key, value, 'PX', format('%d', milliseconds)).err
end

-- Lowers the balance to the given one, unless it is lower already.
local function lowerBalance(newHigh, newLow, newFraction)
  local difference = (newHigh - high) * BASE + (newLow - low)
  if difference > 0 or difference == 0 and newFraction < fraction then
    high, low, fraction, isDirty = newHigh, newLow, newFraction, true
  end
end

-- Applies PAUSE, RESERVE, CONFIRM or CANCEL. Returns the outcome and three results, or an error.
--
-- A waiter pays in advance, and its position is the count of tokens reserved up to and
-- including its own, modulo MAX_EXACT. It is due when the balance, plus the tokens reserved
-- behind it, is not negative. The wait record at recordKey has the position served so far,
-- the tokens owed beyond it, and how many of those belong to canceled waiters.
local function applyWaitOperation(operation, recordKey, costHigh, cost, argument1, argument2)
  local record = tryCall('GET', recordKey)
  local exists = type(record) == 'string' and #record == 40
  local generation, served, owed, canceled, pausedUntil = now, 0, 0, 0, 0
  if exists then generation, served, owed, canceled, pausedUntil = unpack('<ddddd', record) end
  local debt = high * BASE + low - burst
  local outcome, result1, result2 = 'A', 0, 0

  if operation == PAUSE or operation == RESERVE then
    if debt <= 0 then served, owed, canceled = (served + owed) % MAX_EXACT, 0, 0 end -- every waiter is due
    if operation == PAUSE then
      lowerBalance(costHigh, cost + owed, argument1)
      if not exists then return outcome, 0, 0, 0 end
      if now + argument2 > pausedUntil then pausedUntil = now + argument2 end
    elseif debt + cost <= 0 then
      low, isDirty = low + cost, true
      return outcome, 0, 0, 0
    elseif refill == 0 or owed + cost > MAX_EXACT / 2 or (high - maxHigh) * BASE + (low + cost - maxLow) > 0 then
      return 'D', 1, 0, 0
    elseif (debt + cost) * period - fraction > argument1 * refill then
      return 'D', 0, 0, 0
    else
      low, owed, isDirty = low + cost, owed + cost, true
      result1, result2 = generation, (served + owed) % MAX_EXACT
    end
  else
    if not exists or generation ~= argument1 then return 'D', 0, 1, 0 end
    local ahead = (argument2 - served) % MAX_EXACT -- with the waiter's own tokens
    if ahead == 0 or ahead > owed then -- it was due before the last waiter that was served
      if now < pausedUntil then return 'D', 0, 1, 0 end
      return outcome, 0, 0, 0
    end
    local behind = owed - ahead
    if debt <= behind then
      served, owed, canceled = argument2, behind, math.max(canceled - (ahead - cost), 0)
      -- If only canceled waiters remain, end the queue, so that a later CANCEL cannot refund them.
      if canceled >= owed then served, owed, canceled = (served + owed) % MAX_EXACT, 0, 0 end
    elseif operation == CONFIRM then
      outcome, result1 = 'D', behind
    else
      -- Later waiters keep their times, so a refund ahead of one would let two calls share its time.
      local refund = 0
      if canceled + cost >= owed then
        refund, canceled = owed, 0
      elseif behind == 0 then
        refund = cost
      else
        canceled = canceled + cost
      end
      low, owed, isDirty = low - refund, owed - refund, isDirty or refund > 0
    end
  end
  -- Each waiter confirms at least once a second, which renews the record.
  local failure = setExpiring(recordKey, pack('<ddddd', generation, served, owed, canceled, pausedUntil), 60e6)
  return outcome, result1, result2, 0, failure
end

-- Sets the current bucket from the reply to GET. Returns whether it is readable, and the stored limit.
local function loadBucket(value)
  high, low, fraction, excess, isDirty = 0, 0, 0, 0, false
  if not value then return true, 0, 0, 0 end
  return pcall(decodeBucket, value)
end

-- Returns the fields of the operation at position, and the position after them.
local function readOperation(position)
  local operation, hasLimit, joinsNext, costHigh, costLow
  operation, hasLimit, joinsNext, costHigh, costLow, position = unpack('<BBBdd', request, position)
  if hasLimit == 1 then refill, period, burst, maxHigh, maxLow, position = unpack('<ddddd', request, position) end
  return operation, joinsNext == 1, costHigh, costLow, position
end

local replies, replyCount, keyIndex = {}, 0, 0
local groupBuckets, groupEnd, isGroupDenied = nil, 0, false
while keyIndex < keyCount do
  keyIndex = keyIndex + 1
  local key, start, operation, joinsNext, costHigh, costLow = keys[keyIndex], offset
  operation, joinsNext, costHigh, costLow, offset = readOperation(start)

  if joinsNext and keyIndex > groupEnd then
    -- A group takes from all of its buckets or from none, so check each one first.
    groupBuckets, groupEnd, isGroupDenied = {}, keyIndex - 1, false
    local position = start
    repeat
      local memberOperation, hasNext, _, cost
      memberOperation, hasNext, _, cost, position = readOperation(position)
      groupEnd = groupEnd + 1
      local value = tryCall('GET', keys[groupEnd])
      local isReadable = loadBucket(value)
      groupBuckets[groupEnd] = {value, isReadable, high, low, fraction, excess, isDirty}
      if not isReadable or memberOperation == TAKE and high * BASE + low + cost > burst then isGroupDenied = true end
    until not hasNext
    readOperation(start) -- restores the limit, which the first operation of a group always has
  end

  local value, isReadable, result1, result2, result3
  if keyIndex > groupEnd then
    value = tryCall('GET', key)
    isReadable, result1, result2, result3 = loadBucket(value)
  else
    local b = groupBuckets[keyIndex]
    value, isReadable, high, low, fraction, excess, isDirty = b[1], b[2], b[3], b[4], b[5], b[6], b[7]
    if isGroupDenied and operation == TAKE then operation = CHECK end
  end

  local argument1, argument2
  if operation >= GET_LIMIT then argument1, argument2, offset = unpack('<dd', request, offset) end
  if operation >= PAUSE then keyIndex = keyIndex + 1 end

  local outcome, failure = 'A', nil
  if not isReadable then
    if type(value) == 'string' then outcome, failure = 'U', value:sub(1, 1) else failure = value.err end
  elseif operation == TAKE or operation == CHECK then
    if high * BASE + low + costLow > burst then
      outcome = 'D'
    elseif operation == TAKE then
      low, isDirty = low + costLow, true
    end
  elseif operation == ADJUST then
    high, low, isDirty = high + costHigh, low + costLow, isDirty or costHigh ~= 0 or costLow ~= 0
  elseif operation == GET_LIMIT then
    isDirty = false
  elseif operation == LEASE then
    result1 = math.max(math.min(costLow, burst - math.max(high * BASE + low, argument1)), 0)
    if result1 > 0 then
      lowerBalance(0, argument1, 0)
      low, isDirty = low + result1, true
    end
  else
    outcome, result1, result2, result3, failure =
        applyWaitOperation(operation, keys[keyIndex], costHigh, costLow, argument1, argument2)
  end

  if isDirty and not failure then
    normalizeBucket()
    if high + low + excess > 0 then
      local storedHigh, storedLow = high, low + excess
      if storedLow >= BASE then storedHigh, storedLow = high + 1, storedLow - BASE end
      local bucket = encode(VERSION, now, refill, period, burst + excess, storedHigh, storedLow, fraction)
      local untilFull = ((storedHigh * BASE + storedLow) * period - fraction) / refill -- infinite without refill
      if untilFull < MAX_EXACT then
        failure = setExpiring(key, bucket, untilFull)
      else
        failure = tryCall('SET', key, bucket).err
      end
    elseif value then
      local deleted = tryCall('DEL', key)
      failure = type(deleted) == 'table' and deleted.err
    end
  end

  local reply
  if failure then
    -- A replica refuses every write. The client must see this error, without the prefix
    -- that Redis 6.2 adds, to look for the primary.
    local readOnly = failure:match('READONLY .*')
    if readOnly then return redis.error_reply(readOnly) end
    reply = pack('<cddd', outcome == 'U' and 'U' or 'E', #failure, 0, 0) .. failure
  elseif argument1 then
    reply = pack('<cdddddd', outcome, high, low, fraction, result1, result2, result3)
  else
    reply = pack('<cddd', outcome, high, low, fraction)
  end
  replyCount = replyCount + 1
  replies[replyCount] = reply
end
return replyCount == 1 and replies[1] or table.concat(replies)
