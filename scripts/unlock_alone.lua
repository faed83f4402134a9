-- Stands before batch.lua and unlock.lua, and spares them a lone lock that nobody waits for.

if #KEYS == 1 and redis.call('GET', KEYS[1]) == ARGV[2] then
  return redis.call('DEL', KEYS[1])
end

