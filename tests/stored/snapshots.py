"""All that a Redis holds, as JSON, which unlike its own files any Redis or Valkey can take."""

import json
import re
import time

_READ = {
    b"string": ("GET",),
    b"list": ("LRANGE", 0, -1),
    b"set": ("SMEMBERS",),
    b"hash": ("HGETALL",),
    b"zset": ("ZRANGE", 0, -1, "WITHSCORES"),
}
_WRITE = {"string": "SET", "list": "RPUSH", "set": "SADD", "hash": "HSET", "zset": "ZADD"}
_TIME = re.compile(r"(?<![\w.-])\d{10}(\d{3})?(?![\w-])")
_YEAR = 365 * 86400


def save(client, path):
    keys = {}
    for key in sorted(client.scan_iter()):
        kind = client.type(key)
        command, *arguments = _READ[kind]
        values = client.eval("return redis.call(unpack(ARGV))", 0, command, key, *arguments)
        values = [values] if kind == b"string" else values[::-1] if kind == b"zset" else values
        # A traceback names the folders of the machine that made the sample.
        texts = [re.sub(r'File \\"[^"]*/', r'File \\"', value.decode("latin-1")) for value in values]
        keys[key.decode()] = [kind.decode(), *texts]
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in keys.items())
    path.write_text(f'{{"saved_at": {int(time.time())}, "keys": {{\n{lines}\n}}}}\n')


def load(client, path):
    """Its times move forward, as if it had been saved a moment ago. Otherwise all would have expired."""
    snapshot = json.loads(path.read_text())
    passed = int(time.time()) - snapshot["saved_at"]

    def moved(number):
        unit = 1000 if number[1] else 1
        is_a_time = abs(int(number[0]) / unit - snapshot["saved_at"]) < _YEAR
        return str(int(number[0]) + passed * unit * is_a_time)

    for key, (kind, *texts) in snapshot["keys"].items():
        client.execute_command(_WRITE[kind], key, *(_TIME.sub(moved, text).encode("latin-1") for text in texts))
