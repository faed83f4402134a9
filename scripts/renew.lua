-- Starts the owner's lease again.
--
-- Key        the record
-- Arguments  token, lease (ms), lease + TTL (ms, or 0)
-- Replies    1  renewed
--            0  the token doesn't own the key, or has given it up

return each(3, function(key, at)
  local r = parse(read(key))
  if not r or r.token ~= ARGV[at + 1] or r.mode == 'g' then
    return 0
  end
  r.lease_end = lease_end(ARGV[at + 2])
  save(key, r, ARGV[at + 3])
  return 1
end)
