"""The one way to keep a cache to a size.

A cache is a plain dict, so reading it takes no lock and no Python call. Selecting again and calling an op are little
more than such a read, and a cache class such as those of cachetools would make it several times as slow.
"""

from itertools import islice
from typing import Any, TypeVar

from ingestor.locks import fork_safe_lock

Value = TypeVar("Value")

_writing = fork_safe_lock()


def remember(cache: dict[Any, Value], key: object, value: Value, limit: int) -> Value:
    """Makes the value the cache's newest entry, and drops the oldest ones beyond the limit."""
    with _writing:
        dropped = [cache.pop(key, None)]
        cache[key] = value
        if len(cache) > limit:
            dropped += map(cache.pop, list(islice(cache, len(cache) - limit)))
    # What was dropped is released only now, because freeing a device's memory can wait for the device.
    return value
