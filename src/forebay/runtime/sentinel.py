"""The transport for a Redis that Sentinels watch.

kombu takes several Sentinels as a list of URLs, but when it moves on to the next URL it also goes back to its own
transport. So it is told of one, and this finds the others in `redis_url`.
"""

from typing import Any

import redis
from kombu.transport import redis as kombu_redis

from forebay.queue.connection import sentinel_options
from forebay.redis_url import parse_redis_url
from forebay.runtime import transport


class SentinelChannel(transport.Channel):
    connection_class = kombu_redis.SentinelChannel.connection_class
    connection_class_ssl = kombu_redis.SentinelChannel.connection_class_ssl

    def _get_pool(self, asynchronous: bool = False) -> Any:
        parts = parse_redis_url(self.redis_url)
        self.keyprefix_fanout: str = self.keyprefix_fanout.format(db=parts.db)
        sentinels = redis.Sentinel(parts.hosts, sentinel_kwargs=sentinel_options(parts))
        params = self._connparams(asynchronous)
        del params["host"], params["port"]
        return redis.SentinelConnectionPool(parts.master_name, sentinels, **params)


class SentinelTransport(transport.Transport):
    Channel = SentinelChannel
