import weakref
from concurrent.futures import ThreadPoolExecutor

from ingestor.bounded import remember


def test_the_entry_that_was_remembered_longest_ago_goes_first():
    cache = {}
    assert [remember(cache, key, key.upper(), 2) for key in "abac"] == list("ABAC")
    assert cache == {"a": "A", "c": "C"}
    assert remember(cache, "d", "D", 0) == "D" and not cache


def test_threads_leave_a_cache_at_its_limit():
    cache = {}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda thread: [remember(cache, (thread, step), step, 5) for step in range(5000)], range(4)))
    assert len(cache) == 5


def test_a_dropped_entry_is_released_with_no_lock_held():
    from ingestor.bounded import _writing

    cache, was_locked = {"old": set()}, []
    weakref.finalize(cache["old"], lambda: was_locked.append(_writing.locked()))
    remember(cache, "new", set(), 1)
    assert was_locked == [False]
