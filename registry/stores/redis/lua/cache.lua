-- Each entry is a key that Redis expires by itself. The index of expiries and sizes serves the size limit.
local expiries, sizes, total = key('cache-expiry'), key('cache-sizes'), key('cache-bytes')

local function forget(names)
  for _, name in ipairs(names) do
    local size = call('HGET', sizes, name)
    if size then
      call('DECRBY', total, size)
      call('HDEL', sizes, name)
    end
    call('ZREM', expiries, name)
    call('DEL', key('cache:' .. name))
  end
  return #names
end

function operations.read(args)
  local found = {}
  for at, name in ipairs(args.names) do
    local expires = call('ZSCORE', expiries, name)
    found[at] = expires and tonumber(expires) > args.now and call('GET', key('cache:' .. name))
  end
  return found
end

function operations.write(args)
  forget(call('ZRANGEBYSCORE', expiries, '-inf', args.now, 'LIMIT', 0, 500))
  forget(args.names)
  for at, name in ipairs(args.names) do
    local content = ARGV[at + 2]
    local size = #content + args.overhead
    while (tonumber(call('GET', total)) or 0) + size > args.limit do
      if forget(call('ZRANGE', expiries, 0, 0)) == 0 then
        call('DEL', total, sizes)
      end
    end
    call('SET', key('cache:' .. name), content, 'PX', args.ms)
    call('ZADD', expiries, args.now + args.ms / 1000, name)
    call('HSET', sizes, name, size)
    call('INCRBY', total, size)
  end
end

function operations.clear(args)
  return forget(call('ZRANGE', expiries, 0, args.page - 1))
end
