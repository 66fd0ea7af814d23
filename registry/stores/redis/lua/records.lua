-- Cooldowns, notes on budgets, documents and the usage ledger.

function operations.share_cooldowns(args)
  if (tonumber(call('GET', key('rests-since'))) or 0) > args.ahead then call('DEL', key('rests'), key('rests-since')) end
  for server, till in pairs(args.cooldowns) do
    call('ZADD', key('rests'), 'GT', till, server)
    call('SET', key('rests-since'), args.now)
  end
  call('ZREMRANGEBYSCORE', key('rests'), '-inf', args.now)
  return call('ZRANGE', key('rests'), 0, -1, 'WITHSCORES')
end

function operations.note_budgets(args)
  local notes = key('budgets:' .. args.month)
  for _, note in ipairs(args.notes) do
    local name, cap, refused_at = unpack(note)
    local stored = not refused_at and call('HGET', notes, name)
    local earlier = stored and unpack_from(stored)
    call('HSET', notes, name, pack({cap, refused_at or (earlier and earlier[1] == cap and earlier[2])}))
  end
end

-- The next cursor, and names with their notes. A great many users may have one.
function operations.budget_notes(args)
  local notes, found = key('budgets:' .. args.month), {}
  if not args.names then return call('HSCAN', notes, args.cursor, 'COUNT', args.page_size) end
  for _, name in ipairs(args.names) do
    local stored = call('HGET', notes, name)
    if stored then
      table.insert(found, name)
      table.insert(found, stored)
    end
  end
  return {'0', found}
end

function operations.read_document(args)
  return call('HMGET', key('document:' .. args.key), 'revision', 'content')
end

function operations.write_document(args)
  local document = key('document:' .. args.key)
  if (tonumber(call('HGET', document, 'revision')) or 0) ~= args.revision then return 0 end
  call('HSET', document, 'revision', args.revision + 1, 'content', ARGV[3])
  call('ZADD', key('documents'), 0, args.key)
  return 1
end

-- No UTF-8 text holds the byte 255, so it sorts after every key with this prefix.
function operations.document_keys(args)
  return call('ZRANGEBYLEX', key('documents'), '[' .. args.prefix, '(' .. args.prefix .. '\255')
end

function operations.delete_documents(args)
  for _, name in ipairs(args.keys) do
    call('DEL', key('document:' .. name))
    call('ZREM', key('documents'), name)
  end
end

-- A member of `chunks` is a chunk's ID and then its fingerprints; its score is its latest call's time.
local ID_LENGTH = 16
-- Whole dollars are carried out of each sum of nanos into a counter of their own, to stay exact past 2^53.
local NANOS, DOLLARS, REPORTED_NANOS, REPORTED_DOLLARS = 8, 11, 12, 13

local function carry(counters, nanos, dollars)
  local rest = counters[nanos] % 1e9
  counters[dollars], counters[nanos] = (counters[dollars] or 0) + (counters[nanos] - rest) / 1e9, rest
end

local function chunk_id(number)
  return string.format('%0' .. ID_LENGTH .. 'd', number)
end

local function add_totals(rows)
  for _, row in ipairs(rows) do
    local totals = key('totals:' .. row[1] .. ':' .. row[2])
    local stored = call('HGET', totals, row[3])
    if not stored and row[1] == 'day' then call('ZADD', key('summed-days'), row[2], row[2]) end
    local counters = stored and unpack_from(stored) or {}
    for i = 1, DOLLARS - 1 do counters[i] = (counters[i] or 0) + row[i + 3] end
    carry(counters, NANOS, DOLLARS)
    if row[#row] ~= 0 then
      counters[REPORTED_NANOS] = (counters[REPORTED_NANOS] or 0) + row[#row]
      carry(counters, REPORTED_NANOS, REPORTED_DOLLARS)
    end
    call('HSET', totals, row[3], pack(counters))
  end
end

function operations.append(args)
  if is_repeat(args) then return end
  local id = chunk_id(call('INCR', key('last-chunk')))
  call('HSET', key('calls'), id, ARGV[4])
  call('ZADD', key('chunks'), args.latest, id .. ARGV[3])
  add_totals(args.totals)
  local before = string.format('(%.17g', args.chunks_before)
  for _, member in ipairs(call('ZRANGEBYSCORE', key('chunks'), '-inf', before, 'LIMIT', 0, args.most_chunks)) do
    call('HDEL', key('calls'), string.sub(member, 1, ID_LENGTH))
    call('ZREM', key('chunks'), member)
  end
  for _, day in ipairs(call('ZRANGEBYSCORE', key('summed-days'), '-inf', before)) do
    call('UNLINK', key('totals:day:' .. day), key('totals:day-user:' .. day))
    call('ZREM', key('summed-days'), day)
  end
  for _, scope in ipairs(call('ZRANGEBYLEX', key('days'), '-', '(' .. args.days_before, 'LIMIT', 0, args.most_days)) do
    local book = key('spend:' .. string.match(scope, '%d+%-%d+'))
    call('HDEL', book, 'spent:' .. scope, 'reserved:' .. scope, 'level:' .. scope)
    call('ZREM', key('days'), scope)
  end
end

function operations.latest_call_until(args)
  return call('ZREVRANGEBYSCORE', key('chunks'), args.moment, '-inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
end

-- `unsummed` is the newest chunk of format 1 that the totals by caller and tier still lack.
function operations.next_old_chunk()
  for number = tonumber(call('GET', key('unsummed'))) or 0, 1, -1 do
    local calls = call('HGET', key('calls'), chunk_id(number))
    if calls then return {number, calls} end
  end
  call('DEL', key('unsummed'))
end

function operations.add_old_totals(args)
  if (tonumber(call('GET', key('unsummed'))) or 0) < args.id then return end
  add_totals(args.totals)
  call('SET', key('unsummed'), args.id - 1)
end

-- The IDs, among one page of chunks, of those that hold the fingerprint; nil past the last page.
function operations.match_chunks(args)
  local members, ids = call('ZREVRANGE', key('chunks'), args.first, args.last), {}
  for _, member in ipairs(members) do
    if string.find(member, ARGV[3], ID_LENGTH + 1, true) then table.insert(ids, string.sub(member, 1, ID_LENGTH)) end
  end
  return #members > 0 and ids
end

function operations.read_chunk(args)
  return call('HGET', key('calls'), args.id)
end

-- Each chunk's time and then its calls, until about a page is full.
function operations.chunks_from(args)
  local members = call('ZRANGEBYSCORE', key('chunks'), args.moment, '+inf', 'WITHSCORES', 'LIMIT', args.skip, 200)
  local page, size = {}, 0
  for i = 1, #members, 2 do
    local calls = call('HGET', key('calls'), string.sub(members[i], 1, ID_LENGTH))
    page[i], page[i + 1], size = members[i + 1], calls, size + #calls
    if size >= args.page_bytes then break end
  end
  return page
end

-- Reads on from a cursor in the first hash until about a page is full: the fields with these names, or with
-- these prefixes, or all. It gives the next cursor, and a MessagePack array of names and counters for each hash.
function operations.read_totals(args)
  local reply, read, prefixes = {args.cursor}, 0, {}
  for i = 1, #(args.prefixes or ''), args.length or 1 do prefixes[string.sub(args.prefixes, i, i + args.length - 1)] = true end
  for _, hash in ipairs(args.hashes) do
    local totals, fields, rows = key('totals:' .. hash[1] .. ':' .. hash[2]), {}, {}
    if args.names then
      for i, name in ipairs(args.names) do fields[2 * i - 1], fields[2 * i] = name, call('HGET', totals, name) end
    else
      reply[1], fields = unpack(call('HSCAN', totals, reply[1], 'COUNT', args.page_size))
    end
    for i = 1, #fields, 2 do
      if fields[i + 1] and (not args.prefixes or prefixes[string.sub(fields[i], 1, args.length)]) then
        rows[#rows + 1] = pack(fields[i]) .. fields[i + 1]
      end
    end
    table.insert(reply, struct.pack('>BI4', 0xdd, 2 * #rows) .. table.concat(rows))
    read = read + #fields / 2
    if reply[1] ~= '0' or read >= args.page_size then break end
  end
  return reply
end

-- The calls under each name, over some periods of a histogram.
function operations.sum_calls(args)
  local calls = {}
  for _, period in ipairs(args.periods) do
    local fields = call('HGETALL', key('totals:' .. args.dimension .. ':' .. period))
    for i = 1, #fields, 2 do
      -- The first counter follows the array's one-byte header.
      local _, number = cmsgpack.unpack_one(fields[i + 1], 1)
      calls[fields[i]] = (calls[fields[i]] or 0) + number
    end
  end
  return pack(calls)
end
