-- Reads a record.
--
-- Key        the record
-- Arguments  one, which is ignored
-- Replies    0  absent
--            {lease left (ms; -1 unless in progress), value, PTTL}

return each(1, function(key)
  local value = read(key)
  if not value then
    return 0
  end
  budget = budget - #value
  local r = parse(value)
  return { r and lease_left(r) or -1, value, call('PTTL', key) }
end)
