"""Reading and changing the records that the scripts keep in MessagePack."""

import json

_UNPACKED = "local text = redis.call(unpack(ARGV)) return text and cjson.encode(cmsgpack.unpack(text))"
_CHANGED = """
local fields = cmsgpack.unpack(redis.call('HGET', 'forebay:v2:records', ARGV[1]))
for name, value in pairs(cjson.decode(ARGV[2])) do fields[name] = value end
redis.call('HSET', 'forebay:v2:records', ARGV[1], cmsgpack.pack(fields))
"""


def job_record(client, job_id):
    return json.loads(client.eval(_UNPACKED, 0, "GET", f"forebay:v2:job:{job_id}") or "{}")


def job_message(client, job_id):
    return client.get(f"forebay:v2:message:{job_id}")


def change_record(client, name, **fields):
    client.eval(_CHANGED, 0, name, json.dumps(fields))
