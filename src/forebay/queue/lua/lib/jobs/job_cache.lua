-- Jobs' records and messages, which are read and written many at a time.

local jobs, changed, new_messages = {}, {}, {}

local function read_jobs(ids)
  local unread, keys = {}, {}
  for _, id in ipairs(ids) do
    if jobs[id] == nil then unread[#unread + 1], keys[#keys + 1] = id, job_key(id) end
  end
  for i, text in ipairs(call_for_all('MGET', nil, keys)) do jobs[unread[i]] = text and cmsgpack.unpack(text) end
end

-- Returns a job's record, or false if the queue has no such job. Whoever changes it calls `save_job`.
local function job_of(id)
  if jobs[id] == nil then read_jobs({id}) end
  return jobs[id]
end

local function write_jobs()
  local kept, removed = {}, {}
  for id in pairs(changed) do
    if jobs[id] then
      append(kept, job_key(id), cmsgpack.pack(jobs[id]))
      if new_messages[id] then append(kept, message_key(id), new_messages[id]) end
    else
      append(removed, job_key(id), message_key(id))
    end
  end
  changed = {}
  call_for_all('MSET', nil, kept)
  call_for_all('DEL', nil, removed)
end

local function save_job(id)
  changed[id] = true
  finally(write_jobs)
end

-- Adds a job's record and message, or with false removes both.
local function put_job(id, job, message)
  jobs[id], new_messages[id] = job, message
  save_job(id)
end

-- Returns the messages of some jobs, in order. One that somebody has deleted is empty.
local function messages_of(ids)
  local keys = {}
  for i, id in ipairs(ids) do keys[i] = message_key(id) end
  local messages = call_for_all('MGET', nil, keys)
  for i, id in ipairs(ids) do messages[i] = new_messages[id] or messages[i] or '' end
  return messages
end
