-- Takes a token out of a lock. If it was the holder's, the lock is reserved for
-- the next waiter, which is woken by its token and confirms with lock.lua.
--
-- Key        the lock
-- Arguments  token
-- Replies    1  the token held the lock
--            0  it waited, or wasn't there

local RESERVATION = '500' -- ms; the waiter may have died

local before, free = call('MGET', unpack(KEYS)), {}
local replies = each(1, function(key, at, i)
  local token = ARGV[at + 1]
  -- With no waiters, nothing else in the batch can have changed the lock.
  if before[i] == token then
    free[#free + 1] = key
    return 1
  end
  local queue = before[i] and call('GET', key) or ''
  local place = string.find(queue, token, 1, true)
  if not place then
    return 0
  elseif place > 1 then
    overwrite(key, sub(queue, 1, place - 1) .. sub(queue, place + 16))
    return 0
  elseif #queue == 16 then
    call('DEL', key)
  else
    overwrite(key, sub(queue, 17), RESERVATION)
    wake(sub(queue, 17, 32))
  end
  return 1
end)

if #free > 0 then
  call('DEL', unpack(free))
end
return replies
