-- Notes that somebody waits for the owner, whose end is then published.
--
-- Key        the record
-- Arguments  the owner's token
-- Reply      what is left of that owner's lease (ms); 0 if it has none

return each(1, function(key, at)
  local r = parse(read(key))
  if not r or r.token ~= ARGV[at + 1] or lease_left(r) == 0 then
    return 0
  elseif r.mode == 'r' then
    r.mode = 'w'
    save(key, r)
  end
  return lease_left(r)
end)
