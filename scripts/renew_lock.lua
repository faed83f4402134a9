-- Starts a holder's lease again.
--
-- Key        the lock
-- Arguments  token, lease (ms)
-- Replies    1  renewed
--            0  the token doesn't hold the lock

return each(2, function(key, at)
  if call('GETRANGE', key, 0, 15) ~= ARGV[at + 1] then
    return 0
  end
  return call('PEXPIRE', key, ARGV[at + 2])
end)
